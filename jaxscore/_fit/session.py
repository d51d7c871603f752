"""A fit in progress: solve or train, check the outcome, and find its covariance."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NoReturn

import jax
import numpy as np
from jaxtyping import PyTree

from .._checks.flatness import has_slid_flat
from .._checks.probe import Probe
from .._checks.review import Checks, probe_of
from .._checks.spikes import has_collapsed
from .._checks.start import constant_columns, far_start
from .._core.precision import using_x64
from .._core.types import Iterate, Vector
from .._core.warnings import warn
from .._data.rows import Rows
from .._inference.effective import thinly_supported
from .._inference.jackknife import jackknife
from .._inference.sandwich import Dependence, Sandwich, sandwich
from .._rules.base import declared
from .._scoring.objective import Objective, precise_objective
from .._scoring.problem import Problem
from .._solvers.curvature import FEW_PARAMETERS, Curvature, DenseCurvature, dense_curvature
from .._solvers.monitor import Monitor
from .._solvers.outcome import Cause, Outcome
from .._solvers.smooth import SmoothSolver
from .restart import start_near_data
from .result import FitResult, assemble, standard_errors
from .training import Trainer

# After fewer steps than this, an untrained density is no surprise.
_STEPS_TO_SETTLE = 100
# After training, a model this small has its Hessian looked at, if that passes over no more rows
# than training did, or no more than this.
_FEW_TO_LOOK_CLOSER, _CHEAP_ROWS = 100, 10**6


@dataclasses.dataclass
class Session:
    """`whole` has the row numbers, and `data` the column names, that the user knows."""

    problem: Problem
    whole: Rows
    data: object
    dependence: Dependence
    monitor: Monitor
    covariance: bool | Literal["auto", "jackknife"]
    check: bool
    outcome: Outcome = dataclasses.field(init=False)
    mean_score: float = dataclasses.field(init=False)
    sandwich: Sandwich | None = None
    why_no_covariance: str = ""
    # Once the weights of modes are known to be unseen, no symptom of that needs a warning too.
    is_blind: bool = False

    def solve(self, max_steps: int | None) -> None:
        with precise_objective(self.problem) as objective:
            start = objective.evaluate(self.problem.parameters.start)
            held_out = objective.held_out_score(start.at) if objective.held_out_score else 0
            if start.is_finite() and np.isfinite(held_out):
                checks = Checks(self.problem, self.data) if self.check else None
                curvature = self._solve_from(start, objective, max_steps, checks)
            else:
                curvature = self._solve_without_start(objective, max_steps)
            if self._wants_covariance(full_batch=True):
                curvature = self._find_covariance(objective, curvature, is_minimum=bool(curvature))
            if not self.outcome.failure:
                self._warn_if_undetermined(curvature)

    def _solve_from(
        self, start: Iterate, objective: Objective, max_steps: int | None, checks: Checks | None
    ) -> Curvature | None:
        solver = SmoothSolver(objective, max_steps, self.monitor)
        outcome, curvature = solver.run(start, objective.held_out_score)
        self._accept(outcome, objective)
        if self.monitor.was_interrupted and outcome.stopped_early:
            self._review_solved(objective, checks, settled=False)
            return None
        # Warnings must wait while a second try may yet replace the result.
        is_doubtful = outcome.failure or solver.may_have_run_off
        is_doubtful = is_doubtful or (checks is not None and checks.is_flat(outcome.at))
        if not is_doubtful:
            self._review_solved(objective, checks)
            if not self.outcome.failure:
                solver.warn_if_rounded()
                return curvature
        probe = checks.probe if checks else probe_of(self.problem, self.data)
        may_retry = probe.is_continuous.any() and not solver.was_cut_short
        to_beat = np.inf if self.outcome.failure else objective.evaluate(outcome.at).value
        if may_retry and (second := self._solve_again(objective, probe, max_steps, to_beat)):
            self._review_solved(objective, checks)
            return second
        solver.warn_if_rounded()
        if is_doubtful:
            self._review_solved(objective, checks)
        if may_retry and self.outcome.failure and self.outcome.cause is not Cause.BLIND:
            self._explain(objective, probe)
        return curvature

    def _explain(self, objective: Objective, probe: Probe) -> None:
        """Put first any cause of the failure that the solver could not see."""
        outcome = self.outcome
        account = constant_columns(probe, outcome.at, outcome.account)
        if not (account or objective.is_quadratic) and (far := far_start(probe)):
            account = f"{far}. From this start, {outcome.account}"
        self.outcome = dataclasses.replace(outcome, account=account or outcome.account)

    def _solve_without_start(self, objective: Objective, max_steps: int | None) -> Curvature:
        """The objective is not finite at the start. A density may underflow far from the data."""
        try:
            refuse_start(self.problem, self.whole, objective.params(self.problem.parameters.start))
        except ValueError as refusal:
            if not objective.penalty(objective.start).is_finite():
                raise
            probe = probe_of(self.problem, self.data)
            if not (probe.is_continuous.any() and (far := far_start(probe))):
                raise
            if not (curvature := self._solve_again(objective, probe, max_steps)):
                raise ValueError(f"{str(refusal).rstrip()} It may be because {far}.") from None
        self._review_solved(objective, Checks(self.problem, self.data) if self.check else None)
        return curvature

    @np.errstate(all="ignore")
    def _solve_again(
        self, objective: Objective, probe: Probe, max_steps: int | None, to_beat: float = np.inf
    ) -> Curvature | None:
        """Accept a solve from a start near the data, but only if nothing about it is in doubt.

        It offers the checkpoint nothing: a resumed fit fails at once, and comes here again.
        """
        at = start_near_data(objective, probe)
        if at is None or not (start := objective.evaluate(at)).is_finite():
            return None
        with Monitor(False, None) as monitor:
            solver = SmoothSolver(objective, max_steps, monitor)
            outcome, curvature = solver.run(start, None)
        if outcome.failure or curvature is None or has_slid_flat(probe, outcome.at):
            return None
        value = objective.evaluate(outcome.at).value
        if value + np.sqrt(objective.eps) * abs(value) >= to_beat:  # It is no better.
            return None
        if has_collapsed(probe, outcome.at, _mean_score(objective, outcome.at)):
            return None
        # A parameter that mattered and no longer does is a sign of a model that has lost a part.
        beside = outcome.at + self.problem.parameters.nudged() - objective.start
        if objective.evaluate(beside).grad[curvature.undetermined()].any():
            return None
        solver.warn_if_rounded()
        self.monitor.record(monitor.history or [start.value])
        account = f"{outcome.account}, from a second start near the data"
        self._accept(dataclasses.replace(outcome, account=account), objective)
        return curvature

    def _accept(self, outcome: Outcome, objective: Objective) -> None:
        self.outcome, self.mean_score = outcome, _mean_score(objective, outcome.at)

    def _review_solved(
        self, objective: Objective, checks: Checks | None, settled: bool = True
    ) -> None:
        at, scorer, key = self.outcome.at, self.problem.scorer, self.problem.key
        self._review(
            checks,
            lambda rows: float(scorer.over_pieces(objective.params(at), rows, key, each=False)),
            settled,
        )

    def train(self, trainer: Trainer) -> None:
        parameters = self.problem.parameters
        if not trainer.starts_finite():
            refuse_start(self.problem, self.whole, parameters.like_input(parameters.start))
        has_x64 = jax.enable_x64.value
        checks_have_x64 = has_x64 or self.problem.dtype is np.float64
        with using_x64(checks_have_x64):
            checks = Checks(self.problem, self.data) if self.check else None
        self.outcome = trainer.run()
        at = self.outcome.at
        self.mean_score = trainer.mean_score(at)
        if self.check and (doubt := trainer.doubt(self.outcome, self.mean_score)):
            warn(doubt)
        settled = self.monitor.steps >= _STEPS_TO_SETTLE and not self.outcome.failure
        rescore = using_x64(has_x64)(lambda rows: trainer.mean_score(at, rows))
        with using_x64(checks_have_x64):
            self._review(checks, rescore, settled)
        wants_covariance = self._wants_covariance(trainer.is_full_batch, trainer.has_all_rows)
        # Steps alone cannot tell a redundant or infinite estimate from a slow one.
        looks_closer = (
            settled
            and checks is not None
            and checks.is_parametric
            and trainer.has_all_rows
            and not (self.problem.penalty or self.outcome.failure)
            and len(at) <= _FEW_TO_LOOK_CLOSER
            and len(at) * self.problem.rows.size <= max(trainer.rows_seen, _CHEAP_ROWS)
        )
        if not (wants_covariance or looks_closer):
            return
        with precise_objective(self.problem) as objective:
            curvature = dense_curvature(objective, at)
            if wants_covariance:
                self._find_covariance(objective, curvature)
            if looks_closer or self.sandwich:
                self._warn_if_undetermined(curvature)
            if looks_closer and declared(self.problem.scorer.rule).has_discrete_part:
                self._warn_if_infinite(objective)

    def _warn_if_infinite(self, objective: Objective) -> None:
        start = objective.evaluate(self.problem.parameters.start)
        solver = SmoothSolver(objective, 40, Monitor(False, None))
        outcome, _ = solver.run(start, objective.held_out_score)
        if outcome.cause is Cause.NO_ESTIMATE:
            warn(f"The result depends only on how long it was trained, because {outcome.account}.")

    def _review(
        self, checks: Checks | None, rescore: Callable[[Rows], float], settled: bool
    ) -> None:
        if checks is None:
            return
        if (
            self.outcome.stopped_early
            and self.monitor.best_step == 0
            and self.monitor.best is not None
        ):
            warn(
                "No step improved the held-out score, so the result is the starting parameters. "
                "Unless they were already good, lower the learning rate or use a simpler model."
            )
        else:
            self.outcome = checks.review(self.outcome, self.mean_score, rescore, settled)
            self.is_blind = checks.is_blind

    def _wants_covariance(self, full_batch: bool, has_all_rows: bool = True) -> bool:
        automatic = self.covariance == "auto"
        obstacles = {
            "the fit failed": self.outcome.failure,
            "`covariance` is False": self.covariance is False,
            "they need all the rows at once, and not a stream of batches": not has_all_rows,
            f"`covariance=True` is needed for over {FEW_PARAMETERS} parameters": automatic
            and self.problem.parameters.size > FEW_PARAMETERS,
            "`covariance=True` is needed with a penalty, minibatches or early stopping": automatic
            and (self.problem.penalty or not full_batch or self.outcome.stopped_early),
        }
        self.why_no_covariance = next((why for why, holds in obstacles.items() if holds), "")
        return not self.why_no_covariance

    def _find_covariance(
        self, objective: Objective, known: Curvature | None, is_minimum: bool = False
    ) -> Curvature | None:
        """The sandwich describes a minimum, so it is withheld from a point that is not one."""
        at, curvature = self.outcome.at, known
        if not isinstance(curvature, DenseCurvature):
            curvature = dense_curvature(objective, at)
        if curvature is not None and curvature.is_convex:
            found = sandwich(objective, at, curvature, self.dependence)
            distance = np.abs(curvature.inverse() @ objective.evaluate(at).grad)
            if is_minimum or not np.any(distance > standard_errors(found.covariance) / 2):
                if self.covariance == "jackknife":
                    found = jackknife(objective, at, curvature, self.dependence)
                self.sandwich = found
                self._warn_if_few_terms(objective, curvature)
                return curvature
        self.why_no_covariance = (
            "the parameters are not at a minimum of the score. Train for longer, or pass them "
            "to `fit` again with no `optimizer`, `batch_size` or `validation`"
        )
        if self.covariance in (True, "jackknife"):
            warn(f"There are no standard errors, because {self.why_no_covariance}.")
        return None

    def _warn_if_few_terms(self, objective: Objective, curvature: DenseCurvature) -> None:
        at, dependence = self.outcome.at, self.dependence
        if self.is_blind or not (
            self.check and (few := thinly_supported(objective, at, curvature, dependence))
        ):
            return
        if dependence.clusters is not None:
            terms, remedy = "clusters", "Use finer clusters if they are independent"
        elif dependence.lags:
            terms, remedy = "stretches of the series", "Use fewer `lags`"
        else:
            terms, remedy = "rows", "Look for outliers"
        if self.problem.rows.weights is not None:
            remedy += ", cap the largest `weights`"
        warn(
            f"The standard error of {self.problem.parameters.describe(list(few))} rests on too few "
            f"independent {terms} (in effect, as few as {min(few.values()):.1f}), so it may be far "
            f"too small. {remedy}, or pool or drop what only a few {terms} determine."
        )

    def _warn_if_undetermined(self, curvature: Curvature | None) -> None:
        if self.is_blind:
            return
        if self.check and curvature and len(loose := np.flatnonzero(curvature.undetermined())):
            warn(
                f"The data do not determine {self.problem.parameters.describe(loose)}: other "
                "values score just as well, to this precision. Remove or freeze a constant term, a "
                "redundant parameter (both triangles of a symmetric matrix, say), or a constant or "
                "duplicated column. Centre data that are far from 0 for their spread."
            )

    def result(self) -> FitResult:
        result = assemble(
            self.problem.parameters,
            self.outcome.at,
            self.sandwich,
            self.monitor.history,
            self.monitor.held_out_history,
            best_step=self.monitor.best_step if self.outcome.at is self.monitor.best else None,
            mean_score=self.mean_score,
            converged=not self.outcome.failure,
            status=self.outcome.status,
            num_steps=self.monitor.steps,
            _num_rows=self.problem.rows.num_used(),
            _account=self.outcome.account,
            _why_no_covariance=self.why_no_covariance,
        )
        if self.check and result.covariance is not None:
            self._warn_if_rounded(result.estimate, standard_errors(result.covariance))
        return result

    def _warn_if_rounded(self, at: Vector, errors: Vector) -> None:
        parameters = self.problem.parameters
        kept = parameters.ravel(parameters.floats_at(at))
        is_exact = errors < 1e-13 * np.abs(at)  # Such an error is only rounding.
        if len(lost := np.flatnonzero((np.abs(kept - at) > errors) & ~is_exact)):
            warn(
                f"The precision of `params` (float32, or less) rounds {parameters.describe(lost)} "
                "by more than a standard error. `estimate` keeps every digit. Centre the data, or "
                "turn on `jax_enable_x64`."
            )


def _mean_score(objective: Objective, at: Vector) -> float:
    return objective.evaluate(at).value - objective.penalty(at).value


def refuse_start(problem: Problem, whole: Rows, params: PyTree) -> NoReturn:
    """Say why the objective is not finite at the start: name a bad row, if there is one."""
    for rows, name in ((whole, "`data`"), (problem.held_out, "`validation`")):
        if rows is not None:
            problem.scorer.explain(params, rows, problem.key, name, finite=True)
    raise ValueError(
        "Every row has a finite score at the starting parameters, but the objective or its "
        "gradient is not finite. Start away from points where the model or the penalty has "
        "no derivative, such as a norm or a square root at 0."
    )
