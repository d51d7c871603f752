"""A table's rows as named points: labels by their number of levels, and real columns warped."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from .. import Finite
from ._tables import Column, Numbers, Values
from ._warps import fitted_warp

Points = dict[str, Float[ArrayLike, "... columns"]]
REAL = "real"


class Coding:
    """The way between a table's numbers and points.

    Attributes:
        domain: that of each part of a point.
        levels: the number of labels in each part that holds labels.
    """

    def __init__(self, columns: Sequence[Column], numbers: Numbers, penalty: float):
        self.domain: dict[str, Any] = {}
        self.levels, self._places = {}, collections.defaultdict(list)
        for place, column in enumerate(columns):
            name, domain = f"column {place}" if column.domain else REAL, column.domain
            if column.labels is not None:
                name, domain = f"{len(column.labels)} labels", Finite(range(len(column.labels)))
                self.levels[name] = len(column.labels)
            self.domain[name] = domain
            self._places[name].append(place)
        self._warps = {j: fitted_warp(numbers[:, j], penalty) for j in self._places.get(REAL, ())}

    def points(self, numbers: Numbers) -> tuple[Points, Values]:
        """The points, and what turns their log-density into that of the rows."""
        numbers, volume = numbers.copy(), np.zeros(len(numbers))
        for place, warp in self._warps.items():
            numbers[:, place], slopes = warp.forward(numbers[:, place])
            volume += slopes
        kind = jax.dtypes.canonicalize_dtype(float)
        return {k: numbers[:, places].astype(kind) for k, places in self._places.items()}, volume

    def numbers(self, points: Points) -> Numbers:
        table = np.hstack([np.asarray(points[name], float) for name in self._places])
        table = table[:, np.argsort(np.concatenate([*self._places.values()]))]
        for place, warp in self._warps.items():
            table[:, place] = warp.inverse(table[:, place])
        return table


def unrounded(columns: Sequence[Column], numbers: Numbers, rng: np.random.Generator) -> Numbers:
    """With each real column that has ties spread evenly over the width of its rounding."""
    numbers = numbers.copy()
    for column, x in zip(columns, numbers.T, strict=True):
        if column.labels is None and len(values := np.unique(x)) < len(x):
            noise = np.median(np.diff(values)) * rng.uniform(-0.5, 0.5, len(x))
            if column.domain is not None:  # At a boundary it turns back, and on counts it is 0.
                fits = [jax.vmap(column.domain.contains)(x + each) for each in (noise, -noise)]
                noise = np.select(fits, [noise, -noise])
            x += noise
    return numbers
