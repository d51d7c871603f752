"""Run a default solver, with its history, its checkpoint and its held-out rows."""

from jaxtyping import PyTree

from .._scoring.objective import Objective
from .._solvers.curvature import Curvature
from .._solvers.outcome import Outcome, Status
from .._solvers.protocols import Snapshot
from .._solvers.smooth import SmoothSolver
from .._types import Iterate
from .checkpoint import Checkpoint
from .monitor import Monitor


class _StopEarly(Exception):
    pass


class Solving:
    def __init__(self, objective: Objective, monitor: Monitor, checkpoint: Checkpoint):
        self.objective, self.monitor, self.checkpoint = objective, monitor, checkpoint
        self.stops_early = objective.problem.held_out is not None and not objective.is_quadratic

    def run(self, start: Iterate, max_steps: int | None) -> tuple[Outcome, Curvature | None]:
        """Where it ended, and the Hessian there if that is a minimum."""
        objective, monitor = self.objective, self.monitor
        solver = SmoothSolver(objective, max_steps, self)
        try:
            outcome = solver.run(start)
        except _StopEarly:
            return monitor.best_outcome(solver.name, Status.STOPPED), None
        # A failure stands if the held-out score was running away too.
        if not self.stops_early or (outcome.failure and not monitor.has_passed_best):
            return outcome, solver.curvature
        is_minimum = not outcome.failure and monitor.best_step == monitor.steps
        status = Status.CONVERGED if is_minimum else Status.STOPPED
        return monitor.best_outcome(solver.name, status), None

    def resume(self, like: dict[str, PyTree]) -> tuple[Snapshot, int] | None:
        settings = {"solver": "default", "dtypes": [self.objective.start.dtype.name]}
        saved = self.checkpoint.resume(like, settings, lambda at: self.objective.evaluate(at).value)
        return saved and (saved, self.monitor.steps)

    def offer(self, snapshot: Snapshot) -> None:
        self.checkpoint.offer(snapshot)

    def reached(self, iterate: Iterate, steps: int) -> None:
        at, monitor = iterate.at, self.monitor
        if steps > monitor.steps:
            monitor.record([iterate.value])
        elif steps:
            monitor.history[-1] = iterate.value
        if self.stops_early and monitor.should_stop(self.objective.held_out_score(at), lambda: at):
            raise _StopEarly
