"""The solver of a path, which follows a penalised minimum from one strength to the next."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..._core.types import Iterate, Vector
from ..solver import Cause, DescentSolver, Outcome, Step
from .proximal import ProximalNewton, Solution

# A failure may be one strength's bad luck. After this many, the rest would only waste time.
_MOST_FAILURES_IN_A_ROW = 3
# The line through two solutions is trusted this many times their distance ahead.
_MOST_REACH = 3

PerStrength = Float[np.ndarray, " strengths"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PathOutcome(Outcome):
    """The end of a path, with where the solver ended at each strength."""

    solutions: tuple[Solution, ...]


class _State(NamedTuple):
    """The latest minimum, or else the start, and the solutions so far."""

    at: Vector
    solutions: tuple[Solution, ...] = ()


class Continuation(DescentSolver[_State]):
    """Each step solves for one of the `strengths`, which decrease, from the solutions before it."""

    name = "continuation"

    def __init__(self, newton: ProximalNewton, multipliers: Vector, strengths: PerStrength):
        super().__init__(newton.objective)
        self._newton, self._groups, self._strengths = newton, newton.groups, strengths
        self._multipliers, self._penalized = multipliers, multipliers > 0

    def init(self, at: Vector) -> _State:
        return _State(at)

    def step(self, state: _State, taken: int, most: int) -> Step:
        strength, recent = self._strengths[taken], state.solutions[-_MOST_FAILURES_IN_A_ROW:]
        causes = [solution.cause for solution in recent if solution.cause]
        # An objective with no minimum has none under a weaker penalty either.
        is_hopeless = Cause.UNBOUNDED in causes or len(causes) == _MOST_FAILURES_IN_A_ROW
        found = recent[-1] if is_hopeless else self._solve(state, strength)
        state = _State(state.at if found.cause else found.iterate.at, (*state.solutions, found))
        outcome = PathOutcome(state.at, "the path is complete", solutions=state.solutions)
        is_last = taken + 1 == len(self._strengths)
        return Step(state, [self._value(found.iterate, strength)], outcome if is_last else None)

    def _value(self, iterate: Iterate, strength: float) -> float:
        return iterate.value + strength * self._groups.penalty(iterate.at, self._multipliers)

    def _solve(self, state: _State, strength: float) -> Solution:
        thresholds = strength * self._multipliers
        found = self._newton.solve(self._predict(state, strength), thresholds)
        if (revived := self._revive(found.iterate)) is not None:
            pair = found, self._newton.solve(revived, thresholds)
            values = [
                np.inf if each.cause else self._value(each.iterate, strength) for each in pair
            ]
            found = pair[np.argmin(values)]
        if found.cause is Cause.UNBOUNDED:
            return found._replace(iterate=self._objective.evaluate(state.at))
        return found

    def _predict(self, state: _State, strength: float) -> Iterate:
        """Continue the line through the last two minima, if that improves on the last."""
        pairs = zip(self._strengths, state.solutions, strict=False)
        if len(reached := [(s, each.iterate) for s, each in pairs if not each.cause]) < 2:
            return self._objective.evaluate(state.at)
        (far, before), (near, last) = reached[-2:]
        reach = min((near - strength) / (far - near), _MOST_REACH)
        step = reach * (last.at - before.at)
        if self._objective.is_quadratic:
            grad = last.grad + reach * (last.grad - before.grad)
            guess = Iterate(last.at + step, last.value + float((last.grad + grad) @ step) / 2, grad)
        else:
            crossed = self._penalized & (self._groups.totals(last.at * (last.at + step)) <= 0)
            guess = self._objective.evaluate(np.where(crossed, 0, last.at + step))
        lower = self._value(guess, strength) < self._value(last, strength)
        return guess if guess.is_finite() and lower else last

    def _revive(self, iterate: Iterate) -> Iterate | None:
        """A second start for entries at 0 with no slope, which no weaker penalty would release."""
        start = self._objective.start
        stuck = self._penalized & (iterate.at == 0) & (iterate.grad == 0) & (start != 0)
        if self._objective.is_quadratic or not stuck.any():
            return None
        revived = self._objective.evaluate(np.where(stuck, start, iterate.at))
        return revived if revived.is_finite() and revived.value != iterate.value else None
