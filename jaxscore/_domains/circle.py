"""Angles."""

import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.settings import plain_number
from .._core.types import Flags, Numbers, Point, Shape
from .base import PlainDomain, SolidDomain
from .charts import Chart, Charted, Coordinates, RadialChart, array_module


class Circle(PlainDomain, SolidDomain):
    """Points whose every entry is an angle: x and x + `period` are the same. W = I.

    Any real value is accepted. `fit` refuses a density that does not have this period.

    >>> von_mises = lambda x: 3 * jnp.cos(x)
    >>> float(Hyvarinen(Circle())(von_mises, 0.0))  # −κ at the mode
    -3.0
    """

    period: float = eqx.field(static=True)
    _is_periodic: ClassVar[bool] = True

    def __init__(self, period: float = 2 * math.pi):
        self.period = plain_number(period, "period", "positive")

    def _inside(self, points: Numbers, point_shape: Shape) -> Flags:
        return abs(points) < math.inf

    def _weight(self, x: Point) -> Array:
        return jnp.ones((), x.dtype)

    def _bounds(self, shape: Shape) -> tuple[float, float]:
        return 0, self.period

    def _alias(self, x: Array, turns: Float[Array, " entries"]) -> Array:
        return x + self.period * jnp.resize(turns, x.shape)

    def _chart(self, points: np.ndarray, softening: float) -> Chart:
        return _CircleChart(points[0].size, self.period, is_centred=bool(points.min() < 0))


class _CircleChart(RadialChart):
    """A vector in the plane for each angle. The turn starts at 0, or else is centred on it."""

    def __init__(self, count: int, period: float, *, is_centred: bool):
        super().__init__(count, 2, count)
        self._unit, self._is_centred = period / (2 * math.pi), is_centred

    def point(self, u: Coordinates) -> Charted:
        first, second = u.reshape(2, -1)
        if self._is_centred:
            radians = jnp.arctan2(second, first)
        else:
            radians = jnp.arctan2(-second, -first) + math.pi
        log_volume = self._log_volume(u) + self.num_entries * math.log(self._unit)
        return Charted(radians * self._unit, log_volume)

    def coordinates(self, x: Numbers) -> Numbers:
        xp = array_module(x)
        return xp.concatenate([xp.cos(x / self._unit), xp.sin(x / self._unit)], -1)
