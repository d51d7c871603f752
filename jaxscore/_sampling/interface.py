"""`sample` and `log_normalizer`."""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree
from tqdm import tqdm

from .._checks.findings import report
from .._checks.review import check_model
from .._core.parameters import refuse_result
from .._core.precision import in_best_precision, using_x64
from .._core.progress import progress_bar
from .._core.settings import (
    check_call,
    checked_count,
    host_generator,
    is_concrete,
    plain_number,
    requires_keyword,
)
from .._core.types import AnyRule, Model
from .._data.frames import column_names
from .._data.rows import is_list_of_numbers, read_rows
from .._domains.charts import Table
from .._domains.named import Domains, each_domain
from .._rules.base import Declared, declared, on_domain
from .._rules.stochastic import read_scales
from .._scoring.density import Density, from_table, guide_from
from .annealing import Annealer
from .diagnostics import check_draws, check_guide, check_mass
from .importance import MOST_COLUMNS, ImportanceSampler
from .langevin import Langevin
from .listing import Listing, can_be_listed
from .target import Target
from .weights import Answer, Estimate

_Sampler = Listing | ImportanceSampler | Annealer
# The draws are held on the host in float64, more than once.
_MOST_ENTRIES = 2**28
_MOST_EFFORT = 10_000
# Enough draws for the checks, however few are wanted.
_FEWEST_DRAWS = 500


def sample(
    logdensity: Model,
    params: PyTree,
    data: PyTree,
    *,
    key: PRNGKeyArray,
    num: int = 1000,
    domain: Domains = None,
    covariates: PyTree = None,
    noise_scales: ArrayLike | Sequence[float] | None = None,
    progress: bool | None = None,
) -> PyTree:
    """`num` draws from the law exp(ℓ)/Z, stacked like the rows of `data`.

    A small space is listed or integrated over. Otherwise particles are annealed along
    r^(1 − β) exp(βℓ), from a reference law r at β = 0 to the model at β = 1. There is nothing to
    tune. It warns if annealing has not converged, and raises `ValueError` if Z is infinite.

    Args:
        logdensity, params: the model, as for `score`.
        data: a guide: rows that show a point's shape and where to look. Their proportions do not
            matter. A frame gives a dict if `domain` is one, and otherwise an array.
        domain: the model's support: any `Domain`, a dict of them, or None for the whole space.
            With that of a `Transformed` rule, the draws are still of x.
        covariates: one row, on which all the draws are conditional.
        noise_scales: for a model that was fitted by `NoiseConditional`, the same scales. The draws
            follow the model at the least of them. Only then may it be `from_gradient`.
        progress: whether to show a bar. By default a long run does, in a terminal or notebook.

    >>> gamma = lambda rate, x: 2 * jnp.log(x) - rate * x
    >>> draws = sample(gamma, 3.0, [0.5, 2.0], key=jax.random.key(0), num=9000, domain=Positive())
    >>> print(draws.shape, f"{draws.mean():.1f}")  # shape/rate
    (9000,) 1.0
    """
    num, rng, known = checked_count(num, "num"), host_generator(key), on_domain(domain)
    scales = None
    if noise_scales is not None:
        scales = np.atleast_1d(np.asarray(read_scales(noise_scales, "noise_scales"), float))
        if each_domain(domain):
            raise ValueError(
                "A law with normal noise added fills the whole space, so `noise_scales` takes no "
                "`domain`. Leave it out."
            )
        # Langevin dynamics, like a homogeneous rule of order 1, needs only the gradient.
        known = Declared(order=1, is_homogeneous=True, finest_scale=scales.min())
    density = _read_density(logdensity, params, data, known, covariates)
    if num * (width := density.table.shape[1]) > _MOST_ENTRIES:
        raise ValueError(
            f"{num:,} draws of {width:,} entries are more than the limit of {_MOST_ENTRIES:,} "
            "numbers. Lower `num`, and call `sample` again with other keys."
        )
    with progress_bar(progress, "sample") as bar:
        if scales is None:
            target, count = Target(density), max(num, _FEWEST_DRAWS)
            answer = _answer(target, rng, bar, lambda sampler: sampler.draw(count))
            entries = target.values(answer.particles[:num]).entries
        else:
            with using_x64(density.dtype == np.float64):
                entries, _, findings = Langevin(density, num, rng, bar).draw(scales)
            report(findings)
    return _like_the_guide(density.guide.rows.data, entries[:num])


