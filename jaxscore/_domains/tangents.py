"""Find the tangent space of a user's domain, from its W and its test for membership."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._types import Point

Table = Float[Array, "size size"]

# An eigenvalue of W below this share of the largest may be a 0 that the point's rounding has moved.
_VANISHING = 1e-2
# Steps, relative to the point's size, from below any sensible tolerance of `contains` to above it.
_STEPS = np.geomspace(1e-6, 0.1, 6)
# W is written out and factored for each point, in time size³.
_MOST_ENTRIES = 4096


def weight_table(product: Callable[[Point], Point], x: Point) -> tuple[Table, Bool[Array, ""]]:
    """W as a matrix, and whether it is symmetric and positive semi-definite."""
    if x.size > _MOST_ENTRIES:
        raise ValueError(
            f"A domain of your own whose W is not diagonal takes points of up to {_MOST_ENTRIES:,} "
            f"entries, got {x.size:,}. Split the point into parts with `Product`."
        )
    units = jnp.eye(x.size, dtype=x.dtype).reshape(x.size, *x.shape)
    table = jax.vmap(product)(units).reshape(x.size, x.size)
    fixed = jax.lax.stop_gradient(table)
    slack = _VANISHING * jnp.max(jnp.abs(fixed))
    is_valid = jnp.all(jnp.abs(fixed - fixed.T) <= slack) & (jnp.linalg.eigh(fixed)[0][0] >= -slack)
    return (table + table.T) / 2, is_valid


def normal_projection(table: Table, x: Point, contains: Callable[[Array], Array]) -> Table:
    """The projection onto the directions in which W vanishes and the domain has no thickness.

    W also vanishes across a boundary, but there a step one way stays inside. So it is 0 for a
    domain with a volume of its own.
    """
    fixed, x = jax.lax.stop_gradient((table, x))
    values, vectors = jnp.linalg.eigh(fixed)
    steps = jnp.asarray(np.outer(_STEPS, [1, -1]), x.dtype) * jnp.linalg.norm(x.ravel())

    def thickness(direction: Array) -> Array:
        moved = x.ravel() + steps.reshape(-1, 1) * direction[None]
        inside = jax.vmap(lambda y: jnp.all(contains(y.reshape(x.shape))))(moved)
        return jnp.sum(inside.reshape(steps.shape).any(1))

    # Along a normal, only the tolerance of `contains` lets any step through.
    reach = jax.vmap(thickness)(vectors.T)
    is_thin = (reach < len(_STEPS)) & (reach <= reach[0] + 1)
    is_normal = is_thin & (values < _VANISHING * values[-1])
    here = jnp.where(is_normal[None], vectors, 0) @ vectors.T

    # Eigenvectors have no derivatives where eigenvalues repeat. These columns span the null space
    # of W at nearby points too, so the result has the right derivatives along the surface.
    identity = jnp.eye(x.size, dtype=x.dtype)
    nulls = jnp.linalg.solve(jnp.where(is_normal.any(), table / values[-1] + here, identity), here)
    return nulls @ jnp.linalg.solve(nulls.T @ nulls + identity - here, nulls.T)
