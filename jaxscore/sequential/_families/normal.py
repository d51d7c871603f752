"""Families whose point is one normal variable with a mean that is linear in the parameters."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ..._core.settings import checked_count
from ..._core.types import Scalar
from ..._quadrature.adaptive import log_integral
from ..._quadrature.floats import log_range, nan_unless, real
from ..._quadrature.over_domains import OfPoint
from .._factors import Factor, Sum
from .._forecasts import Expansion, Forecast, Past, Prior, Vector
from .._laws.base import NextLaw
from .._laws.closed import Elliptical
from .._laws.quartic import Quartic
from .._log_densities import (
    LOG_2PI,
    log_gamma_kernel,
    log_normal,
    log_student,
    posterior_predictive,
    prior_in_logarithm,
    times,
)
from .built_in import BuiltIn, positive_number


class _LeastSquares(NamedTuple):
    """Least squares on the past, seen from the next features z. All NaN if it is not unique."""

    coefficients: Vector
    variance: Scalar  # The known one, or RSS/t, which is NaN if it is 0.
    gain: Vector  # (XᵀX)⁻¹z
    leverage: Scalar  # zᵀ(XᵀX)⁻¹z
    residual: Callable[[Array], Scalar]

    @property
    def mean(self) -> Scalar:
        return 0 - self.residual(real(0))


class _Squares(NamedTuple):
    """The sum of squares at `centre` + offset is `least` + `excess(offset)`, at any rank."""

    centre: Vector
    scale: Float[Array, "d d"]  # Its product with its transpose is (XᵀX)⁻¹, if that exists.
    least: Scalar
    excess: Callable[[Vector], Scalar]


class _Gaussian(BuiltIn):
    """The parameters are the coefficients, and then the variance unless it is known."""

    variance: eqx.AbstractVar[Array | float | None]

    def _fit(self, past: Past) -> _LeastSquares:
        raise NotImplementedError

    def _squares(self, past: Past) -> _Squares:
        raise NotImplementedError

    @property
    def _known(self) -> bool:
        return self.variance is not None

    @property
    def _has_snml(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._known

    @property
    def _size(self) -> int:
        return (self._width or 1) + (not self._known)

    def _pack(self, coefficients: Vector, variance: Scalar) -> Vector:
        return coefficients if self._known else jnp.append(coefficients, variance)

    def _unpack(self, params: Vector) -> tuple[Vector, Scalar]:
        return (params, real(self.variance)) if self._known else (params[:-1], params[-1])

    def _variance(self, past: Past, squares: Scalar, spread: Bool[Array, ""]) -> Scalar:
        return real(self.variance) if self._known else nan_unless(spread, squares / past.t)

    def _snml(self, past: Past, prior: Prior, *, joint: bool) -> Forecast:
        fit, power = self._fit(past), 1 if joint else 2
        spread = fit.variance * (1 + fit.leverage) ** power

        def log_density(e: Array) -> Scalar:
            if self._known:
                return log_normal(e, spread)
            return log_student(e**2 / spread, jnp.log(spread), past.t)

        def law() -> NextLaw:
            return Elliptical(fit.mean, jnp.sqrt(spread), None if self._known else past.t)

        if prior is None:
            return Forecast(lambda x: log_density(fit.residual(x)), law=law)

        def log_weight(e: Array) -> Scalar:
            left = e / (1 + fit.leverage)
            variance = (past.t * fit.variance + e * left) / (past.t + 1)
            refit = self._pack(fit.coefficients + fit.gain * left, variance)
            return times(log_density(e), power * self._log_beta(past, prior, refit))

        scale = stop_gradient(jnp.sqrt(spread))
        normaliser = log_integral(lambda z: log_weight(scale * z[0]), 1) + jnp.log(scale)
        return Forecast(lambda x: log_weight(fit.residual(x)) - normaliser)

    def _expansion(self, past: Past) -> Expansion:
        fit = self._fit(past)

        def terms(x: Array) -> tuple[Scalar, Vector]:
            e = fit.residual(x)
            surprise = e**2 / fit.variance - 1
            excess = fit.leverage * surprise / 2
            if not self._known:
                excess += (surprise**2 / 2 - 1) / (2 * past.t)
            return excess, self._pack(fit.gain * e, fit.variance * surprise / past.t)

        plug_in = Forecast(
            lambda x: log_normal(fit.residual(x), fit.variance),
            law=lambda: Elliptical(fit.mean, jnp.sqrt(fit.variance)),
        )
        return Expansion(plug_in, self._pack(fit.coefficients, fit.variance), terms)

    def _flattened(self, past: Past, log_prob: OfPoint, excess: OfPoint) -> NextLaw:
        fit, quartic = self._fit(past), real(0) if self._known else 1 / (4 * past.t)
        return Quartic(fit.mean, jnp.sqrt(fit.variance), quartic, excess)

    def _landmarks(self, past: Past) -> tuple[Array, Array]:
        mean = _features(past.covariates) @ self._squares(past).centre
        return mean, mean

    def _bayes(self, past: Past, prior: Prior) -> Forecast:
        if prior is None:
            return self._snml(past, None, joint=True)
        squares, t, features = self._squares(past), past.t, _features(past.covariates)
        typical = jnp.where(squares.least > 0, squares.least / jnp.maximum(t, 1), 1)
        typical = real(self.variance) if self._known else stop_gradient(typical)
        scale = stop_gradient(squares.scale * jnp.sqrt(typical))

        def locate(z: Vector) -> tuple[Vector, Scalar, Scalar]:
            """The coefficients' offset, log(variance/typical), and the precision."""
            if self._known:
                return scale @ z, real(0), 1 / typical
            stretch = z[-1] * jnp.sqrt(2 / (t + 2))
            precision = jnp.exp(jnp.minimum(-stretch - jnp.log(typical), log_range()))
            return scale @ z[:-1], stretch, precision

        def log_posterior(z: Vector) -> Scalar:
            offset, stretch, precision = locate(z)
            likelihood = -squares.excess(offset) * precision / 2
            if self._known:
                return times(likelihood, prior(squares.centre + offset))
            likelihood += log_gamma_kernel(t / 2, squares.least / (2 * typical), -stretch)
            free = jnp.append(squares.centre + offset, jnp.log(typical) + stretch)
            return times(likelihood, prior_in_logarithm(prior, free))

        def log_prob(z: Vector, x: Array) -> Scalar:
            offset, stretch, precision = locate(z)
            e = x - features @ squares.centre - features @ offset
            return -(e**2 * precision + jnp.log(typical) + stretch + LOG_2PI) / 2

        return posterior_predictive(log_posterior, log_prob, self._size)

    def _log_jeffreys(self, past: Past, params: Vector) -> Scalar:
        return real(0) if self._known else -(self._size + 1) / 2 * jnp.log(params[-1])

    def _log_density(self, params: Vector, x: Array, covariates: PyTree = None) -> Scalar:
        coefficients, variance = self._unpack(params)
        return log_normal(x - _features(covariates) @ coefficients, variance)

    def _mean_log_density(self, truth: Vector, params: Vector, covariates: PyTree) -> Scalar:
        (true, noise), (coefficients, variance) = self._unpack(truth), self._unpack(params)
        bias = _features(covariates) @ (true - coefficients)
        return log_normal(bias, variance) - noise / (2 * variance)


