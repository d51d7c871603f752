"""What both Newton methods share: how they measure a step, and how they fail."""

import numpy as np

from .._core.types import Iterate, Vector
from .function import SmoothFunction
from .solver import Cause

# A gain below this many eps of the objective's terms cannot be told from their rounding.
ROUNDINGS = 100
# One step that makes no progress may be bad luck. This many in a row are not.
STALLS = 3


class NoConvergence(Exception):
    """A failure. `along` is large in the entries that are to blame."""

    def __init__(self, cause: Cause, along: Vector):
        super().__init__()
        self.cause, self.along = cause, along


def out_of_steps(steps: int, remedy: str | None = None) -> str:
    """The message of a solver that used up its steps."""
    return f"it was still moving after {steps} step{'s' * (steps != 1)}. " + (
        remedy
        or "Centre and scale the data, start nearer to it, or raise `max_steps`. A neural network "
        "has no optimum to reach: train it with `optimizer` and `validation`"
    )


def largest_entries(objective: SmoothFunction, along: Vector) -> str:
    """The names of the entries that dominate a direction."""
    return objective.describe(np.flatnonzero(~(np.abs(along) < np.abs(along).max() / 3)))


def rounding_warnings(objective: SmoothFunction, along: Vector, error: float) -> tuple[str, ...]:
    """A warning, if a relative `error` leaves under a third of the digits."""
    if not error > objective.eps ** (1 / 3):
        return ()
    return (
        f"Rounding leaves {largest_entries(objective, along)} with only about "
        f"{int(-np.log10(error))} correct digits. Centre and scale the data.",
    )


def magnitude(point: Iterate, diagonal: Vector | None) -> float:
    """The size of the terms that add up to the objective, given its Hessian's diagonal."""
    return float(abs(point.value) + (0 if diagonal is None else diagonal @ point.at**2))


def relative_sizes(step: Vector, at: Vector, diagonal: Vector | None, value: float) -> Vector:
    """Each entry against its parameter or, near 0, against the move that would cost `value`."""
    at = np.abs(at)
    own = at.max() if diagonal is None else np.sqrt(value / diagonal)
    # The cap keeps a direction that is flattening out, on its way to infinity, from passing.
    return np.abs(step) / (at + np.fmin(own, max(at.max(), 1)) + np.finfo(float).tiny)
