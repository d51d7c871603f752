"""The group-lasso penalty and its derivatives. A plain lasso has groups of one."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from ..._core.types import Vector
from ..products import Mask


class PenaltyHessian(NamedTuple):
    """diag(`diagonal`) − VVᵀ, where V has one of the `columns` for each group."""

    diagonal: Vector
    columns: scipy.sparse.csr_array

    def times(self, vector: Vector) -> Vector:
        return self.diagonal * vector - self.columns @ (self.columns.T @ vector)


class Groups:
    """A partition of the entries, for the penalty Σ over groups of ‖thresholds × θ‖.

    Entries with equal `labels` form a group. One with a negative label is alone, and its share is
    threshold × |θ|. A group's thresholds must be all positive or all 0.
    """

    def __init__(self, labels: Int[np.ndarray, " free"]):
        own = np.where(labels < 0, -1 - np.arange(len(labels)), labels)
        distinct, self.codes = np.unique(own, return_inverse=True)
        self._are_single = len(distinct) == len(labels)

    def sums(self, values: Vector | Mask) -> Float[np.ndarray, " groups"]:
        return np.bincount(self.codes, values)

    def totals(self, values: Vector) -> Vector:
        """For each entry, the sum over its group."""
        return values if self._are_single else self.sums(values)[self.codes]

    def any(self, flags: Mask) -> Mask:
        return self.totals(flags).astype(bool, copy=False)

    def norms(self, values: Vector) -> Vector:
        """For each entry, the Euclidean norm of its group."""
        return np.abs(values) if self._are_single else np.sqrt(self.totals(values**2))

    def active(self, at: Vector, thresholds: Vector) -> Mask:
        """The active set, where the penalty is smooth: all but the penalised groups at 0."""
        return (thresholds == 0) | self.any(at != 0)

    def penalty(self, at: Vector, thresholds: Vector) -> float:
        return float(np.sum(np.sqrt(self.sums((thresholds * at) ** 2))))

    def change(self, at: Vector, step: Vector, thresholds: Vector) -> float:
        """What `step` adds to the penalty. A difference of squares keeps a small one's digits."""
        start, step = thresholds * at, thresholds * step
        return float(
            step @ quotient(2 * start + step, self.norms(start) + self.norms(start + step))
        )

    def dual_norms(self, grad: Vector, thresholds: Vector) -> Vector:
        """‖grad / thresholds‖ of each entry's group. A group at 0 stays there while it is ≤ 1."""
        return self.norms(quotient(grad, thresholds))

    def gradient(self, at: Vector, thresholds: Vector) -> Vector:
        """The penalty's, and 0 where a group is 0."""
        return thresholds * quotient(weighted := thresholds * at, self.norms(weighted))

    def hessian(self, at: Vector, thresholds: Vector) -> PenaltyHessian | None:
        """That of ‖Tθ‖ is (T² − ssᵀ)/‖Tθ‖, where s is its gradient. Groups of one have none."""
        if self._are_single:
            return None
        inverse = quotient(self.totals(np.ones_like(at)) > 1, self.norms(thresholds * at))
        entries = self.gradient(at, thresholds) * np.sqrt(inverse)
        columns = scipy.sparse.csr_array((entries, self.codes, np.arange(len(at) + 1)))
        # The margin keeps the difference positive when a group is tiny and both terms are huge.
        return PenaltyHessian(thresholds**2 * inverse * (1 + 1e-13), columns)

    def subgradient(self, at: Vector, grad: Vector, thresholds: Vector) -> Vector:
        """One of the whole objective, which is 0 exactly where the KKT conditions hold."""
        if self._are_single:  # The same, in a third of the time.
            return grad + np.where(
                at, thresholds * np.sign(at), -grad.clip(-thresholds, thresholds)
            )
        excess = grad - grad / np.maximum(self.dual_norms(grad, thresholds), 1)
        return np.where(self.active(at, thresholds), grad + self.gradient(at, thresholds), excess)


def quotient(above: Vector, below: Vector) -> Vector:
    """0 where `below` is."""
    return above / np.where(below == 0, np.inf, below)
