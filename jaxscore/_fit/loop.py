"""The one loop, which owns validation, callbacks, progress and checkpoints for every solver."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from .._core.types import Vector
from .._solvers.solver import Cause, Outcome, Solver, Status
from .files.checkpoint import Checkpoint
from .monitor import Monitor


def minimise(
    solvers: Sequence[Solver],
    start: Vector,
    max_steps: int,
    monitor: Monitor,
    tolerance: float = 0,
    checkpoint: Checkpoint | None = None,
) -> Outcome:
    """Run each solver from where the one before it handed over, until the run has an outcome."""
    with checkpoint or contextlib.nullcontext():
        if saved := checkpoint and checkpoint.resume(solvers, start, monitor):
            solver, state = saved
        else:
            solver, state = solvers[0], solvers[0].init(start)
            monitor.validate(solver, state)
        outcome = None
        while True:
            if checkpoint and not (outcome and outcome.has_failed):
                checkpoint.offer(solver, state, monitor)
            if outcome := outcome or _early_outcome(solver, state, monitor, tolerance):
                return _with_best(outcome, solver, monitor)
            # No call runs past the next pause.
            pause = min(max_steps, (monitor.steps // solver.interval + 1) * solver.interval)
            with np.errstate(all="ignore"):  # A solver looks at every overflow and NaN itself.
                step = solver.step(state, monitor.steps, max(pause - monitor.steps, 0))
            state, outcome = step.state, step.outcome
            monitor.record(step.values)
            is_pause = bool(len(step.values)) and monitor.steps == pause
            if not (outcome and outcome.has_failed) and (is_pause or outcome):
                monitor.validate(solver, state)
                if is_pause:
                    monitor.call_back(solver, state)
            if step.hands_over and solver is solvers[-1]:
                outcome = Outcome(solver.estimate(state), f"converged by {solver.name}")
            elif step.hands_over:
                at, solver = solver.estimate(state), solvers[solvers.index(solver) + 1]
                state = solver.init(at)


def _early_outcome(
    solver: Solver, state: object, monitor: Monitor, tolerance: float
) -> Outcome | None:
    if monitor.should_stop(solver):
        return solver.stop(state)
    if monitor.has_slowed(tolerance):
        return Outcome(solver.estimate(state), f"converged by {solver.name}, to within `tolerance`")
    return None


def _with_best(outcome: Outcome, solver: Solver, monitor: Monitor) -> Outcome:
    """The outcome at the parameters with the best held-out score, if there are held-out rows."""
    if monitor.best is None:
        return outcome
    # A solver that wanders on past the best step has done no harm, unless it broke off.
    is_broken = outcome.cause in (Cause.NOT_FINITE, Cause.BAD_BATCH)
    if is_broken or (outcome.has_failed and not monitor.has_passed_best):
        return dataclasses.replace(outcome, at=monitor.best)
    is_past_best = outcome.status is Status.CONVERGED and monitor.best_step < monitor.steps
    return Outcome(
        monitor.best,
        f"{solver.name}; step {monitor.best_step} had the best held-out score, "
        f"{monitor.best_score:.6g}",
        Status.STOPPED if outcome.has_failed or is_past_best else outcome.status,
        stopped_early=True,
    )
