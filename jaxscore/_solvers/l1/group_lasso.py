"""Minimise a quadratic plus Σ over groups of ‖thresholds × u‖, given only Hessian products.

The groups that are not 0 form a face, on which the penalty is smooth. Each round lets in the
groups whose gradient outweighs their threshold, and takes a Newton step on the face. A group that
the step would carry past 0 is pinned there.
"""

import dataclasses

import numpy as np
import scipy.optimize
import scipy.sparse

from ..._core.types import Vector
from ..products import Mask, Move, NotPositive, conjugate_gradients
from .groups import Groups, quotient
from .lasso import SUSPECT_GROWTH, Lasso, NoMinimum, Position
from .preconditioners import Bend

# The penalty's curvature changes with each step, so solving for one more closely would be wasted.
_FORCING = 1e-2
# Pinning one group may push another past 0. The next round deals with what is left after these.
_MOST_PINNINGS = 4


@dataclasses.dataclass
class GroupLasso(Lasso):
    groups: Groups = dataclasses.field(kw_only=True)

    def minimise(self, point: Position, most_products: int) -> Position:
        rounds, reach = 0, np.linalg.norm(point.at)
        while self.products < most_products and not self._is_solved(point):
            before = point.at
            point = self._newton_step(self._enter(point), most_products)
            if np.array_equal(point.at, before):
                break
            rounds, length = rounds + 1, np.linalg.norm(point.at)
            if rounds >= 4 and not self.damping and length > SUSPECT_GROWTH * reach:
                point, reach = self._follow_flat_part(point), length
        return point

    def rise(self, point: Position, move: Move) -> float:
        start, step = self.thresholds * point.at, self.thresholds * move.step
        # A difference of squares over a sum keeps the digits of a small step.
        sums = self.groups.norms(start) + self.groups.norms(start + step)
        growth = np.sum(quotient((2 * start + step) * step, sums))
        return float((point.grad + move.change / 2) @ move.step + growth)

    def _is_solved(self, point: Position) -> bool:
        return bool(np.all(np.abs(self.groups.subgradient(*point, self.thresholds)) <= self.goal))

    def _face(self, at: Vector) -> Mask:
        return (self.thresholds == 0) | self.groups.any(at != 0)

    def _enter(self, point: Position) -> Position:
        """Move the groups that should leave 0, each along its steepest ray."""
        groups, thresholds = self.groups, self.thresholds
        is_off = np.abs(groups.subgradient(*point, thresholds)) > self.goal
        if not (entering := groups.any(is_off) & ~self._face(point.at)).any():
            return point
        pull = groups.pull(point.grad, thresholds)
        ray = np.where(entering, -quotient(point.grad, thresholds**2), 0)
        # Each goes as far as it would if the Hessian were the identity.
        step = ray * quotient(pull * (pull - 1), groups.totals(ray**2))
        return self._search(point, Move(step, self._times(step)))

    def _newton_step(self, point: Position, most: int) -> Position:
        at, groups, thresholds = point.at, self.groups, self.thresholds
        face, bend = self._face(at), self._bend(at)
        slope = point.grad + groups.slope(at, thresholds)
        newton = move = self._solve(face, -slope, bend, most)
        for _ in range(_MOST_PINNINGS):
            ahead = groups.totals(thresholds**2 * at * (at + move.step))
            if not (crossing := face & (thresholds > 0) & (ahead <= 0)).any():
                break
            face &= ~crossing
            pinned = np.where(face, 0, -at)
            change = self._times(pinned)
            rest = self._solve(face, -slope - change, bend, most)
            move = Move(pinned + rest.step, change + rest.change)
        if move is not newton and self.rise(point, move) < 0:
            return point.moved(move)
        return self._search(point, newton)

    def _bend(self, at: Vector) -> Bend:
        """The Hessian of ‖Tu‖ is (T² − ssᵀ)/‖Tu‖, where s is its gradient."""
        groups, thresholds = self.groups, self.thresholds
        inverse = quotient(1.0 * (groups.sizes > 1), groups.norms(thresholds * at))
        entries = groups.slope(at, thresholds) * np.sqrt(inverse)
        places = np.arange(len(at)), groups.codes
        columns = scipy.sparse.csr_array((entries, places), shape=(len(at), groups.count))
        # The margin keeps the difference positive when a group is tiny and both terms are huge.
        return Bend(thresholds**2 * inverse * (1 + 1e-13), columns)

    def _solve(self, face: Mask, target: Vector, bend: Bend, most: int) -> Move:
        """Conjugate gradients on `face`. The result's `change` is the quadratic's alone."""
        residual, total = np.where(face, target, 0), Move(*np.zeros((2, len(face))))
        goal = np.maximum(self.goal / 2, _FORCING * np.abs(residual).max())
        if np.all(np.abs(residual) <= goal):
            return total
        inverse = self.preconditioner.inverse_with(bend, face, self.damping)
        moves = conjugate_gradients(
            lambda v: self._times(v) + bend.times(v), residual, self.eps, inverse
        )
        try:
            for move, residual in moves:
                total = Move(total.step + move.step, total.change + move.change)
                if self.products >= most or np.all(np.abs(residual)[face] <= goal[face]):
                    break
        except NotPositive as end:
            if end.curves_down:
                raise NoMinimum(end.move.step) from None
            total = total if total.step.any() else end.move
        return Move(total.step, total.change - bend.times(total.step))

    def _search(self, point: Position, move: Move) -> Position:
        """The minimum along `move`, where the slope, which only rises, passes 0."""
        if not move.step.any():
            return point
        groups, flat = self.groups, self._is_flat(move)
        if flat and move.curves_down(self.eps, self.preconditioner.top):
            raise NoMinimum(move.step)
        start, step = self.thresholds * point.at, self.thresholds * move.step
        # Each group's norm is √(speed² (length − nearest)² + gap²).
        speeds = np.sqrt(groups.sums(step**2))
        nearest = quotient(-groups.sums(start * step), speeds**2)
        gaps = np.sqrt(groups.sums((start + nearest[groups.codes] * step) ** 2))
        curvature = 0.0 if flat else move.step @ move.change
        first = point.grad @ move.step + (self.goal @ np.abs(move.step) if flat else 0)

        def slope(length: float) -> float:
            along = speeds * (length - nearest)
            norms = np.hypot(along, gaps)
            rising = speeds @ np.where(norms, quotient(along, norms), 1)
            return float(first + curvature * length + rising)

        if not slope(0) < 0:
            return point
        if flat and first + speeds.sum() <= 0:
            raise NoMinimum(move.step)
        far = 1.0
        while slope(far) < 0:
            far *= 4
        length = scipy.optimize.brentq(slope, 0, far, xtol=1e-300, disp=False)
        point = point.moved(move.times(length))  # pyright: ignore[reportArgumentType]
        point.at[groups.norms(self.thresholds * point.at) < 1e-11 * groups.norms(start)] = 0
        return point
