"""The predictors that turn a family's statistics into a law for the next point."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from ..._core.settings import held, scalar_valued
from ..._core.types import Numbers, Scalar
from ..._quadrature.floats import nan_unless, real
from .._families.base import Family
from .._families.categorical import Markov, Tallied
from .._families.derived import learner_of
from .._families.learner import FamilyLearner
from .._forecasts import Forecast, Past, Prior, no_formula
from .._laws.base import NextLaw
from .._laws.blends import Blend
from .._settings import signed
from .base import Predictor

LogPrior = Callable[[PyTree], ArrayLike]


class _OfFamily(Predictor):
    """A predictor whose statistics are a family's."""

    family: eqx.AbstractVar[Family]

    @abc.abstractmethod
    def _formula(self, family: FamilyLearner, past: Past) -> Forecast: ...

    def _forecast(self, past: Past) -> Forecast:
        family = self._learner
        forecast = self._formula(family, past)
        if forecast.law is not no_formula:
            return forecast
        return forecast._replace(law=lambda: family._tabulated(past, forecast.log_prob))

    @property
    def _learner(self) -> FamilyLearner:
        return learner_of(self.family)

    @property
    def _label(self) -> str:
        return f"`{type(self).__name__}({self._learner._name.replace('`', '')})`"

    def _replayed(self, past: Past, points: Array, gaps: Array) -> tuple[Past, Past] | None:
        # With the others, an outcome's probability depends on no other outcome's count.
        reads_row = isinstance(self, Flattened | JointSNML) or self._has_prior
        if isinstance(self.family, Markov) and not reads_row:
            return self.family._cells(past, points, gaps)
        return None


def flat_prior(family: FamilyLearner, log_prior: LogPrior | None) -> Prior:
    """The user's prior as a function of the flat parameter vector."""
    if log_prior is None:
        return None
    checked = scalar_valued(lambda params: log_prior(family._present(params)), "`log_prior`")
    return lambda params: real(checked(params))


class _WithPrior(_OfFamily):
    """A predictor of a family that takes `log_prior`."""

    family: Family
    log_prior: LogPrior | None
    # The predictor whose formula the family must supply, beyond the expansion that all have.
    _built_on: ClassVar[str] = ""
    _caveat: ClassVar[str] = (
        "With `log_prior`, the weights must also be finite and have a finite, positive sum."
    )

    def __init__(self, family: Family, *, log_prior: LogPrior | None = None):
        self.family, learner = family, learner_of(family)
        self.log_prior = None if log_prior is None else held(log_prior, "log_prior", "params")
        reason = self._built_on and learner._obstacle(self._built_on, self._has_prior)
        if reason and (self._built_on != "Bayes" or learner._variance_power(self._prior()) is None):
            raise ValueError(
                f"`{type(self).__name__}` cannot be used with {learner._name}: {reason}"
            )

    @property
    def _has_prior(self) -> bool:
        return self.log_prior is not None

    def _prior(self) -> Prior:
        return flat_prior(self._learner, self.log_prior)


class SNML(_WithPrior):
    """Sequential normalised maximum likelihood: p(x) ∝ β(θ̂₊ₓ)² p(x | θ̂₊ₓ).

    θ̂₊ₓ is the estimate with x appended. `log_prior(params)` is a log-density π, relative to
    Lebesgue measure in the family's parameters, and β = π/√det I is its ratio to Jeffreys' prior,
    the default. SNML errs from Bayes by O(1/t), as far as `PlugIn` does but on the other side.

    >>> np.exp(-prequential(SNML(Bernoulli()), [1, 1, 0]).losses).round(3)  # Laplace's rule
    array([0.5  , 0.667, 0.25 ], dtype=float32)
    """

    _built_on: ClassVar[str] = "SNML"

    def _formula(self, family: FamilyLearner, past: Past) -> Forecast:
        return family._snml(past, self._prior(), joint=False)


