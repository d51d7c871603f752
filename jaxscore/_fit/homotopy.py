"""A second start for a solve that failed, found by carrying the data to the first and back.

Zeros and ones suit standardised data. So the model is fitted to those, and its minimum is followed
while the data regain first their scale and then their location.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from .._checks.start import columns_on_lines
from .._core.types import Vector
from .._scoring.density import Density, from_table
from .._scoring.objective import Objective
from .._solvers.curvature import FEW_PARAMETERS, dense_curvature
from .._solvers.default import default_solvers, default_steps
from .._solvers.newton import STALLS
from .._solvers.smooth import NewtonSolver
from .._solvers.solver import DescentSolver, Outcome, Solver, Status, Step
from .loop import minimise
from .monitor import Monitor

# Data within this many spreads of 0, and this many e-folds of spread 1, are as good as standard.
_NEARLY_STANDARD = 0.5
# The interquartile range of a standard normal law.
_NORMAL_RANGE = 1.349
# A guess that needs more Newton steps than the first of these came from too long a stride. A whole
# path has the second, so one that leads nowhere costs about one solve.
_STEPS_PER_STRIDE, _STEPS_PER_PATH = 12, 150
# The first stride must stay in a narrow valley. Later ones grow, faster after an exact guess.
_FIRST_STRIDE, _GROWTH, _GROWTH_IF_EXACT = 1e-3, 3, 10


class _State(NamedTuple):
    """`path` has the times and minima so far. `spent` counts the Newton steps that they took."""

    at: Vector
    path: tuple[tuple[float, Vector], ...]
    stride: float
    spent: int = 0


class Homotopy(DescentSolver[_State]):
    """Predictor–corrector continuation from the minimum of `family(0)` to that of `family(1)`.

    `length` is the number of changes, each large enough to matter, that lie between them.
    """

    name = "homotopy"

    def __init__(self, family: Callable[[float], Objective], length: float):
        super().__init__(family(0))
        self._family, self._length = family, length

    def init(self, at: Vector) -> _State:
        return _State(at, ((0.0, at),), _FIRST_STRIDE / self._length)

    def step(self, state: _State, taken: int, most: int) -> Step:
        """One stride, which is no step on the real objective."""
        (now, _), path = state.path[-1], state.path
        if state.spent >= _STEPS_PER_PATH or state.stride * self._length < _FIRST_STRIDE / 100:
            return Step(state, outcome=Outcome(state.at, "the minimum was lost", Status.FAILED))
        objective = self._family(time := min(now + state.stride, 1.0))
        guess = _extrapolated(path, time) if len(path) > 1 else self._first_guess(objective, state)
        start, monitor = objective.evaluate(guess), Monitor()
        corrector = NewtonSolver(objective, start, _STEPS_PER_STRIDE)
        found = start.is_finite() and minimise([corrector], guess, _STEPS_PER_STRIDE, monitor)
        state = state._replace(spent=state.spent + monitor.steps + 1)
        if not found or found.has_failed:
            return Step(state._replace(stride=(time - now) / 4))
        stride = (time - now) * (_GROWTH_IF_EXACT if monitor.steps <= STALLS + 1 else _GROWTH)
        state = state._replace(at=found.at, path=(*path, (time, found.at)), stride=stride)
        return Step(state, hands_over=time == 1)

    def _first_guess(self, objective: Objective, state: _State) -> Vector:
        """Steps with the last minimum's Hessian. In a narrow valley, one beside it misleads."""
        if (curvature := dense_curvature(self._objective, state.at)) is None:
            return state.at
        inverse, tried = curvature.inverse(), [objective.evaluate(state.at)]
        for _ in range(_STEPS_PER_STRIDE):
            tried.append(objective.evaluate(tried[-1].at - inverse @ tried[-1].grad))
        return min(tried, key=lambda point: point.value if point.is_finite() else np.inf).at


@np.errstate(all="ignore")
def _extrapolated(path: tuple[tuple[float, Vector], ...], time: float) -> Vector:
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


def from_standardised(objective: Objective, density: Density) -> tuple[Vector, list[Solver]] | None:
    """The minimum for standardised guide rows, and the solvers that carry it to the real ones.

    It is None if the data are standard already or cannot be moved, or if there is no such minimum.
    """
    table, (on_line, on_half) = density.table, columns_on_lines(density)
    if objective.is_quadratic or len(objective.start) > FEW_PARAMETERS:
        return None
    # A half-line can only be stretched from its end.
    pivot = np.where(on_half, np.where(np.isfinite(density.lower), density.lower, density.upper), 0)
    low, middle, high = np.quantile(table - pivot, [0.25, 0.5, 0.75], 0)
    spread = np.where(high > low, (high - low) / _NORMAL_RANGE, table.std(0))
    scale = np.select([on_line, on_half], [spread, np.abs(middle)], 1.0)
    centre = np.where(on_line, middle, 0)
    stretches, shifts = np.abs(np.log(scale)).max(), np.abs(centre / scale).max()
    if not _NEARLY_STANDARD <= max(stretches, shifts) < np.inf:
        return None
    rows = density.guide.rows._replace(weights=None)  # They were drawn by their weights.

    def moved(stretched: float, shifted: float) -> Objective:
        points = pivot + shifted * centre + scale ** (stretched - 1) * (table - pivot - centre)
        data = jax.tree.map(
            lambda new, old: old if old.dtype.kind != "f" and np.array_equal(new, old) else new,
            from_table(np.where(on_line | on_half, points, table), rows.data),
            rows.data,
        )
        there = dataclasses.replace(objective.problem, rows=rows._replace(data=data), held_out=None)
        return Objective(there, objective.dtype)

    standard, steps = moved(0, 0), default_steps(len(objective.start))
    if not (start := standard.evaluate(objective.start)).is_finite():
        return None
    found = minimise(default_solvers(standard, start, steps, 0), start.at, steps, Monitor())
    paths = (lambda time: moved(time, 0), stretches), (lambda time: moved(1, time), shifts)
    solvers: list[Solver] = [Homotopy(family, length) for family, length in paths if length]
    return None if found.has_failed else (found.at, solvers)
