"""The predictors and the geometry of an exponential family, from its four methods alone.

η is the mean of the statistic T. Everything rests on one identity, which holds in any parameters:
the gradient of log p(x | θ) is s = I (∂θ/∂η)(T(x) − η). It is also the test that the methods agree.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._core.types import Point, Scalar, Shape
from ..._domains.base import Domain
from ..._quadrature.adaptive import LogFunction
from ..._quadrature.floats import by_precision, nan_unless, real, resolution
from ..._quadrature.nodes import gauss_legendre
from ..._quadrature.over_domains import FiniteSpace, scattered_points
from .._compiling import compiled_call
from .._factors import Sum, inverse_root
from .._forecasts import ErrorCode, Expansion, Forecast, Matrix, Past, Prior, Vector, first_error
from .._log_densities import times
from .._settings import flattened, shaped_like, size_of
from .base import Family, shapes_of
from .learner import FamilyLearner, cast_to, evidence_of_fewest, name_of

# The error, in standard deviations of one point, that counts as a fault. A slip in a formula is
# far larger, and rounding is smaller until it has taken all but two digits of the parameters.
_TOLERANCE = 0.02
# A point whose gradient is this many times the least would add only rounding to an expectation.
_FARTHEST = 1e6


class Totals(NamedTuple):
    """The sum of the statistics, and what places the nodes and tests the methods."""

    statistic: Sum
    points: Sum
    largest: Array
    witnesses: Float[Array, "2 ..."]  # The last point, and one whose statistic is far from η.


class Derived(FamilyLearner):
    """The learner of a user's `Family`."""

    _needs: ClassVar[str] = (
        "The estimate needs enough observations for `log_density` to be a number there, and for "
        "`fisher` to be finite and positive definite."
    )

    family: Family

    @property
    def support(self) -> Domain | None:
        return self.family.support

    @property
    def _name(self) -> str:
        return name_of(self.family)

    @property
    def _point_shape(self) -> Shape:
        return shapes_of(self.family).point

    @property
    def _size(self) -> int:
        return size_of(shapes_of(self.family).params)

    def _flatten(self, params: PyTree) -> Vector:
        """A list, a tuple and a vector stand for each other. A dict must have the same keys."""
        own, vector = shapes_of(self.family).params, flattened(params)
        keys = [set(tree) if isinstance(tree, dict) else None for tree in (params, own)]
        if len(vector) != self._size or keys[0] != keys[1]:
            raise ValueError(
                f"`params` must be shaped like the estimate of {self._name}, "
                f"{jax.tree.map(np.shape, own)}, but is shaped {jax.tree.map(np.shape, params)}."
            )
        return vector

    def _present(self, params: Vector) -> PyTree:
        return shaped_like(shapes_of(self.family).params, params)

    # The four methods, on flat vectors.

    def _log_density(self, params: Vector, x: Array, covariates: PyTree = None) -> Scalar:
        return real(self.family.log_density(self._present(params), cast_to(self.support, x)))

    def _statistic(self, x: Array) -> Vector:
        return flattened(self.family.statistic(cast_to(self.support, x)))

    def _params_for(self, mean: Vector) -> Vector:
        return flattened(self.family.estimate(shaped_like(shapes_of(self.family).statistic, mean)))

    def _fisher(self, params: Vector, covariates: PyTree = None) -> Matrix:
        return real(self.family.fisher(self._present(params))).reshape(self._size, self._size)

    # Learning and forecasts.

    _log_evidence = evidence_of_fewest

    def _start(self, has_prior: bool) -> Totals:
        zero = real(jnp.zeros(self._point_shape))
        statistic = Sum.of(jnp.zeros(size_of(shapes_of(self.family).statistic)))
        return Totals(statistic, Sum.of(zero), zero, jnp.stack([zero, zero]))

    def _absorb(self, past: Past, x: Array) -> Totals:
        statistic, points, largest, (_, far) = past.stats
        total, x = statistic.plus(self._statistic(x)), stop_gradient(real(x))
        old, new = (
            jnp.abs(self._statistic(y) - total.value / (past.t + 1)).sum() for y in (far, x)
        )
        witnesses = jnp.stack([x, jnp.where((past.t > 0) & (old > new), far, x)])
        return Totals(total, points.plus(x), jnp.maximum(largest, x), witnesses)

    def _estimate(self, past: Past) -> Vector:
        mean = past.stats.statistic.value / jnp.maximum(past.t, 1)
        return nan_unless(past.count > 0, self._params_for(mean))

    def _trouble(self, past: Past, *, thorough: bool = False) -> Int[Array, ""] | None:
        if not thorough or self._why_no_normaliser():
            return None
        return compiled_call(Derived._unnormalised, self, past)

    def _unnormalised(self, past: Past) -> Int[Array, ""]:
        """Test that the density at the estimate adds up to 1, if nothing else is wrong with it."""
        at = _Fitted(self, past)
        total = self._quadrature(past, at.log_density).log_total(at.log_density)
        is_one = jnp.abs(total) < _TOLERANCE / 2
        return ErrorCode.UNNORMALISED.unless(is_one | ~at.is_interior | (at.trouble != 0))

    def _plug_in(self, past: Past) -> Forecast:
        fitted = _Fitted(self, past)
        return fitted.forecast(fitted.log_density, fitted.exists)

    def _expansion(self, past: Past) -> Expansion:
        at = _Fitted(self, past)
        plug_in = at.forecast(at.log_density, at.is_interior)
        return self._expanded(past, plug_in, at.params, at.root / jnp.sqrt(past.t))

    def _snml(self, past: Past, prior: Prior, *, joint: bool) -> Forecast:
        at, power = _Fitted(self, past), 1 if joint else 2
        space, trouble = self._quadrature(past, at.log_density), None

        def log_weight(x: Array, t: Scalar = past.t) -> Scalar:
            """log β(θ̂₊ₓ)ᵖᵒʷᵉʳ p(x | θ̂₊ₓ), were the past `t` points long."""
            step = (self._statistic(x) - at.mean) / (t + 1)
            value = self._log_density(refit := self._params_for(at.mean + step), x)
            if prior is not None:
                value = times(value, power * self._log_beta(past, prior, refit))
            # The refit lowers the past's log-likelihood by t times a divergence.
            return value - jnp.where(t > 0, t * at.divergence(step), 0) if joint else value

        if not joint:
            # A tail like 1/|x| is exponentially small in t, and no integral would notice it. It has
            # the same form at every t, so it is sought where it is largest.
            diverges = space.has_heavy_tail(lambda x: log_weight(x, real(1)))
            trouble = ErrorCode.INFINITE.unless(~(diverges & at.exists))
        total, defined = space.log_total(log_weight), at.exists | isinstance(space, FiniteSpace)
        failed = ErrorCode.NORMALISER.unless(jnp.isfinite(total) | ~at.is_interior)
        return at.forecast(lambda x: log_weight(x) - total, defined, trouble, failed)

    def _obstacle(self, predictor: str, has_prior: bool) -> str | None:
        if predictor == "Bayes":
            return (
                "its methods do not say over which parameters to integrate. `JointSNML` and "
                "`Flattened` agree with it to O(1/t²)."
            )
        return self._why_no_normaliser()

    def _landmarks(self, past: Past) -> tuple[Point, Point]:
        _, points, largest, (last, _) = past.stats
        # The mean of angles says nothing.
        is_angle = self.support is not None and self.support._is_periodic
        return last if is_angle else points.value / jnp.maximum(past.t, 1), largest

    # Geometry.

    def _expectation(self, params: Vector) -> tuple[Array, Array]:
        """Points, and weights of either sign, that give the mean of anything linear in T(x).

        Weights that add up to 1 and give s the mean 0 give T the mean η. So no integral is needed,
        and the derivatives in `params` are exact too.
        """
        fixed, points = stop_gradient(params), scattered_points(self.support, self._point_shape)
        root = stop_gradient(inverse_root(self._fisher(fixed))[0])

        def features(params: Vector, x: Array) -> Vector:
            value, gradient = jax.value_and_grad(self._log_density)(params, x)
            return nan_unless(jnp.isfinite(value), jnp.append(1, gradient @ root))

        def table(params: Vector) -> Array:
            return jax.vmap(features, (None, 0))(params, points)

        norms = jnp.nan_to_num(jnp.linalg.norm(table(fixed), axis=1), nan=jnp.inf, posinf=jnp.inf)
        used = norms < _FARTHEST * norms.min()
        points = points[jnp.where(used, jnp.arange(len(points)), jnp.argmin(norms))]
        # The points nearest to the law count most, which keeps the weights small.
        trust = jnp.where(used, (norms.min() / norms) ** 2, 0)[:, None]
        basis = stop_gradient(trust * jnp.linalg.qr(trust * table(fixed))[0])
        return points, basis @ jnp.linalg.solve(table(params).T @ basis, jnp.eye(len(root) + 1)[0])

    def _mean_log_density(self, truth: Vector, params: Vector, covariates: PyTree) -> Scalar:
        points, weights = self._expectation(truth)
        return weights @ jax.vmap(self._log_density, (None, 0))(params, points)

    def _trouble_at(self, params: Vector, covariates: PyTree) -> Int[Array, ""]:
        fisher, (points, weights) = self._fisher(params), self._expectation(params)
        root, regular = inverse_root(fisher)
        values = jax.vmap(self._log_density, (None, 0))(params, points)
        inside = jnp.all(jnp.isfinite(fisher) & (jnp.diag(fisher) > 0)) & jnp.all(
            jnp.isfinite(values)
        )
        miss = self._params_for(weights @ jax.vmap(self._statistic)(points)) - params
        hessians = jax.vmap(jax.jacfwd(jax.grad(self._log_density)), (None, 0))(params, points)
        gap = root.T @ (jnp.tensordot(weights, hessians, 1) + fisher) @ root
        agree = miss @ fisher @ miss + jnp.sum(gap**2) < _TOLERANCE**2
        trouble = ErrorCode.SINGULAR.unless(regular, ErrorCode.INCONSISTENT.unless(agree))
        return ErrorCode.DOMAIN.unless(inside, trouble)


