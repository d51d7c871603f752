"""Mixtures of laws: of a few that differ in kind, or of a stack that differ only in their state."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._core.types import Point
from ..._quadrature.floats import nan_unless
from .base import Draws, Marginals, NextLaw, chosen

LogWeights = Float[Array, " parts"]


class Blend(NextLaw):
    """A mixture of a few laws."""

    def __init__(self, log_weights: LogWeights, laws: Sequence[NextLaw]):
        self._log_weights, self._laws = log_weights, laws

    def moments(self, order: int) -> tuple[Point, Point]:
        means, variances = zip(*(law.moments(order) for law in self._laws), strict=True)
        return _pooled(self._log_weights, jnp.stack(means), jnp.stack(variances))

    def marginals(self) -> Marginals:
        return Partial(_listed_cdf, self._log_weights, [law.marginals() for law in self._laws])

    def draw(self, key: PRNGKeyArray, num: int) -> Draws:
        which, key = jax.random.split(key)
        each = jnp.stack([law.draw(key, num) for law in self._laws])
        draws = each[chosen(which, jnp.exp(self._log_weights), num), jnp.arange(num)]
        return nan_unless(~jnp.isnan(_mixed(self._log_weights, each)), draws)


class Stack(NextLaw):
    """A mixture of `law_of(state)` over the rows of `states`, built in turn and not as a batch."""

    def __init__(
        self, log_weights: LogWeights, law_of: Callable[[PyTree], NextLaw], states: PyTree
    ):
        self._log_weights, self._law_of, self._states = log_weights, law_of, states

    def moments(self, order: int) -> tuple[Point, Point]:
        each = jax.lax.map(lambda state: self._law_of(state).moments(order), self._states)
        return _pooled(self._log_weights, *each)

    def marginals(self) -> Marginals:
        each = jax.lax.map(lambda state: self._law_of(state).marginals(), self._states)
        return Partial(_stacked_cdf, self._log_weights, each)

    def draw(self, key: PRNGKeyArray, num: int) -> Draws:
        which, key = jax.random.split(key)
        choices = chosen(which, jnp.exp(self._log_weights), num)

        def of_part(part: Array) -> Draws:
            return self._law_of(jax.tree.map(lambda a: a[part], self._states)).draw(key, num)

        def fill(part: Array, draws: Draws) -> Draws:
            here = (choices == part).reshape(num, *[1] * (draws.ndim - 1))
            return jax.lax.cond(
                jnp.any(here), lambda: jnp.where(here, of_part(part), draws), lambda: draws
            )

        like = jax.eval_shape(of_part, jnp.array(0))
        draws = jax.lax.fori_loop(0, len(self._log_weights), fill, jnp.zeros(like.shape, float))
        return nan_unless(~jnp.isnan(self._log_weights).any(), draws)


def _mixed(log_weights: LogWeights, values: Array) -> Array:
    """A part of weight 0 is ignored. An infinite value counts, however small its weight."""
    logs = log_weights.reshape(-1, *[1] * (values.ndim - 1))
    values = jnp.where(logs == -jnp.inf, 0, values)
    return jnp.sum(jnp.exp(jnp.where(jnp.isinf(values), 0 * logs, logs)) * values, 0)


def _pooled(log_weights: LogWeights, means: Array, variances: Array) -> tuple[Point, Point]:
    mean = _mixed(log_weights, means)
    variance = _mixed(log_weights, variances + (means - mean) ** 2)
    return mean, jnp.where(jnp.isinf(mean), jnp.inf, variance)


def _blended_cdf(log_weights: LogWeights, values: Array) -> Point:
    # The divisor has the same rounding errors, so the top is exactly 1.
    return _mixed(log_weights, values) / _mixed(log_weights, jnp.ones_like(values))


def _listed_cdf(log_weights: LogWeights, each: list[Marginals], x: Point) -> Point:
    return _blended_cdf(log_weights, jnp.stack([cdf(x) for cdf in each]))


def _stacked_cdf(log_weights: LogWeights, each: Marginals, x: Point) -> Point:
    return _blended_cdf(log_weights, jax.vmap(lambda cdf: cdf(x))(each))