class Normal(_Gaussian):
    """Real numbers, x ~ N(mean, variance). The parameters are the mean and the variance.

    A `variance` that is given is known, and the mean is then the only parameter.

    >>> predictor = JointSNML(Normal())
    >>> predictor.params(prequential(predictor, [1.0, 3.0, 1.0, 3.0]).state).tolist()
    [2.0, 1.0]
    """

    _needs: ClassVar[str] = (
        "The estimate needs one observation, or two distinct ones if the variance is unknown."
    )

    variance: Array | float | None

    def __init__(self, *, variance: ArrayLike | None = None):
        self.variance = None if variance is None else positive_number(variance, "variance")

    def statistic(self, x: ArrayLike) -> Array:
        return real(x) if self._known else jnp.stack([real(x), real(x) ** 2])

    def estimate(self, mean_statistic: ArrayLike) -> Array:
        moments = real(mean_statistic)
        return moments if self._known else moments.at[1].add(-(moments[0] ** 2))

    def _start(self, has_prior: bool) -> tuple[Sum, Sum]:
        return Sum.of(0), Sum.of(0)

    def _absorb(self, past: Past, x: Array) -> tuple[Sum, Sum]:
        mean, squares = past.stats
        e = x - mean.high - mean.low
        step = e / (past.t + 1)
        return mean.plus(step), squares.plus(past.t * step * e)

    def _estimate(self, past: Past) -> Vector:
        mean, squares = past.stats
        return nan_unless(past.count > 0, self._pack(mean.value[None], squares.value / past.t))

    def _fit(self, past: Past) -> _LeastSquares:
        mean, squares = past.stats
        variance = self._variance(past, squares.value, squares.value > 0)
        return _LeastSquares(
            mean.value[None],
            nan_unless(past.count > 0, variance),
            1 / past.t[None],
            1 / past.t,
            lambda x: x - mean.high - mean.low,
        )

    def _squares(self, past: Past) -> _Squares:
        mean, squares = past.stats
        centre = stop_gradient(mean.high)
        return _Squares(
            centre[None],
            jnp.maximum(past.t, 1)[None, None] ** -0.5,
            squares.value,
            lambda offset: past.t * (offset[0] - (mean.high - centre) - mean.low) ** 2,
        )