class _Fitted:
    """A user's family at the estimate from `past`."""

    def __init__(self, family: Derived, past: Past):
        self._family = family
        self.mean = past.stats.statistic.value / jnp.maximum(past.t, 1)
        self.params = family._params_for(self.mean)
        self.root, regular = inverse_root(family._fisher(self.params))
        self.is_interior = regular & jnp.all(jnp.isfinite(self.params)) & (past.t > 0)
        self.trouble = jnp.where(past.t > 0, self._fault(past.stats.witnesses), 0)
        # On the boundary, a discrete law is still a law. A continuous one has collapsed to a point.
        self.exists = self.is_interior | (bool(family._space.is_discrete) & (past.t > 0))

    def log_density(self, x: Array) -> Scalar:
        return self._family._log_density(self.params, x)

    def forecast(self, log_prob: LogFunction, defined: Array, *troubles: Array | None) -> Forecast:
        trouble = first_error(self.trouble, *troubles)
        return Forecast(lambda x: nan_unless(defined & (trouble == 0), log_prob(x)), trouble)

    def divergence(self, step: Vector) -> Scalar:
        """KL(η ‖ η + step) = ∫₀¹ u q(u) du, with q the step's squared Fisher length at η + u·step.

        No large numbers are subtracted, so it keeps its digits however long the past is.
        """

        def q(u: Scalar) -> Scalar:
            params, move = jax.jvp(self._family._params_for, (self.mean + u * step,), (step,))
            return move @ self._family._fisher(params) @ move

        # For a long step q falls steeply at first, so the nodes are spread evenly in log(u + ε),
        # with 1/ε the size of that fall. On the boundary q(0) is infinite, and u q(u) stands in.
        tiny = resolution() ** 0.5
        start, near, end = stop_gradient(jax.vmap(q)(real([0, tiny, 1])))
        fall = jnp.log(jnp.where(jnp.isfinite(start), start, tiny * near) / end)
        fall = jnp.where(jnp.isfinite(fall), fall, 0).clip(0.01, 40)
        nodes, weights = map(real, gauss_legendre(int(by_precision(12, 32))))
        u, du = jnp.expm1(fall * nodes) / jnp.expm1(fall), fall * jnp.exp(fall * nodes)
        total = (weights * u * du) @ jax.vmap(q)(u) / jnp.expm1(fall)
        return jnp.where(jnp.all(step == 0) & ~self.is_interior, 0, total)

    def _fault(self, witnesses: Array) -> Int[Array, ""]:
        """Test that η has enough digits, and that the identity holds at these points."""
        family, (mean, params) = self._family, stop_gradient((self.mean, self.params))
        fisher, slopes = family._fisher(params), jax.jacfwd(family._params_for)(mean)

        def disagrees(x: Array) -> Bool[Array, ""]:
            move = slopes @ (family._statistic(x) - mean)
            gap = jax.grad(family._log_density)(params, x) - fisher @ move
            scale = jnp.abs(fisher) @ jnp.abs(move) + jnp.abs(jnp.diag(fisher)) ** 0.5
            return jnp.any(jnp.abs(gap) > _TOLERANCE * scale)

        blur = slopes * (resolution() * mean)
        is_blurred = self.is_interior & (jnp.sum(blur * (fisher @ blur)) > _TOLERANCE**2)
        agree = ~jnp.any(jax.vmap(disagrees)(witnesses))
        return ErrorCode.ROUNDING.unless(~is_blurred, ErrorCode.INCONSISTENT.unless(agree))


def learner_of(family: Family) -> FamilyLearner:
    """The learner of a user's family, or a built-in family itself."""
    if not isinstance(family, Family):
        raise TypeError(
            f"`family` must be an instance of a family, such as `Poisson()`, got {family!r}. "
            "For a model of your own, subclass `Family` or use `Custom`."
        )
    return family if isinstance(family, FamilyLearner) else Derived(family)
