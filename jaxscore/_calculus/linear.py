"""Carry a factored Jacobian through a linear step, keeping as much of its form as possible."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .jacobian import (
    MOST_TERMS,
    Dense,
    Directions,
    Jacobian,
    Selection,
    Shape,
    Term,
    along_rows,
    product,
)
from .plan import Node
from .primitives import MOVES
from .program import Slot

_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")


def push_linear(
    node: Node,
    values: dict[Slot, Any],
    jacobians: Sequence[Jacobian],
    directions: Directions,
    products_left: int,
) -> list[Jacobian]:
    """The Jacobians of the outputs. `products_left` counts matrix products from this step on."""
    name, operand = node.step.name, values[node.inputs[0]]
    if name == "broadcast_in_dim":
        return [broadcast(jacobians[0], operand.shape, **_broadcast_arguments(node))]
    if name in MOVES:
        return _move(node, values, jacobians, directions)
    if name == "reduce_sum":
        return [_sum(jacobians[0], operand, tuple(node.step.params["axes"]), directions)]
    if len(jacobians) == 1 and len(node.outputs) == 1:
        return [(Term(_map(node, values, jacobians[0], directions, products_left)),)]

    shared = node.fixed and all(map(_is_shared, jacobians))
    directions.reserve(directions.count * sum(values[s].size for s in node.outputs), shared)
    tables = [directions.table(j, values[s]) for j, s in zip(jacobians, node.inputs, strict=True)]
    return [(Term(Dense(rows, shared)),) for rows in push_tables(node, values, tables)]


def push_tables(node: Node, values: dict[Slot, Any], tables: Sequence[Array]) -> list[Array]:
    """The chain rule for any step, one row at a time."""
    function, primals = node.function(values), [values[slot] for slot in node.inputs]
    return jax.vmap(lambda *rows: jax.jvp(function, primals, list(rows))[1])(*tables)


def _is_shared(jacobian: Jacobian) -> bool:
    return all(t.shared and getattr(t.basis, "stretch", None) is None for t in jacobian)


def _broadcast_arguments(node: Node) -> dict[str, Shape]:
    return {"shape": node.step.params["shape"], "axes": node.step.params["broadcast_dimensions"]}


def broadcast(jacobian: Jacobian, old: Shape, shape: Shape, axes: Sequence[int]) -> Jacobian:
    """The Jacobian of a value whose axes become `axes` of `shape`. No table is copied."""
    if old == shape and tuple(axes) == tuple(range(len(shape))):
        return jacobian

    def spread(array: Array) -> Array:
        return jax.lax.broadcast_in_dim(array, shape, tuple(axes))

    terms = []
    for term in jacobian:
        basis = term.basis
        if isinstance(basis, Selection):
            in_order = basis.in_order and math.prod(shape) == math.prod(old)
            basis = Selection(spread(basis.index), basis.shared, in_order and _is_sorted(axes))
        else:
            lengths = dict(zip(axes, basis.shape, strict=True))
            narrow = (len(basis.rows), *(lengths.get(axis, 1) for axis in range(len(shape))))
            rows = jax.lax.broadcast_in_dim(basis.rows, narrow, (0, *(a + 1 for a in axes)))
            basis = basis.with_rows(rows)
        terms.append(Term(basis, None if term.scale is None else spread(term.scale), term.fixed))
    return tuple(terms)


def _is_sorted(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


def _move(
    node: Node, values: dict[Slot, Any], jacobians: Sequence[Jacobian], directions: Directions
) -> list[Jacobian]:
    """Slices, gathers, concatenations and the like act on scales and bases separately."""
    step = node.step
    overrides = {"fill_value": 0} if step.name == "gather" else {}
    reshapes = step.name in _RESHAPES and step.params.get("dimensions") in (None, ())
    reshapes = reshapes or step.name == "squeeze"

    def move(arrays: dict[Slot, Array]) -> list[Array]:
        """Apply the step with zeros for every floating-point operand that is not given."""
        dtype = jnp.result_type(*arrays.values())

        def operand(slot: Slot) -> Any:
            value = values[slot]
            if slot in arrays:
                return jnp.broadcast_to(arrays[slot], value.shape).astype(dtype)
            inexact = jnp.issubdtype(jnp.result_type(value), jnp.inexact)
            return jnp.zeros(jnp.shape(value), dtype) if inexact else value

        results = step.run(*map(operand, step.inputs), **overrides)
        return [results[step.outputs.index(slot)] for slot in node.outputs]

    outputs: list[list[Term]] = [[] for _ in node.outputs]
    for group in _alike_terms(dict(zip(node.inputs, jacobians, strict=True))):
        bases: dict[Slot, Any] = {slot: term.basis for slot, term in group.items()}
        first = next(iter(bases.values()))
        shared = node.fixed and all(basis.shared for basis in bases.values())
        if isinstance(first, Selection):
            # Shifted by one, so that the zeros which a step fills in mean "no direction".
            indices = move({slot: basis.index + 1 for slot, basis in bases.items()})
            moved = [Selection(i - 1, shared, first.in_order and reshapes) for i in indices]
        else:
            directions.reserve(len(first.rows) * sum(values[s].size for s in node.outputs), shared)
            tables = jax.vmap(move)({slot: basis.rows for slot, basis in bases.items()})
            moved = [first.with_rows(rows, shared) for rows in tables]
        scales: Sequence[Any] = [None] * len(moved)
        if any(term.scale is not None for term in group.values()):
            scales = move({s: _scale_of(term, values[s]) for s, term in group.items()})
        fixed = node.fixed and all(term.fixed for term in group.values())
        for terms, basis, scale in zip(outputs, moved, scales, strict=True):
            terms.append(Term(basis, scale, fixed))
    shapes = [values[slot].shape for slot in node.outputs]
    return [directions.add(terms, shape) for terms, shape in zip(outputs, shapes, strict=True)]


def _scale_of(term: Term, like: Any) -> Array:
    return jnp.ones(like.shape, like.dtype) if term.scale is None else term.scale


def _alike_terms(jacobians: dict[Slot, Jacobian]) -> list[dict[Slot, Term]]:
    """Group terms that can share one output term, taking at most one from each operand."""
    groups: dict[Any, dict[Slot, Term]] = {}
    for slot, jacobian in jacobians.items():
        for term in jacobian:
            basis = term.basis
            form = (basis.span, id(basis.stretch)) if isinstance(basis, Dense) else None
            free = next(n for n in itertools.count() if slot not in groups.get((form, n), ()))
            groups.setdefault((form, free), {})[slot] = term
    return list(groups.values())


def _sum(jacobian: Jacobian, operand: Any, axes: Shape, directions: Directions) -> Jacobian:
    """Sum over `axes` without first multiplying scales into bases."""
    kept = [axis for axis in range(operand.ndim) if axis not in axes]
    shape = tuple(operand.shape[axis] for axis in kept)
    length = math.prod(operand.shape[axis] for axis in axes)

    def gathered(array: Array) -> Array:
        return jnp.transpose(array, (*axes, *kept)).reshape(length, *shape)

    terms = []
    for term in jacobian:
        basis, scale = term.basis, _scale_of(term, operand)
        if isinstance(basis, Dense):
            directions.reserve(len(basis.rows) * math.prod(shape), term.shared)
            terms.append(Term(basis.with_rows(_sum_rows(basis, scale, axes), term.fixed)))
        elif kept and 0 < length * len(jacobian) <= MOST_TERMS:
            pieces = zip(gathered(basis.index), gathered(scale), strict=True)
            terms += [Term(Selection(i, basis.shared), s, term.fixed) for i, s in pieces]
        elif basis.in_order and not kept:
            terms.append(Term(Dense(scale.reshape(-1), term.shared)))
        else:
            directions.reserve(directions.count * math.prod(shape), term.shared)
            rows = _scatter(gathered(basis.index), gathered(scale), directions.count)
            terms.append(Term(Dense(rows, term.shared)))
    return directions.add(terms, shape)


def _sum_rows(basis: Dense, scale: Array, axes: Shape) -> Array:
    # Along an axis where the table was broadcast, only the scale needs adding up.
    scale = jnp.sum(scale, [axis for axis in axes if basis.shape[axis] == 1], keepdims=True)
    if basis.shared and scale.shape == basis.shape:
        labels = range(scale.ndim)
        kept = [label for label in labels if label not in axes]
        return jnp.einsum(scale, [*labels], basis.rows, [scale.ndim, *labels], [scale.ndim, *kept])
    return jnp.sum(basis.rows * scale, [axis + 1 for axis in axes])


def _scatter(index: Array, entries: Array, count: int) -> Array:
    """Add `entries[k, p, ...]` into `rows[index[k, p], p, ...]`, for any positions p."""
    positions = jnp.indices(index.shape, sparse=True)[1:]
    rows = jnp.zeros((count, *entries.shape[1:]), entries.dtype)
    return rows.at[jnp.where(index < 0, count, index), *positions].add(entries, mode="drop")


def _map(
    node: Node,
    values: dict[Slot, Any],
    jacobian: Jacobian,
    directions: Directions,
    products_left: int,
) -> Dense:
    """A linear map of one operand: a matrix product, a convolution, a cumulative sum."""
    operand, result = values[node.inputs[0]], values[node.outputs[0]]
    dot = _Dot(node, values) if node.step.name == "dot_general" else None
    apply: Callable[[Array], Array] = dot or (
        lambda rows: push_tables(node, values, [rows.astype(operand.dtype)])[0]
    )

    def of_identity() -> Array:
        if dot and dot.contracts_everything:
            return dot.of_identity()
        directions.reserve(operand.size * (operand.size + result.size), node.fixed)
        return apply(jnp.eye(operand.size, dtype=operand.dtype).reshape(-1, *operand.shape))

    term, basis = jacobian[0], jacobian[0].basis
    if len(jacobian) == 1 and isinstance(basis, Selection) and basis.in_order:
        if term.scale is None or not term.fixed:
            stretch = None if term.scale is None else term.scale.reshape(-1)
            return Dense(of_identity(), node.fixed, stretch)
        return Dense(along_rows(term.scale, result.ndim + 1) * of_identity(), node.fixed)

    if len(jacobian) == 1 and isinstance(basis, Dense) and basis.shared and basis.span is None:
        if term.fixed:
            directions.reserve(directions.count * result.size, node.fixed)
            rows = jnp.broadcast_to(basis.rows, (directions.count, *operand.shape))
            return basis.with_rows(apply(product(rows, term.scale)), node.fixed)
        narrow = basis.shape == operand.shape and _span_pays(basis, directions, products_left)
        if narrow or (basis.shape == operand.shape and 2 * result.size <= directions.count):
            directions.reserve(operand.size * result.size, shared=False)
            # Formed with the rows last, as the Gram product takes them: the transposes cancel.
            columns = jnp.moveaxis(of_identity(), 0, -1) * _scale_of(term, operand).reshape(-1)
            relative = Dense(jnp.moveaxis(columns, -1, 0), shared=False, span=basis)
            return relative if narrow else directions.expand(relative)

    shared = node.fixed and _is_shared(jacobian)
    if dot and all(isinstance(term.basis, Selection) for term in jacobian):
        directions.reserve(max(directions.count, dot.length) * result.size, shared)
        return Dense(dot.of_selections(jacobian, directions.count), shared)
    table = directions.collapse(jacobian, operand.shape)
    directions.reserve(len(table.rows) * result.size, shared)
    return table.with_rows(apply(table.rows), node.fixed)


def _span_pays(basis: Dense, directions: Directions, products_left: int) -> bool:
    """Compare the rows that the remaining products would multiply, with a span and without.

    Relative to a span each layer takes a second product, with the Gram matrix, but the first
    layer's own product is free. Weights give every point a Gram matrix of its own.
    """
    own_gram = directions.weights is not None or basis.stretch is not None
    relative = (2 * products_left - 1) * basis.size + own_gram * directions.count
    return relative < products_left * directions.count


class _Dot:
    """A matrix product, as a map of one operand's Jacobian."""

    def __init__(self, node: Node, values: dict[Slot, Any]):
        side = node.step.inputs.index(node.inputs[0])
        contracting, batch = node.step.params["dimension_numbers"]
        self._operand = values[node.inputs[0]]
        self._matrix = jnp.asarray(values[node.step.inputs[1 - side]])
        self._dtype = values[node.outputs[0]].dtype
        self._precision = node.step.params["precision"]
        self._axes = _Axes(self._operand.ndim, contracting[side], batch[side])
        self._matrix_axes = _Axes(self._matrix.ndim, contracting[1 - side], batch[1 - side])
        self._swapped = side == 1
        self.length = math.prod(self._operand.shape[axis] for axis in self._axes.contracting)
        self.contracts_everything = not self._axes.batch and not self._axes.free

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

    def of_selections(self, jacobian: Jacobian, count: int) -> Array:
        """Add each row of the matrix into the direction that its entry selects."""
        axes = self._axes
        matrix = self._matrix_axes.contracted_first(self._matrix)
        first_free = 1 + len(axes.batch)
        matrix = jnp.expand_dims(matrix, range(first_free, first_free + len(axes.free)))
        trailing = range(-len(self._matrix_axes.free), 0)
        indices, entries = [], []
        for term in jacobian:
            assert isinstance(term.basis, Selection)
            scale = axes.contracted_first(_scale_of(term, self._operand))
            indices.append(axes.contracted_first(term.basis.index))
            entries.append(jnp.expand_dims(scale, trailing) * matrix)
        rows = _scatter(jnp.concatenate(indices), jnp.concatenate(entries), count)
        return self._in_output_order(rows.astype(self._dtype))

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
