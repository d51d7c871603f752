"""Evaluate a function of one row over many rows, a chunk at a time, in bounded memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PyTree

from .._calculus import even_split, full_precision, stage, working_size
from .._types import Scalar

RowFunction = Callable[[PyTree, Array], Array]


class Chunks:
    """`of_row(row, number)` over the rows of a pytree of arrays.

    All chunks have one size, so that there is one compilation. The last may overlap the one
    before it, which needs no padded copy of the data and invents no rows.
    """

    def __init__(self, of_row: RowFunction, rows: PyTree, chunk_size: int | None = None):
        leaves, tree = jax.tree.flatten(rows)
        self._length = len(leaves[0])
        self._rows = [*map(jnp.asarray, leaves)]

        def types(*leading: int) -> list[Any]:
            described = [(array.shape[1:], array.dtype) for array in self._rows]
            return [jax.ShapeDtypeStruct((*leading, *s), d) for s, d in [*described, ((), "int32")]]

        staged = stage(lambda row: of_row(jax.tree.unflatten(tree, row[:-1]), row[-1]), types())
        if chunk_size is None:
            # Each chunk reads the shared values and adds to their gradients, so it must have
            # enough rows to be worth that.
            entries = max(working_size(), 2 * sum(jnp.size(value) for value in staged.shared))
            chunk_size = int(entries / staged.row_entries)
            if self._length <= 2 * chunk_size:
                chunk_size = self._length  # Two chunks do not repay the cost of a loop.
        self._count, self._size = even_split(self._length, chunk_size)
        self._shared = staged.shared
        self._of_chunk = staged.for_chunks(types(self._size))

    def map(self) -> Float[Array, "rows ..."]:
        """Every row's result."""

        def of_piece(piece: Array | int) -> Array:
            start = self._start(piece)
            return self._evaluate(self._shared, self._slice(self._rows, start), start)

        if self._count == 1:
            return of_piece(0)
        results = jax.lax.map(_checkpoint(of_piece), self._pieces())
        overlap = self._count * self._size - self._length
        return jnp.concatenate([results[:-1].reshape(-1, *results.shape[2:]), results[-1, overlap:]])

    def weighted_sum(self, weights: Float[Array, " rows"] | None) -> Scalar:
        """Σ weight × result, or else the mean. Its gradient is added up chunk by chunk."""
        rows = self._rows if weights is None else [*self._rows, jnp.asarray(weights)]
        if self._count == 1:
            return self._sum_piece(self._shared, rows, 0)

        # Reverse mode over a loop would keep every chunk's residuals, or compute them twice.
        # Unlike a `custom_vjp`, this leaves forward mode and higher derivatives working.
        @jax.custom_jvp
        def total(shared: list[Array], rows: list[Array]) -> Scalar:
            def of_piece(piece: Array) -> Scalar:
                return self._sum_piece(shared, self._slice(rows, self._start(piece)), piece)

            return jnp.sum(jax.lax.map(of_piece, self._pieces()))

        total.defjvp(self._differentiate, symbolic_zeros=True)
        return total(self._shared, rows)

    def _differentiate(self, primals: Any, tangents: Any) -> tuple[Scalar, Scalar]:
        shared, rows = primals
        moving = [
            {i: t for i, t in enumerate(group) if _is_perturbed(t)} for group in tangents
        ]

        def add_piece(grads: list[dict[int, Array]], piece: Array) -> tuple[Any, Scalar]:
            start = self._start(piece)
            fixed = shared, self._slice(rows, start)

            def of_moving(values: list[dict[int, Array]]) -> Scalar:
                filled = ([v.get(i, a) for i, a in enumerate(f)] for v, f in zip(values, fixed))  # noqa: B905
                return self._sum_piece(*filled, piece)

            at = [{i: arrays[i] for i in m} for arrays, m in zip(fixed, moving, strict=True)]
            value, (of_shared, of_rows) = jax.value_and_grad(of_moving)(at)
            add_rows = functools.partial(self._add_rows, start)
            sums = jax.tree.map(jnp.add, grads[0], of_shared)
            return [sums, jax.tree.map(add_rows, grads[1], of_rows)], value

        zeros = [{i: jnp.zeros_like(p[i]) for i in m} for p, m in zip(primals, moving, strict=True)]
        with full_precision():
            grads, values = jax.lax.scan(_checkpoint(add_piece), zeros, self._pieces())
        value = jnp.sum(values)
        pairs = zip(jax.tree.leaves(grads), jax.tree.leaves(moving), strict=True)
        changes = (jnp.sum(jnp.real(g * t)).astype(value.dtype) for g, t in pairs)
        return value, functools.reduce(jnp.add, changes, jnp.zeros_like(value))

    def _sum_piece(self, shared: Sequence[Array], chunk: Sequence[Array], piece: Any) -> Scalar:
        start, rows, weights = self._start(piece), chunk[: len(self._rows)], chunk[len(self._rows) :]
        results = self._evaluate(shared, rows, start)
        # Half precision cannot hold a long sum.
        results = results if results.dtype.itemsize >= 4 else results.astype(jnp.float32)
        # Rows that do not count are masked, since a zero weight would turn +inf into NaN.
        if self._count * self._size > self._length:
            results = jnp.where(self._numbers(start) >= piece * self._size, results, 0)
        if not weights:
            return jnp.sum(results) / self._length
        return jnp.sum(jnp.where(weights[0] != 0, results, 0) * weights[0].astype(results.dtype))

    def _evaluate(self, shared: Sequence[Array], rows: Sequence[Array], start: Any) -> Array:
        return self._of_chunk(shared, [*rows, self._numbers(start)])

    def _pieces(self) -> Array:
        return jnp.arange(self._count, dtype=jnp.int32)

    def _numbers(self, start: Any) -> Array:
        return start + jnp.arange(self._size, dtype=jnp.int32)

    def _start(self, piece: Any) -> Any:
        return jnp.minimum(piece * self._size, self._length - self._size) if self._count > 1 else 0

    def _slice(self, arrays: Sequence[Array], start: Any) -> list[Array]:
        if self._count == 1:
            return list(arrays)
        return [
            jax.lax.dynamic_slice_in_dim(array, start, self._size, allow_negative_indices=False)
            for array in arrays
        ]

    def _add_rows(self, start: Array, array: Array, chunk: Array) -> Array:
        (earlier,) = self._slice([array], start)
        return jax.lax.dynamic_update_slice_in_dim(array, earlier + chunk, start, 0)


def _is_perturbed(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _checkpoint(body: Callable[..., Any]) -> Callable[..., Any]:
    return jax.checkpoint(body, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
