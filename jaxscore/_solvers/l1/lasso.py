"""Minimise a quadratic plus Σ thresholdᵢ |uᵢ|, given only products with its Hessian.

Two moves alternate. Solving the same problem for the preconditioner settles which entries are 0
and the signs of the rest: a face. Conjugate gradients then minimise over that face.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._core.types import Vector
from ..newton import NoConvergence
from ..outcome import Cause
from ..products import Mask, Move, NotPositive, Operator, conjugate_gradients
from .preconditioners import Preconditioner

# Choosing a face takes no product. Still it may cycle, and the next round corrects a poor one.
_MOST_PIVOTS = 30
# Looking for a ray of descent takes this many products, so it waits until the point has grown so.
_RAY_PRODUCTS, SUSPECT_GROWTH = 300, 3


def subgradient(at: Vector, grad: Vector, thresholds: Vector) -> Vector:
    """The least subgradient, which is 0 exactly where the KKT conditions hold."""
    return grad + np.where(
        at == 0, np.clip(-grad, -thresholds, thresholds), thresholds * np.sign(at)
    )


class Position(NamedTuple):
    """`grad` is that of the quadratic alone."""

    at: Vector
    grad: Vector

    def moved(self, move: Move) -> "Position":
        return Position(self.at + move.step, self.grad + move.change)


class NoMinimum(NoConvergence):
    """The objective falls without limit along `ray`."""

    def __init__(self, ray: Vector):
        super().__init__(Cause.UNBOUNDED, ray)


@dataclasses.dataclass
class Lasso:
    """One such problem, with `damping` added to the Hessian's diagonal.

    It is solved once each entry of the subgradient is within `goal`. `products` counts the work.
    """

    product: Operator
    preconditioner: Preconditioner
    thresholds: Vector
    goal: Vector
    damping: float
    eps: float
    products: int = 0

    def minimise(self, point: Position, most_products: int) -> Position:
        """The minimum, or the lowest point that the budget reaches."""
        rounds, reach = 0, np.linalg.norm(point.at)
        while self.products < most_products and not self._is_solved(point):
            step = self._predict(point) - point.at
            if not step.any():
                break
            move, known = Move(step, self._times(step)), None
            if self._is_flat(move) or self.rise(point, move) >= 0:
                point = self._search(point, move)
            else:
                stayed = np.all((point.at * (point.at + step) > 0)[point.at * self.thresholds != 0])
                point, known = point.moved(move), move if stayed else None
            point = self._descend(point, known, rounds // 2, most_products)
            rounds, length = rounds + 1, np.linalg.norm(point.at)
            if rounds >= 4 and not self.damping and length > SUSPECT_GROWTH * reach:
                point, reach = self._follow_flat_part(point), length
        return point

    def downward_direction(self, face: Mask, most_products: int) -> Vector | None:
        """A direction of negative curvature in `face`, if there is one.

        Conjugate gradients cannot shrink a residual's part along one without coming upon it.
        """
        probe = np.where(face, np.random.default_rng(0).normal(size=len(face)), 0)
        residual = self._times(probe)
        # A random residual has 1/size of its square in each direction. This is 1% of that part.
        goal = 1e-4 * residual @ self._precondition(face, residual) / len(face)
        moves = self._moves(face, residual)
        try:
            while self.products < most_products:
                if not residual @ self._precondition(face, residual) > goal:
                    break
                _, residual = next(moves)
        except NotPositive as end:
            return end.move.step if end.curves_down else None
        return None

    def _follow_flat_part(self, point: Position) -> Position:
        """Search along the part of `point` that is in the Hessian's null space.

        Iterates with no minimum to find drift that way, but too slowly to prove it themselves.
        """
        zeros, length = np.zeros_like(point.at), np.linalg.norm(point.at)
        plain = dataclasses.replace(self, thresholds=zeros, products=0)
        plain.goal = zeros + self.eps**0.7 * length
        try:
            flat = plain._descend(
                Position(point.at, self._times(point.at)), None, 0, _RAY_PRODUCTS
            ).at
        except NoMinimum:
            return point
        move = Move(flat, self._times(flat))
        if np.linalg.norm(flat) < length / 10 or not self._is_flat(move):
            return point
        return self._search(point, move)

    def _moves(
        self, face: Mask, residual: Vector, first: Move | None = None
    ) -> Iterator[tuple[Move, Vector]]:
        on_face, top = functools.partial(self._precondition, face), self.preconditioner.top
        return conjugate_gradients(self._times, residual, self.eps, on_face, top, first)

    def _times(self, vector: Vector) -> Vector:
        self.products += 1
        return self.product(vector) + self.damping * vector

    def _precondition(self, face: Mask, vector: Vector) -> Vector:
        return self.preconditioner.solve(face, vector, self.damping)

    def _is_solved(self, point: Position) -> bool:
        return bool(np.all(np.abs(subgradient(*point, self.thresholds)) <= self.goal))

    def _is_flat(self, move: Move) -> bool:
        return not move.curves_up(self.eps, self.preconditioner.top)

    def rise(self, point: Position, move: Move) -> float:
        """The change in the objective."""
        # Differencing |u| only where the sign changes keeps the digits of a small step.
        (step, change), signs, end = move, np.sign(point.at), point.at + move.step
        crossings = self.thresholds @ (np.abs(end) - signs * end)
        return float((point.grad + self.thresholds * signs + change / 2) @ step + crossings)

    def _predict(self, point: Position) -> Vector:
        """The minimum if the preconditioner were the Hessian, by an active-set method."""
        penalized = self.thresholds > 0

        def modelled(step: Vector) -> Move:
            return Move(step, self.preconditioner.times(step) + self.damping * step)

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
                step -= self._precondition(face, slope + modelled(step).change)
            move = modelled(step)
            if step is not newton and self.rise(point, move) >= 0:
                point = self._search(point, modelled(newton))
                continue
            point = point.moved(move)
            if np.all((np.abs(point.grad) - self.thresholds <= self.goal)[~face]):
                break
        return point.at

    def _descend(self, point: Position, known: Move | None, patience: int, most: int) -> Position:
        """Conjugate gradients on the face of `point`, for as long as that face looks right.

        `known` lies in the face. A hard problem gets more `patience`, because each restart
        forgets what the iterations have learned.
        """
        signs, stop = np.sign(point.at), self.products + patience
        face = (self.thresholds == 0) | (signs != 0)
        residual = np.where(face, -point.grad - self.thresholds * signs, 0)
        moves = self._moves(face, residual, known)
        try:
            while self.products < most and not np.all(np.abs(residual) <= self.goal):
                move, residual = next(moves)
                if self.rise(point, move) > 0:
                    return self._search(point, move)
                point, residual = point.moved(move), np.where(face, residual, 0)
                if self.products >= stop and self._misfit(point, signs) > residual @ residual:
                    break
        except NotPositive as end:
            return self._search(point, end.move)
        return point

    def _misfit(self, point: Position, signs: Vector) -> float:
        """The square of what the face leaves out: entries that should enter, and that crossed 0."""
        entering = np.maximum(np.abs(point.grad) - self.thresholds, 0) * (signs == 0)
        crossed = np.clip(-signs * point.at, 0, 2 * self.thresholds)
        return float(entering @ entering + crossed @ crossed)

    def _search(self, point: Position, move: Move) -> Position:
        """The exact minimum along `move`. The slope rises steadily, and jumps at each kink."""
        at, step, thresholds = point.at, move.step, self.thresholds
        slope = (point.grad + thresholds * np.sign(np.where(at == 0, step, at))) @ step
        flat = self._is_flat(move)
        curvature = 0.0 if flat else step @ move.change
        if flat and move.curves_down(self.eps, self.preconditioner.top):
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
        point = point.moved(move.times(length))
        point.at[crossing[np.abs(kinks - length) <= 1e3 * self.eps * length]] = 0
        return point
