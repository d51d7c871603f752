"""Predict each point of a stream from those before it, in one compiled scan."""

import functools
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._core.settings import check_choice, check_number, checked_count, is_concrete
from .._core.types import AnyRule, Flags, Scalar
from .._core.warnings import warn
from .._quadrature.floats import nan_unless
from .._rules.base import held_rule, unheld
from .._rules.logarithmic import log_score
from ._compiling import compiled_call
from ._forecasts import Past, Trouble, advice
from ._inputs import Steps, at_step, read_steps, require
from ._learner import Learner
from ._predictors.base import Predictor, State, check_predictor, check_room
from ._predictors.prediction import checked_levels
from ._scores import check_rule, domain_refusal, in_domain, loss_of


class Run(eqx.Module):
    """The loss of each step, the first step that counts, the sum from there, and the last state."""

    losses: Float[Array, " steps"]
    start: Int[Array, ""] | int
    total: Scalar
    state: State


def prequential(
    predictor: Predictor,
    data: object,
    *,
    covariates: PyTree = None,
    state: State | None = None,
    start: int | None = None,
    rule: AnyRule = log_score,
    missing: Literal["raise", "skip"] = "raise",
) -> Run:
    """Score each point under the prediction from those before it: total = Σ rule(pₜ, xₜ).

    Args:
        predictor: a predictor such as `SNML(Poisson())`.
        data: the stream, stacked along axis 0. `bytes` are read as the integers 0 to 255.
        covariates: one row for each point.
        state: where to resume, such as the `.state` of an earlier run.
        start: the first step in the total. By default it is the first that is defined, so pass
            one value to compare predictors.
        rule: any scoring rule. A stochastic one gets `fold_in(jax.random.key(0), state.count)`.
        missing: with "skip", a step with a NaN in its point or covariates has the loss 0, and
            leaves the state as it was.

    Returns `.losses`, `.start`, `.total`, which is `losses[start:].sum()`, and `.state`. An
    undefined step has a NaN loss, with a warning if it counts, and zero probability costs +inf.
    Bad input raises `ValueError`. Under a trace it makes that loss and all later ones NaN.

    >>> run = prequential(Bayes(Poisson()), [2, 0, 3])
    >>> run.start, round(float(run.losses[1]), 4)  # −log (1/2)^2.5
    (1, 1.7329)
    """
    check_predictor(predictor)
    check_choice(missing, "missing", ("raise", "skip"))
    check_rule(held := held_rule(rule), predictor)
    learner, skip = predictor._learner, missing == "skip"
    state = predictor.init() if state is None else state
    predictor._check_state(state)
    steps = read_steps(learner, data, covariates, at_step, skip=skip)
    gaps = steps.gaps() if skip else None
    _check_rows(predictor, state, steps, gaps, held)
    _check_start(start, steps.size)
    opaque = predictor._opaque or rule is not log_score
    result, troubles = compiled_call(
        _scan, (predictor, held), state, steps, gaps, start, opaque=opaque
    )
    if not is_concrete(result):
        return result
    result = Run(result.losses, int(result.start), result.total, result.state)
    if message := _doubt(predictor, result, troubles, rule):
        warn(message)
    return result


def _check_start(start: ArrayLike | None, size: int) -> None:
    if start is None:
        return
    # Of a traced start, only the type can be checked.
    given = start if is_concrete(start) else np.zeros(jnp.shape(start), jnp.result_type(start))
    if checked_count(np.asarray(given)[()], "start", 0) > size:
        raise ValueError(f"`start` must be between 0 and {size}, the number of steps, got {start}.")


def _check_rows(
    predictor: Predictor, state: State, steps: Steps, gaps: Flags | None, rule: AnyRule
) -> None:
    if not is_concrete(gaps):
        return
    used = range(steps.size) if gaps is None else np.flatnonzero(~np.asarray(gaps))
    check_room(predictor._learner, state, len(used), lambda row: at_step(used[row]))
    if is_concrete(steps.points, rule):
        points = jax.tree.map(np.asarray, steps.points)
        if is_concrete(inside := in_domain(rule, points)) and not np.all(inside):
            inside = np.asarray(inside if gaps is None else inside | gaps)
            require(inside, points, "`data`", domain_refusal(rule), at_step)


