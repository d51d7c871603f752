"""What an arbitrary prior needs: integrals over the parameters, or over the next point."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._quadrature.adaptive import log_integral
from .._quadrature.floats import log_range
from .._types import Scalar
from ._forecasts import Forecast, Vector

OfVector = Callable[[Vector], Scalar]
Likelihood = Callable[[Vector, Array], Scalar]


def posterior_predictive(log_posterior: OfVector, log_prob: Likelihood, dim: int) -> Forecast:
    """∫ p(x | z) posterior(z) dz. The posterior need not be normalised."""

    def predict(x: Array) -> Scalar:
        # Each has nodes of its own, because an outlier moves the mass far from the posterior's.
        def log_evidence(with_x: Array) -> Scalar:
            return log_integral(
                lambda z: times(log_posterior(z), jnp.where(with_x, log_prob(z, x), 0)), dim
            )

        before, after = jax.lax.map(log_evidence, jnp.array([False, True]))
        return after - before

    return Forecast(predict)


def posterior_outcomes(
    log_posterior: OfVector,
    log_prob: Likelihood,
    dim: int,
    outcomes: int,
    integrate: Callable[[OfVector, int], Scalar] = log_integral,
) -> Forecast:
    """`posterior_predictive` for a few outcomes, whose integrals add up to the normaliser."""

    def log_evidence(x: Array) -> Scalar:
        return integrate(lambda z: times(log_posterior(z), log_prob(z, x)), dim)

    logs = jax.nn.log_softmax(jax.lax.map(log_evidence, jnp.arange(outcomes)))
    return Forecast(lambda x: logs[x])


def times(log_weight: Array, log_factor: Array) -> Array:
    """The log of a product, in which a weight of 0 outweighs a factor that has overflowed."""
    return jnp.where(log_weight == -jnp.inf, -jnp.inf, log_weight + log_factor)


def continued(log_f: OfVector, free: Vector, nearest: Vector) -> Scalar:
    """log f(free), continued linearly from the `nearest` point that floats can represent.

    The coordinates are logarithms, so this is exact for a prior with power-law tails.
    """
    value, change = jax.jvp(log_f, (nearest,), (free - nearest,))
    return times(value, jnp.where(jnp.isnan(change), 0, change))


def prior_in_logarithm(prior: OfVector, free: Vector) -> Scalar:
    """The log prior density of `free`, whose last entry is the logarithm of the last parameter."""

    def log_density(free: Vector) -> Scalar:
        return prior(free.at[-1].set(jnp.exp(free[-1]))) + free[-1]

    return continued(log_density, free, free.at[-1].set(free[-1].clip(-log_range(), log_range())))
