"""Minimise a quadratic plus Σ over groups of ‖thresholds × u‖, given only Hessian products.

Two moves alternate. A Newton step with the preconditioner for a Hessian chooses the active set, at
the cost of one product. Conjugate gradients then minimise over that set.
"""

import bisect
import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.optimize

from ..._core.types import Vector
from ..newton import NoConvergence
from ..products import Mask, Move, NotPositive, Operator, conjugate_gradients
from ..solver import Cause
from .groups import Groups, quotient
from .preconditioners import Preconditioner

# Looking for a ray of descent takes this many products, so it waits until the point has grown so.
_RAY_PRODUCTS, _SUSPECT_GROWTH = 300, 3


class Position(NamedTuple):
    """A point, and the gradient there of the quadratic alone."""

    at: Vector
    grad: Vector

    def moved(self, move: Move) -> "Position":
        return Position(self.at + move.step, self.grad + move.change)


@dataclasses.dataclass
class Lasso:
    """One such problem, with `damping` added to the Hessian's diagonal.

    It is solved once each entry of the subgradient is within `goal`. `products` counts the work.
    """

    product: Operator
    preconditioner: Preconditioner
    groups: Groups
    thresholds: Vector
    goal: Vector
    damping: float
    eps: float
    products: int = 0

    def minimise(self, point: Position, most: int) -> Position:
        """The minimum, or the lowest point that `most` products reach. If there is none, raise."""
        rounds, reach = 0, np.linalg.norm(point.at)
        while self.products < most:
            if np.all(np.abs(subgradient := self._subgradient(point)) <= self.goal):
                break
            # A hard problem gets more patience, since a restart forgets what has been learned.
            before, point = point, self._descend(self._pivot(point, subgradient), rounds // 2, most)
            if point is before:
                break
            rounds, length = rounds + 1, np.linalg.norm(point.at)
            if rounds >= 4 and not self.damping and length > _SUSPECT_GROWTH * reach:
                # With no minimum, iterates drift into the null space too slowly to prove it.
                everywhere, reach = np.full(len(point.at), True), length
                ray = self.null_part(point.at, everywhere, self.eps**0.7, _RAY_PRODUCTS)
                if np.linalg.norm(ray.step) > length / 10 and self._is_flat(ray):
                    point = self._search(point, ray)
        return point

    def null_part(self, vector: Vector, active: Mask, tolerance: float, most: int) -> Move:
        """What is left of `vector` once conjugate gradients have removed all that curves up.

        They cannot shrink its part in a direction that curves down, and return any that they meet.
        """
        rest, inverse = Move(vector, self._times(vector)), self.preconditioner.inverse(active, 0)
        goal = tolerance**2 * rest.change @ inverse(rest.change)
        top, most = self.preconditioner.top, self.products + most
        moves = conjugate_gradients(self._times, rest.change, self.eps, inverse, top)
        try:
            while self.products < most and rest.change @ inverse(rest.change) > goal:
                move, residual = next(moves)
                rest = Move(rest.step - move.step, residual)
        except NotPositive as end:
            return end.move if end.curves_down else rest
        return rest

    def rise(self, point: Position, move: Move) -> float:
        """The change in the objective."""
        smooth = float((point.grad + move.change / 2) @ move.step)
        return smooth + self.groups.change(point.at, move.step, self.thresholds)

    def _times(self, vector: Vector) -> Vector:
        self.products += 1
        return self.product(vector) + self.damping * vector

    def _subgradient(self, point: Position) -> Vector:
        return self.groups.subgradient(*point, self.thresholds)

    def _is_flat(self, move: Move) -> bool:
        return not move.curves_up(self.eps, self.preconditioner.top)

    def _pivot(self, point: Position, subgradient: Vector) -> Position:
        """Let in the groups that should leave 0, take a step, and pin those that cross 0."""
        at, groups, thresholds = point.at, self.groups, self.thresholds
        entering = groups.any(np.abs(subgradient) > self.goal) & ~groups.active(at, thresholds)
        # A norm has no derivative at 0, so it is expanded a little way down the steepest ray.
        ray = quotient(subgradient * entering, thresholds**2)
        anchor = at - ray * quotient(groups.totals(subgradient * ray), groups.totals(ray**2)) / 100
        active, outward = groups.active(anchor, thresholds), groups.gradient(anchor, thresholds)
        slope, hessian = point.grad + outward, groups.hessian(anchor, thresholds)

        def solve(target: Vector) -> Vector:
            return self.preconditioner.inverse(active, self.damping, hessian)(target)

        def crossing(step: Vector) -> Mask:
            return active & (groups.totals(outward * (at + step)) < 0)

        while (backward := crossing(newton := solve(-slope)) & entering).any():
            active = active & ~backward
        # Pinning every group that crosses 0 changes the active set in bulk, and usually descends.
        step = newton
        while (pinned := crossing(step)).any():
            active = active & ~pinned
            step = np.where(active, 0, -at)
            step -= solve(slope + self.preconditioner.times(step) + self.damping * step)
        if not self._is_flat(move := Move(step, self._times(step))) and self.rise(point, move) < 0:
            return point.moved(move)
        return self._search(point, move if step is newton else Move(newton, self._times(newton)))

    def _descend(self, point: Position, patience: int, most: int) -> Position:
        """Conjugate gradients on the active set, while the penalty's expansion there holds."""
        at, groups, thresholds = point.at, self.groups, self.thresholds
        active, outward = groups.active(at, thresholds), groups.gradient(at, thresholds)
        hessian, least = groups.hessian(at, thresholds), self.products + patience
        curved = hessian.times if hessian else lambda _: 0
        inverse = self.preconditioner.inverse(active, self.damping, hessian)
        residual, top = -(point.grad + outward) * active, self.preconditioner.top
        product = lambda vector: self._times(vector) + curved(vector)  # noqa: E731
        moves = conjugate_gradients(product, residual, self.eps, inverse, top)
        try:
            while self.products < most and np.any(np.abs(residual) > self.goal):
                (step, change), residual = next(moves)
                move, residual = Move(step, change - curved(step)), residual * active
                if self.rise(point, move) > 0:
                    return self._search(point, move)
                point = point.moved(move)
                # A group that has crossed 0 is off by no more than its distance from there.
                reach = np.where(groups.totals(outward * point.at) < 0, np.abs(point.at), np.inf)
                misfit = np.minimum(np.abs(self._subgradient(point) + residual), reach)
                if self.products >= least and misfit @ misfit > residual @ residual:
                    break
        except NotPositive as end:
            return self._search(point, Move(end.move.step, end.move.change - curved(end.move.step)))
        return point

    def _search(self, point: Position, move: Move) -> Position:
        """The exact minimum along `move`. The slope only rises, and jumps where a group is 0."""
        groups, flat = self.groups, self._is_flat(move)
        start, step = self.thresholds * point.at, self.thresholds * move.step
        # Each group's norm is √(speed² (length − nearest)² + gap²).
        speeds = np.sqrt(groups.sums(step**2))
        nearest = quotient(-groups.sums(start * step), speeds**2)
        gaps = np.sqrt(groups.sums((start + nearest[groups.codes] * step) ** 2))
        gaps *= gaps > 1e3 * self.eps * speeds * np.abs(nearest)
        curvature = 0.0 if flat else move.step @ move.change
        # Along a flat direction, a slope within the tolerance is none.
        first = point.grad @ move.step + (self.goal @ np.abs(move.step) if flat else 0)
        if move.curves_down(self.eps, self.preconditioner.top) or (flat and first < -speeds.sum()):
            raise NoConvergence(Cause.UNBOUNDED, move.step)

        def slope(length: float) -> float:
            along = speeds * (length - nearest) + 1e-300  # At a kink, it is the slope beyond.
            return float(first + curvature * length + speeds @ (along / np.hypot(along, gaps)))

        if not slope(0) < 0:
            return point
        kinks = np.sort(nearest[nearest > 0])
        ends = np.concatenate([[0], kinks, kinks.max(initial=1) * 4.0 ** np.arange(1, 64)])
        place = bisect.bisect_left(ends, 0, hi=len(ends) - 1, key=slope)
        if slope(short := np.nextafter(length := ends[place], 0)) > 0:
            length = scipy.optimize.brentq(slope, ends[place - 1], short, xtol=1e-300, disp=False)
        point = point.moved(move.times(length))  # pyright: ignore[reportArgumentType]
        is_zero = groups.norms(self.thresholds * point.at) < 1e3 * self.eps * groups.norms(start)
        point.at[is_zero] = 0
        return point
