"""Linear maps of selections, whose squared norms need no table.

If each entry of u moves along its own direction, with scale s, then the Jacobian of Mu has the
squared norms (M∘M)(w s²): one more application of the map, with its coefficients squared.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...program import Values
from ..nodes import Node
from .factored import (
    Basis,
    Directions,
    Implicit,
    Jacobian,
    Move,
    Places,
    Selection,
    Shape,
    Term,
    product,
    scale_of,
)
from .moves import destinations, move_terms

WriteOut = Callable[[], Jacobian]


@dataclasses.dataclass(frozen=True, eq=False)
class KnownNorms(Implicit):
    """A basis whose inner product with itself is `squares`, and that `write_out` builds in full.

    `moves` have been applied since the map. Until then `with_other` may know more products.
    """

    squares: Float[Array, "*shape"]
    write_out: WriteOut
    shared: bool
    with_other: Callable[[Basis], Array | None] | None = None
    moves: tuple[Move, ...] = ()

    @property
    def shape(self) -> Shape:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.squares.shape

    def moved(self, move: Move, places: Places = ()) -> "KnownNorms":
        return dataclasses.replace(self, squares=move(self.squares), moves=(*self.moves, move))

    def written_out(self) -> Jacobian:
        jacobian = self.write_out()
        for move in self.moves:
            jacobian = move_terms(jacobian, move)
        return jacobian

    def inner(self, other: Basis, directions: Directions) -> Array | None:
        if other is self:
            return self.squares
        return self.with_other(other) if self.with_other and not self.moves else None


def is_distinct(term: Term, shape: Shape) -> bool:
    return isinstance(term.basis, Selection) and term.basis.distinct and term.basis.shape == shape


def squared_map(
    node: Node, values: Values, term: Term, directions: Directions
) -> Float[Array, "*shape"]:
    """The squared norms after a sum, or after a product or convolution with a constant."""
    operand, dtype = values[node.inputs[0]], values[node.outputs[0]].dtype
    # The constant may be of a type, such as int8, that cannot hold its squares.
    constants = (var for var in node.eqn.inputs if var not in node.inputs)
    held = {var: jnp.asarray(values[var]).astype(dtype) ** 2 for var in constants}
    assert isinstance(term.basis, Selection)
    squares = product(jnp.square(scale_of(term, operand)), directions.weights_of(term.basis))
    if not term.basis.in_order:
        squares = jnp.where(term.basis.index >= 0, squares, 0)
    return node.function(held)(squares.astype(dtype))[0]


def segment_sums(
    node: Node, values: Values, jacobian: Jacobian, directions: Directions, write_out: WriteOut
) -> KnownNorms:
    """A segment sum of selections. Sorting brings together the updates that share a direction.

    The cost follows the number of edges, whatever the degrees, and the edges may be traced.
    """
    operand, indices, updates = (values[var] for var in node.eqn.inputs)
    size, dtype = math.prod(operand.shape), values[node.outputs[0]].dtype

    def joined(arrays: Iterable[Array]) -> Array:
        return jnp.concatenate([jnp.broadcast_to(a, updates.shape).ravel() for a in arrays])

    index = joined(term.basis.index for term in jacobian)  # pyright: ignore[reportAttributeAccessIssue]
    entries = joined(scale_of(term, updates).astype(dtype) for term in jacobian)
    targets = joined(
        [destinations(node.eqn, operand.shape, indices, updates.shape)] * len(jacobian)
    )
    targets = jnp.where((targets >= 0) & (index >= 0), targets, size)
    weighted = directions.weights_of(Selection(index, shared=False))

    # Each update is added into the first one that has its target and its direction.
    count = jnp.arange(len(index), dtype=jnp.int32)
    *keys, order = jax.lax.sort((targets, index, count), num_keys=2)
    starts = (keys[0] != jnp.roll(keys[0], 1)) | (keys[1] != jnp.roll(keys[1], 1))
    leaders = order[jax.lax.cummax(jnp.where(starts, count, 0))]
    leaders = jnp.zeros_like(count).at[order].set(leaders, unique_indices=True)
    merged = jax.ops.segment_sum(entries, leaders, len(index))

    def by_target(array: Array) -> Array:
        return jax.ops.segment_sum(product(array, weighted), targets, size).reshape(operand.shape)

    def with_selection(other: Basis) -> Array | None:
        fits = jnp.broadcast_shapes(operand.shape, other.shape) == operand.shape
        if not (isinstance(other, Selection) and fits):
            return None
        theirs = jnp.broadcast_to(other.index, operand.shape).ravel().at[targets].get(mode="clip")
        return by_target(jnp.where(theirs == index, entries, 0))

    shared = node.fixed and all(term.shared for term in jacobian)
    return KnownNorms(by_target(merged**2), write_out, shared, with_selection)


@dataclasses.dataclass(frozen=True, eq=False)
class _Summands:
    """What a cumulative sum adds up, as (lane, step) in the order of summation."""

    selection: Selection
    layout: tuple[Shape, int, bool]
    index: Int[Array, "lanes steps"]
    scale: Float[Array, "lanes steps"]

    def places(self, count: int) -> Int[Array, " count"]:
        """The flat position at which each direction enters, or -1."""
        index = jnp.where(self.index < 0, count, self.index).ravel()
        return jnp.full(count, -1).at[index].set(jnp.arange(index.size), mode="drop")

    def reaches(self, place: Array, end: Array) -> Array:
        steps = self.index.shape[1]
        return (place >= 0) & (place <= end) & (place // steps == end // steps)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PrefixSums(KnownNorms):
    """The basis of a cumulative sum. Each entry sums its lane of `run` up to `end`, unless -1."""

    run: _Summands
    end: Int[Array, "*shape"]

    def moved(self, move: Move, places: Places = ()) -> "PrefixSums":
        return dataclasses.replace(super().moved(move), end=move(self.end + 1) - 1)  # pyright: ignore[reportReturnType]

    def inner(self, other: Basis, directions: Directions) -> Array | None:
        run = self.run
        if other is self:
            return self.squares
        if isinstance(other, Selection):
            place = jnp.where(other.index < 0, -1, run.places(directions.count)[other.index])
            entries = product(run.scale.ravel()[place], directions.weights_of(other))
            return jnp.where(run.reaches(place, self.end), entries, 0)
        if not isinstance(other, PrefixSums) or other.run.layout != run.layout:
            return None
        weights = directions.weights_of(Selection(run.index, shared=False))
        if other.run.selection is run.selection:
            steps = jnp.where(run.index < 0, 0, product(run.scale, other.run.scale, weights))
        elif self.moves or other.moves:
            return None
        else:
            # A direction counts from the later of the two steps at which it enters.
            own = jnp.arange(run.index.size).reshape(run.index.shape)
            place = jnp.where(run.index < 0, -1, other.run.places(directions.count)[run.index])
            later = jnp.maximum(own, place)
            entries = product(run.scale, other.run.scale.ravel()[place], weights)
            entries = jnp.where(run.reaches(place, later) & run.reaches(own, later), entries, 0)
            steps = jnp.zeros(own.size, entries.dtype).at[later].add(entries).reshape(own.shape)
        first, last = jnp.minimum(self.end, other.end), jnp.maximum(self.end, other.end)
        return jnp.where(run.reaches(first, last), jnp.cumsum(steps, 1).ravel()[first], 0)


def prefix_sums(
    node: Node, values: Values, term: Term, directions: Directions, write_out: WriteOut
) -> PrefixSums:
    operand, axis, reverse = values[node.inputs[0]], *map(node.eqn.params.get, ("axis", "reverse"))
    assert isinstance(term.basis, Selection) and axis is not None

    def as_lanes(array: Array) -> Array:
        lanes = jnp.moveaxis(array, axis, -1).reshape(-1, operand.shape[axis])
        return lanes[:, ::-1] if reverse else lanes

    layout = operand.shape, axis, bool(reverse)
    run = _Summands(
        term.basis, layout, as_lanes(term.basis.index), as_lanes(scale_of(term, operand))
    )
    end = jnp.arange(operand.size).reshape(jnp.moveaxis(term.basis.index, axis, -1).shape)
    end = jnp.moveaxis(end[..., ::-1] if reverse else end, -1, axis)
    squares = squared_map(node, values, term, directions)
    return PrefixSums(squares, write_out, term.shared, run=run, end=end)
