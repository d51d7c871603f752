"""The Hessian of a quadratic objective, from one pass over the rows.

A row's score is then affine in θ, plus Σₑ wₑ uₑ vₑ for factors u and v that are affine too. Its
Hessian is Σₑ wₑ (∇uₑ ∇vₑᵀ + ∇vₑ ∇uₑᵀ). Each term involves few parameters, as a rule, so those that
share no term are moved together, and the term's share is a small block.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._compiler.degree import polynomial_degree
from .._compiler.footprint import working_size
from .._compiler.laplacian.sparsity.colouring import _colour_greedily
from .._compiler.program import Equation, Program
from .._core.precision import full_precision
from .._core.types import Vector
from .._data.pieces import Pieces

# Neither the blocks nor the table of what each term involves may be larger (256 MB).
_MOST_ENTRIES = 2**25
# So few terms are taken to involve every parameter, which is cheaper than finding out.
_FEW_TERMS = 4
_SAMPLED_ROWS = 5000

Pattern = Bool[Array | np.ndarray, "terms free"]


@dataclasses.dataclass(frozen=True)
class Gram:
    """A sum of symmetric `blocks`, in the rows and columns `members`. `size` marks a gap.

    `twins` gives for each row the first that equals it.
    """

    blocks: Float[np.ndarray, "terms width width"]
    members: Int[np.ndarray, "terms width"]
    size: int
    twins: Int[np.ndarray, " free"] | slice = dataclasses.field(default_factory=lambda: slice(None))

    def times(self, vector: Vector) -> Vector:
        return self._added(self.blocks @ np.append(vector, 0)[self.members, None])[self.twins]

    @functools.cached_property
    def diagonal(self) -> Vector:
        return np.abs(self._added(np.diagonal(self.blocks, 0, 1, 2)))

    def probe(self) -> Vector:
        """A direction in which every parameter counts alike."""
        rng, scale = np.random.default_rng(0), np.where(self.diagonal > 0, self.diagonal, 1)
        return rng.choice([-1, 1], self.size) * rng.uniform(1, 2, self.size) / np.sqrt(scale)

    def agrees(self, direction: Vector, product: Vector, eps: float) -> bool:
        """Whether `product` is its own with `direction`, but for rounding."""
        sizes = Gram(np.abs(self.blocks), self.members, self.size).times(np.abs(direction))
        return bool(np.all(np.abs(self.times(direction) - product) <= eps**0.75 * sizes))

    def with_twins(self, product: Vector) -> "Gram":
        """With rows equal to the last bit where they are so in `product`, a true and random one.

        The solvers would magnify any rounding between redundant parameters, such as two triangles.
        """
        _, firsts, kinds = np.unique(product, return_index=True, return_inverse=True)
        is_twin = np.isclose(self.diagonal[firsts[kinds]], self.diagonal, 1e-12, 0)
        return dataclasses.replace(self, twins=np.where(is_twin, firsts[kinds], range(self.size)))

    def _added(self, values: np.ndarray) -> Vector:
        return np.bincount(self.members.ravel(), values.ravel(), self.size + 1)[:-1]


@dataclasses.dataclass(frozen=True)
class SquaredTerms:
    """`program` gives one row's score, and its first input is θ. `products` multiply u by v.

    It `is_everywhere` quadratic if no θ can make the rule refuse the row.
    """

    program: Program
    products: tuple[Equation, ...]
    is_everywhere: bool

    @property
    def count(self) -> int:
        sizes = ((self.program.size(s) for s in (*p.inputs, *p.outputs)) for p in self.products)
        return sum(map(max, sizes))

    @property
    def size(self) -> int:
        return self.program.size(self.program.inputs[0])

    def pattern(self, at: Array, row: Sequence[Array]) -> Pattern:
        """The parameters that each term involves, in this row."""
        left, right = jax.jacrev(self._factors)(at, row)
        return (left != 0) | (right != 0)

    def blocks(
        self, at: Array, seeds: Float[Array, "colours free"], rows: Sequence[Array], shares: Array
    ) -> Float[Array, "terms colours colours"]:
        """Σ over `rows` of share × w ∇u ∇vᵀ, along the `seeds`."""

        def slopes(seed: Array, row: Sequence[Array]) -> tuple[Array, Array]:
            return jax.jvp(lambda at: self._factors(at, row), (at,), (seed,))[1]

        if self.count <= _FEW_TERMS:  # Then each seed is one parameter.
            left, right = jax.vmap(jax.jacrev(self._factors), (None, 0), 2)(at, rows)
        else:
            left, right = jax.vmap(jax.vmap(slopes, (None, 0), 1), (0, None), 1)(seeds, rows)
        weights = jax.vmap(self._weights, (None, 0), 1)(at, rows) * shares
        return jnp.einsum("ecn,edn->ecd", left * weights[:, None], right)

    def _factors(self, at: Array, row: Sequence[Array]) -> tuple[Array, Array]:
        variables = [var for eqn in self.products for var in _operands(eqn)]
        values = self.program.yielding(variables)(at, *row)
        pairs = list(map(_aligned, self.products, values[::2], values[1::2]))
        left, right = (jnp.concatenate([pair[side].ravel() for pair in pairs]) for side in (0, 1))
        return left, right

    def _weights(self, at: Array, row: Sequence[Array]) -> Float[Array, " terms"]:
        program, variables = self.program, [eqn.outputs[0] for eqn in self.products]
        rest = program.without(variables).replace(inputs=(*variables, *program.inputs))
        values = program.yielding(variables)(at, *row)
        slopes = jax.grad(lambda values: rest(*values, at, *row)[0])(values)
        repeats = (
            max(program.size(eqn.inputs[0]) // slope.size, 1)
            for eqn, slope in zip(self.products, slopes, strict=True)
        )
        return jnp.concatenate(list(map(jnp.repeat, slopes, repeats)))


def squared_terms(program: Program) -> SquaredTerms | None:
    """None if a product is not one of matching entries, or there are too many of them."""
    variables = [program.inputs[0], *(var for eqn in program.eqns for var in eqn.outputs)]
    given = [1] + [0] * (len(program.inputs) - 1)
    degrees = dict(
        zip(variables, polynomial_degree(program.replace(outputs=variables), given), strict=True)
    )
    # What only a guard reads, such as the log-density itself, is not part of the sum.
    wanted, products = set(program.outputs), []
    for eqn in reversed(program.eqns):
        if not any(var in wanted and degrees[var] == 2 for var in eqn.outputs):
            continue
        wanted.update(eqn.inputs)
        if all(degrees.get(var, 0) < 2 for var in eqn.inputs):
            products.append(eqn)
    if not products or not all(_is_entrywise(program, eqn) for eqn in products):
        return None
    terms = SquaredTerms(program, tuple(products), max(degrees.values()) < math.inf)
    return terms if 0 < terms.count * terms.size <= _MOST_ENTRIES else None


def form_gram(
    terms: SquaredTerms, at: Vector, pieces: Pieces, identity: Hashable | None
) -> Gram | None:
    """The Hessian, provided that a few rows show every parameter that a term involves."""
    compiled: dict[str, Callable[..., Array]] = {}

    def call(fn: Callable[..., PyTree], *given: PyTree) -> np.ndarray:
        if (name := fn.__name__) not in compiled:
            known = identity and (identity, name)
            compiled[name] = pieces.devices.compile(full_precision()(fn), *given, identity=known)
        return np.asarray(compiled[name](*given))

    pattern = np.full((terms.count, terms.size), terms.count <= _FEW_TERMS)
    if terms.count > _FEW_TERMS:
        for row in _typical_rows(jax.tree.leaves(pieces.sample(_SAMPLED_ROWS))):
            pattern |= call(terms.pattern, at, row)
    if (seeds := _seeds_for(pattern)) is None:
        return None
    # A block has enough rows to be worth adding to the total.
    most = max(working_size() / 4 / (len(seeds) * terms.count), len(seeds) / 2)
    total, directions = np.zeros((terms.count, len(seeds), len(seeds))), seeds.astype(at.dtype)
    for index, real, block in pieces.blocks(None, most):
        shares = np.zeros(len(block[2]), at.dtype)
        shares[real] = pieces.shares(index)
        total += call(terms.blocks, at, directions, jax.tree.leaves(block), shares)
    return _assembled(total, pattern, seeds)


def _is_entrywise(program: Program, eqn: Equation) -> bool:
    if eqn.name != "dot_general":
        return eqn.name in ("mul", "square", "integer_pow", "pow")
    summed, batch = eqn.params["dimension_numbers"]
    return all(len(program.shape(eqn.inputs[i])) == len(summed[i] + batch[i]) for i in (0, 1))


def _operands(eqn: Equation) -> tuple[int, ...]:
    return eqn.inputs if eqn.name in ("mul", "dot_general") else eqn.inputs[:1] * 2


def _aligned(eqn: Equation, *pair: Array) -> list[Array]:
    if eqn.name != "dot_general":
        return jnp.broadcast_arrays(*pair)
    summed, batch = eqn.params["dimension_numbers"]
    return [pair[side].transpose(batch[side] + summed[side]) for side in (0, 1)]


def _typical_rows(arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """Two of these rows, and a blend of all, in which a column that is seldom 1 is not 0."""
    shares = np.random.default_rng(0).dirichlet(np.ones(len(arrays[0])))
    blend = [
        np.asarray(np.tensordot(shares, a, 1), a.dtype) if a.dtype.kind == "f" else a.max(0)
        for a in arrays
    ]
    return [blend, [a[0] for a in arrays], [a[-1] for a in arrays]]


def _seeds_for(pattern: Pattern) -> Bool[np.ndarray, "colours free"] | None:
    """Sets of parameters of which no two share a term, or None if the blocks would be too large."""
    most = math.isqrt(_MOST_ENTRIES // len(pattern))
    if (colours := _colour_greedily(scipy.sparse.csc_array(pattern), most)) is None:
        return None
    return np.arange(colours.max() + 1)[:, None] == colours


def _assembled(blocks: np.ndarray, pattern: Pattern, seeds: np.ndarray) -> Gram:
    """From the sum of `SquaredTerms.blocks`, with only the colours that each term has."""
    (count, size), (terms, columns) = pattern.shape, np.nonzero(pattern)
    members = np.full((count, len(seeds)), size)
    members[terms, seeds.argmax(0)[columns]] = columns
    kept = np.argsort(members, 1)[:, : max(np.sum(pattern, 1).max(), 1)]
    blocks = blocks[np.arange(count)[:, None, None], kept[:, :, None], kept[:, None]]
    return Gram(blocks + blocks.swapaxes(1, 2), np.take_along_axis(members, kept, 1), size)
