"""Bounded random features φ(x, covariates), by which a model is tilted."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Bool, Float, PyTree

from ..._core.types import Numbers
from ..._domains.circle import Circle
from ..._domains.discrete import Naturals
from ..._domains.interval import Interval, Positive
from ..._domains.named import Domains
from ..._domains.preimage import Preimage
from ..._domains.simplex import Simplex

_BOTH, _COSINES, _SINES = (True, True), (True, False), (False, True)
# The families at each bandwidth. Cosines alone see heavy tails and sines alone skewness. Wider ones
# would see more, but rest on so few far rows that true models would often be rejected.
_BANDWIDTHS = {0.5: [_BOTH], 1: [_BOTH, _COSINES], 2: [_BOTH, _SINES]}
_FREQUENCIES = 24
# A logarithm is softened below this quantile of the distance to its bound. It is then smooth up to
# the bound, so that the test needs no more of a rule's weight than the rule itself does.
_SOFTENED = 0.01


class Features(NamedTuple):
    """The cosine and sine of each frequency's product with the standardised coordinates."""

    softening: Float[Numbers, " columns"]
    centre: Float[Numbers, " columns"]
    frequencies: Float[Numbers, "columns frequencies"]

    def at(self, domain: Domains, x: PyTree, covariates: PyTree) -> Float[Array, "2 frequencies"]:
        angles = self.angles(domain, x, covariates)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)])

    def angles(
        self, domain: Domains, x: PyTree, covariates: PyTree
    ) -> Float[Array, " frequencies"]:
        values, is_distance = coordinates(domain, x, covariates, self.centre.dtype)
        if is_distance.any():
            logs = jnp.log(jnp.where(is_distance, values + self.softening, 1))
            values = jnp.where(is_distance, logs, values)
        return (values - self.centre) @ self.frequencies


def coordinates(
    domain: Domains, x: PyTree, covariates: PyTree, dtype: np.dtype
) -> tuple[Float[Array, " columns"], Bool[np.ndarray, " columns"]]:
    """Smooth functions of a row, and which of them are distances to a bound."""
    pieces = [*_pieces(domain, x, dtype), *_pieces(None, covariates, dtype)]
    flags = [np.full(values.size, flag) for values, flag in pieces]
    return jnp.concatenate([values for values, _ in pieces]), np.concatenate(flags)


def _pieces(domain: Domains, x: PyTree, dtype: np.dtype) -> Iterator[tuple[Numbers, bool]]:
    if isinstance(domain, Preimage):
        yield from _pieces(domain.image, domain._forward(x), dtype)
        return
    if isinstance(domain, dict):
        for name in sorted(domain):
            yield from _pieces(domain[name], x[name], dtype)
        return
    if not (leaves := [jnp.asarray(leaf).astype(dtype) for leaf in jax.tree.leaves(x)]):
        return
    vector = jnp.concatenate([leaf.ravel() for leaf in leaves])
    if isinstance(domain, Positive | Interval):
        shape = vector.shape if isinstance(x, dict) else leaves[0].shape
        lower, upper = (np.broadcast_to(b, shape).ravel() for b in domain._bounds(shape))
        is_free = np.isinf(lower) & np.isinf(upper)
        for has, values, flag in (
            (np.isfinite(lower), vector - np.nan_to_num(lower, neginf=0).astype(dtype), True),
            (np.isfinite(upper), np.nan_to_num(upper, posinf=0).astype(dtype) - vector, True),
            (is_free, vector, False),
        ):
            if has.any():
                yield values if has.all() else values[np.flatnonzero(has)], flag
    elif isinstance(domain, Circle):
        angles = vector * (2 * np.pi / domain.period)
        yield from ((jnp.cos(angles), False), (jnp.sin(angles), False))
    elif isinstance(domain, Naturals):
        yield jnp.sqrt(vector + 3 / 8), False  # This steadies the variance of a count.
    else:
        yield vector, isinstance(domain, Simplex)


def draw_features(
    table: Float[np.ndarray, "rows columns"],
    is_distance: Bool[np.ndarray, " columns"],
    num_own: int,
    rng: np.random.Generator,
) -> Features:
    """For some rows' coordinates, of which the first `num_own` are those of x.

    Each bandwidth has frequencies in all directions and, for several columns, as many that involve
    only one or two. Among many columns the first kind would miss a fault in a few.
    """
    positive = np.where(table > 0, table, np.maximum(table.max(0), 1e-30))
    softening = np.quantile(positive, _SOFTENED, 0) * is_distance
    table = np.where(is_distance, np.log(np.where(is_distance, table + softening, 1)), table)
    spreads, size = table.std(0), table.shape[1]
    spreads = np.where(spreads > 1e-12 * np.abs(table).max(0), spreads, 1)
    kinds = [_sparse(rng, size, num_own) for _ in _BANDWIDTHS]
    if size > 1:
        kinds += [rng.normal(size=(size, _FREQUENCIES)) / np.sqrt(size) for _ in _BANDWIDTHS]
    scaled = [kind / width for kind, width in zip(kinds, itertools.cycle(_BANDWIDTHS))]
    return Features(softening, table.mean(0), np.hstack(scaled) / spreads[:, None])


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
