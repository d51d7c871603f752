"""Minimise the objective plus Σ over groups of ‖thresholds × θ‖ by damped proximal Newton steps."""

from typing import ClassVar, NamedTuple

import numpy as np

from ..._core.types import Iterate, Vector
from ..._core.warnings import warn
from ..curvature import FEW_PARAMETERS, PRODUCTS_PER_STEP, DenseCurvature, IterativeCurvature
from ..function import SmoothFunction
from ..newton import STALLS, Assessment, Newton, NoConvergence
from ..outcome import Cause
from ..products import Mask, Move, dense_matrix, rescaled, restricted
from .group_lasso import GroupLasso
from .groups import Groups
from .lasso import Lasso, NoMinimum, Position, subgradient
from .preconditioners import DensePreconditioner, LowRankPreconditioner, Preconditioner

# A threshold that no gradient reaches. Infinity would give NaN when multiplied by 0.
PROHIBITIVE = 1e100

# Up to the first size the Hessian is formed at every step. Up to the second it is formed if
# conjugate gradients prove slow. Beyond that, factoring it would be slower still.
_TINY, _MOST_FOR_DENSE = 12, 2000
# The damping that a rejected step begins with, where the Hessian's diagonal is near 1.
_LEAST_DAMPING = 1e-3


class Solution(NamedTuple):
    """Where one solve ended. With a `cause` of failure, that is the last good point."""

    iterate: Iterate
    cause: Cause | None = None
    message: str = ""


def penalized_value(iterate: Iterate, thresholds: Vector, groups: Groups) -> float:
    return iterate.value + groups.penalty(iterate.at, thresholds)


