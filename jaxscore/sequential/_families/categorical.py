"""Families on the outcomes 0, …, k − 1, which need only a count of each."""

import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Int, PyTree

from ..._core.settings import check_memory, checked_count
from ..._core.types import Scalar
from ..._domains.base import Domain
from ..._domains.discrete import Outcomes
from ..._quadrature.adaptive import LogFunction
from ..._quadrature.floats import by_precision, log_range, nan_unless, real, resolution
from .._forecasts import Expansion, Forecast, Past, Prior, Vector
from .._laws.base import NextLaw
from .._laws.closed import Atoms
from .._log_densities import (
    continued,
    deviance,
    limit_at_zero,
    log_or_minus_inf,
    posterior_outcomes,
    times,
)
from .base import Family
from .learner import FamilyLearner


class OnOutcomes(FamilyLearner, Family):
    """A family whose points are the integers 0, …, k − 1."""

    @property
    def support(self) -> Domain:
        return Outcomes(self._outcomes)

    @property
    def _outcomes(self) -> int:
        return 2

    def _tabulated(self, past: Past, log_prob: LogFunction) -> NextLaw:
        return Atoms(log_prob, jnp.arange(self._outcomes))

    @property
    def _refusal(self) -> str:
        return f"is not an outcome. Code the outcomes as the integers 0 to {self._outcomes - 1}."


class Tallied(OnOutcomes):
    """A family that counts outcomes. Its parameters are all probabilities but an implied one."""

    _needs: ClassVar[str] = (
        "The estimate needs one observation, and is on the boundary until every outcome is seen."
    )

    @property
    def _implied(self) -> int:
        return self._outcomes - 1

    @property
    def _size(self) -> int:
        return self._outcomes - 1

    def statistic(self, x: ArrayLike) -> Array:
        return self._present(self._free(real(jnp.arange(self._outcomes) == x)))

    def estimate(self, mean_statistic: ArrayLike) -> Array:
        return real(mean_statistic)

    def _start(self, has_prior: bool) -> PyTree:
        return jnp.zeros(self._outcomes, int)

    def _absorb(self, past: Past, x: Array) -> PyTree:
        return past.stats + (jnp.arange(self._outcomes) == x)

    def _tally(self, past: Past) -> tuple[Array, Scalar]:
        """The counts that bear on the next outcome, and their total: NaN if there are none such."""
        return past.stats, past.t

    def _free(self, entries: Array) -> Array:
        return entries[..., :-1] if self._implied else entries[..., 1:]

    def _completed(self, free: Array, implied: ArrayLike) -> Array:
        return jnp.insert(free, self._implied, implied)

    def _estimate(self, past: Past) -> Vector:
        return self._free(real(past.stats)) / past.t

    def _additive(self, past: Past, pseudocount: ArrayLike) -> Forecast:
        counts, t = self._tally(past)
        extra = real(pseudocount)
        total = t + (jnp.sum(extra) if extra.ndim else self._outcomes * extra)

        def log_prob(x: Array) -> Scalar:
            weight = entry_at(counts, x) + (entry_at(extra, x) if extra.ndim else extra)
            return log_or_minus_inf(weight / total)

        return Forecast(log_prob)

    def _plug_in(self, past: Past) -> Forecast:
        return self._additive(past, 0)

    def _snml(self, past: Past, prior: Prior, *, joint: bool) -> Forecast:
        if prior is None and not joint:
            return self._additive(past, 1)
        counts, t = self._tally(past)

        def log_beta(y: Array) -> Scalar:
            shares = real(counts + (jnp.arange(self._outcomes) == y)) / (t + 1)

            def nudged(small: ArrayLike) -> Scalar:
                # Only the implied probability is found by a subtraction, which needs a margin.
                smalls = self._completed(jnp.full(self._size, small * resolution()), small)
                p = jnp.where(shares == 0, smalls, shares)
                return self._log_beta(past, prior, self._free(p / jnp.sum(p)))

            return limit_at_zero(nudged, by_precision(1e-3, 1e-7))

        weights, power = jnp.log1p(real(counts)), 1 if joint else 2
        if joint:
            # (n + 1)ⁿ⁺¹/nⁿ is SNML's n + 1, times (1 + 1/n)ⁿ.
            weights += real(counts) * jnp.log1p(1 / jnp.maximum(real(counts), 1))
        if prior is not None:
            weights += power * jax.lax.map(log_beta, jnp.arange(self._outcomes), batch_size=256)
        total = jax.nn.logsumexp(weights)
        return Forecast(lambda x: nan_unless(jnp.isfinite(total + t), entry_at(weights, x) - total))

    def _expansion(self, past: Past) -> Expansion:
        counts, t = self._tally(past)
        shares = real(counts) / t

        def terms(x: Array) -> tuple[Scalar, Vector]:
            excess = (1 / entry_at(shares, x) - self._outcomes) / (2 * t)
            step = self._free((jnp.arange(self._outcomes) == x) - shares) / t
            return nan_unless(jnp.all(counts > 0), excess), step

        return Expansion(self._plug_in(past), self._free(shares), terms)

    def _bayes(self, past: Past, prior: Prior) -> Forecast:
        if prior is None:
            return self._additive(past, 0.5)
        counts, t = self._tally(past)
        counts = real(counts)
        smoothed = counts + 1
        scale = jnp.linalg.cholesky(
            jnp.diag(1 / self._free(smoothed)) + 1 / smoothed[self._implied]
        )
        floor = self._completed(jnp.full(self._size, -log_range()), math.log(resolution()) * 2 / 3)

        def log_shares(z: Vector) -> Array:
            logits = jnp.log(smoothed / jnp.max(smoothed)) + self._completed(scale @ z, 0)
            return jax.nn.log_softmax(logits)

        def prior_of_logits(logits: Array) -> Scalar:
            logs = jax.nn.log_softmax(logits)
            return prior(self._free(jnp.exp(logs))) + jnp.sum(logs)

        def log_posterior(z: Vector) -> Scalar:
            logs = log_shares(z)
            likelihood = -jnp.sum(deviance(counts, t * jnp.exp(logs)))
            nearest = jnp.maximum(logs, stop_gradient(floor))
            return times(likelihood, continued(prior_of_logits, logs, nearest)) + 0 * t

        return posterior_outcomes(
            log_posterior, lambda z, x: entry_at(log_shares(z), x), self._size, self._outcomes
        )

    def _obstacle(self, predictor: str, has_prior: bool) -> str | None:
        reason = super()._obstacle(predictor, has_prior)
        return reason and f"{reason} `Additive` is exactly Bayes for any Dirichlet prior."

    def _shares(self, params: Vector) -> Array:
        return self._completed(params, 1 - jnp.sum(params))

    def _log_jeffreys(self, past: Past, params: Vector) -> Scalar:
        return -jnp.sum(jnp.log(self._shares(params))) / 2

    def _log_density(self, params: Vector, x: Array, covariates: PyTree = None) -> Scalar:
        return jnp.log(entry_at(self._shares(params), x))

    def _mean_log_density(self, truth: Vector, params: Vector, covariates: PyTree) -> Scalar:
        return self._shares(truth) @ jnp.log(self._shares(params))