class LinearRegression(_Gaussian):
    """x ~ N(covariates · coefficients, variance), fitted by recursive least squares.

    The parameters are the coefficients, and then the variance unless it is given. There is no
    implicit intercept: add a column of ones. It is most accurate as the first column.

    >>> predictor = SNML(LinearRegression(2, variance=1.0))
    >>> run = prequential(predictor, [1, 3, 5], covariates=[[1, 0], [1, 1], [1, 2]])
    >>> run.start, predictor.params(run.state).tolist()
    (2, [1.0, 2.0])
    """

    _needs: ClassVar[str] = (
        "The estimate needs covariates whose columns are linearly independent and, if the "
        "variance is unknown, a fit that is not exact."
    )

    num_features: int = eqx.field(static=True)
    variance: Array | float | None

    def __init__(self, num_features: int, *, variance: ArrayLike | None = None):
        self.num_features = checked_count(num_features, "num_features")
        self.variance = None if variance is None else positive_number(variance, "variance")

    @property
    def _width(self) -> int:
        return self.num_features

    def _start(self, has_prior: bool) -> Factor:
        return Factor.empty(self.num_features + 1)

    def _absorb(self, past: Past, x: Array) -> Factor:
        return past.stats.absorb(jnp.append(past.covariates, x))

    def _estimate(self, past: Past) -> Vector:
        factor = past.stats.differentiable()
        params = self._pack(_coefficients(factor), factor.pivots.value[-1] / past.t)
        return nan_unless(jnp.all(factor.independent()[:-1]), params)

    def _fit(self, past: Past) -> _LeastSquares:
        factor = past.stats.differentiable()
        independent, pivots = factor.independent(), factor.pivots.value
        novel = factor.innovations(jnp.append(past.covariates, 0))[:-1]
        variance = self._variance(past, pivots[-1], independent[-1])
        return _LeastSquares(
            _coefficients(factor),
            nan_unless(jnp.all(independent[:-1]), variance),
            solve_triangular(factor.unit[:-1, :-1], novel / pivots[:-1]),
            jnp.sum(novel**2 / pivots[:-1]),
            lambda x: factor.innovations(jnp.append(past.covariates, x))[-1],
        )

    def _squares(self, past: Past) -> _Squares:
        factor = past.stats
        pivots, unit = factor.pivots.value, factor.unit[:-1, :-1]
        ranked = jnp.all(factor.independent()[:-1])
        centre = jnp.where(ranked, _coefficients(factor), 0)
        target = jnp.where(ranked, 0, factor.upper.value[:-1, -1])
        scale = solve_triangular(unit, jnp.diag(pivots[:-1] ** -0.5))

        def excess(offset: Vector) -> Scalar:
            mix = jnp.append(centre + offset, -1)
            return pivots[:-1] @ (unit @ offset - target) ** 2 + mix @ factor.shadow @ mix

        return _Squares(centre, jnp.where(ranked, scale, jnp.eye(len(unit))), pivots[-1], excess)


def _features(covariates: Vector | None) -> Vector:
    return real([1]) if covariates is None else covariates


def _coefficients(factor: Factor) -> Vector:
    return solve_triangular(factor.unit[:-1, :-1], factor.upper.value[:-1, -1])
