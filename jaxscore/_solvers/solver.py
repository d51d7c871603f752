"""The interface of every solver. The loop in `_fit/loop.py` drives it."""

import abc
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jaxtyping import PyTree

from .._core.types import Vector
from .function import SmoothFunction
from .outcome import Outcome, Status

State = TypeVar("State", bound=Any)


class Step(NamedTuple):
    """What a solver did: its new state, and the objective at each step that it took.

    An `outcome` ends the run. If it `hands_over`, any next solver starts from its estimate.
    """

    state: Any
    values: Sequence[float] = ()
    outcome: Outcome | None = None
    hands_over: bool = False


class Solver(abc.ABC, Generic[State]):
    """A method of minimising. Its state is a `NamedTuple` of arrays and numbers.

    The state is all that it needs to go on, since a checkpoint saves nothing else.
    """

    name: str
    # How many steps pass between two calls of the validation and the callback.
    interval: int = 1

    @abc.abstractmethod
    def init(self, at: Vector) -> State:
        """The state at these parameters."""

    @abc.abstractmethod
    def step(self, state: State, taken: int, most: int) -> Step:
        """Take up to `most` steps after the run's first `taken`. Given none, end or hand over."""

    @abc.abstractmethod
    def estimate(self, state: State) -> Vector:
        """The free parameters."""

    @abc.abstractmethod
    def held_out_score(self, state: State) -> float | None:
        """The estimate's mean score on any held-out rows."""

    @abc.abstractmethod
    def stop(self, state: State) -> Outcome:
        """The outcome of a run that the loop ends here."""

    def idle_steps(self, state: State) -> int:
        """How many of the latest steps only gathered gradients, and made no update."""
        return 0

    def saved(self, state: State) -> dict[str, PyTree]:
        """The parts of the state that a checkpoint holds."""
        return state._asdict()

    def restored(self, fresh: State, parts: dict[str, PyTree], taken: int) -> State:
        """The state from those of its saved parts that a checkpoint has."""
        return fresh._replace(**parts)


class DescentSolver(Solver[State]):
    """A default solver: it descends an exact objective on the host, and its state has `at`."""

    def __init__(self, objective: SmoothFunction):
        self._objective = objective

    def estimate(self, state: State) -> Vector:
        return state.at

    def held_out_score(self, state: State) -> float | None:
        return self._objective.held_out_score(state.at)

    def stop(self, state: State) -> Outcome:
        message = f"{self.name}, stopped by the callback"
        return Outcome(state.at, message, Status.STOPPED, stopped_early=True)
