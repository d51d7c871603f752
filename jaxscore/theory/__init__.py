"""The geometry of any scoring rule: entropy, divergence, metric, propriety and operators."""

from .quadrature import Quadrature

__all__ = ["Quadrature"]
