"""Follow a minimum while the function changes gradually into the one that is wanted."""

from collections.abc import Callable

import numpy as np

from .._core.types import Vector
from .curvature import dense_curvature
from .function import SmoothFunction
from .monitor import Monitor
from .newton import STALLS
from .products import Matrix
from .smooth import SmoothSolver

# A guess that needs more Newton steps than this came from too long a stride.
_STEPS_PER_STAGE = 12
# All the stages of a path share this many, so a path that leads nowhere costs about one solve.
_STEPS_PER_PATH = 150
# The first stride must stay in a narrow valley. Later ones grow, faster after an exact guess.
_FIRST_STRIDE, _GROWTH, _GROWTH_IF_EXACT = 1e-3, 3, 10


class _Corrector(SmoothSolver):
    """Newton's method alone."""

    def _approach(self) -> dict[str, int]:
        return {}


def minimum_from(objective: SmoothFunction, at: Vector) -> Vector | None:
    return _solve(SmoothSolver, objective, at, None)[0]


def follow(family: Callable[[float], SmoothFunction], at: Vector, length: float) -> Vector | None:
    """The minimum of `family(1)`, from that of `family(0)`, or None if it is lost on the way.

    `length` is the number of changes, each large enough to matter, that lie between them.
    """
    if not length:
        return at
    if (curvature := dense_curvature(family(0), at)) is None:
        return None
    inverse = curvature.inverse()
    path, stride, spent = [(0.0, at)], _FIRST_STRIDE / length, 0
    while spent < _STEPS_PER_PATH:
        time = min(path[-1][0] + stride, 1.0)
        objective = family(time)
        guess = _guess(path, time) if len(path) > 1 else _first_guess(objective, at, inverse)
        found, steps = _solve(_Corrector, objective, guess, _STEPS_PER_STAGE)
        stride, spent = time - path[-1][0], spent + steps + 1
        if found is None:
            stride /= 4
            if stride * length < _FIRST_STRIDE / 100:
                break
        elif time == 1:
            return found
        else:
            path.append((time, found))
            stride *= _GROWTH_IF_EXACT if steps <= STALLS + 1 else _GROWTH
    return None


def _solve(
    solver: type[SmoothSolver], objective: SmoothFunction, at: Vector, most: int | None
) -> tuple[Vector | None, int]:
    if not (start := objective.evaluate(at)).is_finite():
        return None, 0
    with Monitor(False, None) as monitor:
        outcome, _ = solver(objective, most, monitor).run(start, None)
    return None if outcome.failure else outcome.at, monitor.steps


def _first_guess(objective: SmoothFunction, at: Vector, inverse: Matrix) -> Vector:
    """Steps with the last minimum's Hessian. In a narrow valley, one taken beside it misleads."""
    tried = [objective.evaluate(at)]
    for _ in range(_STEPS_PER_STAGE):
        tried.append(objective.evaluate(tried[-1].at - inverse @ tried[-1].grad))
    return min(tried, key=lambda point: point.value if point.is_finite() else np.inf).at


@np.errstate(all="ignore")
def _guess(path: list[tuple[float, Vector]], time: float) -> Vector:
    """Extend each entry linearly or geometrically, whichever better explains its past.

    As units change, one is exact for a location or a logarithm, and the other for a power of scale.
    """
    (before, old), (now, new) = path[-2:]

    def extended(to: float) -> tuple[Vector, Vector]:
        strides = (to - now) / (now - before)
        return new + (new - old) * strides, new * np.where(new * old > 0, new / old, 1) ** strides

    linear, geometric = extended(time)
    if len(path) == 2:
        return linear
    misses = np.abs(np.array(extended(path[-3][0])) - path[-3][1])
    return np.where((misses[1] < misses[0]) & np.isfinite(geometric), geometric, linear)
