"""The normal family for vectors."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, PyTree

from ..._core.settings import checked_count
from ..._core.types import Scalar
from ..._quadrature.adaptive import MOST_DIMENSIONS, log_integral
from ..._quadrature.floats import nan_unless, real
from ..._quadrature.over_domains import OfPoint
from .._factors import Factor, Sum
from .._forecasts import Expansion, Forecast, Matrix, Past, Prior, Vector
from .._laws.base import NextLaw
from .._laws.closed import Elliptical
from .._laws.quartic import Quartic
from .._log_densities import LOG_2PI, log_student, times
from .built_in import BuiltIn
from .normal import Normal


class _Moments:
    """The estimate, from the factor of the rows (1, x). It is NaN if the covariance is singular."""

    def __init__(self, past: Past):
        self._factor = factor = past.stats.differentiable()
        # Of each coordinate given those before it.
        variances = nan_unless(jnp.all(factor.independent()), factor.pivots.value[1:] / past.t)
        self._deviations, self.log_det = jnp.sqrt(variances), jnp.sum(jnp.log(variances))
        self.mean = factor.upper.value[0, 1:]
        self.root = factor.unit[1:, 1:].T * self._deviations  # Cholesky's, of the covariance.

    def whitened(self, x: Array) -> Vector:
        return self._factor.innovations(jnp.append(1, x))[1:] / self._deviations

    def log_density(self, x: Array) -> Scalar:
        return -(jnp.sum(self.whitened(x) ** 2) + self.log_det + len(x) * LOG_2PI) / 2


class MultivariateNormal(BuiltIn):
    """Vectors x ~ N(mean, Σ) of length `dim`.

    The parameters are the mean, and then the lower triangle of Σ, row by row.

    >>> predictor = JointSNML(MultivariateNormal(2))
    >>> run = prequential(predictor, [[0, 0], [2, 4], [2, 0], [0, 4]])
    >>> np.allclose(predictor.params(run.state), [1, 2, 1, 0, 4], atol=1e-6)
    True
    """

    _has_snml: ClassVar[bool] = False
    _needs: ClassVar[str] = "The estimate needs observations that do not all lie in one hyperplane."

    dim: int = eqx.field(static=True)

    def __init__(self, dim: int):
        self.dim = checked_count(dim, "dim")

    @property
    def _point_shape(self) -> tuple[int, ...]:
        return (self.dim,)

    @property
    def _size(self) -> int:
        return self.dim * (self.dim + 3) // 2

    def statistic(self, x: ArrayLike) -> Array:
        return self._pack(real(x), jnp.outer(real(x), real(x)))

    def estimate(self, mean_statistic: ArrayLike) -> Array:
        mean = real(mean_statistic)[: self.dim]
        return real(mean_statistic) - self._pack(0 * mean, jnp.outer(mean, mean))

    def _pack(self, mean: Vector, covariance: Matrix) -> Vector:
        return jnp.concatenate([mean, covariance[np.tril_indices(self.dim)]])

    def _unpack(self, params: Vector) -> tuple[Vector, Matrix]:
        """The mean, and the Cholesky factor of the covariance."""
        places = np.zeros((self.dim, self.dim), int)
        places[np.tril_indices(self.dim)] = np.arange(self.dim, self._size)
        return params[: self.dim], jnp.linalg.cholesky(params[np.maximum(places, places.T)])

    def _start(self, has_prior: bool) -> Factor:
        return Factor.empty(self.dim + 1)

    def _absorb(self, past: Past, x: Array) -> Factor:
        return past.stats.absorb(jnp.append(1, x))

    def _estimate(self, past: Past) -> Vector:
        factor = past.stats.differentiable()
        unit = factor.unit[1:, 1:]
        covariance = unit.T * factor.pivots.value[1:] @ unit / past.t
        return nan_unless(past.count > 0, self._pack(factor.upper.value[0, 1:], covariance))

    def _expansion(self, past: Past) -> Expansion:
        moments = _Moments(past)
        covariance = moments.root @ moments.root.T

        def terms(x: Array) -> tuple[Scalar, Vector]:
            z = moments.whitened(x)
            e, norm = moments.root @ z, ((z @ z) ** 2 + self.dim) / 2
            step = self._pack(e, jnp.outer(e, e) - covariance) / past.t
            return (norm - self._size) / (2 * past.t), step

        plug_in = Forecast(moments.log_density, law=lambda: Elliptical(moments.mean, moments.root))
        return Expansion(plug_in, self._pack(moments.mean, covariance), terms)

    def _flattened(self, past: Past, log_prob: OfPoint, excess: OfPoint) -> NextLaw:
        moments = _Moments(past)
        return Quartic(moments.mean, moments.root, 1 / (4 * past.t), excess)

    def _landmarks(self, past: Past) -> tuple[Array, Array]:
        return (past.stats.upper.value[0, 1:],) * 2

    def _snml(self, past: Past, prior: Prior, *, joint: bool) -> Forecast:
        moments, t = _Moments(past), past.t
        freedom = t - self.dim + 1
        widening = (t + 1) / freedom
        log_det = moments.log_det + self.dim * jnp.log(widening)

        def log_weight(z: Vector) -> Scalar:
            student = log_student(z @ z / widening, log_det, freedom, self.dim)
            if prior is None:
                return student
            e = moments.root @ z
            covariance = (moments.root @ moments.root.T + jnp.outer(e, e) / (t + 1)) * t / (t + 1)
            refit = self._pack(moments.mean + e / (t + 1), covariance)
            # The determinant's change is known exactly, where a factorisation could fail.
            log_beta = prior(refit) + (self.dim + 2) / 2 * jnp.log1p(z @ z / (t + 1))
            return times(student, log_beta)

        if prior is None:
            return Forecast(
                lambda x: log_weight(moments.whitened(x)),
                law=lambda: Elliptical(moments.mean, moments.root * jnp.sqrt(widening), freedom),
            )
        # Far out, the refitted covariance is singular to rounding, and a prior may be NaN there.
        reach = stop_gradient((t + 1) * 0.01 / jnp.finfo(t.dtype).eps)

        def within_reach(z: Vector) -> Scalar:
            shrink = jnp.sqrt(reach / jnp.maximum(z @ z, reach))
            return jnp.where(shrink == 1, log_weight(z * shrink), -jnp.inf)

        normaliser = log_integral(within_reach, self.dim) + moments.log_det / 2
        rim = real(np.concatenate([np.eye(self.dim), -np.eye(self.dim)])) * jnp.sqrt(reach)
        beyond = jnp.stack([log_weight(z) for z in rim]).max() + self.dim / 2 * jnp.log(reach)
        covered = beyond + moments.log_det / 2 - normaliser < np.log(1e-4)
        return Forecast(lambda x: nan_unless(covered, log_weight(moments.whitened(x)) - normaliser))

    def _bayes(self, past: Past, prior: Prior) -> Forecast:
        if prior is None:
            return self._snml(past, None, joint=True)
        # Only one dimension has few enough parameters.
        factor = past.stats.differentiable()
        mean = Sum(factor.upper.high[0, 1], factor.upper.low[0, 1])
        scalar = Normal()._bayes(Past((mean, Sum.of(factor.pivots.value[1])), past.count), prior)
        return Forecast(lambda x: scalar.log_prob(x[0]))

    def _obstacle(self, predictor: str, has_prior: bool) -> str | None:
        if predictor == "JointSNML" and has_prior and self.dim > MOST_DIMENSIONS:
            return (
                f"with `log_prior` its normaliser is an integral in {self.dim} dimensions, and at "
                f"most {MOST_DIMENSIONS} can be done. `Flattened` agrees with it to O(1/t²)."
            )
        return super()._obstacle(predictor, has_prior)

    def _log_jeffreys(self, past: Past, params: Vector) -> Scalar:
        return -(self.dim + 2) * jnp.sum(jnp.log(jnp.diag(self._unpack(params)[1])))

    def _log_density(self, params: Vector, x: Array, covariates: PyTree = None) -> Scalar:
        mean, root = self._unpack(params)
        z = solve_triangular(root, x - mean, lower=True)
        return -(z @ z + self.dim * LOG_2PI) / 2 - jnp.sum(jnp.log(jnp.diag(root)))

    def _mean_log_density(self, truth: Vector, params: Vector, covariates: PyTree) -> Scalar:
        mean, root = self._unpack(truth)
        spread = solve_triangular(self._unpack(params)[1], root, lower=True)
        return self._log_density(params, mean, covariates) - jnp.sum(spread**2) / 2
