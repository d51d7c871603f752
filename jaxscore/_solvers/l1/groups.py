"""Which entries a penalty removes together."""

import numpy as np
from jaxtyping import Float, Int

from ..._core.types import Vector
from ..products import Mask


class Groups:
    """A partition of the entries, for the penalty Σ over groups of ‖thresholds × θ‖.

    Entries with equal `labels` form a group. One with a negative label is alone, and its share is
    threshold × |θ|. A group's thresholds must be all positive or all 0.
    """

    def __init__(self, labels: Int[np.ndarray, " free"]):
        own = np.where(labels < 0, -1 - np.arange(len(labels)), labels)
        _, self.codes, counts = np.unique(own, return_inverse=True, return_counts=True)
        self.count, self.sizes = len(counts), counts[self.codes]
        self.are_single = self.count == len(labels)

    def sums(self, values: Vector | Mask) -> Float[np.ndarray, " groups"]:
        return np.bincount(self.codes, values, self.count)

    def totals(self, values: Vector | Mask) -> Vector:
        """For each entry, the sum over its group."""
        return self.sums(values)[self.codes]

    def any(self, flags: Mask) -> Mask:
        return flags if self.are_single else self.totals(flags) > 0

    def norms(self, values: Vector) -> Vector:
        """For each entry, the Euclidean norm of its group."""
        return np.abs(values) if self.are_single else np.sqrt(self.totals(values**2))

    def penalty(self, at: Vector, thresholds: Vector) -> float:
        if self.are_single:
            return float(thresholds @ np.abs(at))
        return float(np.sum(np.sqrt(self.sums((thresholds * at) ** 2))))

    def pull(self, grad: Vector, thresholds: Vector) -> Vector:
        """‖grad / thresholds‖ of each entry's group. A group at 0 stays there while it is ≤ 1."""
        return self.norms(quotient(grad, thresholds))

    def slope(self, at: Vector, thresholds: Vector) -> Vector:
        """The penalty's gradient, and 0 where a group is 0."""
        return thresholds * quotient(thresholds * at, self.norms(thresholds * at))

    def subgradient(self, at: Vector, grad: Vector, thresholds: Vector) -> Vector:
        """A subgradient that is 0 exactly where the KKT conditions hold."""
        is_zero = (thresholds > 0) & ~self.any(at != 0)
        excess = 1 - 1 / np.maximum(self.pull(grad, thresholds), 1)
        return np.where(is_zero, grad * excess, grad + self.slope(at, thresholds))


def quotient(above: Vector, below: Vector) -> Vector:
    """0 where `below` is."""
    return above / np.where(below == 0, np.inf, below)
