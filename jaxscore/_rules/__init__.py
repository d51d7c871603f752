"""Scoring rules: functions of a one-argument log-density and one point."""

from .domains import Interval, Positive
from .guards import BadPoint, GuardedRule, guarded, is_concrete, outside_domain
from .hyvarinen import Hyvarinen, hyvarinen_score
from .logarithmic import log_score
from .stochastic import Denoising, Sliced

__all__ = [
    "BadPoint",
    "Denoising",
    "GuardedRule",
    "Hyvarinen",
    "Interval",
    "Positive",
    "Sliced",
    "guarded",
    "hyvarinen_score",
    "is_concrete",
    "log_score",
    "outside_domain",
]
