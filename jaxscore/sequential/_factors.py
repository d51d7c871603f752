"""Running totals and matrix factors that stay accurate over long float32 streams."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Bool, Float

from .._quadrature.floats import by_precision, derivatives_of, real, resolution

Row = Float[Array, " n"]
# The relative error in the inverse, from rounding, at which a matrix counts as singular.
_MOST_ERROR = 0.02


class Sum(NamedTuple):
    """A running total, held as two floats so that small increments are never lost."""

    high: Array
    low: Array

    @classmethod
    def of(cls, value: ArrayLike) -> "Sum":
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


class Factor(NamedTuple):
    """Σ aaᵀ over a stream of rows a, held as UᵀDU. `upper` is U without its unit diagonal.

    A row is absorbed by Givens rotations without square roots (Gentleman 1973), so the condition
    number is never squared. If the first column is constant, its step is Welford's running mean.

    The rotations have no derivative while the rows are too few to fix U. So they carry none, and
    `shadow`, which is always 0, carries those of Σ aaᵀ instead.
    """

    pivots: Sum
    upper: Sum
    shadow: Float[Array, "n n"]

    @classmethod
    def empty(cls, size: int) -> "Factor":
        square = real(jnp.zeros((size, size)))
        return cls(Sum.of(jnp.zeros(size)), Sum.of(square), square)

    def absorb(self, row: Row) -> "Factor":
        fixed, columns = stop_gradient(row), jnp.arange(len(row))
        shadow = self.shadow + jnp.outer(row, row - fixed) + jnp.outer(row - fixed, fixed)

        def rotate(carry: tuple[Row, Array], old: tuple[Array, Sum, Sum]):
            (x, weight), (i, pivot, upper) = carry, old
            is_rounding = (pivot.high == 0) & (jnp.abs(x[i]) <= resolution() * jnp.abs(fixed[i]))
            lead = jnp.where(is_rounding, 0, x[i])
            grown = pivot.plus(weight * lead * lead)
            divisor = jnp.where(grown.high > 0, grown.high, 1)
            cos, sin = jnp.where(grown.high > 0, pivot.high / divisor, 1), weight * lead / divisor
            x = jnp.where(columns > i, x, 0)
            rest = x - lead * upper.high - lead * upper.low
            # An increment is the more accurate form, unless it would cancel most of the old row.
            forms = upper.plus(sin * rest), Sum.of(cos * upper.value + sin * x)
            upper = jax.tree.map(lambda a, b: jnp.where(cos > 0.25, a, b), *forms)
            return (rest, weight * cos), (grown, upper)

        old = stop_gradient((columns, self.pivots, self.upper))
        return Factor(*jax.lax.scan(rotate, (fixed, real(1)), old)[1], shadow)

    @property
    def unit(self) -> Float[Array, "n n"]:
        return self.upper.value + jnp.eye(len(self.shadow))

    def differentiable(self) -> "Factor":
        """The same factor with its derivatives, in which a column of pivot 0 takes no part."""
        unit, pivots = stop_gradient((self.unit, self.pivots.value))
        pivots = jnp.where(pivots > 0, pivots, 1)
        half = solve_triangular(unit, self.shadow, trans="T")
        inner = jnp.diag(pivots.at[-1].add(1)) + solve_triangular(unit, half.T, trans="T")
        lower = jnp.linalg.cholesky(inner)
        pivots, upper = jnp.diag(lower) ** 2, jnp.triu((lower / jnp.diag(lower)).T @ unit, 1)
        return self._replace(
            pivots=self.pivots._replace(low=self.pivots.low + derivatives_of(pivots)),
            upper=self.upper._replace(low=self.upper.low + derivatives_of(upper)),
        )

    def innovations(self, row: Row) -> Row:
        """U⁻ᵀ row: what is left of each entry after least squares on those before it."""
        centred = row - row[0] * self.upper.high[0] - row[0] * self.upper.low[0]
        upper = self.upper.value
        # By substitution, since two batched LAPACK calls at once can deadlock jaxlib on a CPU.
        return jax.lax.fori_loop(1, len(row), lambda i, rest: rest - rest[i] * upper[i], centred)

    def coefficients(self, k: int) -> Float[Array, "k rest"]:
        """Those of least squares for the later columns on the first k."""
        return solve_triangular(self.unit[:k, :k], self.upper.value[:k, k:])

    def squares(self) -> tuple[Row, Float[Array, "k k"], Array, Callable[[Row], Array]]:
        """A centre, a root of (ZᵀZ)⁻¹, and the parts of the last column's sum of squares.

        With the coefficients centre + offset, that sum is least + excess(offset), at any rank.
        """
        pivots, unit, ranked = self.pivots.value, self.unit[:-1, :-1], self.independent()[:-1].all()
        centre = stop_gradient(jnp.where(ranked, self.coefficients(len(unit))[:, 0], 0))
        target = self.upper.high[:-1, -1] - unit @ centre + self.upper.low[:-1, -1]
        root = solve_triangular(unit, jnp.diag(pivots[:-1] ** -0.5))

        def excess(offset: Row) -> Array:
            mix = jnp.append(centre + offset, -1)
            return pivots[:-1] @ (unit @ offset - target) ** 2 + mix @ self.shadow @ mix

        return centre, jnp.where(ranked, root, jnp.eye(len(unit))), pivots[-1], excess

    def independent(self) -> Bool[Array, " n"]:
        """Whether each column differs by more than rounding from a mix of those before it."""
        squares, pivots = self.unit**2, self.pivots.value
        # The factor allows for rounding that builds up, and float32 has few digits to spare.
        noise = (by_precision(2, 256) * resolution()) ** 2 * pivots @ squares @ squares
        return pivots > noise


def inverse_root(matrix: Float[Array, "d d"]) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """W with WWᵀ = matrix⁻¹, and whether the matrix is positive definite beyond rounding.

    The test ignores the units of the coordinates.
    """
    present = jnp.diag(matrix) > 0
    scale = jax.lax.stop_gradient(jnp.where(present, jnp.diag(matrix), 1) ** -0.5)
    lower = jnp.linalg.cholesky(matrix * scale * scale[:, None])
    root = jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(matrix)), lower=True).T
    regular = jnp.all(present) & (jnp.max(jnp.sum(root**2, 1)) < _MOST_ERROR / resolution())
    return scale[:, None] * root, regular
