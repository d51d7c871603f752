"""Ready-made models, as scikit-learn estimators. They need the extra `models`."""

from ._neural_density import NeuralDensity

__all__ = ["NeuralDensity"]
