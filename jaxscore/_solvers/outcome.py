"""How a run of a solver ends."""

import dataclasses
import enum

from .._core.types import Vector
from .curvature import Curvature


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
