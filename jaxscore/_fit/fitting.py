"""`fit`: check the request, choose a solver, and assemble the result."""

import contextlib
import os
from typing import Literal

import jax
import optax
from jaxtyping import PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from .._checking import check_key, is_concrete, optional_count
from .._data.held_out import named_validation, split_rows
from .._data.processes import choose_devices, shared_inputs
from .._data.rounding import warn_if_already_rounded, warn_if_narrowing_loses
from .._data.rows import read_rows, with_names
from .._data.sharding import is_spread, on_device_of, to_host
from .._inference.sandwich import read_dependence
from .._parameters import Parameters
from .._rules.base import declared
from .._scoring.objective import Penalty, Problem
from .._scoring.scoring import Scorer
from .._solvers.monitor import Monitor
from .._types import AnyRule, Model
from .checkpoint import Checkpoint, parameters_for
from .result import FitError, FitResult
from .session import Session
from .training import Trainer

# Its covariance is 0.8 GB, and the eigenvectors behind it take minutes.
_MOST_PARAMETERS_FOR_COVARIANCE = 10_000


def fit(
    rule: AnyRule,
    logdensity: Model,
    params: PyTree,
    data: object,
    *,
    covariates: PyTree = None,
    weights: ArrayLike | None = None,
    key: PRNGKeyArray | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    validation: object = None,
    penalty: Penalty | None = None,
    frozen: PyTree = None,
    covariance: bool | Literal["auto"] = "auto",
    clusters: ArrayLike | None = None,
    lags: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: jax.sharding.Mesh | None = None,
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
            A network's state is not: of an nnx module, only each `nnx.Param` is.
        key: for a stochastic rule. It also seeds the batches and the validation split.
        optimizer: an optax transformation. The default with `batch_size` is Adam.
        validation: a fraction of the rows, an array of other rows, or a dict of `data`,
            `covariates` and `weights`. The fit stops early and returns its best parameters.
        penalty: a function of the parameters, added to the mean score.
        frozen: a prefix of `params` with True, or a boolean mask, for what is to stay as given.
        covariance: whether to compute standard errors. "auto" does for an unpenalised
            full-batch fit of up to 500 parameters that ends at a minimum.
        clusters: a label for each row. Standard errors then allow any dependence within a label.
        lags: for a series, how many neighbours of a row they allow it to depend on.
        checkpoint: a file in which to save progress. If it exists, the fit resumes from it.
        mesh: the devices, in any number of processes, over which to split the rows.
        progress: whether to show a bar. By default a long fit does, in a terminal or notebook.
        check: whether to look for what makes a fit wrong in silence, such as kinks, edges in
            the data, ties, overfitting, growing tails and undetermined parameters.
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
    data = with_names(rule, data)
    validation = named_validation(rule, validation, data, covariates)
    devices = choose_devices(mesh, data)
    # The fit places its own arrays, so a mesh that the user has set must not.
    with jax.set_mesh(None), on_device_of(data):
        given, key = to_host(((data, covariates, weights, clusters), key))
        params = to_host(params) if is_spread(params) else params
        scorer, parameters = Scorer(rule, logdensity), parameters_for(checkpoint, params, frozen)
        _check_covariance_setting(covariance, parameters)
        validation = to_host(validation)
        if devices.spans_processes:
            original = data, covariates, weights, clusters
            given, validation = shared_inputs(original, given, validation, parameters.start, key)
        with contextlib.nullcontext() if trains else jax.enable_x64(True):
            whole = read_rows(rule, *given)
            split = split_rows(rule, whole, validation, key)
            if check:
                warn_if_narrowing_loses(*given[:2], floats_only=not declared(rule).is_continuous)
                warn_if_already_rounded(*given[:2])
        dependence = read_dependence(given[3], lags, whole, split.kept)
        problem = Problem(scorer, parameters, split.training, split.held_out, key, penalty, devices)
        problem = problem.placed()

        bar = progress, max_steps if trains else None
        monitor = Monitor(*bar) if checkpoint is None else Checkpoint(checkpoint, problem, *bar)
        session = Session(problem, whole, data, dependence, monitor, covariance, check)
        with monitor:
            if trains:
                assert max_steps is not None
                session.train(Trainer(problem, monitor, optimizer, batch_size, max_steps))
            else:
                session.solve(max_steps)
        result = session.result()
    if throw and not result.converged:
        raise FitError(f"The fit did not converge: {session.outcome.account}.", result)
    return result


def _check_solver_settings(
    optimizer: object, batch_size: int | None, max_steps: int | None
) -> bool:
    """Whether the request is to train with an optimiser."""
    optional_count(batch_size, "batch_size")
    optional_count(max_steps, "max_steps")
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


def _check_covariance_setting(covariance: object, parameters: Parameters) -> None:
    if not isinstance(covariance, bool) and covariance != "auto":
        raise ValueError(f'`covariance` must be True, False or "auto", got {covariance!r}.')
    if covariance is True and parameters.size > _MOST_PARAMETERS_FOR_COVARIANCE:
        raise ValueError(
            f"The covariance of {parameters.size:,} parameters takes "
            f"{8 * parameters.size**2 / 1e9:,.1f} GB, and several times that to compute. Pass "
            f"`covariance=False`, or freeze all but {_MOST_PARAMETERS_FOR_COVARIANCE:,}."
        )
