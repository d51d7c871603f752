"""The predictors that take no `log_prior`."""

import jax.numpy as jnp
from jaxtyping import ArrayLike

from ..._types import Numbers
from .._families.base import Family, check_family
from .._families.built_in import signed
from .._families.categorical import Tallied
from .._forecasts import Forecast, Past
from .base import Predictor


class PlugIn(Predictor):
    """The model at the maximum-likelihood estimate, p(x | θ̂). It errs from Bayes by O(1/t).

    >>> predictor = PlugIn(Bernoulli())
    >>> state = predictor.update(predictor.update(predictor.init(), 1), 0)
    >>> float(jnp.exp(predictor.log_prob(state, 1))), int(state.count)
    (0.5, 2)
    """

    family: Family

    def __init__(self, family: Family):
        check_family(family)
        self.family = family

    def _forecast(self, past: Past) -> Forecast:
        return self.family._plug_in(past)


class Additive(Predictor):
    """Additive smoothing, (nₓ + a)/(t + ka), for `Bernoulli`, `Categorical` and `Markov`.

    It is Bayes for the prior Dirichlet(a, …, a). A `pseudocount` a of 1 is Laplace's rule, and ½
    is Krichevsky and Trofimov's. An array gives each outcome its own.

    >>> np.exp(-prequential(Additive(Bernoulli(), 0.5), [1, 1]).losses).round(4).tolist()
    [0.5, 0.75]
    """

    family: Tallied
    pseudocount: Numbers | float

    def __init__(self, family: Family, pseudocount: ArrayLike):
        check_family(family)
        if not isinstance(family, Tallied):
            raise ValueError(
                f"`Additive` smooths the counts of `Bernoulli`, `Categorical` or `Markov`, not "
                f"{family._name}. Use a predictor that takes `log_prior`."
            )
        self.family = family  # pyright: ignore[reportIncompatibleVariableOverride]
        self.pseudocount = signed(pseudocount, "pseudocount", "non-negative")
        if jnp.shape(self.pseudocount) not in ((), (family._outcomes,)):
            raise ValueError(
                f"`pseudocount` must be one number, or one for each of the {family._outcomes} "
                f"outcomes, got shape {jnp.shape(self.pseudocount)}."
            )

    def _forecast(self, past: Past) -> Forecast:
        return self.family._additive(past, self.pseudocount)
