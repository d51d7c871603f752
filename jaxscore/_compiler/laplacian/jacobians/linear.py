"""Carry a factored Jacobian through a linear equation, keeping as much of its form as possible."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...primitives import MOVES
from ...program import Equation, Values
from ..nodes import Node
from .complex_values import PART_PRIMITIVES, push_fourier, push_parts
from .factored import (
    MOST_TERMS,
    Dense,
    Directions,
    Jacobian,
    Places,
    Selection,
    Shape,
    Term,
    along_rows,
    product,
    scale_of,
)
from .moves import broadcast, push_move, unbundled, with_new_axes
from .products import Dot, scatter_rows
from .slabs import as_slabs, gather_slabs, joins_pairs, slabs, slabs_of_selection
from .squared_norms import KnownNorms, is_distinct, prefix_sums, segment_sums, squared_map

# Each entry of the operand enters each entry of the result at most once.
_SQUARABLE = frozenset({"conv_general_dilated", "dot_general", "reduce_sum", "reduce_window_sum"})
# A table with this many times as many rows as a result has sources may be cheaper by colours.
_WASTE = 2


def push_linear(
    node: Node,
    values: Values,
    jacobians: Sequence[Jacobian],
    directions: Directions,
    products_left: int = 1,
) -> list[Jacobian]:
    """The Jacobians of any node's outputs. `products_left` counts matrix products from here on."""
    name, params, operand = node.eqn.name, node.eqn.params, values[node.inputs[0]]
    if not any(jacobians):
        return [()] * len(node.outputs)
    if node.nonlinear:
        return _through_tables(node, values, jacobians, directions)
    if name in PART_PRIMITIVES:
        return [push_parts(node, values, jacobians, directions)]
    if name == "tile" and all(
        1 in pair for pair in zip(operand.shape, params["reps"], strict=True)
    ):
        shape = values[node.outputs[0]].shape
        return [broadcast(jacobians[0], operand.shape, shape, range(operand.ndim))]
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        return [broadcast(jacobians[0], operand.shape, params["shape"], axes)]
    if name == "concatenate" and (
        joins_pairs(sum(jacobians, ())) or not all(map(_are_selections, jacobians))
    ):
        places = [None if axis == params["dimension"] else axis for axis in range(operand.ndim)]
        jacobians = [
            as_slabs(jacobian, values[var], places, directions)
            for var, jacobian in zip(node.inputs, jacobians, strict=True)
        ]
    if name in MOVES:
        return push_move(node, values, jacobians, directions)
    if name == "scatter-add" and (kept := _segment_sum(node, values, jacobians, directions)):
        return [kept]
    if len(jacobians) > 1 or len(node.outputs) > 1:
        return _through_tables(node, values, jacobians, directions)
    return [_keep_form(node, values, jacobians[0], directions, products_left)]


def push_sum(jacobian: Jacobian, operand: Array, axes: Shape, directions: Directions) -> Jacobian:
    """The Jacobian of a sum that is only a part of some equation."""
    eqn = Equation("reduce_sum", {"axes": axes}, (0,), (1,), lambda a: [jnp.sum(a, axes)])
    node = Node(eqn, (0,), (1,), nonlinear=False, fixed=True)
    return push_linear(node, {0: operand, 1: jnp.sum(operand, axes)}, [jacobian], directions)[0]


def _push_tables(node: Node, values: Values, tables: Sequence[Array]) -> list[Array]:
    """The chain rule for any equation, one row at a time."""
    return jax.vmap(node.eqn.linearised(node.inputs, node.outputs, values))(*tables)


def _through_tables(
    node: Node, values: Values, jacobians: Sequence[Jacobian], directions: Directions
) -> list[Jacobian]:
    shared = node.fixed and all(map(_is_shared, jacobians))
    tables = [directions.table(j, values[s]) for j, s in zip(jacobians, node.inputs, strict=True)]
    directions.reserve(directions.count * sum(values[s].size for s in node.outputs), shared)
    return [(Term(Dense(rows, shared)),) for rows in _push_tables(node, values, tables)]


def _are_selections(terms: Sequence[Term]) -> bool:
    return all(isinstance(term.basis, Selection) for term in terms)


def _is_shared(jacobian: Jacobian) -> bool:
    return all(t.shared and getattr(t.basis, "stretch", None) is None for t in jacobian)


def _segment_sum(
    node: Node, values: Values, jacobians: Sequence[Jacobian], directions: Directions
) -> Jacobian | None:
    """The Jacobian of a scatter-add of selections, unless a table would be cheaper."""
    operand, _, updates = node.eqn.inputs
    given = dict(zip(node.inputs, jacobians, strict=True))
    terms = unbundled(given.get(updates, ()), values[updates].shape)
    if operand == updates or not terms or not _are_selections(terms):
        return None
    if directions.count <= MOST_TERMS * len(terms) or not _is_real(node, values):
        return None  # A table is then cheaper than a sort.

    def write_out() -> Jacobian:
        directions.on_waste()
        only = [terms if var == updates else () for var in node.inputs]
        return _through_tables(node, values, only, directions)[0]

    sums = Term(segment_sums(node, values, terms, directions, write_out))
    return directions.add([*given.get(operand, ()), sums], values[operand].shape)


