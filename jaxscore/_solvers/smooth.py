"""The default full-batch solvers: a linear solve, or L-BFGS finished by Newton's method."""

import functools
from typing import Any

import jax
import numpy as np
import optax

from .._fit.checkpoint import Checkpoint
from .._scoring.objective import Iterate, Objective
from .._tracing.compile_cache import compile_for
from .._types import Vector
from .._warnings import warn
from .curvature import Curvature, DenseCurvature, IterativeCurvature
from .monitor import Monitor
from .outcome import Outcome, Status
from .searches import halving_search, keeps_falling, wolfe_search

# Up to this many parameters, the Hessian is formed and standard errors are on by default.
FEW_PARAMETERS = 500
NO_ESTIMATE = "there is no finite estimate"

_LBFGS_STEPS_IF_FEW = 100
_NEWTON_STEPS_IF_MANY = 30


class _StopEarly(Exception):
    pass


class Solver:
    """One run. After a success, `curvature` is the Hessian at the optimum."""

    def __init__(
        self, objective: Objective, monitor: Monitor, checkpoint: Checkpoint, max_steps: int | None
    ):
        self._objective, self._monitor, self._checkpoint = objective, monitor, checkpoint
        self._validates = objective.problem.held_out is not None
        self._few = len(objective.start) <= FEW_PARAMETERS
        self._max_steps = max_steps or self._default_steps()
        self._describe = objective.problem.parameters.describe
        # A step this small, relative to the parameters, ends the search. The loose bound applies
        # when rounding keeps the steps from shrinking further.
        self._tight, self._loose = objective.eps ** (2 / 3), max(1e-3, objective.eps ** (1 / 3))
        self.curvature: Curvature | None = None
        if objective.is_quadratic:
            self._name = "a linear solve" if self._few else "conjugate gradients"
        else:
            self._name = "Newton's method"

    def _default_steps(self) -> int:
        # A Newton step costs one Hessian-vector product for each parameter.
        newton_steps = min(400, 20_000 // len(self._objective.start))
        return _LBFGS_STEPS_IF_FEW + newton_steps if self._few else 1000

    def run(self, start: Iterate) -> Outcome:
        objective, monitor = self._objective, self._monitor
        self._start = start
        try:
            # The solvers look at every overflow and NaN themselves.
            with np.errstate(all="ignore"):
                outcome = self._resume() or self._begin(start)
        except _StopEarly:
            outcome = None
        if outcome is not None and (not self._validates or objective.is_quadratic):
            return outcome
        if outcome is not None and outcome.failure and not monitor.has_passed_best:
            return outcome  # The held-out score was running away too.
        self.curvature = None
        is_last = monitor.best_step == monitor.steps
        return monitor.best_outcome(self._name, Status.CONVERGED if is_last else Status.STOPPED)

    def _begin(self, start: Iterate) -> Outcome:
        self._validate(start)
        return self._newton(start if self._objective.is_quadratic else self._approach(start))

    def _resume(self) -> Outcome | None:
        if not self._checkpoint:
            return None
        objective = self._objective
        like = {"at": self._start.at, "memory": self._empty_memory()}
        settings = {"solver": "default", "dtypes": [np.dtype(objective.dtype).name]}
        saved = self._checkpoint.resume(like, settings, lambda at: objective.evaluate(at).value)
        if saved is None:
            return None
        (state, notes), current = saved, objective.evaluate(saved[0]["at"])
        self._name = notes.pop("solver")
        if "memory" in state:
            return self._newton(self._lbfgs(current, state["memory"]))
        return self._newton(current, **notes)

    def _offer(self, state: dict[str, Any], **notes: Any) -> None:
        self._checkpoint.offer(state, solver=self._name, **notes)

    def _advance(self, iterate: Iterate) -> None:
        if self._objective.is_quadratic and self._monitor.steps:
            self._monitor.history[-1] = iterate.value  # Refining a linear solve is not a step.
        else:
            self._monitor.record([iterate.value])
        self._validate(iterate)

    def _validate(self, iterate: Iterate) -> None:
        objective = self._objective
        if not self._validates:
            return
        if self._monitor.should_stop(objective.held_out_score(iterate.at), lambda: iterate.at):
            raise _StopEarly

    def _approach(self, current: Iterate) -> Iterate:
        """Get near the optimum. It is `_newton` that decides whether one was reached."""
        objective = self._objective
        if objective.is_quadratic_in_each_array and not self._validates:
            # These sweeps are exact, and for a mean and a precision two of them are the answer.
            for _ in range(min(3, self._max_steps // 2)):
                earlier, current = current, self._sweep_arrays(current)
                self._advance(current)
                if earlier.value - current.value <= self._tight * abs(current.value):
                    return current
        return self._lbfgs(current)

    def _lbfgs(self, current: Iterate, memory: Any = None) -> Iterate:
        """optax gives the directions. The search runs here, since the data may come in pieces."""
        objective, transform = self._objective, optax.scale_by_lbfgs()
        self._name = "L-BFGS and Newton's method"
        memory = self._empty_memory() if memory is None else memory
        update = compile_for(transform.update, objective.start, memory, objective.start)
        reserved = min(_NEWTON_STEPS_IF_MANY, self._max_steps // 2)
        limit = min(self._max_steps - reserved, _LBFGS_STEPS_IF_FEW if self._few else np.inf)
        while self._monitor.steps < limit:
            self._offer({"at": current.at, "memory": memory})
            grad, at = (part.astype(objective.dtype) for part in (current.grad, current.at))
            ascent, memory = update(grad, memory, at)
            new = wolfe_search(objective, current, -np.asarray(ascent, float))
            if new is None:
                break
            gain, current = current.value - new.value, new
            self._advance(current)
            if gain <= self._tight * abs(current.value):
                break
        return current

    def _empty_memory(self) -> Any:
        types = jax.eval_shape(optax.scale_by_lbfgs().init, self._objective.start)
        return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), types)

    def _newton(
        self, current: Iterate, first: int = 0, smallest: float = np.inf, stalls: int = 0
    ) -> Outcome:
        objective, quadratic = self._objective, self._objective.is_quadratic
        remaining = self._max_steps - self._monitor.steps + first
        if quadratic or not self._few:
            remaining = (
                _NEWTON_STEPS_IF_MANY if quadratic else min(remaining, _NEWTON_STEPS_IF_MANY)
            )
        sizes = step = np.ones_like(current.at)
        for taken in range(first, remaining + 1):
            self._offer({"at": current.at}, first=taken, smallest=float(smallest), stalls=stalls)
            if not (quadratic and self._few and taken > first):
                self.curvature = self._curvature_at(current.at)
            if (curvature := self.curvature) is None:
                return self._failed(
                    current,
                    "the score's Hessian in the parameters is not finite. The data may not "
                    f"determine {self._largest(np.abs(current.at - self._start.at))}: look for a "
                    "constant column, or add a `penalty`",
                )
            magnitude = _magnitude(current, curvature)
            step, escape, is_accurate = curvature.solve(current.grad, magnitude)
            if escape is not None and quadratic:
                return self._unbounded(current, escape)
            sizes = _relative_sizes(step, current.at, curvature, magnitude)
            settled = escape is None and is_accurate
            if settled and sizes.max() <= self._tight:
                return self._on_valley_floor(current) or self._converged(current, step)

            # Once the gain is lost in rounding, only the steps can tell of progress.
            unseen = -current.grad @ step <= 100 * objective.eps * magnitude
            stalls = stalls + 1 if unseen and sizes.max() > smallest / 2 else 0
            smallest = min(smallest, sizes.max()) if unseen else np.inf
            if (
                stalls >= 3
                and (settled or (self._few and escape is None))
                and sizes.max() <= self._loose
            ):
                return self._on_valley_floor(current) or self._converged_roughly(current, sizes)
            if stalls >= 3:
                return self._failed(
                    current,
                    f"the score has stopped changing but {self._largest(sizes)} has not. There may "
                    "be no finite estimate, or it is lost in rounding: add a `penalty`, or centre "
                    "and scale the data",
                    step,
                )
            if taken == remaining or (quadratic and not is_accurate):
                break
            found = halving_search(
                objective, current, step, trusted=bool(escape is None and (unseen or quadratic))
            )
            if found is None:
                return self._failed(
                    current,
                    f"no step in {self._largest(sizes)} lowers the score and keeps the "
                    "log-density finite. Keep the parameters valid by construction, with `exp` "
                    "for a positive one, or start nearer the data. A neural network, or a penalty "
                    "with kinks, needs an `optimizer`",
                    step,
                )
            if self._few and not quadratic and not unseen and taken % 4 == 3:
                found = self._sweep_arrays(found)
            self._advance(current := found)
        return self._failed(
            current,
            f"it was still moving after {self._monitor.steps} steps. Centre and scale the data, "
            "start nearer to it, or raise `max_steps`. A neural network has no optimum to reach: "
            "train it with `optimizer` and `validation`",
            step,
        )

    def _sweep_arrays(self, current: Iterate) -> Iterate:
        """A Newton step in each parameter array in turn, the others held still.

        Newton's method crawls along a curved valley, such as a mean far from the data makes with
        a precision matrix. The score is often quadratic in each array alone, so this jumps it.
        """
        places = [place for _, _, place in self._objective.problem.parameters.free_arrays()]
        # Small arrays are cheap to solve for, and leave the large ones better conditioned.
        for place in sorted(places, key=lambda place: place.stop - place.start):
            if (curvature := self._curvature_at(current.at, place)) is None:
                continue
            step = np.zeros_like(current.at)
            step[place], escape, _ = curvature.solve(current.grad[place], abs(current.value))
            if escape is None:
                current = halving_search(self._objective, current, step, trusted=False) or current
        return current

    def _curvature_at(self, at: Vector, block: slice = slice(None)) -> Curvature | None:
        objective = self._objective
        if len(at[block]) <= FEW_PARAMETERS:
            return objective.dense_curvature(at, block)
        product = functools.partial(objective.hessian_product, at, block)
        most = 4 * len(at) if objective.is_quadratic_in_each_array else 500
        return IterativeCurvature(product, at[block], objective.eps, most)

    def _on_valley_floor(self, current: Iterate) -> Outcome | None:
        """Steps along a curved valley of equal minima leave its floor, where alone it is flat."""
        known = self.curvature
        if not isinstance(known, DenseCurvature):
            return None
        if (step := known.step_to_valley_floor(current.grad)) is None:
            return None
        found = self._objective.dense_curvature(current.at + step)
        if found is None or found.num_flat <= known.num_flat:
            return None
        self.curvature = found
        return self._converged(current, step)

    def _converged(self, current: Iterate, step: Vector) -> Outcome:
        if self._objective.is_quadratic and not self._monitor.steps:
            self._advance(current)
        if isinstance(self.curvature, DenseCurvature):
            loose = self.curvature.undetermined()
            # With no curvature a parameter has no scale of its own to judge its slope by.
            gains = np.abs(current.grad * current.at) * loose
            if gains.max() > self._loose * max(abs(current.value), abs(self._start.value)):
                return self._unbounded(current, gains)
            drift = self.curvature.loose_part(current.at - self._start.at)
            if not self._objective.is_quadratic and keeps_falling(self._objective, current, drift):
                return self._failed(current, self._infinite(drift))
            if not self.curvature.diagonal.any():
                return self._failed(
                    current,
                    "the score does not depend on the parameters here. Either they only set the "
                    "normalising constant, or the density is flat at the data: start nearer to it",
                )
        return Outcome(current.at + step, f"converged by {self._name}")

    def _converged_roughly(self, current: Iterate, sizes: Vector) -> Outcome:
        if sizes.max() > self._objective.eps ** (1 / 3):
            warn(
                f"Rounding leaves {self._largest(sizes)} with only about "
                f"{int(-np.log10(sizes.max()))} correct digits. Centre and scale the data."
            )
        return self._converged(current, np.zeros_like(current.at))

    def _unbounded(self, current: Iterate, escape: Vector) -> Outcome:
        return self._failed(
            current,
            f"the score falls without limit along {self._largest(np.abs(escape))}, which the data "
            "do not determine in this precision. Look for constant or duplicated columns, too few "
            "rows, or data far from 0 for their spread, which need centring; or add a `penalty`",
        )

    def _infinite(self, direction: Vector) -> str:
        return (
            f"{NO_ESTIMATE}: the score keeps falling as "
            f"{self._largest(np.abs(direction))} runs off to infinity, as it does when variables "
            "always agree or a value never occurs. Add a `penalty`, such as a small sum of squares"
        )

    def _failed(self, current: Iterate, reason: str, step: Vector | None = None) -> Outcome:
        """`step` is where the solver would have gone next."""
        self.curvature, objective = None, self._objective
        if step is not None and step.any() and not objective.is_quadratic:
            travelled = np.abs(current.at - self._start.at).max()
            if keeps_falling(objective, current, step * travelled / np.abs(step).max()):
                reason = self._infinite(step)
        return Outcome(current.at, reason, Status.FAILED)

    def _largest(self, sizes: Vector) -> str:
        return self._describe(np.flatnonzero(~(sizes < sizes.max() / 3)))


def _magnitude(current: Iterate, curvature: Curvature) -> float:
    """The size of the terms that add up to the objective. They may be far larger than it is."""
    quadratic_terms = 0 if curvature.diagonal is None else curvature.diagonal @ current.at**2
    return float(abs(current.value) + quadratic_terms)


def _relative_sizes(step: Vector, at: Vector, curvature: Curvature, magnitude: float) -> Vector:
    """Each entry of `step` against its parameter or, for one near 0, the parameter's own scale."""
    if curvature.diagonal is None:
        scale = np.abs(at).max()
    else:
        # The cap keeps a direction that is flattening out, on its way to infinity, from passing.
        scale = np.fmin(np.sqrt(magnitude / curvature.diagonal), max(np.abs(at).max(), 1))
    return np.abs(step) / (np.abs(at) + scale + np.finfo(float).tiny)
