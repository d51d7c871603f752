"""Learn an unnormalised model online, by Newton steps on its summed score."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from ..._compiler.degree import polynomial_degree
from ..._compiler.program import trace
from ..._core.settings import check_call
from ..._core.types import AnyRule, Model, Scalar
from ..._domains.named import map_named
from ..._quadrature.floats import nan_unless, real
from ..._rules.base import declared, held_rule, unheld
from ..._scoring.scoring import Scorer
from ..._scoring.unestimated import check_unestimated
from .._forecasts import Code, Forecast, Past, Trouble, Vector, first_trouble
from .._learner import Learner, SampleSpace, UserModel
from .._newton import Expansions
from .._settings import (
    check_memory,
    checked_start,
    entries_of,
    held_model,
    num_entries,
    positive_number,
    with_entries,
)
from .base import Predictor


class MinimumScore(Predictor, Learner):
    """Any unnormalised model, learned online: A ← A + K, θ ← θ − A⁻¹g, from A = ridge × I.

    g and K are the gradient and the Hessian in θ of the new point's score under `rule`, which must
    be deterministic. `logdensity` and `params` are as for `fit`. If the score is quadratic in θ,
    the estimate exactly minimises ΣS + ridge × |θ − `params`|²/2. Otherwise early steps are damped,
    and it tends to the minimum. A step costs O(d³) for d parameters, however long the stream.

    `log_prob` is the model at the estimate, so it is unnormalised, and is NaN until ΣK is
    nonsingular. `prequential` needs a homogeneous `rule`, and there is no `forecast`.

    Attributes:
        initial: the `params` that it was given, from which the estimate starts.

    >>> predictor = MinimumScore(Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0)
    >>> run = prequential(predictor, [1.0, 3.0, 5.0], rule=Hyvarinen())
    >>> print(f"{run.total:.3f} {predictor.params(run.state):.3f}")  # Σ (x − past mean)²/2 − 1
    4.500 3.000
    """

    _needs: ClassVar[str] = (
        "The estimate needs enough points to determine every parameter. Remove any that is "
        "redundant, or that only scales the density. In float32, centre the data too."
    )

    rule: AnyRule
    logdensity: Model
    ridge: Array | float
    # It is not private, so that a saved state is refused for another start.
    initial: PyTree

    def __init__(
        self, rule: AnyRule, logdensity: Model, params: PyTree, *, ridge: ArrayLike = 1e-6
    ):
        self.rule, self.ridge = held_rule(rule), positive_number(ridge, "ridge")
        if declared(rule).is_stochastic:
            raise ValueError(
                "`MinimumScore` needs a deterministic `rule`, but this one draws random numbers. "
                "Use `Hyvarinen`, or a discrete rule."
            )
        self.logdensity, self.initial = held_model(logdensity), checked_start(params)
        entries = 4 * num_entries(self.initial) ** 2
        check_memory(entries, self._name, "Use fewer, or `fit` with `batch_size`")

    @property
    def _is_normalised(self) -> bool:
        return False

    @property
    def _name(self) -> str:
        size = num_entries(self.initial)
        return f"`MinimumScore` with {size} parameter{'s' * (size > 1)}"

    @property
    def _space(self) -> SampleSpace:
        def cast(x: PyTree) -> PyTree:
            return map_named(lambda a: real(a) if jnp.issubdtype(a.dtype, jnp.floating) else a, x)

        rule = declared(self.rule)
        kind = rule.is_discrete or (False if rule.order and not rule.has_discrete_part else None)
        return SampleSpace(None, None, kind, cast).scored_by(self.rule)

    def _models(self) -> list[UserModel]:
        return [UserModel(self.logdensity, self.initial, self.rule, self._space)]

    def _present(self, params: Vector) -> PyTree:
        return with_entries(self.initial, params)

    @property
    def _scorer(self) -> Scorer:
        return Scorer(unheld(self.rule), self.logdensity)

    def _start(self, has_prior: bool) -> Expansions:
        return Expansions.about(entries_of(self.initial))

    def _absorb(self, past: Past, x: PyTree) -> Expansions:
        def score(params: Vector) -> Scalar:
            return real(self._scorer.of_row(self._present(params), x, past.covariates, None))

        is_quadratic = polynomial_degree(trace(score, past.stats.origin), [1])[0] <= 2
        check_unestimated(lambda p: self._scorer.model(p, x, past.covariates), self.initial)
        return past.stats.plus(score, past.count, real(self.ridge), is_quadratic=is_quadratic)

    def _estimate(self, past: Past) -> Vector:
        return nan_unless(past.stats.trouble == 0, past.stats.params)

    def _trouble(self, past: Past, *, thorough: bool = False) -> Code:
        lagging = Trouble.LAGGING.unless(~past.stats.is_lagging()) if thorough else None
        return first_trouble(past.stats.trouble, lagging)

    def _forecast(self, past: Past) -> Forecast:
        params, ok = self._estimate(past), past.stats.is_determined(past.count)
        # The factor is outside the model, in case that ignores a NaN parameter at some points.
        ok &= jnp.all(jnp.isfinite(params))

        names = ("params", "x", "covariates")[: 2 + (past.covariates is not None)]
        check_call(self.logdensity, "logdensity", *names)

        def log_prob(x: PyTree) -> Scalar:
            return nan_unless(ok, self._scorer.model(self._present(params), x, past.covariates))

        return Forecast(log_prob, past.stats.trouble)
