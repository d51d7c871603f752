"""Score each point of a stream under its forecast from those before it, in one compiled scan."""

import functools
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._checks.findings import Finding, report
from .._checks.review import check_model
from .._core.parameters import Parameters
from .._core.settings import check_choice, check_number, checked_count, is_concrete
from .._core.types import AnyRule, Scalar
from .._core.warnings import warn
from .._data.frames import column_names
from .._data.rows import Rows
from .._quadrature.floats import derivatives_of, nan_unless, resolution
from .._rules.base import declared, held_rule, unheld
from .._rules.guards import guarded
from .._rules.logarithmic import log_score
from .._scoring.density import Density, guide_from
from ._compiling import compiled_call, skipping_non_finite
from ._forecasts import Code, ErrorCode, Forecast, Past, advice, first_error
from ._inputs import Reader, Steps
from ._learner import Learner, SampleSpace, UserModel
from ._predictors.base import Predictor, State, check_predictor
from ._predictors.prediction import checked_levels

# A constant that is large enough to show in a score, and small enough to cost it few digits.
_SHIFT = 4


class Run(eqx.Module):
    """What `prequential` returns.

    Attributes:
        losses: the loss of each step.
        start: the first step that counts.
        total: `losses[start:].sum()`.
        state: what the predictor has learned by the end.

    >>> run = prequential(PlugIn(Bernoulli()), [0, 1, 1], start=2)
    >>> round(float(run.total), 4), int(run.state.count)  # −log ½
    (0.6931, 3)
    """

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
            teaches nothing. It ends a `Markov` chain's context.

    Returns `.losses`, `.start`, `.total`, which is `losses[start:].sum()`, and `.state`. An
    undefined step has a NaN loss, with a warning if it counts, and zero probability costs +inf.
    Bad input raises `ValueError`. Under a trace it makes that loss and all later ones NaN.
    Outside one, the model of `MinimumScore` or `Custom` is checked as `fit` checks it.

    >>> run = prequential(Bayes(Poisson()), [2, 0, 3])
    >>> run.start, round(float(run.losses[1]), 4)  # −log (1/2)^2.5
    (1, 1.7329)
    """
    check_predictor(predictor)
    check_choice(missing, "missing", ("raise", "skip"))
    check_rule(held := held_rule(rule), predictor)
    predictor._check_state(state := predictor.init() if state is None else state)
    reader = Reader(predictor._learner._space.scored_by(held), state._family)
    steps = reader.steps(data, covariates, skip=missing == "skip")
    gaps = steps.gaps() if missing == "skip" else None
    reader.check_room(state.count, steps.size, gaps)
    _check_start(start, steps.size)
    run, troubles = compiled_call(_run, (predictor, held), state, steps, gaps, start)
    if not is_concrete(run):
        return run
    # Only a concrete result shows that no model closes over a traced value.
    for model in (model for part in predictor._innermost for model in part._learner._models()):
        report(_findings(model, held, steps, data))
    run = Run(run.losses, int(run.start), run.total, run.state)
    if np.isnan(run.total):
        warn(_why_undefined(predictor, run, troubles, rule))
    elif trouble := predictor._learner._trouble(run.state._past(), thorough=True):
        warn(f"The run cannot be trusted, because {advice(trouble)}.")
    return run


def check_rule(rule: AnyRule, predictor: Predictor) -> None:
    found, name, space = declared(rule), predictor._learner._name, predictor._learner._space
    if found.is_homogeneous is False and not predictor._is_normalised:
        raise ValueError(
            f"{name} is unnormalised, so its score under this `rule`, as under the log "
            "score, would mean nothing. Pass a homogeneous one, such as `rule=Hyvarinen()` or "
            "the rule that it learns by."
        )
    if space.is_discrete and found.order:
        raise ValueError(
            f"This `rule` differentiates in x, but {name} is discrete. Use `Counts`, "
            "`Clique` or `PseudoLikelihood`."
        )
    if space.is_discrete is False and found.is_discrete:
        raise ValueError(f"This `rule` is discrete, but {name} is not. Use `Hyvarinen`.")


def loss_of(rule: AnyRule, predictor: Predictor, past: Past, x: PyTree) -> tuple[Scalar, Code]:
    """The loss, which passes back no derivative unless it is finite, and any trouble."""
    space = predictor._learner._space

    def score() -> tuple[Scalar, Code]:
        forecast = predictor._forecast(past)
        if unheld(rule) is log_score:
            return -forecast.log_prob(x), forecast.trouble
        value = _scored(rule, space, forecast, x, past.count)
        if predictor._is_normalised or declared(rule).is_homogeneous:
            return value, forecast.trouble
        # The rule does not say whether it ignores the missing constant, so that is tried.
        raised = forecast._replace(log_prob=lambda y: forecast.log_prob(y) + _SHIFT)
        change = jnp.abs(_scored(rule, space, raised, x, past.count) - value)
        ok = ~(change > resolution() ** 0.4 * (1 + jnp.abs(value)))
        trouble = first_error(ErrorCode.INHOMOGENEOUS.unless(ok), forecast.trouble)
        return nan_unless(ok, value), trouble

    return skipping_non_finite(score)


def _scored(
    rule: AnyRule, space: SampleSpace, forecast: Forecast, x: PyTree, count: Array
) -> Scalar:
    def logdensity(y: Array) -> Scalar:
        inside = space.supports(y := jnp.asarray(y))
        value = forecast.log_prob(space.cast(jnp.where(inside, y, x)))
        if not space.is_discrete:
            return nan_unless(inside, value)
        if jnp.issubdtype(y.dtype, jnp.floating):
            value += derivatives_of(jnp.sum(y) * jnp.nan)  # There are none between the outcomes.
        return jnp.where(inside, value, -jnp.inf)

    key = jax.random.fold_in(jax.random.key(0), count)
    if space.shape is None:
        # The model is the user's own, and the rule's fast paths need to see it as it was written.
        return guarded(rule, forecast.log_prob, x, key)
    return guarded(rule, logdensity, jax.lax.stop_gradient(x) if space.is_discrete else x, key)


def _check_start(start: ArrayLike | None, size: int) -> None:
    if start is None:
        return
    # Of a traced start, only the type can be checked.
    given = start if is_concrete(start) else np.zeros(jnp.shape(start), jnp.result_type(start))
    if checked_count(np.asarray(given)[()], "start", 0) > size:
        raise ValueError(f"`start` must be between 0 and {size}, the number of steps, got {start}.")


def _findings(model: UserModel, rule: AnyRule, steps: Steps, data: object) -> list[Finding]:
    """What `fit` would find wrong with the model, whatever its parameters."""
    steps = jax.device_get(steps)
    if (gaps := steps.gaps()).all():
        return []
    points, covariates = jax.tree.map(lambda leaf: leaf[~gaps], steps)
    guide = guide_from(Rows(model.space.cast(points), covariates, None), column_names(data))
    rule = unheld(rule if model.rule is None else model.rule)
    density = Density(
        model.logdensity, Parameters(model.params), rule, guide, jnp.result_type(float)
    )
    return check_model(density.nudged())


def _run(
    owner: tuple[Predictor, AnyRule],
    state: State,
    steps: Steps,
    gaps: Array | None,
    start: Array | None,
) -> tuple[Run, Code]:
    """The run, and each step's trouble."""
    (predictor, rule), size = owner, steps.size
    learner, index = predictor._learner, jnp.arange(size)
    steps = steps if gaps is None else steps.filled(gaps)
    (rows, ok), score = steps.checked(learner._space), functools.partial(loss_of, rule, predictor)
    flags = jnp.zeros(size, bool) if gaps is None else gaps
    pasts = unheld(rule) is log_score and predictor._replayed(state._past(), rows.points, flags)
    if pasts:
        last, (losses, troubles) = pasts[0], jax.vmap(score)(pasts[1], rows.points)
    else:
        last, (losses, troubles) = _scan(learner, score, state._past(), rows, gaps)

    # A bad row spoils all that follows, and so does one that there is no room to learn.
    learned = index + 1 if gaps is None else jnp.cumsum(~gaps)
    ok = flags | (ok & (learned <= learner._space.most_steps - state.count))
    intact = state._valid & (index < jnp.min(jnp.where(ok, size, index)))
    losses = jnp.where(flags, 0, jnp.where(losses == -jnp.inf, jnp.nan, losses))
    losses = steps.spoiled_unless(intact, losses)
    start = jnp.argmax(~flags & ~jnp.isnan(losses)) if start is None else jnp.asarray(start)
    total = jnp.sum(jnp.where(index >= start, losses, 0))
    total = nan_unless(~jnp.isnan(total) & (start >= 0) & (start <= size), total)
    state = State(last.count, last.stats, intact[-1], state._family)
    return Run(losses, start, total, state), troubles


