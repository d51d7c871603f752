"""The columns of a particle: its continuous coordinates first, and then its discrete sites."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._domains.charts import Chart, Coordinates

Particle = Float[Array, " columns"]


class ChartedPart(NamedTuple):
    """The columns of a particle that share a domain."""

    chart: Chart
    columns: slice


class Layout:
    """Where the coordinates of some charts stand in a particle.

    Attributes:
        smooth: the number of continuous columns.
        sites: the discrete parts.
        order: the charts' coordinate in each column.
    """

    def __init__(self, pieces: Sequence[Chart]):
        self.size = sum(piece.size for piece in pieces)
        self.smooth = sum(piece.size for piece in pieces if not piece.is_discrete)
        self.parts, ends = [], {False: 0, True: self.smooth}
        for piece in pieces:
            start = ends[piece.is_discrete]
            ends[piece.is_discrete] += piece.size
            self.parts.append(ChartedPart(piece, slice(start, start + piece.size)))
        self.sites = [part for part in self.parts if part.chart.is_discrete]
        self.order = np.argsort(np.r_[*(part.columns for part in self.parts)])

    def coordinates(self, particle: Particle) -> Coordinates:
        """The particle's columns in the order of the charts."""
        return jnp.concatenate([particle[part.columns] for part in self.parts])
