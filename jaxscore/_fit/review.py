"""A solver's outcome with what the checks make of it, and why a start may be refused."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import PyTree

from .._checks.findings import Finding, Fit, Severity
from .._checks.review import check_fit
from .._data.rows import Rows
from .._scoring.density import Density
from .._scoring.problem import Problem
from .._solvers.solver import Cause, Outcome, Status
from .monitor import Monitor

# These are not how a solver ends when a parameter that the rule cannot see wanders off.
_OWN_CAUSES = {Cause.NOT_FINITE, Cause.BAD_BATCH, Cause.CONSTANT, Cause.OUT_OF_STEPS}


class Run(NamedTuple):
    """How a fit ended, before its covariance is found. `fit` is what the checks are given."""

    outcome: Outcome
    fit: Fit
    findings: tuple[Finding, ...] = ()

    @property
    def is_explained(self) -> bool:
        """Whether a cause has been found, whose symptoms need no warning of their own."""
        return any(finding.severity is Severity.CAUSE for finding in self.findings)


def ended(
    outcome: Outcome,
    problem: Problem,
    density: Density,
    score: Callable[[Rows | None], float],
    *,
    is_trained: bool,
    is_settled: bool,
) -> Run:
    """`score` gives the mean score at the outcome, of some rows or else of the problem's."""
    facts = outcome.has_failed, is_trained, is_settled, outcome.stopped_early
    return Run(outcome, Fit(density.at(outcome.at), problem, score(None), score, *facts))


def reviewed(run: Run, monitor: Monitor | None = None) -> Run:
    """The run with its findings. One that is an error, or explains a failure, ends it as such."""
    outcome, kept = run.outcome, []
    if monitor and outcome.at is monitor.best and monitor.best_step == 0 and not outcome.has_failed:
        message = (
            "No step improved the held-out score, so the result is the starting parameters. "
            "Unless they were already good, lower the learning rate or use a simpler model."
        )
        return run._replace(findings=(*run.findings, Finding(message)))
    for finding in check_fit(run.fit):
        explains = finding.severity is Severity.CAUSE and outcome.cause not in (None, *_OWN_CAUSES)
        if explains or finding.severity is Severity.ERROR:
            cause = Cause.EXPLAINED if explains else Cause.CHECK
            changes = {"message": finding.clause, "status": Status.FAILED, "cause": cause}
            outcome = dataclasses.replace(outcome, **changes)
        else:
            kept.append(finding)
    return Run(outcome, run.fit, (*run.findings, *kept))


def refuse_start(problem: Problem, params: PyTree) -> ValueError:
    """Why the objective is not finite at the start: a bad row, if there is one."""
    try:
        for rows, name in (
            (problem.given or problem.rows, "`data`"),
            (problem.held_out, "`validation`"),
        ):
            if rows is not None:
                problem.scorer.explain(params, rows, problem.key, name, finite=True)
    except ValueError as error:
        return error
    return ValueError(
        "Every row has a finite score at the starting parameters, but the objective or its "
        "gradient is not finite. Start away from points where the model or the penalty has "
        "no derivative, such as a norm or a square root at 0."
    )
