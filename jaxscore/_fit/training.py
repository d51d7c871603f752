"""A fit by an optax optimiser: run it, and look at where it ended."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import numpy as np

from .._checks.findings import Finding, report
from .._checks.review import check_start
from .._core.archive import FilePath
from .._core.precision import using_x64
from .._core.types import Vector
from .._core.warnings import warn
from .._data.rows import Rows
from .._data.streams import Stream
from .._inference.rows import Dependence, RowDerivatives
from .._inference.sandwich import sandwich
from .._scoring.density import Density
from .._scoring.objective import Objective
from .._solvers.curvature import DenseCurvature
from .._solvers.default import default_solvers, default_steps
from .._solvers.solver import Outcome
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
# A model this small is solved afterwards, on as many rows as make this many passes over one.
_FEW_PARAMETERS, _CHEAP_ROWS, _CHEAP_ENTRIES = 100, 10**6, 2**20
# Training is far from that minimum if it is so many standard errors away, for at most so many rows.
# At a constant rate it must also be so many of one batch's, since it jitters by less than that.
_FAR, _ROWS_FOR_ERRORS, _JITTER = 4, 5000, 1.5
# Over so many passes, a falling rate makes the order of the rows harmless.
_PASSES_TO_MIX = 20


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
    if checkpoint and trainer.stream and not trainer.stream.was_used:
        _check_loader(trainer.stream, checkpoint)
    is_settled = monitor.steps >= _STEPS_TO_SETTLE and not outcome.has_failed

    def ended_at(outcome: Outcome, *findings: Finding) -> Run:
        # The checks may be in another precision than training.
        score = using_x64(jax.enable_x64.value)(functools.partial(trainer.mean_score, outcome.at))
        run = ended(outcome, problem, density, score, is_trained=True, is_settled=is_settled)
        return run._replace(findings=findings)

    run = ended_at(outcome)
    if check and not outcome.has_failed:
        findings = tuple(_check_descent(trainer, run, monitor.history, first))
        if not (findings or monitor.was_interrupted):
            outcome, findings = _finished(trainer, run, monitor.steps)
        run = (
            run._replace(findings=findings)
            if outcome is run.outcome
            else ended_at(outcome, *findings)
        )
    return reviewed(run, monitor) if check else run


def _check_loader(stream: Stream, checkpoint: Checkpoint) -> None:
    """A finished checkpoint gives its answer with no step on these batches."""
    if (is_same := stream.is_as_recorded()) is False:
        raise checkpoint.refusal("another data set", "its loader began with other rows")
    if is_same is None:
        warn(
            "The result is from a finished checkpoint, whose loader may have given other data: "
            "the first rows are not known to be the same. If it does more than reshuffle them, "
            "delete the file."
        )


def _finished(trainer: Trainer, run: Run, steps: int) -> tuple[Outcome, tuple[Finding, ...]]:
    """A small model is held against its minimum, and taken there if `fit` chose the optimiser."""
    outcome, stream, parameters = run.outcome, trainer.stream, trainer.problem.parameters
    if not (run.fit.is_settled or (stream and stream.has_ended)):
        return outcome, ()
    texts, is_at_minimum = [], False
    if parameters.size <= _FEW_PARAMETERS and not run.fit.may_be_undertrained:
        rows = stream.sample(steps) if stream else trainer.problem.rows
        with using_x64(run.fit.density.dtype == np.float64):
            best, far = _distance(trainer, run, rows)
            if len(far) and trainer.is_default and (whole := _solve(run, rows)[1]).curvature:
                message = f"{trainer.name}, and finished by a default solver"
                outcome, far = Outcome(whole.at, message, outcome.status), far[:0]
        is_at_minimum = best is not None and not len(far)
        if best is not None and len(far):
            texts.append(
                f"Training ended far from the minimum: {parameters.describe(far[:1])} is "
                f"{outcome.at[far[0]]:.4g}, but the best value is near {best[far[0]]:.4g}. Train "
                "for longer or at another learning rate, or leave `optimizer` out."
            )
    if stream and stream.has_ended and not is_at_minimum:
        texts.append(
            f"The data ended after {steps} of the {trainer.max_steps} steps, so training is "
            "unfinished. Lower `max_steps`, or pass a loader that can start again."
        )
    if stream and stream.was_used:
        is_mixed = is_at_minimum or (trainer.anneals and steps >= _PASSES_TO_MIX * stream.length)
        if not (stream.length and is_mixed) and stream.is_in_order():
            texts.append(
                "The batches come in order: the rows of one stretch are unlike those of another, "
                "so the result favours some of them and is not the minimum for all. Shuffle them."
            )
    return outcome, (Finding(" ".join(texts)),) if texts else ()


def _solve(run: Run, rows: Rows) -> tuple[Objective, Outcome]:
    """Go on from where training ended with the default solvers, on these rows."""
    problem, at = run.fit.problem, run.outcome.at
    objective = Objective(
        dataclasses.replace(problem, rows=rows, held_out=None), run.fit.density.dtype
    )
    if not (start := objective.evaluate(at)).is_finite():
        return objective, run.outcome
    solvers = default_solvers(objective, start, steps := default_steps(len(at)), 0)
    return objective, minimise(solvers, start.at, steps, Monitor())


@np.errstate(all="ignore")
def _distance(trainer: Trainer, run: Run, rows: Rows) -> tuple[Vector | None, np.ndarray]:
    """The minimum on some of the rows, if there is one, and the entries that are far from it."""
    at, problem, used = run.outcome.at, run.fit.problem, rows.used()
    entries = sum(math.prod(array.shape[1:]) for array in jax.tree.leaves(rows))
    most = min(_CHEAP_ROWS // (30 + 2 * len(at)), _CHEAP_ENTRIES // entries)
    if min(rows.num_used(), most) < 10:  # Fewer rows say too little of the errors.
        return None, used[:0]
    if len(used) > most:
        rows = rows.take(np.sort(np.random.default_rng(0).choice(used, most, replace=False)))
    objective, found = _solve(run, rows)
    if not isinstance(found.curvature, DenseCurvature):
        return None, used[:0]
    if problem.held_out is not None:
        before, after = (trainer.mean_score(each, problem.held_out) for each in (at, found.at))
        if not after < before:
            return found.at, used[:0]  # Stopping short of the minimum was meant.
    covariance = sandwich(RowDerivatives(objective, found.at, Dependence()), found.curvature)
    jitter = 0 if trainer.anneals else _JITTER**2 / (trainer.batch_size or math.inf)
    allowed = max(_FAR**2 / min(rows.num_used(), _ROWS_FOR_ERRORS), jitter) * rows.num_used()
    # Data that the model fits exactly have no errors, so a last sliver of the way does not count.
    errors = np.sqrt(allowed * np.diagonal(covariance.generalised).clip(0))
    errors += 1e-3 * np.abs(found.at - problem.parameters.start).max()
    excess = np.abs(found.at - at - found.curvature.loose_part(found.at - at)) / errors
    return found.at, np.argsort(-excess)[: np.sum(excess > 1)]


def _check_descent(
    trainer: Trainer, run: Run, history: list[float], first_score: float
) -> Iterator[Finding]:
    """Why a run that did not fail may have gone wrong all the same."""
    parameters, at = trainer.problem.parameters, run.outcome.at

    def penalty(at: Vector) -> float:
        return float(trainer.problem.penalty_of(parameters.like_input(at)))

    reached_zero = any(value < _NEAR_ZERO for value in history)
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
