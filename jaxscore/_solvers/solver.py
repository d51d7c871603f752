"""The interface of every solver, and how a run ends. `_fit/loop.py` drives it."""

import abc
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jaxtyping import PyTree

from .._core.types import Vector
from .curvature import Curvature
from .function import SmoothFunction

State = TypeVar("State", bound=Any)


class Status(enum.Enum):
    """How a fit ended: the value of `FitResult.status`.

    Attributes:
        CONVERGED: a default solver reached a minimum, to within `tolerance`.
        MAX_STEPS: training used up its steps, with or without validation.
        STOPPED: validation, a callback or the end of the data ended the run early, or validation
            preferred an earlier step of a default solver.
        FAILED: `converged` is False. That includes a default solver that ran out of steps.

    >>> arguments = Hyvarinen(), lambda mean, x: -((x - mean) ** 2) / 2, 0.0, [1.0, 3.0]
    >>> print(fit(*arguments).status, fit(*arguments, batch_size=1, max_steps=5).status)
    Status.CONVERGED Status.MAX_STEPS
    """

    CONVERGED = "converged"
    MAX_STEPS = "max_steps"
    STOPPED = "stopped"
    FAILED = "failed"


class Cause(enum.Enum):
    """Why a run failed."""

    UNBOUNDED = enum.auto()  # The objective falls without limit.
    NO_ESTIMATE = enum.auto()  # It is bounded, but its infimum lies at infinity.
    LEVEL = enum.auto()  # It has no minimum, though no entry is on its way to infinity.
    NOT_FINITE = enum.auto()
    BAD_BATCH = enum.auto()
    CONSTANT = enum.auto()
    NO_DESCENT = enum.auto()
    STALLED = enum.auto()
    OUT_OF_STEPS = enum.auto()
    EXPLAINED = enum.auto()  # A check has found the cause.
    CHECK = enum.auto()  # The solver was content, but the density is not fit for use.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Where a run ended, and why.

    Attributes:
        message: for people. Code reads `status` and `cause`.
        stopped_early: the held-out score chose `at`, or a default solver was stopped there.
        curvature: the Hessian, if `at` was shown to be a minimum.
        may_be_infinite: what passed for a minimum may be a limit at infinity, lost in rounding.
        warnings: what to tell the user, if this outcome is kept.
    """

    at: Vector
    message: str
    status: Status = Status.CONVERGED
    cause: Cause | None = None
    stopped_early: bool = False
    curvature: Curvature | None = None
    may_be_infinite: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def has_failed(self) -> bool:
        return self.status is Status.FAILED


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
    # Whether its learning rate follows a schedule.
    anneals: bool = False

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
