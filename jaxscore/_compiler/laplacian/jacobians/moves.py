"""Carry a factored Jacobian through moves, which only copy entries: slices, gathers, broadcasts."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from ...program import Equation, Values, Var
from ..nodes import Node
from .factored import (
    Basis,
    Dense,
    Directions,
    Implicit,
    Jacobian,
    Move,
    Places,
    Selection,
    Shape,
    Term,
    expanded,
    scale_of,
)

# These copy no entry twice.
_ONE_TO_ONE = frozenset(
    {"dynamic_slice", "reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}
)


@dataclasses.dataclass(frozen=True, eq=False)
class Bundle(Implicit):
    """A sum of terms that was broadcast, such as the distance that feeds a network on each pair.

    However wide the later values are, they carry one scale, and the terms meet only once.
    `squares` is their inner product with themselves, if a cheaper way to it is known.
    """

    terms: Jacobian
    shared: bool
    squares: Array | None = None

    @property
    def shape(self) -> Shape:  # pyright: ignore[reportIncompatibleMethodOverride]
        parts = (part for term in self.terms for part in (term.basis, term.scale))
        return jnp.broadcast_shapes(*(part.shape for part in parts if part is not None))

    def moved(self, move: Move, places: Places = ()) -> "Bundle":
        squares = None if self.squares is None else move(self.squares)
        return Bundle(move_terms(self.terms, move, places), self.shared, squares)

    def written_out(self) -> Jacobian:
        return self.terms

    def inner(self, other: Basis, directions: Directions) -> Array:
        if other is self and self.squares is not None:
            return self.squares
        return directions.inner(self.terms, self.terms if other is self else (Term(other),))


def unbundled(jacobian: Jacobian, shape: Shape) -> Jacobian:
    """The same Jacobian of a value of `shape`, with the terms of each bundle set out."""
    return expanded(jacobian, shape, Bundle, Bundle.written_out)


def move_terms(jacobian: Jacobian, move: Move, places: Places = ()) -> Jacobian:
    return tuple(
        Term(t.basis.moved(move, places), None if t.scale is None else move(t.scale), t.fixed)
        for t in jacobian
    )


def with_new_axes(basis: Basis, axes: Places, ndim: int) -> Basis:
    """Send each axis to its place in `axes`, or drop it, being of length 1, where that is None."""
    kept = [axis for axis, place in enumerate(axes) if place is not None]
    places = [place for place in axes if place is not None]
    if list(axes) == list(range(ndim)):
        return basis

    def move(array: Array) -> Array:
        lengths = dict(zip(axes, array.shape, strict=True))
        array = array.reshape([array.shape[axis] for axis in kept])
        array = jnp.transpose(array, sorted(range(len(places)), key=places.__getitem__))
        return array.reshape([lengths.get(place, 1) for place in range(ndim)])

    if isinstance(basis, Selection):
        in_order = basis.in_order and places == sorted(places)
        slab_axis = None if basis.slab_axis is None else axes[basis.slab_axis]
        return Selection(move(basis.index), basis.shared, basis.distinct, in_order, slab_axis)
    return basis.moved(move, axes)


def broadcast(jacobian: Jacobian, old: Shape, shape: Shape, axes: Sequence[int]) -> Jacobian:
    """The Jacobian of a value whose axes become `axes` of `shape`. No basis is copied."""
    if old == shape and tuple(axes) == tuple(range(len(shape))):
        return jacobian
    if math.prod(shape) > math.prod(old) and len(jacobian) > 1:
        jacobian = (Term(Bundle(jacobian, all(term.shared for term in jacobian))),)
    elif math.prod(shape) > math.prod(old):
        jacobian = tuple(_multiplied_out(term, old) for term in jacobian)
    return tuple(
        Term(
            with_new_axes(term.basis, axes, len(shape)),
            None
            if term.scale is None
            else jax.lax.broadcast_in_dim(term.scale, shape, tuple(axes)),
            term.fixed,
        )
        for term in jacobian
    )


def _multiplied_out(term: Term, shape: Shape) -> Term:
    """A table takes in its scale while that is small, so that it can stay narrow."""
    basis = term.basis
    if term.scale is None or not isinstance(basis, Dense) or basis.shape != shape:
        return term
    if basis.shared and not term.fixed:
        return term
    return Term(basis.with_rows(basis.rows * term.scale))


def run_move(node: Node, values: Mapping[Var, Any], arrays: Mapping[Var, ArrayLike]) -> list[Array]:
    """Apply a move to `arrays`, with zeros for every other floating-point operand."""
    eqn, dtype = node.eqn, jnp.result_type(*arrays.values())

    def operand(var: Var) -> Array:
        value = values[var]
        if var in arrays:
            return jnp.broadcast_to(arrays[var], value.shape).astype(dtype)
        inexact = jnp.issubdtype(jnp.result_type(value), jnp.inexact)
        return jnp.zeros(getattr(value, "shape", ()), dtype) if inexact else value

    overrides = {"fill_value": 0} if eqn.name == "gather" else {}
    results = eqn.run(*map(operand, eqn.inputs), **overrides)
    return [results[eqn.outputs.index(var)] for var in node.outputs]


def push_move(
    node: Node, values: Values, jacobians: Sequence[Jacobian], directions: Directions
) -> list[Jacobian]:
    """A move acts on scales and bases separately."""
    outputs: list[list[Term]] = [[] for _ in node.outputs]
    for group in _alike_terms(dict(zip(node.inputs, jacobians, strict=True))):
        bases = {var: term.basis for var, term in group.items()}
        moved = _move_bases(node, values, bases, directions)
        scales: Sequence[Array | None] = [None] * len(moved)
        if any(term.scale is not None for term in group.values()):
            scales = run_move(node, values, {s: scale_of(t, values[s]) for s, t in group.items()})
        fixed = node.fixed and all(term.fixed for term in group.values())
        for terms, basis, scale in zip(outputs, moved, scales, strict=True):
            terms.append(Term(basis, scale, fixed))
    shapes = [values[var].shape for var in node.outputs]
    return [directions.add(terms, shape) for terms, shape in zip(outputs, shapes, strict=True)]


def _move_bases(
    node: Node, values: Values, bases: dict[Var, Any], directions: Directions
) -> list[Basis]:
    eqn, (var, first) = node.eqn, next(iter(bases.items()))
    shared = node.fixed and all(basis.shared for basis in bases.values())
    if isinstance(first, Implicit):
        return [
            first.moved(
                lambda array, i=i: run_move(node, values, {var: array})[i],
                _whole_axes(eqn, values[var].shape, values[output].shape),
            )
            for i, output in enumerate(node.outputs)
        ]
    if isinstance(first, Dense):
        entries = len(first.rows) * sum(values[s].size for s in node.outputs)
        if first.size < values[var].size:
            directions.on_waste()
        directions.reserve(entries, shared)
        move = jax.vmap(lambda rows: run_move(node, values, rows))
        tables = move({var: basis.rows for var, basis in bases.items()})
        if (outer := first.outer) and len(bases) == len(tables) == 1:
            axis = _whole_axes(eqn, values[var].shape, tables[0].shape[1:])[outer.axis]
            if axis is not None and first.shape == values[var].shape:
                outer = outer._replace(right=move({var: outer.right})[0], axis=axis)
                return [first.with_rows(tables[0], shared, outer)]
        return [first.with_rows(table, shared) for table in tables]
    whole = first.shape == values[var].shape
    once = eqn.name in _ONE_TO_ONE or (eqn.name == "pad" and tuple(bases) == eqn.inputs[:1])
    distinct = first.distinct and whole and once and eqn.inputs.count(var) == 1
    # Shifted by one, so that the zeros which an equation fills in mean "no direction".
    indices = run_move(node, values, {var: basis.index + 1 for var, basis in bases.items()})
    return [
        Selection(i - 1, shared, distinct, first.in_order and whole and eqn.only_reshapes)
        for i in indices
    ]


def _whole_axes(eqn: Equation, old: Shape, new: Shape) -> Places:
    """Where each axis goes, if the move neither cuts it, joins it to another nor reorders it."""
    if eqn.name == "transpose":
        return [list(eqn.params["permutation"]).index(axis) for axis in range(len(old))]
    if eqn.name in ("slice", "split", "concatenate"):
        return [axis if length == new[axis] else None for axis, length in enumerate(old)]
    if not eqn.only_reshapes:
        return [None] * len(old)
    places = {(math.prod(new[:axis]), length): axis for axis, length in enumerate(new)}
    return [places.get((math.prod(old[:axis]), length)) for axis, length in enumerate(old)]


def _alike_terms(jacobians: dict[Var, Jacobian]) -> list[dict[Var, Term]]:
    """Group terms that can share one output term, taking at most one from each operand."""
    groups: dict[Hashable, dict[Var, Term]] = {}
    for var, jacobian in jacobians.items():
        for term in jacobian:
            basis = term.basis
            form: Hashable = (var, basis) if isinstance(basis, Implicit) else None
            if isinstance(basis, Dense):
                form = basis.span, id(basis.stretch)
            free = next(n for n in itertools.count() if var not in groups.get((form, n), ()))
            groups.setdefault((form, free), {})[var] = term
    return list(groups.values())


def destinations(
    eqn: Equation, shape: Shape, indices: Array, updates: Shape
) -> Int[Array, "*updates"]:
    """The flat position in an array of `shape` to which a scatter sends each update, or -1."""
    numbers = eqn.params["dimension_numbers"]
    thin = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = (updates[axis] for axis in numbers.update_window_dims)
    clips = eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP
    return jax.lax.gather(
        jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape),
        indices,
        jax.lax.GatherDimensionNumbers(
            numbers.update_window_dims,
            numbers.inserted_window_dims,
            numbers.scatter_dims_to_operand_dims,
            numbers.operand_batching_dims,
            numbers.scatter_indices_batching_dims,
        ),
        [1 if axis in thin else next(window) for axis in range(len(shape))],
        mode="clip" if clips else "fill",
        fill_value=-1,
    )
