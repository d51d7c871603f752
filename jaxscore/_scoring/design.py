"""The derivatives of a score with linear predictors, from the design matrix of their slopes.

Predictors that the score couples form a term, such as the logits of one label. A term involves few
parameters, as a rule. So those that share no term are moved together, and each term has a small
Hessian of its own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
from jaxtyping import Array, Float, Int, PyTree

from .._compiler.analyses.predictors import MOST_ENTRIES, Predictors
from .._compiler.footprint import accelerator_memory, working_size
from .._compiler.laplacian.sparsity.colouring import colour_greedily
from .._compiler.program import trace
from .._compiler.staging import in_two_steps
from .._core.precision import full_precision
from .._core.types import Numbers, Vector
from .._data.pieces import Block, Pieces
from .._domains.named import as_table
from .chunks import map_rows
from .gram import Gram

_SAMPLED_ROWS, _MOST_TYPICAL_ROWS = 5000, 256
# A row's products pass over all its slopes, so there may be only this many for each parameter.
_SLOPES_FOR_EACH = 8


@dataclasses.dataclass(frozen=True)
class RowExpansion:
    """Each stack's ∇u, φ′ and φ″ for the rows `numbers`. Every row has its own columns of ∇u."""

    numbers: Int[np.ndarray, " rows"]
    slopes: Sequence[scipy.sparse.csr_array]
    firsts: Sequence[Float[np.ndarray, "rows terms rank"]]
    seconds: Sequence[Float[np.ndarray, "rows terms rank rank"]]

    @functools.cached_property
    def gradients(self) -> Float[np.ndarray, "rows free"]:
        return self._pulled_back(self.firsts)

    def products(self, directions: np.ndarray) -> Float[np.ndarray, "rows free"]:
        """Each row's Hessian times its own direction, or one for all."""
        flat = np.broadcast_to(directions, (len(self.numbers), directions.shape[-1])).ravel()
        return self._pulled_back(
            np.einsum("ntab,ntb->nta", second, (slopes @ flat).reshape(second.shape[:3]))
            for slopes, second in zip(self.slopes, self.seconds, strict=True)
        )

    def _pulled_back(self, weights: Iterable[np.ndarray]) -> Float[np.ndarray, "rows free"]:
        parts = (each.ravel() @ slopes for each, slopes in zip(weights, self.slopes, strict=True))
        return functools.reduce(np.add, parts).reshape(len(self.numbers), -1)


class _Stack(NamedTuple):
    """Terms of one shape: their predictors, and the parameters that those involve."""

    predictors: Int[np.ndarray, "terms rank"]
    members: Int[np.ndarray, "terms width"]


class _Slopes(NamedTuple):
    """Each stack's slopes for the rows of a `block`, and those rows' `shares`."""

    stacks: list[Float[Numbers, "rows terms rank width"]]
    block: Block
    shares: Vector


