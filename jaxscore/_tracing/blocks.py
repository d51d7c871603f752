"""Map a function over the numbers 0, 1, 2, …, a block at a time, in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._laplacian.directions import even_split
from .footprint import working_size


def map_in_blocks(
    at: Callable[[Array], Array], count: int, entries_each: float, like: Any
) -> Float[Array, "count ..."]:
    """Stack `at(0)` to `at(count − 1)`. `like` is any value that depends on all that they do."""
    pieces, size = even_split(count, working_size() / entries_each)

    def piece(start: Array | int) -> Array:
        return jax.vmap(at)(jnp.minimum(start + jnp.arange(size), count - 1))

    if pieces <= 1:
        return piece(0)
    # Untied, the masks of every block could be hoisted out of an enclosing loop and stored.
    starts, _ = jax.lax.optimization_barrier(
        (size * jnp.arange(pieces), jax.lax.stop_gradient(like))
    )
    # Without the checkpoint, a reverse pass would store every block.
    results = jax.lax.map(jax.checkpoint(piece), starts)  # pyright: ignore[reportPrivateImportUsage]
    return results.reshape(-1, *results.shape[2:])[:count]
