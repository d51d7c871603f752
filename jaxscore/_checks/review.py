"""What `check=True` looks for: an error where a fit would be meaningless, a warning if doubtful."""

import dataclasses
from collections.abc import Callable

import numpy as np

from .._core.types import Vector
from .._core.warnings import warn
from .._data.rows import Rows
from .._scoring.problem import Problem
from .._solvers.outcome import Cause, Outcome
from .boundaries.edges import Edge, find_edges, report_edges
from .boundaries.support import check_support, ends_near, fades_out
from .boundaries.surfaces import check_surfaces
from .flatness import has_slid_flat
from .indices import check_indices, check_unestimated_leaves, check_width
from .modes.blindness import unseen_weights
from .periodicity import check_periodicity
from .probe import Probe
from .smoothness import Smoothness, check_single_points
from .spikes import check_overfitting, has_collapsed
from .tails import check_tails
from .ties import check_ties

_FLAT = (
    "it slid to a flat density, whose score and gradient are 0. Start from the data's own "
    "location and scale, or standardise them"
)
_COLLAPSED = (
    "the density collapsed to a spike on a few rows, where the score falls without limit. Start "
    "from the data's own location and scale, or bound the scale from below"
)
# How a default solver ends when a weight leaves its range, or runs off to 0 or 1.
_OF_A_LOOSE_WEIGHT = {
    Cause.NO_DESCENT,
    Cause.NO_ESTIMATE,
    Cause.LEVEL,
    Cause.STALLED,
    Cause.UNBOUNDED,
}


def probe_of(problem: Problem, data: object) -> Probe:
    name = getattr(data, "name", None)
    names = getattr(data, "columns", [name] if name else None)
    return Probe(problem, None if names is None else list(names))


class Checks:
    """Making one runs the checks on the inputs. `data` is as the user gave it, for its names."""

    def __init__(self, problem: Problem, data: object):
        self._probe = probe = probe_of(problem, data)
        self.is_parametric, self._can_trace, self.is_blind = True, True, False
        # Edges that the fitted model may yet explain, or None once the support has had a warning.
        self._edges: list[Edge] | None = []
        try:
            probe.program  # noqa: B018
        except (TypeError, IndexError):
            if probe.is_continuous.any():
                raise
            self._can_trace = False  # A user's own rule gives the model its points in another type.
            return
        with np.errstate(all="ignore"):
            self.is_parametric = not probe.is_flexible
            self._smoothness = [
                Smoothness(probe, int(k)) for k in np.unique(probe.orders) if k >= 2
            ]
            check_indices(probe)
            check_unestimated_leaves(probe)
            if probe.is_continuous.any():
                check_periodicity(probe)
                if fault := self._roughness(problem.parameters.nudged()):
                    raise ValueError(f"{fault[0].upper()}{fault[1:]}.")
                check_width(probe)
                self._check_edges()
                check_ties(probe)

    @property
    def probe(self) -> Probe:
        return self._probe

    @np.errstate(all="ignore")
    def is_flat(self, at: Vector) -> bool:
        return self._can_trace and has_slid_flat(self._probe, at)

    @np.errstate(all="ignore")
    def review(
        self, outcome: Outcome, mean_score: float, rescore: Callable[[Rows], float], settled: bool
    ) -> Outcome:
        """`outcome`, or the failure that it really is. A short training run has not `settled`."""
        if not self._can_trace:
            return outcome
        probe, at = self._probe, outcome.at
        self._check_support(at)
        fault = self._roughness(at)
        if not (fault or probe.is_flexible) and has_collapsed(probe, at, mean_score):
            fault = _COLLAPSED
        if not fault and settled and has_slid_flat(probe, at):
            if probe.is_flexible or (probe.degree <= 2 and not outcome.failure):
                warn(f"The model does not describe the data: {_FLAT}.")
            else:
                fault = _FLAT
        if fault:
            return outcome.failed_check(fault)
        outcome = self._check_modes(outcome)
        check_single_points(probe, at)
        if not outcome.stopped_early:
            check_overfitting(probe, mean_score, rescore)
        if settled and not outcome.failure:
            check_tails(probe, at)
        return outcome

    @np.errstate(all="ignore")
    def review_path(self, at: Vector) -> None:
        """Warn of the density at a path's least strength. The others are meant to be simpler."""
        if not self._can_trace:
            return
        self._check_support(at)
        check_single_points(self._probe, at)
        if has_slid_flat(self._probe, at):
            warn(f"Even at the least strength, the model does not describe the data: {_FLAT}.")
        check_tails(self._probe, at)

    def _check_modes(self, outcome: Outcome) -> Outcome:
        """A weight that is left to chance may wander off, and then it is why the fit failed."""
        tried = [outcome.at, self._probe.problem.parameters.start][: 1 + outcome.failure]
        if not (account := unseen_weights(self._probe, tried)):
            return outcome
        self.is_blind = True
        if outcome.failure and outcome.cause in _OF_A_LOOSE_WEIGHT:
            return dataclasses.replace(outcome, account=account, cause=Cause.BLIND)
        warn(f"{account[0].upper()}{account[1:]}.")
        return outcome

    def _check_edges(self) -> None:
        probe, start = self._probe, self._probe.problem.parameters.nudged()
        self._edges = None if check_surfaces(probe) else find_edges(probe)
        # A skewed law looks like an edge. If the model says where it ends, the fit can tell.
        if self._edges and not all(ends_near(probe, start, *edge) for edge in self._edges):
            report_edges(probe, self._edges)
            self._edges = None

    def _check_support(self, at: Vector) -> None:
        if self._edges is None:
            return
        if edges := [edge for edge in self._edges if not fades_out(self._probe, at, *edge)]:
            report_edges(self._probe, edges)
        else:
            check_support(self._probe, at)

    def _roughness(self, at: Vector) -> str | None:
        return next(filter(None, (check.fault(at) for check in self._smoothness)), None)
