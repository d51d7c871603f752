"""Predict each point of a stream from those before it, in one compiled scan."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._checking import checked_count, is_concrete
from .._domains.base import Domain
from .._quadrature.floats import derivatives_of, nan_unless
from .._rules.base import declared, held_rule
from .._rules.guards import guarded
from .._rules.logarithmic import log_score
from .._types import AnyRule, Scalar
from .._warnings import warn
from ._compiling import compiled_call, skipping_non_finite
from ._families.base import Family
from ._forecasts import Forecast, Past, advice
from ._inputs import Namer, Steps, read_steps, require
from ._predictors import Predictor, State, check_room

_at_step: Namer = "At step {}".format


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

    Returns `.losses`, `.start`, `.total`, which is `losses[start:].sum()`, and `.state`. An
    undefined step has a NaN loss, with a warning if it counts, and zero probability costs +inf.
    Bad input raises `ValueError`. Under a trace it makes that loss and all later ones NaN.

    >>> run = prequential(Bayes(Poisson()), [2, 0, 3])
    >>> run.start, round(float(run.losses[1]), 4)  # −log (1/2)^2.5
    (1, 1.7329)
    """
    if not isinstance(predictor, Predictor):
        raise TypeError(
            f"`predictor` must be a predictor such as `SNML(Poisson())`, got {predictor!r}."
        )
    family = predictor.family
    state = predictor.init() if state is None else state
    predictor._check_state(state)
    steps = read_steps(family, data, covariates, _at_step)
    check_room(family, state, len(steps.points), _at_step)
    _check_start(start, len(steps.points))
    if rule is log_score:
        owner, opaque = (predictor, None), predictor._opaque
    else:
        owner, opaque = (predictor, _checked_rule(rule, family, steps)), True
    result, troubles = compiled_call(_scan, owner, state, steps, start, opaque=opaque)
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


def _checked_rule(rule: AnyRule, family: Family, steps: Steps) -> AnyRule:
    rule = held_rule(rule)
    found = declared(rule)
    if family._discrete and found.order:
        raise ValueError(
            f"This `rule` differentiates in x, but {family._name} is discrete. Use `Counts`, "
            "`Clique` or `PseudoLikelihood`."
        )
    if family._discrete is False and found.is_discrete:
        raise ValueError(f"This `rule` is discrete, but {family._name} is not. Use `Hyvarinen`.")
    if is_concrete(steps.points, rule) and isinstance(domain := found.domain, Domain):
        points = np.asarray(steps.points)
        if is_concrete(inside := domain._inside(points, points.shape[1:])):
            require(np.asarray(inside), points, "`data`", domain._refusal, _at_step)
    return rule


def _scan(
    owner: tuple[Predictor, AnyRule | None], state: State, steps: Steps, start: Array | None
) -> tuple[Run, Array | None]:
    (predictor, rule), size = owner, len(steps.points)
    family, index = predictor.family, jnp.arange(size)
    rows, ok = steps.checked(family)

    def step(carry: tuple[PyTree, Array], row: Steps) -> tuple[PyTree, PyTree]:
        past = Past(*carry, row.covariates)

        def score() -> tuple[Scalar, Array | None]:
            forecast = predictor._forecast(past)
            if rule is None:
                return -forecast.log_prob(row.points), forecast.trouble
            return _scored(rule, family, forecast, row.points, past.count), forecast.trouble

        scored = skipping_non_finite(score)
        return (family._absorb(past, row.points), past.count + 1), scored

    (stats, count), (losses, troubles) = jax.lax.scan(step, (state._stats, state.count), rows)

    # A row past the capacity can still be predicted, but not learned.
    first_bad = jnp.min(jnp.where(ok, size, index))
    room = family._capacity - state.count
    intact = state._valid & (index < first_bad) & (index <= room)
    losses = steps.spoiled_unless(intact, jnp.where(losses == -jnp.inf, jnp.nan, losses))
    start = jnp.argmax(~jnp.isnan(losses)) if start is None else jnp.asarray(start)
    total = jnp.sum(jnp.where(index >= start, losses, 0))
    total = nan_unless(~jnp.isnan(total) & (start >= 0) & (start <= size), total)
    valid = state._valid & (first_bad == size) & (size <= room)
    return Run(losses, start, total, State(count, stats, valid, state._family)), troubles


def _scored(rule: AnyRule, family: Family, forecast: Forecast, x: Array, count: Array) -> Scalar:
    def logdensity(y: Array) -> Scalar:
        y = jnp.asarray(y)
        inside = jnp.all(family._admits(y[None]))
        value = forecast.log_prob(family._cast(jnp.where(inside, y, x)))
        if not family._discrete:
            return nan_unless(inside, value)
        if jnp.issubdtype(y.dtype, jnp.floating):
            value += derivatives_of(jnp.sum(y) * jnp.nan)  # There are none between the outcomes.
        return jnp.where(inside, value, -jnp.inf)

    point = jax.lax.stop_gradient(x) if family._discrete else x
    return guarded(rule, logdensity, point, jax.random.fold_in(jax.random.key(0), count))


def _doubt(predictor: Predictor, result: Run, troubles: Array | None, rule: AnyRule) -> str | None:
    """What to say about the first undefined step that counts, or a last update that failed."""
    family, size = predictor.family, len(result.losses)
    failure = family._failure(result.state._stats)
    if not np.isnan(result.total):
        if failure:
            return f"The state has failed by step {size - 1}, because {advice(failure)}."
        fault = family._audit(Past(result.state._stats, result.state.count))
        return f"The losses are wrong, because {advice(fault)}." if fault else None
    undefined = result.start + np.flatnonzero(np.isnan(result.losses)[result.start :])
    first = int(undefined[0])
    if not result.state._valid:
        reason = "The state has met bad input under a trace, and cannot be used again."
    elif troubles is not None and (known := np.asarray(troubles)[undefined]).any():
        reason = f"The cause is that {advice(known[known != 0][0])}."
    else:
        own = "" if rule is log_score else "The rule may also be undefined for this prediction."
        reason = " ".join(filter(None, [family._needs, predictor._caveat, own]))
    return (
        f"`{type(predictor).__name__}` is undefined at step {first}, so the total is NaN. In all, "
        f"{len(undefined)} of the {size - result.start} steps that count are undefined. {reason}"
    )
