"""Minimise a quadratic plus Σ thresholdᵢ |uᵢ|, given only products with its Hessian.

Two moves alternate. Solving the same problem for the preconditioner settles which entries are 0
and the signs of the rest: a face. Conjugate gradients then minimise over that face.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..._types import Vector
from .preconditioners import Mask, Preconditioner, Product

_MOST_PIVOTS = 30


def subgradient(at: Vector, grad: Vector, thresholds: Vector) -> Vector:
    """The least subgradient, which is 0 exactly where the KKT conditions hold."""
    return grad + np.where(
        at == 0, np.clip(-grad, -thresholds, thresholds), thresholds * np.sign(at)
    )


class Point(NamedTuple):
    """`grad` is that of the quadratic alone."""

    at: Vector
    grad: Vector

    def moved(self, step: Vector, change: Vector, length: float = 1.0) -> "Point":
        return Point(self.at + length * step, self.grad + length * change)


class NoMinimum(Exception):
    """The objective falls without limit along `ray`."""

    def __init__(self, ray: Vector):
        super().__init__()
        self.ray = ray


@dataclasses.dataclass
class Lasso:
    """One such problem, with `damping` added to the Hessian's diagonal.

    It is solved once each entry of the subgradient is within `goal`. `products` counts the work.
    """

    product: Product
    preconditioner: Preconditioner
    thresholds: Vector
    goal: Vector
    damping: float
    eps: float
    products: int = 0

    def minimise(self, point: Point, most_products: int) -> Point:
        """The minimum, or the lowest point that the budget reaches."""
        rounds, reach = 0, np.linalg.norm(point.at)
        while self.products < most_products and not self._is_solved(point):
            step = self._predict(point) - point.at
            if not step.any():
                break
            change = self._times(step)
            if self._is_flat(step, change) or self.rise(point, step, change) >= 0:
                point = self._search(point, step, change)
                known = None
            else:
                stayed = np.all((point.at * (point.at + step) > 0)[point.at * self.thresholds != 0])
                point, known = point.moved(step, change), (step, change) if stayed else None
            point = self._descend(point, known, rounds // 2, most_products)
            rounds += 1
            if rounds >= 4 and not self.damping and np.linalg.norm(point.at) > 3 * reach:
                point, reach = self._follow_flat_part(point), np.linalg.norm(point.at)
        return point

    def downward_direction(self, face: Mask, most_products: int) -> Vector | None:
        """A direction of negative curvature in `face`, if there is one.

        Conjugate gradients cannot shrink a residual's part along one without coming upon it.
        """
        probe = np.where(face, np.random.default_rng(0).normal(size=len(face)), 0)
        residual = self._times(probe)
        search = self._precondition(face, residual)
        square = first = residual @ search
        while self.products < most_products and square > 1e-4 * first / len(face):
            change = self._times(search)
            if self._is_flat(search, change):
                slack = np.sqrt(self.eps) * self.preconditioner.top * (search @ search)
                return search if search @ change < -slack else None
            residual = residual - square / (search @ change) * change
            shaped = self._precondition(face, residual)
            square, earlier = residual @ shaped, square
            search = shaped + square / earlier * search
        return None

    def _follow_flat_part(self, point: Point) -> Point:
        """Search along the part of `point` that is in the Hessian's null space.

        Iterates with no minimum to find drift that way, but too slowly to prove it themselves.
        """
        zeros, length = np.zeros_like(point.at), np.linalg.norm(point.at)
        plain = dataclasses.replace(self, thresholds=zeros, products=0)
        plain.goal = zeros + self.eps**0.7 * length
        try:
            flat = plain._descend(Point(point.at, self._times(point.at)), None, 0, 300).at
        except NoMinimum:
            return point
        change = self._times(flat)
        if np.linalg.norm(flat) < length / 10 or not self._is_flat(flat, change):
            return point
        return self._search(point, flat, change)

    def _times(self, vector: Vector) -> Vector:
        self.products += 1
        return self.product(vector) + self.damping * vector

    def _precondition(self, face: Mask, vector: Vector) -> Vector:
        return self.preconditioner.solve(face, vector, self.damping)

    def _is_solved(self, point: Point) -> bool:
        return bool(np.all(np.abs(subgradient(*point, self.thresholds)) <= self.goal))

    def _is_flat(self, step: Vector, change: Vector) -> bool:
        return not step @ change > 20 * self.eps * self.preconditioner.top * (step @ step)

    def rise(self, point: Point, step: Vector, change: Vector) -> float:
        """The change in the objective over `step`, whose product with the Hessian is `change`."""
        # Differencing |u| only where the sign changes keeps the digits of a small step.
        signs, end = np.sign(point.at), point.at + step
        crossings = self.thresholds @ (np.abs(end) - signs * end)
        return float((point.grad + self.thresholds * signs + change / 2) @ step + crossings)

    def _predict(self, point: Point) -> Vector:
        """The minimum if the preconditioner were the Hessian, by an active-set method."""
        penalized = self.thresholds > 0

        def times(step: Vector) -> Vector:
            return self.preconditioner.times(step) + self.damping * step

        for _ in range(_MOST_PIVOTS):
            at, grad = point
            entering = penalized & (at == 0) & (np.abs(grad) - self.thresholds > self.goal)
            signs = np.where(entering, -np.sign(grad), np.sign(at))
            face, slope = ~penalized | (signs != 0), grad + self.thresholds * signs
            while True:
                newton = -self._precondition(face, slope)
                if not (backward := entering & face & (newton * signs < 0)).any():
                    break
                face &= ~backward
            # Pinning every entry that crosses 0 changes the face in bulk, and usually descends.
            step = newton
            while (crossing := penalized & face & ((at + step) * signs < 0)).any():
                face &= ~crossing
                step = np.where(face, 0, -at)
                step -= self._precondition(face, slope + times(step))
            change = times(step)
            if step is not newton and self.rise(point, step, change) >= 0:
                point = self._search(point, newton, times(newton))
                continue
            point = point.moved(step, change)
            if np.all((np.abs(point.grad) - self.thresholds <= self.goal)[~face]):
                break
        return point.at

    def _descend(
        self, point: Point, known: tuple[Vector, Vector] | None, patience: int, most_products: int
    ) -> Point:
        """Conjugate gradients on the face of `point`, for as long as that face looks right.

        `known` is a direction in the face and its product. A hard problem gets more `patience`,
        because each restart forgets what the iterations have learned.
        """
        signs = np.sign(point.at)
        face, pull = (self.thresholds == 0) | (signs != 0), self.thresholds * signs
        last, stop = None, self.products + patience
        while self.products < most_products:
            slope = np.where(face, point.grad + pull, 0)
            if np.all(np.abs(slope) <= self.goal):
                break
            if known is not None:
                (search, change), known = known, None
                if slope @ search > 0:
                    search, change = -search, -change
            else:
                if self.products >= stop and last and self._misfit(point, signs) > slope @ slope:
                    break
                search = -self._precondition(face, slope)
                if last is not None:
                    search -= (search @ last[1]) / (last[0] @ last[1]) * last[0]
                change = self._times(search)
            if self._is_flat(search, change):
                return self._search(point, search, change)
            length = -float(slope @ search) / float(search @ change)
            if self.rise(point, length * search, length * change) > 0:
                return self._search(point, search, change)
            point, last = point.moved(search, change, length), (search, change)
        return point

    def _misfit(self, point: Point, signs: Vector) -> float:
        """The square of what the face leaves out: entries that should enter, and that crossed 0."""
        entering = np.maximum(np.abs(point.grad) - self.thresholds, 0) * (signs == 0)
        crossed = np.clip(-signs * point.at, 0, 2 * self.thresholds)
        return float(entering @ entering + crossed @ crossed)

    def _search(self, point: Point, step: Vector, change: Vector) -> Point:
        """The exact minimum along `step`. The slope rises steadily, and jumps at each kink."""
        at, thresholds = point.at, self.thresholds
        slope = (point.grad + thresholds * np.sign(np.where(at == 0, step, at))) @ step
        flat = self._is_flat(step, change)
        curvature = 0.0 if flat else step @ change
        if flat and step @ change < -np.sqrt(self.eps) * self.preconditioner.top * (step @ step):
            raise NoMinimum(step)
        noise = self.goal @ np.abs(step) if flat else 0
        if slope >= -noise:
            return point
        crossing = np.flatnonzero((at * step < 0) & (thresholds > 0))
        crossing = crossing[np.argsort(-at[crossing] / step[crossing])]
        kinks = -at[crossing] / step[crossing]
        slopes = slope + np.cumsum([0, *(2 * thresholds[crossing] * np.abs(step[crossing]))])
        passed = int(np.sum(slopes[1:] + curvature * kinks < -noise))
        length = np.inf if flat else -slopes[passed] / curvature
        length = min(length, kinks[passed] if passed < len(kinks) else np.inf)
        if np.isinf(length):
            raise NoMinimum(step)
        point = point.moved(step, change, length)
        point.at[crossing[np.abs(kinks - length) <= 1e3 * self.eps * length]] = 0
        return point
