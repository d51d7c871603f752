"""Predict a stream whose law changes now and then, and find where it did."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._core.settings import check_choice, check_number, checked_count, is_concrete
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
_Total = Callable[[Array], Scalar]
# From this age on, a segment's own forecasts are as good a measure of it as its evidence.
_SETTLED = 256
# The share of the forecast's weights that is spread anew at each step, as the rescored ones are.
_SHARE = 0.05


class _Segments(NamedTuple):
    """The candidate segments, one in each slot, with a spare. Slot 0 has seen everything."""

    stats: PyTree
    starts: Int[Array, " slots"]
    log_weights: _PerSlot  # −inf in an unused slot, and in the next.
    next: Int[Array, ""]
    last: Point  # A point at which to ask whether a forecast is defined.
    skipped: Int[Array, " slots"]  # The gaps before each start, which counts only points.
    is_rescored: Bool[Array, " slots"]  # Whether the segment could not predict its first point.
    scores: _PerSlot  # The part of each log weight that is for the segment's own points.
    earned: _PerSlot  # The log weights of the forecast, which rescoring only nudges. −inf at first.

    @property
    def forecasting(self) -> _PerSlot:
        return jnp.where(_is_law(self.earned), self.earned, self.log_weights)

    @property
    def positions(self) -> Int[Array, " slots"]:
        return self.starts + self.skipped


class Switching(Predictor, Learner):
    """Before each point, `predictor` starts afresh with probability h, the `hazard`.

    p(x) = (1 − h) Σₛ wₛ pₛ(x) + h p_new(x), where wₛ is the posterior probability that the current
    segment began at s (Adams and MacKay 2007). No proper prior is needed: a segment that is too
    young to predict borrows the forecast of the whole history, and is later weighed by its own
    penalised likelihood. The whole history is always among the `capacity` segments, with the weight
    that its forecasts have earned. So n steps lose at most −n log(1 − h) against `predictor`.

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

        A start counts skipped rows too. An unused place has start −1 and probability 0.
        """
        self._check_state(state)
        log_weights, order = jax.lax.top_k(state._stats.log_weights, self.capacity)
        starts = jnp.where(log_weights == -jnp.inf, -1, state._stats.positions[order])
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

    @property
    def _youth(self) -> int:
        """The age until which a segment's weight says little of what it will be."""
        return 2 * ((self._space.width or 1) + math.prod(self._space.shape or ())) + 4

    def _start(self, has_prior: bool) -> _Segments:
        slots = self.capacity + 1
        stats = jax.tree.map(lambda a: jnp.repeat(a[None], slots, 0), self.predictor.init()._stats)
        log_weights = real(jnp.where(jnp.arange(slots) == 0, 0, -jnp.inf))
        last, zeros = real(jnp.zeros(self._space.shape)), jnp.zeros(slots, int)
        later = zeros, zeros > 0, real(zeros), real(zeros) - jnp.inf
        return _Segments(stats, zeros, log_weights, jnp.ones((), int), last, *later)

    def _each(self, function: Callable[[Past], PyTree], past: Past) -> PyTree:
        each = Past(past.stats.stats, past.count - past.stats.starts)
        return jax.vmap(lambda own: function(own._replace(covariates=past.covariates)))(each)

    def _log_priors(self, past: Past, log_weights: _PerSlot) -> _PerSlot:
        """The weights before the next point is seen. The first point starts slot 0's segment."""
        hazard, is_next = real(self.hazard), jnp.arange(self.capacity + 1) == past.stats.next
        later = jnp.where(is_next, jnp.log(hazard), log_weights + jnp.log1p(-hazard))
        return jnp.where(past.count > 0, later, log_weights)

    def _log_probs(self, past: Past, x: Array) -> tuple[_PerSlot, Bool[Array, " slots"]]:
        """Each segment's own log-density, and whether it must borrow slot 0's."""

        def of_segment(own: Past) -> tuple[Scalar, Array]:
            def log_prob() -> tuple[Scalar, Array]:
                forecast = self.predictor._forecast(own)
                value = forecast.log_prob(x)
                return value, ~(value < jnp.inf) | forecast.is_negative()

            return skipping_non_finite(log_prob)

        return self._each(of_segment, past)

    def _log_joint(self, past: Past, values: _PerSlot, borrows: Array) -> _PerSlot:
        # There is no forecast while slot 0 is undefined, whatever the others can do.
        values = jnp.where(borrows | jnp.isnan(values[0]), values[0], values)
        return times(self._log_priors(past, past.stats.forecasting), values)

    def _forecast(self, past: Past) -> Forecast:
        def log_prob(x: Array) -> Scalar:
            return jax.nn.logsumexp(self._log_joint(past, *self._log_probs(past, x)))

        def law() -> NextLaw:
            log_priors = self._log_priors(past, past.stats.forecasting)
            borrows = self._log_probs(past, self._space.cast(past.stats.last))[1]
            slots = jnp.where(borrows | (log_priors == -jnp.inf), 0, jnp.arange(len(borrows)))
            kinds = [lambda i: self.predictor._forecast(_segment(past, slots[i])).law()]
            return Blend(log_priors[None], kinds, past.stats.last.shape)

        return self.predictor._forecast(_segment(past, 0))._replace(log_prob=log_prob, law=law)

    def _update(self, past: Past, x: Array, is_gap: Array | None = None) -> _Segments:
        return self._stepped(past, x, is_gap, jax.nn.logsumexp)[0]

    def _stepped(
        self, past: Past, x: Array, is_gap: Array | None, total: _Total
    ) -> tuple[_Segments, Bool[Array, ""]]:
        """The next segments, and whether x bore on their weights, which have a `total` of 1."""

        def skip() -> tuple[_Segments, Array]:
            stats = self._each(lambda own: self.predictor._learner._update(own, x, is_gap), past)
            skipped = past.stats.skipped.at[past.stats.next].add(1)
            return past.stats._replace(stats=stats, skipped=skipped), jnp.array(False)

        if is_gap is None:
            return self._advanced(past, x, total)
        return jax.lax.cond(is_gap, skip, lambda: self._advanced(past, x, total))

    def _advanced(self, past: Past, x: Array, total: _Total) -> tuple[_Segments, Array]:
        old, learner, ages = past.stats, self.predictor._learner, past.count - past.stats.starts
        values, borrows = self._log_probs(past, x)
        new = old._replace(stats=self._each(lambda own: learner._update(own, x), past))
        evidence, _ = self._each(
            lambda own: skipping_non_finite(lambda: (learner._log_evidence(own, x), None)),
            Past(new, past.count + 1),
        )
        # A borrowed forecast punishes the true start of a large change, so evidence replaces it.
        is_rescored = jnp.where(ages == 0, borrows, old.is_rescored)
        has_evidence = is_rescored & jnp.isfinite(evidence)
        gains = jnp.where(
            has_evidence & (borrows | (ages < _SETTLED)), evidence - old.scores, values
        )
        # No segment starts until slot 0 has a score to compare it with.
        lent = jnp.where(jnp.isnan(values[0]) & (old.scores[0] != 0), gains[0], values[0])
        is_unscored = borrows & ~has_evidence
        gains = jnp.where(is_unscored | jnp.isnan(lent), lent, gains)
        joint = times(self._log_priors(past, old.log_weights), gains)
        log_weights = jnp.where(counts := _is_law(joint), joint, old.log_weights)
        scores = old.scores + jnp.where(counts & jnp.isfinite(gains), gains, 0)
        freed, heir = _closest(log_weights, ages, is_unscored | (ages < self._youth))
        kept = _merged(log_weights, freed, heir, total)
        earned = self._log_joint(past, values, borrows)
        earned = _merged(jnp.where(_is_law(earned), earned, old.forecasting), freed, heir, total)
        return _Segments(
            jax.tree.map(lambda a, b: a.at[freed].set(b), new.stats, self.predictor.init()._stats),
            old.starts.at[freed].set(past.count + 1),
            kept,
            freed,
            real(x),
            old.skipped.at[freed].set(old.skipped[old.next]),
            is_rescored,
            jnp.where(has_evidence, evidence, scores).at[freed].set(0),
            _nudged(earned, kept),
        ), counts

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