class Design:
    """The slopes of the rows' predictors, if a few rows show all that each involves.

    They do not depend on θ, so they are kept for several `uses`, if they are not too many. `work`
    is that of one Hessian, or infinite if a term is too wide. `sizes` are the number of rows and
    the work of scoring them.
    """

    def __init__(
        self,
        of: Predictors,
        near: Vector,
        pieces: Pieces,
        identity: Hashable | None,
        sizes: tuple[int, float],
        uses: int,
    ):
        self.of, self._pieces, self._identity, self._compiled = of, pieces, identity, {}
        self._stacks, self._kept, self.work = self._find_terms(near), [], np.inf
        shapes = [(*predictors.shape, members.shape[1]) for predictors, members in self._stacks]
        counts, ranks, widths = np.reshape(shapes, (-1, 3)).T
        most, sets = math.isqrt(MOST_ENTRIES // of.count), [m for s in self._stacks for m in s[1]]
        if not sets or max(*ranks, *widths) > most:
            return
        table = np.ones(counts @ widths), np.concatenate(sets), np.cumsum([0, *map(len, sets)])
        table = scipy.sparse.csr_array(table, (len(sets), len(near)))
        if (colours := colour_greedily(table.tocsc(), 2 * most)) is None:
            return
        self._colours, self._seeds = colours, np.arange(colours.max() + 1)[:, None] == colours
        self._units = np.zeros((max(ranks), of.count), near.dtype)
        for predictors, _ in self._stacks:
            self._units[np.arange(predictors.shape[1]), predictors] = 1
        entries = sizes[0] * counts * ranks * widths
        self._keeps = uses > 1 and entries.sum() <= MOST_ENTRIES
        self._num_rows, self._uses = sizes[0], uses
        reading = 0 if self._keeps else len(self._seeds) * sizes[1]
        self.work = entries @ (1 + ranks + widths / 16) + reading
        # A host's BLAS is quicker than XLA's batched products, and compiles nothing.
        self._xp: Any = np if accelerator_memory() is None else jnp

    @full_precision()
    def hessian(self, at: Vector) -> Gram:
        totals, is_convex, xp = [np.zeros(())] * len(self._stacks), True, self._xp
        self._kept = self._kept or (list(self._blocks(at)) if self._keeps else [])
        for slopes, block, shares in self._kept or self._blocks(at):
            seconds = self._outer(at, block)[1]
            for place, (left, middle) in enumerate(zip(slopes, seconds, strict=True)):
                middle = middle * shares[:, None, None, None]
                own = middle.diagonal(0, 2, 3)[..., None]
                # Minors of order two tell nearly as much as eigenvalues would.
                is_convex &= bool((middle**2 <= 1.001 * own * abs(own).mT).all())
                if is_convex and left.shape[2] == 1:  # A matrix times its own transpose is quicker.
                    left = right = left * abs(middle) ** 0.5
                else:
                    right = xp.einsum("ntab,ntbw->ntaw", middle, left)
                found = left.transpose(1, 2, 3, 0) @ right.transpose(1, 2, 0, 3)
                totals[place] = totals[place] + np.asarray(found.sum(1), float)
        members = [each.members for each in self._stacks]
        return Gram([(total + total.mT) / 2 for total in totals], members, len(at), is_convex)

    def by_rows(self, at: Vector) -> list[RowExpansion] | None:
        """The rows' own derivatives, if the slopes are at hand and give them quickly."""

        def expanded(slopes: list[Numbers], block: Block) -> RowExpansion:
            pairs = zip(slopes, self._stacks, strict=True)
            matrices = [
                _spread(np.asarray(s[block.real]), own.members, len(at)) for s, own in pairs
            ]
            outer = ([each[block.real] for each in order] for order in self._outer(at, block))
            return RowExpansion(block.numbers, matrices, *outer)

        entries = sum(each.predictors.shape[1] * each.members.size for each in self._stacks)
        is_quick = self._xp is np and 1 <= entries / len(at) <= _SLOPES_FOR_EACH
        is_known = self._kept and self.of.hold_gradient and is_quick
        return [expanded(each.stacks, each.block) for each in self._kept] if is_known else None

    @full_precision()
    def _outer(self, at: Vector, block: Block) -> tuple[Iterator[Any], Iterator[Any]]:
        """Each stack's φ′, and each stack's φ″, for each row."""

        def outer(at: Array, units: Array, rows: PyTree) -> tuple[Array, Array]:
            return jax.vmap(self.of.outer, (None, None, 0))(at, units, rows)

        calls = self._uses * self._num_rows / len(block.rows[2])
        found = self._call(outer, at, self._units, jax.tree.leaves(block.rows), calls=calls)
        first, second = map(self._xp.asarray, found)
        terms = [each.predictors for each in self._stacks]
        return (first[:, own] for own in terms), (second[:, own, : own.shape[1]] for own in terms)

    def _blocks(self, at: Vector) -> Iterator[_Slopes]:
        def whole(at: Array, seeds: Array, rows: PyTree) -> Array:
            return map_rows(lambda row, _: self.of.slopes(at, seeds.astype(at.dtype), row), rows)

        # Making a matrix of each seed may cost more than a block's own work, so it is done once.
        steps = functools.cache(lambda: in_two_steps(trace(whole, at, self._seeds, rows), 2))

        def of_seeds(at: Array, seeds: Array, _: PyTree) -> list[Array]:
            """It takes a block's rows because what it must yield depends on their shapes."""
            return steps()[0](at, seeds)

        def slopes(shared: list[Array], rows: PyTree) -> Array:
            return steps()[1](*shared, *rows)[0]

        # A host is slow to map fresh memory for a larger block, and a smaller one would not be
        # worth adding to the total.
        width = max(len(self._seeds), len(self._units))
        most = max(working_size() / (4 * width * self.of.count), width / 2)
        places = [u[..., None] + self.of.count * self._colours[m][:, None] for u, m in self._stacks]
        calls = max(self._num_rows / most, 1) * (1 if self._keeps else self._uses)
        shared = None
        for block in self._pieces.blocks(None, most):
            shares, rows = np.zeros(len(block.rows[2]), at.dtype), jax.tree.leaves(block.rows)
            shares[block.real] = self._pieces.shares(block.numbers)
            shared = shared or self._call(of_seeds, at, self._seeds, rows, calls=self._uses)
            found = self._xp.asarray(self._call(slopes, shared, rows, calls=calls))
            found = found.reshape(len(found), -1)
            yield _Slopes([found.take(each, 1) for each in places], block, shares)

    def _find_terms(self, near: Vector) -> list[_Stack]:
        of = self.of
        slopes = np.full((of.count, len(near)), 1.0 * of.are_few)
        links = np.ones((of.count,) * 2) if of.are_few else scipy.sparse.eye_array(of.count)
        for row in (
            rows := () if of.are_few else _typical_rows(self._pieces.sample(_SAMPLED_ROWS))
        ):
            first, second = self._call(of.derivatives, near, row, calls=len(rows))
            slopes = np.fmax(slopes, np.abs(first))
            links = links if second is None else links + (np.abs(second) > 0)
        # A difference of two log-densities leaves rounding in what they share.
        involves = slopes > np.finfo(near.dtype).eps ** 0.75 * slopes.max(0)
        labels = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
        terms: dict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = {}
        for own in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
            if len(members := np.flatnonzero(involves[own].any(0))):
                terms.setdefault((len(own), len(members)), []).append((own, members))
        return [_Stack(*map(np.stack, zip(*alike, strict=True))) for alike in terms.values()]

    def _call(self, fn: Callable[..., PyTree], *given: PyTree, calls: float = np.inf) -> PyTree:
        if (name := fn.__name__) not in self._compiled:
            known, devices = self._identity and (self._identity, name), self._pieces.devices
            self._compiled[name] = devices.compile(
                full_precision()(fn), *given, identity=known, calls=calls
            )
        return self._compiled[name](*given)


def _spread(
    slopes: Float[np.ndarray, "rows terms rank width"],
    members: Int[np.ndarray, "terms width"],
    size: int,
) -> scipy.sparse.csr_array:
    """A block-diagonal matrix, in which each row of the data has `size` columns."""
    columns = np.empty(slopes.shape, np.int32)
    starts = np.arange(0, len(slopes) * size, size, dtype=np.int32)
    np.add(starts[:, None, None, None], members[:, None].astype(np.int32), columns)
    ends = np.arange(0, slopes.size + 1, slopes.shape[-1], dtype=np.int32)
    table = slopes.ravel().astype(float, copy=False), columns.ravel(), ends
    return scipy.sparse.csr_array(table, (len(ends) - 1, len(slopes) * size))


def _typical_rows(rows: PyTree) -> list[list[np.ndarray]]:
    """A few of these rows, in which each column takes each of its labels, and any fraction."""
    table = as_table(rows[:2]).T
    kinds = np.where((table == table.round()) & (abs(table) < _MOST_TYPICAL_ROWS), table, 0.5)
    firsts = np.unique(np.concatenate([np.unique(k, return_index=True)[1] for k in kinds]))
    return [[a[i] for a in jax.tree.leaves(rows)] for i in (*firsts[:_MOST_TYPICAL_ROWS], -1)]
