"""Bayes, and the predictors that approach it."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._checking import held
from ..._quadrature.floats import nan_unless
from ..._types import Scalar
from .._families.base import Family, check_family
from .._forecasts import Forecast, Past, Prior
from .base import LogPrior, Predictor, flat_prior


class _WithPrior(Predictor):
    family: Family
    log_prior: LogPrior | None
    # The predictor whose formula the family must supply, beyond the expansion that all have.
    _needs: ClassVar[str] = ""
    _caveat: ClassVar[str] = (
        "With `log_prior`, the weights must also be finite and have a finite, positive sum."
    )

    def __init__(self, family: Family, *, log_prior: LogPrior | None = None):
        check_family(family)
        self.family = family
        self.log_prior = None if log_prior is None else held(log_prior, "log_prior", "params")
        if reason := self._needs and family._obstacle(self._needs, log_prior is not None):
            raise ValueError(
                f"`{type(self).__name__}` cannot be used with {family._name}: {reason}"
            )

    def _prior(self) -> Prior:
        return flat_prior(self.family, self.log_prior)


class SNML(_WithPrior):
    """Sequential normalised maximum likelihood: p(x) ∝ β(θ̂₊ₓ)² p(x | θ̂₊ₓ).

    θ̂₊ₓ is the estimate with x appended. `log_prior(params)` is a log-density π, relative to
    Lebesgue measure in the family's parameters, and β = π/√det I is its ratio to Jeffreys' prior,
    the default. SNML errs from Bayes by O(1/t), as far as `PlugIn` does but on the other side.

    >>> np.exp(-prequential(SNML(Bernoulli()), [1, 1, 0]).losses).round(3)  # Laplace's rule
    array([0.5  , 0.667, 0.25 ], dtype=float32)
    """

    _needs: ClassVar[str] = "SNML"

    def _forecast(self, past: Past) -> Forecast:
        return self.family._snml(past, self._prior())


class Averaged(_WithPrior):
    """½ `PlugIn` + ½ `SNML`. Their errors cancel, leaving Bayes for `log_prior` to O(1/t²).

    >>> run = prequential(Averaged(Bernoulli()), [1, 0, 0, 0, 1])
    >>> round(float(np.exp(-run.losses[-1])), 4)  # (1/4 + 2/6)/2, where Bayes gives 0.3
    0.2917
    """

    _needs: ClassVar[str] = "SNML"

    def _forecast(self, past: Past) -> Forecast:
        plug_in, snml = self.family._plug_in(past), self.family._snml(past, self._prior())

        def log_prob(x: Array) -> Scalar:
            return jnp.logaddexp(plug_in.log_prob(x), snml.log_prob(x)) - jnp.log(2)

        return Forecast(log_prob, snml.trouble)


class Flattened(_WithPrior):
    """p(x | θ̂) [1 + (sᵀI⁻¹s − d)/2t + sᵀI⁻¹∇log β/t]: Bayes to O(1/t²), with no normaliser.

    s is the gradient of log p(x | θ) at θ̂, d the number of parameters, and β as for `SNML`. With
    covariates, tI is the summed Fisher matrix J, and d/t is tr J⁻¹I. It is undefined where the
    bracket is negative, and while θ̂ is on the boundary.

    >>> run = prequential(Flattened(Bernoulli()), [1, 0, 0, 0, 1], start=2)
    >>> round(float(np.exp(-run.losses[-1])), 4)  # p + (1 − 2p)/2t at p = 1/4
    0.3125
    """

    _caveat: ClassVar[str] = (
        "`Flattened` is also undefined on the boundary, and where its correction makes the "
        "density negative, as a strong prior or unusual covariates can. `JointSNML` is not."
    )

    def _forecast(self, past: Past) -> Forecast:
        plug_in, params, terms = self.family._expansion(past)
        pull, allowed, prior = None, True, self._prior()
        if prior is not None:
            log_beta, pull = jax.value_and_grad(self.family._log_beta, 2)(past, prior, params)
            allowed = jnp.isfinite(log_beta)

        def log_prob(x: Array) -> Scalar:
            excess, step = terms(x)
            excess = excess if pull is None else excess + step @ pull
            factor = jnp.log1p(jnp.minimum(excess, jnp.finfo(excess.dtype).max))
            return nan_unless(allowed, plug_in.log_prob(x) + factor)

        return Forecast(log_prob, plug_in.trouble)


class JointSNML(_WithPrior):
    """p(x) ∝ β(θ̂₊ₓ) p(past, x | θ̂₊ₓ): SNML on the likelihood of all the data, as for `SNML`.

    It is Bayes to O(1/t²), and exactly so for the normal and exponential families under
    Jeffreys' prior.

    >>> run = prequential(JointSNML(Bernoulli()), [1, 1])
    >>> round(float(np.exp(-run.losses[-1])), 4)  # 2²/(2² + 1)
    0.8
    """

    _needs: ClassVar[str] = "JointSNML"

    def _forecast(self, past: Past) -> Forecast:
        return self.family._joint(past, self._prior())


class Bayes(_WithPrior):
    """The posterior predictive, ∫ p(x | θ) posterior(θ) dθ, under `log_prior` or Jeffreys' prior.

    It is a closed form where there is one, and otherwise an adaptive integral over at most two
    parameters. It is undefined while the posterior is improper.

    >>> predictor = Bayes(Poisson(), log_prior=lambda rate: -rate)
    >>> round(float(jnp.exp(predictor.log_prob(predictor.init(), 1))), 4)  # ∫ r exp(−2r) dr
    0.25
    """

    _needs: ClassVar[str] = "Bayes"
    _caveat: ClassVar[str] = (
        "`Bayes` needs only a proper posterior, but its integral can fail for a prior that is "
        "NaN somewhere, or very rough or narrow, above all in float32."
    )

    def _forecast(self, past: Past) -> Forecast:
        return self.family._bayes(past, self._prior())