def _is_law(log_weights: _PerSlot) -> Bool[Array, ""]:
    return jnp.all(log_weights < jnp.inf) & jnp.any(log_weights > -jnp.inf)


def _nudged(earned: _PerSlot, rescored: _PerSlot) -> _PerSlot:
    """Slot 0 keeps the weight that it has earned, which bounds the loss against it."""
    own, other = jnp.maximum(earned[1:], -1e30), jnp.maximum(rescored[1:], -1e30)
    shared = jax.nn.logsumexp(own) + jax.nn.log_softmax(other) + math.log(_SHARE)
    rest = jnp.logaddexp(own + math.log1p(-_SHARE), shared)
    return earned.at[1:].set(jnp.where(rest > -1e29, rest, -jnp.inf))


def _merged(log_weights: _PerSlot, freed: Array, heir: Array, total: _Total) -> _PerSlot:
    pair, is_used = log_weights[jnp.stack([freed, heir])], log_weights[freed] > -jnp.inf
    both = jnp.where(is_used, total(jnp.where(is_used, pair, 0)), pair[1])
    return log_weights.at[heir].set(both).at[freed].set(-jnp.inf) - total(log_weights)


def _closest(log_weights: _PerSlot, ages: Array, is_young: Array) -> tuple[Array, Array]:
    """The slot to free, and the likelier neighbour that takes over its weight.

    The start of a small change looks unlikely for long, so it is not enough to keep the likeliest.
    Two starts are about as good as each other if they are close beside their age.
    """
    order = jnp.argsort(-ages)
    pairs, logs = jnp.stack([order[:-1], order[1:]]), log_weights - log_weights.max()
    freed, heirs = jnp.where((logs[pairs[0]] < logs[pairs[1]]) & (pairs[0] > 0), pairs, pairs[::-1])
    doubts = 1 - jnp.where(is_young & (logs > -jnp.inf), 0, logs)
    costs = jnp.abs(ages[freed] - ages[heirs]) / (ages[freed] + 1) / doubts[freed] ** 2
    least = jnp.argmin(jnp.where(logs[freed] > logs[heirs], jnp.inf, costs))
    return freed[least], heirs[least]


