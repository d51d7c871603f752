"""Minimise the objective plus Σ thresholdᵢ |θᵢ| by damped proximal Newton steps."""

import dataclasses

import numpy as np

from ..._scoring.lean_derivatives import Derivatives
from ..._scoring.objective import Iterate
from ..._types import Vector
from ..._warnings import warn
from ..curvature import DenseCurvature, IterativeCurvature
from .lasso import Lasso, NoMinimum, Point, subgradient
from .preconditioners import Dense, LowRank, Mask, Preconditioner

# A threshold that no gradient reaches. Infinity would give NaN when multiplied by 0.
PROHIBITIVE = 1e100

# The Hessian is formed at every step, once, or only if conjugate gradients prove slow.
_TINY, _FEW, _MOST_FOR_DENSE = 12, 500, 2000
_PRODUCTS_PER_STEP = 500


@dataclasses.dataclass(frozen=True)
class Solution:
    """Where one solve ended. With a `failure`, that is the last good point."""

    iterate: Iterate
    failure: str = ""
    is_unbounded: bool = False


class _Failure(Exception):
    pass


def penalized_value(iterate: Iterate, thresholds: Vector) -> float:
    return float(iterate.value + thresholds @ np.abs(iterate.at))


class ProximalNewton:
    """Solves for one set of thresholds after another, keeping what it knows of the curvature.

    Tolerances are set in the preconditioner's variables, so the parameters' units do not matter.
    """

    def __init__(self, derivatives: Derivatives, max_steps: int | None):
        self._derivatives, objective = derivatives, derivatives.objective
        self._eps, self._size = objective.eps, len(objective.start)
        self._quadratic = objective.is_quadratic
        self._max_steps = max_steps or (20 if self._quadratic else 200)
        self._describe = objective.problem.parameters.describe
        self._known: Preconditioner | None = None
        self._known_at: Vector | None = None
        # Products spent on the preconditioner, and since then for want of a better one.
        self._cost, self._waste = 0, 0.0
        self._products = 0

    def solve(self, start: Iterate, thresholds: Vector) -> Solution:
        self._current, self._thresholds = start, thresholds
        self._first_value, self._damping = start.value, 0.0
        try:
            # Every overflow and NaN is looked at here.
            with np.errstate(all="ignore"):
                self._iterate()
        except _Failure as failure:
            return Solution(self._current, str(failure))
        except NoMinimum as found:
            return Solution(
                start,
                f"the objective falls without limit along {self._largest(found.ray)}, so it has no "
                "minimum that this precision can find. Use larger strengths or penalise more "
                "parameters, and look for too few rows, constant or duplicated columns, or data "
                "far from 0 for their spread",
                is_unbounded=True,
            )
        return Solution(self._current)

    def undetermined(self, iterate: Iterate, block: Mask) -> np.ndarray:
        """The entries of `block` that can change, together, while the objective does not."""
        self._current, at, places = iterate, iterate.at, np.flatnonzero(block)

        def product(part: Vector) -> Vector:
            whole = np.zeros_like(at)
            whole[places] = part
            return self._product(whole)[places]

        if not len(places):
            return places
        if isinstance(self._known, LowRank) and len(places) > _TINY:
            curvature = IterativeCurvature(product, at[places], self._eps, _PRODUCTS_PER_STEP)
        else:
            columns = np.stack([product(unit) for unit in np.eye(len(places))])
            curvature = DenseCurvature((columns + columns.T) / 2, self._eps, not self._quadratic)
        return places[curvature.undetermined()]

    def _iterate(self) -> None:
        sizes, least, stalls, slides = np.full(self._size, np.inf), np.inf, 0, 0
        for taken in range(self._max_steps + 1):
            self._update_preconditioner()
            residual, tolerance = np.abs(self._residual()), self._tolerance()
            # A small gradient is not enough, since it also shrinks on the way to infinity. And
            # the first point may be an extrapolation, whose gradient nobody has computed.
            settled = taken and (self._quadratic or sizes.max() <= max(1e-4, self._eps**0.4))
            rounded = stalls >= 3 and residual.max() <= np.sqrt(self._eps * self._magnitude())
            if settled and (rounded or np.all(residual <= tolerance)):
                if self._confirm_minimum():
                    return
                sizes, least, stalls = np.full(self._size, np.inf), np.inf, 0
                continue
            if slides >= 3 or stalls >= 6:
                raise _Failure(
                    f"the objective has stopped changing but {self._largest(sizes)} has not. Its "
                    "best value may be infinite, or the density flat at the data: penalise or "
                    "freeze it, start nearer the data, or centre and scale them"
                )
            if taken == self._max_steps:
                break
            before, earlier = self._current, sizes.max()
            gain = self._step(residual, tolerance)
            sizes = self._relative_sizes(self._current.at - before.at)
            unseen = gain <= 100 * self._eps * self._magnitude()
            stalls = stalls + 1 if unseen and residual.max() >= least / 2 else 0
            least = min(least, residual.max())
            sliding = gain <= self._eps**0.7 * self._value_scale() and not self._quadratic
            slides = slides + 1 if sliding and sizes.max() > max(1e-3, 0.85 * earlier) else 0
        raise _Failure(
            f"it was still moving after {self._max_steps} step{'s' * (self._max_steps > 1)}. Raise "
            "`max_steps`, centre and scale the data, or start nearer to them. With few rows or a "
            "flexible model there may be no minimum: use larger strengths"
        )

    def _step(self, residual: Vector, tolerance: Vector) -> float:
        """Move to the minimum of the quadratic model, damped until it lowers the objective."""
        current, scale, thresholds = self._current, self._scale, self._thresholds
        start, goal = Point(current.at * scale, current.grad / scale), tolerance / 2
        if not self._quadratic:
            forcing = min(0.1, residual.max() / np.sqrt(self._value_scale())) * residual.max()
            goal = np.maximum(
                np.minimum(goal, residual.max() / 10), max(forcing, self._noise() / 2)
            )
        for _ in range(40):
            lasso = self._lasso(goal, self._damping)
            try:
                end = lasso.minimise(start, _PRODUCTS_PER_STEP)
            except NoMinimum:
                if self._quadratic:
                    raise
                self._damping = max(4 * self._damping, 1e-3)
                continue
            self._note_effort(lasso.products, end.at - start.at, end.grad - start.grad)
            # At the very strength where an entry leaves 0, rounding would decide if it had.
            at = np.where((thresholds > 0) & (np.abs(end.at) < goal / 100), 0, end.at / scale)
            promised = -lasso.rise(start, end.at - start.at, end.grad - start.grad)
            trial = self._derivatives.evaluate(at)
            gain = penalized_value(current, thresholds) - penalized_value(trial, thresholds)
            rounding = 100 * self._eps * self._magnitude()
            if trial.is_finite() and (self._quadratic or gain > 1e-3 * promised - rounding):
                if gain > promised / 2 - rounding:
                    self._damping = self._damping / 10 if self._damping > 1e-8 else 0.0
                self._current = trial
                return promised
            self._damping = max(8 * self._damping, 1e-3)
        raise _Failure(
            f"no step in {self._largest(residual)} lowers the objective and keeps the log-density "
            "finite. Keep the parameters valid by construction, with `exp` for a positive one, "
            "and the model smooth in them"
        )

    def _confirm_minimum(self) -> bool:
        """Whether a point that meets the KKT conditions is a minimum. If not, move off it."""
        current, scale = self._current, self._scale
        if self._quadratic:
            self._check_digits()
            if isinstance(self._known, LowRank):
                return True
        face = (self._thresholds == 0) | (current.at != 0)
        down = self._lasso(np.zeros(self._size), 0.0).downward_direction(face, 50)
        if down is None:
            return True
        if self._quadratic:
            raise NoMinimum(down)
        step = down / scale * np.sqrt(self._value_scale() or 1) / np.linalg.norm(down)
        ceiling = penalized_value(current, self._thresholds) - 100 * self._eps * self._magnitude()
        for shrinkage in range(12):
            trial = self._derivatives.evaluate(current.at + step / (-3) ** shrinkage)
            if trial.is_finite() and penalized_value(trial, self._thresholds) < ceiling:
                self._current = trial
                return False
        return True

    def _check_digits(self) -> None:
        """A solution that lies far along a nearly flat direction is mostly rounding."""
        at, scaled = self._current.at, self._current.at * self._scale
        if scaled @ scaled <= self._eps**-0.4 * abs(self._current.value):
            return
        error = self._eps * (scaled @ scaled) / abs(at @ self._product(at))
        if error > 1e-2:
            raise NoMinimum(scaled)
        if error > self._eps ** (1 / 3):
            warn(
                f"Rounding leaves {self._largest(scaled)} with only about {int(-np.log10(error))} "
                "correct digits. Centre and scale the data."
            )

    def _lasso(self, goal: Vector, damping: float) -> Lasso:
        scale = self._scale

        def product(direction: Vector) -> Vector:
            return self._product(direction / scale) / scale

        thresholds = self._thresholds / scale
        return Lasso(product, self._preconditioner, thresholds, goal, damping, self._eps)

    def _product(self, direction: Vector) -> Vector:
        at = self._current.at
        if isinstance(self._known, Dense) and (self._quadratic or at is self._known_at):
            return self._known.hessian @ direction
        self._products += 1
        change = self._derivatives.product(self._current, direction)
        if not np.isfinite(change).all():
            raise _Failure(
                "the score's Hessian in the parameters is not finite. Rescale the data, and keep "
                "the model smooth in its parameters, at 0 too"
            )
        return change

    def _update_preconditioner(self) -> None:
        """Build another once the present one has wasted as much as that would cost."""
        slow = isinstance(self._known, LowRank) and self._waste >= self._size
        dense = self._size <= _FEW or isinstance(self._known, Dense)
        upgrade = slow and self._size <= _MOST_FOR_DENSE
        stale = not self._quadratic and (self._size <= _TINY or self._waste >= self._cost)
        if self._known is None or upgrade or stale:
            at, before, self._known = self._current.at, self._products, None
            kind = Dense if dense or upgrade else LowRank
            self._known = kind(self._product, self._size, self._eps)
            self._known_at, self._cost, self._waste = at, self._products - before, 0.0

    def _note_effort(self, products: int, step: Vector, change: Vector) -> None:
        self._waste += max(products - (4 if isinstance(self._known, Dense) else 30), 0)
        expected = step @ (self._preconditioner.times(step) + self._damping * step)
        if not self._quadratic and not expected / 30 <= step @ change <= expected * 30:
            self._waste += self._cost / 2

    @property
    def _preconditioner(self) -> Preconditioner:
        assert self._known is not None
        return self._known

    @property
    def _scale(self) -> Vector:
        return self._preconditioner.scale

    def _residual(self) -> Vector:
        return subgradient(self._current.at, self._current.grad, self._thresholds) / self._scale

    def _value_scale(self) -> float:
        return max(abs(self._current.value), abs(self._first_value))

    def _magnitude(self) -> float:
        """The size of the terms that add up to the objective. They may be far larger than it is."""
        return abs(self._current.value) + float(np.sum((self._current.at * self._scale) ** 2))

    def _noise(self) -> float:
        return 10 * self._eps * np.sqrt(self._magnitude() * self._preconditioner.top)

    def _tolerance(self) -> Vector:
        """A small share of each entry's threshold, or of the least one if it has none."""
        thresholds = self._thresholds / self._scale
        ordinary = (self._thresholds > 0) & (self._thresholds < PROHIBITIVE)
        levels = np.where(ordinary, thresholds, thresholds[ordinary].min(initial=np.inf))
        levels = np.minimum(levels, np.sqrt(self._magnitude()) / 10) * ordinary.any()
        return self._noise() + (1e-9 if self._size <= _FEW else 1e-6) * levels

    def _relative_sizes(self, step: Vector) -> Vector:
        """Each entry of `step` against its parameter or, for one near 0, against its own scale."""
        at = np.abs(self._current.at)
        own = np.minimum(np.sqrt(self._value_scale()) / self._scale, max(at.max(), 1))
        return np.abs(step) / (at + own + np.finfo(float).tiny)

    def _largest(self, sizes: Vector) -> str:
        return self._describe(np.flatnonzero(~(np.abs(sizes) < np.abs(sizes).max() / 3)))
