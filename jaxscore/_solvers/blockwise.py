"""Block coordinate descent: a Newton step in each parameter array in turn.

Newton's method crawls along a curved valley, such as a mean far from the data makes with a
precision matrix. The score is often quadratic in each array alone, so a sweep jumps the valley.
"""

from typing import NamedTuple

import numpy as np

from .._core.types import Iterate, Vector
from .curvature import curvature_at
from .function import SmoothFunction, halving_search, has_settled
from .solver import DescentSolver, Step

# For a mean and a precision, two sweeps are the answer.
_MOST_SWEEPS = 3


class _State(NamedTuple):
    at: Vector


class BlockDescent(DescentSolver[_State]):
    """A few sweeps, before another solver takes over."""

    name = "block coordinate descent"

    def init(self, at: Vector) -> _State:
        return _State(at)

    def step(self, state: _State, taken: int, most: int) -> Step:
        if not most or taken >= _MOST_SWEEPS:
            return Step(state, hands_over=True)
        current = self._objective.evaluate(state.at)
        found = sweep(self._objective, current)
        is_done = has_settled(self._objective, current, found)
        return Step(_State(found.at), [found.value], hands_over=is_done)


def sweep(objective: SmoothFunction, current: Iterate) -> Iterate:
    """One step in each array, with the others held still."""
    # Small arrays are cheap to solve for, and leave the large ones better conditioned.
    for block in sorted(objective.blocks, key=lambda block: block.stop - block.start):
        if (curvature := curvature_at(objective, current.at, block)) is None:
            continue
        (at, value, grad), step = current, np.zeros(len(current.at))
        step[block], escape, _ = curvature.solve(grad[block], at[block], abs(value))
        if escape is None:
            current = halving_search(objective, current, step, trusted=False) or current
    return current
