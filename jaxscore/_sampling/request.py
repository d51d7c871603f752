"""Read and check the arguments that `sample` and `log_normalizer` share."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import DTypeLike, PyTree

from .._compiler.integers import without_wrapping
from .._core.parameters import refuse_result, with_floats_in, with_jax_arrays
from .._core.precision import full_precision
from .._core.settings import check_call, is_concrete, requires_keyword, scalar_valued
from .._core.types import AnyRule, Key, LogDensity, Model, Scalar
from .._data.rows import is_list_of_numbers, read_rows
from .._domains.named import Domains, each_domain
from .._domains.preimage import Preimage
from .._rules.base import declared

# More guide rows would only slow the fit of the reference law.
_MOST_GUIDE_ROWS = 4096


def rule_on(domain: Domains) -> AnyRule:
    """A log score that declares the domain, so that guide rows are read and checked as data are."""

    def rule(logdensity: LogDensity, x: PyTree, *, key: Key = None) -> Scalar:
        return -scalar_valued(logdensity)(x)

    vars(rule).update(domain=domain, order=1)
    if not declared(rule).knows_domain:
        raise TypeError(
            "`domain` must be a `Domain`, such as `Positive()` or `Finite(states)`, a dict of "
            f"them, or None, got {domain!r}."
        )
    return rule


class GuidedModel(NamedTuple):
    """`guide` is a few rows of the data, in NumPy."""

    logdensity: Model
    params: PyTree
    guide: PyTree
    domain: Domains
    covariates: tuple[PyTree, ...]
    has_x64: bool

    def model(self, dtype: DTypeLike) -> Callable[..., Scalar]:
        """ℓ of the point alone, with every float in `dtype`."""
        params, extra = with_jax_arrays(with_floats_in(dtype, (self.params, self.covariates)))

        def of_point(x: PyTree, **keywords: PyTree) -> Scalar:
            def given(both: PyTree) -> Scalar:
                return scalar_valued(lambda x: self.logdensity(params, x, *both[1], **keywords))(
                    both[0]
                )

            with full_precision():
                return without_wrapping(given, (x, extra))

        return of_point


def read_request(
    logdensity: Model,
    params: PyTree,
    data: PyTree,
    domain: Domains,
    covariates: PyTree,
    *,
    is_annealed: bool = False,
) -> GuidedModel:
    if declared(cast(AnyRule, logdensity)).is_homogeneous is not None:
        raise TypeError(
            "Draws and normalisers need no rule. Pass the model, its `params` and the guide rows, "
            "and `domain=rule.domain`."
        )
    refuse_result(params)
    if not is_concrete(params, data, domain, covariates):
        raise TypeError(
            "Sampling and normalising adapt as they run, so they cannot be traced. Call them "
            "outside `jit`, `vmap` and `grad`."
        )
    hint = " A model takes a third argument exactly when `covariates` are given."
    if callable(logdensity) and requires_keyword(logdensity, "key"):
        hint += " A random model has no one density: fix its `key` with `functools.partial`."
    if is_annealed or (callable(logdensity) and requires_keyword(logdensity, "noise_scale")):
        hint += " It takes `noise_scale` exactly when `sample` is given `noise_scales`."
    arguments = ("params", "x", "covariates")[: 2 + (covariates is not None)]
    told = {"noise_scale": None} if is_annealed else {}
    check_call(logdensity, "logdensity", *arguments, hint=hint, **told)
    support = rule_on(domain)
    if any(isinstance(part, Preimage) for part in each_domain(domain)):
        raise TypeError(
            "`domain` is that of a `Transformed` rule, which does not say what measure x has. "
            "Pass the support of x itself, such as `Positive()`."
        )
    rows = read_rows(support, data)
    chosen = np.random.default_rng(0).choice(rows.size, min(rows.size, _MOST_GUIDE_ROWS), False)
    guide = jax.tree.map(np.asarray, rows.take(np.sort(chosen)).data)
    if any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(guide)):
        raise TypeError("`data` is complex. Stack its real and imaginary parts in one real array.")
    extra = () if covariates is None else (_one_row(covariates),)
    return GuidedModel(logdensity, params, guide, domain, extra, bool(jax.enable_x64.value))


def _one_row(covariates: PyTree) -> PyTree:
    def convert(leaf: PyTree) -> np.ndarray:
        array = np.asarray(leaf)
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ValueError(f"`covariates` must be one row of finite numbers, got {leaf!r}.")
        return array

    return jax.tree.map(convert, covariates, is_leaf=is_list_of_numbers)