def _scan(
    learner: Learner,
    ask: Callable[[Past, PyTree], PyTree],
    first: Past,
    rows: Steps,
    gaps: Array | None,
) -> tuple[Past, PyTree]:
    """The past after the last row, and `ask(past, x)` before each."""

    def step(past: Past, inputs: tuple[Steps, Array | None]) -> tuple[Past, PyTree]:
        (x, covariates), is_gap = inputs
        past, learned = past._replace(covariates=covariates), 1 if is_gap is None else ~is_gap
        return Past(learner._update(past, x, is_gap), past.count + learned), ask(past, x)

    return jax.lax.scan(step, first, (rows, gaps))


def _why_undefined(predictor: Predictor, run: Run, troubles: Code, rule: AnyRule) -> str:
    undefined = run.start + np.flatnonzero(np.isnan(run.losses)[run.start :])
    known = [] if troubles is None else np.asarray(troubles)[undefined]
    own = "" if rule is log_score else "The rule may also be undefined for this prediction."
    return (
        f"`{type(predictor).__name__}` is undefined at step {undefined[0]}, so the total is NaN. "
        f"In all, {len(undefined)} of the {len(run.losses) - run.start} steps that count are "
        f"undefined. {predictor._why_undefined(run.state, next(filter(None, known), None), own)}"
    )


