"""Logistic regression, which has no statistic of fixed size and so stores its rows."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PyTree

from ..._core.settings import checked_count
from ..._core.types import Scalar
from ..._quadrature.adaptive import log_integral_near_normal
from ..._quadrature.floats import by_precision, nan_unless, real, resolution
from .._factors import inverse_root
from .._forecasts import Expansion, Forecast, Matrix, Past, Prior, Vector
from .._learner import SampleSpace
from .._log_densities import posterior_outcomes
from .categorical import OnOutcomes
from .learner import not_exponential

# Each row is the covariates times 2x − 1, so that its likelihood is σ(row · θ). Rows of zeros,
# which are those not yet filled, do not affect any fit.
Rows = Float[Array, "rows d"]
# Newton's method needs about ten steps where an estimate exists. The rest go to separable data.
_MOST_STEPS = 100


def _whitening(rows: Rows) -> tuple[Matrix, Bool[Array, ""]]:
    """A basis in which the columns are orthonormal, and whether they are independent."""
    rows = stop_gradient(rows)
    padded = jnp.pad(rows, ((0, max(rows.shape[1] - len(rows), 0)), (0, 0)))
    basis = solve_triangular(jnp.linalg.qr(padded, mode="r"), jnp.eye(rows.shape[1]))
    cancellation = jnp.max(jnp.linalg.norm(rows, axis=0) @ jnp.abs(basis))
    ranked = cancellation * resolution() < by_precision(0.01, 1e-4)
    return jnp.where(ranked, basis, jnp.eye(len(basis))), ranked


def _information(rows: Rows, params: Vector) -> Matrix:
    margins = rows @ params
    return rows.T * (sigmoid(margins) * sigmoid(-margins)) @ rows


def _fit(rows: Rows) -> tuple[Vector, Matrix]:
    """The ML estimate, NaN if it does not exist, and W with WWᵀ = J⁻¹ there."""
    basis, ranked = _whitening(rows)
    white = rows @ basis

    def gradient(params: Vector) -> Vector:
        return sigmoid(-white @ params) @ white

    def newton(carry: tuple[Vector, Scalar, Array]) -> tuple[Vector, Scalar, Array]:
        params, _, steps = carry
        root, regular = inverse_root(_information(white, params))
        step = root @ (gradient(params) @ root)
        margins, moves = white @ params, white @ step

        def overshoots(length: Scalar) -> Array:
            # Curvature grows at most by exp(move), so a move below 1 always gains.
            gain = jnp.sum(log_sigmoid(margins + length * moves) - log_sigmoid(margins))
            return (length * jnp.max(jnp.abs(moves)) > 1) & (gain <= 0)

        length = jax.lax.while_loop(overshoots, lambda length: length / 2, real(1))
        size = jnp.max(jnp.abs(moves) / (1 + jnp.abs(margins) / 64))
        return params + length * step, nan_unless(regular, size), steps + 1

    # On separable data every step moves some margin by about 1, so the steps never become small.
    tolerance = by_precision(1e-3, 1e-7)

    def solve(_: object, start: Vector) -> Vector:
        carry = start, nan_unless(ranked, real(1)), jnp.array(0)
        params, size, _ = jax.lax.while_loop(
            lambda carry: (carry[1] > tolerance) & (carry[2] < _MOST_STEPS), newton, carry
        )
        return nan_unless(size <= tolerance, params)

    def solve_linear(linear: Callable[[Vector], Vector], target: Vector) -> Vector:
        return jnp.linalg.solve(jax.jacfwd(linear)(target), target)

    params = jax.lax.custom_root(gradient, real(jnp.zeros(len(basis))), solve, solve_linear)
    return basis @ params, basis @ inverse_root(_information(white, params))[0]


def _log_root_det(white: Rows, log_weights: Float[Array, " rows"]) -> Scalar:
    """½ log det J in one or two dimensions, accurate even where one row holds all the weight."""
    logs = jnp.where(jnp.any(white != 0, 1), log_weights, -jnp.inf)
    top = stop_gradient(jnp.max(logs))
    weights = jnp.exp(logs - top)
    if white.shape[1] == 1:
        return (top + jnp.log(weights @ white[:, 0] ** 2)) / 2
    a, b = stop_gradient(white[jnp.argmax(logs)])
    along, across = white @ jnp.array([a, b]), white @ jnp.array([-b, a])
    parallel = jnp.abs(across) < 8 * resolution() * jnp.abs(along)
    across -= stop_gradient(jnp.where(parallel, across, 0))
    first = weights @ along**2
    second = weights @ (across - along * (weights @ (along * across)) / first) ** 2
    return top + (jnp.log(first) + jnp.log(second)) / 2 - jnp.log(a * a + b * b)


class LogisticRegression(OnOutcomes):
    """Outcomes 0 and 1, with P(1) = σ(covariates · θ). The parameters are θ.

    It stores up to `capacity` rows and refits by Newton's method, so a prediction costs time in
    proportion to `capacity`. There is no implicit intercept. θ is NaN for separable data.

    >>> predictor = SNML(LogisticRegression(1, capacity=4))
    >>> run = prequential(predictor, [1, 0, 1, 1], covariates=np.ones((4, 1)))
    >>> round(float(jax.nn.sigmoid(predictor.params(run.state))), 4)
    0.75
    """

    _needs: ClassVar[str] = (
        "The estimate needs covariates whose columns are linearly independent, and outcomes "
        "that no hyperplane separates."
    )

    num_features: int = eqx.field(static=True)
    capacity: int = eqx.field(static=True)

    def __init__(self, num_features: int, *, capacity: int):
        self.num_features = checked_count(num_features, "num_features")
        self.capacity = checked_count(capacity, "capacity")

    statistic = estimate = not_exponential

    @property
    def _width(self) -> int:
        return self.num_features

    @property
    def _space(self) -> SampleSpace:
        return super()._space._replace(capacity=self.capacity)

    def _start(self, has_prior: bool) -> Rows:
        return real(jnp.zeros((self.capacity, self.num_features)))

    def _absorb(self, past: Past, x: Array) -> Rows:
        return past.stats.at[past.count].set((2 * x - 1) * past.covariates, mode="drop")

    def _estimate(self, past: Past) -> Vector:
        return _fit(past.stats)[0]

    def _snml(self, past: Past, prior: Prior, *, joint: bool) -> Forecast:
        rows = jnp.stack([-past.covariates, past.covariates])
        refits = jax.lax.map(lambda row: _fit(jnp.vstack([past.stats, row]))[0], rows)
        weights = log_sigmoid(jnp.sum(rows * refits, 1))
        odds = weights[1] - weights[0]
        if joint:
            odds += jnp.sum(jnp.diff(log_sigmoid(past.stats @ refits.T)))
        if prior is not None:
            zero, one = jax.vmap(lambda params: self._log_beta(past, prior, params))(refits)
            odds += (1 if joint else 2) * (one - zero)
        return Forecast(lambda x: log_sigmoid((2 * x - 1) * odds))

    def _expansion(self, past: Past) -> Expansion:
        params, root = _fit(past.stats)
        plug_in = Forecast(lambda x: self._log_density(params, x, past.covariates))
        return self._expanded(past, plug_in, params, root)

    def _bayes(self, past: Past, prior: Prior) -> Forecast:
        rows = past.stats
        (basis, ranked), (estimate, root) = _whitening(rows), _fit(stop_gradient(rows))
        exists = jnp.all(jnp.isfinite(root))
        centre, scale = jnp.where(exists, estimate, 0), jnp.where(exists, root, 2 * basis)
        white, baseline = rows @ basis, stop_gradient(log_sigmoid(rows @ centre))

        def log_posterior(z: Vector) -> Scalar:
            params = centre + scale @ z
            margins = rows @ params
            logs = log_sigmoid(margins)
            likelihood = jnp.sum(logs - baseline)
            if prior is not None:
                return likelihood + prior(params)
            return nan_unless(ranked, likelihood + _log_root_det(white, 2 * logs - margins))

        def log_prob(z: Vector, x: Array) -> Scalar:
            return self._log_density(centre + scale @ z, x, past.covariates)

        return posterior_outcomes(log_posterior, log_prob, self._size, 2, log_integral_near_normal)

    def _obstacle(self, predictor: str, has_prior: bool) -> str | None:
        # Bayes has no closed form under Jeffreys' prior either.
        return super()._obstacle(predictor, has_prior=True)

    def _log_jeffreys(self, past: Past, params: Vector) -> Scalar:
        basis, ranked = _whitening(past.stats)
        information = _information(past.stats @ basis, solve_triangular(basis, params))
        return nan_unless(ranked, jnp.sum(jnp.log(jnp.diag(jnp.linalg.cholesky(information)))))

    def _log_density(self, params: Vector, x: Array, covariates: PyTree = None) -> Scalar:
        return log_sigmoid((2 * x - 1) * (covariates @ params))

    def _mean_log_density(self, truth: Vector, params: Vector, covariates: PyTree) -> Scalar:
        signs = real([-1, 1])
        return sigmoid(signs * (covariates @ truth)) @ log_sigmoid(signs * (covariates @ params))
