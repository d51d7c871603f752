"""Sums over 0, 1, 2, … of a function given by its logarithm. Each is NaN unless it converged."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.nn import logsumexp
from jaxtyping import Array, Float

from .._types import Scalar
from .adaptive import NEGLIGIBLE, hidden_peak, tolerance, with_derivatives
from .floats import by_precision, nan_unless, real

# A block has this many strides. There is room to follow a tail like 1/y² to ten digits.
_STRIDES, _MOST_BLOCKS = 32, 96


class _Blocks(NamedTuple):
    """Runs of integers, each seen at every `stride`-th. The last three are logarithms."""

    first: Float[Array, " blocks"]
    stride: Float[Array, " blocks"]
    terms: Float[Array, "blocks nodes"]
    mass: Float[Array, " blocks"]
    error: Float[Array, " blocks"]


# The blocks, the integer at which they end, log f there, and their number.
_Progress = tuple[_Blocks, Scalar, Scalar, Array]


def log_sum_over_naturals(log_f: Callable[[Scalar], Scalar], past: Scalar) -> Scalar:
    """log Σ f(y), for an f of any width or tail that is smooth beyond its first 32 terms.

    Blocks of doubling length are added until they pass `past` and the tail is negligible, and any
    with a large error is halved. f is only ever given integers.
    """
    target, steps = np.log(by_precision(1e-5, 1e-10)), np.arange(_STRIDES + 1)
    gaps = 2 ** np.arange(4)[:, None]
    trapezoids = real(gaps * (steps % gaps == 0) / np.where(steps % _STRIDES, 1, 2))

    def weights(stride: Scalar, order: int) -> Array:
        # A trapezoid sum is a series in its squared gap. The sum itself is that at a gap of 1.
        squares = 4.0 ** np.arange(order)
        mix = real(np.linalg.inv(np.vander(squares))).T @ jnp.vander(stride[None] ** -2, order)[0]
        mix = jnp.where(stride == 1, np.arange(order) == 0, mix)
        return (stride * mix @ trapezoids[:order]).at[np.array([0, -1])].add(real([0.5, -0.5]))

    def measure(first: Scalar, stride: Scalar) -> tuple[_Blocks, Scalar]:
        values = stop_gradient(jax.vmap(log_f)(first + stride * real(steps)))
        peak, best = jnp.max(values), weights(stride, 4)
        scaled = jnp.exp(values - jnp.where(peak == -jnp.inf, 0, peak))
        mass = jnp.log(best @ scaled) + peak
        error = jnp.log(jnp.abs((best - weights(stride, 3)) @ scaled)) + peak
        error = jnp.where(stride > 1, jnp.maximum(error, hidden_peak(values)), -jnp.inf)
        return _Blocks(first, stride, values + jnp.log(best), mass, error), values[-1]

    def doubts(blocks: _Blocks, end: Scalar, edge: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The total, the error within the blocks, and the mass beyond them if f falls like 1/y²."""
        total = logsumexp(blocks.mass)
        is_unseen = (end <= past) | (total == -jnp.inf)
        return total, logsumexp(blocks.error), jnp.where(is_unseen, jnp.inf, edge + jnp.log(end))

    def unfinished(carry: _Progress) -> Array:
        total, within, beyond = doubts(*carry[:3])
        return (carry[3] + 2 <= _MOST_BLOCKS) & (jnp.maximum(within, beyond) > total + target)

    def improve(
        carry: _Progress,
    ) -> _Progress:
        blocks, end, edge, size = carry
        worst = jnp.argmax(blocks.error)
        grows = doubts(blocks, end, edge)[2] > blocks.error[worst]
        half, next_end = blocks.stride[worst] / 2, jnp.maximum(2 * end, _STRIDES)
        halves = blocks.first[worst] + half * real([0, _STRIDES]), jnp.stack([half, half])
        further = jnp.stack([end, next_end]), jnp.stack([next_end - end, next_end]) / _STRIDES
        new, edges = jax.vmap(measure)(*jnp.where(grows, jnp.stack(further), jnp.stack(halves)))
        places = jnp.stack([jnp.where(grows, size + 1, worst), size])
        blocks = jax.tree.map(lambda old, new: old.at[places].set(new), blocks, new)
        end, edge = jnp.where(grows, 2 * next_end, end), jnp.where(grows, edges[1], edge)
        return blocks, end, edge, size + 1 + grows

    zeros, nothing = (
        real(np.zeros(_MOST_BLOCKS)),
        real(np.full((_MOST_BLOCKS, len(steps)), -np.inf)),
    )
    empty = (
        _Blocks(zeros, zeros, nothing, nothing[:, 0], nothing[:, 0]),
        real(0),
        real(0),
        jnp.array(0),
    )
    blocks, end, edge, _ = jax.lax.while_loop(unfinished, improve, empty)
    total, within, beyond = doubts(blocks, end, edge)
    total = with_derivatives(
        total, log_f, blocks, blocks.terms, lambda b: b.first + b.stride * real(steps)
    )
    return nan_unless(jnp.maximum(within, beyond) < total + np.log(tolerance()), total)


def log_sum_near_poisson(
    log_f: Callable[[Array], Array], mean: Array, spread: Array, *, search: bool
) -> Scalar:
    """log Σ f(y) over y = 0, 1, 2, …, for f near `mean` or, with `search`, anywhere.

    A wide f is smooth, so every n-th term gives its sum to rounding error.
    """
    # One grid of fixed size, for tails that are known to be light, is quicker than adapting.
    size = 512 if search else 256
    mean, spread = stop_gradient((mean, spread))

    def between(lower: Array, upper: Array) -> Array:
        lower = jnp.floor(jnp.maximum(lower, 0))
        stride = jnp.maximum(jnp.ceil((upper - lower) / (size - 1)), 1)
        return lower + stride * real(jnp.arange(size))

    def narrow(_: Array, grid: Array) -> Array:
        values = stop_gradient(jax.vmap(log_f)(grid))
        kept = jnp.arange(size)
        counts = values > jnp.max(values) - NEGLIGIBLE
        counts |= values == jnp.max(values)
        first, last = jnp.min(jnp.where(counts, kept, size)), jnp.max(jnp.where(counts, kept, 0))
        return between(grid[jnp.maximum(first - 1, 0)], grid[jnp.minimum(last + 1, size - 1)])

    if search:
        wide = mean + (spread + 1) * real(np.sinh(np.linspace(-14, 14, size)))
        grid = jax.lax.fori_loop(0, 3, narrow, jnp.round(jnp.maximum(wide, 0)))
    else:
        grid = between(mean - 12 * spread, mean + 12 * spread + 50)
    values, stride = jax.vmap(log_f)(grid), (grid[-1] - grid[0]) / (size - 1)
    total = logsumexp(values)
    shares = jnp.exp(values - total)
    aliasing = jnp.abs(jnp.sum(shares[::2] - shares[1::2])) + shares[0]
    doubt = size * shares[-1] + jnp.where(stride > 1, aliasing, 0)
    return nan_unless(jnp.isfinite(total) & (doubt < tolerance()), total + jnp.log(stride))
