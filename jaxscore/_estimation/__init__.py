"""Scores of whole data sets, and the parameters that minimise them."""

from .comparison import Comparison, compare
from .fitting import fit
from .path import PathResult, fit_path
from .result import FitError, FitResult
from .scoring import loss, score

__all__ = [
    "Comparison",
    "FitError",
    "FitResult",
    "PathResult",
    "compare",
    "fit",
    "fit_path",
    "loss",
    "score",
]
