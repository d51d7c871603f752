"""`fit_path`: ℓ1-penalised fits over a range of strengths, each started from the one before."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PyTree

from .._rules import is_concrete
from .._types import Model, Rule
from .derivatives import Derivatives
from .doubts import warn
from .monitor import Monitor
from .objective import Iterate, Objective, Problem, precise_objective
from .parameters import Parameters, Vector, leaf_name
from .proximal import PROHIBITIVE, ProximalNewton, Solution, penalized_value
from .result import FitError
from .rows import read_rows
from .scoring import Scorer, check_count

_NUM_STRENGTHS = 50
_MOST_FAILURES_IN_A_ROW = 3

PerStrength = Float[np.ndarray, " strengths"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PathResult:
    """The minimisers θ̂(λ) of mean score + λ Σ penalizedᵢ |θᵢ|. It holds no data.

    Attributes:
        strengths: each λ, in the order given, or decreasing if `fit_path` chose them.
        params: a tree like the one given, with each estimated leaf stacked on a new axis 0.
            An entry that the penalty removes is exactly 0.
        objective: the mean score plus the penalty at each strength.
        converged: whether each fit meets the conditions for a minimum. Where it is False,
            `params` and `objective` describe the last good point, which is not a solution.

    >>> normal = lambda mean, x: -((x - mean) ** 2) / 2
    >>> path = fit_path(Hyvarinen(), normal, 0.0, [1.0, 3.0], penalized=1, strengths=[3, 0.5])
    >>> path.params.tolist(), path.objective.round(3).tolist(), path.converged.tolist()
    ([0.0, 1.5], [1.5, 0.375], [True, True])
    """

    strengths: PerStrength
    params: PyTree
    objective: PerStrength
    converged: Bool[np.ndarray, " strengths"]
    _estimates: Float[np.ndarray, "strengths free"]
    _multipliers: Vector
    _parameters: Parameters

    def __repr__(self) -> str:
        counts = np.count_nonzero(self._estimates[:, self._multipliers > 0], axis=1)
        return (
            f"PathResult({len(self.strengths)} strengths from {self.strengths[0]:.4g} to "
            f"{self.strengths[-1]:.4g}, {self.converged.sum()} converged; {counts[0]} to "
            f"{counts[-1]} of {np.count_nonzero(self._multipliers)} penalised entries are not 0)"
        )


def fit_path(
    rule: Rule,
    logdensity: Model,
    params: PyTree,
    data: Any,
    *,
    penalized: PyTree,
    strengths: Any = None,
    covariates: PyTree = None,
    weights: Any = None,
    frozen: PyTree = None,
    max_steps: int | None = None,
    progress: bool | None = None,
    throw: bool = True,
) -> PathResult:
    """Find θ̂(λ) = argmin Σ wᵢ S(dataᵢ, θ) / Σ wᵢ + λ Σ penalizedⱼ |θⱼ| for each strength λ.

    The strengths are solved from the largest down, in float64, each from the solution before.

    Args:
        rule: any deterministic rule.
        logdensity, params, data, covariates, weights, frozen, progress: as for `fit`.
        penalized: a prefix of `params` with a non-negative multiplier, a bool or an array of
            them at each leaf. Entries with 0, False or None are not penalised.
        strengths: non-negative numbers in any order. The default is 50, evenly spaced in their
            logarithm from the least that makes every penalised entry 0 down to 1/1000 of it, or
            1/100 if there are no more rows than parameters. If the objective has no minimum
            below one of these, the path ends there with a warning.
        max_steps: the most Newton steps at each strength.
        throw: if False, a path with failed fits is returned instead of raising `FitError`.

    >>> normal = lambda mean, x: -jnp.sum((x - mean) ** 2) / 2
    >>> data = [[3.0, 0.0], [3.0, 2.0]]  # each mean moves λ towards 0, and stops there
    >>> path = fit_path(Hyvarinen(), normal, jnp.zeros(2), data, penalized=1, strengths=[2, 0.5])
    >>> path.params.tolist()
    [[1.0, 0.0], [2.5, 0.5]]
    """
    if not is_concrete(params, data, covariates, weights, penalized, strengths):
        raise TypeError("`fit_path` cannot run under `jit`, `vmap` or `grad`. Use `loss` there.")
    check_count(max_steps, "max_steps")
    given = None if strengths is None else _read_strengths(strengths)
    scorer, parameters = Scorer(rule, logdensity), Parameters(params, frozen)
    multipliers, frozen_penalty = _read_multipliers(penalized, params, parameters)
    with jax.enable_x64(True):
        rows = read_rows(rule, data, covariates, weights)
    problem = Problem(scorer, parameters, rows, None, None, None)

    try:
        with precise_objective(problem) as objective:
            tracker = _Tracker(objective, multipliers, max_steps)
            strengths, solutions = tracker.follow(given, progress)
    except ValueError as error:
        if "`key=" in str(error):
            raise ValueError(
                "`fit_path` needs a deterministic rule, but this one draws random numbers. Use "
                "`Hyvarinen`, or wrap the rule in a function that gives it a fixed key."
            ) from error
        raise

    estimates = np.stack([solution.iterate.at for solution in solutions])
    scores = np.array([solution.iterate.value for solution in solutions])
    result = PathResult(
        strengths=strengths,
        params=_stacked(parameters, estimates),
        objective=scores + strengths * (np.abs(estimates) @ multipliers + frozen_penalty),
        converged=np.array([not solution.failure for solution in solutions]),
        _estimates=estimates,
        _multipliers=multipliers,
        _parameters=parameters,
    )
    if throw and len(failed := np.flatnonzero(~result.converged)):
        first = failed[np.argmax(strengths[failed])]
        raise FitError(
            f"The path did not converge at {len(failed)} of {len(strengths)} strengths. At the "
            f"largest of them, {strengths[first]:.6g}, {solutions[first].failure}.",
            result,
        )
    return result


class _Tracker:
    """Follows the solution as the strength falls."""

    def __init__(self, objective: Objective, multipliers: Vector, max_steps: int | None):
        self._objective, self._multipliers = objective, multipliers
        self._problem, self._penalized = objective.problem, multipliers > 0
        derivatives = Derivatives(objective)
        self._evaluate, self._solver = derivatives.evaluate, ProximalNewton(derivatives, max_steps)
        self._reached: list[tuple[float, Iterate]] = []

    def follow(
        self, given: PerStrength | None, progress: bool | None
    ) -> tuple[PerStrength, list[Solution]]:
        with Monitor(progress, _NUM_STRENGTHS if given is None else len(given)) as monitor:
            first = self._first_solution(must_be_sparse=given is None)
            strengths = self._choose_strengths(first.iterate) if given is None else given
            if given is None and first.failure:
                return strengths[:1], [first]
            found: dict[float, Solution] = {}
            latest, failures = first, 0
            for strength in np.sort(strengths)[::-1]:
                # An objective with no minimum has none under a weaker penalty either.
                hopeless = latest.is_unbounded or failures == _MOST_FAILURES_IN_A_ROW
                if strength not in found and not hopeless:
                    latest = self._solve(strength, first.iterate)
                    failures = failures + 1 if latest.failure else 0
                found[strength] = latest
                monitor.record([penalized_value(latest.iterate, strength * self._multipliers)])
        if given is None and latest.is_unbounded and self._reached:
            strengths = strengths[strengths >= self._reached[-1][0]]
            warn(f"The path ends at strength {strengths[-1]:.6g}. Below it {latest.failure}.")
        self._warn_if_undetermined()
        return strengths, [found[strength] for strength in strengths]

    def _first_solution(self, must_be_sparse: bool) -> Solution:
        """The fit with every penalised entry 0 if that is wanted, and otherwise the given start."""
        objective, start = self._objective, self._problem.parameters.start
        # The start of a quadratic objective cannot choose between minima, so the best is used.
        if must_be_sparse or objective.is_quadratic:
            sparse = self._evaluate(np.where(self._penalized, 0, start))
            if sparse.is_finite():
                found = self._solver.solve(sparse, PROHIBITIVE * self._penalized)
                return found if must_be_sparse or found.is_unbounded else Solution(found.iterate)
        if not (iterate := self._evaluate(start)).is_finite():
            self._problem.scorer.explain(
                objective.params(start), self._problem.rows, None, finite=True
            )
            raise ValueError(
                "Every row has a finite score at the starting parameters, but the gradient is not "
                "finite. Start away from points where the model has no derivative."
            )
        if must_be_sparse:
            raise ValueError(
                "The score or its gradient is not finite when every penalised parameter is 0, so "
                "there is no largest strength to begin from. Leave out of `penalized` whatever "
                "cannot be 0, such as a scale or the diagonal of a precision, or pass `strengths`."
            )
        return Solution(iterate)

    def _choose_strengths(self, sparse: Iterate) -> PerStrength:
        largest = np.max(np.abs(sparse.grad[self._penalized]) / self._multipliers[self._penalized])
        if largest == 0:
            raise ValueError(
                "With every penalised parameter 0 the score has no slope in any of them, so no "
                "strength would move them. This happens when they enter as products, like the "
                "loadings of a factor model. Pass `strengths`, and start them away from 0."
            )
        many_rows = len(self._problem.rows.used()) > len(sparse.at)
        return largest * np.geomspace(1, 1e-3 if many_rows else 1e-2, _NUM_STRENGTHS)

    def _solve(self, strength: float, first: Iterate) -> Solution:
        thresholds = strength * self._multipliers
        start = self._predict(strength) if self._reached else first
        found = self._solver.solve(start, thresholds)
        if (revived := self._revive(found.iterate)) is not None:
            other = self._solver.solve(revived, thresholds)
            values = (penalized_value(each.iterate, thresholds) for each in (other, found))
            if not other.failure and (found.failure or next(values) < next(values)):
                found = other
        if found.is_unbounded:
            return dataclasses.replace(
                found, iterate=self._reached[-1][1] if self._reached else first
            )
        if not found.failure:
            self._reached.append((strength, found.iterate))
        return found

    def _predict(self, strength: float) -> Iterate:
        """Continue the line through the last two solutions, if that improves on the last."""
        near, last = self._reached[-1]
        if len(self._reached) < 2:
            return last
        far, before = self._reached[-2]
        reach = min((near - strength) / (far - near), 3)
        step = reach * (last.at - before.at)
        if self._objective.is_quadratic:
            grad = last.grad + reach * (last.grad - before.grad)
            guess = Iterate(last.at + step, last.value + (last.grad + grad) @ step / 2, grad)
        else:
            crossed = self._penalized & (last.at * (last.at + step) <= 0)
            guess = self._evaluate(np.where(crossed, 0, last.at + step))
        thresholds = strength * self._multipliers
        lower = penalized_value(guess, thresholds) < penalized_value(last, thresholds)
        return guess if guess.is_finite() and lower else last

    def _revive(self, iterate: Iterate) -> Iterate | None:
        """A second start for entries at 0 with no slope, which no weaker penalty would release."""
        start = self._problem.parameters.start
        stuck = self._penalized & (iterate.at == 0) & (iterate.grad == 0) & (start != 0)
        if self._objective.is_quadratic or not stuck.any():
            return None
        revived = self._evaluate(np.where(stuck, start, iterate.at))
        return revived if revived.is_finite() and revived.value != iterate.value else None

    def _warn_if_undetermined(self) -> None:
        if not self._reached:
            return
        if len(loose := self._solver.undetermined(self._reached[-1][1], ~self._penalized)):
            warn(
                f"The data do not determine {self._problem.parameters.describe(loose)}: other "
                "values score just as well. A constant term or a redundant parameter can be "
                "removed, `frozen` or `penalized`."
            )


def _read_strengths(strengths: Any) -> PerStrength:
    try:
        values = np.array(strengths, float, ndmin=1)
    except (TypeError, ValueError):
        raise TypeError(f"`strengths` must be a sequence of numbers, got {strengths!r}.") from None
    if values.ndim != 1 or not values.size or not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError(
            f"`strengths` must be one or more finite, non-negative numbers, got {strengths!r}. "
            "Leave it out to have them chosen."
        )
    return values


def _read_multipliers(
    penalized: PyTree, params: PyTree, parameters: Parameters
) -> tuple[Vector, float]:
    """The multipliers of the free entries, and Σ multiplier × |value| over the frozen ones."""

    def check(path: Any, leaf: Any, multiplier: Any) -> Any:
        if leaf is None:
            return None
        array = np.asarray(multiplier)
        if array.dtype.kind not in "biuf" or array.shape not in ((), leaf.shape):
            raise ValueError(
                f"`penalized` at `{leaf_name(path)}` must be a number, a bool or an array of shape "
                f"{leaf.shape}, got {array.dtype} of shape {array.shape}."
            )
        if not np.all(np.isfinite(array) & (array >= 0)):
            raise ValueError(
                f"`penalized` at `{leaf_name(path)}` must be finite and non-negative. To hold an "
                "entry at 0, start it there and use `frozen`."
            )
        return np.broadcast_to(array.astype(float), leaf.shape)

    tree = jax.tree.map_with_path(
        check, parameters.floats, _spread(penalized, params), is_leaf=_is_none
    )
    if not (multipliers := parameters.ravel(tree)).any():
        raise ValueError(
            "`penalized` is 0 for every free parameter. Give some a positive multiplier, or use "
            "`fit`."
        )
    whole = Parameters(parameters.floats)
    at_zero = np.abs(whole.start) @ whole.ravel(tree) - np.abs(parameters.start) @ multipliers
    return multipliers, float(at_zero) if whole.size > parameters.size else 0.0


def _spread(penalized: PyTree, params: PyTree) -> PyTree:
    """The prefix, repeated down to the leaves of `params`."""

    def repeat(multiplier: Any, subtree: PyTree) -> PyTree:
        return jax.tree.map(lambda _: 0 if multiplier is None else multiplier, subtree)

    refusal = None
    for is_leaf in (_is_none, _is_none_or_numbers):
        try:
            return jax.tree.map(repeat, penalized, params, is_leaf=is_leaf)
        except ValueError as error:
            refusal = refusal or error
    raise ValueError(
        "`penalized` must have the structure of `params`, or of its upper levels, with a "
        f"multiplier or an array of them at each leaf: {refusal}"
    )


def _is_none(node: Any) -> bool:
    return node is None


def _is_none_or_numbers(node: Any) -> bool:
    if isinstance(node, list | tuple):
        return all(isinstance(leaf, numbers.Real | np.bool_) for leaf in jax.tree.leaves(node))
    return node is None


def _stacked(parameters: Parameters, estimates: Float[np.ndarray, "strengths free"]) -> PyTree:
    def stack(estimated: Any, *leaves: Any) -> Any:
        return leaves[0] if estimated is None else jnp.asarray(np.stack(leaves))

    trees = map(parameters.like_input, estimates)
    return jax.tree.map(stack, parameters.floats, *trees, is_leaf=_is_none)
