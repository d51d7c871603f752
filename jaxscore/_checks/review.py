"""What `check=True` looks for: an error where a fit would be meaningless, a warning if doubtful."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .._data.rows import Rows
from .._parameters import Vector
from .._rules.discrete.counts import Counts
from .._scoring.problem import Problem
from .._solvers.outcome import Outcome
from .._warnings import warn
from .fitted import check_overfitting, check_tails, has_collapsed, has_slid_flat
from .inputs import check_indices, check_support, check_ties, check_width
from .probe import Subject
from .smoothness import Smoothness

__all__ = ["Checks"]

_FLAT = (
    "it slid to a flat density, whose score and gradient are 0. Start from the data's own "
    "location and scale, or standardise them"
)
_COLLAPSED = (
    "the density collapsed to a spike on a few rows, where the score falls without limit. Start "
    "from the data's own location and scale, or bound the scale from below"
)


class Checks:
    """Making one runs the checks on the inputs. `data` is as the user gave it, for its names."""

    def __init__(self, problem: Problem, data: Any):
        name = getattr(data, "name", None)
        names = getattr(data, "columns", [name] if name else None)
        self._subject = subject = Subject(problem, None if names is None else list(names))
        self._smoothness, self.is_parametric = None, True
        try:
            subject.program  # noqa: B018
        except (TypeError, IndexError):
            if subject.order:
                raise
            return  # A discrete rule found another dtype in which the model takes its points.
        with np.errstate(all="ignore"):
            self.is_parametric = not subject.is_flexible
            check_indices(subject)
            if subject.order:
                self._smoothness = Smoothness(subject)
                if fault := self._smoothness.fault(problem.parameters.nudged()):
                    raise ValueError(f"{fault[0].upper()}{fault[1:]}.")
                check_width(subject)
                check_support(subject)
                check_ties(subject)

    def review(
        self, outcome: Outcome, mean_score: float, rescore: Callable[[Rows], float], settled: bool
    ) -> Outcome:
        """`outcome`, or the failure that it really is. A short training run has not `settled`."""
        subject, at = self._subject, outcome.at
        if self._smoothness is None:
            if not outcome.failure and settled:
                self._check_count_tails(at)
            return outcome
        with np.errstate(all="ignore"):
            fault = self._smoothness.fault(at)
            if not (fault or subject.is_flexible) and has_collapsed(subject, at, mean_score):
                fault = _COLLAPSED
            if not fault and settled and has_slid_flat(subject, at):
                if subject.is_flexible or (subject.degree <= 2 and not outcome.failure):
                    warn(f"The model does not describe the data: {_FLAT}.")
                else:
                    fault = _FLAT
            if fault:
                return outcome.failed_check(fault)
            if not outcome.stopped_early:
                check_overfitting(subject, mean_score, rescore)
            if settled and not outcome.failure:
                check_tails(subject, at)
        return outcome

    def review_path(self, at: Vector) -> None:
        """Warn of the density at a path's least strength. The others are meant to be simpler."""
        if self._smoothness is None:
            return self._check_count_tails(at)
        with np.errstate(all="ignore"):
            if has_slid_flat(self._subject, at):
                warn(f"Even at the least strength, the model does not describe the data: {_FLAT}.")
            check_tails(self._subject, at)

    def _check_count_tails(self, at: Vector) -> None:
        if isinstance(self._subject.rule, Counts):
            # A model that indexes with its counts has no tail to look along.
            with contextlib.suppress(TypeError, IndexError), np.errstate(all="ignore"):
                check_tails(self._subject, at)
