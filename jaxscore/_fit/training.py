"""A fit by an optax optimiser: run it, and look at whether it went downhill."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from .._checks.findings import Finding, report
from .._checks.review import check_start
from .._core.archive import FilePath
from .._core.precision import using_x64
from .._core.types import Vector
from .._scoring.density import Density
from .files.checkpoint import Checkpoint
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


def train(
    trainer: Trainer, density: Density, monitor: Monitor, path: FilePath | None, check: bool
) -> Run:
    """Train, saving to any checkpoint at `path`."""
    problem, start = trainer.problem, trainer.problem.parameters.start
    first, held_out = trainer.mean_score(start), trainer.held_out_score(trainer.init(start))
    if not np.isfinite([first, held_out or 0]).all():
        raise refuse_start(problem, problem.parameters.like_input(start))
    report(check_start(density) if check else ())
    checkpoint = Checkpoint(path, trainer.identity()) if path else None
    outcome = minimise([trainer], start, trainer.max_steps, monitor, 0, checkpoint)
    # The checks may be in another precision than training.
    score = using_x64(jax.enable_x64.value)(functools.partial(trainer.mean_score, outcome.at))
    is_settled = monitor.steps >= _STEPS_TO_SETTLE and not outcome.has_failed
    run = ended(outcome, problem, density, score, is_trained=True, is_settled=is_settled)
    if check and not outcome.has_failed:
        run = run._replace(findings=tuple(_check_descent(trainer, run, monitor.history, first)))
    return reviewed(run, monitor) if check else run


def _check_descent(
    trainer: Trainer, run: Run, history: list[float], first_score: float
) -> Iterator[Finding]:
    """Why a run that did not fail may have gone wrong all the same."""
    parameters, at = trainer.problem.parameters, run.outcome.at

    def penalty(at: Vector) -> float:
        return float(trainer.problem.penalty_of(parameters.like_input(at)))

    reached_zero = min(history, default=1) < _NEAR_ZERO
    if reached_zero and trainer.optimizer.stops_at_zero(parameters.floats_at(at)):
        yield Finding(
            "The optimiser takes the least possible loss to be 0, but a score can be negative, "
            "so it stopped short of the minimum. Give it a bound below the least mean score "
            "(`f_min` or `lower_bound`), or use another optimiser."
        )
    # Validation keeps the best step, and a single step is taken to be looked at, not to train.
    elif not run.outcome.stopped_early and len(history) != 1:
        first, last = first_score + penalty(parameters.start), run.fit.mean_score + penalty(at)
        if last - first > _HARMLESS_RISE * abs(first) and last - first > trainer.noise():
            yield Finding(
                f"Training ended worse than it began: the objective rose from {first:.6g} to "
                f"{last:.6g}. Lower the learning rate, and check that the optimiser descends: "
                "a chain of `scale_by_...` steps must end with `optax.scale_by_learning_rate`."
            )
