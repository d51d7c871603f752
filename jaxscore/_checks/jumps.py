"""Find where a function of one variable jumps, by zooming in on its roughest stretch.

Fourth differences shrink with the grid where the function is continuous, however sharply it
bends. At a jump they stay the size of the jump.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

GRID = 33
# A jump's fourth difference is this many times the usual. Rounding is rough everywhere.
_ISOLATED = 20
# In nats. Near a pole, such as log |x| has, the value moves further than this as the grid shrinks.
_SETTLED = 0.1

# The function and its first few derivatives, at each of `GRID` points.
Jet = Callable[[Float[np.ndarray, " grid"]], Float[np.ndarray, "orders grid"]]


class Jump(NamedTuple):
    """Derivative number `order` jumps by `size` between `start` and `stop`."""

    order: int
    start: float
    stop: float
    size: float


def derivatives_up_to(f: Callable[[Array], Array], t: Array, order: int) -> Float[Array, " orders"]:
    if not order:
        return f(t)[None]
    lower, raised = jax.jvp(lambda t: derivatives_up_to(f, t, order - 1), (t,), (jnp.ones_like(t),))
    return jnp.concatenate([lower, raised[-1:]])


def find_jump(jet: Jet, order: int, eps: float, finest: float) -> Jump | None:
    """A jump within (0, 1). `eps` is the precision of the values, and `finest` of the points."""
    grid = np.linspace(0.002, 0.997, GRID)
    values = jet(grid)
    finite = values[:, np.isfinite(values).all(0)]
    if finite.shape[1] < 5:
        return None
    # Special functions switch between approximations, with jumps far smaller than this.
    floor = 1e-5 * np.ptp(finite[order]) + eps**0.6 * np.abs(finite[min(order, 1) :]).max()
    roughness, heights = [], []
    while True:
        differences = np.nan_to_num(np.abs(np.diff(values[order], 4)), posinf=0)
        if differences.max() <= floor:
            return None
        place = int(np.argmax(differences))
        roughness.append(differences[place])
        heights.append(values[0, place])
        if grid[-1] - grid[0] < 8 * max(eps**0.55, 1000 * finest):
            break
        grid = np.linspace(grid[place], grid[place + 4], GRID)
        values = jet(grid)
    is_isolated = differences[place] > _ISOLATED * np.median(differences)
    if len(roughness) < 3 or not is_isolated or roughness[-1] < roughness[-3] / 4:
        return None
    if not abs(heights[-1] - heights[-3]) < _SETTLED:
        return None
    return Jump(order, grid[0], grid[-1], jump_within(jet, order, grid[0], grid[-1]))


def jump_within(jet: Jet, order: int, start: float, stop: float) -> float:
    steps = np.diff(jet(np.linspace(start, stop, GRID))[order])
    return float(np.abs(steps - np.median(steps)).max())
