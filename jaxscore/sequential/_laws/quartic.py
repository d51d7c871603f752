"""`Flattened` for the normal families: a normal density times a polynomial."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from jaxtyping import Array, Bool, PRNGKeyArray

from ..._core.types import Point, Scalar
from ..._quadrature.floats import nan_unless, real, resolution
from .base import Draws, Marginals, NextLaw, least_float

# The normal density is 0 this far out, where a power of the distance could overflow.
_FAR = 40


class Quartic(NextLaw):
    """x = centre + root · z, where z has the density φ(z) (c + b·z + zᵀQz + quartic · |z|⁴).

    The polynomial is 1 + `excess(x)`. The law is undefined if that is negative anywhere.
    """

    def __init__(
        self, centre: Point, root: Array, quartic: Scalar, excess: Callable[[Point], Scalar]
    ):
        self._centre, self._root = centre, root.reshape(centre.size, centre.size)
        zero, self._quartic = real(jnp.zeros(centre.size)), quartic

        def of_z(z: Array) -> Scalar:
            return 1 + excess(centre + (self._root @ z).reshape(centre.shape))

        self._constant, self._linear = jax.value_and_grad(of_z)(zero)
        self._square = jax.hessian(of_z)(zero) / 2
        self._exists = self._is_positive()

    def _is_positive(self) -> Bool[Array, ""]:
        # q|z|⁴ is the greatest of λ|z|² − λ²/4q, and for each λ the least over z has a formula.
        c, b, square, q = stop_gradient((self._constant, self._linear, self._square, self._quartic))
        curvatures, axes = jnp.linalg.eigh(square)
        pulls, q = (b @ axes) ** 2 / 4, jnp.maximum(q, resolution() ** 2)

        def total(shift: Scalar, power: int) -> Scalar:
            return jnp.sum(jnp.where(pulls == 0, 0, pulls / (curvatures + shift) ** power))

        best = least_float(lambda s: (s >= -curvatures[0]) & (s >= 2 * q * total(s, 2)), ())
        return c - best**2 / (4 * q) - total(best, 1) >= -4 * resolution()

    def _hermite(self) -> tuple[Point, ...]:
        """Each entry's scale, and the weights of He₁ and He₂ in its marginal polynomial.

        That of He₄ is `quartic`.
        """
        scale = jnp.linalg.norm(self._root, axis=1)
        rows = self._root / scale[:, None]
        second = jnp.sum(rows @ self._square * rows, 1) + (2 * len(scale) + 4) * self._quartic
        parts = nan_unless(self._exists, scale), rows @ self._linear, second
        return tuple(part.reshape(self._centre.shape) for part in parts)

    def moments(self, order: int) -> tuple[Point, Point]:
        scale, first, second = self._hermite()
        return self._centre + scale * first, scale**2 * (1 + 2 * second - first**2)

    def marginals(self) -> Marginals:
        scale, first, second = self._hermite()

        def cdf(x: Point) -> Point:
            u = jnp.clip((x - self._centre) / scale, -_FAR, _FAR)
            polynomial = first + second * u + self._quartic * u * (u**2 - 3)
            return jnp.clip(ndtr(u) - norm.pdf(u) * polynomial, 0, 1)

        return cdf

    def draw(self, key: PRNGKeyArray, num: int) -> Draws:
        """By rejection, under φ(z) (low + high · |z|⁴), which mixes two laws of the radius."""
        dim, c, b, square = len(self._root), self._constant, self._linear, self._square
        # For any r and d, r ≤ ¾√d + r⁴/4d√d and r² ≤ d/2 + r⁴/2d.
        slope, bend = jnp.linalg.norm(b) * dim**0.5, jnp.abs(square).sum(1).max() * dim
        low = jnp.abs(c) + 3 * slope / 4 + bend / 2
        high = self._quartic + (slope / 4 + bend / 2) / dim**2

        def propose(carry: tuple[PRNGKeyArray, Array, Array]) -> tuple[PRNGKeyArray, Array, Array]:
            key, *keys = jax.random.split(carry[0], 3)
            normals = jax.random.normal(keys[0], (num, dim + 4), float)
            pick, accept = jax.random.uniform(keys[1], (2, num), float)
            z, is_wide = normals[:, :dim], pick * (low + high * dim * (dim + 2)) > low
            squared = jnp.sum(z**2, 1)
            radial = jnp.where(is_wide, jnp.sum(normals**2, 1), squared)
            z *= jnp.sqrt(radial / squared)[:, None]
            height = c + z @ b + jnp.sum(z @ square * z, 1) + self._quartic * radial**2
            is_kept = accept * (low + high * radial**2) < height
            return key, jnp.where(carry[2][:, None], carry[1], z), carry[2] | is_kept

        start = key, real(jnp.zeros((num, dim))), jnp.full(num, ~self._exists)
        z = jax.lax.while_loop(lambda carry: ~jnp.all(carry[2]), propose, start)[1]
        draws = self._centre + (z @ self._root.T).reshape(num, *self._centre.shape)
        return nan_unless(self._exists, draws)
