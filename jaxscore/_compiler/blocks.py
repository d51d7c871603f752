"""Go through the numbers 0, 1, 2, … a block at a time, in bounded memory."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .footprint import working_size
from .program import trace
from .rewrites.kernels import with_better_kernels


def even_split(count: int, largest: float) -> tuple[int, int]:
    """How many pieces of what size cover `count` items with the least left over."""
    pieces = math.ceil(count / max(1, int(largest)))
    return pieces, math.ceil(count / max(pieces, 1))


def for_each_block(
    of_block: Callable[[Int[Array, " block"]], Array],
    count: int,
    entries_each: float,
    like: Array | None,
) -> Float[Array, "blocks ..."]:
    """Stack `of_block(numbers)` for equal blocks, of which the last may run past `count`.

    A number needs `entries_each` of memory. `like` depends on all that the results do.
    """
    pieces, size = even_split(count, working_size() / max(entries_each, 1))
    if pieces <= 1:
        return of_block(jnp.arange(size))[None]
    # JAX hoists whatever is invariant out of an enclosing loop, and would store the masks of
    # every block. Tying them to `like` prevents that.
    starts, _ = jax.lax.optimization_barrier(
        (size * jnp.arange(pieces), jax.lax.stop_gradient(like))
    )
    program = trace(lambda start: of_block(start + jnp.arange(size)), starts[0])
    program = with_better_kernels(program)
    # Without the checkpoint, a reverse pass would store every block.
    return jax.lax.map(jax.checkpoint(lambda start: program(start)[0]), starts)  # pyright: ignore[reportPrivateImportUsage]


def map_in_blocks(
    at: Callable[[Array], Array], count: int, entries_each: float, like: Array | None
) -> Float[Array, "count ..."]:
    """Stack `at(0)` to `at(count − 1)`."""
    results = for_each_block(
        lambda numbers: jax.vmap(at)(jnp.minimum(numbers, count - 1)), count, entries_each, like
    )
    return jax.lax.collapse(results, 0, 2)[:count]
