"""Families on the outcomes 0, …, k − 1, which need only a count of each."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Bool, PyTree

from ..._checking import checked_count
from ..._domains.base import Domain
from ..._domains.discrete import Outcomes
from ..._quadrature.floats import by_precision, log_range, nan_unless, real, resolution
from ..._types import Scalar
from .._forecasts import Expansion, Forecast, Past, Prior, Vector
from .._log_densities import deviance, limit_at_zero, log_or_minus_inf
from .._posteriors import continued, posterior_outcomes, times
from .built_in import BuiltIn


class OnOutcomes(BuiltIn):
    """A family whose points are the integers 0, …, k − 1."""

    @property
    def support(self) -> Domain:
        return Outcomes(self._outcomes)

    @property
    def _outcomes(self) -> int:
        return 2

    def _refusal(self) -> str:
        return f"is not an outcome. Code the outcomes as the integers 0 to {self._outcomes - 1}."


class Tallied(OnOutcomes):
    """The parameters are the probabilities of all outcomes but one, which is implied."""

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

    def _snml(self, past: Past, prior: Prior) -> Forecast:
        if prior is None:
            return self._additive(past, 1)
        return self._weighted(past, prior, 2, jnp.zeros(self._outcomes))

    def _joint(self, past: Past, prior: Prior) -> Forecast:
        # (n + 1)ⁿ⁺¹/nⁿ is SNML's n + 1, times (1 + 1/n)ⁿ.
        counts = real(self._tally(past)[0])
        return self._weighted(past, prior, 1, counts * jnp.log1p(1 / jnp.maximum(counts, 1)))

    def _weighted(self, past: Past, prior: Prior, power: int, log_factors: Array) -> Forecast:
        counts, t = self._tally(past)

        def log_beta(y: Array) -> Scalar:
            shares = real(counts + (jnp.arange(self._outcomes) == y)) / (t + 1)

            def nudged(small: ArrayLike) -> Scalar:
                # Only the implied probability is found by a subtraction, which needs a margin.
                smalls = self._completed(jnp.full(self._size, small * resolution()), small)
                p = jnp.where(shares == 0, smalls, shares)
                return self._log_beta(past, prior, self._free(p / jnp.sum(p)))

            return limit_at_zero(nudged, by_precision(1e-3, 1e-7))

        weights = jnp.log1p(real(counts)) + log_factors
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

    def _contains(self, params: Vector) -> Bool[Array, ""]:
        return jnp.all(self._shares(params) > 0)

    def _log_density(self, params: Vector, x: Array, covariates: PyTree) -> Scalar:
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
