"""Apply a scoring rule to a predictor's forecast."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.types import AnyRule, Scalar
from .._quadrature.floats import derivatives_of, nan_unless, resolution
from .._rules.base import declared, unheld
from .._rules.guards import guarded
from .._rules.logarithmic import log_score
from ._compiling import skipping_non_finite
from ._forecasts import Code, Forecast, Past, Trouble, first_trouble
from ._learner import SampleSpace
from ._predictors.base import Predictor

# Large enough to show in a score, and small enough to cost it few digits.
_SHIFT = 4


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
        trouble = first_trouble(Trouble.INHOMOGENEOUS.unless(ok), forecast.trouble)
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