class Averaged(_WithPrior):
    """½ `PlugIn` + ½ `SNML`. Their errors cancel, leaving Bayes for `log_prior` to O(1/t²).

    >>> run = prequential(Averaged(Bernoulli()), [1, 0, 0, 0, 1])
    >>> round(float(np.exp(-run.losses[-1])), 4)  # (1/4 + 2/6)/2, where Bayes gives 0.3
    0.2917
    """

    _built_on: ClassVar[str] = "SNML"

    def _formula(self, family: FamilyLearner, past: Past) -> Forecast:
        plug_in = family._plug_in(past)
        snml = family._snml(past, self._prior(), joint=False)

        def log_prob(x: Array) -> Scalar:
            return jnp.logaddexp(plug_in.log_prob(x), snml.log_prob(x)) - jnp.log(2)

        def law() -> NextLaw:
            kinds = lambda _: plug_in.law(), lambda _: snml.law()
            return Blend(jnp.log(real([[0.5], [0.5]])), kinds, family._point_shape)

        has_formulas = no_formula not in (plug_in.law, snml.law)
        return Forecast(log_prob, snml.trouble, law if has_formulas else no_formula)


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

    def _formula(self, family: FamilyLearner, past: Past) -> Forecast:
        plug_in, params, terms, exact = family._expansion(past)
        pull, allowed, prior = None, True, self._prior()
        if prior is not None:
            log_beta, pull = jax.value_and_grad(family._log_beta, 2)(past, prior, params)
            allowed = jnp.isfinite(log_beta)

        def excess(x: Array) -> Scalar:
            own, step = terms(x)
            return nan_unless(allowed, own if pull is None else own + step @ pull)

        def log_prob(x: Array) -> Scalar:
            value = excess(x)
            return plug_in.log_prob(x) + jnp.log1p(jnp.minimum(value, jnp.finfo(value.dtype).max))

        def law() -> NextLaw:
            return exact(excess) if exact else family._tabulated(past, log_prob)

        def is_negative() -> ArrayLike:
            # The bracket is at least 1 − d/2t, unless a prior or covariates add to it.
            if prior is None and past.covariates is None and family._size <= 2:
                return False
            return jnp.all(jnp.isfinite(params)) & ~law().exists(family._point_shape)

        return Forecast(log_prob, plug_in.trouble, law, is_negative)


class JointSNML(_WithPrior):
    """p(x) ∝ β(θ̂₊ₓ) p(past, x | θ̂₊ₓ): SNML on the likelihood of all the data, as for `SNML`.

    It is Bayes to O(1/t²), and exactly so for the normal and exponential families under
    Jeffreys' prior.

    >>> run = prequential(JointSNML(Bernoulli()), [1, 1])
    >>> round(float(np.exp(-run.losses[-1])), 4)  # 2²/(2² + 1)
    0.8
    """

    _built_on: ClassVar[str] = "JointSNML"

    def _formula(self, family: FamilyLearner, past: Past) -> Forecast:
        return family._snml(past, self._prior(), joint=True)


class Bayes(_WithPrior):
    """The posterior predictive, ∫ p(x | θ) posterior(θ) dθ, under `log_prior` or Jeffreys' prior.

    It is a closed form where there is one, and otherwise an adaptive integral over at most two
    parameters. It is undefined while the posterior is improper. For `Normal` and any
    `LinearRegression`, a power of the variance has a closed form, and 1/variance gives the usual
    prediction interval: `log_prior=lambda params: -jnp.log(params[-1])`.

    >>> predictor = Bayes(Poisson(), log_prior=lambda rate: -rate)
    >>> round(float(jnp.exp(predictor.log_prob(predictor.init(), 1))), 4)  # ∫ r exp(−2r) dr
    0.25
    """

    _built_on: ClassVar[str] = "Bayes"
    _caveat: ClassVar[str] = (
        "`Bayes` needs only a proper posterior, but its integral can fail for a prior that is "
        "NaN somewhere, or very rough or narrow, above all in float32."
    )

    def _formula(self, family: FamilyLearner, past: Past) -> Forecast:
        return family._bayes(past, self._prior())


class PlugIn(_OfFamily):
    """The model at the maximum-likelihood estimate, p(x | θ̂). It errs from Bayes by O(1/t).

    >>> predictor = PlugIn(Bernoulli())
    >>> state = predictor.update(predictor.update(predictor.init(), 1), 0)
    >>> float(jnp.exp(predictor.log_prob(state, 1))), int(state.count)
    (0.5, 2)
    """

    family: Family

    def __init__(self, family: Family):
        learner_of(family)  # It refuses anything but a family.
        self.family = family

    def _formula(self, family: FamilyLearner, past: Past) -> Forecast:
        return family._plug_in(past)


class Additive(_OfFamily):
    """Additive smoothing, (nₓ + a)/(t + ka), for `Bernoulli`, `Categorical` and `Markov`.

    It is Bayes for the prior Dirichlet(a, …, a). A `pseudocount` a of 1 is Laplace's rule, and ½
    is Krichevsky and Trofimov's. An array gives each outcome its own.

    >>> np.exp(-prequential(Additive(Bernoulli(), 0.5), [1, 1]).losses).round(4).tolist()
    [0.5, 0.75]
    """

    family: Tallied
    pseudocount: Numbers | float

    def __init__(self, family: Family, pseudocount: ArrayLike):
        if not isinstance(family, Tallied):
            raise ValueError(
                f"`Additive` smooths the counts of `Bernoulli`, `Categorical` or `Markov`, not "
                f"{learner_of(family)._name}. Use a predictor that takes `log_prior`."
            )
        self.family = family  # pyright: ignore[reportIncompatibleVariableOverride]
        self.pseudocount = signed(pseudocount, "pseudocount", "non-negative")
        if jnp.shape(self.pseudocount) not in ((), (family._outcomes,)):
            raise ValueError(
                f"`pseudocount` must be one number, or one for each of the {family._outcomes} "
                f"outcomes, got shape {jnp.shape(self.pseudocount)}."
            )

    def _formula(self, family: FamilyLearner, past: Past) -> Forecast:
        return self.family._additive(past, self.pseudocount)
