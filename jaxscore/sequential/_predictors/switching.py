"""Predict a stream whose law changes now and then, and find where it did."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._core.settings import check_number, checked_count, is_concrete
from ..._core.types import Numbers, Point, Scalar
from ..._core.warnings import warn
from ..._quadrature.floats import nan_unless, real
from .._compiling import compiled_call, skipping_non_finite
from .._forecasts import Code, Forecast, Past, advice
from .._inputs import Reader, Steps
from .._laws.base import NextLaw
from .._laws.blends import Blend
from .._learner import Learner, SampleSpace
from .._log_densities import times
from .base import Predictor, State, check_predictor
from .prediction import checked_levels

_PerSlot = Float[Array, " slots"]


class _Segments(NamedTuple):
    """The candidate segments, one in each slot, with a spare. Slot 0 has seen everything."""

    stats: PyTree
    starts: Int[Array, " slots"]
    log_weights: _PerSlot  # −inf in an unused slot, and in the next.
    next: Int[Array, ""]
    last: Point  # A point at which to ask whether a forecast is defined.


class Switching(Predictor, Learner):
    """Before each point, `predictor` starts afresh with probability h, the `hazard`.

    p(x) = (1 − h) Σₛ wₛ pₛ(x) + h p_new(x), where wₛ is the posterior probability that the current
    segment began at s (Adams and MacKay 2007). A segment that is too young to predict uses the
    forecast of the one that has seen everything, so no proper prior is needed. That one is always
    kept, among the `capacity` likeliest. So n steps lose at most −n log(1 − h) against `predictor`.

    >>> predictor = Switching(Bayes(Bernoulli()), hazard=0.01)
    >>> state = prequential(predictor, [0] * 8 + [1] * 6).state
    >>> int(predictor.segments(state)[0][0])
    8
    """

    predictor: Predictor
    hazard: Numbers
    capacity: int = eqx.field(static=True)

    def __init__(self, predictor: Predictor, *, hazard: ArrayLike, capacity: int = 100):
        check_predictor(predictor)
        if not predictor._is_normalised:
            raise ValueError(
                f"`Switching` weighs segments by their probabilities, but {predictor._label} is "
                "unnormalised. Use a family, such as `Custom`."
            )
        check_number(hazard, "hazard")
        self.hazard = checked_levels(hazard, "hazard", "as 1 over a segment's expected length")
        self.predictor, self.capacity = predictor, checked_count(capacity, "capacity")

    def segments(self, state: State) -> tuple[Int[Array, " capacity"], Float[Array, " capacity"]]:
        """Where the last point's segment may have started, likeliest first, and the probabilities.

        A start counts the points learned before it. An unused place has start −1 and probability 0.
        """
        self._check_state(state)
        log_weights, order = jax.lax.top_k(state._stats.log_weights, self.capacity)
        starts = jnp.where(log_weights == -jnp.inf, -1, state._stats.starts[order])
        return starts, nan_unless(state._valid, jnp.exp(log_weights))

    @property
    def _name(self) -> str:
        return f"`Switching({self.predictor._label.replace('`', '')}, capacity={self.capacity})`"

    @property
    def _innermost(self) -> list[Predictor]:
        return self.predictor._innermost

    @property
    def _space(self) -> SampleSpace:
        return self.predictor._learner._space

    def _start(self, has_prior: bool) -> _Segments:
        slots = self.capacity + 1
        stats = jax.tree.map(lambda a: jnp.repeat(a[None], slots, 0), self.predictor.init()._stats)
        log_weights = real(jnp.where(jnp.arange(slots) == 0, 0, -jnp.inf))
        last = real(jnp.zeros(self._space.shape))
        return _Segments(stats, jnp.zeros(slots, int), log_weights, jnp.ones((), int), last)

    def _each(self, function: Callable[[Past], PyTree], past: Past) -> PyTree:
        each = Past(past.stats.stats, past.count - past.stats.starts)
        return jax.vmap(lambda own: function(own._replace(covariates=past.covariates)))(each)

    def _log_priors(self, past: Past) -> _PerSlot:
        """The weights before the next point is seen. The first point starts slot 0's segment."""
        segments, hazard = past.stats, real(self.hazard)
        is_next = jnp.arange(self.capacity + 1) == segments.next
        later = jnp.where(is_next, jnp.log(hazard), segments.log_weights + jnp.log1p(-hazard))
        return jnp.where(past.count > 0, later, segments.log_weights)

    def _log_probs(self, past: Past, x: Array) -> tuple[_PerSlot, Bool[Array, " slots"]]:
        """Each segment's own log-density, and whether it must borrow slot 0's."""

        def of_segment(own: Past) -> tuple[Scalar, Array]:
            def log_prob() -> tuple[Scalar, Array]:
                forecast = self.predictor._forecast(own)
                value = forecast.log_prob(x)
                return value, ~(value < jnp.inf) | forecast.is_negative()

            return skipping_non_finite(log_prob)

        return self._each(of_segment, past)

    def _log_joint(self, past: Past, x: Array) -> _PerSlot:
        values, borrows = self._log_probs(past, x)
        # No segment starts while slot 0 is undefined, whatever the others can do.
        values = jnp.where(borrows | jnp.isnan(values[0]), values[0], values)
        return times(self._log_priors(past), values)

    def _forecast(self, past: Past) -> Forecast:
        def law() -> NextLaw:
            log_priors = self._log_priors(past)
            borrows = self._log_probs(past, self._space.cast(past.stats.last))[1]
            slots = jnp.where(borrows | (log_priors == -jnp.inf), 0, jnp.arange(len(borrows)))
            kinds = [lambda i: self.predictor._forecast(_segment(past, slots[i])).law()]
            return Blend(log_priors[None], kinds, past.stats.last.shape)

        whole = self.predictor._forecast(_segment(past, 0))
        return whole._replace(
            log_prob=lambda x: jax.nn.logsumexp(self._log_joint(past, x)), law=law
        )

    def _absorb(self, past: Past, x: Array) -> _Segments:
        return self._advanced(past, x, jax.nn.logsumexp)[0]

    def _advanced(
        self, past: Past, x: Array, total: Callable[[_PerSlot], Scalar]
    ) -> tuple[_Segments, Bool[Array, ""]]:
        """The next segments, and whether x bore on their weights, which have a `total` of 1."""
        joint, learner = self._log_joint(past, x), self.predictor._learner
        counts = jnp.all(joint < jnp.inf) & jnp.any(joint > -jnp.inf)
        log_weights = jnp.where(counts, joint, past.stats.log_weights)
        freed = 1 + jnp.argmin(log_weights[1:])
        is_freed = jnp.arange(len(joint)) == freed
        kept = jnp.where(is_freed, -jnp.inf, log_weights)
        stats = self._each(lambda own: learner._update(own, x), past)
        stats = jax.tree.map(lambda a, b: a.at[freed].set(b), stats, self.predictor.init()._stats)
        # Slot 0 may be all that is kept although it gave x no chance.
        kept = jnp.where(jnp.any(kept > -jnp.inf), kept, kept.at[0].set(0))
        starts = jnp.where(is_freed, past.count + 1, past.stats.starts)
        return _Segments(stats, starts, kept - total(kept), freed, real(x)), counts

    def _estimate(self, past: Past) -> PyTree:
        """That of the likeliest segment."""
        return self.predictor._learner._estimate(_segment(past, jnp.argmax(past.stats.log_weights)))

    def _present(self, params: PyTree) -> PyTree:
        return self.predictor._learner._present(params)

    def _trouble(self, past: Past, *, thorough: bool = False) -> Code:
        return self.predictor._learner._trouble(_segment(past, 0), thorough=thorough)


