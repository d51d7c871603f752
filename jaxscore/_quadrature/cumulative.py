"""Distribution functions on the line or the counts, from the nodes of an adaptive integral."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.lax import stop_gradient
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._core.types import Scalar
from .adaptive import LogFunction, Partition, PerNode, blocks_of, clenshaw_curtis, panels_of
from .floats import nan_unless, real

# Between two nodes, f is a polynomial with this many terms. More would lose digits in float32,
# and fewer would err by more than the integral does in float64.
_TERMS = 8


class Cumulative(NamedTuple):
    """A piecewise polynomial: `before`, plus powers of the share u of a cell that lies below v."""

    starts: Float[Array, " cells"]
    widths: Float[Array, " cells"]
    before: Float[Array, " cells"]
    coefficients: Float[Array, "cells terms"]  # Of u, u², ….

    def __call__(self, v: Scalar) -> Scalar:
        cell = jnp.maximum(jnp.searchsorted(self.starts, v, side="right") - 1, 0)
        u = jnp.clip((v - self.starts[cell]) / self.widths[cell], 0, 1)
        share = self.before[cell] + u * jnp.polyval(self.coefficients[cell, ::-1], u)
        return jnp.clip(share, 0, 1)


class Table(NamedTuple):
    """The distribution function of a density f, and nodes with shares that give its moments.

    All but the nodes are NaN unless the total converged.
    """

    below: Partial
    nodes: PerNode
    shares: PerNode
    log_total: Scalar


def table_on_line(log_f: LogFunction) -> Table:
    """For an f as `log_integral` takes it, in one dimension."""
    panels = panels_of(log_f, 1)
    places, heights = jax.vmap(panels.nodes_of)(panels.parts)[..., 0], panels.heights()
    coefficients = jnp.tensordot(heights, real(_chebyshev_cells(places.shape[1])), 1)
    below = Partial(_on_line, _in_order(places, coefficients, panels.converged))
    return _table(below, jnp.sinh(jnp.sinh(places)), heights, panels)


def table_on_naturals(log_f: LogFunction, past: Scalar) -> Table:
    """For an f as `blocks_of` takes it."""
    blocks = blocks_of(log_f, past)
    blocks = blocks._replace(parts=blocks.parts.at[:, 1].max(1))  # Unused ones have no stride.
    counts, heights = jax.vmap(blocks.nodes_of)(blocks.parts), blocks.heights()
    stride = blocks.parts[:, 1:]
    # Faulhaber's formula sums each power over the integers of a cell.
    powers = jnp.tensordot(stride ** real(1 - np.arange(_TERMS)), real(_faulhaber()), 1)
    smooth = jnp.tensordot(heights, real(_local_cells(counts.shape[1])), 1) @ powers
    exact = heights[:, :-1, None] * real(np.arange(_TERMS) == 0)
    coefficients = jnp.where(stride[..., None] == 1, exact, smooth)
    below = Partial(_on_naturals, _in_order(counts, coefficients, blocks.converged))
    return _table(below, counts, heights, blocks)


def _on_line(cumulative: Cumulative, z: Scalar) -> Scalar:
    return cumulative(jnp.arcsinh(jnp.arcsinh(_finite(z))))


def _on_naturals(cumulative: Cumulative, x: Scalar) -> Scalar:
    return cumulative(jnp.floor(_finite(x)) + 1)


def _finite(x: Scalar) -> Scalar:
    most = float(jnp.finfo(x.dtype).max) / 4
    return jnp.clip(x, -most, most)


def _table(below: Partial, nodes: PerNode, heights: PerNode, partition: Partition) -> Table:
    shares = partition.weights * heights
    whole = nan_unless(partition.converged, jnp.sum(shares))
    return Table(below, nodes, shares / whole, partition.total + jnp.log(whole))


def _in_order(places: PerNode, coefficients: Array, ok: Array) -> Cumulative:
    # Parts that were never used hold nothing, and lie on top of those that were.
    masses = coefficients.sum(2)
    starts = jnp.where(jnp.any(masses != 0, 1, keepdims=True), places[:, :-1], jnp.inf)
    order = jnp.argsort(stop_gradient(starts[:, 0]))
    masses = masses[order].ravel()
    ends = jnp.cumsum(masses)
    whole = nan_unless(ok, ends[-1])
    return Cumulative(
        starts[order].ravel(),
        jnp.diff(places)[order].ravel(),
        jnp.append(0, ends[:-1]) / whole,
        coefficients[order].reshape(len(masses), -1) / whole,
    )


@functools.cache
def _chebyshev_cells(size: int) -> Float[np.ndarray, "nodes cells terms"]:
    """From values at Clenshaw-Curtis nodes to the integral of their interpolant in each cell."""
    chebyshev, unit = np.polynomial.chebyshev, clenshaw_curtis(size)[0]
    series = np.linalg.inv(chebyshev.chebvander(2 * unit - 1, size - 1))
    integrals, u = chebyshev.chebint(series, scl=0.5), clenshaw_curtis(_TERMS + 1)[0]
    at = chebyshev.chebval(2 * (unit[:-1, None] + np.diff(unit)[:, None] * u) - 1, integrals)
    return (at[..., 1:] - at[..., :1]) @ np.linalg.inv(u[1:] ** np.arange(1, _TERMS + 1)[:, None])


@functools.cache
def _local_cells(size: int) -> Float[np.ndarray, "nodes cells terms"]:
    """From evenly spaced values to the polynomial through the nearest of them, in each cell."""
    result = np.zeros((size, size - 1, _TERMS))
    for cell in range(size - 1):
        near = np.clip(cell + 1 - _TERMS // 2, 0, size - _TERMS) + np.arange(_TERMS)
        result[near, cell] = np.linalg.inv(np.vander(near - float(cell), increasing=True)).T
    return result


@functools.cache
def _faulhaber() -> Float[np.ndarray, "terms terms terms"]:
    """F, for which Σ (i/s)ᵈ over 0 ≤ i < su is Σₙₑ F[n, d, e] s¹⁻ⁿ uᵉ⁺¹."""
    result, bernoulli = np.zeros((_TERMS,) * 3), scipy.special.bernoulli(_TERMS)
    for d, n in zip(*np.tril_indices(_TERMS), strict=True):
        result[n, d, d - n] = math.comb(d + 1, n) * bernoulli[n] / (d + 1)
    return result
