"""Arithmetic that stays accurate over long float32 streams, and the handling of NaN."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Bool, Float

from .._types import Scalar

LOG_2PI = math.log(2 * math.pi)


def real(value: Any) -> Array:
    """`value` in the working precision, which is JAX's default."""
    return jnp.asarray(value, jnp.result_type(float))


def resolution() -> float:
    return float(jnp.finfo(jnp.result_type(float)).eps)


def by_precision(single: float, double: float) -> float:
    return double if resolution() < 1e-10 else single


def log_range() -> float:
    """A bound on |log v| within which v² is neither 0 nor infinite."""
    return by_precision(40.0, 320.0)


class Sum(NamedTuple):
    """A running total, held as two floats so that small increments are never lost."""

    high: Array
    low: Array

    @classmethod
    def of(cls, value: Any) -> "Sum":
        return cls(real(value), jnp.zeros_like(real(value)))

    @property
    def value(self) -> Array:
        return self.high + self.low

    def plus(self, increment: Array) -> "Sum":
        # Knuth's two-sum, which recovers the rounding error whichever term is the larger.
        increment = increment + self.low
        high = self.high + increment
        taken = high - self.high
        return Sum(high, (self.high - (high - taken)) + (increment - taken))


def nan_unless(ok: Bool[ArrayLike, "..."], value: Array) -> Array:
    # A product, because selecting NaN would leave the derivatives looking valid.
    return value * jnp.where(ok, 1, jnp.nan).astype(value.dtype)


def log_or_minus_inf(value: Array) -> Array:
    """log(value), whose derivative at 0 cannot spoil that of a sum of probabilities."""
    return jnp.where(value == 0, -jnp.inf, jnp.log(jnp.where(value == 0, 1, value)))


def derivatives_of(value: Array) -> Array:
    """Zero, with every derivative of `value`, which is computed only when they are needed."""
    # Differentiating a scan strips custom rules from its body, except inside a checkpoint. And an
    # enclosing custom rule, as in `prequential`, strips one checkpoint.
    shield = functools.partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    return shield(shield(_zero))(value)


@jax.custom_jvp
def _zero(value: Array) -> Array:
    return jnp.zeros_like(value)


@_zero.defjvp
def _zero_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (value,) = primals
    return jnp.where(jnp.isfinite(value), value - jax.lax.stop_gradient(value), 0), tangents[0]


def limit_at_zero(log_f: Callable[[float], Array], small: float) -> Array:
    """The limit of log f(δ) as δ → 0, where f behaves like a power of δ: finite, or ±inf."""
    far, near = jax.vmap(log_f)(real([small, small / 16]))  # pyright: ignore[reportArgumentType]
    change = jnp.where(near == far, 0, near - far)
    return jnp.where(jnp.abs(change) > 0.01, jnp.sign(change) * jnp.inf, near + change / 15)


def inverse_root(
    matrix: Float[Array, "d d"], floor: ArrayLike = 0
) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """W with WWᵀ = matrix⁻¹, and whether the matrix is positive definite beyond rounding.

    The test ignores the units of the coordinates. A diagonal entry must also exceed `floor`.
    """
    present = jnp.diag(matrix) > floor
    scale = jax.lax.stop_gradient(jnp.where(present, jnp.diag(matrix), 1) ** -0.5)
    lower = jnp.linalg.cholesky(matrix * scale * scale[:, None])
    root = jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(matrix)), lower=True).T
    regular = jnp.all(present) & (jnp.max(jnp.sum(root**2, 1)) < 0.02 / resolution())
    return scale[:, None] * root, regular


def log_normal(residual: Array, variance: Array) -> Array:
    return -(residual**2 / variance + jnp.log(variance) + LOG_2PI) / 2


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
