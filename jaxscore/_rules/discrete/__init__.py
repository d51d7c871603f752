"""Local scoring rules for discrete outcomes, which need only ratios of densities."""

from .base import DiscreteRule
from .cliques import Clique
from .counts import Counts
from .sitewise import PseudoLikelihood, RatioMatching, Sitewise

__all__ = ["Clique", "Counts", "DiscreteRule", "PseudoLikelihood", "RatioMatching", "Sitewise"]
