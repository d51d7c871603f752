"""The rows' own derivatives, a block at a time, and their sums over dependent rows."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._compiler.footprint import working_size
from .._core.precision import full_precision
from .._core.types import Scalar, Vector
from .._data.pieces import Block
from .._scoring.chunks import map_rows
from .._scoring.objective import Objective

Terms = Float[np.ndarray, "rows ..."]
Index = Int[np.ndarray, " rows"]


class RowBlock(NamedTuple):
    """Some rows' numbers, their shares of the total weight, and their derivatives at any point."""

    numbers: Index
    shares: Float[np.ndarray, " rows"]
    derivatives: Callable[[Vector], Terms]


def row_blocks(
    objective: Objective, order: Index | None, with_hessians: bool = False
) -> Iterator[RowBlock]:
    """The rows in `order`, or in any. The derivative is the gradient of a row's score.

    `with_hessians` adds the penalty to each score, and stacks its Hessian below its gradient.
    """
    pieces, size = objective.pieces, len(objective.start)

    def value(row: PyTree, vector: Array) -> Scalar:
        return objective.row_score(vector, row) + (with_hessians and objective.penalty_of(vector))

    def of_row(vector: Array, row: PyTree, _: Array) -> Array:
        gradient = jax.grad(functools.partial(value, row))
        if not with_hessians:
            return gradient(vector)
        grad, product = jax.linearize(gradient, vector)
        return jnp.vstack([grad, jax.vmap(product)(jnp.eye(size, dtype=vector.dtype))])

    def of_block(vector: Array, rows: PyTree) -> Array:
        with full_precision():
            return map_rows(functools.partial(of_row, vector), rows)

    def on_host(fn: Callable[..., Array], block: Block, at: Vector) -> Terms:
        return np.asarray(fn(at.astype(objective.dtype), block.rows), float)[block.real]

    compiled, identity = None, objective.identity(row_blocks, with_hessians)
    for block in pieces.blocks(order, working_size() / 4 / (size + with_hessians * size**2)):
        compiled = compiled or pieces.devices.compile(
            of_block, objective.start, block.rows, identity=identity
        )
        shares = pieces.shares(block.numbers).astype(float)
        yield RowBlock(block.numbers, shares, functools.partial(on_host, compiled, block))


def row_terms(
    objective: Objective, at: Vector, order: Index | None
) -> Iterator[tuple[Index, Terms]]:
    """Blocks of row numbers, and each row's share times its centred gradient."""
    mean = objective.evaluate(at).grad - objective.penalty(at).grad
    for numbers, shares, gradients in row_blocks(objective, order):
        terms = gradients(at) - mean
        terms *= shares[:, None]
        yield numbers, terms


def cluster_sums(blocks: Iterable[tuple[Index, Terms]], clusters: Index | None) -> Iterator[Terms]:
    """The sum over each run of rows in one cluster, which may span blocks, or else the rows."""
    if clusters is None:
        yield from (terms for _, terms in blocks)
        return
    label, carried = -1, None
    for numbers, terms in blocks:
        labels = clusters[numbers]
        sums = np.add.reduceat(terms, np.flatnonzero(np.diff(labels, prepend=-1)))
        if labels[0] == label:
            sums[:1] += carried
        elif carried is not None:
            yield carried
        yield sums[:-1]
        label, carried = labels[-1], sums[-1:]
    if carried is not None:
        yield carried
