"""Log-densities in forms that subtract no large numbers, and the integrals that a prior needs."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array

from .._core.types import Scalar
from .._quadrature.adaptive import LogFunction, log_integral
from .._quadrature.floats import by_precision, log_range, nan_unless, real, resolution
from ._factors import Factor
from ._forecasts import Forecast, Vector

LOG_2PI = math.log(2 * math.pi)
Likelihood = Callable[[Vector, Array], Scalar]
# The evidence's prior holds as much information as this many of the points themselves.
_PRIOR_POINTS = 8
# Few residuals may be small by chance, which magnifies a gain of g nats by 1 + rank/freedom. That
# is taken back for this g, about what a change point must gain.
_USUAL_GAIN = 12
# The fewest residuals of 0 that show an exact fit. Fewer may be ties in rounded data.
_FEWEST_EXACT = 16


def log_or_minus_inf(value: Array) -> Array:
    """log(value), whose derivative at 0 cannot spoil that of a sum of probabilities."""
    return jnp.where(value == 0, -jnp.inf, jnp.log(jnp.where(value == 0, 1, value)))


def limit_at_zero(log_f: Callable[[float], Array], small: float) -> Array:
    """The limit of log f(δ) as δ → 0, where f behaves like a power of δ: finite, or ±inf."""
    far, near = jax.vmap(log_f)(real([small, small / 16]))  # pyright: ignore[reportArgumentType]
    change = jnp.where(near == far, 0, near - far)
    return jnp.where(jnp.abs(change) > 0.01, jnp.sign(change) * jnp.inf, near + change / 15)


def log_normal(residual: Array, variance: Array) -> Array:
    return -(residual**2 / variance + jnp.log(variance) + LOG_2PI) / 2


def log_normal_evidence(factor: Factor, t: Scalar, k: int, known: Array | float | None) -> Scalar:
    """Schwarz's, at any rank, for regressing each column past the first k on those before it."""
    squares, ranks = factor.pivots.value[k:], jnp.cumsum(factor.pivots.high > 0)[k - 1 : -1]
    price, freedom = jnp.log1p(t / _PRIOR_POINTS), t - ranks
    if known is not None:
        return -jnp.sum(t * (jnp.log(known) + LOG_2PI) + squares / known + ranks * (price + 1)) / 2
    is_exact = ~factor.independent()[k:]
    variances = jnp.where(is_exact, math.exp(-2 * log_range()), squares / freedom)
    each = t * (jnp.log(variances) + LOG_2PI + 1) + (ranks + 1) * price
    total = -jnp.sum(each / 2 + _USUAL_GAIN * ranks / freedom)
    return nan_unless(jnp.all(freedom >= jnp.where(is_exact, _FEWEST_EXACT, 1)), total)


def log_student(distance: Array, log_det: Array, freedom: Array, dim: int = 1) -> Scalar:
    """The Student density, from the squared Mahalanobis distance and the log det of the scale."""
    a, b = freedom / 2, dim / 2
    # This is log Γ(a + b)/(Γ(a) aᵇ), in a form that does not subtract large numbers.
    ratio = (a + b - 0.5) * jnp.log1p(b / a) - b + _stirling_error(a + b) - _stirling_error(a)
    return ratio - (dim * LOG_2PI + log_det) / 2 - (a + b) * jnp.log1p(distance / freedom)