class ProximalNewton(Newton):
    """Solves for one set of thresholds after another, keeping what it knows of the curvature.

    Tolerances are set in the preconditioner's variables, so the parameters' units do not matter.
    """

    _MESSAGES: ClassVar = {
        Cause.UNBOUNDED: "the objective falls without limit along {names}, so it has no minimum "
        "that this precision can find. Use larger strengths or penalise more parameters, and look "
        "for too few rows, constant or duplicated columns, or data far from 0 for their spread",
        Cause.NOT_FINITE: "the score's Hessian in the parameters is not finite. Rescale the data, "
        "and keep the model smooth in its parameters, at 0 too",
        Cause.NO_DESCENT: "no step in {names} lowers the objective and keeps the log-density "
        "finite. Keep the parameters valid by construction, with `exp` for a positive one, and "
        "the model smooth in them",
        Cause.STALLED: "the objective has stopped changing but {names} has not. Its best value "
        "may be infinite, or the density flat at the data: penalise or freeze it, start nearer "
        "the data, or centre and scale them",
        Cause.OUT_OF_STEPS: "it was still moving after {steps}. Raise `max_steps`, centre and "
        "scale the data, or start nearer to them. With few rows or a flexible model there may be "
        "no minimum: use larger strengths",
    }
    # Damped and inexact steps make slower progress than Newton's own.
    _MOST_STALLS: ClassVar = 2 * STALLS
    _preconditioner: Preconditioner

    def __init__(self, objective: SmoothFunction, groups: Groups, max_steps: int | None):
        super().__init__(objective)
        self._groups = groups
        self._max_steps = max_steps or (20 if self._quadratic else 200)
        self._is_dense, self._known_at = self._size <= FEW_PARAMETERS, None
        # Products in all, those spent on the preconditioner, and since for want of a better one.
        self._products, self._cost, self._waste = 0, 0, 0.0

    @np.errstate(all="ignore")  # Every overflow and NaN is looked at here.
    def solve(self, start: Iterate, thresholds: Vector) -> Solution:
        self._thresholds, self._first_value, self._damping = thresholds, start.value, 0.0
        self._restart(start)
        try:
            self._iterate(self._max_steps)
        except NoConvergence as failure:
            end = start if failure.cause is Cause.UNBOUNDED else self._current
            return Solution(end, failure.cause, self._message(failure, self._max_steps))
        return Solution(self._current)

    def warn_if_undetermined(self, iterate: Iterate, block: Mask) -> None:
        """Name the entries of `block` that can change, together, while the objective does not."""
        if not (size := len(places := np.flatnonzero(block))):
            return
        self._current, product = iterate, restricted(self._product, self._size, places)
        if self._is_dense or size <= _TINY:
            curvature = DenseCurvature(dense_matrix(product, size), self._eps, not self._quadratic)
        else:
            curvature = IterativeCurvature(product, size, self._eps)
        if len(loose := places[curvature.undetermined()]):
            warn(
                f"The data do not determine {self._objective.describe(loose)}: other "
                "values score just as well. A constant term or a redundant parameter can be "
                "removed, `frozen` or `penalized`."
            )

    def _restart(self, start: Iterate) -> None:
        self._current, self._slides = start, 0
        self._gain, self._sizes = np.inf, np.full(self._size, np.inf)

    def _assess(self) -> Assessment:
        self._update_preconditioner()
        residual, sizes = self._residual(), self._sizes
        # A small gradient is not enough, since it also shrinks on the way to infinity. And the
        # first point may be an extrapolation, whose gradient nobody has computed.
        settled = sizes.max() < (np.inf if self._quadratic else max(1e-4, self._eps**0.4))
        is_exact = settled and bool(np.all(residual <= self._tolerance()))
        is_close = settled and residual.max() <= np.sqrt(self._eps * self._magnitude())
        is_sliding = self._slides >= STALLS
        return Assessment(residual.max(), self._gain, sizes, is_exact, is_close, is_sliding)

    def _step(self, state: Assessment, taken: int) -> None:
        before, self._gain = self._current.at, self._damped_step(state.error)
        self._sizes = self._relative_sizes(self._current.at - before, self._value_scale())
        # Steps that gain next to nothing, and yet stay long, are on their way to infinity.
        is_idle = self._gain <= self._eps**0.7 * self._value_scale() and not self._quadratic
        is_long = self._sizes.max() > max(1e-3, 0.85 * state.sizes.max())
        self._slides = self._slides + 1 if is_idle and is_long else 0

    def _damped_step(self, error: float) -> float:
        """Move to the minimum of the quadratic model, damped until it lowers the objective."""
        current, scale, thresholds = self._current, self._scale, self._thresholds
        start, goal = Position(current.at * scale, current.grad / scale), self._tolerance() / 2
        if not self._quadratic:
            # Far from the minimum the model is poor, so it is solved only roughly.
            forcing = min(0.1, error / np.sqrt(self._value_scale())) * error
            goal = np.maximum(np.minimum(goal, error / 10), max(forcing, self._noise() / 2))
        for _ in range(40):
            lasso = self._lasso(goal, self._damping)
            try:
                end = lasso.minimise(start, PRODUCTS_PER_STEP)
            except NoMinimum:
                if self._quadratic:
                    raise
                self._damping = max(4 * self._damping, _LEAST_DAMPING)
                continue
            move = Move(end.at - start.at, end.grad - start.grad)
            self._note_effort(lasso.products, move)
            # At the very strength where an entry leaves 0, rounding would decide if it had.
            is_kept = (thresholds == 0) | self._groups.any(~(np.abs(end.at) < goal / 100))
            at = np.where(is_kept, end.at / scale, 0)
            promised, trial = -lasso.rise(start, move), self._objective.evaluate(at)
            gain = self._value(current) - self._value(trial)
            gain += self._rounding()
            if trial.is_finite() and (self._quadratic or gain > 1e-3 * promised):
                if gain > promised / 2:
                    self._damping = self._damping / 10 if self._damping > 1e-8 else 0.0
                self._current = trial
                return promised
            self._damping = max(8 * self._damping, _LEAST_DAMPING)
        raise NoConvergence(Cause.NO_DESCENT, self._residual())

    def _leave_saddle(self) -> bool:
        current, thresholds = self._current, self._thresholds
        if self._quadratic:
            self._check_digits()
            if not self._is_dense:
                return False  # Products are dear, and the steps have met no downward curve.
        face = (thresholds == 0) | self._groups.any(current.at != 0)
        if (down := self._lasso(np.zeros(self._size), 0.0).downward_direction(face, 50)) is None:
            return False
        if self._quadratic:
            raise NoMinimum(down)
        step = down / self._scale * np.sqrt(self._value_scale() or 1) / np.linalg.norm(down)
        ceiling = self._value(current) - self._rounding()
        for shrinkage in range(12):
            trial = self._objective.evaluate(current.at + step / (-3) ** shrinkage)
            if trial.is_finite() and self._value(trial) < ceiling:
                self._restart(trial)
                return True
        return False

    def _check_digits(self) -> None:
        """A solution that lies far along a nearly flat direction is mostly rounding."""
        at, scaled = self._current.at, self._current.at * self._scale
        if scaled @ scaled <= self._eps**-0.4 * abs(self._current.value):
            return
        error = float(self._eps * (scaled @ scaled) / abs(at @ self._product(at)))
        if error > 1e-2:  # Under two digits, it cannot be told from a ray that has no minimum.
            raise NoMinimum(scaled)
        for message in self._rounding_warnings(scaled, error):
            warn(message)

    def _lasso(self, goal: Vector, damping: float) -> Lasso:
        product, thresholds = rescaled(self._product, self._scale), self._thresholds / self._scale
        problem = product, self._preconditioner, thresholds, goal, damping, self._eps
        if self._groups.are_single:
            return Lasso(*problem)
        return GroupLasso(*problem, groups=self._groups)

    def _value(self, iterate: Iterate) -> float:
        return penalized_value(iterate, self._thresholds, self._groups)

    def _product(self, direction: Vector) -> Vector:
        at, _, grad = self._current
        is_known = self._known_at is not None and (self._quadratic or at is self._known_at)
        if is_known and isinstance(self._preconditioner, DensePreconditioner):
            return self._preconditioner.hessian @ direction
        self._products += 1
        if not np.isfinite(change := self._objective.hessian_product(at, direction, grad)).all():
            raise NoConvergence(Cause.NOT_FINITE, direction)
        return change

    def _update_preconditioner(self) -> None:
        """Build another once the present one has wasted as much as that would cost."""
        upgrade = not self._is_dense and self._size <= min(self._waste, _MOST_FOR_DENSE)
        stale = not self._quadratic and (self._size <= _TINY or self._waste >= self._cost)
        if self._known_at is None or upgrade or stale:
            before, self._known_at, self._is_dense = self._products, None, self._is_dense or upgrade
            kind = DensePreconditioner if self._is_dense else LowRankPreconditioner
            self._preconditioner = kind(self._product, self._size, self._eps)
            self._scale, self._diagonal = self._preconditioner.scale, self._preconditioner.scale**2
            self._known_at, self._cost, self._waste = self._current.at, self._products - before, 0.0

    def _note_effort(self, products: int, move: Move) -> None:
        """A fresh preconditioner would need 4 products, or 30, and judge the curvature fairly."""
        self._waste += max(products - (4 if self._is_dense else 30), 0)
        expected = move.step @ (self._preconditioner.times(move.step) + self._damping * move.step)
        if not self._quadratic and not expected / 30 <= move.step @ move.change <= expected * 30:
            self._waste += self._cost / 2

    def _residual(self) -> Vector:
        at, _, grad = self._current
        least = subgradient if self._groups.are_single else self._groups.subgradient
        return np.abs(least(at, grad, self._thresholds)) / self._scale

    def _value_scale(self) -> float:
        return max(abs(self._current.value), abs(self._first_value))

    def _noise(self) -> float:
        return 10 * self._eps * np.sqrt(self._magnitude() * self._preconditioner.top)

    def _tolerance(self) -> Vector:
        """A small share of each entry's threshold, or of the least one if it has none."""
        thresholds = self._thresholds / self._scale
        ordinary = (self._thresholds > 0) & (self._thresholds < PROHIBITIVE)
        levels = np.where(ordinary, thresholds, thresholds[ordinary].min(initial=np.inf))
        levels = np.minimum(levels, np.sqrt(self._magnitude()) / 10) * ordinary.any()
        # With many parameters, each further digit costs passes over the rows.
        return self._noise() + (1e-9 if self._size <= FEW_PARAMETERS else 1e-6) * levels
