"""Bounded random features φ(x, covariates), by which a model is tilted."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Bool, Float, PyTree

from ..._checks.modes.groups import spreads
from ..._core.types import Numbers
from ..._data.rows import Rows
from ..._domains.charts import Chart, array_module
from ..._domains.named import as_table

_BOTH, _COSINES, _SINES = (True, True), (True, False), (False, True)
# The families at each bandwidth. Cosines alone see heavy tails and sines alone skewness. Wider ones
# would see more, but rest on so few far rows that true models would often be rejected.
_BANDWIDTHS = {0.5: [_BOTH], 1: [_BOTH, _COSINES], 2: [_BOTH, _SINES]}
_FREQUENCIES = 24
# A logarithm is softened below this quantile of the distance to its bound. It is then smooth up to
# the bound, so that the test needs no more of a rule's weight than the rule itself does.
SOFTENING = 0.01
# A value is wild if it is this many times as far from the middle as all but a few are apart.
_FENCE = 1.5


class Features(eqx.Module):
    """Cosines and sines of random combinations of a row's coordinates and covariates.

    They fade to 0 beyond the `fences`, or one wild row's term would outweigh all the others.
    """

    chart: Chart = eqx.field(static=True)
    fences: Float[Numbers, "2 columns"]
    centre: Float[Numbers, " columns"]
    frequencies: Float[Numbers, "columns frequencies"]

    def combine(
        self, coefficients: Float[Array, "2 frequencies"], x: PyTree, covariates: PyTree
    ) -> Float[Array, ""]:
        """Σ coefficient × feature, at one row."""

        def entries(tree: PyTree) -> list[Array]:
            return [jnp.ravel(leaf).astype(self.centre.dtype) for leaf in jax.tree.leaves(tree)]

        own = _coordinates(self.chart, jnp.concatenate(entries(x)))
        row, (middle, reach) = jnp.concatenate([own, *entries(covariates)]), self.fences
        angles = (row - self.centre) @ self.frequencies
        waves = jnp.sum(coefficients[0] * jnp.cos(angles) + coefficients[1] * jnp.sin(angles))
        # Leaving out finite sites keeps the fast paths of a discrete rule.
        flags = [np.full(piece.size, piece.has_tails) for piece in self.chart.pieces]
        is_open = np.concatenate([*flags, np.ones(len(row) - len(own), bool)])
        beyond = jnp.clip(((row - middle) / reach)[is_open] ** 2 - 1, 0, 6)
        return waves * jnp.exp(-jnp.sum((beyond / 2) ** 6))


def _coordinates(chart: Chart, x: Numbers) -> Numbers:
    """The chart's, with square roots of counts, which steady their variance."""
    xp, u = array_module(x), chart.coordinates(x).astype(x.dtype)
    flags = [np.full(piece.size, piece.is_discrete and piece.has_tails) for piece in chart.pieces]
    if not (is_count := np.concatenate(flags)).any():
        return u
    return xp.where(is_count, xp.sqrt(xp.where(is_count, u, 0) + 3 / 8), u)


def draw_features(chart: Chart, guide: Rows, rng: np.random.Generator) -> Features:
    """Features on the scale of the `guide`.

    Each bandwidth has frequencies in all directions and, for several columns, as many that involve
    only one or two. Among many columns the first kind would miss a fault in a few.
    """
    table = as_table((_coordinates(chart, as_table(guide.data)), guide.covariates))
    size = table.shape[1]
    kinds = [_sparse(rng, size, chart.size) for _ in _BANDWIDTHS]
    if size > 1:
        kinds += [rng.normal(size=(size, _FREQUENCIES)) / np.sqrt(size) for _ in _BANDWIDTHS]
    scaled = [kind / width for kind, width in zip(kinds, itertools.cycle(_BANDWIDTHS))]
    ordered, few = np.sort(table, 0), min(2 + len(table) // 50, len(table) // 4)
    low, high = np.where(
        ordered[few] < ordered[-1 - few], ordered[[few, -1 - few]], ordered[[0, -1]]
    )
    middle, reach = (low + high) / 2, _FENCE * np.where(low < high, high - low, np.inf)
    table = np.where(np.abs(table - middle) > reach, middle, table)
    fences, frequencies = np.array([middle, reach]), np.hstack(scaled) / spreads(table)[:, None]
    return Features(chart, fences, table.mean(0), frequencies)


def _sparse(rng: np.random.Generator, size: int, num_own: int) -> np.ndarray:
    """Evenly spread lengths leave less to chance than independent ones."""
    numbers, found = np.arange(_FREQUENCIES), np.zeros((size, _FREQUENCIES))
    lengths = scipy.special.ndtri((1 + (numbers + rng.random()) / _FREQUENCIES) / 2)
    first = np.resize(rng.permutation(num_own), _FREQUENCIES)
    found[first, numbers] = lengths
    if size > 1:
        paired = rng.permutation(_FREQUENCIES)[: _FREQUENCIES // (3 if size == num_own else 2)]
        if size == num_own:
            second = (first[paired] + rng.integers(1, size, len(paired))) % size
        else:
            second = rng.integers(num_own, size, len(paired))
        found[second, paired] = rng.normal(size=len(paired))
    return found


def families(features: Features) -> Bool[np.ndarray, "families features"]:
    """The sets of features that each make one statistic."""
    kinds = np.arange(features.frequencies.shape[1]) // _FREQUENCIES
    return np.array(
        [
            np.outer(waves, kinds == kind).ravel()
            for kind, width in zip(np.unique(kinds), itertools.cycle(_BANDWIDTHS))
            for waves in _BANDWIDTHS[width]
        ]
    )
