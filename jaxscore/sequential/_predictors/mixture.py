"""Weigh several predictors by how well each has done."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._core.types import AnyRule, Scalar
from ..._quadrature.floats import nan_unless, real
from ..._rules.base import held_rule
from ..._rules.logarithmic import log_score
from .._compiling import compiled_call
from .._factors import Sum
from .._forecasts import Code, Forecast, Past, first_error
from .._laws.base import NextLaw
from .._laws.blends import Blend
from .._learner import Learner, SampleSpace
from .._log_densities import times
from .._prequential import check_rule, loss_of
from .._settings import positive_number
from .base import Predictor, State, check_predictor


class _Standings(NamedTuple):
    """Each member's statistics and total loss."""

    stats: tuple[PyTree, ...]
    behind: Sum  # Each total loss, less the least, so that a long stream costs no digits.
    is_out: Bool[Array, " members"]  # Whether a loss was infinite.


class Mixture(Predictor, Learner):
    """p(x) = Σₖ wₖ pₖ(x), with wₖ ∝ exp(−rate × predictor k's total loss under `rule`).

    The totals count the steps at which all are defined. With the defaults this is Bayesian model
    averaging, and loses at most log K more than the best of the K. If a predictor is unnormalised,
    as `MinimumScore` is, the log-densities are averaged instead: log p = Σₖ wₖ log pₖ.

    >>> predictor = Mixture([Additive(Bernoulli(), 1), Additive(Bernoulli(), 0.5)])
    >>> state = prequential(predictor, [1, 1]).state
    >>> (17 * predictor.weights(state)).round(3).tolist()  # ½ · ⅔ against ½ · ¾
    [8.0, 9.0]
    """

    predictors: tuple[Predictor, ...]
    rule: AnyRule
    rate: Array | float

    def __init__(
        self, predictors: Iterable[Predictor], *, rule: AnyRule = log_score, rate: ArrayLike = 1.0
    ):
        if not isinstance(predictors, Iterable):
            raise TypeError(f"`predictors` must be a list of predictors, got {predictors!r}.")
        self.predictors, self.rule = tuple(predictors), held_rule(rule)
        self.rate = positive_number(rate, "rate")
        if not self.predictors:
            raise ValueError("`predictors` is empty. Pass at least one.")
        for index, member in enumerate(self.predictors):
            check_predictor(member, f"`predictors[{index}]`")
            check_rule(self.rule, member)
        _ = self._space  # It refuses members that take different data.

    def weights(self, state: State) -> Float[Array, " members"]:
        """The weight of each predictor in the next forecast."""
        self._check_state(state)
        return compiled_call(_weights, self, state)

    @property
    def _name(self) -> str:
        return f"`Mixture({', '.join(m._label for m in self.predictors).replace('`', '')})`"

    @property
    def _innermost(self) -> list[Predictor]:
        return [part for member in self.predictors for part in member._innermost]

    @property
    def _space(self) -> SampleSpace:
        """The points that every member takes. Each casts them for itself."""

        def shared(values: Iterable[Any], fault: str) -> Any:
            if len(known := set(values) - {None}) > 1:
                raise ValueError(
                    f"The members of {self._name} {fault}. Mix predictors of the same data."
                )
            return next(iter(known), None)

        members = tuple(member._learner._space for member in self.predictors)
        shapes, widths, kinds, _, conditions, capacities, rules, _ = zip(*members, strict=True)
        width = shared(filter(None, widths), "take different numbers of covariates")
        return SampleSpace(
            shared(shapes, "take points of different shapes"),
            width or (None if None in widths else 0),
            shared(kinds, "are not all discrete or all continuous"),
            lambda x: x,
            sum(conditions, ()),
            min(filter(None, capacities), default=None),
            sum(rules, ()),
            members,
        ).scored_by(self.rule)

    def _pasts(self, past: Past) -> list[tuple[Predictor, Past]]:
        return [
            (m, Past(stats, past.count, m._learner._space.cast_covariates(past.covariates)))
            for m, stats in zip(self.predictors, past.stats.stats, strict=True)
        ]

    def _start(self, has_prior: bool) -> _Standings:
        stats, zeros = tuple(m.init()._stats for m in self.predictors), [0] * len(self.predictors)
        return _Standings(stats, Sum.of(jnp.array(zeros)), jnp.array(zeros, bool))

    def _update(self, past: Past, x: PyTree, is_gap: Array | None = None) -> _Standings:
        _, behind, was_out = past.stats
        steps = [(m, own, m._learner._space.cast(x)) for m, own in self._pasts(past)]
        losses = real([loss_of(self.rule, *step)[0] for step in steps])
        losses = jnp.where(was_out, jnp.inf, losses)
        # Nothing can be compared if a loss is undefined, or if all are infinite.
        counts = jnp.all(losses > -jnp.inf) & jnp.any(losses < jnp.inf)
        counts = counts if is_gap is None else counts & ~is_gap
        is_out = jnp.where(counts, losses == jnp.inf, was_out)
        losses = jnp.where(counts & ~is_out, losses, 0)
        least = jax.lax.stop_gradient(jnp.where(is_out, jnp.inf, behind.value + losses).min())
        stats = tuple(m._learner._update(own, point, is_gap) for m, own, point in steps)
        return _Standings(stats, behind.plus(losses - least), is_out)

    def _log_evidence(self, past: Past, x: Array) -> Scalar:
        return real([m._learner._log_evidence(own, x) for m, own in self._pasts(past)]).max()

    def _log_weights(self, stats: _Standings) -> Float[Array, " members"]:
        return jax.nn.log_softmax(
            jnp.where(stats.is_out, -jnp.inf, -self.rate * stats.behind.value)
        )

    def _forecast(self, past: Past) -> Forecast:
        log_weights, is_out = self._log_weights(past.stats), past.stats.is_out
        pasts = self._pasts(past)
        forecasts = [member._forecast(own) for member, own in pasts]

        def log_prob(x: PyTree) -> Scalar:
            if not self._is_normalised:
                # A sum of densities would depend on constants that mean nothing.
                pairs = zip(self._space.members, forecasts, strict=True)
                logs = real([forecast.log_prob(space.cast(x)) for space, forecast in pairs])
                return jnp.exp(log_weights) @ jnp.where(is_out, 0, logs)
            logs = real([_log_prob_anywhere(member, own, x) for member, own in pasts])
            return jax.nn.logsumexp(times(log_weights, logs))

        def law() -> NextLaw:
            kinds = [lambda _, own=forecast: own.law() for forecast in forecasts]
            return Blend(log_weights[:, None], kinds, self._space.shape or ())

        def is_negative() -> Array:
            return jnp.any(jnp.array([forecast.is_negative() for forecast in forecasts]) & ~is_out)

        trouble = _first([forecast.trouble for forecast in forecasts], is_out)
        return Forecast(log_prob, trouble, law, is_negative)

    def _estimate(self, past: Past) -> PyTree:
        return [member._learner._estimate(own) for member, own in self._pasts(past)]

    def _present(self, params: PyTree) -> PyTree:
        return [m._learner._present(own) for m, own in zip(self.predictors, params, strict=True)]

    def _trouble(self, past: Past, *, thorough: bool = False) -> Code:
        troubles = [m._learner._trouble(own, thorough=thorough) for m, own in self._pasts(past)]
        return _first(troubles, past.stats.is_out)


def _weights(predictor: Mixture, state: State) -> Float[Array, " members"]:
    ok = predictor._trouble(state._past()) == 0
    return nan_unless(state._valid & ok, jnp.exp(predictor._log_weights(state._stats)))


def _log_prob_anywhere(member: Predictor, past: Past, x: Array) -> Scalar:
    """The members' supports may differ, and one's zero must not spoil the others' derivatives."""
    space = member._learner._space
    loss, _ = loss_of(log_score, member, past, space.cast(x))
    return jnp.where(space.supports(x), -loss, -jnp.inf)


def _first(troubles: list[Code], is_out: Array) -> Int[Array, ""]:
    """The first trouble of a member that still has weight."""
    pairs = zip(troubles, is_out, strict=True)
    return first_error(*(jnp.where(out, 0, own) for own, out in pairs if own is not None))
