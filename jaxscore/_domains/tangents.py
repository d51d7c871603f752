"""Find the tangent space of a user's domain, from its W and its test for membership."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from .._types import Point

Table = Float[Array, "size size"]

# A weight below this share of the largest may be a 0 that the point's rounding has moved.
_VANISHING = 1e-2
# Steps, relative to the point's size, from below any sensible tolerance of `contains` to above it.
_STEPS = np.geomspace(1e-6, 0.1, 6)
# W is written out and factored for each point, in time size³.
_MOST_ENTRIES = 1024


def weight_table(product: Callable[[Point], Point], x: Point) -> tuple[Table, Bool[Array, ""]]:
    """W as a matrix, and whether it is symmetric with no negative 1×1 or 2×2 minor."""
    if x.size > _MOST_ENTRIES:
        raise ValueError(
            f"A domain of your own whose W is not diagonal takes points of up to {_MOST_ENTRIES:,} "
            f"entries, got {x.size:,}. Split the point into parts with `Product`."
        )
    units = jnp.eye(x.size, dtype=x.dtype).reshape(x.size, *x.shape)
    table = jax.vmap(product)(units).reshape(x.size, x.size)
    fixed = jax.lax.stop_gradient(table)
    slack = _VANISHING * jnp.max(jnp.abs(fixed))
    roots = jnp.sqrt(jnp.diagonal(fixed) + slack)
    is_valid = (jnp.abs(fixed - fixed.T) <= slack) & (jnp.abs(fixed) <= jnp.outer(roots, roots))
    return table, jnp.all(is_valid)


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


def normal_projection(table: Table, x: Point, contains: Callable[[Array], Array]) -> Table:
    """The projection onto the directions in which W vanishes and the domain has no thickness.

    W also vanishes across a boundary, but there a step one way stays inside. So it is 0 for a
    domain with a volume of its own.
    """
    (rows, lengths), x = ranked_basis(table), jax.lax.stop_gradient(x)
    steps = jnp.asarray(np.outer(_STEPS, [1, -1]), x.dtype) * jnp.linalg.norm(x.ravel())

    def thickness(direction: Array) -> Array:
        moved = x.reshape(1, -1) + steps.reshape(-1, 1) * direction[None]
        inside = jax.vmap(lambda y: jnp.all(contains(y.reshape(x.shape))))(moved)
        return jnp.sum(inside.reshape(steps.shape).any(1))

    # Along a normal, only the tolerance of `contains` lets any step through.
    reach = jax.vmap(thickness)(jax.lax.stop_gradient(rows))
    is_thin = (reach < len(_STEPS)) & (reach <= reach[-1] + 1)
    is_normal = is_thin & (lengths < _VANISHING * lengths[0])
    tangents = jnp.where(is_normal[:, None], 0, rows)
    return jnp.where(is_normal.any(), jnp.eye(x.size, dtype=x.dtype) - tangents.T @ tangents, 0)