def _is_real(node: Node, values: Values) -> bool:
    """Whether all its operands and results are real, and none is empty."""
    arrays = [jnp.asarray(values[var]) for var in (*node.eqn.inputs, *node.outputs)]
    return all(array.size and not jnp.iscomplexobj(array) for array in arrays)


def _keep_form(
    node: Node, values: Values, jacobian: Jacobian, directions: Directions, products_left: int
) -> Jacobian:
    """Push a Jacobian through a map of one operand, writing out only the terms that need it."""
    name, operand, result = node.eqn.name, values[node.inputs[0]], values[node.outputs[0]]

    def write_out(jacobian: Jacobian) -> Jacobian:
        jacobian = directions.explicit(jacobian, operand.shape)
        if name == "reduce_sum":
            return _sum(jacobian, operand, tuple(node.eqn.params["axes"]), directions)
        if jnp.iscomplexobj(operand):  # The map need not commute with a complex scale.
            return _through_tables(node, values, [jacobian], directions)[0]
        return (Term(_map(node, values, jacobian, directions, products_left)),)

    if name == "fft":
        return push_fourier(node, values, jacobian, directions, write_out)
    if not _is_real(node, values):
        return write_out(jacobian)
    dot = Dot(node, values) if name == "dot_general" else None
    places = dot.places if dot else ()
    if name == "reduce_sum":
        kept = [axis for axis in range(operand.ndim) if axis not in node.eqn.params["axes"]]
        places = [kept.index(axis) if axis in kept else None for axis in range(operand.ndim)]

    if places and joins_pairs(jacobian):
        wide = tuple(term for term in jacobian if not _is_constant_where_summed(term, places))
        slabbed = as_slabs(wide, operand, range(operand.ndim), directions)
        jacobian = (*slabbed, *(term for term in jacobian if term not in wide))
    tables, others = gather_slabs(jacobian, operand) if places else ({}, jacobian)
    narrow = [term for term in others if _is_constant_where_summed(term, places)]
    pooled = [t for t in others if dot and t not in narrow and dot.takes_pooled(t)]
    rest = [term for term in others if term not in narrow + pooled]
    if dot and not _are_selections(rest):
        return write_out(jacobian)  # A table must go through the product in any case.
    if dot and dot.places.count(None) > 1 and any(dot.places[axis] is None for axis in tables):
        return write_out(jacobian)

    def apply(array: Array) -> Array:
        return node.function(values)(array.astype(operand.dtype))[0]

    def of_slabs(rows: Array, axis: int, shared: bool, squares: Array | None = None) -> Term:
        place, shared = places[axis], shared and node.fixed
        if place is not None:
            rows = dot(rows) if dot else jax.vmap(apply)(rows)
            return Term(slabs(rows, place, shared, directions, squares))
        directions.reserve(directions.count * result.size, shared)
        if dot:
            return Term(Dense(dot.of_slabs(rows), shared))
        summed = [a + 1 for a, place in enumerate(places) if place is None and a != axis]
        rows = jnp.moveaxis(jnp.sum(rows, summed, keepdims=True), axis + 1, 0)
        return Term(Dense(rows.reshape(directions.count, *result.shape), shared))

    terms = []
    for axis, (rows, shared) in tables.items():
        directions.reserve(len(rows) * result.size, shared)
        terms.append(of_slabs(rows, axis, shared))
    for term in narrow:
        basis = with_new_axes(term.basis, places, result.ndim)
        terms.append(Term(basis, apply(scale_of(term, operand)), term.fixed and node.fixed))
    for term in pooled:
        assert dot is not None
        scaled = min(directions.count * operand.size, dot.length * result.size)
        entries = directions.count * result.size + scaled * (term.scale is not None)
        directions.reserve(entries, term.shared and node.fixed)
        terms.append(Term(dot.of_pooled(term, node.fixed)))
    if name == "cumsum":
        for term in [term for term in rest if is_distinct(term, operand.shape)]:
            later = functools.partial(write_out, (term,))
            terms.append(Term(prefix_sums(node, values, term, directions, later)))
            rest.remove(term)

    if dot:
        spreads = not dot.contracts_everything
    else:
        few = operand.size <= MOST_TERMS * result.size and name == "reduce_sum"
        spreads = name in _SQUARABLE and result.size > 1 and not few
    if spreads and len(rest) == 1 and is_distinct(term := rest[0], operand.shape):
        squares, shared = squared_map(node, values, term, directions), node.fixed and term.shared
        cut = slabs_of_selection(term, operand, places, directions) if places else None
        norms = KnownNorms(squares, functools.partial(write_out, (term,)), shared)
        terms.append(of_slabs(*cut, shared, squares) if cut else Term(norms))
    elif rest:
        terms += write_out(tuple(rest))
    return directions.add(terms, result.shape)


