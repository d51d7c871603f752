"""How a run of a solver ends."""

import dataclasses
import enum

from .._core.types import Vector


class Status(enum.Enum):
    """How a fit ended: the value of `FitResult.status`.

    Attributes:
        CONVERGED: a default solver reached a minimum.
        MAX_STEPS: training used up its steps, with or without validation.
        STOPPED: validation, a callback or the end of the data ended the run early, or validation
            preferred an earlier step of a default solver, or a Potts model of over 2²⁰ parameters
            came near its minimum.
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
    CONSTANT = enum.auto()
    NO_DESCENT = enum.auto()
    STALLED = enum.auto()
    OUT_OF_STEPS = enum.auto()
    BLIND = enum.auto()  # The rule cannot see the weights of the model's modes.
    CHECK = enum.auto()  # The solver was content, but the density is not fit for use.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Where a run ended, and why. `account` is for people: code reads `status` and `cause`.

    `stopped_early` says that the held-out score chose `at`, even if the run went on to its end, or
    that a default solver was stopped there.
    """

    at: Vector
    account: str
    status: Status = Status.CONVERGED
    cause: Cause | None = None
    stopped_early: bool = False

    @property
    def failure(self) -> bool:
        return self.status is Status.FAILED

    def failed_check(self, account: str) -> "Outcome":
        return dataclasses.replace(self, account=account, status=Status.FAILED, cause=Cause.CHECK)