def log_normalizer(
    logdensity: Model,
    params: PyTree,
    data: PyTree,
    *,
    key: PRNGKeyArray,
    domain: Domains = None,
    covariates: PyTree = None,
    effort: float = 1.0,
    progress: bool | None = None,
) -> Estimate:
    """log Z = log ∫ exp(ℓ), as a pair with the names `value` and `stderr`.

    The integral is a sum on a discrete domain, and is relative to surface measure on the sphere and
    to all parts but one on the simplex. ℓ(x) − log Z is then a log-likelihood. `stderr` comes from
    independent runs, and is 0 where every outcome was listed. It warns if the estimate still moves
    with the effort, and raises `ValueError` if Z is infinite.

    `effort` multiplies the work, and the error falls about as its square root. The other arguments
    are those of `sample`, but `domain` must be made of the built-in ones.

    >>> gamma = lambda rate, x: 2 * jnp.log(x) - rate * x
    >>> log_z = log_normalizer(gamma, 1.0, [1.0, 5.0], key=jax.random.key(0), domain=Positive())
    >>> print(f"{log_z.value:.2f} ± {log_z.stderr:.2f}")  # log Γ(3)
    0.69 ± 0.00
    """
    effort, rng = plain_number(effort, "effort", "positive"), host_generator(key)
    if effort > _MOST_EFFORT:
        raise ValueError(
            f"`effort` multiplies the work, and is at most {_MOST_EFFORT:,}. Lower it."
        )
    target = Target(_read_density(logdensity, params, data, on_domain(domain), covariates))
    if target.walks:
        raise ValueError(
            f"`log_normalizer` does not know the measure on {target.walks[0][0].domain!r}. "
            "Describe the support with `Region` or another built-in domain. `sample` works on any."
        )
    with progress_bar(progress, "log Z") as bar:
        return _answer(target, rng, bar, lambda sampler: sampler.normalize(effort)).log_z


def _answer(
    target: Target, rng: np.random.Generator, bar: tqdm, ask: Callable[[_Sampler], Answer | None]
) -> Answer:
    """That of the cheapest sampler that has one. Findings are reported as soon as they are made."""
    answer = None
    if can_be_listed(target):
        report((listing := Listing(target, rng, bar)).check())
        answer = ask(listing)
    else:
        report(check_guide(target))
    if answer is None and target.size <= MOST_COLUMNS and not target.walks:
        importance = ImportanceSampler(target, rng, bar)
        if (draws := importance.adapt()) is not None:
            report(check_mass(target, draws))
            answer = ask(importance)
    if answer is None:
        annealer = Annealer(target, rng, bar)
        report(check_mass(target, annealer.warm_up()))
        report(check_mass(target, annealer.pilot()))
        answer = cast(Answer, ask(annealer))
    report(answer.findings)
    report(check_draws(target, answer.particles))
    return answer


def _read_density(
    logdensity: Model, params: PyTree, data: PyTree, known: Declared, covariates: PyTree
) -> Density:
    """The checked model: in float64 if it allows, since float32 loses the mass beside a bound."""
    if declared(cast(AnyRule, logdensity)).is_homogeneous is not None:
        raise TypeError(
            "Draws and normalisers need no rule. Pass the model, its `params` and the guide rows, "
            "and `domain=rule.domain`."
        )
    refuse_result(params)
    if not is_concrete(params, data, known.domain, covariates):
        raise TypeError(
            "Sampling and normalising adapt as they run, so they cannot be traced. Call them "
            "outside `jit`, `vmap` and `grad`."
        )
    hint = " A model takes a third argument exactly when `covariates` are given."
    told = {} if known.finest_scale is None else {"noise_scale": None}
    if callable(logdensity) and requires_keyword(logdensity, "key"):
        hint += " A random model has no one density: fix its `key` with `functools.partial`."
    if told or (callable(logdensity) and requires_keyword(logdensity, "noise_scale")):
        hint += " It takes `noise_scale` exactly when `sample` is given `noise_scales`."
    arguments = ("params", "x", "covariates")[: 2 + (covariates is not None)]
    check_call(logdensity, "logdensity", *arguments, hint=hint, **told)
    guide = guide_from(read_rows(known, data), column_names(data))
    if any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(guide.rows.data)):
        raise TypeError("`data` is complex. Stack its real and imaginary parts in one real array.")

    def for_each_row(leaf: ArrayLike) -> np.ndarray:
        array = np.asarray(leaf)
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ValueError(f"`covariates` must be one row of finite numbers, got {leaf!r}.")
        return np.broadcast_to(array, (guide.rows.size, *array.shape))

    covariates = jax.tree.map(for_each_row, covariates, is_leaf=is_list_of_numbers)
    guide = guide._replace(rows=guide.rows._replace(covariates=covariates))
    density = in_best_precision(Density(logdensity, params, known, guide, float).in_precision)
    report(check_model(density))
    return density


def _like_the_guide(guide: PyTree, entries: Table) -> PyTree:
    def convert(given: np.ndarray, drawn: np.ndarray) -> jax.Array:
        if jnp.issubdtype(given.dtype, jnp.floating):
            return jnp.asarray(drawn.astype(given.dtype))
        # A draw may be a count, a state or a real number that the guide's own type cannot hold.
        kinds = given.dtype, jnp.result_type(int)
        with np.errstate(invalid="ignore"):
            fits = (kind for kind in kinds if np.array_equal(drawn.astype(kind), drawn))
            return jnp.asarray(drawn.astype(next(fits, jnp.result_type(float))))

    return jax.tree.map(convert, guide, from_table(entries, guide))
