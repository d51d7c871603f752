"""The Hessian of a quadratic objective, from one pass over the rows.

Each of the score's squared terms involves few parameters, as a rule. So those that share no term
are moved together, and each term has a small Hessian of its own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._compiler.analyses.squared_terms import MOST_ENTRIES, SquaredTerms
from .._compiler.analyses.squared_terms import squared_terms as squared_terms
from .._compiler.footprint import working_size
from .._compiler.laplacian.sparsity.colouring import colour_greedily
from .._core.precision import full_precision
from .._core.types import Vector
from .._data.pieces import Pieces

_SAMPLED_ROWS = 5000

Pattern = Bool[np.ndarray, "terms free"]


@dataclasses.dataclass(frozen=True)
class Gram:
    """A sum of small symmetric `hessians`, in the rows and columns `members`. `size` marks a gap.

    `twins` gives for each row the first that equals it.
    """

    hessians: Float[np.ndarray, "terms width width"]
    members: Int[np.ndarray, "terms width"]
    size: int
    twins: Int[np.ndarray, " free"] | slice = dataclasses.field(default_factory=lambda: slice(None))

    def times(self, vector: Vector) -> Vector:
        return self._added(self.hessians @ np.append(vector, 0)[self.members, None])[self.twins]

    @functools.cached_property
    def diagonal(self) -> Vector:
        return np.abs(self._added(np.diagonal(self.hessians, 0, 1, 2)))

    def probe(self) -> Vector:
        """A direction in which every parameter counts alike."""
        rng, scale = np.random.default_rng(0), np.where(self.diagonal > 0, self.diagonal, 1)
        return rng.choice([-1, 1], self.size) * rng.uniform(1, 2, self.size) / np.sqrt(scale)

    def agrees(self, direction: Vector, product: Vector, eps: float) -> bool:
        """Whether `product` is its own with `direction`, but for rounding."""
        sizes = Gram(np.abs(self.hessians), self.members, self.size).times(np.abs(direction))
        return bool(np.all(np.abs(self.times(direction) - product) <= eps**0.75 * sizes))

    def with_twins(self, product: Vector) -> "Gram":
        """The same, with rows equal to the last bit where they are so in a true, random `product`.

        The solvers would magnify any rounding between redundant parameters, such as two triangles.
        """
        _, firsts, kinds = np.unique(product, return_index=True, return_inverse=True)
        is_twin = np.isclose(self.diagonal[firsts[kinds]], self.diagonal, 1e-12, 0)
        return dataclasses.replace(self, twins=np.where(is_twin, firsts[kinds], range(self.size)))

    def _added(self, values: np.ndarray) -> Vector:
        return np.bincount(self.members.ravel(), values.ravel(), self.size + 1)[:-1]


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

    pattern = np.full((terms.count, terms.size), terms.are_few)
    if not terms.are_few:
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
        total += call(terms.hessians, at, directions, jax.tree.leaves(block), shares)
    return _assembled(total, pattern, seeds)


def _typical_rows(arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """Two of these rows, and a blend of all, in which a column that is seldom 1 is not 0."""
    shares = np.random.default_rng(0).dirichlet(np.ones(len(arrays[0])))
    blend = [
        np.asarray(np.tensordot(shares, a, 1), a.dtype) if a.dtype.kind == "f" else a.max(0)
        for a in arrays
    ]
    return [blend, [a[0] for a in arrays], [a[-1] for a in arrays]]


def _seeds_for(pattern: Pattern) -> Bool[np.ndarray, "colours free"] | None:
    """Sets of parameters of which no two share a term, or None if there would be too many."""
    most = math.isqrt(MOST_ENTRIES // len(pattern))
    if (colours := colour_greedily(scipy.sparse.csc_array(pattern), most)) is None:
        return None
    return np.arange(colours.max() + 1)[:, None] == colours


def _assembled(sums: np.ndarray, pattern: Pattern, seeds: np.ndarray) -> Gram:
    """A `Gram` from sums of `SquaredTerms.hessians`, with only the colours that each term has."""
    (count, size), (terms, columns) = pattern.shape, np.nonzero(pattern)
    members = np.full((count, len(seeds)), size)
    members[terms, seeds.argmax(0)[columns]] = columns
    kept = np.argsort(members, 1)[:, : max(np.sum(pattern, 1).max(), 1)]
    sums = sums[np.arange(count)[:, None, None], kept[:, :, None], kept[:, None]]
    return Gram(sums + sums.swapaxes(1, 2), np.take_along_axis(members, kept, 1), size)
