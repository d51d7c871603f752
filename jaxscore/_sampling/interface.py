"""`sample` and `log_normalizer`."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree
from tqdm import tqdm

from .._core.precision import in_best_precision, using_x64
from .._core.settings import check_flag, checked_count, host_generator, plain_number
from .._core.types import Model
from .._domains.charts import Table
from .._domains.circle import Circle
from .._domains.named import Domains, each_domain
from .._rules.noise import read_scales
from .annealing import Annealer
from .doubts import Estimate, check_guide, review_draws
from .langevin import Langevin
from .request import GuidedModel, read_request
from .small import Listing, can_be_listed, find_cover, pick
from .tails import check_tails
from .target import Target, as_point_like, named_parts

_Made = TypeVar("_Made")
_SECONDS_BEFORE_BAR = 2.0
# The draws are held on the host in float64, more than once.
_MOST_ENTRIES = 2**28
_MOST_EFFORT = 10_000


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
        covariates: one row, on which all the draws are conditional.
        noise_scales: for a model that was fitted by `NoiseConditional`, the same scales. The draws
            follow the model at the least of them. Only then may it be `from_gradient`.
        progress: whether to show a bar. By default a long run does, in a terminal or notebook.

    >>> gamma = lambda rate, x: 2 * jnp.log(x) - rate * x
    >>> draws = sample(gamma, 3.0, [0.5, 2.0], key=jax.random.key(0), num=9000, domain=Positive())
    >>> print(draws.shape, f"{draws.mean():.1f}")  # shape/rate
    (9000,) 1.0
    """
    num, rng, is_annealed = checked_count(num, "num"), host_generator(key), noise_scales is not None
    request = read_request(logdensity, params, data, domain, covariates, is_annealed=is_annealed)
    width = sum(leaf[0].size for leaf in jax.tree.leaves(request.guide))
    if num * width > _MOST_ENTRIES:
        raise ValueError(
            f"{num:,} draws of {width:,} entries are more than the limit of {_MOST_ENTRIES:,} "
            "numbers. Lower `num`, and call `sample` again with other keys."
        )
    if noise_scales is None:
        with _working(request, Target, progress, "sample") as (target, bar):
            review_draws(target, table := _draws(target, rng, num, bar))
            entries = target.values(table[:num]).entries
    else:
        scales = np.atleast_1d(np.asarray(read_scales(noise_scales, "noise_scales"), float))
        if each_domain(domain):
            raise ValueError(
                "A law with normal noise added fills the whole space, so `noise_scales` takes no "
                "`domain`. Leave it out."
            )
        with _working(request, Langevin, progress, "sample") as (langevin, bar):
            entries = langevin.draws(rng, scales, num, bar)
    return _like_the_guide(request, entries)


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
    request = read_request(logdensity, params, data, domain, covariates)
    with _working(request, Target, progress, "log Z") as (target, bar):
        if target.own:
            raise ValueError(
                f"`log_normalizer` does not know the measure on {target.own[0].domain!r}. Describe "
                "the support with `Region` or another built-in domain. `sample` works on any."
            )
        if can_be_listed(target):
            return Listing(target, bar).estimate
        _check_model(target)
        cover = find_cover(target, rng)
        if not (found := cover and cover.estimate(rng, effort, bar)):
            estimate, table, weights = Annealer(target, rng, bar).estimate(effort)
            found = estimate, table[pick(rng, weights, 1000)]
        review_draws(target, found[1])
        return found[0]


def _draws(target: Target, rng: np.random.Generator, num: int, bar: tqdm) -> Table:
    num = max(num, 500)  # Enough for the review, however few are wanted.
    if can_be_listed(target):
        return Listing(target, bar).draws(rng, num)
    _check_model(target)
    cover = find_cover(target, rng)
    table = cover and cover.draws(rng, num, bar)
    return Annealer(target, rng, bar).draws(num) if table is None else table


def _check_model(target: Target) -> None:
    if len(alive := check_guide(target)):
        check_tails(target, alive)


@contextlib.contextmanager
def _working(
    request: GuidedModel,
    make: Callable[[GuidedModel, type], _Made],
    progress: bool | None,
    name: str,
) -> Iterator[tuple[_Made, tqdm]]:
    """In float64 unless the model refuses it, since float32 loses the mass beside a bound."""
    if progress is not None:
        check_flag(progress, "progress")
    made, is_wide = in_best_precision(lambda dtype: (make(request, dtype), dtype is np.float64))
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    is_shown, delay = (is_watched, _SECONDS_BEFORE_BAR) if progress is None else (progress, 0)
    with using_x64(is_wide), tqdm(desc=name, unit="step", disable=not is_shown, delay=delay) as bar:
        yield made, bar


def _like_the_guide(request: GuidedModel, entries: Table) -> PyTree:
    points = as_point_like(
        jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:]), request.guide), entries, (len(entries),)
    )
    pairs = named_parts(request.domain, request.guide)
    domains = [domain for domain, part in pairs for _ in jax.tree.leaves(part)]

    def convert(domain: Domains, given: np.ndarray, drawn: np.ndarray) -> jax.Array:
        if isinstance(domain, Circle) and given.min() < 0:
            drawn = (drawn + domain.period / 2) % domain.period - domain.period / 2
        if jnp.issubdtype(given.dtype, jnp.floating):
            return jnp.asarray(drawn.astype(given.dtype))
        is_whole = getattr(domain, "_is_whole", False)
        # A draw may be a count or a state that the guide's own type cannot hold.
        kinds = (given.dtype, jnp.result_type(int)) if is_whole else ()
        with np.errstate(invalid="ignore"):
            fits = (kind for kind in kinds if np.array_equal(drawn.astype(kind), drawn))
            return jnp.asarray(drawn.astype(next(fits, jnp.result_type(float))))

    guides, tree = jax.tree.flatten(request.guide)
    return tree.unflatten(map(convert, domains, guides, jax.tree.leaves(points)))
