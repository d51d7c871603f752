"""A density normalised over a quadrature, and the scores that it is averaged against."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Shaped

from .._core.parameters import split_estimated, with_jax_arrays
from .._core.settings import check_key, scalar_valued
from .._core.types import AnyRule, Key, LogDensity, Scalar
from .._quadrature.nodes import Quadrature, check_quadrature
from .._rules.base import declared, held_rule, without_noise
from .._rules.guards import guarded

# For each point. The noise averages over the points too, so a few draws go far.
_DRAWS = 64
# More at once are no quicker, and take more memory.
_POINTS_AT_ONCE = 4096


class Law(NamedTuple):
    """A normalised log-density, and the probabilities that it gives a quadrature's points.

    A point of probability 0 is replaced by the likeliest, so that it cannot spoil a derivative.
    """

    logdensity: Callable[[Array], Scalar]
    points: Shaped[Array, "num ..."]
    log_probabilities: Float[Array, " num"]

    def scores(self, rule: AnyRule, logdensity: LogDensity, key: Key) -> Float[Array, "num draws"]:
        """The score at each point. Only a user's own rule is scored for several draws of noise."""
        rule = without_noise(rule)
        if key is None or declared(rule).is_stochastic is False:
            return at_each(lambda x: guarded(rule, logdensity, x, None), self.points)[:, None]

        def of_draws(point: tuple[Array, PRNGKeyArray]) -> Float[Array, " draws"]:
            x, key = point
            return jax.vmap(lambda k: guarded(rule, logdensity, x, k))(
                jax.random.split(key, _DRAWS)
            )

        return at_each(of_draws, (self.points, jax.random.split(key, len(self.points))))

    def mean(self, values: Float[Array, "num draws"]) -> Float[Array, " draws"]:
        probabilities = jnp.exp(self.log_probabilities)[:, None]
        # An infinite score at a point of probability 0 counts for nothing.
        return jnp.sum(probabilities * jnp.where(probabilities == 0, 0, values), 0)


def normalised(logdensity: LogDensity, over: Quadrature) -> Law:
    logdensity = scalar_valued(logdensity)
    points, weights = jnp.asarray(over.points), jnp.asarray(over.weights)

    def replaced(unused: Array, heights: Array) -> Array:
        likeliest = points[jnp.argmax(jnp.where(unused, -jnp.inf, heights))]
        return jnp.where(unused.reshape(-1, *[1] * (points.ndim - 1)), likeliest[None], points)

    heights = jax.lax.stop_gradient(at_each(logdensity, points))
    empty = (heights == -jnp.inf) | (weights == 0)
    log_weights = jnp.log(jnp.where(empty, 1, weights)).astype(heights.dtype)
    heights = at_each(logdensity, replaced(empty, heights))
    # The peak comes off first, or a large constant would round the weights away.
    peak = jax.lax.stop_gradient(jnp.max(heights))
    masses = jnp.where(empty, -jnp.inf, heights - peak + log_weights)
    log_total = jnp.log(jnp.sum(jnp.exp(masses)))
    masses = masses - log_total
    return Law(
        lambda x: logdensity(x) - peak - log_total, replaced(jnp.exp(masses) == 0, masses), masses
    )


def at_each(f: Callable[[PyTree], Array], points: PyTree) -> Array:
    return jax.lax.map(f, points, batch_size=_POINTS_AT_ONCE)


def checked_rule(rule: AnyRule, over: Quadrature, key: Key) -> AnyRule:
    """The rule as a pytree, once the arguments that all functions share are known to be sound."""
    check_quadrature(over)
    check_key(key)
    return held_rule(rule)


def as_vector(params: PyTree) -> tuple[Float[Array, " size"], Callable[[Array], PyTree]]:
    """The entries that `fit` would estimate, in its order, and the way back to the tree."""
    floats, rest = split_estimated(params)
    vector, unravel = ravel_pytree(floats)
    if not vector.size:
        raise ValueError("`params` holds no floating-point entry to vary. Pass float arrays.")
    rest = with_jax_arrays(rest)
    return vector, lambda given: eqx.combine(unravel(given.astype(vector.dtype)), rest)
