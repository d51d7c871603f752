"""A trained energy as a law: its normaliser, found in two ways, and its draws."""

import functools
import math
import warnings
from collections.abc import Callable

import jax
import numpy as np
import scipy.special
from jaxtyping import PRNGKeyArray, PyTree

from .. import Estimate, FitWarning, ReferenceMixture, log_normalizer, sample
from ._energies import Energy, Weights
from ._points import Points
from ._tables import Values

_AT_ONCE, _BATCHES = 2**10, 2**7
# With a smaller effective share of its draws, importance sampling errs low and does not show it.
_EFFICIENT = 0.01
_EFFORT = 0.25
_GUIDE_ROWS = 2000


class Tilted:
    """The law r exp(f)/Z.

    Attributes:
        estimates: log Z by each method that has been tried.
        efficiency: the effective share of the reference's draws, once they are weighted by exp(f).
    """

    def __init__(self, energy: Energy, weights: Weights, rows: Points, key: PRNGKeyArray):
        self._energy, self._weights = energy, jax.device_get(weights)
        self._guide = jax.tree.map(lambda part: part[:_GUIDE_ROWS], rows)
        propose = self._proposer()
        logs = np.concatenate([propose(own)[1] for own in jax.random.split(key, _BATCHES)])
        weights_of_draws = scipy.special.softmax(logs.astype(float))
        self.efficiency = float(1 / np.sum(weights_of_draws**2) / len(logs))
        value = float(np.logaddexp.reduce(logs.astype(float))) - math.log(len(logs))
        stderr = math.sqrt(max(1 / self.efficiency - 1, 0) / len(logs))
        self.estimates, self._highest = {"importance": Estimate(value, stderr)}, logs.max()

    def anneal(self, key: PRNGKeyArray) -> None:
        """Add an estimate that starts from the rows, and so finds mass that r does not reach."""
        effort = _EFFORT if self.efficiency > _EFFICIENT else 2 * _EFFORT
        with warnings.catch_warnings(action="ignore", category=FitWarning):  # `log_z` judges it.
            found = log_normalizer(*self._model, key=key, domain=self._domain, effort=effort)
        self.estimates["annealing"] = found

    @property
    def log_z(self) -> Estimate:
        """The sharper estimate if they agree. Otherwise the larger, since both tend to err low."""
        importance = self.estimates["importance"]
        other = self.estimates.get("annealing", importance)
        gap = abs(importance.value - other.value)
        if not other.stderr or (self.efficiency < _EFFICIENT and other.value > importance.value):
            return other
        if gap <= 3 * math.hypot(importance.stderr, other.stderr):
            return min(importance, other, key=lambda each: each.stderr)
        larger = max(importance, other)
        # The larger stands, and is in doubt by the gap unless it is also the sharper.
        is_sharper = larger.stderr < min(importance, other).stderr
        return larger if is_sharper else Estimate(larger.value, max(larger.stderr, gap))

    def log_probs(self, points: Points) -> Values:
        of_point = functools.partial(self._energy.logdensity, self._weights)
        return for_each(of_point, points) - self.log_z.value

    def draw(self, count: int, key: PRNGKeyArray, rng: np.random.Generator) -> Points:
        """By rejection from the reference if that is quick and reaches all the mass."""
        importance = self.estimates["importance"]
        is_whole = self.log_z.value - importance.value < 0.05
        if not (is_whole and self.efficiency > _EFFICIENT and self._highest - importance.value < 8):
            return sample(*self._model, key=key, num=count, domain=self._domain)
        propose, kept, total = self._proposer(), [], 0
        while total < count:
            points, logs = propose(jax.random.fold_in(key, len(kept)))
            chosen = np.flatnonzero(rng.exponential(size=len(logs)) > self._highest - logs)
            kept.append({name: part[chosen] for name, part in points.items()})
            total += len(chosen)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *kept)

    @property
    def _model(self) -> tuple[Callable[..., PyTree], Weights, Points]:
        return self._energy.logdensity, self._weights, self._guide

    @property
    def _domain(self) -> PyTree:
        return self._energy.reference.domain

    def _proposer(self) -> Callable[[PRNGKeyArray], tuple[dict[str, np.ndarray], np.ndarray]]:
        """A function that gives a batch of the reference's draws, and f at each."""

        def one(key: PRNGKeyArray) -> PyTree:
            point = self._energy.reference.sample(key)
            return point, self._energy.log_ratio(self._weights, point)

        batch = jax.jit(lambda key: jax.vmap(one)(jax.random.split(key, _AT_ONCE)))
        return lambda key: jax.device_get(batch(key))


def for_each(function: Callable[[PyTree], PyTree], inputs: PyTree) -> PyTree:
    """`function` of each row, in batches of one size, with floats in float64."""
    count, batched, found = len(jax.tree.leaves(inputs)[0]), jax.jit(jax.vmap(function)), []
    for start in range(0, count, _AT_ONCE):
        index = np.minimum(np.arange(start, start + _AT_ONCE), count - 1)
        with jax.default_matmul_precision("highest"):
            found.append(batched(jax.tree.map(lambda part, rows=index: part[rows], inputs)))
    return jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float)[:count], *found)


def draws_of(reference: ReferenceMixture, count: int, key: PRNGKeyArray) -> Points:
    return for_each(reference.sample, jax.random.split(key, count))
