"""What every solver reports as it goes: the history, the progress bar and the held-out score."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxtyping import DTypeLike, PyTree
from tqdm import tqdm

from .._core.types import Vector
from .outcome import Outcome, Status

_SECONDS_BEFORE_BAR = 2.0
# Progress slows as a run goes on, so it stops only when this many times as long as its best step.
_OVERRUN = 1.25

# What it takes to go on from the middle of a run: arrays, and notes that JSON can hold.
Snapshot = tuple[dict[str, PyTree], dict[str, PyTree]]
# Code has no identity that outlives a process. So a fit is known by its settings, its objective at
# fixed parameters, and the length of its optimiser's first moves. Last comes the dtype in which it
# works, unless that is each parameter's own.
Identity = tuple[dict[str, object], Callable[[Vector], float], float, DTypeLike | None]


class Stopping(NamedTuple):
    """What may end a run early.

    A held-out score is noisy, so it takes `patience` checks without a new best. `callback` is given
    the step, the parameters, the objective and the held-out score.
    """

    patience: int | None = 10
    callback: Callable[[int, Vector, float, float | None], bool] | None = None


class Monitor(contextlib.AbstractContextManager["Monitor"]):
    """Records a run. Use it in a `with` block, which closes the progress bar."""

    def __init__(self, progress: bool | None, total: int | None, stopping: Stopping | None = None):
        self.stopping, self.was_interrupted = stopping or Stopping(), False
        self.history: list[float] = []
        self.held_out_history: list[tuple[int, float]] = []
        self.best: Vector | None = None
        self.best_score, self.best_step = math.inf, 0
        self.has_passed_best = False
        self.checks_since_best = 0
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._bar = tqdm(
            total=total,
            desc="fit",
            unit="step",
            disable=not (watched if progress is None else progress),
            delay=_SECONDS_BEFORE_BAR if progress is None else 0,
        )

    def __exit__(self, error: object, *_: object) -> None:
        self._bar.close()

    @property
    def steps(self) -> int:
        return len(self.history)

    def record(self, values: Sequence[float]) -> None:
        """Add the objective at one or more steps."""
        self.history.extend(map(float, values))
        if len(values):
            held_out = "" if self.best is None else f", best held-out {self.best_score:.5g}"
            self._bar.set_postfix_str(f"objective {values[-1]:.5g}{held_out}", refresh=False)
        self._bar.update(len(values))

    def offer(self, snapshot: Snapshot) -> None:
        """The run could go on from here. A subclass may save that."""

    def resume(self, like: dict[str, PyTree], identify: Callable[[], Identity]) -> Snapshot | None:
        """An offer saved by the same fit, if any. Its arrays are among those of `like`."""

    def should_stop(
        self, held_out_score: float, parameters: Callable[[], Vector], idle_steps: int = 0
    ) -> bool:
        """Note a held-out score. True once it has not improved for long enough.

        The last `idle_steps` made no update. A check after only such steps costs no patience.
        """
        previous = self.held_out_history[-1][0] if self.held_out_history else -1
        self.held_out_history.append((self.steps, held_out_score))
        self.checks_since_best += idle_steps < self.steps - previous
        if held_out_score < self.best_score:
            self.best, self.best_score, self.best_step = parameters(), held_out_score, self.steps
            self.checks_since_best = 0
        # The margin leaves out rounding, once a solver has all but converged.
        self.has_passed_best = held_out_score - self.best_score > 1e-6 * abs(self.best_score)
        return self.is_out_of_patience

    @property
    def is_out_of_patience(self) -> bool:
        has_waited = self.checks_since_best >= (self.stopping.patience or math.inf)
        return has_waited and self.steps >= _OVERRUN * self.best_step

    def call_back(self, parameters: Callable[[], Vector]) -> bool:
        """Tell any callback of the step just taken. True if it asks to stop."""
        if callback := self.stopping.callback:
            held_out = self.held_out_history[-1][1] if self.held_out_history else None
            self.was_interrupted = callback(self.steps, parameters(), self.history[-1], held_out)
        return self.was_interrupted

    def best_outcome(self, solver: str, status: Status) -> Outcome:
        assert self.best is not None
        return Outcome(
            self.best,
            f"{solver}; step {self.best_step} had the best held-out score, {self.best_score:.6g}",
            status,
            stopped_early=True,
        )
