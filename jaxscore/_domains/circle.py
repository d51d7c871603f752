"""Angles."""

import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.settings import plain_number
from .._core.types import Flags, Numbers, Point, Shape
from .base import PlainDomain, SolidDomain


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
