"""The default full-batch solvers: a linear solve, or L-BFGS finished by Newton's method."""

import sys
from collections.abc import Callable
from typing import ClassVar

import jax
import numpy as np
import optax

from .._compiler.compile_cache import compile_for
from .._core.types import Iterate, Vector
from .._core.warnings import warn
from .curvature import (
    FEW_PARAMETERS,
    Curvature,
    DenseCurvature,
    Direction,
    curvature_at,
    dense_curvature,
)
from .function import SmoothFunction, halving_search, keeps_falling, wolfe_search
from .monitor import Identity, Monitor
from .newton import Assessment, Newton, NoConvergence
from .outcome import Cause, Outcome, Status
from .scaled_lbfgs import Pairs, ScaledLBFGS, no_pairs

# With few parameters Newton's steps are cheap and far surer, so L-BFGS hands over early. With
# many, each takes hundreds of products, so they only finish its work.
_LBFGS_STEPS_IF_FEW = 100
_NEWTON_STEPS_IF_MANY = 30
# With more parameters than this, L-BFGS is preconditioned, and works in float32 while it can.
_MANY = 2**15
# With more than this, a few Newton steps would outlast all of L-BFGS's, so none is kept in reserve.
_VERY_MANY = 2**20
# A Potts model of that size has many parameters that the data hardly determine, and those take
# hours to settle. It has gone far enough once so many steps gain only this share of the objective.
_STEPS_WATCHED, _SLIGHT_GAIN = 3, 1e-4
# A sweep costs as much as a Newton step, and helps only those that crawl.
_STEPS_PER_SWEEP = 4
# A merely redundant parameter has no reason to grow to this many times its start.
_HUGE = 1e3
# If another has shrunk to this share of its start, the two may be running off together.
_VANISHED = 1e-8


class _StopEarly(Exception):
    """The held-out score has stopped improving, or a callback has had enough."""


class _NearEnough(Exception):
    """A very large fit has all but reached its least value."""