def change_points(
    predictor: Switching,
    data: object,
    *,
    covariates: PyTree = None,
    missing: Literal["raise", "skip"] = "raise",
) -> Int[np.ndarray, " changes"]:
    """The starts, without 0, of the segmentation that maximises hᵏ (1 − h)ⁿ⁻ᵏ Π p(segment).

    It is the recursion of `Switching`, with a maximum in place of the sum. `missing` is as for
    `prequential`, and a position counts skipped rows too.

    >>> bits = [0] * 12 + [1] * 12 + [0] * 12
    >>> change_points(Switching(Bayes(Bernoulli()), hazard=0.01), bits).tolist()
    [12, 24]
    """
    if not isinstance(predictor, Switching):
        raise TypeError(
            "`predictor` must be a `Switching`, such as `Switching(Bayes(Normal()), hazard=0.01)`, "
            f"got {type(predictor).__name__}."
        )
    check_choice(missing, "missing", ("raise", "skip"))
    reader = Reader(predictor._space, predictor._name)
    steps = reader.steps(data, covariates, skip=missing == "skip")
    reader.check_room(0, steps.size, gaps := steps.gaps())
    # The young cannot be told apart yet, so they get slots of their own.
    room = min(predictor.capacity + predictor._youth, steps.size)
    roomy = Switching(predictor.predictor, hazard=predictor.hazard, capacity=room)
    found = compiled_call(_likeliest_starts, roomy, steps, gaps if missing == "skip" else None)
    if not is_concrete(found):
        raise TypeError("The number of changes depends on the data. Call this outside `jit`.")
    (starts, counted), failure = jax.tree.map(np.asarray, found)
    if failure:
        raise ValueError(f"{predictor._label} failed, because {advice(failure)}.")
    if len(ignored := np.flatnonzero(~counted & ~gaps & (np.cumsum(counted) >= counted.any()))):
        warn(
            f"{predictor._label} is undefined, or gives no chance to the point, at step "
            f"{ignored[0]}. Such steps, {len(ignored)} in all, were left out. "
            f"{predictor._why_undefined(predictor.init())}"
        )
    changes = [steps.size]
    while changes[-1]:
        changes.append(starts[changes[-1] - 1])
    return np.array(changes[-2:0:-1], int)


def _likeliest_starts(predictor: Switching, steps: Steps, gaps: Array | None) -> PyTree:
    """For each step, the last start in the likeliest segmentation of the points up to it."""

    def step(past: Past, inputs: tuple[Steps, Array | None]) -> tuple[Past, tuple[Array, Array]]:
        (x, covariates), is_gap = inputs
        new, counts = predictor._stepped(past._replace(covariates=covariates), x, is_gap, jnp.max)
        learned = 1 if is_gap is None else ~is_gap
        return Past(new, past.count + learned), (new.positions[new.log_weights.argmax()], counts)

    rows = (steps if gaps is None else steps.filled(gaps)).checked(predictor._space)[0]
    past, found = jax.lax.scan(step, predictor.init()._past(), (rows, gaps))
    return found, predictor._trouble(past)
