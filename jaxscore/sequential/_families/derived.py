"""The predictors and the geometry of an exponential family, from its four methods alone.

η is the mean of the statistic T. Everything rests on one identity, which holds in any parameters:
the gradient of log p(x | θ) is s = I (∂θ/∂η)(T(x) − η). It is also the test that the methods agree.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from ..._core.types import Scalar
from ..._quadrature.floats import by_precision, nan_unless, real, resolution
from ..._quadrature.nodes import gauss_legendre
from ..._quadrature.over_domains import Space, scattered_points, why_not_integrable
from .._factors import Sum, inverse_root
from .._forecasts import Expansion, Forecast, Past, Prior, Trouble, Vector, first_trouble
from .._log_densities import times
from .shapes import shapes_of, size_of

if TYPE_CHECKING:
    from .base import Family

# The error, in standard deviations of one point, that counts as a fault. A slip in a formula is
# far larger, and rounding is smaller until it has taken all but two digits of the parameters.
_TOLERANCE = 0.02
# A point whose gradient is this many times the least would add only rounding to an expectation.
_FARTHEST = 1e6


class Totals(NamedTuple):
    """Only `statistic` bears on a prediction. The rest places the nodes, and tests the methods."""

    statistic: Sum
    points: Sum
    largest: Array
    witnesses: Float[Array, "2 ..."]  # The last point, and one whose statistic is far from η.

    @classmethod
    def empty(cls, family: "Family") -> "Totals":
        zero = real(jnp.zeros(family._point_shape))
        statistic = Sum.of(jnp.zeros(size_of(shapes_of(family).statistic)))
        return cls(statistic, Sum.of(zero), zero, jnp.stack([zero, zero]))

    def plus(self, family: "Family", x: Array, t: Scalar) -> "Totals":
        total, x = self.statistic.plus(family._statistic(x)), stop_gradient(real(x))
        old, new = (
            jnp.abs(family._statistic(y) - total.value / (t + 1)).sum()
            for y in (self.witnesses[1], x)
        )
        witnesses = jnp.stack([x, jnp.where((t > 0) & (old > new), self.witnesses[1], x)])
        return Totals(total, self.points.plus(x), jnp.maximum(self.largest, x), witnesses)


class Fitted:
    """A family at the estimate from `past`."""

    def __init__(self, family: "Family", past: Past):
        self._family, self._past, self._t, totals = family, past, past.t, past.stats
        self._mean = totals.statistic.value / jnp.maximum(past.t, 1)
        self._params = family._params_for(self._mean)
        self._root, regular = inverse_root(family._fisher(self._params))
        self._is_interior = regular & jnp.all(jnp.isfinite(self._params)) & (past.t > 0)
        self._trouble = jnp.where(past.t > 0, self._fault(totals.witnesses), 0)
        # On the boundary, a discrete law is still a law. A continuous one has collapsed to a point.
        self._exists = self._is_interior | (bool(family._discrete) & (past.t > 0))
        mean = totals.points.value / jnp.maximum(past.t, 1)
        self._landmarks = mean, totals.witnesses[0], totals.largest

    def plug_in(self) -> Forecast:
        return self._forecast(self._log_density, self._exists)

    def expansion(self) -> Expansion:
        def terms(x: Array) -> tuple[Scalar, Vector]:
            white = jax.grad(self._family._log_density)(self._params, x) @ self._root
            return (white @ white - len(white)) / (2 * self._t), self._root @ white / self._t

        return Expansion(self._forecast(self._log_density, self._is_interior), self._params, terms)

    def snml(self, prior: Prior) -> Forecast:
        # A tail like 1/|x| is exponentially small in t, and no integral would notice it. It has
        # the same form at every t, so it is sought where it is largest.
        space = self._space()
        diverges = space.has_heavy_tail(lambda x: self._log_weight(x, real(1), prior, 2))
        trouble = Trouble.INFINITE.unless(~(diverges & self._exists))
        return self._normalised(space, lambda x: self._log_weight(x, self._t, prior, 2), trouble)

    def joint_snml(self, prior: Prior) -> Forecast:
        def log_weight(x: Array) -> Scalar:
            # The refit lowers the past's log-likelihood by t times a divergence.
            step = (self._family._statistic(x) - self._mean) / (self._t + 1)
            loss = jnp.where(self._t > 0, self._t * self._divergence(step), 0)
            return self._log_weight(x, self._t, prior, 1) - loss

        return self._normalised(self._space(), log_weight)

    def audit(self) -> Int[Array, ""] | None:
        if why_not_integrable(self._family.support, self._family._point_shape):
            return None
        is_one = jnp.abs(self._space().log_total(self._log_density)) < _TOLERANCE / 2
        return Trouble.UNNORMALISED.unless(is_one | ~self._is_interior | (self._trouble != 0))

    def _log_density(self, x: Array) -> Scalar:
        return self._family._log_density(self._params, x)

    def _space(self) -> Space:
        return Space(self._family.support, self._landmarks, self._log_density)

    def _forecast(
        self, log_prob: Callable[[Array], Scalar], defined: Bool[Array, ""], *troubles: Array
    ) -> Forecast:
        trouble = first_trouble(self._trouble, *troubles)
        return Forecast(lambda x: nan_unless(defined & (trouble == 0), log_prob(x)), trouble)

    def _normalised(
        self, space: Space, log_weight: Callable[[Array], Scalar], *troubles: Array
    ) -> Forecast:
        total, defined = space.log_total(log_weight), self._exists | space.is_finite
        failed = Trouble.NORMALISER.unless(jnp.isfinite(total) | ~self._is_interior)
        return self._forecast(lambda x: log_weight(x) - total, defined, *troubles, failed)

    def _log_weight(self, x: Array, t: Scalar, prior: Prior, power: int) -> Scalar:
        """log β(θ̂₊ₓ)ᵖᵒʷᵉʳ p(x | θ̂₊ₓ), were the past `t` points long."""
        family = self._family
        refit = family._params_for(self._mean + (family._statistic(x) - self._mean) / (t + 1))
        value = family._log_density(refit, x)
        if prior is None:
            return value
        return times(value, power * family._log_beta(self._past, prior, refit))

    def _divergence(self, step: Vector) -> Scalar:
        """KL(η ‖ η + step) = ∫₀¹ u q(u) du, with q the step's squared Fisher length at η + u·step.

        No large numbers are subtracted, so it keeps its digits however long the past is.
        """

        def q(u: Scalar) -> Scalar:
            params, move = jax.jvp(self._family._params_for, (self._mean + u * step,), (step,))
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
        return jnp.where(jnp.all(step == 0) & ~self._is_interior, 0, total)

    def _fault(self, witnesses: Array) -> Int[Array, ""]:
        family, (mean, params) = self._family, stop_gradient((self._mean, self._params))
        fisher, slopes = family._fisher(params), jax.jacfwd(family._params_for)(mean)

        def disagrees(x: Array) -> Bool[Array, ""]:
            move = slopes @ (family._statistic(x) - mean)
            gap = jax.grad(family._log_density)(params, x) - fisher @ move
            scale = jnp.abs(fisher) @ jnp.abs(move) + jnp.abs(jnp.diag(fisher)) ** 0.5
            return jnp.any(jnp.abs(gap) > _TOLERANCE * scale)

        blur = slopes * (resolution() * mean)
        is_blurred = self._is_interior & (jnp.sum(blur * (fisher @ blur)) > _TOLERANCE**2)
        agree = ~jnp.any(jax.vmap(disagrees)(witnesses))
        return Trouble.ROUNDING.unless(~is_blurred, Trouble.INCONSISTENT.unless(agree))


def _expectation(family: "Family", params: Vector) -> tuple[Array, Array]:
    """Points, and weights of either sign, that give the mean of anything linear in T(x).

    Weights that add up to 1 and give s the mean 0 give T the mean η. So no integral is needed, and
    the derivatives in `params` are exact too.
    """
    fixed, points = stop_gradient(params), scattered_points(family.support, family._point_shape)
    root = stop_gradient(inverse_root(family._fisher(fixed))[0])

    def features(params: Vector, x: Array) -> Vector:
        value, gradient = jax.value_and_grad(family._log_density)(params, x)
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


def mean_log_density(family: "Family", truth: Vector, params: Vector) -> Scalar:
    points, weights = _expectation(family, truth)
    return weights @ jax.vmap(family._log_density, (None, 0))(params, points)


def trouble_at(family: "Family", params: Vector) -> Int[Array, ""]:
    fisher, (points, weights) = family._fisher(params), _expectation(family, params)
    root, regular = inverse_root(fisher)
    values = jax.vmap(family._log_density, (None, 0))(params, points)
    inside = jnp.all(jnp.isfinite(fisher) & (jnp.diag(fisher) > 0)) & jnp.all(jnp.isfinite(values))
    miss = family._params_for(weights @ jax.vmap(family._statistic)(points)) - params
    hessians = jax.vmap(jax.jacfwd(jax.grad(family._log_density)), (None, 0))(params, points)
    gap = root.T @ (jnp.tensordot(weights, hessians, 1) + fisher) @ root
    agree = miss @ fisher @ miss + jnp.sum(gap**2) < _TOLERANCE**2
    return first_trouble(
        Trouble.DOMAIN.unless(inside),
        Trouble.SINGULAR.unless(regular),
        Trouble.INCONSISTENT.unless(agree),
    )
