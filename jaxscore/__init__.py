"""Score and fit models whose normalising constant is unknown."""

from ._calculus import laplacian
from ._estimation import FitError, FitResult, fit, loss, score
from ._rules import (
    Denoising,
    Hyvarinen,
    Interval,
    Positive,
    Sliced,
    hyvarinen_score,
    log_score,
)

__all__ = [
    "Denoising",
    "FitError",
    "FitResult",
    "Hyvarinen",
    "Interval",
    "Positive",
    "Sliced",
    "fit",
    "hyvarinen_score",
    "laplacian",
    "log_score",
    "loss",
    "score",
]