class SmoothSolver(Newton):
    """One run, which `monitor` records and may save."""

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
        Cause.OUT_OF_STEPS: "it was still moving after {steps}. Centre and scale the data, start "
        "nearer to it, or raise `max_steps`. A neural network has no optimum to reach: train it "
        "with `optimizer` and `validation`",
    }

    def __init__(self, objective: SmoothFunction, max_steps: int | None, monitor: Monitor):
        super().__init__(objective)
        self._monitor, self._few = monitor, self._size <= FEW_PARAMETERS
        # A Newton step costs one Hessian-vector product for each parameter.
        usual = _LBFGS_STEPS_IF_FEW + min(400, 20_000 // self._size) if self._few else 1000
        self._max_steps, self._usual_steps = max_steps or usual, usual
        # A step this small, relative to the parameters, ends the search. The loose bound applies
        # when rounding keeps the steps from shrinking further.
        self._tight, self._loose = self._eps ** (2 / 3), max(1e-3, self._eps ** (1 / 3))
        self._is_vast = self._size > _VERY_MANY
        self._direction = Direction(np.zeros(self._size))
        self._curvature: Curvature | None = None
        self._last: Assessment | None = None
        linear = "a linear solve" if self._few else "conjugate gradients"
        self._name = linear if self._quadratic else "Newton's method"

    @np.errstate(all="ignore")  # Every overflow and NaN is looked at here.
    def run(
        self, start: Iterate, held_out_score: Callable[[Vector], float] | None
    ) -> tuple[Outcome, Curvature | None]:
        """Where it ended, and the Hessian there if that is a minimum."""
        monitor, self._start, self._current = self._monitor, start, start
        self._held_out_score = None if self._quadratic else held_out_score
        try:
            place = self._approach()
            most = self._max_steps - monitor.steps + place.get("first", 0)
            most = most if self._few else min(most, _NEWTON_STEPS_IF_MANY)
            state = self._iterate(_NEWTON_STEPS_IF_MANY if self._quadratic else most, **place)
            outcome = Outcome(self._finish(state), f"converged by {self._name}")
        except NoConvergence as failure:
            outcome = self._failed(failure)
        except _NearEnough:
            warn(
                f"The fit stopped near its minimum: the last {_STEPS_WATCHED} of its "
                f"{monitor.steps} steps gained under {_SLIGHT_GAIN:.2%} of the objective. "
                "Parameters that the data hardly determine may still be moving. To go on to the "
                'exact minimum, which takes far longer, pass `dtype="float64"`.'
            )
            return Outcome(
                self._current.at, "L-BFGS, stopped near the minimum", Status.STOPPED
            ), None
        except _StopEarly:
            if monitor.best is None:
                account = f"{self._name}, stopped by the callback"
                return Outcome(self._current.at, account, Status.STOPPED, stopped_early=True), None
            return monitor.best_outcome(self._name, Status.STOPPED), None
        # A failure stands if the held-out score was running away too.
        if not self._held_out_score or (outcome.failure and not monitor.has_passed_best):
            return outcome, self._curvature
        is_minimum = not outcome.failure and monitor.best_step == monitor.steps
        status = Status.CONVERGED if is_minimum else Status.STOPPED
        return monitor.best_outcome(self._name, status), None

    @property
    def was_cut_short(self) -> bool:
        """Whether the run used up a `max_steps` that is below the default."""
        return self._max_steps <= self._monitor.steps < self._usual_steps

    @property
    def may_have_run_off(self) -> bool:
        """Whether what passed for a minimum may be a limit at infinity, lost in rounding."""
        if self._quadratic or not isinstance(curvature := self._curvature, DenseCurvature):
            return False
        is_huge = np.abs(self._current.at) > _HUGE * (1 + np.abs(self._start.at))
        is_rounded = self._last is not None and self._is_rounded(self._last.error)
        has_vanished = np.any(np.abs(self._current.at) < _VANISHED * np.abs(self._start.at))
        return is_rounded or bool(np.any(is_huge & (has_vanished | curvature.undetermined())))

    def warn_if_rounded(self) -> None:
        """For the caller to ask once it means to keep the result."""
        if self._last:
            self._warn_if_rounded(self._last.sizes, self._last.error)

    def _advance(self, iterate: Iterate) -> None:
        self._current = iterate
        if self._quadratic and self._monitor.steps:
            self._monitor.history[-1] = iterate.value  # Refining a linear solve is not a step.
            return
        self._monitor.record([iterate.value])
        has_passed_best = self._validate(iterate.at)
        # A linear solve has nothing left to stop.
        if (self._monitor.call_back(lambda: iterate.at) and not self._quadratic) or has_passed_best:
            raise _StopEarly

    def _validate(self, at: Vector) -> bool:
        held_out = self._held_out_score
        return held_out is not None and self._monitor.should_stop(held_out(at), lambda: at)

    def _offer(self, **place: float) -> None:
        self._monitor.offer(({"at": self._current.at}, {"solver": self._name, **place}))

    def _identity(self) -> Identity:
        settings = {"solver": "default", "dtypes": [self._objective.start.dtype.name]}
        return (
            settings,
            lambda at: self._objective.evaluate(at).value,
            0.0,
            self._objective.start.dtype,
        )

    def _approach(self) -> dict[str, int]:
        """Get near the optimum, or to where a saved run was among its Newton steps."""
        types = jax.eval_shape(optax.scale_by_lbfgs().init, self._objective.start)
        memory = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), types)
        like = {"at": self._start.at, "memory": memory, "pairs": no_pairs(self._size)}
        if saved := self._monitor.resume(like, self._identity):
            state, place = saved
            self._current, self._name = self._objective.evaluate(state["at"]), place.pop("solver")
            if "memory" in state:
                self._lbfgs(state["memory"])
            elif "pairs" in state:
                self._descend(state["pairs"], place.pop("is_rough"))
            return place
        self._validate(self._start.at)
        if self._quadratic:
            return {}
        if self._objective.is_quadratic_in_each_block and not self._held_out_score:
            # These sweeps are exact, and for a mean and a precision two of them are the answer.
            for _ in range(min(3, self._max_steps // 2)):
                if self._settles_at(self._sweep_blocks(self._current)):
                    return {}
        if self._size > _MANY:
            self._descend(like["pairs"], is_rough=True)
        else:
            self._lbfgs(memory)
        return {}

    def _settles_at(self, iterate: Iterate) -> bool:
        gain = self._current.value - iterate.value
        self._advance(iterate)
        return gain <= self._tight * abs(iterate.value)

    def _lbfgs_steps(self) -> range:
        self._name = "L-BFGS and Newton's method"
        reserved = 0 if self._is_vast else min(_NEWTON_STEPS_IF_MANY, self._max_steps // 2)
        limit = min(self._max_steps - reserved, _LBFGS_STEPS_IF_FEW if self._few else sys.maxsize)
        return range(self._monitor.steps, limit)

    def _lbfgs(self, memory: optax.OptState) -> None:
        """optax gives the directions. The search runs here, since the data may come in pieces."""
        like = self._objective.start
        update = compile_for(optax.scale_by_lbfgs().update, like, memory, like)
        for _ in self._lbfgs_steps():
            at, _, grad = self._current
            self._monitor.offer(({"at": at, "memory": memory}, {"solver": self._name}))
            ascent, memory = update(grad.astype(like.dtype), memory, at.astype(like.dtype))
            found = wolfe_search(self._objective, self._current, -np.asarray(ascent, float))
            if found is None or self._settles_at(found):
                return

    def _descend(self, pairs: Pairs, is_rough: bool) -> None:
        """L-BFGS for many parameters: first in float32 if it `is_rough`, until that stalls."""
        precise, rough = self._objective, self._objective.rough
        method, history = ScaledLBFGS(pairs, shear := rough.shear()), self._monitor.history
        may_stop = self._is_vast and shear and not (precise.is_exacting or self._held_out_score)

        def offer() -> None:
            notes = {"solver": self._name, "is_rough": objective is not precise}
            self._monitor.offer(({"at": self._current.at, "pairs": method.pairs}, notes))

        for objective in dict.fromkeys([rough if is_rough else precise, precise]):
            self._current = objective.evaluate(self._current.at)
            for _ in self._lbfgs_steps():
                offer()
                if may_stop and _has_slowed(history):
                    raise _NearEnough
                found = method.step(objective, self._current)
                if found is None or self._settles_at(found):
                    break
            else:
                if self._is_vast:
                    offer()
                    raise NoConvergence(Cause.OUT_OF_STEPS, self._current.grad)

    def _sweep_blocks(self, current: Iterate) -> Iterate:
        """A Newton step in each parameter array in turn, the others held still.

        Newton's method crawls along a curved valley, such as a mean far from the data makes with
        a precision matrix. The score is often quadratic in each array alone, so this jumps it.
        """
        # Small arrays are cheap to solve for, and leave the large ones better conditioned.
        for block in sorted(self._objective.blocks, key=lambda block: block.stop - block.start):
            if (curvature := curvature_at(self._objective, current.at, block)) is None:
                continue
            (at, value, grad), step = current, np.zeros(self._size)
            step[block], escape, _ = curvature.solve(grad[block], at[block], abs(value))
            if escape is None:
                current = halving_search(self._objective, current, step, trusted=False) or current
        return current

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
        self._advance(self._sweep_blocks(found) if sweeps else found)

    def _finish(self, state: Assessment) -> Vector:
        """The minimum, once its flat directions are known to lead nowhere lower."""
        current, step = self._current, self._step_to_valley_floor()
        if step is None:
            step = self._direction.step * state.is_exact
            self._last = state
        if self._quadratic and not self._monitor.steps:
            self._advance(current)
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
        return current.at + step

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

    def _failed(self, failure: NoConvergence) -> Outcome:
        """A run that ended on its way somewhere may have been on its way to infinity."""
        self._curvature, current, step = None, self._current, self._direction.step
        was_moving = failure.cause in (Cause.STALLED, Cause.NO_DESCENT, Cause.OUT_OF_STEPS)
        if was_moving and step.any() and not self._quadratic:
            travelled = np.abs(current.at - self._start.at).max()
            if keeps_falling(self._objective, current, step * travelled / np.abs(step).max()):
                failure = NoConvergence(Cause.NO_ESTIMATE, step)
        if failure.cause is Cause.NO_ESTIMATE:
            failure = self._runaway(failure.along)
        account = self._account(failure, self._monitor.steps)
        return Outcome(current.at, account, Status.FAILED, failure.cause)

    def _runaway(self, along: Vector) -> NoConvergence:
        """Only an entry that is far from both 0 and its start, and leaving them, is running off."""
        at, moved = self._current.at, self._current.at - self._start.at
        lead = np.abs(along) / np.abs(along).max() * np.abs(moved).max()
        reach = np.min([lead, np.sign(along) * at, np.sign(along) * moved], 0).clip(0)
        if reach.max() > self._loose * np.abs(moved).max():
            return NoConvergence(Cause.NO_ESTIMATE, reach)
        return NoConvergence(Cause.LEVEL, along)


def _has_slowed(history: list[float]) -> bool:
    if len(history) <= _STEPS_WATCHED:
        return False
    return history[-1 - _STEPS_WATCHED] - history[-1] <= _SLIGHT_GAIN * abs(history[-1])
