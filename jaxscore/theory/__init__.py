"""The geometry of any scoring rule: entropy, divergence, metric, propriety and operators."""

from .._quadrature.nodes import Quadrature
from .functionals import decision_metric, divergence, entropy, expected_score
from .operators import D, L, Lambda, LocalFunction
from .propriety import ProprietyResult, check_propriety

__all__ = [
    "D",
    "L",
    "Lambda",
    "LocalFunction",
    "ProprietyResult",
    "Quadrature",
    "check_propriety",
    "decision_metric",
    "divergence",
    "entropy",
    "expected_score",
]
