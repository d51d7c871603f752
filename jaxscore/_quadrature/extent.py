"""What a quadrature covers: a box, a list of outcomes, or neither."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._checking import is_concrete
from .._types import Flags, Numbers
from .nodes import Quadrature, gauss_legendre

# A bound this near to 0 or 1, as a share of the width, is meant to be there.
NEAR = 1e-3
# A rectangle rule of six points comes this close to the volume of its box. A sphere's does not.
_VOLUME_TOLERANCE = 0.02
# In units of the last place: enough for the rounding of two nodes and of the point itself.
_ROUNDING = 8


class Extent(NamedTuple):
    """Both flags hold for the floats 0, 1, 2, … with weights of 1, which can be read either way."""

    is_sum: Flags | bool  # The points are outcomes.
    is_box: Flags | bool  # The points stand for everything between the bounds.
    bounds: Numbers  # The lower and the upper one of each coordinate, as two rows.
    slack: Numbers  # How far beyond each bound a point still counts as inside.
    ends: Flags  # Which nodes are outermost at each bound.


def extent_of(over: Quadrature) -> Extent:
    """It is exact, unless the points are the user's own. Concrete input gives NumPy output."""
    xp = np if is_concrete(over) else jnp
    points, weights = xp.asarray(over.points), xp.asarray(over.weights, float)
    flat, used = points.reshape(len(points), -1).astype(float), (weights > 0)[:, None]
    hull = xp.stack([xp.where(used, flat, np.inf).min(0), xp.where(used, flat, -np.inf).max(0)])
    ends, outward = flat.T[None] == hull[..., None], np.array([[-1], [1]])
    if over._kind == "finite" or points.dtype.kind in "biu":
        return Extent(True, False, hull, xp.zeros_like(hull), ends)

    # A tree map may have dropped some of the nodes, which leaves points of the user's own.
    if over._kind == "interval" and flat.shape == (math.prod(over._counts), len(over._counts)):
        unit = np.array([gauss_legendre(count)[0][[0, -1]] for count in over._counts]).T
        width = (hull[1] - hull[0]) / (unit[1] - unit[0]) if over._width is None else over._width
        bounds = hull + (np.array([[0], [1]]) - unit) * width[None]
        rounding = _ROUNDING * abs(bounds).max(0, keepdims=True)
        bounds = xp.where(abs(bounds) <= rounding * float(jnp.finfo(points.dtype).eps), 0, bounds)
        # Data that were once float32 may have been rounded across a bound.
        slack = xp.minimum(rounding * np.finfo(np.float32).eps, NEAR * width[None])
        return Extent(False, True, bounds, xp.where(bounds == 0, 0, slack), ends)

    # The uniform law on an interval has the variance width²/12, and its rules reproduce that.
    shares, dim = weights / weights.sum(), flat.shape[1]
    centre = (shares @ flat)[None]
    width = xp.sqrt(12 * shares @ (flat - centre) ** 2)[None]
    fill, are_ones = width.prod() / weights.sum(), xp.all(weights == 1)
    is_grid = abs(fill - 1) < _VOLUME_TOLERANCE
    is_sum = are_ones & (~is_grid | xp.all((flat >= 0) & (flat % 1 == 0)))
    layer = (ends @ shares) * width
    margin = outward * (centre - hull) + width / xp.where(is_grid, fill, 1) ** (1 / dim) / 2
    bounds = hull + outward * xp.where(is_sum, 0, xp.clip(margin, 0, layer))
    at_zero = (outward * hull <= 0) & (outward * bounds >= -NEAR * width) & ~is_sum | (bounds == 0)
    is_box = is_grid | ((dim == 1) & ~are_ones)
    return Extent(is_sum, is_box, xp.where(at_zero, 0, bounds), xp.where(at_zero, 0, layer), ends)
