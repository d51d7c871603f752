"""The geometry of any scoring rule: entropy, divergence, metric, propriety and operators."""

from .functionals import decision_metric, divergence, entropy, expected_score
from .operators import D, L, Lambda
from .propriety import check_propriety
from .quadrature import Quadrature

__all__ = [
    "D",
    "L",
    "Lambda",
    "Quadrature",
    "check_propriety",
    "decision_metric",
    "divergence",
    "entropy",
    "expected_score",
]
