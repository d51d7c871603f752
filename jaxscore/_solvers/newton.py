"""Newton's method: when it has arrived, when it has stalled, and how it fails."""

import abc
from typing import ClassVar, NamedTuple

import numpy as np

from .._core.types import Iterate, Vector
from .function import SmoothFunction
from .outcome import Cause

# A gain below this many eps of the objective's terms cannot be told from their rounding.
_ROUNDINGS = 100
# One step that makes no progress may be bad luck. This many in a row are not.
STALLS = 3


class NoConvergence(Exception):
    """`along` is large in the entries that are to blame."""

    def __init__(self, cause: Cause, along: Vector):
        super().__init__()
        self.cause, self.along = cause, along


class Assessment(NamedTuple):
    """How things stand at one point. `error` shrinks to 0 at a minimum.

    `gain` and the relative `sizes` are those of the latest step, whether proposed or taken.
    A point that `is_close` will do if rounding lets the method get no closer.
    """

    error: float
    gain: float
    sizes: Vector
    is_exact: bool
    is_close: bool
    is_sliding: bool = False


class Stalls(NamedTuple):
    """The iterations so far, the least error among those that gained nothing, and their run."""

    first: int = 0
    smallest: float = np.inf
    stalls: int = 0


def out_of_steps(steps: int) -> str:
    return (
        f"it was still moving after {_counted(steps)}. Centre and scale the data, start nearer to "
        "it, or raise `max_steps`. A neural network has no optimum to reach: train it with "
        "`optimizer` and `validation`"
    )


def _counted(steps: int) -> str:
    return f"{steps} step{'s' * (steps != 1)}"


class Newton(abc.ABC):
    """Newton's iteration.

    A subclass supplies the step, an assessment of each point, and a message for each failure.
    """

    _MESSAGES: ClassVar[dict[Cause, str]]
    _MOST_STALLS: ClassVar[int] = STALLS
    _current: Iterate

    def __init__(self, objective: SmoothFunction):
        self._objective, self._eps = objective, objective.eps
        self._size, self._quadratic = len(objective.start), objective.is_quadratic
        # The size of the Hessian's diagonal, where an assessment has found it.
        self._diagonal: Vector | None = None

    @abc.abstractmethod
    def _assess(self) -> Assessment: ...

    @abc.abstractmethod
    def _step(self, state: Assessment, taken: int) -> None:
        """Move to a better point, or raise `NoConvergence`."""

    def _leave_saddle(self) -> bool:
        """Move off a point that has passed its assessment, if it proves not to be a minimum."""
        return False

    def _iteration(self, counts: Stalls, most: int) -> Stalls | Assessment:
        """Take a step, or return the assessment of a minimum, or raise `NoConvergence`."""
        (taken, smallest, stalls), state = counts, self._assess()
        # Once the gain is lost in rounding, only a halving error can tell of progress.
        unseen = state.gain <= self._rounding()
        stalls = stalls + 1 if unseen and state.error > smallest / 2 else 0
        smallest = min(smallest, state.error) if unseen else np.inf
        has_arrived = state.is_exact or (state.is_close and stalls >= STALLS)
        if has_arrived and not self._leave_saddle():
            return state
        if not has_arrived and (state.is_sliding or stalls >= self._MOST_STALLS):
            raise NoConvergence(Cause.STALLED, state.sizes)
        if taken >= most:
            raise NoConvergence(Cause.OUT_OF_STEPS, self._current.grad)
        if has_arrived:
            return Stalls(taken + 1)
        self._step(state, taken)
        return Stalls(taken + 1, float(smallest), stalls)

    def _iterate(self, most: int) -> Assessment:
        """Step until `_current` is a minimum, or raise `NoConvergence`."""
        found = Stalls()
        while isinstance(found, Stalls):
            found = self._iteration(found, most)
        return found

    def _magnitude(self) -> float:
        """The size of the terms that add up to the objective. They may be far larger than it is."""
        at, value, _ = self._current
        return float(abs(value) + (0 if self._diagonal is None else self._diagonal @ at**2))

    def _rounding(self) -> float:
        return _ROUNDINGS * self._eps * self._magnitude()

    def _relative_sizes(self, step: Vector, value: float) -> Vector:
        """Each entry against its parameter or, near 0, against the move that would cost `value`."""
        at = np.abs(self._current.at)
        own = at.max() if self._diagonal is None else np.sqrt(value / self._diagonal)
        # The cap keeps a direction that is flattening out, on its way to infinity, from passing.
        return np.abs(step) / (at + np.fmin(own, max(at.max(), 1)) + np.finfo(float).tiny)

    def _is_rounded(self, error: float) -> bool:
        return error > self._eps ** (1 / 3)

    def _rounding_warnings(self, along: Vector, error: float) -> tuple[str, ...]:
        if not self._is_rounded(error):
            return ()
        return (
            f"Rounding leaves {self._largest(along)} with only about {int(-np.log10(error))} "
            "correct digits. Centre and scale the data.",
        )

    def _message(self, failure: NoConvergence, steps: int) -> str:
        template = self._MESSAGES.get(failure.cause) or out_of_steps(steps)
        return template.format(names=self._largest(failure.along), steps=_counted(steps))

    def _largest(self, along: Vector) -> str:
        return self._objective.describe(np.flatnonzero(~(np.abs(along) < np.abs(along).max() / 3)))
