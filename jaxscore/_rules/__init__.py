"""Scoring rules: functions of a one-argument log-density and one point."""

from .domains import Interval, Positive
from .generated import Generated, SecondOrder
from .guards import BadPoint, GuardedRule, guarded, is_concrete, outside_domain
from .hyvarinen import Hyvarinen, hyvarinen_score
from .logarithmic import log_score
from .riemannian import Riemannian
from .stochastic import Denoising, Sliced
from .surfaces import Simplex, Sphere
from .transformed import Transformed, held_rule, is_discrete

__all__ = [
    "BadPoint",
    "Denoising",
    "Generated",
    "GuardedRule",
    "Hyvarinen",
    "Interval",
    "Positive",
    "Riemannian",
    "SecondOrder",
    "Simplex",
    "Sliced",
    "Sphere",
    "Transformed",
    "guarded",
    "held_rule",
    "hyvarinen_score",
    "is_concrete",
    "is_discrete",
    "log_score",
    "outside_domain",
]
