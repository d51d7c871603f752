"""A symmetric matrix held as a sum of small dense ones, each on a few of its rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from .._core.types import Vector


@dataclasses.dataclass(frozen=True)
class Gram:
    """A sum of small symmetric `hessians`, in the rows and columns `members`, stacked by width.

    It `is_convex` if no row curves down. `twins` gives for each row the first that equals it.
    """

    hessians: Sequence[Float[np.ndarray, "terms width width"]]
    members: Sequence[Int[np.ndarray, "terms width"]]
    size: int
    is_convex: bool
    twins: Int[np.ndarray, " free"] | slice = dataclasses.field(default_factory=lambda: slice(None))

    def times(self, vector: Vector) -> Vector:
        return self._added(lambda hessians, members: hessians @ vector[members, None])[self.twins]

    def part(self, places: Int[np.ndarray, " block"]) -> Float[np.ndarray, "block block"]:
        """Its rows and columns `places`."""
        wanted, order = np.unique(np.arange(self.size)[self.twins][places], return_inverse=True)
        where, total = np.full(self.size, -1), np.zeros((len(wanted), len(wanted)))
        where[wanted] = range(len(wanted))
        for hessians, members in zip(self.hessians, self.members, strict=True):
            for hessian, own in zip(hessians, where[members], strict=True):
                total[np.ix_(own[own >= 0], own[own >= 0])] += hessian[np.ix_(own >= 0, own >= 0)]
        return total if np.array_equal(wanted, places) else total[np.ix_(order, order)]

    @functools.cached_property
    def diagonal(self) -> Vector:
        return np.abs(self._added(lambda hessians, _: np.diagonal(hessians, 0, 1, 2)))

    def probe(self) -> Vector:
        """A direction in which every parameter counts alike."""
        rng, scale = np.random.default_rng(0), np.where(self.diagonal > 0, self.diagonal, 1)
        return rng.choice([-1, 1], self.size) * rng.uniform(1, 2, self.size) / np.sqrt(scale)

    def agrees(self, direction: Vector, product: Vector, tolerance: float) -> bool:
        """Whether `product` is its own with `direction`, to that share of its terms."""
        sizes = self._added(lambda hessians, members: abs(hessians) @ abs(direction[members, None]))
        # A parameter that cancels out, as a spin's square does, still has rounding.
        sizes = np.where(self.diagonal > 0, sizes, np.median(sizes) / 100)
        return bool(np.all(np.abs(self.times(direction) - product) <= tolerance * sizes))

    def with_twins(self, product: Vector) -> "Gram":
        """The same, with rows equal to the last bit where they are so in a true, random `product`.

        The solvers would magnify any rounding between redundant parameters, such as two triangles.
        """
        _, firsts, kinds = np.unique(product, return_index=True, return_inverse=True)
        is_twin = np.isclose(self.diagonal[firsts[kinds]], self.diagonal, 1e-12, 0)
        return dataclasses.replace(self, twins=np.where(is_twin, firsts[kinds], range(self.size)))

    def _added(self, of_stack: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Vector:
        pairs = zip(self.hessians, self.members, strict=True)
        parts = (np.bincount(m.ravel(), of_stack(h, m).ravel(), self.size) for h, m in pairs)
        return sum(parts, np.zeros(self.size))
