"""What the samplers do with importance weights, and what they return."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks.findings import Finding
from .._core.types import Vector
from .._domains.charts import Table
from .._scoring.density import RowNumbers


class Estimate(NamedTuple):
    """A Monte Carlo estimate with its standard error, as `log_normalizer` returns. It unpacks.

    Attributes:
        value: the estimate: a float, or from `log_likelihood` an array with one for each row.
        stderr: its standard error, from independent runs. It is 0 if `value` is an exact sum.

    >>> coin, key = lambda log_odds, x: log_odds * x, jax.random.key(0)
    >>> value, stderr = log_normalizer(coin, np.log(3), [0, 1], key=key, domain=Finite((0, 1)))
    >>> print(f"{np.exp(value):.2f} {stderr}")  # 1 + 3
    4.00 0.0
    """

    value: Any
    stderr: Any


class Answer(NamedTuple):
    """A sampler's particles of equal weight, any log Z that was asked for, and its findings."""

    particles: Table
    log_z: Estimate = Estimate(math.nan, math.nan)
    findings: Sequence[Finding] = ()


def pooled(logs: Sequence[float]) -> Estimate:
    """The logarithm of the mean of unbiased estimates of Z, with its jackknife error."""
    count = len(logs)
    if np.sum(np.array(logs) > -math.inf) < 2:
        return Estimate(max(logs) - math.log(count), math.inf)
    value = np.logaddexp.reduce(logs) - math.log(count)
    # Unlike the delta method's, this error is not bounded by 1 when one run outweighs the rest.
    without = [np.logaddexp.reduce(np.delete(logs, run)) for run in range(count)]
    return Estimate(float(value), float(np.std(without) * math.sqrt(count - 1)))


def resample(rng: np.random.Generator, weights: Vector, count: int) -> RowNumbers:
    """Systematic resampling, which repeats a row only if it must. The order is random."""
    order = rng.permutation(len(weights))
    ends = np.cumsum(weights[order])
    places = np.searchsorted(ends, (np.arange(count) + 1 - rng.random()) / count * ends[-1])
    return rng.permutation(order[np.minimum(places, len(order) - 1)])