def _stirling_error(x: Array) -> Array:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π, for x > 0."""
    threshold = by_precision(3, 15)
    small, r = jnp.minimum(x, threshold + 1), 1 / jnp.maximum(x, threshold - 1)
    series = r * jnp.polyval(real([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12]), r * r)
    direct = gammaln(small) - (small - 0.5) * jnp.log(small) + small - LOG_2PI / 2
    return jnp.where(x < threshold, direct, series)


def log_poisson_peak(x: Array) -> Array:
    """log(xˣ e⁻ˣ/x!). The Poisson log-probability is this minus the deviance."""
    positive = jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, -_stirling_error(positive) - (LOG_2PI + jnp.log(positive)) / 2, 0)


def deviance(x: Array, mean: Array, gap: Array | None = None) -> Array:
    """x log(x/mean) − x + mean, without cancellation. `gap` is x − mean, if known better."""
    gap = x - mean if gap is None else gap
    inside = (x > 0) & (mean > 0)
    a, b = jnp.where(inside, x, 1), jnp.where(inside, mean, 1)
    v = gap / (a + b)
    close = jnp.abs(v) < 0.1
    v = jnp.where(close, v, 0)
    series = gap * v + 2 * a * v**3 * jnp.polyval(1 / real(range(17, 1, -2)), v * v)
    value = jnp.where(close, series, a * jnp.log(a / b) - gap)
    return jnp.where(inside, value, jnp.where(x > 0, jnp.inf, mean))


def log_gamma_kernel(shape: Array, rate: Array, offset: Array) -> Array:
    """log(uˢʰᵃᵖᵉ exp(−rate·(u − 1))) at u = exp(offset), accurate near u = 1."""
    close = jnp.abs(offset) < 0.1
    small = jnp.where(close, offset, 0)
    terms = real([1 / math.factorial(n) for n in range(10, 1, -1)])
    series = (shape - rate) * small - rate * small**2 * jnp.polyval(terms, small)
    direct = shape * offset - rate * jnp.expm1(jnp.minimum(offset, log_range()))
    return jnp.where(close, series, direct)


def posterior_predictive(log_posterior: LogFunction, log_prob: Likelihood, dim: int) -> Forecast:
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
    log_posterior: LogFunction,
    log_prob: Likelihood,
    dim: int,
    outcomes: int,
    integrate: Callable[[LogFunction, int], Scalar] = log_integral,
) -> Forecast:
    """`posterior_predictive` for a few outcomes, whose integrals add up to the normaliser."""

    def log_evidence(x: Array) -> Scalar:
        return integrate(lambda z: times(log_posterior(z), log_prob(z, x)), dim)

    logs = jax.nn.log_softmax(jax.lax.map(log_evidence, jnp.arange(outcomes)))
    return Forecast(lambda x: logs[x])


def times(log_weight: Array, log_factor: Array) -> Array:
    """The log of a product, in which a weight of 0 outweighs a factor that has overflowed."""
    return jnp.where(log_weight == -jnp.inf, -jnp.inf, log_weight + log_factor)


def continued(log_f: LogFunction, free: Vector, nearest: Vector) -> Scalar:
    """log f(free), continued linearly from the `nearest` point that floats can represent.

    The coordinates are logarithms, so this is exact for a prior with power-law tails.
    """
    value, change = jax.jvp(log_f, (nearest,), (free - nearest,))
    return times(value, jnp.where(jnp.isnan(change), 0, change))


def power_of_variance(prior: LogFunction, k: int) -> tuple[Scalar, Array]:
    """a, and whether the prior is 1/varianceᵃ at k coefficients and a variance of every size."""
    logs, rng = np.linspace(-log_range(), log_range(), 129), np.random.default_rng(0)
    coefficients = rng.normal(size=(len(logs), k)) * np.exp(rng.permutation(logs))[:, None]
    with jax.ensure_compile_time_eval():
        values = jax.vmap(prior)(real(np.c_[coefficients, np.exp(logs)]))
        power = (values[0] - values[-1]) / (2 * log_range())
        misfit = jnp.ptp(values + power * real(logs)) / (1 + jnp.abs(values).max())
        return power, misfit < 32 * resolution()


def prior_in_logarithm(prior: LogFunction, free: Vector) -> Scalar:
    """The log prior density of `free`, whose last entry is the logarithm of the last parameter."""

    def log_density(free: Vector) -> Scalar:
        return prior(free.at[-1].set(jnp.exp(free[-1]))) + free[-1]

    return continued(log_density, free, free.at[-1].set(free[-1].clip(-log_range(), log_range())))
