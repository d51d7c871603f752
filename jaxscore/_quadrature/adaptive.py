"""Adaptive integrals and sums of a function given by its logarithm. NaN means no convergence."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.nn import logsumexp
from jaxtyping import Array, Bool, Float

from .._core.types import Scalar
from .floats import by_precision, derivatives_of, nan_unless, real
from .nodes import product

# A panel has _NODES to this power, which in three dimensions would take seconds for each step.
MOST_DIMENSIONS = 2
# Odd, so that every other node makes a coarser rule, whose difference estimates the error.
_NODES = 33
# A term this far below the total, as a logarithm, is lost in float64.
_NEGLIGIBLE = 45.0
# A fall of log f between two nodes beyond which a peak may lie hidden there.
_STEEP = 8
# A block of a sum has this many strides. There is room to follow a tail like 1/y² to ten digits.
_STRIDES, _MOST_BLOCKS = 32, 96

LogFunction = Callable[[Array], Scalar]
PerNode = Float[Array, "parts nodes"]


class Partition(NamedTuple):
    """The parts, with equally many nodes, into which an adaptive rule split the domain of f.

    `values` are log f, in units of each part's size, and Σ `weights` × f is exp(`total`). The
    search has no derivatives, so the methods add those of f at the same nodes.
    """

    log_f: LogFunction
    parts: Array
    nodes_of: Callable[[Array], Array]
    values: PerNode
    weights: PerNode | Float[Array, " nodes"]
    total: Scalar
    converged: Bool[Array, ""]

    def log_total(self) -> Scalar:
        logs, again = self._log_shares(), self._evaluated()
        change = jnp.log(jnp.sum(jnp.exp(logs + (again - stop_gradient(again)))))
        return nan_unless(self.converged, self.total + derivatives_of(change))

    def heights(self) -> PerNode:
        """f over its total."""
        return jnp.exp(self.values - self.total + derivatives_of(self._evaluated()))

    def _log_shares(self) -> PerNode:
        return self.values + jnp.log(self.weights) - self.total

    def _evaluated(self) -> PerNode:
        # Far nodes may overflow, so the heaviest stands in for them.
        logs = self._log_shares()
        heaviest, node = jnp.unravel_index(jnp.argmax(logs), logs.shape)
        safe = self.nodes_of(self.parts[heaviest])[node]

        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def of_part(part: tuple[Array, Array]) -> Array:
            counts = (part[1] > -_NEGLIGIBLE).reshape(-1, *[1] * safe.ndim)
            return jax.vmap(self.log_f)(jnp.where(counts, self.nodes_of(part[0]), safe))

        return jax.lax.map(of_part, (self.parts, logs))


class _Panels(NamedTuple):
    """Boxes that tile the domain. All but the corners are logarithms."""

    corners: Float[Array, "panels 2 dim"]
    values: PerNode
    mass: Float[Array, " panels"]
    error: Float[Array, "panels dim"]
    edge: Float[Array, " panels"]


def log_integral(log_f: LogFunction, dim: int) -> Scalar:
    """log ∫ f over the line or the plane. It is quickest if f is near 0, with a width near 1."""
    return panels_of(log_f, dim).log_total()


def panels_of(log_f: LogFunction, dim: int) -> Partition:
    """Adaptive Clenshaw-Curtis in v, where z = sinh(sinh v), so that polynomial tails are covered.

    The nodes include the ends of each panel, so a narrow peak on a border is seen from both sides.
    """
    # v stops at `reach`, where z² still fits a float. The aim is well inside the `_tolerance`.
    reach, capacity = by_precision(3.5, 4.0), 64 * dim
    target = by_precision(1e-4, 1e-10 if dim == 1 else 1e-7)
    fine, coarse = clenshaw_curtis(_NODES), np.zeros(_NODES)
    coarse[::2] = clenshaw_curtis(_NODES // 2 + 1)[1]
    unit, weights = product([fine] * dim)
    excess = [
        weights - product([(fine[0], coarse) if b == a else fine for b in range(dim)])[1]
        for a in range(dim)
    ]

    def integrand(v: Array) -> Scalar:
        return log_f(jnp.sinh(jnp.sinh(v))) + jnp.sum(jnp.log(jnp.cosh(jnp.sinh(v)) * jnp.cosh(v)))

    def nodes(corners: Array) -> Array:
        return corners[0] + (corners[1] - corners[0]) * real(unit)

    def measure(corners: Array) -> _Panels:
        points, log_volume = nodes(corners), jnp.sum(jnp.log(corners[1] - corners[0]))
        values = stop_gradient(jax.vmap(integrand)(points))
        peak = jnp.max(values)
        scaled = jnp.exp(values - jnp.where(peak == -jnp.inf, 0, peak))
        error = jnp.log(jnp.abs(real(np.stack(excess)) @ scaled)) + peak
        grid = values.reshape((_NODES,) * dim)
        hidden = jnp.stack([_hidden_peak(jnp.moveaxis(grid, a, 0)) for a in range(dim)])
        outermost = jnp.max(jnp.abs(points), 1) > reach * 0.999
        return _Panels(
            corners,
            values + log_volume,
            jnp.log(real(weights) @ scaled) + peak + log_volume,
            jnp.maximum(error, hidden) + log_volume,
            jnp.max(jnp.where(outermost, values, -jnp.inf)),
        )

    def unfinished(carry: tuple[_Panels, Array]) -> Array:
        panels, size = carry
        return (size < capacity) & (
            logsumexp(panels.error) > logsumexp(panels.mass) + np.log(target)
        )

    def split_worst(carry: tuple[_Panels, Array]) -> tuple[_Panels, Array]:
        panels, size = carry
        worst, axis = jnp.divmod(jnp.argmax(panels.error), dim)
        lower, upper = panels.corners[worst]
        middle, along = (lower + upper) / 2, jnp.arange(dim) == axis
        halves = [
            [lower, jnp.where(along, middle, upper)],
            [jnp.where(along, middle, lower), upper],
        ]
        new, places = jax.vmap(measure)(jnp.array(halves)), jnp.array([worst, size])
        return jax.tree.map(lambda old, new: old.at[places].set(new), panels, new), size + 1

    panels, size = _first_panels(reach, dim, capacity)
    panels, _ = jax.lax.while_loop(unfinished, split_worst, (panels, jnp.array(size)))
    total = logsumexp(panels.mass)
    error = jnp.maximum(logsumexp(panels.error), jnp.max(panels.edge)) - total
    converged = jnp.isfinite(total) & (error < np.log(_tolerance()))
    return Partition(
        integrand, panels.corners, nodes, panels.values, real(weights), total, converged
    )


def log_integral_near_normal(log_f: LogFunction, dim: int) -> Scalar:
    """`log_integral`, for a costly f: the trapezoid rule is tried first, on far fewer nodes."""
    steps = np.linspace(-12, 12, 49)
    nodes, weights = product([(5 * np.sinh(steps / 5), np.cosh(steps / 5) / 2)] * dim)

    def terms() -> Array:
        return jax.vmap(log_f)(real(nodes)) + real(np.log(weights))

    values = stop_gradient(terms()).reshape((len(steps),) * dim)
    total, error = logsumexp(values), real(0)
    for axis in range(dim):
        along = jnp.moveaxis(values, axis, 0) - total
        shares = jnp.exp(along)
        error += jnp.abs(shares[::2].sum() - shares[1::2].sum()) + jnp.exp(_hidden_peak(along))
        error += 1e4 * (shares[0] + shares[-1]).sum()
    return jax.lax.cond(
        error < by_precision(1e-4, 1e-6),
        lambda: total + derivatives_of(logsumexp(terms())),
        lambda: log_integral(log_f, dim),
    )


def _tolerance() -> float:
    """The estimated relative error above which a result is withheld. Most are far better."""
    return by_precision(2e-3, 1e-5)


@functools.cache
def clenshaw_curtis(num: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1], which integrate the Chebyshev polynomials exactly."""
    nodes, moments = -np.cos(np.linspace(0, np.pi, num)), np.zeros(num)
    moments[::2] = 1 / (1 - np.arange(0, num, 2) ** 2)
    basis = np.polynomial.chebyshev.chebvander(nodes, num - 1)
    return (nodes + 1) / 2, np.linalg.solve(basis.T, moments)