def one_step_intervals(
    predictor: Predictor, data: object, covariates: PyTree, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The points, and the lower end, median and upper end of each one's forecast. NaN is a gap."""
    check_predictor(predictor)
    check_number(level, "level")
    levels = (1 + checked_levels(level, "level") * np.array([-1, 0, 1])) / 2
    reader = Reader(predictor._learner._space, predictor._learner._name)
    steps = reader.steps(data, covariates, skip=True)
    reader.check_room(0, steps.size, gaps := steps.gaps())
    ends, trouble = compiled_call(_quantiles, predictor, predictor.init(), steps, gaps, levels)
    if trouble:
        warn(f"{predictor._label} failed along the way, because {advice(trouble)}.")
    return np.asarray(steps.points, float), np.moveaxis(np.asarray(ends), 1, 0)


def _quantiles(
    predictor: Predictor, state: State, steps: Steps, gaps: Array, levels: Array
) -> tuple[Array, Code]:
    learner = predictor._learner

    def ask(past: Past, _: PyTree) -> Array:
        now = State(past.count, past.stats, state._valid, state._family)
        return predictor.forecast(now, covariates=past.covariates).quantile(levels)

    # A missing point can be forecast, if its covariates are there.
    rows = steps._replace(points=steps.filled(gaps).points).checked(learner._space)[0]
    last, ends = _scan(learner, ask, state._past(), rows, gaps)
    return ends, learner._trouble(last)