def _is_constant_where_summed(term: Term, places: Places) -> bool:
    """Whether a basis is constant along the summed axes, so that only its scale is mapped."""
    return bool(places) and all(term.basis.shape[a] == 1 for a, p in enumerate(places) if p is None)


def _sum(jacobian: Jacobian, operand: Array, axes: Shape, directions: Directions) -> Jacobian:
    """Sum over `axes` without first multiplying scales into bases."""
    kept = [axis for axis in range(operand.ndim) if axis not in axes]
    shape = tuple(operand.shape[axis] for axis in kept)
    length = math.prod(operand.shape[axis] for axis in axes)

    def gathered(array: Array) -> Array:
        lengths = [array.shape[axis] for axis in kept]
        array = jnp.transpose(array, (*axes, *kept))
        whole = [*(operand.shape[axis] for axis in axes), *lengths]
        return jnp.broadcast_to(array, whole).reshape(length, *lengths)

    terms, scattered = [], []
    for term in jacobian:
        basis, scale = term.basis, scale_of(term, operand)
        if isinstance(basis, Dense):
            directions.reserve(len(basis.rows) * math.prod(shape), term.shared)
            terms.append(Term(basis.with_rows(_sum_rows(basis, scale, axes), term.fixed)))
            continue
        assert isinstance(basis, Selection)
        if kept and 0 < length * len(jacobian) <= MOST_TERMS:
            pieces = zip(gathered(basis.index), gathered(scale), strict=True)
            axis = kept.index(basis.slab_axis) if basis.slab_axis in kept else None
            terms += [
                Term(Selection(i, basis.shared, slab_axis=axis), s, term.fixed) for i, s in pieces
            ]
        elif basis.in_order and all(basis.shape[axis] == 1 for axis in kept):
            summed = jnp.sum(scale, [a for a in axes if basis.shape[a] == 1], keepdims=True)
            rows = jnp.transpose(summed, (*sorted(axes), *kept)).reshape(directions.count, *shape)
            terms.append(Term(Dense(rows, term.shared)))
        else:
            scattered.append((gathered(basis.index), gathered(scale), term.shared))
    if scattered:
        indices, entries, shared = zip(*scattered, strict=True)
        if directions.count > _WASTE * length:
            directions.on_waste()
        directions.reserve(directions.count * math.prod(shape), all(shared))
        index = jnp.concatenate(jnp.broadcast_arrays(*indices))
        rows = scatter_rows(index, jnp.concatenate(entries), directions.count)
        terms.append(Term(Dense(rows, all(shared))))
    return directions.add(terms, shape)


def _sum_rows(basis: Dense, scale: Array, axes: Shape) -> Array:
    # Along an axis where the table was broadcast, only the scale needs adding up.
    scale = jnp.sum(scale, [axis for axis in axes if basis.shape[axis] == 1], keepdims=True)
    if basis.size < scale.size or (basis.shared and scale.shape == basis.shape):
        labels = range(scale.ndim)
        kept = [label for label in labels if label not in axes]
        return jnp.einsum(scale, [*labels], basis.rows, [scale.ndim, *labels], [scale.ndim, *kept])
    return jnp.sum(basis.rows * scale, [axis + 1 for axis in axes])


def _map(
    node: Node, values: Values, jacobian: Jacobian, directions: Directions, products_left: int
) -> Dense:
    """A linear map of one operand: a matrix product, a convolution, a cumulative sum."""
    operand, result = values[node.inputs[0]], values[node.outputs[0]]
    dot = Dot(node, values) if node.eqn.name == "dot_general" else None
    apply: Callable[[Array], Array] = dot or (
        lambda rows: _push_tables(node, values, [rows.astype(operand.dtype)])[0]
    )

    def of_identity() -> Array:
        if dot and dot.contracts_everything:
            return dot.of_identity()
        if operand.size == directions.count:
            directions.on_waste()
        directions.reserve(operand.size * (operand.size + result.size), node.fixed)
        return apply(jnp.eye(operand.size, dtype=operand.dtype).reshape(-1, *operand.shape))

    term, basis = jacobian[0], jacobian[0].basis
    identity = len(jacobian) == 1 and isinstance(basis, Selection) and basis.in_order
    if identity and basis.shape != operand.shape:
        if dot and term.fixed and dot.contracts_just(basis.shape):
            directions.reserve(directions.count * result.size, node.fixed)
            return Dense(dot.of_copies(term), node.fixed)
    elif identity:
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
            columns = jnp.moveaxis(of_identity(), 0, -1) * scale_of(term, operand).reshape(-1)
            relative = Dense(jnp.moveaxis(columns, -1, 0), shared=False, span=basis)
            return relative if narrow else directions.expand(relative)

    shared = node.fixed and _is_shared(jacobian)
    if dot and _are_selections(jacobian):
        if directions.count > _WASTE * dot.length:
            directions.on_waste()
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
