"""A matrix product with a constant, as a map of the other operand's Jacobian."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...program import Values
from ..nodes import Node
from .factored import Dense, Jacobian, Outer, Places, Selection, Shape, Term, scale_of


def scatter_rows(index: Array, entries: Array, count: int) -> Array:
    """Add `entries[k, p, ...]` into `rows[index[k, p], p, ...]`, for any positions p."""
    positions = jnp.indices(entries.shape[: index.ndim], sparse=True)[1:]
    rows = jnp.zeros((count, *entries.shape[1:]), entries.dtype)
    return rows.at[jnp.where(index < 0, count, index), *positions].add(entries, mode="drop")


class Dot:
    """A matrix product, as a map of one operand's Jacobian."""

    def __init__(self, node: Node, values: Values):
        side = node.eqn.inputs.index(node.inputs[0])
        contracting, batch = node.eqn.params["dimension_numbers"]
        self._operand = values[node.inputs[0]]
        self._matrix = jnp.asarray(values[node.eqn.inputs[1 - side]])
        self._dtype = values[node.outputs[0]].dtype
        self._precision = node.eqn.params["precision"]
        self._axes = _Axes(self._operand.ndim, contracting[side], batch[side])
        self._matrix_axes = _Axes(self._matrix.ndim, contracting[1 - side], batch[1 - side])
        self._swapped = side == 1
        self.length = math.prod(self._operand.shape[axis] for axis in self._axes.contracting)
        self.contracts_everything = not self._axes.batch and not self._axes.free

    @property
    def places(self) -> Places:
        """Which axis of the result each axis of the operand becomes, if it is not contracted."""
        axes, skipped = self._axes, len(self._matrix_axes.free) if self._swapped else 0
        places = {axis: place for place, axis in enumerate(axes.batch)}
        places |= {axis: len(axes.batch) + skipped + n for n, axis in enumerate(axes.free)}
        return [places.get(axis) for axis in range(self._operand.ndim)]

    def contracts_just(self, shape: Shape) -> bool:
        """Whether `shape` is the operand's along the contracted axes, and 1 along the others."""
        summed = self._axes.contracting
        wanted = tuple(n if axis in summed else 1 for axis, n in enumerate(self._operand.shape))
        return shape == wanted and summed == sorted(summed)

    def __call__(self, rows: Array) -> Array:
        # The table goes on the left whichever side its value was on, so that it needs no transpose.
        axes, matrix_axes = self._axes, self._matrix_axes
        numbers = (
            ([axis + 1 for axis in axes.contracting], matrix_axes.contracting),
            ([axis + 1 for axis in axes.batch], matrix_axes.batch),
        )
        rows, matrix = rows.astype(self._dtype), self._matrix.astype(self._dtype)
        result = jax.lax.dot_general(rows, matrix, numbers, self._precision)
        return self._in_output_order(jnp.moveaxis(result, len(axes.batch), 0))

    def of_identity(self) -> Array:
        pairs = sorted(zip(self._axes.contracting, self._matrix_axes.contracting, strict=True))
        matrix = jnp.transpose(self._matrix, [axis for _, axis in pairs] + self._matrix_axes.free)
        return matrix.reshape(self.length, *matrix.shape[len(pairs) :]).astype(self._dtype)

    def of_copies(self, term: Term) -> Array:
        """The table, when each slice that is contracted is a scaled copy of x."""
        return self._in_output_order(
            self._scaled_matrix(scale_of(term, self._operand)).astype(self._dtype)
        )

    def takes_pooled(self, term: Term) -> bool:
        """Whether all the slices share one table, as after a mean, and need no copies of it."""
        is_plain = self._axes.free and not self._axes.batch and isinstance(term.basis, Dense)
        return bool(is_plain) and self.contracts_just(term.basis.shape)

    def of_pooled(self, term: Term, fixed: bool) -> Dense:
        """The image of such a term. Any scale goes into the smaller of the table and the matrix."""
        basis = term.basis
        assert isinstance(basis, Dense)
        if term.scale is None:
            return basis.with_rows(self(basis.rows), fixed)
        rows = basis.rows.reshape(-1, self.length).astype(self._dtype)
        outer, kept = None, [place for place in self.places if place is not None]
        if len(kept) == 1 and basis.span is None and basis.stretch is None:
            left = self._axes.contracted_first(scale_of(term, self._operand)).astype(self._dtype)
            outer = Outer(rows, left, self.of_copies(Term(basis)), *kept)
        if self._matrix.size < rows.size:
            table = jnp.tensordot(rows, self.of_copies(term), 1)
        else:
            table = self(basis.rows * term.scale)
        return basis.with_rows(table, fixed and term.fixed, outer)

    def of_slabs(self, rows: Array) -> Array:
        """The table, when the one contracted axis is that of the slabs."""
        table = jax.vmap(self._scaled_matrix, out_axes=1)(rows)
        return self._in_output_order(table.reshape(-1, *table.shape[2:]).astype(self._dtype))

    def of_selections(self, jacobian: Jacobian, count: int) -> Array:
        """Add each row of the matrix into the direction that its entry selects."""
        indices = [
            self._axes.contracted_first(jnp.broadcast_to(term.basis.index, self._operand.shape))
            for term in jacobian
            if isinstance(term.basis, Selection)
        ]
        entries = jnp.concatenate(
            [self._scaled_matrix(scale_of(t, self._operand)) for t in jacobian]
        )
        rows = scatter_rows(jnp.concatenate(indices), entries, count)
        return self._in_output_order(rows.astype(self._dtype))

    def _scaled_matrix(self, scale: Array) -> Array:
        """As (contracted axes in one, batch axes, the operand's free axes, the matrix's)."""
        axes = self._axes
        matrix = self._matrix_axes.contracted_first(self._matrix)
        first_free = 1 + len(axes.batch)
        matrix = jnp.expand_dims(matrix, range(first_free, first_free + len(axes.free)))
        trailing = range(-len(self._matrix_axes.free), 0)
        return jnp.expand_dims(axes.contracted_first(scale), trailing) * matrix

    def _in_output_order(self, rows: Array) -> Array:
        if not self._swapped:
            return rows
        start, free = 1 + len(self._axes.batch), len(self._axes.free)
        return jnp.moveaxis(rows, range(start, start + free), range(rows.ndim - free, rows.ndim))


class _Axes:
    def __init__(self, ndim: int, contracting: Sequence[int], batch: Sequence[int]):
        self.contracting, self.batch = list(contracting), list(batch)
        self.free = [axis for axis in range(ndim) if axis not in (*contracting, *batch)]

    def contracted_first(self, array: Array) -> Array:
        """Reorder as (all contracted axes in one, batch axes, free axes)."""
        array = jnp.transpose(array, self.contracting + self.batch + self.free)
        count = len(self.contracting)
        return array.reshape(math.prod(array.shape[:count]), *array.shape[count:])