def _segment(past: Past, slot: ArrayLike) -> Past:
    """The past of the segment in one slot."""
    stats, start = jax.tree.map(lambda leaf: leaf[slot], (past.stats.stats, past.stats.starts))
    return Past(stats, past.count - start, past.covariates)


def change_points(
    predictor: Switching, data: object, *, covariates: PyTree = None
) -> Int[np.ndarray, " changes"]:
    """The starts, without 0, of the segmentation that maximises hᵏ (1 − h)ⁿ⁻ᵏ Π p(segment).

    It is the recursion of `Switching`, with a maximum in place of the sum. A segment's first points
    are predicted by the whole past while it is too young, so a start may come that much early.

    >>> bits = [0] * 12 + [1] * 12 + [0] * 12
    >>> change_points(Switching(Bayes(Bernoulli()), hazard=0.01), bits).tolist()
    [12, 24]
    """
    if not isinstance(predictor, Switching):
        raise TypeError(
            "`predictor` must be a `Switching`, such as `Switching(Bayes(Normal()), hazard=0.01)`, "
            f"got {type(predictor).__name__}."
        )
    reader = Reader(predictor._space, predictor._name)
    steps = reader.steps(data, covariates)
    reader.check_room(0, steps.size)
    found = compiled_call(_likeliest_starts, predictor, state := predictor.init(), steps)
    if not is_concrete(found):
        raise TypeError("The number of changes depends on the data. Call this outside `jit`.")
    (starts, counted), failure = jax.tree.map(np.asarray, found)
    if failure:
        raise ValueError(f"{predictor._label} failed, because {advice(failure)}.")
    if len(ignored := np.flatnonzero(~counted & (np.cumsum(counted) >= counted.any()))):
        warn(
            f"{predictor._label} is undefined, or gives no chance to the point, at step "
            f"{ignored[0]}. Such steps, {len(ignored)} in all, were left out. "
            f"{predictor._why_undefined(state)}"
        )
    changes = [steps.size]
    while changes[-1]:
        changes.append(starts[changes[-1] - 1])
    return np.array(changes[-2:0:-1], int)


def _likeliest_starts(predictor: Switching, state: State, steps: Steps) -> PyTree:
    """For each step, the last start in the likeliest segmentation of the points up to it."""

    def step(past: Past, row: Steps) -> tuple[Past, tuple[Array, Array]]:
        segments, counts = predictor._advanced(past._replace(covariates=row[1]), row[0], jnp.max)
        start = segments.starts[jnp.argmax(segments.log_weights)]
        return Past(segments, past.count + 1), (start, counts)

    past, found = jax.lax.scan(step, state._past(), steps.checked(predictor._space)[0])
    return found, predictor._trouble(past)
