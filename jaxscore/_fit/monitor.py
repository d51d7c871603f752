"""The record of a run, and what may end it early: validation, a callback or a tolerance."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree
from tqdm import tqdm

from .._core.types import Vector
from .._solvers.solver import Solver

# Progress slows as a run goes on, so it stops only when this many times as long as its best step.
_OVERRUN = 1.25
# The gain of a single step is erratic, so `tolerance` is held against that of so many.
_STEPS_WATCHED = 3
# So many checks show the noise of the held-out score. A rise of so many times that is overfitting.
_CHECKS_WATCHED, _CLEAR_RISE = 10, 3


class Progress(NamedTuple):
    """What `fit` gives its `callback`.

    Attributes:
        step: the number of steps taken.
        params: the parameters that validation scores, which are the average if there is one.
        score: the last step's objective, on its own batch.
        validation_score: the latest held-out score, or None without `validation`.

    >>> normal = lambda mean, x: -((x - mean) ** 2) / 2
    >>> stop = lambda now: now.step == 2
    >>> fit(Hyvarinen(), normal, 0.0, [1, 3], batch_size=1, max_steps=9, callback=stop).num_steps
    2
    """

    step: int
    params: PyTree
    score: float
    validation_score: float | None


class Monitor:
    """The history of a run, and its best held-out score.

    Args:
        patience: how many checks without a new best end the run.
        callback: it is given a `Progress` whose `params` are a vector, and returns whether to stop.
    """

    def __init__(
        self,
        bar: tqdm | None = None,
        patience: int | None = None,
        callback: Callable[[Progress], bool] | None = None,
    ):
        self._bar, self._patience, self._callback = bar, patience or math.inf, callback
        self.history: list[float] = []
        self.held_out_history: list[tuple[int, float]] = []
        self.best: Vector | None = None
        self.best_score, self.best_step, self.checks_since_best = math.inf, 0, 0
        self.has_passed_best = self.was_interrupted = False

    @property
    def steps(self) -> int:
        return len(self.history)

    @property
    def last_check(self) -> int:
        """The step at which the held-out score was last found."""
        return self.held_out_history[-1][0] if self.held_out_history else -1

    def record(self, values: Sequence[float]) -> None:
        """Add the objective at some steps."""
        self.history.extend(map(float, values))
        if len(values) and self._bar is not None:
            held_out = "" if self.best is None else f", best held-out {self.best_score:.5g}"
            self._bar.set_postfix_str(f"objective {values[-1]:.5g}{held_out}", refresh=False)
            self._bar.update(len(values))

    def validate(self, solver: Solver, state: PyTree) -> None:
        """Score any held-out rows. A check with no update since the last costs no patience."""
        if self.last_check == self.steps or (score := solver.held_out_score(state)) is None:
            return
        self.checks_since_best += solver.idle_steps(state) < self.steps - self.last_check
        self.held_out_history.append((self.steps, score))
        if score < self.best_score:
            self.best, self.best_score, self.best_step = solver.estimate(state), score, self.steps
            self.checks_since_best = 0
        # The margin leaves out rounding, once a solver has all but converged.
        self.has_passed_best = score - self.best_score > 1e-6 * abs(self.best_score)

    def call_back(self, solver: Solver, state: PyTree) -> None:
        """Tell any callback of the step just taken."""
        if self._callback:
            held_out = self.held_out_history[-1][1] if self.held_out_history else None
            now = Progress(self.steps, solver.estimate(state), self.history[-1], held_out)
            self.was_interrupted = self._callback(now)

    def should_stop(self, solver: Solver) -> bool:
        """Whether the callback has asked to, or the held-out score has long stopped improving."""
        if self.checks_since_best < self._patience or self.last_check < _OVERRUN * self.best_step:
            return self.was_interrupted
        # A falling learning rate ends a plateau that is only the noise of the steps.
        return self.was_interrupted or not solver.anneals or self._overfits()

    @np.errstate(all="ignore")
    def _overfits(self) -> bool:
        """Whether the held-out score has clearly risen from its best, while the objective fell."""
        first = bisect.bisect(self.held_out_history, (self.best_step, math.inf))
        early = np.array(self.held_out_history[first : first + _CHECKS_WATCHED])
        late = np.array(self.held_out_history[-_CHECKS_WATCHED:])[:, 1]
        # A trend adds to the first if it is sudden, and to the second if it lasts.
        noise = min(np.median(early[:, 1]) - self.best_score, max(late) - min(late))
        span = int(early[-1, 0]) - self.best_step
        before, now = self.history[self.best_step : self.best_step + span], self.history[-span:]
        is_level = late.min() <= self.best_score + _CLEAR_RISE * noise
        return not is_level and np.nansum(now) <= np.nansum(before)

    def has_slowed(self, tolerance: float) -> bool:
        """Whether the last few steps together gained less than this share of the objective."""
        if not tolerance or self.steps <= _STEPS_WATCHED:
            return False
        before, now = self.history[-1 - _STEPS_WATCHED], self.history[-1]
        return before - now <= tolerance * abs(now)
