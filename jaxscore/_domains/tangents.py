"""Find the tangent space of a user's domain, from its W and its test for membership."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from .._core.types import Point

Table = Float[Array, "size size"]

# A weight below this share of the largest may be a 0 that the point's rounding has moved.
_VANISHING = 1e-2
# A weight below this share is 0 for certain: the square of a usual tolerance, or 100 roundings.
_ZERO, _ROUNDINGS = 1e-8, 100
# A step of this share of the point's size is beyond any sensible tolerance of `contains`.
_STEP = 0.1
# W is written out and factored for each point, in time size³.
_MOST_ENTRIES = 1024


def _table(product: Callable[[Point, Point], Point], x: Point) -> Table:
    if x.size > _MOST_ENTRIES:
        raise ValueError(
            f"A domain of your own whose W is not diagonal takes points of up to {_MOST_ENTRIES:,} "
            f"entries, got {x.size:,}. Split the point into parts with `Product`."
        )
    units = jnp.eye(x.size, dtype=x.dtype).reshape(x.size, *x.shape)
    return jax.vmap(product, (None, 0))(x, units).reshape(x.size, x.size)


def is_a_weight(product: Callable[[Point, Point], Point], x: Point) -> Bool[Array, ""]:
    """Whether W is symmetric, with no negative 1×1 or 2×2 minor."""
    table = _table(product, jax.lax.stop_gradient(x))
    slack = _VANISHING * jnp.max(jnp.abs(table))
    roots = jnp.sqrt(jnp.diagonal(table) + slack)
    is_valid = (jnp.abs(table - table.T) <= slack) & (jnp.abs(table) <= jnp.outer(roots, roots))
    return jnp.all(is_valid)


def ranked_basis(table: Table) -> tuple[Table, Float[Array, " size"]]:
    """Orthonormal rows, the first of which span the table's columns, and how much each adds.

    This is Gram and Schmidt's method, longest column first. Unlike eigenvectors it has derivatives
    where eigenvalues repeat, and two batched LAPACK calls at once can deadlock jaxlib on a CPU.
    """
    identity = jnp.eye(len(table), dtype=table.dtype)
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(table)))
    # Faint unit vectors complete the basis once only rounding is left of the table.
    faint = 10 * jnp.finfo(table.dtype).eps * identity
    columns = jnp.hstack([table / jnp.where(largest > 0, largest, 1), faint])

    def add_row(carry: tuple[Array, Table], _: None) -> tuple[tuple[Array, Table], PyTree]:
        columns, remainder = carry
        longest = remainder @ columns[:, jnp.argmax(jnp.sum(columns**2, 0))]
        row = longest / (length := jnp.linalg.norm(longest))
        return (columns - jnp.outer(row, row @ columns), remainder - jnp.outer(row, row)), (
            row,
            length,
        )

    return jax.lax.scan(add_row, (columns, identity + 0 * table), length=len(table))[1]


def normal_projection(
    product: Callable[[Point, Point], Point], contains: Callable[[Array], Array], x: Point
) -> Table:
    """The projection onto the directions that leave a surface, given W(x)v as `product(x, v)`.

    Along those, W is nearly 0 and a step either way leaves the domain. So it is in a corner of a
    solid domain, but there W is not quite 0, and is nowhere negative.
    """
    (rows, lengths), fixed = ranked_basis(_table(product, x)), jax.lax.stop_gradient(x)
    directions = jax.lax.stop_gradient(rows).reshape(-1, *x.shape)
    step = _STEP * jnp.where(fixed.any(), jnp.linalg.norm(fixed.ravel()), 1)

    def is_inside(y: Point) -> Array:
        return jnp.all(contains(y))

    is_thin = ~jax.vmap(lambda n: is_inside(fixed + step * n) | is_inside(fixed - step * n))(
        directions
    )
    suspects = is_thin & (lengths < _VANISHING * lengths[0])

    def weight(y: Point) -> Array:
        each = jax.vmap(lambda n: jnp.sum(n * product(y, n)))(directions)
        return jnp.sum(jnp.where(suspects, each, 0))

    # Rounding may have left x beside its surface, where W is a little above 0. Just across the
    # surface it is then below 0, and `contains` still allows that point.
    height, slope = jax.value_and_grad(weight)(fixed)
    across = fixed - 1.1 * slope * jnp.nan_to_num(jnp.maximum(height, 0) / jnp.sum(slope**2))
    is_zero = lengths < max(_ZERO, _ROUNDINGS * float(jnp.finfo(x.dtype).eps)) * lengths[0]
    is_normal = suspects & (is_zero | (is_inside(across) & (weight(across) < 0)))
    tangents = jnp.where(is_normal[:, None], 0, rows)
    return jnp.where(is_normal.any(), jnp.eye(x.size, dtype=x.dtype) - tangents.T @ tangents, 0)