def _first_panels(reach: float, dim: int, capacity: int) -> tuple[_Panels, int]:
    """Panels not yet measured, whose error is so large that each is split along the first axis."""
    cuts = [np.linspace(-reach, reach, 5 if axis else 3) for axis in range(dim)]
    boxes = np.array(list(itertools.product(*map(itertools.pairwise, cuts)))).swapaxes(1, 2)
    corners = np.resize(boxes, (capacity, 2, dim))
    error = np.full((capacity, dim), -np.inf)
    error[: len(boxes), 0] = np.inf
    empty = real(jnp.full(capacity, -jnp.inf))
    values = real(jnp.full((capacity, _NODES**dim), -jnp.inf))
    return _Panels(real(corners), values, empty, real(error), empty), len(boxes)


def _hidden_peak(values: Array) -> Array:
    """How high log f may rise unseen between the nodes along axis 0, were it a parabola."""
    rise = jnp.diff(values, axis=0, prepend=values[:1], append=values[-1:])
    is_top = (rise[:-1] >= 0) & (rise[1:] <= 0)
    rise = jnp.where(jnp.isfinite(rise), rise, 0)
    drop = jnp.maximum(rise[:-1], -rise[1:])
    return jnp.max(jnp.where(is_top & (drop > _STEEP), values + drop / 6, -jnp.inf))


