"""`fit`: check the request, choose a solver, and assemble the result."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from .._rules import is_concrete
from .._types import Model, Rule
from .curvature import Curvature, DenseCurvature
from .doubts import warn
from .monitor import Monitor, Outcome
from .objective import Objective, Problem, precise_objective
from .parameters import Parameters
from .result import FitError, FitResult, standard_errors
from .rows import Rows, read_rows
from .sandwich import Sandwich, sandwich
from .scoring import Scorer, check_count, check_key
from .solvers import FEW_PARAMETERS, Solver
from .training import Trainer, default_optimizer
from .validation import split_rows

_MOST_PARAMETERS_FOR_COVARIANCE = 10_000


def fit(
    rule: Rule,
    logdensity: Model,
    params: PyTree,
    data: Any,
    *,
    covariates: PyTree = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    validation: Any = None,
    penalty: Callable[[PyTree], Any] | None = None,
    frozen: PyTree = None,
    covariance: bool | Literal["auto"] = "auto",
    progress: bool | None = None,
    check: bool = True,
    throw: bool = True,
) -> FitResult:
    """Find θ̂ = argmin Σ wᵢ S(dataᵢ, θ) / Σ wᵢ + penalty(θ), starting from `params`.

    With no `optimizer` or `batch_size` it solves in float64: by linear algebra if the objective
    is provably quadratic, and otherwise by L-BFGS and Newton's method. With either, it trains
    for `max_steps` in the parameters' dtype, drawing fresh noise at each step.

    Args:
        rule, logdensity, data, covariates, weights: as for `loss`.
        params: float arrays are estimated, and so are Python numbers outside Equinox modules.
        key: for a stochastic rule. It also seeds the batches and the validation split.
        optimizer: any optax transformation. The default with `batch_size` is Adam.
        validation: a fraction of the rows, an array of other rows, or a dict of `data`,
            `covariates` and `weights`. The fit stops early and returns its best parameters.
        penalty: a function of the parameters, added to the mean score.
        frozen: a prefix of `params` with True, or a boolean mask, for what is to stay as given.
        covariance: whether to compute standard errors. "auto" does for an unpenalised
            full-batch fit of up to 500 parameters that ends at a minimum.
        progress: whether to show a bar. By default a long fit does, in a terminal or notebook.
        check: whether to warn of parameters that the data do not determine.
        throw: if False, a failed fit returns its last result instead of raising `FitError`.

    >>> normal = lambda p, x: -p["precision"] * (x - p["mean"]) ** 2 / 2
    >>> result = fit(Hyvarinen(), normal, {"mean": 0, "precision": 1}, [1.0, 2.0, 3.0, 6.0])
    >>> result.estimate.round(4).tolist()  # the sample mean, and 1/variance
    [3.0, 0.2857]
    """
    if not is_concrete(params, data, covariates, weights, key):
        raise TypeError("`fit` cannot run under `jit`, `vmap` or `grad`. Use `loss` there.")
    trains = _check_solver_settings(optimizer, batch_size, max_steps)
    check_key(key)
    scorer, parameters = Scorer(rule, logdensity), Parameters(params, frozen)
    _check_covariance_setting(covariance, parameters)
    with contextlib.nullcontext() if trains else jax.enable_x64(True):
        whole = read_rows(rule, data, covariates, weights)
        problem = Problem(
            scorer, parameters, *split_rows(rule, whole, validation, key), key, penalty
        )

    with Monitor(progress, max_steps if trains else None) as monitor:
        run = _Run(problem, whole, monitor, covariance, check)
        if trains:
            assert max_steps is not None
            optimizer = default_optimizer(max_steps) if optimizer is None else optimizer
            run.train(Trainer(problem, optimizer, batch_size, max_steps))
        else:
            run.solve(max_steps)
    result = run.result()
    if throw and not result.converged:
        raise FitError(f"The fit did not converge: {run.outcome.account}.", result)
    return result


def _check_solver_settings(optimizer: Any, batch_size: int | None, max_steps: int | None) -> bool:
    """Whether the request is to train with an optimiser."""
    check_count(batch_size, "batch_size")
    check_count(max_steps, "max_steps")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "`optimizer` must be an optax transformation, such as `optax.adam(1e-3)`, "
            f"got {optimizer!r}."
        )
    trains = optimizer is not None or batch_size is not None
    if trains and max_steps is None:
        raise ValueError(
            "With `optimizer` or `batch_size`, say how long to train: pass `max_steps`."
        )
    return trains


def _check_covariance_setting(covariance: Any, parameters: Parameters) -> None:
    if not isinstance(covariance, bool) and covariance != "auto":
        raise ValueError(f'`covariance` must be True, False or "auto", got {covariance!r}.')
    if covariance is True and parameters.size > _MOST_PARAMETERS_FOR_COVARIANCE:
        raise ValueError(
            f"The covariance of {parameters.size:,} parameters takes "
            f"{8 * parameters.size**2 / 1e9:,.1f} GB, and several times that to compute. Pass "
            f"`covariance=False`, or freeze all but {_MOST_PARAMETERS_FOR_COVARIANCE:,}."
        )


@dataclasses.dataclass
class _Run:
    """A fit in progress. `whole` is the data as given, whose row numbers the user knows."""

    problem: Problem
    whole: Rows
    monitor: Monitor
    covariance: bool | Literal["auto"]
    check: bool
    outcome: Outcome = dataclasses.field(init=False)
    mean_score: float = dataclasses.field(init=False)
    sandwich: Sandwich | None = None
    why_no_covariance: str = ""

    def solve(self, max_steps: int | None) -> None:
        with precise_objective(self.problem) as objective:
            start = objective.evaluate(self.problem.parameters.start)
            held_out = 0 if objective.held_out is None else objective.held_out_score(start.at)
            if not (start.is_finite() and np.isfinite(held_out)):
                self._refuse_start(objective.params(start.at))
            solver = Solver(objective, self.monitor, max_steps)
            self.outcome = solver.run(start)
            at = self.outcome.at
            penalty = self.problem.penalty and self.problem.penalty_of(objective.params(at))
            self.mean_score = objective.evaluate(at).value - float(penalty or 0)
            curvature = solver.curvature
            if self._wants_covariance(full_batch=True):
                curvature = self._find_covariance(objective, curvature)
            self._warn_if_undetermined(curvature)

    def train(self, trainer: Trainer) -> None:
        parameters = self.problem.parameters
        if not trainer.starts_finite():
            self._refuse_start(parameters.like_input(parameters.start))
        self.outcome = trainer.run(self.monitor)
        self.mean_score = trainer.mean_score(self.outcome.at)
        if self._wants_covariance(trainer.is_full_batch):
            with precise_objective(self.problem) as objective:
                self._warn_if_undetermined(self._find_covariance(objective, None))

    def _refuse_start(self, params: PyTree) -> None:
        problem = self.problem
        for rows, name in ((self.whole, "`data`"), (problem.held_out, "`validation`")):
            if rows is not None:
                problem.scorer.explain(params, rows, problem.key, name, finite=True)
        raise ValueError(
            "Every row has a finite score at the starting parameters, but the objective or its "
            "gradient is not finite. Start away from points where the model or the penalty has "
            "no derivative, such as a norm or a square root at 0."
        )

    def _wants_covariance(self, full_batch: bool) -> bool:
        automatic = self.covariance == "auto"
        obstacles = {
            "the fit failed": self.outcome.failure,
            "`covariance` is False": self.covariance is False,
            f"`covariance=True` is needed for over {FEW_PARAMETERS} parameters": automatic
            and self.problem.parameters.size > FEW_PARAMETERS,
            "`covariance=True` is needed with a penalty, minibatches or early stopping": automatic
            and (self.problem.penalty or not full_batch or self.outcome.stopped_early),
        }
        self.why_no_covariance = next((why for why, holds in obstacles.items() if holds), "")
        return not self.why_no_covariance

    def _find_covariance(self, objective: Objective, known: Curvature | None) -> Curvature | None:
        """The sandwich describes a minimum, so it is withheld from a point that is not one."""
        at, curvature = self.outcome.at, known
        if not isinstance(curvature, DenseCurvature):
            hessian = objective.hessian(at)
            finite = np.isfinite(hessian).all()
            curvature = DenseCurvature(hessian, objective.eps) if finite else None
        if curvature is not None and curvature.is_convex:
            found = sandwich(objective, at, curvature)
            distance = np.abs(curvature.inverse() @ objective.evaluate(at).grad)
            if known is not None or not np.any(distance > standard_errors(found.covariance) / 2):
                self.sandwich = found
                return curvature
        self.why_no_covariance = (
            "the parameters are not at a minimum of the score. Train for longer, or pass them "
            "to `fit` again with no `optimizer`, `batch_size` or `validation`"
        )
        if self.covariance is True:
            warn(f"There are no standard errors, because {self.why_no_covariance}.")
        return None

    def _warn_if_undetermined(self, curvature: Curvature | None) -> None:
        if self.check and curvature and len(loose := np.flatnonzero(curvature.undetermined())):
            warn(
                f"The data do not determine {self.problem.parameters.describe(loose)}: other "
                "values score just as well. A constant term or a redundant parameter, such as "
                "both triangles of a symmetric matrix, can be removed or `frozen`."
            )

    def result(self) -> FitResult:
        parameters, found = self.problem.parameters, self.sandwich
        return FitResult(
            params=parameters.like_input(self.outcome.at),
            stderr=found and parameters.like_input(standard_errors(found.covariance), 0),
            estimate=self.outcome.at,
            covariance=None if found is None else found.covariance,
            mean_score=self.mean_score,
            criterion=None if found is None else self.mean_score + found.optimism,
            converged=not self.outcome.failure,
            num_steps=self.monitor.steps,
            history=np.array(self.monitor.history),
            _parameters=parameters,
            _num_rows=len(self.problem.rows.used()),
            _account=self.outcome.account,
            _why_no_covariance=self.why_no_covariance,
        )
