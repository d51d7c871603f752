"""The rows' own derivatives, a block at a time, and their sums over dependent rows."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._compiler.footprint import working_size
from .._core.precision import full_precision
from .._core.threads import map_in_threads
from .._core.types import Vector
from .._data.pieces import Block
from .._data.rows import Rows
from .._scoring.chunks import map_rows
from .._scoring.design import RowExpansion
from .._scoring.objective import Objective

Terms = Float[np.ndarray, "rows ..."]
Index = Int[np.ndarray, " rows"]
_Block = TypeVar("_Block")
_Result = TypeVar("_Result")


class Dependence(NamedTuple):
    """Which rows are not independent: those of one cluster, or those up to `lags` apart.

    `positions` places the rows in the series, from which some may have been held out.
    """

    clusters: Index | None = None
    lags: int = 0
    positions: Index | None = None

    def order(self) -> Index | None:
        """An order of the rows that keeps dependent ones together, or None if any will do."""
        together = self.positions if self.lags else self.clusters
        return None if together is None else np.argsort(together, kind="stable")

    @property
    def labels(self) -> Index | None:
        """Each row's term: its cluster, or a stretch of a series as long as the window."""
        if self.lags and self.positions is not None:
            return self.positions // (self.lags + 1)
        return self.clusters

    def num_terms(self, rows: Rows) -> int:
        labels = self.labels
        return rows.num_used() if labels is None else len(np.unique(labels[rows.used()]))


class RowBlock(NamedTuple):
    """Rows that each stand for so many independent `copies`, with `shares` of the total weight.

    `gradients` are centred. `products` multiplies each row's Hessian by its own direction, or by
    one for all. Neither includes the penalty.
    """

    numbers: Index
    copies: Float[np.ndarray, "rows 1"]
    shares: Float[np.ndarray, "rows 1"]
    gradients: Callable[[], Terms]
    products: Callable[[np.ndarray], Terms]

    def terms(self) -> Terms:
        """Weighted gradients, whose outer products count every copy."""
        return self.gradients() * (self.shares * np.sqrt(self.copies))


class RowDerivatives:
    """Passes over the rows, with dependent ones together.

    Unless the score's predictors give the derivatives, all use one program, which is quicker
    without `products`.
    """

    def __init__(
        self, objective: Objective, at: Vector, dependence: Dependence, products: bool = True
    ):
        self.objective, self.at, self.dependence = objective, at, dependence
        self._mean = objective.evaluate(at).grad - objective.penalty(at).grad
        self._order, self._has_products, self._compiled = dependence.order(), products, None
        self._zero, self._sent = np.zeros_like(at), (None, None)

    def __iter__(self) -> Iterator[RowBlock]:
        # The copies of a row are in its cluster, so there they are not independent.
        counts = self.objective.problem.rows.counts if self.dependence.clusters is None else None
        for numbers, gradients, products in self._blocks():
            index = numbers[:, None]
            copies = np.ones(index.shape) if counts is None else np.maximum(counts[index], 1.0)
            shares = self.objective.pieces.shares(index) / copies
            yield RowBlock(numbers, copies, shares, lambda g=gradients: g() - self._mean, products)

    def _blocks(self) -> Iterator[tuple[Index, Callable[[], Terms], Callable[..., Terms]]]:
        if self._expanded:
            yield from ((e.numbers, lambda e=e: e.gradients, e.products) for e in self._expanded)
            return
        # Small blocks stay in the cache, but each must be worth a product with the Hessian.
        room = working_size() / len(self.at)
        for block in self.objective.pieces.blocks(self._order, max(room / 32, min(room, 256))):
            found = functools.partial(self._derivatives, block)
            gradients = functools.partial(found, 0, self._zero)
            yield block.numbers, gradients, functools.partial(found, 1)

    @functools.cached_property
    def _expanded(self) -> list[RowExpansion] | None:
        found = self.objective.by_rows(self.at) if self._order is None else None
        total, sizes = -self._mean, 0
        # The Hessian has not tested the slopes of a row that does not curve.
        for each in found or ():
            shares = self.objective.pieces.shares(each.numbers)
            total, sizes = total + shares @ each.gradients, sizes + shares @ abs(each.gradients)
        return found if np.all(np.abs(total) <= self.objective.eps**0.75 * sizes) else None

    def map(
        self, function: Callable[[_Block], _Result], blocks: Iterable[_Block]
    ) -> Iterator[_Result]:
        """A function of each of its blocks, in threads unless compiled code differentiates."""
        if not self._expanded:
            return map(function, blocks)
        return map_in_threads(function, blocks, self.objective.threads)

    def terms(self) -> Iterator[tuple[Index, Terms]]:
        return ((block.numbers, block.terms()) for block in self)

    def _derivatives(self, block: Block, which: int, directions: np.ndarray) -> Terms:
        objective = self.objective
        # One direction for all the rows goes to the devices once.
        if self._has_products and (directions.ndim > 1 or directions is not self._sent[0]):
            padded = np.zeros((len(block.rows[2]), len(self.at)), objective.dtype)
            padded[block.real if directions.ndim > 1 else ...] = directions
            self._sent = (
                directions,
                padded if objective.pieces.devices.mesh else jax.device_put(padded),
            )
        given = self.at.astype(objective.dtype), block.rows, self._sent[1]
        self._compiled = self._compiled or objective.pieces.devices.compile(
            self._of_block, *given, identity=objective.identity(RowDerivatives)
        )
        return np.asarray(self._compiled(*given), float)[block.real, which]

    def _of_block(self, vector: Array, rows: PyTree, directions: Array | None) -> Array:
        def of_row(row: PyTree, place: Array) -> Array:
            gradient = jax.grad(lambda vector: self.objective.row_score(vector, row))
            if directions is None:
                return gradient(vector)[None]
            return jnp.stack(jax.jvp(gradient, (vector,), (directions[place],)))

        with full_precision():
            return map_rows(of_row, rows)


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
