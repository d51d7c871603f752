"""Follow a penalised minimum from one strength to the next."""

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from ..._core.types import Iterate, Vector
from ..._core.warnings import warn
from ..function import SmoothFunction
from ..outcome import Cause
from .groups import Groups
from .proximal import PROHIBITIVE, ProximalNewton, Solution, penalized_value

# A failure may be one strength's bad luck. After this many, the rest would only waste time.
_MOST_FAILURES_IN_A_ROW = 3
# The line through two solutions is trusted this many times their distance ahead.
_MOST_REACH = 3

PerStrength = Float[np.ndarray, " strengths"]


class Continuation:
    """One path. It remembers the strengths that converged, to start the next from them."""

    def __init__(
        self, objective: SmoothFunction, multipliers: Vector, groups: Groups, max_steps: int | None
    ):
        self._objective, self._multipliers, self._groups = objective, multipliers, groups
        self._penalized, self._solver = (
            multipliers > 0,
            ProximalNewton(objective, groups, max_steps),
        )
        self._reached: list[tuple[float, Iterate]] = []

    def follow(
        self, start: Iterate, strengths: PerStrength, are_relative: bool, bar: tqdm
    ) -> tuple[PerStrength, list[Solution]]:
        """The strengths, and where the solver ended at each. `bar` counts them.

        If they `are_relative`, their unit is the least strength that keeps a sparse `start` so.
        """
        first = Solution(start)
        if not start.at[self._penalized].any() and (are_relative or self._objective.is_quadratic):
            held = self._solver.solve(start, PROHIBITIVE * self._penalized)
            counts = are_relative or held.cause is Cause.UNBOUNDED
            first = held if counts else Solution(held.iterate)
        if are_relative:
            strengths = strengths * self._largest_strength(first.iterate)
            if first.cause:
                return strengths[:1], [first]
        found: dict[float, Solution] = {}
        latest, failures = first, 0
        for strength in np.sort(strengths)[::-1]:
            # An objective with no minimum has none under a weaker penalty either.
            hopeless = latest.cause is Cause.UNBOUNDED or failures == _MOST_FAILURES_IN_A_ROW
            if strength not in found and not hopeless:
                latest = self._solve(strength, first.iterate)
                failures = failures + 1 if latest.cause else 0
            found[strength] = latest
            bar.update()
        if are_relative and latest.cause is Cause.UNBOUNDED and self._reached:
            strengths = strengths[strengths >= self._reached[-1][0]]
            warn(f"The path ends at strength {strengths[-1]:.6g}. Below it {latest.message}.")
        return strengths, [found[strength] for strength in strengths]

    def warn_if_undetermined(self) -> None:
        if self._reached:
            self._solver.warn_if_undetermined(self._reached[-1][1], ~self._penalized)

    def _value(self, iterate: Iterate, strength: float) -> float:
        return penalized_value(iterate, strength * self._multipliers, self._groups)

    def _largest_strength(self, sparse: Iterate) -> float:
        largest = self._groups.pull(sparse.grad, self._multipliers).max()
        if largest == 0:
            raise ValueError(
                "With every penalised parameter 0 the score has no slope in any of them, so no "
                "strength would move them. This happens when they enter as products, like the "
                "loadings of a factor model. Pass `strengths`, and start them away from 0."
            )
        return largest

    def _solve(self, strength: float, first: Iterate) -> Solution:
        thresholds = strength * self._multipliers
        start = self._predict(strength) if self._reached else first
        found = self._solver.solve(start, thresholds)
        if (revived := self._revive(found.iterate)) is not None:
            other = self._solver.solve(revived, thresholds)
            values = (self._value(each.iterate, strength) for each in (other, found))
            if not other.cause and (found.cause or next(values) < next(values)):
                found = other
        if found.cause is Cause.UNBOUNDED:
            return found._replace(iterate=self._reached[-1][1] if self._reached else first)
        if not found.cause:
            self._reached.append((strength, found.iterate))
        return found

    def _predict(self, strength: float) -> Iterate:
        """Continue the line through the last two solutions, if that improves on the last."""
        near, last = self._reached[-1]
        if len(self._reached) < 2:
            return last
        far, before = self._reached[-2]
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
