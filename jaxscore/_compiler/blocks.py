"""Traced loops over equal blocks of numbers, whose memory is that of one block."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from .footprint import working_size
from .program import trace
from .rewrites.kernels import with_better_kernels


def even_split(count: int, largest: float) -> tuple[int, int]:
    """How many blocks of what size cover `count` items with the least left over."""
    blocks = math.ceil(count / max(1, int(largest)))
    return blocks, math.ceil(count / max(blocks, 1))


def scan_blocks(
    body: Callable[[PyTree, Array | int], tuple[PyTree, Array]],
    carry: PyTree,
    count: int,
    like: Array | None = None,
) -> tuple[PyTree, Float[Array, "count ..."]]:
    """`jax.lax.scan` over 0 to `count` − 1, of which a reverse pass stores no turn's interior.

    `like` is any value that depends on all that the results do. One block needs no loop.
    """
    if count <= 1:
        carry, result = body(carry, 0)
        return carry, result[None]
    numbers = jnp.arange(count, dtype=jnp.int32)
    if like is not None:
        # JAX hoists whatever is invariant out of an enclosing loop, and would store the masks of
        # every block. Tying them to `like` prevents that.
        numbers, _ = jax.lax.optimization_barrier((numbers, jax.lax.stop_gradient(like)))
    return jax.lax.scan(jax.checkpoint(body, prevent_cse=False), carry, numbers)  # pyright: ignore[reportPrivateImportUsage]


def for_each_block(
    of_block: Callable[[Int[Array, " block"]], Array],
    count: int,
    entries_each: float,
    like: Array | None,
) -> Float[Array, "blocks ..."]:
    """Stack `of_block(numbers)` for equal blocks, of which the last may run past `count`.

    A number needs `entries_each` of memory. `like` is as in `scan_blocks`.
    """
    blocks, size = even_split(count, working_size() / max(entries_each, 1))
    if blocks <= 1:
        return of_block(jnp.arange(size))[None]
    program = trace(
        lambda block: of_block(size * block.astype(int) + jnp.arange(size)), jnp.int32(0)
    )
    program = with_better_kernels(program)
    _, results = scan_blocks(lambda _, i: (None, program(jnp.asarray(i))[0]), None, blocks, like)
    return results


def map_in_blocks(
    at: Callable[[Array], Array], count: int, entries_each: float, like: Array | None
) -> Float[Array, "count ..."]:
    """Stack `at(0)` to `at(count − 1)`."""
    results = for_each_block(
        lambda numbers: jax.vmap(at)(jnp.minimum(numbers, count - 1)), count, entries_each, like
    )
    return jax.lax.collapse(results, 0, 2)[:count]
