"""Jacobians in factored form, and their inner products.

The Jacobian of a value has one row for each direction in x. It is held as a sum of terms, each
`scale * basis`. Elementwise equations change only the scale, which is the size of the value. A
basis has length 1 along each axis where the value was broadcast.

Nothing here sees a batch. Under `vmap`, whatever does not depend on the point is computed once
for all points. The `shared` flags predict that; a wrong one costs time, not accuracy.
"""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from ...._core.types import Shape

# Copies entries to new places, and fills the rest with zeros. It takes any dtype.
Move = Callable[[Array], Array]
# Where an equation sends each axis that it keeps whole, and None for the others. Empty if unknown.
Places = Sequence[int | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """A basis in which each entry moves along the one direction `index`, or none if that is -1.

    `distinct` says that `index` names no direction twice, and `in_order` that it counts through
    them all. Position u along `slab_axis` moves only along slab u of x: see `Slabs`.
    """

    index: Int[Array, "*shape"]
    shared: bool
    distinct: bool = False
    in_order: bool = False
    slab_axis: int | None = None

    def __post_init__(self) -> None:
        if self.in_order:
            first = next((axis for axis, length in enumerate(self.shape) if length > 1), None)
            object.__setattr__(self, "slab_axis", first)

    @property
    def shape(self) -> Shape:
        return self.index.shape

    def moved(self, move: Move, places: Places = ()) -> "Selection":
        axis = places[self.slab_axis] if places and self.slab_axis is not None else None
        return Selection(move(self.index + 1) - 1, self.shared, slab_axis=axis)


class Outer(NamedTuple):
    """A table as Σₕ pooled[:, h] left[h] right[h]. Only `left` varies along the value's `axis`."""

    pooled: Float[Array, "rows features"]
    left: Float[Array, "features length"]
    right: Float[Array, "features *shape"]
    axis: int


@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    """A table of rows.

    With `stretch`, row i is to be multiplied by `stretch[i]`. With `span`, the rows are
    derivatives in the entries of an earlier, narrower value, whose own Jacobian is `span`.
    What can work with its `outer` form does not read the rows, and they are then never formed.
    """

    rows: Inexact[Array, "rows *shape"]
    shared: bool
    stretch: Float[Array, " rows"] | None = None
    span: "Dense | None" = None
    outer: Outer | None = None

    @property
    def shape(self) -> Shape:
        return self.rows.shape[1:]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_rows(self, rows: Array, shared: bool = True, outer: Outer | None = None) -> "Dense":
        return dataclasses.replace(self, rows=rows, shared=self.shared and shared, outer=outer)

    def moved(self, move: Move, places: Places = ()) -> "Dense":
        return self.with_rows(jax.vmap(move)(self.rows))


class Implicit(abc.ABC):
    """A basis that knows some of its inner products without being written out."""

    shared: bool

    @property
    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def moved(self, move: Move, places: Places = ()) -> "Implicit": ...

    @abc.abstractmethod
    def written_out(self) -> "Jacobian": ...

    @abc.abstractmethod
    def inner(self, other: "Basis", directions: "Directions") -> Array | None:
        """Its inner product with `other`, or None if it must be written out first."""


Basis = Selection | Dense | Implicit


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """`scale * basis`. No scale stands for 1; `fixed` says that it is the same at every point."""

    basis: Basis
    scale: Float[Array, "*shape"] | None = None
    fixed: bool = True

    @property
    def shared(self) -> bool:
        return self.fixed and self.basis.shared


Jacobian = tuple[Term, ...]

# An inner product costs the square of the number of terms, so longer sums are multiplied out.
MOST_TERMS = 8
# A shared table is stored once for all the points of a chunk, so it counts for less.
_SHARED_COST = 1 / 4


class TooLarge(Exception):
    """The dense Jacobians would outgrow their allowance, or cost more than colours would."""


def total(arrays: Iterable[Array | float]) -> Array:
    return functools.reduce(operator.add, arrays)  # pyright: ignore


def product(*factors: Array | complex | None) -> Any:
    """The product of the factors that are not None, or None if there are none."""
    present: list = [factor for factor in factors if factor is not None]
    return functools.reduce(operator.mul, present) if present else None


def along_rows(vector: Array, ndim: int) -> Array:
    return vector.reshape(-1, *[1] * (ndim - 1))


def scaled(jacobian: Jacobian, slope: Array, fixed: bool) -> Jacobian:
    return tuple(Term(t.basis, product(t.scale, slope), t.fixed and fixed) for t in jacobian)


def scale_of(term: Term, like: Array) -> Array:
    return jnp.ones(like.shape, like.dtype) if term.scale is None else term.scale


def expanded(
    jacobian: Jacobian, shape: Shape, kind: type[Implicit], parts: Callable[[Any], Jacobian]
) -> Jacobian:
    """The same Jacobian of a value of `shape`, with each basis of `kind` set out as its `parts`."""
    terms: list[Term] = []
    for term in jacobian:
        if not isinstance(term.basis, kind):
            terms.append(term)
            continue
        for part in expanded(parts(term.basis), term.basis.shape, kind, parts):
            scale = product(part.scale, term.scale)
            scale = None if scale is None else jnp.broadcast_to(scale, shape)
            terms.append(Term(part.basis, scale, part.fixed and term.fixed))
    return tuple(terms)


class Directions:
    """The directions that rows refer to, their weights in the Laplacian, and a memory allowance.

    `on_waste` is called before a table is built that is mostly zeros. It may raise to prevent that.
    `are_coordinates` says that the directions are those of x, in order and with no weights.
    """

    def __init__(
        self,
        count: int,
        weights: Array | None,
        allowance: float = math.inf,
        on_waste: Callable[[], None] = lambda: None,
        are_coordinates: bool = False,
    ):
        self.are_coordinates = are_coordinates
        self.on_waste = on_waste
        self.count = count
        self.weights = weights
        self._allowance = allowance
        # Several equations ask for the same product or the same multiplied-out sum.
        self._basis_inner = functools.cache(self._basis_inner)
        self._gram = functools.cache(self._gram)
        self.collapse = functools.cache(self.collapse)
        self.written_out = functools.cache(lambda basis: basis.written_out())

    def nested(self, repeats: int = 1) -> "Directions":
        """The same directions for a loop's or a branch's body, with caches of their own."""
        inner = Directions(self.count, self.weights)
        inner.reserve = lambda entries, shared: self.reserve(repeats * entries, shared)
        return inner

    def weighted(self, rows: Array) -> Array:
        return rows if self.weights is None else rows * along_rows(self.weights, rows.ndim)

    def sum_rows(self, rows: Array) -> Array:
        return jnp.sum(self.weighted(rows))

    def weights_of(self, selection: Selection) -> Array | None:
        if self.weights is None:
            return None
        if selection.in_order:
            return self.weights.reshape(selection.shape)
        return self.weights[jnp.maximum(selection.index, 0)]

    def explicit(self, jacobian: Jacobian, shape: Shape) -> Jacobian:
        """The same Jacobian, in selections and tables alone."""
        return expanded(jacobian, shape, Implicit, self.written_out)

    def reserve(self, entries: float, shared: bool) -> None:
        self._allowance -= entries * _SHARED_COST if shared else entries
        if self._allowance < 0:
            raise TooLarge

    def add(self, terms: Iterable[Term], shape: Shape) -> Jacobian:
        """The sum of `terms`, with like terms gathered."""
        groups: dict[Hashable, list[Term]] = {}
        for term in terms:
            identity = isinstance(term.basis, Selection) and term.basis.in_order
            groups.setdefault(term.basis.shape if identity else term.basis, []).append(term)
        merged = tuple(_merge(group, shape) for group in groups.values())

        tables = [t for t in merged if isinstance(t.basis, Dense) and t.basis.shape == shape]
        pointless = len(tables) > 1 and all(t.shared for t in tables)
        if not all(t.basis.shared for t in tables):  # One such table is as dear as their sum.
            pointless = sum(isinstance(t.basis, Dense) for t in merged) > 1
        if len(merged) > MOST_TERMS or pointless:
            return (Term(self.collapse(merged, shape)),)
        return merged

    def collapse(self, jacobian: Jacobian, shape: Shape) -> Dense:
        """One table of full shape. It stays relative to a span if all the terms allow that."""
        jacobian = self.explicit(jacobian, shape)
        shared = all(term.shared for term in jacobian)
        bases = [term.basis for term in jacobian]
        if math.prod(shape) > MOST_TERMS and any(isinstance(b, Selection) for b in bases):
            self.on_waste()
        span = next((b.span for b in bases if isinstance(b, Dense) and b.span is not None), None)
        if not all(b is span or (isinstance(b, Dense) and b.span is span) for b in bases):
            span = None
        count = self.count if span is None else span.size
        self.reserve(count * math.prod(shape), shared)
        rows = total(product(self._rows(t.basis, span), t.scale) for t in jacobian)
        shared = shared and all(not isinstance(b, Dense) or b.stretch is None for b in bases)
        return Dense(jnp.broadcast_to(rows, (count, *shape)), shared, span=span)

    def table(self, jacobian: Jacobian, like: Array) -> Inexact[Array, "rows *shape"]:
        """The plain Jacobian of a value with the shape and dtype of `like`."""
        if not jacobian:
            return jnp.zeros((self.count, *like.shape), like.dtype)
        return self._rows(self.collapse(jacobian, like.shape), None).astype(like.dtype)

    def _rows(self, basis: Basis, span: Dense | None) -> Array:
        """The rows of `basis`, relative to `span` or else to x."""
        if isinstance(basis, Selection):
            return along_rows(jnp.arange(self.count), basis.index.ndim + 1) == basis.index
        assert isinstance(basis, Dense)
        if basis is span:
            return jnp.eye(basis.size, dtype=basis.rows.dtype).reshape(-1, *basis.shape)
        if span is None:
            basis = self.expand(basis)
        if basis.stretch is None:
            return basis.rows
        return along_rows(basis.stretch, basis.rows.ndim) * basis.rows

    def expand(self, basis: Dense) -> Dense:
        """The same Jacobian, relative to x and not to a span."""
        if basis.span is None:
            return basis
        self.reserve(self.count * basis.size, shared=False)
        outer = basis.span.rows.reshape(self.count, -1)
        return basis.span.with_rows(jnp.tensordot(outer, basis.rows, 1), basis.shared)

    def inner(self, left: Jacobian, right: Jacobian, coefficient: Array | None = None) -> Array:
        """Σᵢ wᵢ leftᵢ rightᵢ over the directions i, entry by entry, times `coefficient`."""
        if not left or not right:
            return jnp.asarray(0.0)
        if left is right:
            pairs = [
                (a, b, 2 if a is not b else None) for i, a in enumerate(left) for b in left[i:]
            ]
        else:
            pairs = [(a, b, None) for a in left for b in right]
        return total(
            product(coefficient, a.scale, b.scale, self._basis_inner(a.basis, b.basis), twice)
            for a, b, twice in pairs
        )

    def _basis_inner(self, a: Basis, b: Basis) -> Array:
        for one, other in ((a, b), (b, a)):
            if isinstance(one, Implicit) and (known := one.inner(other, self)) is not None:
                return known
        if isinstance(a, Implicit):
            return self.inner(self.written_out(a), (Term(b),))
        if isinstance(b, Implicit):
            return self.inner((Term(a),), self.written_out(b))
        if isinstance(b, Selection):
            return self._selection_inner(b, a)
        if isinstance(a, Selection):
            return self._selection_inner(a, b)
        if a.span is not None and a.span is b.span:
            left, right = (jnp.moveaxis(basis.rows, 0, -1) for basis in (a, b))
            return jnp.sum((left @ self._gram(a.span)) * (left if a is b else right), -1)
        a, b = self.expand(a), self.expand(b)
        weights, products = product(self.weights, a.stretch, b.stretch), a.rows * b.rows
        if weights is None:
            return jnp.sum(products, 0)
        if a.shared and b.shared:
            return jnp.tensordot(weights, products, 1)
        return jnp.sum(along_rows(weights, products.ndim) * products, 0)

    def _selection_inner(self, selection: Selection, other: Selection | Dense) -> Array:
        index = selection.index
        position = jnp.maximum(index, 0)
        if other is selection and selection.in_order:
            weights, entries = self.weights, jnp.broadcast_to(1.0, index.shape)
        elif isinstance(other, Selection):
            weights = self.weights
            entries = jnp.where((index == other.index) & (index >= 0), 1.0, 0.0)
        else:
            other = self.expand(other)
            weights = product(self.weights, other.stretch)
            if selection.in_order and other.size == 1:
                entries = other.rows.reshape(index.shape)
            else:
                picked = jnp.take_along_axis(other.rows, position[None], 0, mode="clip")[0]
                entries = jnp.where(index >= 0, picked, 0)
        if weights is None:
            return entries
        return entries * (weights.reshape(index.shape) if selection.in_order else weights[position])

    def _gram(self, span: Dense) -> Float[Array, "size size"]:
        # Used as it is: a Cholesky factor fails at low rank, and a frozen orthogonal basis gives
        # wrong second derivatives in the parameters.
        rows = span.rows.reshape(self.count, -1)
        weights = product(self.weights, span.stretch, span.stretch)
        return (rows if weights is None else weights[:, None] * rows).T @ rows


def _merge(terms: list[Term], shape: Shape) -> Term:
    if len(terms) == 1:
        return terms[0]
    scale = total(1.0 if term.scale is None else term.scale for term in terms)
    return Term(terms[0].basis, jnp.broadcast_to(scale, shape), all(t.fixed for t in terms))