def _scan(
    owner: tuple[Predictor, AnyRule],
    state: State,
    steps: Steps,
    gaps: Array | None,
    start: Array | None,
) -> tuple[Run, Array | None]:
    (predictor, rule), size = owner, steps.size
    learner, index = predictor._learner, jnp.arange(size)
    steps = steps if gaps is None else steps.filled(gaps)
    rows, ok = steps.checked(learner)
    first = Past(state._stats, state.count)
    (stats, count, _), (losses, troubles) = _losses(predictor, rule, first, rows, gaps)

    counts, earlier = True, index
    if gaps is not None:
        counts, earlier, ok = ~gaps, index - jnp.cumsum(gaps), ok | gaps
        losses = jnp.where(gaps, 0, losses)
    # A row past the capacity can still be predicted, but not learned.
    first_bad = jnp.min(jnp.where(ok, size, index))
    room = learner._capacity - state.count
    intact = state._valid & (index < first_bad) & (earlier <= room)
    losses = steps.spoiled_unless(intact, jnp.where(losses == -jnp.inf, jnp.nan, losses))
    start = jnp.argmax(counts & ~jnp.isnan(losses)) if start is None else jnp.asarray(start)
    total = jnp.sum(jnp.where(index >= start, losses, 0))
    total = nan_unless(~jnp.isnan(total) & (start >= 0) & (start <= size), total)
    valid = state._valid & (first_bad == size) & (earlier[-1] < room)
    return Run(losses, start, total, State(count, stats, valid, state._family)), troubles


def _losses(
    predictor: Predictor, rule: AnyRule, first: Past, rows: Steps, gaps: Array | None
) -> tuple[Past, tuple[Array, Array | None]]:
    """The past after the last row, and each row's loss and trouble."""
    learner, score = predictor._learner, functools.partial(loss_of, rule, predictor)
    flags = jnp.zeros(rows.size, bool) if gaps is None else gaps
    if unheld(rule) is log_score and (pasts := predictor._replayed(first, rows.points, flags)):
        return pasts[0], jax.vmap(score)(pasts[1], rows.points)

    return _at_each_step(learner, score, first, rows, gaps)


def _at_each_step(
    learner: Learner,
    ask: Callable[[Past, PyTree], PyTree],
    first: Past,
    rows: Steps,
    gaps: Array | None,
) -> tuple[Past, PyTree]:
    def step(past: Past, inputs: tuple[Steps, Array | None]) -> tuple[Past, PyTree]:
        (x, covariates), is_gap = inputs
        past, learned = past._replace(covariates=covariates), 1 if is_gap is None else ~is_gap
        return Past(learner._absorb_unless(is_gap, past, x), past.count + learned), ask(past, x)

    return jax.lax.scan(step, first, (rows, gaps))


def one_step_intervals(
    predictor: Predictor, data: object, covariates: PyTree, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The points, and the lower end, median and upper end of each one's forecast. NaN is a gap."""
    check_predictor(predictor)
    check_number(level, "level")
    predictor._check_has_law()
    levels = (1 + checked_levels(level, "level") * np.array([-1, 0, 1])) / 2
    steps = read_steps(predictor._learner, data, covariates, at_step, skip=True)
    _check_rows(predictor, state := predictor.init(), steps, gaps := steps.gaps(), log_score)
    given = state, steps, gaps, levels
    ends, failure = compiled_call(_quantiles, predictor, *given, opaque=predictor._opaque)
    if failure:
        warn(f"{predictor._label} failed along the way, because {advice(failure)}.")
    return np.asarray(steps.points, float), np.moveaxis(np.asarray(ends), 1, 0)


def _quantiles(
    predictor: Predictor, state: State, steps: Steps, gaps: Array, levels: Array
) -> tuple[Array, Array | None]:
    learner = predictor._learner

    def ask(past: Past, _: PyTree) -> Array:
        now = State(past.count, past.stats, state._valid, state._family)
        return predictor.forecast(now, covariates=past.covariates).quantile(levels)

    # A missing point can be forecast, if its covariates are there.
    rows = steps._replace(points=steps.filled(gaps).points).checked(learner)[0]
    last, ends = _at_each_step(learner, ask, Past(state._stats, state.count), rows, gaps)
    return ends, learner._failure(last.stats)


def _doubt(predictor: Predictor, result: Run, troubles: Array | None, rule: AnyRule) -> str | None:
    """What to say about the first undefined step that counts, or a last update that failed."""
    learner, size = predictor._learner, len(result.losses)
    failure = learner._failure(result.state._stats)
    if not np.isnan(result.total):
        if failure:
            return f"The state has failed by step {size - 1}, because {advice(failure)}."
        fault = learner._audit(Past(result.state._stats, result.state.count))
        if not fault:
            return None
        is_lag = fault == Trouble.LAGGING
        effect = "The estimate has not settled" if is_lag else "The losses are wrong"
        return f"{effect}, because {advice(fault)}."
    undefined = result.start + np.flatnonzero(np.isnan(result.losses)[result.start :])
    first = int(undefined[0])
    if not result.state._valid:
        reason = "The state has met bad input under a trace, and cannot be used again."
    elif troubles is not None and (known := np.asarray(troubles)[undefined]).any():
        reason = f"The cause is that {advice(known[known != 0][0])}."
    else:
        own = "" if rule is log_score else "The rule may also be undefined for this prediction."
        reason = " ".join(filter(None, [learner._needs, predictor._caveat, own]))
    return (
        f"`{type(predictor).__name__}` is undefined at step {first}, so the total is NaN. In all, "
        f"{len(undefined)} of the {size - result.start} steps that count are undefined. {reason}"
    )
