"""Spaces that are small enough to list, or to cover with points."""

import math
from typing import NamedTuple

import numpy as np
import scipy.special
from tqdm import tqdm

from .._core.types import Vector
from .._domains.charts import Table
from .doubts import Estimate, no_mass, pooled
from .reference import Reference, fitted_reference
from .tails import check_tails
from .target import Target

_MOST_OUTCOMES, _OUTCOMES_AT_ONCE = 2**20, 2**14
_MOST_COLUMNS = 4
_RUNS, _POINTS, _MOST_ROUNDS = 16, 2**12, 5
# The share of the points that must be effective, and the most that one may weigh over the mean.
_EFFICIENT, _HEAVIEST = 0.1, 200
_FITTED_ROWS = 2048


def pick(rng: np.random.Generator, weights: Vector, count: int) -> np.ndarray:
    """Row numbers in a random order. Evenly spaced picks repeat a row only if they must."""
    order = rng.permutation(len(weights))
    ends = np.cumsum(weights[order])
    places = np.searchsorted(ends, (np.arange(count) + 1 - rng.random()) / count * ends[-1])
    return rng.permutation(order[np.minimum(places, len(order) - 1)])


class Listing:
    """The log-density of every outcome of a finite space."""

    def __init__(self, target: Target, bar: tqdm):
        self._states = _states_by_column(target)
        total = math.prod(map(len, self._states))
        bar.total = math.ceil(total / _OUTCOMES_AT_ONCE)
        logs = []
        for numbers in np.array_split(np.arange(total), bar.total):
            found = target.values(self._outcomes(numbers))
            if (is_bad := ~(found.logs < math.inf)).any():
                raise ValueError(
                    f"The log-density is {found.logs[is_bad][0]} at the state "
                    f"{found.entries[is_bad][0]}. Return `-jnp.inf` for a state outside the "
                    "model's support, and check that any table covers every state."
                )
            logs.append(found.logs)
            bar.update()
        self._logs = np.concatenate(logs)
        if self._logs.max() == -math.inf:
            raise no_mass()
        self.estimate = Estimate(_log_sum(self._logs), 0.0)

    def draws(self, rng: np.random.Generator, count: int) -> Table:
        chances = scipy.special.softmax(self._logs)
        return self._outcomes(rng.choice(len(chances), count, p=chances))

    def _outcomes(self, numbers: np.ndarray) -> Table:
        places = np.unravel_index(numbers, [*map(len, self._states)])
        return np.stack([own[place] for own, place in zip(self._states, places, strict=True)], 1)


def _states_by_column(target: Target) -> list[np.ndarray]:
    finite = [(part, part.states) for part in target.sites if part.states is not None]
    return [states for part, states in finite for _ in range(math.prod(part.shape))]


def can_be_listed(target: Target) -> bool:
    states = _states_by_column(target)
    return len(states) == target.size and math.prod(map(len, states)) <= _MOST_OUTCOMES


class Cover(NamedTuple):
    """Importance sampling from a reference that fits the model, by scrambled Sobol points."""

    target: Target
    reference: Reference

    def points(self, rng: np.random.Generator, count: int) -> tuple[Table, Vector]:
        """One run's points, and their log weights."""
        from scipy.stats import qmc

        target, sobol = self.target, qmc.Sobol(2 + self.target.size, bits=52, seed=rng)  # pyright: ignore[reportCallIssue]
        table = self.reference.draw(target, sobol.random(count))
        return table, target.values(table).known - self.reference.logs(target, table)

    def estimate(
        self, rng: np.random.Generator, effort: float, bar: tqdm
    ) -> tuple[Estimate, Table] | None:
        """log Z and some draws, or None if the weights prove too uneven to trust."""
        wanted = max(_RUNS * _POINTS * effort, _RUNS * 64)
        count = min(2 ** math.ceil(math.log2(wanted / _RUNS)), 16 * _POINTS)
        runs, logs, samples, heaviest = math.ceil(wanted / count), [], [], -math.inf
        bar.total = bar.n + runs
        for _ in range(runs):
            table, weights = self.points(rng, count)
            logs.append(_log_sum(weights) - math.log(count))
            heaviest = max(heaviest, weights.max())
            if logs[-1] > -math.inf and len(samples) < _RUNS:
                samples.append(table[pick(rng, np.exp(weights - weights.max()), 64)])
            bar.update()
        found = pooled(logs)
        is_even = heaviest - math.log(_HEAVIEST) < found.value
        return (found, np.concatenate(samples)) if is_even else None

    def draws(self, rng: np.random.Generator, count: int, bar: tqdm) -> Table | None:
        """Each batch gives so few draws that none of its points is picked twice."""
        bar.total, found = bar.n + count, []
        while (left := count - sum(map(len, found))) > 0:
            table, logs = self.points(rng, 16 * _POINTS)
            weights = np.exp(logs - logs.max())
            if not weights.mean() > 1 / _HEAVIEST:
                return None
            found.append(table[pick(rng, weights, min(left, int(weights.sum())))])
            bar.update(len(found[-1]))
        return np.concatenate(found)


def find_cover(target: Target, rng: np.random.Generator) -> Cover | None:
    """Refit the reference to its own weighted points, until their weights are even."""
    if target.size > _MOST_COLUMNS or target.own:
        return None
    reference = fitted_reference(target, target.guide, wide_share=0.6)
    for attempt in range(_MOST_ROUNDS):
        table, logs = Cover(target, reference).points(rng, 8 * _POINTS * (1 + (not attempt)))
        if logs.max() == -math.inf:
            return None
        if attempt and _efficiency(logs) > _EFFICIENT:
            check_tails(target, table[pick(rng, np.exp(logs - logs.max()), _FITTED_ROWS)])
            return Cover(target, reference)
        # Flattened weights leave enough rows to fit, however few points found the mass.
        powers = (p for p in 0.7 ** np.arange(80) if _efficiency(p * logs) * len(logs) > 200)
        weights = np.exp(next(powers, 1e-12) * (logs - logs.max()))
        rows = table[np.sort(pick(rng, weights, _FITTED_ROWS))]
        reference = fitted_reference(target, rows, wide_share=0.2)
    return None


def _log_sum(logs: Vector) -> float:
    return float(np.asarray(scipy.special.logsumexp(logs)))


def _efficiency(logs: Vector) -> float:
    weights = np.exp(logs - logs.max())
    return float(weights.mean() ** 2 / np.mean(weights**2))
