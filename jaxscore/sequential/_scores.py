"""Apply a scoring rule to a predictor's forecast."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.types import AnyRule, Flags, Scalar
from .._domains.base import Domain
from .._domains.named import contains, each_domain
from .._quadrature.floats import derivatives_of, nan_unless, resolution
from .._rules.base import declared, unheld
from .._rules.guards import guarded
from .._rules.logarithmic import log_score
from ._compiling import skipping_non_finite
from ._forecasts import Forecast, Past, Trouble
from ._inputs import each_row
from ._learner import Learner
from ._predictors.base import Predictor

# Large enough to show in a score, and small enough to cost it few digits.
_SHIFT = 4


def check_rule(rule: AnyRule, predictor: Predictor) -> None:
    found, learner = declared(rule), predictor._learner
    if found.is_homogeneous is False and not learner._is_normalised:
        raise ValueError(
            f"{learner._name} is unnormalised, so its score under this `rule`, as under the log "
            "score, would mean nothing. Pass a homogeneous one, such as `rule=Hyvarinen()` or "
            "the rule that it learns by."
        )
    if learner._discrete and found.order:
        raise ValueError(
            f"This `rule` differentiates in x, but {learner._name} is discrete. Use `Counts`, "
            "`Clique` or `PseudoLikelihood`."
        )
    if learner._discrete is False and found.is_discrete:
        raise ValueError(f"This `rule` is discrete, but {learner._name} is not. Use `Hyvarinen`.")


def in_domain(rule: AnyRule, points: PyTree) -> Flags | bool:
    """Whether the rule can score each point of a stack."""
    if (domain := declared(rule).domain) is None:
        return True
    if isinstance(domain, Domain) and not isinstance(points, dict):
        return each_row(domain._inside(points, points.shape[1:]))
    with jax.ensure_compile_time_eval():
        return jax.vmap(lambda x: contains(domain, x))(jax.tree.map(jnp.asarray, points))


def domain_refusal(rule: AnyRule) -> str:
    return " Or it ".join(dict.fromkeys(d._refusal for d in each_domain(declared(rule).domain)))


def loss_of(
    rule: AnyRule, predictor: Predictor, past: Past, x: PyTree
) -> tuple[Scalar, Array | None]:
    """The loss, which passes back no derivative unless it is finite, and any trouble."""
    learner = predictor._learner

    def score() -> tuple[Scalar, Array | None]:
        forecast = predictor._forecast(past)
        if unheld(rule) is log_score:
            return -forecast.log_prob(x), forecast.trouble
        value = _scored(rule, learner, forecast, x, past.count)
        if learner._is_normalised or declared(rule).is_homogeneous:
            return value, forecast.trouble
        # The rule does not say whether it ignores the missing constant, so that is tried.
        raised = forecast._replace(log_prob=lambda y: forecast.log_prob(y) + _SHIFT)
        change = jnp.abs(_scored(rule, learner, raised, x, past.count) - value)
        ok = ~(change > resolution() ** 0.4 * (1 + jnp.abs(value)))
        earlier = 0 if forecast.trouble is None else forecast.trouble
        return nan_unless(ok, value), Trouble.INHOMOGENEOUS.unless(ok, earlier)

    return skipping_non_finite(score)


def _scored(rule: AnyRule, learner: Learner, forecast: Forecast, x: PyTree, count: Array) -> Scalar:
    def logdensity(y: Array) -> Scalar:
        y = jnp.asarray(y)
        inside = jnp.all(learner._supports(y[None]))
        value = forecast.log_prob(learner._cast(jnp.where(inside, y, x)))
        if not learner._discrete:
            return nan_unless(inside, value)
        if jnp.issubdtype(y.dtype, jnp.floating):
            value += derivatives_of(jnp.sum(y) * jnp.nan)  # There are none between the outcomes.
        return jnp.where(inside, value, -jnp.inf)

    key = jax.random.fold_in(jax.random.key(0), count)
    if learner._point_shape is None:
        # The model is the user's own, and the rule's fast paths need to see it as it was written.
        return guarded(rule, forecast.log_prob, x, key)
    return guarded(rule, logdensity, jax.lax.stop_gradient(x) if learner._discrete else x, key)
