"""A fit by an optax optimiser: run it, and look at whether it went downhill."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from .._checks.findings import Finding, report
from .._checks.review import check_start
from .._core.archive import FilePath
from .._core.precision import using_x64
from .._core.types import Vector
from .._data.streams import Stream
from .._scoring.density import Density
from .._scoring.problem import Problem
from .files.checkpoint import Checkpoint
from .files.identity import Identity
from .loop import minimise
from .monitor import Monitor
from .review import Run, ended, refuse_start, reviewed
from .trainer import Trainer

# After fewer steps than this, an untrained density is no surprise.
_STEPS_TO_SETTLE = 100
# An optimiser started at the minimum jitters about it. So a rise counts only if it is above this
# share of the objective, and above the noise of one step's objective.
_HARMLESS_RISE = 1e-3
# An optimiser that takes 0 for the least loss comes this near to it, or passes it.
_NEAR_ZERO = 1e-3


class Training(NamedTuple):
    """A request to train."""

    problem: Problem
    trainer: Trainer
    density: Density
    max_steps: int
    average: float | None
    stream: Stream | None
    check: bool

    def run(self, monitor: Monitor, path: FilePath | None) -> Run:
        """Train, saving to any checkpoint at `path`."""
        problem, trainer, start = self.problem, self.trainer, self.problem.parameters.start
        first, held_out = trainer.mean_score(start), trainer.held_out_score(trainer.init(start))
        if not np.isfinite([first, held_out or 0]).all():
            raise refuse_start(problem, problem.parameters.like_input(start))
        if self.check:
            report(check_start(self.density))
        checkpoint = Checkpoint(path, self._identity()) if path else None
        outcome = minimise([trainer], start, self.max_steps, monitor, 0, checkpoint)
        # The checks may be in another precision than training.
        score: Callable[..., float] = using_x64(jax.enable_x64.value)(
            functools.partial(trainer.mean_score, outcome.at)
        )
        is_settled = monitor.steps >= _STEPS_TO_SETTLE and not outcome.has_failed
        run = ended(outcome, problem, self.density, score, is_trained=True, is_settled=is_settled)
        if not self.check:
            return run
        return reviewed(run._replace(findings=tuple(self._descent(run, monitor, first))), monitor)

    def _identity(self) -> Identity:
        problem, floats = self.problem, self.problem.parameters.floats
        canonical = (jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in jax.tree.leaves(floats))
        settings = {"solver": "optimizer", "batch_size": self.trainer.batch_size}
        settings |= {"dtypes": sorted({dtype.name for dtype in canonical})}
        settings |= {} if self.average is None else {"average": self.average}
        if self.stream:  # Its first rows are others each time, so nothing may depend on them.
            settings["batch_size"] = "the loader's"
            problem = dataclasses.replace(problem, rows=self.stream.stand_in())
        like = problem.parameters.floats_at(problem.parameters.start)
        return Identity(problem, settings, None, self.trainer.optimizer.first_moves(like))

    def _descent(self, run: Run, monitor: Monitor, first_score: float) -> Iterator[Finding]:
        """Why a run that did not fail may have gone wrong all the same."""
        parameters, outcome = self.problem.parameters, run.outcome
        if outcome.has_failed:
            return
        reached_zero = min(monitor.history, default=1) < _NEAR_ZERO
        if reached_zero and self.trainer.optimizer.stops_at_zero(parameters.floats_at(outcome.at)):
            yield Finding(
                "The optimiser takes the least possible loss to be 0, but a score can be negative, "
                "so it stopped short of the minimum. Give it a bound below the least mean score "
                "(`f_min` or `lower_bound`), or use another optimiser."
            )
        # Validation keeps the best step, and a single step is taken to be looked at, not to train.
        elif not outcome.stopped_early and monitor.steps != 1:
            first = first_score + self._penalty(parameters.start)
            last = run.fit.mean_score + self._penalty(outcome.at)
            if last - first > _HARMLESS_RISE * abs(first) and last - first > self.trainer.noise():
                yield Finding(
                    f"Training ended worse than it began: the objective rose from {first:.6g} to "
                    f"{last:.6g}. Lower the learning rate, and check that the optimiser descends: "
                    "a chain of `scale_by_...` steps must end with `optax.scale_by_learning_rate`."
                )

    def _penalty(self, at: Vector) -> float:
        problem = self.problem
        return (
            float(problem.penalty_of(problem.parameters.like_input(at))) if problem.penalty else 0
        )
