"""Unit vectors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._compiler.laplacian.derivatives import derivatives
from .._core.settings import as_point, at_least_single
from .._core.types import Flags, Method, Numbers, Point, Scalar, Shape
from .base import Terms
from .charts import Chart, Charted, Coordinates, RadialChart
from .surface import Surface, hessian_form


class Sphere(Surface):
    """Unit vectors, with densities relative to surface measure.

    W = w(x)(I − xxᵀ/|x|²), for a scalar w that is 1 by default. The log-density may extend off the
    sphere in any smooth way. A point's length may differ from 1 by at most 10⁻⁴. For angles,
    use `Circle`.

    >>> von_mises_fisher = lambda x: 3 * x[2]
    >>> float(Hyvarinen(Sphere())(von_mises_fisher, jnp.array([0.0, 0.0, 1.0])))  # −2κ at the mode
    -6.0
    """

    _remedy = "Divide each point by its length. For angles, use `Circle()`."
    _too_short = "Pass unit vectors; angles need no domain but `Circle()`."

    def weight_matrix(self, x: ArrayLike, v: ArrayLike) -> Point:
        normal, v = self._nearest(as_point(x)), jnp.asarray(v)
        return v - normal * jnp.sum(normal * v)

    def perturb(self, key: PRNGKeyArray, x: ArrayLike, scale: ArrayLike) -> Point:
        """Add normal noise, and divide by the length."""
        x = at_least_single(as_point(x))
        noise = jax.random.normal(key, x.shape, x.dtype)
        return self._nearest(x + jnp.asarray(scale, x.dtype) * noise)

    def _holds(self, vectors: Numbers, tolerance: float) -> Flags:
        return abs((vectors * vectors).sum(-1) ** 0.5 - 1) <= tolerance

    def _bounds(self, shape: Shape) -> tuple[float, float]:
        return -1, 1

    def _nearest(self, x: Point) -> Point:
        return x * jax.lax.rsqrt(jnp.sum(x * x))

    def _normals(self, x: Point) -> Float[Array, "1 size"]:
        return self._nearest(x).reshape(1, -1)

    def _chart(self, points: np.ndarray, softening: float) -> Chart:
        return _SphereChart(points[0].size, points[0].size, 1)

    def _terms(self, logdensity: Callable[[Array], Scalar], x: Point, method: Method) -> Terms:
        value, grad, laplacian = derivatives(logdensity, x, method=method)
        inward = x / jnp.sum(x * x)
        radial = jnp.sum(inward * grad)
        # Projecting before squaring keeps the digits of a concentrated density.
        tangential = grad - radial * x
        curvature = laplacian - hessian_form(logdensity, x, x, inward)
        return Terms(
            value, curvature - (x.size - 1) * radial + jnp.sum(tangential**2) / 2, tangential
        )


class _SphereChart(RadialChart):
    def point(self, u: Coordinates) -> Charted:
        return Charted(u * jax.lax.rsqrt(u @ u), self._log_volume(u))
