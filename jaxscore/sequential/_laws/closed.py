"""Laws with formulas: normal and Student, exponential and Lomax, and a list of outcomes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.special import betainc, ndtr
from jaxtyping import Array, PRNGKeyArray

from ..._core.types import Point, Scalar
from ..._quadrature.floats import by_precision, nan_unless, real
from .._log_densities import log_student
from .base import Draws, Marginals, NextLaw, chosen


class Elliptical(NextLaw):
    """centre + root · z, for a z that is standard normal, or Student if it has `freedom`."""

    def __init__(self, centre: Point, root: Array, freedom: Scalar | None = None):
        self._root = root.reshape(centre.size, centre.size)
        self._scale = jnp.linalg.norm(self._root, axis=1).reshape(centre.shape)
        self._centre, self._freedom = nan_unless(jnp.isfinite(self._scale), centre), freedom

    def moments(self, order: int) -> tuple[Point, Point]:
        if (n := self._freedom) is None:
            return self._centre, self._scale**2
        widening = jnp.where(n > 2, n / (n - 2), jnp.inf)
        return nan_unless(n > 1, self._centre), self._scale**2 * widening

    def marginals(self) -> Marginals:
        standard = ndtr if self._freedom is None else lambda z: _student_cdf(z, self._freedom)
        return lambda x: standard((x - self._centre) / self._scale)

    def draw(self, key: PRNGKeyArray, num: int) -> Draws:
        first, second = jax.random.split(key)
        z = jax.random.normal(first, (num, len(self._root)), float)
        if (n := self._freedom) is not None:
            n = jnp.where(n > 0, n, 1)  # Otherwise the law is undefined.
            z *= jnp.sqrt(n / jax.random.chisquare(second, n, (num, 1), float))
        return self._centre + (z @ self._root.T).reshape(num, *self._centre.shape)


@jax.custom_jvp
def _student_cdf(z: Array, freedom: Scalar) -> Array:
    # JAX's incomplete beta function loses a digit for each tenfold rise in the degrees of freedom.
    # Past this many, Hill's (1970) expansion about the normal law is the more accurate.
    many = by_precision(16, 1000)
    n, squared, is_central = jnp.clip(freedom, 1e-3, many), z**2, jnp.abs(z) < 1
    a, b = jnp.where(is_central, 0.5, n / 2), jnp.where(is_central, n / 2, 0.5)
    part = betainc(a, b, jnp.where(is_central, squared, n) / (n + squared))
    exact = jnp.where(is_central, 1 - part, part) / 2
    y, c = (freedom - 0.5) * jnp.log1p(squared / freedom), 48 * (freedom - 0.5) ** 2
    y = jnp.minimum(y, 2000)  # The tail is 0 by then.
    series = jnp.polyval(real([-0.4, -3.3, -24, -85.5]), y) / (0.8 * y**2 + 100 + c) + y + 3
    tail = jnp.where(freedom > many, ndtr(-(series / c + 1) * jnp.sqrt(y)), exact)
    return jnp.where(z > 0, 1 - tail, tail)


@_student_cdf.defjvp
def _(primals: tuple[Array, Scalar], tangents: tuple[Array, Scalar]) -> tuple[Array, Array]:
    (z, freedom), step = primals, primals[1] * by_precision(1e-2, 1e-4)
    # JAX has no derivative of the incomplete beta function in its shape, which a prior may move.
    slope = (_student_cdf(z, freedom + step) - _student_cdf(z, freedom - step)) / (2 * step)
    density = jnp.exp(log_student(z**2, real(0), freedom))
    return _student_cdf(z, freedom), density * tangents[0] + slope * tangents[1]


class Waiting(NextLaw):
    """The exponential law or, with `shape`, Lomax's: P(X > x) = (1 + rate · x/shape)⁻ˢʰᵃᵖᵉ."""

    def __init__(self, rate: Scalar, shape: Scalar | None = None):
        self._rate, self._shape = rate, shape

    def moments(self, order: int) -> tuple[Point, Point]:
        if (n := self._shape) is None:
            return 1 / self._rate, 1 / self._rate**2
        mean = jnp.where(n > 1, n / (n - 1), jnp.inf) / self._rate
        return mean, mean**2 * jnp.where(n > 2, n / (n - 2), jnp.inf)

    def marginals(self) -> Marginals:
        def cdf(x: Scalar) -> Scalar:
            z, n = self._rate * jnp.maximum(x, 0), self._shape
            return -jnp.expm1(-z if n is None else -n * jnp.log1p(z / n))

        return cdf

    def draw(self, key: PRNGKeyArray, num: int) -> Draws:
        e, n = jax.random.exponential(key, (num,), float), self._shape
        return (e if n is None else n * jnp.expm1(e / n)) / self._rate


class Atoms(NextLaw):
    """A law on a list of points. It is undefined if any has a NaN probability."""

    def __init__(
        self, log_prob: Callable[[Array], Scalar], points: Array, weights: Array | float = 1.0
    ):
        shares = weights * jnp.exp(jax.lax.map(log_prob, points, batch_size=256))
        self._points, self._shares = real(points), shares / jnp.sum(shares)

    def moments(self, order: int) -> tuple[Point, Point]:
        mean = jnp.tensordot(self._shares, self._points, 1)
        return mean, jnp.tensordot(self._shares, (self._points - mean) ** 2, 1)

    def marginals(self) -> Marginals:
        def cdf(x: Point) -> Point:
            below = jnp.tensordot(self._shares, real(self._points <= x), 1)
            return below / (below + jnp.tensordot(self._shares, real(self._points > x), 1))

        return cdf

    def draw(self, key: PRNGKeyArray, num: int) -> Draws:
        draws = self._points[chosen(key, self._shares, num)]
        return nan_unless(jnp.isfinite(jnp.sum(self._shares)), draws)
