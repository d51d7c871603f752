"""Scores of whole data sets, and the parameters that minimise them."""

from .fitting import fit
from .result import FitError, FitResult
from .scoring import loss, score

__all__ = ["FitError", "FitResult", "fit", "loss", "score"]
