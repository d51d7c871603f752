"""Pictures of fits. A function draws on `ax`, or on a new figure, and returns the axes.

matplotlib is optional, and is imported only when a new figure is needed.
"""

from ._density import density
from ._fits import graph, history, path
from ._model_checks import pairs, witness
from ._streams import forecast, regret

__all__ = ["density", "forecast", "graph", "history", "pairs", "path", "regret", "witness"]
