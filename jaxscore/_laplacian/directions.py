"""Sums over the coordinate directions of x, a block at a time, in bounded memory."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._tracing.footprint import footprint, working_size
from .._tracing.program import Program, trace
from .._tracing.rewrites import with_fast_products_and_sums
from .._types import Point, Scalar

BlockSum = Callable[[Float[Array, "block *shape"], Float[Array, " block"] | None], Scalar]


def even_split(count: int, largest: float) -> tuple[int, int]:
    """How many pieces of what size cover `count` items with the least left over."""
    pieces = math.ceil(count / max(1, int(largest)))
    return pieces, math.ceil(count / max(pieces, 1))


def sum_over_directions(
    of_block: BlockSum, like: Point, weights: Float[Array, " size"] | None, entries_each: float
) -> Scalar:
    """Add up `of_block(unit vectors, their weights)`, which must vanish for zero vectors.

    `like` is shaped like x, and depends on all that the sum does: the gradient, say.
    """
    pieces, size = even_split(like.size, working_size() / max(entries_each, like.size, 1))

    def piece(start: Array | int) -> Scalar:
        index = start + jnp.arange(size)
        rows = jax.nn.one_hot(index, like.size, dtype=like.dtype).reshape(size, *like.shape)
        return of_block(rows, None if weights is None else weights.at[index].get(mode="clip"))

    if pieces <= 1:
        return piece(0)
    return jnp.sum(_map_pieces(piece, pieces, size, like))


def map_unit_vectors(
    of_unit: Callable[[Array], Array], count: int, like: Point, entries_each: float
) -> Float[Array, "count ..."]:
    """`of_unit` at each unit vector of length `count`. `like` depends on all that it does."""
    pieces, size = even_split(count, working_size() / max(entries_each, 1))

    def piece(start: Array | int) -> Array:
        return jax.vmap(of_unit)(jax.nn.one_hot(start + jnp.arange(size), count, dtype=like.dtype))

    if pieces <= 1:
        return piece(0)[:count]
    results = _map_pieces(piece, pieces, size, like)
    return results.reshape(pieces * size, *results.shape[2:])[:count]


def _map_pieces(piece: Callable[[Array], Array], pieces: int, size: int, like: Array) -> Array:
    # JAX hoists whatever is invariant out of an enclosing loop, and would store the unit vectors
    # of every block. Tying them to `like` prevents that.
    starts, _ = jax.lax.optimization_barrier(
        (size * jnp.arange(pieces), jax.lax.stop_gradient(like))
    )
    program = with_fast_products_and_sums(trace(piece, starts[0]))
    # Without the checkpoint, a reverse pass would store every block.
    return jax.lax.map(jax.checkpoint(lambda start: program(start)[0]), starts)  # pyright: ignore[reportPrivateImportUsage]


def weighted_trace(
    linear: Callable[[Point], Point], like: Point, weights: Point | None, source: Program
) -> Scalar:
    """Σᵢ wᵢ Mᵢᵢ for a linear map M that costs about as much as the program `source`."""

    def of_block(rows: Array, block_weights: Array | None) -> Scalar:
        # Selecting, where a product would let an infinite entry off the diagonal spoil the sum.
        diagonal = jnp.where(rows != 0, jax.vmap(linear)(rows), 0).reshape(len(rows), -1).sum(1)
        return jnp.sum(diagonal if block_weights is None else diagonal * block_weights)

    entries = 2 * footprint(source, source.descendants(source.inputs))
    return sum_over_directions(
        of_block, like, None if weights is None else weights.ravel(), entries
    )
