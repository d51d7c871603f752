"""Score and fit models whose normalising constant is unknown."""

from . import plot, sequential, theory
from ._calculus import laplacian
from ._estimation import (
    Comparison,
    FitError,
    FitResult,
    PathResult,
    compare,
    fit,
    fit_path,
    loss,
    score,
)
from ._rules import (
    Denoising,
    Generated,
    Hyvarinen,
    Interval,
    Positive,
    Riemannian,
    SecondOrder,
    Simplex,
    Sliced,
    Sphere,
    Transformed,
    hyvarinen_score,
    log_score,
)
from ._rules.discrete import Clique, Counts, PseudoLikelihood, RatioMatching, Sitewise
from .theory import Quadrature

__all__ = [
    "Clique",
    "Comparison",
    "Counts",
    "Denoising",
    "FitError",
    "FitResult",
    "Generated",
    "Hyvarinen",
    "Interval",
    "PathResult",
    "Positive",
    "PseudoLikelihood",
    "Quadrature",
    "RatioMatching",
    "Riemannian",
    "SecondOrder",
    "Simplex",
    "Sitewise",
    "Sliced",
    "Sphere",
    "Transformed",
    "compare",
    "fit",
    "fit_path",
    "hyvarinen_score",
    "laplacian",
    "log_score",
    "loss",
    "plot",
    "score",
    "sequential",
    "theory",
]
