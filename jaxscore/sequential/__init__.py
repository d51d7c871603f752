"""Predict a stream one point at a time: natural-gradient SNML, and Bayes without the integral."""

from ._families.base import Family
from ._families.categorical import Bernoulli, Categorical, Markov
from ._families.custom import Custom
from ._families.logistic import LogisticRegression
from ._families.normal import LinearRegression, MultivariateNormal, Normal
from ._families.rates import Exponential, Poisson
from ._files import load, save
from ._geometry import fisher, natural_gradient, posterior_mean, shift, skewness
from ._predictors.base import Predictor, State
from ._predictors.minimum_score import MinimumScore
from ._predictors.mixture import Mixture
from ._predictors.of_family import SNML, Additive, Averaged, Bayes, Flattened, JointSNML, PlugIn
from ._predictors.prediction import Prediction
from ._predictors.switching import Switching, change_points
from ._prequential import Run, prequential

__all__ = [
    "SNML",
    "Additive",
    "Averaged",
    "Bayes",
    "Bernoulli",
    "Categorical",
    "Custom",
    "Exponential",
    "Family",
    "Flattened",
    "JointSNML",
    "LinearRegression",
    "LogisticRegression",
    "Markov",
    "MinimumScore",
    "Mixture",
    "MultivariateNormal",
    "Normal",
    "PlugIn",
    "Poisson",
    "Prediction",
    "Predictor",
    "Run",
    "State",
    "Switching",
    "change_points",
    "fisher",
    "load",
    "natural_gradient",
    "posterior_mean",
    "prequential",
    "save",
    "shift",
    "skewness",
]
