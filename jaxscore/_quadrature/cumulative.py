"""The running total of a function on the line or the counts, from the nodes of its integral."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from .._core.types import Scalar
from .adaptive import NEGLIGIBLE, blocks_of, clenshaw_curtis, panels_of, stretched
from .floats import derivatives_of, nan_unless, real

# Between two nodes, f is a polynomial with this many terms. More would lose digits in float32,
# and fewer would err by more than the integral does in float64.
_TERMS = 8
_Values = Float[Array, "parts nodes"]


class Cumulative(NamedTuple):
    """Cells in order. A polynomial in the share of a cell that is passed adds to `before`."""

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
    """The share of f below each point, and nodes with shares that give its other integrals.

    All but the nodes are NaN unless the total converged.
    """

    below: Callable[[Scalar], Scalar]  # A pytree.
    nodes: _Values
    shares: _Values
    log_total: Scalar


def table_on_line(log_f: Callable[[Array], Array]) -> Table:
    """For an f as `log_integral` takes it, in one dimension."""
    panels, total, converged, _ = panels_of(log_f, 1)
    unit, weights = clenshaw_curtis(panels.terms.shape[1])
    lower, upper = panels.corners[:, 0], panels.corners[:, 1]
    places = lower + (upper - lower) * real(unit)
    shares = _shares(stretched(log_f), places[..., None], panels.terms - total)
    coefficients = jnp.tensordot(shares / real(weights), real(_chebyshev_cells(len(unit))), 1)
    below = jax.tree_util.Partial(_on_line, _in_order(places, coefficients, converged))
    return _table(below, jnp.sinh(jnp.sinh(places)), shares, total, converged)


def table_on_naturals(log_f: Callable[[Scalar], Scalar], past: Scalar) -> Table:
    """For an f as `log_sum_over_naturals` takes it."""
    blocks, total, converged = blocks_of(log_f, past)
    size, stride = blocks.values.shape[1], jnp.maximum(blocks.stride, 1)[:, None]
    counts = blocks.first[:, None] + stride * real(np.arange(size))
    values = _shares(log_f, counts, blocks.values - total)
    # Faulhaber's formula sums each power over the integers of a cell.
    powers = jnp.tensordot(stride ** real(1 - np.arange(_TERMS)), real(_faulhaber()), 1)
    smooth = jnp.tensordot(values, real(_local_cells(size)), 1) @ powers
    exact = values[:, :-1, None] * real(np.arange(_TERMS) == 0)
    coefficients = jnp.where(stride[..., None] == 1, exact, smooth)
    below = jax.tree_util.Partial(_on_naturals, _in_order(counts, coefficients, converged))
    weights = jnp.where(values > 0, jnp.exp(blocks.terms - blocks.values), 0)
    return _table(below, counts, weights * values, total, converged)


def _on_line(cumulative: Cumulative, z: Scalar) -> Scalar:
    return cumulative(jnp.arcsinh(jnp.arcsinh(_finite(z))))


def _on_naturals(cumulative: Cumulative, x: Scalar) -> Scalar:
    return cumulative(jnp.floor(_finite(x)) + 1)


def _finite(x: Scalar) -> Scalar:
    most = float(jnp.finfo(x.dtype).max) / 4
    return jnp.clip(x, -most, most)


def _shares(log_f: Callable[[Array], Array], nodes: Array, logs: _Values) -> _Values:
    """exp(`logs`), with the derivatives of `log_f` at the nodes."""
    # Far nodes may overflow, so the heaviest stands in for them.
    counts = (logs > -NEGLIGIBLE).reshape(*logs.shape, *[1] * (nodes.ndim - 2))
    safe = jnp.where(counts, nodes, nodes[jnp.unravel_index(jnp.argmax(logs), logs.shape)])
    return jnp.exp(logs + derivatives_of(jax.lax.map(jax.vmap(log_f), safe)))


def _table(
    below: Callable[[Scalar], Scalar], nodes: _Values, shares: _Values, total: Scalar, ok: Array
) -> Table:
    whole = nan_unless(ok, jnp.sum(shares))
    return Table(below, nodes, shares / whole, total + jnp.log(whole))


def _in_order(places: _Values, coefficients: Array, ok: Array) -> Cumulative:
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
