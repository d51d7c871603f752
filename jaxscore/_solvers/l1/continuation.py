"""Follow an ℓ1-penalised minimum from one strength to the next."""

import dataclasses

import numpy as np
from jaxtyping import Float

from ..._scoring.lean_derivatives import Derivatives
from ..._scoring.objective import Iterate, Objective
from ..._types import Vector
from ..._warnings import warn
from ..monitor import Monitor
from .proximal import PROHIBITIVE, ProximalNewton, Solution, penalized_value

_NUM_STRENGTHS = 50
_MOST_FAILURES_IN_A_ROW = 3

PerStrength = Float[np.ndarray, " strengths"]


class Tracker:
    """One path. It remembers the strengths that converged, to start the next from them."""

    def __init__(self, objective: Objective, multipliers: Vector, max_steps: int | None):
        self._objective, self._multipliers = objective, multipliers
        self._problem, self._penalized = objective.problem, multipliers > 0
        derivatives = Derivatives(objective)
        self._evaluate, self._solver = derivatives.evaluate, ProximalNewton(derivatives, max_steps)
        self._reached: list[tuple[float, Iterate]] = []

    def begin(self, must_be_sparse: bool) -> Iterate:
        """The given start, with every penalised entry 0 unless that may lose a minimum."""
        objective, start = self._objective, self._problem.parameters.start
        if must_be_sparse or objective.is_quadratic:
            sparse = self._evaluate(np.where(self._penalized, 0, start))
            if sparse.is_finite():
                return sparse
        if not (iterate := self._evaluate(start)).is_finite():
            self._problem.scorer.explain(
                objective.params(start), self._problem.rows, None, finite=True
            )
            raise ValueError(
                "Every row has a finite score at the starting parameters, but the gradient is not "
                "finite. Start away from points where the model has no derivative."
            )
        if must_be_sparse:
            raise ValueError(
                "The score or its gradient is not finite when every penalised parameter is 0, so "
                "there is no largest strength to begin from. Leave out of `penalized` whatever "
                "cannot be 0, such as a scale or the diagonal of a precision, or pass `strengths`."
            )
        return iterate

    def follow(
        self, start: Iterate, given: PerStrength | None, progress: bool | None
    ) -> tuple[PerStrength, list[Solution]]:
        """The strengths, `given` or chosen, and where the solver ended at each."""
        with Monitor(progress, _NUM_STRENGTHS if given is None else len(given)) as monitor:
            first = Solution(start)
            if not start.at[self._penalized].any() and (
                given is None or self._objective.is_quadratic
            ):
                held = self._solver.solve(start, PROHIBITIVE * self._penalized)
                first = held if given is None or held.is_unbounded else Solution(held.iterate)
            strengths = self._choose_strengths(first.iterate) if given is None else given
            if given is None and first.failure:
                return strengths[:1], [first]
            found: dict[float, Solution] = {}
            latest, failures = first, 0
            for strength in np.sort(strengths)[::-1]:
                # An objective with no minimum has none under a weaker penalty either.
                hopeless = latest.is_unbounded or failures == _MOST_FAILURES_IN_A_ROW
                if strength not in found and not hopeless:
                    latest = self._solve(strength, first.iterate)
                    failures = failures + 1 if latest.failure else 0
                found[strength] = latest
                monitor.record([penalized_value(latest.iterate, strength * self._multipliers)])
        if given is None and latest.is_unbounded and self._reached:
            strengths = strengths[strengths >= self._reached[-1][0]]
            warn(f"The path ends at strength {strengths[-1]:.6g}. Below it {latest.failure}.")
        self._warn_if_undetermined()
        return strengths, [found[strength] for strength in strengths]

    def _choose_strengths(self, sparse: Iterate) -> PerStrength:
        largest = np.max(np.abs(sparse.grad[self._penalized]) / self._multipliers[self._penalized])
        if largest == 0:
            raise ValueError(
                "With every penalised parameter 0 the score has no slope in any of them, so no "
                "strength would move them. This happens when they enter as products, like the "
                "loadings of a factor model. Pass `strengths`, and start them away from 0."
            )
        many_rows = len(self._problem.rows.used()) > len(sparse.at)
        return largest * np.geomspace(1, 1e-3 if many_rows else 1e-2, _NUM_STRENGTHS)

    def _solve(self, strength: float, first: Iterate) -> Solution:
        thresholds = strength * self._multipliers
        start = self._predict(strength) if self._reached else first
        found = self._solver.solve(start, thresholds)
        if (revived := self._revive(found.iterate)) is not None:
            other = self._solver.solve(revived, thresholds)
            values = (penalized_value(each.iterate, thresholds) for each in (other, found))
            if not other.failure and (found.failure or next(values) < next(values)):
                found = other
        if found.is_unbounded:
            return dataclasses.replace(
                found, iterate=self._reached[-1][1] if self._reached else first
            )
        if not found.failure:
            self._reached.append((strength, found.iterate))
        return found

    def _predict(self, strength: float) -> Iterate:
        """Continue the line through the last two solutions, if that improves on the last."""
        near, last = self._reached[-1]
        if len(self._reached) < 2:
            return last
        far, before = self._reached[-2]
        reach = min((near - strength) / (far - near), 3)
        step = reach * (last.at - before.at)
        if self._objective.is_quadratic:
            grad = last.grad + reach * (last.grad - before.grad)
            guess = Iterate(last.at + step, last.value + float((last.grad + grad) @ step) / 2, grad)
        else:
            crossed = self._penalized & (last.at * (last.at + step) <= 0)
            guess = self._evaluate(np.where(crossed, 0, last.at + step))
        thresholds = strength * self._multipliers
        lower = penalized_value(guess, thresholds) < penalized_value(last, thresholds)
        return guess if guess.is_finite() and lower else last

    def _revive(self, iterate: Iterate) -> Iterate | None:
        """A second start for entries at 0 with no slope, which no weaker penalty would release."""
        start = self._problem.parameters.start
        stuck = self._penalized & (iterate.at == 0) & (iterate.grad == 0) & (start != 0)
        if self._objective.is_quadratic or not stuck.any():
            return None
        revived = self._evaluate(np.where(stuck, start, iterate.at))
        return revived if revived.is_finite() and revived.value != iterate.value else None

    def _warn_if_undetermined(self) -> None:
        if not self._reached:
            return
        if len(loose := self._solver.undetermined(self._reached[-1][1], ~self._penalized)):
            warn(
                f"The data do not determine {self._problem.parameters.describe(loose)}: other "
                "values score just as well. A constant term or a redundant parameter can be "
                "removed, `frozen` or `penalized`."
            )
