"""Exact draws and normalisers on a finite space that is small enough to list."""

import math
from collections.abc import Iterator

import numpy as np
import scipy.special
from tqdm import tqdm

from .._checks.findings import Finding, Severity
from .._domains.charts import Table
from .diagnostics import NO_MASS
from .target import Target
from .weights import Answer, Estimate

_MOST_OUTCOMES, _OUTCOMES_AT_ONCE = 2**20, 2**14


def can_be_listed(target: Target) -> bool:
    states = _states_by_column(target)
    return len(states) == target.size and math.prod(map(len, states)) <= _MOST_OUTCOMES


class Listing:
    """The log-density of every outcome."""

    def __init__(self, target: Target, rng: np.random.Generator, bar: tqdm):
        self._target, self._rng, self._states = target, rng, _states_by_column(target)
        total, logs = math.prod(map(len, self._states)), []
        bar.total = math.ceil(total / _OUTCOMES_AT_ONCE)
        for numbers in np.array_split(np.arange(total), bar.total):
            logs.append(target.values(self._outcomes(numbers)).logs)
            bar.update()
        self._logs = np.concatenate(logs)

    def check(self) -> Iterator[Finding]:
        if len(bad := np.flatnonzero(~(self._logs < math.inf))[:1]):
            (value,), _, (state,) = self._target.values(self._outcomes(bad))
            yield Finding(
                f"The log-density is {value} at the state {state}. Return `-jnp.inf` for a state "
                "outside the model's support, and check that any table covers every state.",
                Severity.ERROR,
            )
        elif self._logs.max() == -math.inf:
            yield NO_MASS

    def normalize(self, effort: float) -> Answer:
        log_z = Estimate(float(np.logaddexp.reduce(self._logs)), 0.0)
        return Answer(np.zeros((0, self._target.size)), log_z)

    def draw(self, count: int) -> Answer:
        chances = scipy.special.softmax(self._logs)
        return Answer(self._outcomes(self._rng.choice(len(chances), count, p=chances)))

    def _outcomes(self, numbers: np.ndarray) -> Table:
        places = np.unravel_index(numbers, [*map(len, self._states)])
        return np.stack([own[place] for own, place in zip(self._states, places, strict=True)], 1)


def _states_by_column(target: Target) -> list[np.ndarray]:
    charts = (chart for chart, _ in target.sites for _ in range(chart.size))
    return [chart.states for chart in charts if chart.states is not None]
