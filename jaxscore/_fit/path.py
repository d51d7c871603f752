"""`fit_path`: ℓ1-penalised fits over a range of strengths, each started from the one before."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PyTree
from numpy.typing import ArrayLike

from .._checking import MissingKey, is_concrete, optional_count
from .._checks.review import Checks
from .._data.rounding import warn_if_already_rounded
from .._data.rows import read_rows, with_names
from .._data.sharding import is_spread, on_device_of, to_host
from .._parameters import Parameters
from .._scoring.objective import Objective, Problem, precise_objective
from .._scoring.scoring import Scorer
from .._solvers.l1.continuation import Continuation, PerStrength
from .._solvers.monitor import Monitor
from .._solvers.products import Mask
from .._types import AnyRule, Iterate, Model, Vector
from .result import FitError
from .session import refuse_start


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
    rule: AnyRule,
    logdensity: Model,
    params: PyTree,
    data: object,
    *,
    penalized: PyTree,
    strengths: ArrayLike | None = None,
    covariates: PyTree = None,
    weights: ArrayLike | None = None,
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
    optional_count(max_steps, "max_steps")
    given = None if strengths is None else _read_strengths(strengths)
    data = with_names(rule, data)
    # The fit places its own arrays, so a mesh that the user has set must not.
    with jax.set_mesh(None), on_device_of(data):
        inputs = to_host((data, covariates, weights))
        params = to_host(params) if is_spread(params) else params
        scorer, parameters = Scorer(rule, logdensity), Parameters(params, frozen)
        multipliers, frozen_penalty = _read_multipliers(penalized, parameters)
        with jax.enable_x64(True):
            problem = Problem(scorer, parameters, read_rows(rule, *inputs), None, None, None)
            warn_if_already_rounded(*inputs[:2])
        with _without_a_key(), precise_objective(problem, many_calls=True) as objective:
            start = _first_iterate(objective, multipliers > 0, must_be_sparse=given is None)
            checks, path = Checks(problem, data), Continuation(objective, multipliers, max_steps)
            # With few rows, weak penalties overfit or leave no minimum.
            weakest = 1e-3 if problem.rows.num_used() > parameters.size else 1e-2
            strengths = np.geomspace(1, weakest, 50) if given is None else given
            with Monitor(progress, len(strengths)) as monitor:
                strengths, solutions = path.follow(start, strengths, given is None, monitor)
            if not (least := solutions[np.argmin(strengths)]).cause:
                checks.review_path(least.iterate.at)

    estimates = np.stack([solution.iterate.at for solution in solutions])
    scores = np.array([solution.iterate.value for solution in solutions])
    result = PathResult(
        strengths=strengths,
        params=_stacked(parameters, estimates),
        objective=scores + strengths * (np.abs(estimates) @ multipliers + frozen_penalty),
        converged=np.array([not solution.cause for solution in solutions]),
        _estimates=estimates,
        _multipliers=multipliers,
        _parameters=parameters,
    )
    if throw and len(failed := np.flatnonzero(~result.converged)):
        first = failed[np.argmax(strengths[failed])]
        raise FitError(
            f"The path did not converge at {len(failed)} of {len(strengths)} strengths. At the "
            f"largest of them, {strengths[first]:.6g}, {solutions[first].account}.",
            result,
        )
    return result


def _first_iterate(objective: Objective, penalized: Mask, must_be_sparse: bool) -> Iterate:
    """The given start, with every penalised entry 0 unless that may lose a minimum."""
    problem, start = objective.problem, objective.start
    if must_be_sparse or objective.is_quadratic:
        sparse = objective.evaluate(np.where(penalized, 0, start))
        if sparse.is_finite():
            return sparse
    if not (iterate := objective.evaluate(start)).is_finite():
        refuse_start(problem, problem.rows, objective.params(start))
    if must_be_sparse:
        raise ValueError(
            "The score or its gradient is not finite when every penalised parameter is 0, so "
            "there is no largest strength to begin from. Leave out of `penalized` whatever "
            "cannot be 0, such as a scale or the diagonal of a precision, or pass `strengths`."
        )
    return iterate


@contextlib.contextmanager
def _without_a_key() -> Iterator[None]:
    """A stochastic rule asks for `key=`, which `fit_path` does not take."""
    try:
        yield
    except MissingKey as error:
        raise ValueError(
            "`fit_path` needs a deterministic rule, but this one draws random numbers. Use "
            "`Hyvarinen`, or wrap the rule in a function that gives it a fixed key."
        ) from error


def _read_strengths(strengths: ArrayLike) -> PerStrength:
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


def _read_multipliers(penalized: PyTree, parameters: Parameters) -> tuple[Vector, float]:
    """The multipliers of the free entries, and Σ multiplier × |value| over the frozen ones."""
    leaves = parameters.for_each_entry(penalized, "penalized", float)
    each = np.concatenate([leaf.ravel() for leaf in leaves])
    if not np.all(np.isfinite(each) & (each >= 0)):
        raise ValueError(
            "`penalized` must be finite and non-negative. To hold an entry at 0, start it there "
            "and use `frozen`."
        )
    multipliers, held = each[~parameters.is_frozen], each[parameters.is_frozen]
    if not multipliers.any():
        raise ValueError(
            "`penalized` is 0 for every free parameter. Give some a positive multiplier, or use "
            "`fit`."
        )
    # A frozen value that is not penalised may be infinite.
    return multipliers, float(held[held > 0] @ np.abs(parameters.frozen_values[held > 0]))


def _stacked(parameters: Parameters, estimates: Float[np.ndarray, "strengths free"]) -> PyTree:
    def stack(estimated: np.ndarray | None, *leaves: PyTree) -> PyTree:
        return leaves[0] if estimated is None else jnp.asarray(np.stack(leaves))

    trees = map(parameters.like_input, estimates)
    return jax.tree.map(stack, parameters.floats, *trees, is_leaf=lambda node: node is None)
