"""Sums over the coordinate directions of x, a block at a time, in bounded memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._tracing.blocks import for_each_block
from .._tracing.footprint import footprint
from .._tracing.program import Program
from .._types import Point, Scalar

BlockSum = Callable[[Float[Array, "block *shape"], Float[Array, " block"] | None], Scalar]


def sum_over_directions(
    of_block: BlockSum, like: Point, weights: Float[Array, " size"] | None, entries_each: float
) -> Scalar:
    """Add up `of_block(unit vectors, their weights)`, which must vanish for zero vectors.

    `like` is shaped like x, and depends on all that the sum does: the gradient, say.
    """

    def of_numbers(index: Array) -> Scalar:
        rows = jax.nn.one_hot(index, like.size, dtype=like.dtype).reshape(-1, *like.shape)
        return of_block(rows, None if weights is None else weights.at[index].get(mode="clip"))

    return jnp.sum(for_each_block(of_numbers, like.size, max(entries_each, like.size), like))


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
