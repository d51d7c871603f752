"""Weigh several predictors by how well each has done."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._core.types import AnyRule, Flags, Scalar
from ..._quadrature.floats import nan_unless, real
from ..._rules.base import held_rule, unheld
from ..._rules.logarithmic import log_score
from .._compiling import compiled_call, skipping_non_finite
from .._factors import Sum
from .._families.built_in import positive_number
from .._forecasts import Forecast, Past, first_trouble
from .._laws.base import NextLaw
from .._laws.blends import Blend
from .._log_densities import times
from .._scores import check_rule, domain_refusal, in_domain, loss_of
from .base import Predictor, State, check_predictor
from .composite import Composite, past_of


class _Standings(NamedTuple):
    stats: tuple[PyTree, ...]
    behind: Sum  # Each total loss, less the least, so that a long stream costs no digits.
    is_out: Bool[Array, " members"]  # Whether a loss was infinite.


class Mixture(Composite):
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
        for values, fault in [
            (self._declared("_point_shape"), "take points of different shapes"),
            (self._declared("_discrete"), "are not all discrete or all continuous"),
            (self._declared("_width") - {0}, "take different numbers of covariates"),
        ]:
            if len(values) > 1:
                raise ValueError(
                    f"The members of {self._name} {fault}. Mix predictors of the same data."
                )

    def weights(self, state: State) -> Float[Array, " members"]:
        """The weight of each predictor in the next forecast."""
        self._check_state(state)
        return compiled_call(_weights, self, state, opaque=self._opaque)

    @property
    def _members(self) -> Sequence[Predictor]:
        return self.predictors

    @property
    def _is_opaque(self) -> bool:
        return super()._is_opaque or unheld(self.rule) is not log_score

    def _admits(self, x: PyTree) -> Flags | bool:
        return super()._admits(x) & in_domain(self.rule, x)

    def _refusal(self) -> str:
        return " Or it ".join(filter(None, [super()._refusal(), domain_refusal(self.rule)]))

    def _pasts(self, past: Past) -> list[tuple[Predictor, Past]]:
        pairs = zip(self.predictors, past.stats.stats, strict=True)
        return [(m, past_of(m, stats, past.count, past.covariates)) for m, stats in pairs]

    def _start(self, has_prior: bool) -> _Standings:
        stats, zeros = tuple(m.init()._stats for m in self.predictors), [0] * len(self.predictors)
        return _Standings(stats, Sum.of(jnp.array(zeros)), jnp.array(zeros, bool))

    def _absorb(self, past: Past, x: PyTree) -> _Standings:
        return self._absorb_unless(None, past, x)

    def _absorb_unless(self, is_gap: Array | None, past: Past, x: PyTree) -> _Standings:
        _, behind, was_out = past.stats
        steps = [(m, own, m._learner._cast(x)) for m, own in self._pasts(past)]
        losses = real([loss_of(self.rule, *step)[0] for step in steps])
        losses = jnp.where(was_out, jnp.inf, losses)
        # Nothing can be compared if a loss is undefined, or if all are infinite.
        counts = jnp.all(losses > -jnp.inf) & jnp.any(losses < jnp.inf)
        counts = counts if is_gap is None else counts & ~is_gap
        is_out = jnp.where(counts, losses == jnp.inf, was_out)
        losses = jnp.where(counts & ~is_out, losses, 0)
        least = jax.lax.stop_gradient(jnp.where(is_out, jnp.inf, behind.value + losses).min())
        stats = tuple(m._learner._absorb_unless(is_gap, own, point) for m, own, point in steps)
        return _Standings(stats, behind.plus(losses - least), is_out)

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
                pairs = zip(self._learners, forecasts, strict=True)
                logs = real([forecast.log_prob(learner._cast(x)) for learner, forecast in pairs])
                return jnp.exp(log_weights) @ jnp.where(is_out, 0, logs)
            logs = real([_log_prob_anywhere(member, own, x) for member, own in pasts])
            return jax.nn.logsumexp(times(log_weights, logs))

        def law() -> NextLaw:
            return Blend(log_weights, [m._law(own, f) for (m, own), f in zip(pasts, forecasts)])  # noqa: B905

        tests = [(k, f.is_negative) for k, f in enumerate(forecasts) if f.is_negative]

        def is_negative() -> Array:
            return jnp.any(jnp.stack([test() & ~is_out[k] for k, test in tests]))

        trouble = _first([forecast.trouble for forecast in forecasts], is_out)
        return Forecast(log_prob, trouble, law, is_negative if tests else None)

    def _estimate(self, past: Past) -> PyTree:
        return [member._learner._estimate(own) for member, own in self._pasts(past)]

    def _present(self, params: PyTree) -> PyTree:
        return [learner._present(own) for learner, own in zip(self._learners, params, strict=True)]

    def _failure(self, stats: _Standings) -> Int[Array, ""] | None:
        pairs = zip(self._learners, stats.stats, strict=True)
        return _first([learner._failure(own) for learner, own in pairs], stats.is_out)

    def _audit(self, past: Past) -> Int[Array, ""] | None:
        return _first([m._learner._audit(own) for m, own in self._pasts(past)], past.stats.is_out)


def _weights(predictor: Mixture, state: State) -> Float[Array, " members"]:
    failure = predictor._failure(state._stats)
    ok = state._valid if failure is None else state._valid & (failure == 0)
    return nan_unless(ok, jnp.exp(predictor._log_weights(state._stats)))


def _log_prob_anywhere(member: Predictor, past: Past, x: Array) -> Scalar:
    """The members' supports may differ, and one's zero must not spoil the others' derivatives."""

    def log_prob() -> tuple[Scalar, None]:
        value = member._forecast(past).log_prob(member._learner._cast(x))
        return jnp.where(jnp.all(member._learner._supports(x[None])), value, -jnp.inf), None

    return skipping_non_finite(log_prob)[0]


def _first(troubles: list[Array | None], is_out: Array) -> Int[Array, ""] | None:
    known = [jnp.where(is_out[..., k], 0, own) for k, own in enumerate(troubles) if own is not None]
    return first_trouble(*known) if known else None
