"""The region that a quadrature covers, and the signs that it does not hold a density."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._checking import is_concrete
from ..._quadrature.floats import real, resolution
from ..._quadrature.nodes import Quadrature
from ..._types import Scalar

# The most that the density on an open face may be, relative to its mean over the region.
EDGE_LIMIT = 1e-3
# Fewer consecutive integers than this are taken to be a whole sample space.
_SHORTEST_TRUNCATION = 8


class Edges(eqx.Module):
    """A quadrature, with the box that its points fill. A face is one end of one coordinate.

    A face is open if the support may go on past it. Faces are numbered lower ends first.
    """

    points: Any
    weights: Any
    counting: Any
    is_box: Any
    bounds: Any  # By face, as are the next three.
    slack: Any
    may_be_open: Any
    exposure: Any  # For each node, 1/(the outermost layer's share of the weight) if it is in it.

    def __init__(self, over: Quadrature):
        xp: Any = np if is_concrete(over) else jnp
        points, weights = xp.asarray(over.points), xp.asarray(over.weights)
        self.points, self.weights = points, weights
        self.counting = xp.all(weights == 1) | (points.dtype.kind in "biu")

        flat, shares = points.reshape(len(points), -1).astype(float), weights / xp.sum(weights)
        dim, used = flat.shape[1], (weights > 0)[:, None]
        least, most = xp.where(used, flat, np.inf).min(0), xp.where(used, flat, -np.inf).max(0)
        # The uniform law on an interval has variance length²/12, and its rules reproduce that.
        centre = xp.sum(shares[:, None] * flat, 0)
        length = xp.sqrt(12 * xp.sum(shares[:, None] * (flat - centre) ** 2, 0))
        fill = xp.prod(length) / xp.sum(weights)
        regular = (xp.abs(fill - 1) < 0.02) & ~self.counting
        half = length / xp.where(regular, fill, 1) ** (1 / dim) / 2
        lower = xp.where(regular, xp.minimum(centre - half, least), least)
        upper = xp.where(regular, xp.maximum(centre + half, most), most)
        self.is_box = (regular | (dim == 1)) & ~self.counting

        layers = xp.concatenate([flat == least, flat == most], 1).T
        thickness = xp.sum(layers * shares, 1)
        near = xp.where(self.counting, 0, 1e-3 * (upper - lower))
        from_zero, to_zero = (least >= 0) & (lower <= near), (most <= 0) & (upper >= -near)
        at_zero = xp.concatenate([from_zero, to_zero])
        at_one = xp.concatenate([xp.zeros(dim, bool), from_zero & (xp.abs(upper - 1) <= near)])
        self.bounds = xp.where(at_zero, 0, xp.concatenate([lower, upper]))
        self.slack = xp.where(at_zero, 0, thickness * xp.tile(upper - lower, 2))
        long = self.counting & xp.all(flat % 1 == 0, 0) & (most - least + 1 >= _SHORTEST_TRUNCATION)
        self.may_be_open = xp.tile(self.is_box | long, 2) & ~at_zero & ~at_one
        all_closed = xp is np and not self.may_be_open.any()
        self.exposure = None if all_closed else layers / thickness[:, None]

    @property
    def nodes(self) -> Array:
        return self.cast(jnp.asarray(self.points))

    def cast(self, x: Array) -> Array:
        """`x` in the type of the points, so that a model may index with integers."""
        kind = self.points.dtype.kind
        return x.astype(bool if kind == "b" else int if kind in "iu" else float)

    def holds(self, x: Any) -> Any:
        """Whether each point is one of the outcomes, or is inside the box."""
        xp: Any = np if isinstance(x, np.ndarray) and is_concrete(self) else jnp
        batch = x.shape[: x.ndim - self.points.ndim + 1]
        flat = x.reshape(-1, len(self.bounds) // 2)
        (lower, upper), (below, above) = self.bounds.reshape(2, -1), self.slack.reshape(2, -1)
        inside = xp.all((flat >= lower - below) & (flat <= upper + above), 1) | ~self.is_box
        if not is_concrete(self.counting) or self.counting:
            with jax.ensure_compile_time_eval():
                listed = _is_listed(flat, self.points.reshape(len(self.points), -1))
            inside = xp.where(self.counting, listed, inside)
        return inside.reshape(batch)

    def exposed(
        self,
        logdensity: Callable[[Array], Scalar],
        shares: Float[Array, " nodes"],
        first_shares: Callable[[], Array],
    ) -> Float[Array, " nodes"]:
        """Weights whose product with a law's shares is its relative density on the open faces.

        The support ends at a face if the density is not finite beyond it, or is periodic. A list
        of integers is open only where it held nothing at first, as when a tail has been cut off.
        """
        if self.exposure is None:
            return jnp.zeros_like(shares)
        exposure, nodes, dim = real(self.exposure), self.nodes, len(self.bounds) // 2
        flat, bounds = nodes.reshape(len(nodes), -1), real(self.bounds)
        axes, length = np.eye(dim, dtype=bool), bounds[dim:] - bounds[:dim]

        def at(points: Array) -> Array:
            values = jax.vmap(logdensity)(self.cast(points).reshape(-1, *nodes.shape[1:]))
            return values.reshape(points.shape[:-1])

        outward = jnp.where(self.counting, 1, 1e-3 * jnp.concatenate([length, length]))
        beyond = bounds + np.repeat([-1, 1], dim) * outward
        heaviest = flat[jnp.argmax(exposure * shares, 1)]
        outside = at(jnp.where(np.tile(axes, (2, 1)), beyond[:, None], heaviest))
        probes = flat[np.linspace(0, len(flat) - 1, 7).astype(int)]
        here, shifted = at(probes), at(probes + (axes * length)[:, None])
        tolerance = 1e-3 * jnp.ptp(here) + 16 * resolution() * jnp.max(jnp.abs(here))
        repeats = jnp.all(jnp.abs(shifted - here) <= tolerance, 1) & jnp.isfinite(tolerance)
        periodic = repeats & ~self.counting
        is_open = self.may_be_open & jnp.isfinite(outside) & ~jnp.tile(periodic, 2)
        # JAX clamps an index past the end of a table, which repeats the last entry.
        cut_off = (exposure @ first_shares() < EDGE_LIMIT) & (outside != at(heaviest))
        return jnp.where(is_open & (cut_off | ~self.counting), 1, 0) @ exposure

    def too_coarse(self, shares: Float[Array, " nodes"]) -> Bool[Array, ""]:
        """Whether a few nodes hold the mass. A normal law passes if σ exceeds 0.8 of a spacing."""
        return self.is_box & (shares @ shares > 0.35 ** (len(self.bounds) // 2))


@jax.jit
def _is_listed(points: Array, outcomes: Array) -> Array:
    def listed(point: Array) -> Array:
        return jnp.any(jnp.all(real(point) == real(outcomes), 1))

    return jax.lax.map(listed, points, batch_size=max(2**20 // outcomes.size, 1))