def entry_at(array: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


class Bernoulli(Tallied):
    """Outcomes 0 and 1, with P(1) = p. The parameter is p.

    >>> predictor = PlugIn(Bernoulli())
    >>> float(predictor.params(prequential(predictor, [1, 0, 0, 0]).state))
    0.25
    """

    @property
    def _implied(self) -> int:
        return 0


class Categorical(Tallied):
    """Outcomes 0, …, k − 1, with P(i) = pᵢ. The parameters are the first k − 1 probabilities.

    >>> predictor = SNML(Categorical(3))
    >>> predictor.params(prequential(predictor, [0, 2, 1, 0]).state).tolist()
    [0.5, 0.25]
    """

    k: int = eqx.field(static=True)

    def __init__(self, k: int):
        self.k = checked_count(k, "k", 2)

    @property
    def _outcomes(self) -> int:
        return self.k


class _Chain(NamedTuple):
    """A chain's counts. The current row is apart, since to read and then write forces a copy."""

    table: Int[Array, "contexts k"]
    context: Int[Array, ""]
    row: Int[Array, " k"]
    broken: Int[Array, " k"]  # The counts of the outcomes whose context holds a gap.
    awaited: Int[Array, ""]  # The outcomes still to come before it holds none.


class _Cell(NamedTuple):
    """The counts of one outcome in its context, and of the context."""

    row: Int[Array, "1"]  # Any index finds this entry, since `entry_at` clamps it.
    total: Int[Array, ""]


class Markov(Tallied):
    """A chain on 0, …, k − 1, with one categorical law for each context of `order` outcomes.

    Each context counts its own t, and the first `order` outcomes have no prediction. The
    parameters are the first k − 1 probabilities of each context in turn, where contexts are
    numbered in base k with the oldest outcome first. `log_prior` and the geometry take the
    parameters of one context, and the prior is the same for each, independently.

    A gap ends the context. The `order` outcomes after it are no transitions, and have a
    categorical law of their own.

    >>> run = prequential(Additive(Markov(2), 1), [0, 1, 0, 1])
    >>> np.exp(-run.losses).round(3)
    array([  nan, 0.5  , 0.5  , 0.667], dtype=float32)
    """

    _needs: ClassVar[str] = (
        "Each context needs one observation for its own estimate, which is on the boundary until "
        "every outcome has followed that context."
    )

    k: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    def __init__(self, k: int, *, order: int = 1):
        self.k, self.order = checked_count(k, "k", 2), checked_count(order, "order", 0)
        with np.errstate(over="ignore"):
            cells = np.float64(self.k) ** (self.order + 1)
        table = f"The table of {self.k}^{self.order + 1} counts of {self._name}"
        check_memory(cells, table, "Lower `order`, or merge outcomes to lower `k`")

    @property
    def _outcomes(self) -> int:
        return self.k

    def _start(self, has_prior: bool) -> _Chain:
        table, zero = jnp.zeros((self.k**self.order, self.k), int), jnp.zeros((), int)
        return _Chain(table, zero, jnp.zeros(self.k, int), jnp.zeros(self.k, int), zero)

    def _next(self, context: Array, awaited: Array, x: Array, is_gap: Array) -> tuple[Array, Array]:
        context = (context * self.k + x) % self.k**self.order
        return context, jnp.where(is_gap, self.order, jnp.maximum(awaited - 1, 0))

    def _update(self, past: Past, x: Array, is_gap: Array | None = None) -> _Chain:
        # A branch would copy the table.
        table, context, row, broken, awaited = past.stats
        is_gap = jnp.array(False) if is_gap is None else is_gap
        one = (jnp.arange(self.k) == x) & (past.count >= self.order) & ~is_gap
        row, broken = row + (one & (awaited == 0)), broken + (one & (awaited > 0))
        table = jax.lax.dynamic_update_index_in_dim(table, row, context, 0)
        context, awaited = self._next(context, awaited, x, is_gap)
        return _Chain(table, context, entry_at(table, context), broken, awaited)

    def _cells(self, past: Past, points: Array, gaps: Array) -> tuple[Past, Past]:
        """The past after a whole stream, and a stack of what each point's own count was before it.

        A step touches two numbers, so XLA compiles the loop whole. With a row it would launch
        several kernels at each step, which takes twenty times as long.
        """

        def bumped(counts: Array, index: Array, one: Array) -> tuple[Array, Array]:
            new = entry_at(counts, index) + one
            counts = jax.lax.dynamic_update_index_in_dim(
                counts, new, index, 0, allow_negative_indices=False
            )
            return counts, entry_at(counts, index) - one  # Reading first would force a copy.

        def step(carry: tuple[Array, ...], inputs: tuple[Array, Array]) -> PyTree:
            (cells, totals, context, awaited, count), (x, is_gap) = carry, inputs
            row, one = jnp.where(awaited > 0, -1, context) + 1, (count >= self.order) & ~is_gap
            cells, own = bumped(cells, row * self.k + x, one)
            totals, total = bumped(totals, row, one)
            carry = cells, totals, *self._next(context, awaited, x, is_gap), count + ~is_gap
            return carry, Past(_Cell(own[None], total), count)

        table, context, _, broken, awaited = past.stats
        rows = jnp.vstack([broken, table])
        first = rows.ravel(), rows.sum(1), context, awaited, past.count
        (cells, _, context, awaited, count), each = jax.lax.scan(step, first, (points, gaps))
        broken, table = cells[: self.k], cells[self.k :].reshape(table.shape)
        return Past(_Chain(table, context, entry_at(table, context), broken, awaited), count), each

    def _tally(self, past: Past) -> tuple[Array, Scalar]:
        row = past.stats.row
        if isinstance(past.stats, _Chain):
            row = jnp.where(past.stats.awaited > 0, past.stats.broken, row)
        total = past.stats.total if isinstance(past.stats, _Cell) else jnp.sum(row)
        return row, nan_unless(past.count >= self.order, real(total))

    def _estimate(self, past: Past) -> Vector:
        table = past.stats.table
        return (self._free(real(table)) / real(jnp.sum(table, 1, keepdims=True))).ravel()
