"""Predict a stream one point at a time: natural-gradient SNML, and Bayes without the integral."""

from ._custom import Custom
from ._finite import Bernoulli, Categorical, Markov
from ._gaussian import LinearRegression, Normal
from ._geometry import fisher, natural_gradient, posterior_mean, shift, skewness
from ._logistic import LogisticRegression
from ._multivariate import MultivariateNormal
from ._predictors import SNML, Additive, Averaged, Bayes, Flattened, JointSNML, PlugIn
from ._prequential import prequential
from ._rates import Exponential, Poisson

__all__ = [
    "SNML",
    "Additive",
    "Averaged",
    "Bayes",
    "Bernoulli",
    "Categorical",
    "Custom",
    "Exponential",
    "Flattened",
    "JointSNML",
    "LinearRegression",
    "LogisticRegression",
    "Markov",
    "MultivariateNormal",
    "Normal",
    "PlugIn",
    "Poisson",
    "fisher",
    "natural_gradient",
    "posterior_mean",
    "prequential",
    "shift",
    "skewness",
]
