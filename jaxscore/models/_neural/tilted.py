"""A trained energy as a law: its normaliser, found in two ways, and its draws."""

import math
import warnings
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
import scipy.special
from jaxtyping import PRNGKeyArray, PyTree

from ... import Estimate, FitWarning, ReferenceMixture, log_normalizer, sample
from .._columns import Values
from .._tables import Numbers
from .energies import Energy, Weights
from .points import Points

_AT_ONCE, _BATCHES, _GUIDE_ROWS = 2**10, 2**7, 2**11
# So many of the reference's draws reach the ceiling, and so small a share of the rows need pass it.
_DRAWS_AT_CEILING, _ROWS_AT_CEILING = 16, 0.001
# In nats for each row: annealing is worth its time if the ceiling would cost more than this.
_HARMLESS = 0.01
_EFFORT = 0.3


class Tilted:
    """The law r exp(min(f, c))/Z, for a ceiling c that the reference's draws often reach.

    Without one, f could be high where no draw lands, and importance sampling would miss that mass
    and flatter the likelihood. A second estimate starts from the rows. If the ceiling would cut
    many of them and the energy can be annealed, there is none, and that estimate is by annealing.

    Attributes:
        estimates: log Z by each method that has been tried.
    """

    def __init__(self, energy: Energy, weights: Weights, rows: Points, key: PRNGKeyArray):
        self._energy, self._weights = energy, jax.device_get(weights)
        self._guide = jax.tree.map(lambda part: part[:_GUIDE_ROWS], rows)
        drawn = np.concatenate([self._proposals(k)[1] for k in jax.random.split(key, _BATCHES)])
        seen = self._ratios(self._guide)
        often_drawn = np.sort(drawn)[-_DRAWS_AT_CEILING]
        self._ceiling = min(often_drawn, np.quantile(seen, 1 - _ROWS_AT_CEILING))
        if energy.can_anneal and np.mean(np.maximum(seen - self._ceiling, 0)) > _HARMLESS:
            self._ceiling = math.inf
        drawn, seen = np.minimum(drawn, self._ceiling), np.minimum(seen, self._ceiling)
        self.estimates = {"importance": _log_mean(drawn)}
        if self._ceiling < math.inf:
            self.estimates["bridge"] = _bridge(drawn, seen, key)

    def anneal(self, key: PRNGKeyArray) -> None:
        """Add the second estimate, if it is still wanting."""
        if self._ceiling == math.inf:
            with warnings.catch_warnings(action="ignore", category=FitWarning):  # `log_z` judges.
                options = {"key": key, "domain": self._energy.reference.domain, "effort": _EFFORT}
                self.estimates["annealing"] = log_normalizer(*self._model, **options)

    @property
    def log_z(self) -> Estimate:
        """The sharper estimate if they agree. Otherwise the larger, which does not flatter."""
        low, high = min(self.estimates.values()), max(self.estimates.values())
        if (gap := high.value - low.value) <= 3 * math.hypot(low.stderr, high.stderr):
            return min(low, high, key=lambda each: each.stderr)
        return high if high.stderr < low.stderr else Estimate(high.value, max(high.stderr, gap))

    def log_probs(self, points: Points) -> Values:
        plain = for_each(self._energy.reference.log_prob, points)
        return plain + np.minimum(self._ratios(points), self._ceiling) - self.log_z.value

    def draw(self, count: int, key: PRNGKeyArray, rng: np.random.Generator) -> Points:
        """Under a ceiling they are exact, by rejection."""
        if self._ceiling == math.inf:
            return sample(*self._model, key=key, num=count, domain=self._energy.reference.domain)
        kept, total = [], 0
        while total < count:
            points, logs = self._proposals(jax.random.fold_in(key, len(kept)))
            chosen = np.flatnonzero(rng.exponential(size=len(logs)) > self._ceiling - logs)
            kept.append({name: np.asarray(part)[chosen] for name, part in points.items()})
            total += len(chosen)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *kept)

    def complete(self, given: Points, num: int, key: PRNGKeyArray) -> tuple[Points, Numbers]:
        """The reference's draws of each row's gaps, with log weights that sum to its marginal."""
        draws, seen = self._energy.reference.complete(given, key=key, num=num)
        draws = jax.tree.map(lambda part: part.reshape(-1, part.shape[2]), draws)
        ratios = np.minimum(self._ratios(draws), self._ceiling).reshape(-1, num)
        return draws, seen[:, None] + ratios - self.log_z.value - math.log(num)

    def _ratios(self, points: Points) -> Values:
        return for_each(eqx.Partial(self._energy.log_ratio, self._weights), points)

    def _proposals(self, key: PRNGKeyArray) -> tuple[Points, Values]:
        """A batch of the reference's draws, and f at each."""
        return (points := draws_of(self._energy.reference, _AT_ONCE, key)), self._ratios(points)

    @property
    def _model(self) -> tuple[Callable[..., PyTree], Weights, Points]:
        return self._energy.logdensity, self._weights, self._guide


def _log_mean(logs: Values) -> Estimate:
    shares = scipy.special.softmax(logs)
    value = float(scipy.special.logsumexp(logs)) - math.log(len(logs))  # pyright: ignore[reportArgumentType]
    return Estimate(value, math.sqrt(max(shares @ shares - 1 / len(logs), 0)))


def _bridge(drawn: Values, seen: Values, key: PRNGKeyArray) -> Estimate:
    """Z = E_r[h exp f]/E_p[h], for h = 1/(c + exp f) (Meng and Wong 1996).

    The draws of p are Metropolis chains that start at the rows, and are offered half of r's draws.
    """
    rng, level = np.random.default_rng(jax.random.key_data(key).tolist()), _log_mean(drawn).value
    offered, others = np.split(drawn, 2)
    seen = np.resize(seen, _GUIDE_ROWS)
    for offers in offered.reshape(-1, _GUIDE_ROWS):
        seen = np.where(rng.exponential(size=len(seen)) > seen - offers, offers, seen)
    above = _log_mean(others - np.logaddexp(level, others))
    below = _log_mean(-np.logaddexp(level, seen))
    return Estimate(above.value - below.value, math.hypot(above.stderr, below.stderr))


@eqx.filter_jit
def _mapped(function: Callable[[PyTree], PyTree], batch: PyTree) -> PyTree:
    with jax.default_matmul_precision("highest"):
        return jax.vmap(function)(batch)


def for_each(function: Callable[[PyTree], PyTree], inputs: PyTree) -> PyTree:
    """`function` of each row, in batches of one size, with floats in float64."""
    count, found = len(jax.tree.leaves(inputs)[0]), []
    for start in range(0, count, _AT_ONCE):
        index = np.minimum(np.arange(start, start + _AT_ONCE), count - 1)
        found.append(_mapped(function, jax.tree.map(lambda part, rows=index: part[rows], inputs)))
    return jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float)[:count], *found)


def draws_of(reference: ReferenceMixture, count: int, key: PRNGKeyArray) -> Points:
    return for_each(reference.sample, jax.random.split(key, count))