class _Blocks(NamedTuple):
    """Runs of integers, each seen at every `stride`-th. `mass` and `error` are logarithms."""

    first: Float[Array, " blocks"]
    stride: Float[Array, " blocks"]
    values: PerNode
    weights: PerNode
    mass: Float[Array, " blocks"]
    error: Float[Array, " blocks"]


# The blocks, the integer at which they end, log f there, and their number.
_Progress = tuple[_Blocks, Scalar, Scalar, Array]


def blocks_of(log_f: LogFunction, past: Scalar) -> Partition:
    """Sum f over 0, 1, 2, …. It may have any width or tail, if it is smooth beyond 32 terms.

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
        error = jnp.where(stride > 1, jnp.maximum(error, _hidden_peak(values)), -jnp.inf)
        return _Blocks(first, stride, values, best, mass, error), values[-1]

    def errors(blocks: _Blocks, end: Scalar, edge: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The total, the error within the blocks, and the mass beyond them if f falls like 1/y²."""
        total = logsumexp(blocks.mass)
        is_unseen = (end <= past) | (total == -jnp.inf)
        return total, logsumexp(blocks.error), jnp.where(is_unseen, jnp.inf, edge + jnp.log(end))

    def unfinished(carry: _Progress) -> Array:
        total, within, beyond = errors(*carry[:3])
        return (carry[3] + 2 <= _MOST_BLOCKS) & (jnp.maximum(within, beyond) > total + target)

    def improve(carry: _Progress) -> _Progress:
        blocks, end, edge, size = carry
        worst = jnp.argmax(blocks.error)
        grows = errors(blocks, end, edge)[2] > blocks.error[worst]
        half, next_end = blocks.stride[worst] / 2, jnp.maximum(2 * end, _STRIDES)
        halves = blocks.first[worst] + half * real([0, _STRIDES]), jnp.stack([half, half])
        further = jnp.stack([end, next_end]), jnp.stack([next_end - end, next_end]) / _STRIDES
        new, edges = jax.vmap(measure)(*jnp.where(grows, jnp.stack(further), jnp.stack(halves)))
        places = jnp.stack([jnp.where(grows, size + 1, worst), size])
        blocks = jax.tree.map(lambda old, new: old.at[places].set(new), blocks, new)
        end, edge = jnp.where(grows, 2 * next_end, end), jnp.where(grows, edges[1], edge)
        return blocks, end, edge, size + 1 + grows

    zeros = real(np.zeros(_MOST_BLOCKS))
    nothing = real(np.full((_MOST_BLOCKS, len(steps)), -np.inf))
    empty = _Blocks(zeros, zeros, nothing, jnp.exp(nothing), nothing[:, 0], nothing[:, 0])
    start = empty, real(0), real(0), jnp.array(0)
    blocks, end, edge, _ = jax.lax.while_loop(unfinished, improve, start)
    total, within, beyond = errors(blocks, end, edge)
    return Partition(
        log_f,
        jnp.stack([blocks.first, blocks.stride], 1),
        lambda block: block[0] + block[1] * real(steps),
        blocks.values,
        blocks.weights,
        total,
        jnp.maximum(within, beyond) < total + np.log(_tolerance()),
    )


def log_sum_near_poisson(log_f: LogFunction, mean: Scalar, spread: Scalar) -> Scalar:
    """log Σ f(y) over y = 0, 1, 2, …, for an f with light tails. One fixed grid is quickest then.

    A wide f is smooth, so every n-th term gives its sum to rounding error.
    """
    size, (mean, spread) = 256, stop_gradient((mean, spread))
    lower = jnp.floor(jnp.maximum(mean - 12 * spread, 0))
    stride = jnp.maximum(jnp.ceil((mean + 12 * spread + 50 - lower) / (size - 1)), 1)
    values = jax.vmap(log_f)(lower + stride * real(jnp.arange(size)))
    total = logsumexp(values)
    shares = jnp.exp(values - total)
    aliasing = jnp.abs(jnp.sum(shares[::2] - shares[1::2])) + shares[0]
    error = size * shares[-1] + jnp.where(stride > 1, aliasing, 0)
    return nan_unless(jnp.isfinite(total) & (error < _tolerance()), total + jnp.log(stride))
