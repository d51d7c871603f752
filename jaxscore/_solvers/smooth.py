"""Newton's method for a smooth objective, and the linear solve that it is for a quadratic."""

from typing import ClassVar, NamedTuple

import numpy as np

from .._core.types import Iterate, Vector
from .blockwise import sweep
from .curvature import (
    FEW_PARAMETERS,
    Curvature,
    DenseCurvature,
    Direction,
    curvature_at,
    dense_curvature,
)
from .function import SmoothFunction, halving_search, keeps_falling
from .newton import Assessment, Newton, NoConvergence, Stalls
from .outcome import Cause, Outcome, Status
from .solver import DescentSolver, Step

# A sweep costs as much as a Newton step, and helps only those that crawl.
_STEPS_PER_SWEEP = 4
# A merely redundant parameter has no reason to grow to this many times its start.
_HUGE = 1e3
# If another has shrunk to this share of its start, the two may be running off together.
_VANISHED = 1e-8


class _State(NamedTuple):
    """The parameters, and the fields of `Stalls`."""

    at: Vector
    first: int
    smallest: float
    stalls: int


class NewtonSolver(Newton, DescentSolver[_State]):
    """It takes at most `most` steps, and proves that it ends at a minimum or says why not.

    `start` is where the whole run began, from which it judges what has run off.
    """

    name = "Newton's method"
    _MESSAGES: ClassVar = {
        Cause.UNBOUNDED: "the score falls without limit along {names}, which the data do not "
        "determine in this precision. Look for constant or duplicated columns, too few rows, or "
        "data far from 0 for their spread, which need centring; or add a `penalty`",
        Cause.NO_ESTIMATE: "there is no finite estimate: the score keeps falling as {names} runs "
        "off to infinity, as it does when variables always agree or a value never occurs. Add a "
        "`penalty`, such as a small sum of squares",
        Cause.LEVEL: "the score has levelled off with no minimum, where {names} no longer "
        "matters. Start nearer the data, or add a `penalty`",
        Cause.NOT_FINITE: "the score's second derivative in {names} is not finite. The data may "
        "not determine it, or the model has no such derivative there: add a `penalty`, or start "
        "elsewhere",
        Cause.CONSTANT: "the score does not depend on the parameters here. Either they only set "
        "the normalising constant, or the density is flat at the data: start nearer to it",
        Cause.NO_DESCENT: "no step in {names} lowers the score and keeps the log-density finite. "
        "Keep the parameters valid by construction, with `exp` for a positive one, or start "
        "nearer the data. A neural network, or a penalty with kinks, needs an `optimizer`",
        Cause.STALLED: "the score has stopped changing but {names} has not. There may be no "
        "finite estimate, or it is lost in rounding: add a `penalty`, or centre and scale the data",
    }

    def __init__(self, objective: SmoothFunction, start: Iterate, most: int):
        super().__init__(objective)
        self._start, self._most, self._few = start, most, self._size <= FEW_PARAMETERS
        # A step this small, relative to the parameters, ends the search. The loose bound applies
        # when rounding keeps the steps from shrinking further.
        self._tight, self._loose = self._eps ** (2 / 3), max(1e-3, self._eps ** (1 / 3))
        self._direction = Direction(np.zeros(self._size))
        self._curvature: Curvature | None = None

    def init(self, at: Vector) -> _State:
        return _State(at, *Stalls())

    def step(self, state: _State, taken: int, most: int) -> Step:
        self._current, counts = self._objective.evaluate(state.at), Stalls(*state[1:])
        try:
            found = self._iteration(counts, min(self._most, counts.first + most))
            if isinstance(found, Assessment):
                return Step(state, outcome=self._converged(found))
        except NoConvergence as failure:
            return Step(state, outcome=self._failed(failure, taken))
        return Step(_State(self._current.at, *found), [self._current.value])

    def _assess(self) -> Assessment:
        at, _, grad = self._current
        if not (self._quadratic and self._curvature):
            self._curvature = curvature_at(self._objective, at)
        if self._curvature is None:
            raise NoConvergence(Cause.NOT_FINITE, self._without_curvature(at))
        self._diagonal = self._curvature.diagonal
        self._direction = self._curvature.solve(grad, at, self._magnitude())
        step, escape, is_accurate = self._direction
        if escape is not None and self._quadratic:
            raise NoConvergence(Cause.UNBOUNDED, escape)
        sizes = self._relative_sizes(step, self._magnitude())
        is_exact = escape is None and is_accurate and sizes.max() <= self._tight
        is_close = escape is None and (is_accurate or self._few) and sizes.max() <= self._loose
        return Assessment(sizes.max(), float(-grad @ step), sizes, is_exact, is_close)

    def _without_curvature(self, at: Vector) -> Vector:
        """1 for the entries whose own curvature is not finite. One NaN may spread to the rest."""
        products = (self._objective.hessian_product(at, unit) for unit in np.eye(self._size))
        is_bad = np.array([not np.isfinite(column[i]) for i, column in enumerate(products)])
        moved = np.abs(at - self._start.at)
        return moved if moved.any() and is_bad.all() == is_bad.any() else is_bad.astype(float)

    def _step(self, state: Assessment, taken: int) -> None:
        (step, escape, is_accurate), unseen = self._direction, state.gain <= self._rounding()
        if self._quadratic and not is_accurate:
            raise NoConvergence(Cause.OUT_OF_STEPS, step)
        trusted = escape is None and (unseen or self._quadratic)
        if (found := halving_search(self._objective, self._current, step, trusted)) is None:
            raise NoConvergence(Cause.NO_DESCENT, state.sizes)
        sweeps = self._few and not (self._quadratic or unseen or (taken + 1) % _STEPS_PER_SWEEP)
        self._current = sweep(self._objective, found) if sweeps else found

    def _converged(self, state: Assessment) -> Outcome:
        """The minimum, once its flat directions are known to lead nowhere lower."""
        current, step, warnings = self._current, self._step_to_valley_floor(), ()
        if step is None:
            step = self._direction.step * state.is_exact
            warnings = self._rounding_warnings(state.sizes, state.error)
        may_be_infinite = False
        if isinstance(curvature := self._curvature, DenseCurvature):
            # With no curvature a parameter has no scale of its own to judge its slope by.
            gains = np.abs(current.grad * current.at) * curvature.undetermined()
            if gains.max() > self._loose * max(abs(current.value), abs(self._start.value)):
                raise NoConvergence(Cause.UNBOUNDED, gains)
            drift = curvature.loose_part(current.at - self._start.at)
            if not self._quadratic and keeps_falling(self._objective, current, drift):
                raise NoConvergence(Cause.NO_ESTIMATE, drift)
            if not curvature.diagonal.any():
                raise NoConvergence(Cause.CONSTANT, drift)
            size, first = np.abs(current.at), np.abs(self._start.at)
            is_loose = np.any(size < _VANISHED * first) | curvature.undetermined()
            may_be_infinite = bool(warnings or np.any(is_loose & (size > _HUGE * (1 + first))))
        return Outcome(
            current.at + step,
            f"converged by {self.name}",
            curvature=self._curvature,
            may_be_infinite=may_be_infinite and not self._quadratic,
            warnings=warnings,
        )

    def _step_to_valley_floor(self) -> Vector | None:
        """Steps along a curved valley of equal minima leave its floor, where alone it is flat."""
        known, (at, _, grad) = self._curvature, self._current
        if not isinstance(known, DenseCurvature) or (step := known.firm_step(grad)) is None:
            return None
        found = dense_curvature(self._objective, at + step)
        if found is None or found.num_flat <= known.num_flat:
            return None
        self._curvature = found
        return step

    def _failed(self, failure: NoConvergence, taken: int) -> Outcome:
        """A run that ended on its way somewhere may have been on its way to infinity."""
        current, step = self._current, self._direction.step
        was_moving = failure.cause in (Cause.STALLED, Cause.NO_DESCENT, Cause.OUT_OF_STEPS)
        if was_moving and step.any() and not self._quadratic:
            travelled = np.abs(current.at - self._start.at).max()
            if keeps_falling(self._objective, current, step * travelled / np.abs(step).max()):
                failure = NoConvergence(Cause.NO_ESTIMATE, step)
        if failure.cause is Cause.NO_ESTIMATE:
            failure = self._runaway(failure.along)
        return Outcome(current.at, self._message(failure, taken), Status.FAILED, failure.cause)

    def _runaway(self, along: Vector) -> NoConvergence:
        """Only an entry that is far from both 0 and its start, and leaving them, is running off."""
        at, moved = self._current.at, self._current.at - self._start.at
        lead = np.abs(along) / np.abs(along).max() * np.abs(moved).max()
        reach = np.min([lead, np.sign(along) * at, np.sign(along) * moved], 0).clip(0)
        if reach.max() > self._loose * np.abs(moved).max():
            return NoConvergence(Cause.NO_ESTIMATE, reach)
        return NoConvergence(Cause.LEVEL, along)


class LinearSolver(NewtonSolver):
    """The minimum of a quadratic, in one step. The iterations within it only refine the solve."""

    def __init__(self, objective: SmoothFunction, start: Iterate, most: int):
        super().__init__(objective, start, most)
        self.name = "a linear solve" if self._few else "conjugate gradients"

    def held_out_score(self, state: _State) -> None:
        """One step leaves nothing to stop early."""

    def step(self, state: _State, taken: int, most: int) -> Step:
        self._current = self._objective.evaluate(state.at)
        try:
            outcome = self._converged(self._iterate(self._most))
        except NoConvergence as failure:
            outcome = self._failed(failure, 1)
        return Step(self.init(self._current.at), [] if taken else [self._current.value], outcome)
