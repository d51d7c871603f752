"""What every solver reports as it goes: the history, the progress bar and the held-out score."""

import math
import sys
from collections.abc import Callable, Sequence

from tqdm import tqdm

from .._solvers.outcome import Outcome, Status
from .._types import Vector
from .archive import Header

_SECONDS_BEFORE_BAR = 2.0
# A held-out score is noisy, so a run stops only after this many checks without a new best.
# Progress slows as a run goes on, so it must also have run this many times as long as the best.
_PATIENCE, _OVERRUN = 10, 1.25
_SAVED = ("best_score", "best_step", "has_passed_best", "_checks_since_best")


class Monitor:
    """Records a run. Use it in a `with` block, which closes the progress bar."""

    def __init__(self, progress: bool | None, total: int | None):
        self.history: list[float] = []
        self.best: Vector | None = None
        self.best_score, self.best_step = math.inf, 0
        self.has_passed_best = False
        self._checks_since_best = 0
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._bar = tqdm(
            total=total,
            desc="fit",
            unit="step",
            disable=not (watched if progress is None else progress),
            delay=_SECONDS_BEFORE_BAR if progress is None else 0,
        )

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *error: object) -> None:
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

    def state(self) -> Header:
        """All but the history and the best parameters, for a checkpoint."""
        return {name.lstrip("_"): getattr(self, name) for name in ("steps", *_SAVED)}

    def restore(self, state: Header, history: Sequence[float], best: Vector | None) -> None:
        for name in _SAVED:
            setattr(self, name, state[name.lstrip("_")])
        self.best = best
        self.record(history)

    def should_stop(self, held_out_score: float, parameters: Callable[[], Vector]) -> bool:
        """Note a held-out score. True once it has not improved for long enough."""
        self._checks_since_best += 1
        if held_out_score < self.best_score:
            self.best, self.best_score, self.best_step = parameters(), held_out_score, self.steps
            self._checks_since_best = 0
        # The margin leaves out rounding, once a solver has all but converged.
        self.has_passed_best = held_out_score - self.best_score > 1e-6 * abs(self.best_score)
        return self._checks_since_best >= _PATIENCE and self.steps >= _OVERRUN * self.best_step

    def best_outcome(self, solver: str, status: Status) -> Outcome:
        assert self.best is not None
        return Outcome(
            self.best,
            f"{solver}; step {self.best_step} had the best held-out score, {self.best_score:.6g}",
            status,
            stopped_early=True,
        )
