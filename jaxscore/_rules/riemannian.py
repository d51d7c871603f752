"""The Hyvärinen rule of a Riemannian metric, in any chart."""

from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, ArrayLike

from .._compiler.dtypes import widened
from .._compiler.laplacian.derivatives import derivatives, divergence, weight_drift
from .._compiler.rewrites.singular_points import with_ties_broken
from .._core.precision import full_precision
from .._core.settings import as_point, check_choice, held, scalar_valued
from .._core.types import Key, LogDensity, Point, Scalar
from .base import GuardedRule
from .gradient_models import derivatives_only
from .guards import Guard

# As a share of the diagonal: above the rounding of a metric built in float32, and below any slip.
_ASYMMETRY = 1e-3
_NOT_A_METRIC = (
    "has a metric that is not finite, symmetric and positive definite. Correct `metric`, or check "
    "that the point lies inside the chart."
)


class Riemannian(GuardedRule):
    """The Hyvärinen score on a manifold with metric g, in any chart.

    S = Δ_g h + ½ gⁱʲ ∂ᵢh ∂ⱼh, where Δ_g is the Laplace-Beltrami operator and h is the log-density
    relative to the volume √det g. It does not depend on the chart. With the Fisher information as
    g it scores a prior, improper or not, and Jeffreys' prior scores 0.

    Args:
        metric: `metric(x)` is g, an (n, n) matrix for a point of n entries. A diagonal g may be
            given as an array shaped like x, and a multiple of the identity as a scalar.
        reference: what the model's density is relative to. With `"lebesgue"` it is dx in the
            chart, and h = ℓ − ½ log det g. With `"volume"`, h = ℓ.

    >>> bernoulli = Riemannian(lambda p: 1 / (p * (1 - p)))
    >>> round(float(bernoulli(lambda p: 0.0, 0.5)), 4)  # the uniform prior
    -1.0
    """

    metric: Callable[[Array], ArrayLike]
    reference: Literal["lebesgue", "volume"] = eqx.field(static=True)
    order = 2

    def __init__(
        self,
        metric: Callable[[Array], ArrayLike],
        *,
        reference: Literal["lebesgue", "volume"] = "lebesgue",
    ):
        check_choice(reference, "reference", ("lebesgue", "volume"))
        self.metric, self.reference = held(metric, "metric", "x"), reference

    @derivatives_only()
    def __call__(self, logdensity: LogDensity, x: ArrayLike, *, key: Key = None) -> Scalar:
        with full_precision():
            logdensity, x = widened(scalar_valued(logdensity), as_point(x))
            logdensity, guard, metric = with_ties_broken(logdensity), Guard(x), self._metric(x)
            if metric.shape == x.shape:
                guard.require((metric > 0) & jnp.isfinite(metric), _NOT_A_METRIC)
                value, grad, curvature = derivatives(logdensity, x, 1 / metric)
            else:
                root = jnp.linalg.cholesky(metric)
                guard.require(jnp.isfinite(root) & _is_symmetric(metric), _NOT_A_METRIC)
                # Along an orthonormal frame, gⁱʲ ∂ᵢ∂ⱼℓ is a plain Laplacian.
                frame = jax.scipy.linalg.solve_triangular(root, _identity(x), lower=True)
                value, framed, curvature = derivatives(
                    lambda t: logdensity(x + (t @ frame).reshape(x.shape)), jnp.zeros_like(root[0])
                )
                grad = (root @ framed).reshape(x.shape)
            guard.require_density(value)
            return guard.finish(curvature + self._first_order_terms(x, grad, metric))

    def _first_order_terms(self, x: Point, grad: Point, metric: Array) -> Scalar:
        """All of the score but gⁱʲ ∂ᵢ∂ⱼℓ."""
        volume_slope = jax.grad(self._log_volume)
        slope = volume_slope(x)
        if self.reference == "lebesgue":
            grad = grad - slope
        terms = jnp.sum((slope + grad / 2) * _raised(metric, grad))
        if metric.shape != x.shape:

            def flux(y: Point) -> Point:
                moved = volume_slope(y) - slope if self.reference == "lebesgue" else 0
                return _raised(self._metric(y), grad - moved)

            return terms + divergence(flux, x)
        if self.reference == "lebesgue":
            terms -= derivatives(self._log_volume, x, 1 / metric).laplacian
        return terms + weight_drift(lambda y: 1 / self._given_metric(y), x, grad)

    def _log_volume(self, x: Point) -> Scalar:
        metric = self._metric(x)
        if metric.shape == x.shape:
            return jnp.sum(jnp.log(metric)) / 2
        return jnp.sum(jnp.log(jnp.diagonal(jnp.linalg.cholesky(metric))))

    def _metric(self, x: Point) -> Array:
        """The matrix g, or its diagonal in the shape of x."""
        metric = self._given_metric(x)
        return metric if metric.ndim else jnp.broadcast_to(metric, x.shape)

    def _given_metric(self, x: Point) -> Array:
        metric = jnp.asarray(self.metric(x)).astype(x.dtype)
        if metric.size == 1 and x.size == 1:
            return metric.reshape(())
        if metric.shape not in ((), x.shape, (x.size, x.size)):
            raise ValueError(
                f"`metric` must return a matrix of shape {(x.size, x.size)}, its diagonal in the "
                f"point's shape {x.shape}, or a scalar, but returned shape {metric.shape}."
            )
        return metric


def _raised(metric: Array, covector: Point) -> Point:
    """g⁻¹ times `covector`."""
    if metric.shape == covector.shape:
        return covector / metric
    factor = jnp.linalg.cholesky(metric), True
    return jax.scipy.linalg.cho_solve(factor, covector.ravel()).reshape(covector.shape)


def _identity(x: Point) -> Array:
    return jnp.eye(x.size, dtype=x.dtype)


def _is_symmetric(matrix: Array) -> Array:
    scales = jnp.sqrt(jnp.diagonal(matrix))
    return jnp.abs(matrix - matrix.T) <= _ASYMMETRY * jnp.outer(scales, scales)
