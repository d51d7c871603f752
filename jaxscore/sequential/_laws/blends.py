"""A mixture of laws."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._compiler.program import closed_over, trace
from ..._core.types import Point, Shape
from ..._quadrature.floats import nan_unless, real
from .base import Draws, Marginals, NextLaw, chosen


class Blend(NextLaw):
    """The mixture in which the law `kinds[k](i)`, of points of this shape, has the weight [k, i].

    Each kind is compiled once, however many parts it has, and those are built in turn.
    """

    def __init__(
        self,
        log_weights: Float[Array, "kinds parts"],
        kinds: Sequence[Callable[[Array], NextLaw]],
        shape: Shape,
    ):
        self._log_weights, self._kinds, self._shape = log_weights, kinds, shape

    def _each(self, ask: Callable[[NextLaw], PyTree]) -> list[PyTree]:
        """For each kind, a stack of its parts' answers."""
        parts = jnp.arange(self._log_weights.shape[1])
        return [jax.lax.map(lambda i, kind=kind: ask(kind(i)), parts) for kind in self._kinds]

    def _mixed(self, values: Float[Array, "kinds parts *shape"]) -> Point:
        """A part of weight 0 is ignored. An infinite value counts, however small its weight."""
        logs = self._log_weights.reshape(self._log_weights.shape + (1,) * len(self._shape))
        values = jnp.where(logs == -jnp.inf, 0, values)
        return jnp.sum(jnp.exp(jnp.where(jnp.isinf(values), 0 * logs, logs)) * values, (0, 1))

    def moments(self, order: int) -> tuple[Point, Point]:
        means, variances = jnp.array(self._each(lambda law: law.moments(order))).swapaxes(0, 1)
        mean = self._mixed(means)
        variance = self._mixed(variances + (means - mean) ** 2)
        return mean, jnp.where(jnp.isinf(mean), jnp.inf, variance)

    def marginals(self) -> Marginals:
        def stackable(law: NextLaw) -> Partial:
            # Its tables become leaves, so that the search for a quantile does not rebuild them.
            program = trace(law.marginals(), real(jnp.zeros(self._shape)))
            closed = program.with_constants_as_inputs()
            return Partial(lambda *args: closed(*args)[0], *closed_over(program))

        stacks = self._each(stackable)

        def cdf(x: Point) -> Point:
            values = jnp.stack([jax.vmap(lambda part: part(x))(stack) for stack in stacks])
            # The divisor has the same rounding errors, so the top is exactly 1.
            return self._mixed(values) / self._mixed(jnp.ones_like(values))

        return cdf

    def draw(self, key: PRNGKeyArray, num: int) -> Draws:
        which, key = jax.random.split(key)
        choices = chosen(which, jnp.exp(self._log_weights).ravel(), num)
        size = self._log_weights.shape[1]

        def add(k: int, i: Array, draws: Draws) -> Draws:
            here = (choices == k * size + i).reshape(num, *[1] * len(self._shape))

            def own() -> Draws:
                values = self._kinds[k](i).draw(key, num)
                return draws + jnp.where(here | jnp.isnan(values), values, 0)

            # A kind's first part shows whether it is defined, so that is tried even if not chosen.
            is_needed = (self._log_weights[k, i] > -jnp.inf) & (jnp.any(here) | (i == 0))
            return jax.lax.cond(is_needed, own, lambda: draws)

        draws = real(jnp.zeros((num, *self._shape)))
        for k in range(len(self._kinds)):
            draws = jax.lax.fori_loop(0, size, functools.partial(add, k), draws)
        return nan_unless(~jnp.isnan(self._log_weights).any(), draws)
