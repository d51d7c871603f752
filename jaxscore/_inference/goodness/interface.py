"""`goodness_of_fit`, and its result."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._compiler.compile_cache import compile_for
from ..._core.parameters import Parameters, refuse_result, with_floats_in
from ..._core.precision import full_precision, in_best_precision, using_x64
from ..._core.settings import check_flag, host_generator, is_concrete
from ..._core.types import AnyRule, Model
from ..._core.warnings import warn
from ..._data.rows import Rows, read_rows
from ..._data.sharding import to_host
from ..._rules.base import declared
from ..._scoring.chunks import map_rows
from ..._scoring.scoring import Scorer
from ..wald import Test
from .signs import NotFinite, Verdict, judge, not_homogeneous
from .tilting import Tilting

# The correction for fitting takes a pass over the rows for each parameter.
_MOST_PARAMETERS = 2000
# With fewer, no pattern of signs is rare enough to reject.
_FEWEST_ROWS = 10
_ROWS_FOR_EACH_PARAMETER = 8
_WITNESS_ROWS = 2**14


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class WitnessedTest(Test):
    """A `Test` that can say where the model fails. It keeps no rows."""

    _rule: AnyRule
    _verdict: Verdict
    _shapes: PyTree

    def witness(self, data: PyTree, *, covariates: PyTree = None) -> Float[Array, " rows"]:
        """−φ(x)·mean ũ at each row: positive where the data are denser than the model says.

        It compares each place with its surroundings, smoothly and in no particular units, so it
        says little where rows are few. The rows may be any points of the domain, such as a grid.
        """
        _, _, features, coefficients = self._verdict
        domain, dtype = declared(self._rule).domain, features.centre.dtype

        def of_row(row: PyTree, _: Array) -> Array:
            return jnp.sum(coefficients.astype(dtype) * features.at(domain, *row))

        with using_x64(dtype == np.float64), full_precision():
            rows = read_rows(self._rule, *to_host((data, covariates)))
            if (shapes := _shapes_of(rows)) != self._shapes:
                raise ValueError(
                    "A row of `data` and of `covariates` must have the shapes that were tested, "
                    f"{self._shapes}, but has {shapes}."
                )
            size, found, compiled = min(rows.size, _WITNESS_ROWS), [], None
            for start in range(0, rows.size, size):
                index = np.minimum(start + np.arange(size), rows.size - 1)
                block = with_floats_in(dtype, rows.take(index)[:2])
                compiled = compiled or compile_for(lambda block: map_rows(of_row, block), block)
                found.append(np.asarray(compiled(block)))
        return jnp.asarray(np.concatenate(found)[: rows.size])


def goodness_of_fit(
    rule: AnyRule,
    logdensity: Model,
    params: PyTree,
    data: PyTree,
    *,
    key: PRNGKeyArray,
    fitted: bool = True,
    covariates: PyTree = None,
    frozen: PyTree = None,
) -> WitnessedTest:
    """Test whether independent rows come from the model, with no normaliser and no draws.

    The model is tilted to ℓ + ε·φ by bounded random features φ. If it is right, no tilt improves
    the expected score, so uᵢ = ∇_ε S(xᵢ) has mean 0. After a fit, ũᵢ = uᵢ − K_εθ K_θθ⁻¹ ∇_θS(xᵢ)
    takes its place, where K is the mean Hessian. |Σ ũᵢ|² is compared with |Σ ±ũᵢ|² under random
    signs, for several families of features. The time is linear in the rows.

    Args:
        rule: any homogeneous rule. The test sees what the rule sees, so a local one is blind to
            the weights of separated modes.
        logdensity, params, data, covariates: as for `score`.
        key: for the features, the signs and any noise of the rule.
        fitted: whether `params` minimise this rule's mean score on these rows. It raises
            `ValueError` if they plainly do not. Pass False for held-out rows or known parameters.
        frozen: the parameters that the fit held fixed, as for `fit`.

    Returns:
        A `Test`, whose `pvalue` is at least 1/1000 and whose `statistic` is the largest family's
        |Σ ũᵢ|²/Σ |ũᵢ|², less an allowance for the fit. Its `witness(data, covariates=None)` is
        positive where the data are denser than the model says.

    >>> normal, key = lambda mean, x: -((x - mean) ** 2) / 2, jax.random.key(0)
    >>> data = np.random.default_rng(0).normal(size=300) + np.repeat([-2, 2], 150)
    >>> test = goodness_of_fit(Hyvarinen(), normal, data.mean(), data, key=key)
    >>> test.pvalue, np.sign(test.witness([-3.0, 0.0, 3.0])).tolist()
    (0.001, [1.0, -1.0, 1.0])
    """
    scorer, rng = Scorer(rule, logdensity), host_generator(key)
    check_flag(fitted, "fitted")
    refuse_result(params)
    if not is_concrete(params, data, covariates):
        raise TypeError("`goodness_of_fit` cannot be traced. Call it outside `jit` and `vmap`.")
    if declared(rule).is_homogeneous is False:
        raise not_homogeneous()
    if frozen is not None and not fitted:
        raise ValueError("`frozen` says what a fit held fixed. With `fitted=False`, leave it out.")
    params, data, covariates = to_host((params, data, covariates))
    parameters = _fitted_parameters(params, frozen) if fitted else None

    def prepare(dtype: type) -> tuple[Tilting, Rows]:
        rows = read_rows(rule, data, covariates)
        _check_sizes(rows.size, parameters.size if parameters else 0)
        return Tilting(scorer, params, parameters, rows, key, dtype), rows

    tilting, rows = in_best_precision(prepare)
    with using_x64(tilting.dtype == np.float64):
        try:
            verdict = judge(
                tilting, parameters.start if parameters else np.zeros(0), rows, key, rng
            )
        except NotFinite:
            scorer.explain(with_floats_in(tilting.dtype, params), rows, key, finite=True)
            raise
    if rows.size < _ROWS_FOR_EACH_PARAMETER * tilting.num_free:
        warn(
            f"With {tilting.num_free} fitted parameters and only {rows.size} rows, the test may "
            "reject a true model too often. Test on held-out rows, with `fitted=False`."
        )
    return WitnessedTest(verdict.statistic, verdict.pvalue, None, rule, verdict, _shapes_of(rows))


def _fitted_parameters(params: PyTree, frozen: PyTree) -> Parameters:
    try:
        return Parameters(params, frozen)
    except ValueError as error:
        error.add_note("If nothing was fitted to these rows, pass `fitted=False`.")
        raise


def _check_sizes(count: int, free: int) -> None:
    if count < _FEWEST_ROWS:
        raise ValueError(f"The test needs at least {_FEWEST_ROWS} rows, but `data` has {count}.")
    if free > min(_MOST_PARAMETERS, count - 1):
        raise ValueError(
            f"The test can allow for at most {_MOST_PARAMETERS:,} fitted parameters, and for fewer "
            f"than the {count:,} rows, but there are {free:,}. Test on held-out rows, with "
            "`fitted=False`."
        )


def _shapes_of(rows: Rows) -> PyTree:
    return jax.tree.map(lambda array: array.shape[1:], rows[:2])
