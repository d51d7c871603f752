"""Coordinates for unit vectors in which each direction has one place, as a density needs."""

import math

import jax.numpy as jnp
import numpy as np

from ..._core.types import Numbers
from ..._domains.charts import Chart, Charted, Coordinates, RadialChart, Table, array_module


class Unfolded(Chart):
    """A chart of the coordinates of a `RadialChart`, with their norms fixed at 1.

    A vector at the angle φ from the rows' mean direction has the coordinates of length
    artanh(φ/π) that point its way. So the seam is opposite the rows.
    """

    def __init__(self, radial: RadialChart, vectors: Table):
        self._radial, (self._length, self._count) = radial, radial._shape
        super().__init__(radial.size, (self._length - 1) * self._count)
        means = vectors.mean(0).reshape(radial._shape).T
        # Each frame is orthogonal, and its first axis is the mean direction.
        frames, signs = np.linalg.qr(means[..., None], "complete")
        self._frames = frames * np.where(signs[:, :1] < 0, -1, 1)

    def point(self, u: Coordinates) -> Charted:
        u = u.reshape(self._count, -1)
        radii = jnp.sqrt(jnp.sum(u**2, 1) + 1e-30)
        # The angle from the seam, which keeps its digits far out.
        beyond = 2 * math.pi / (1 + jnp.exp(2 * radii))
        widths = jnp.sin(jnp.minimum(math.pi * jnp.tanh(radii), beyond)) / radii
        local = jnp.column_stack([-jnp.cos(beyond), widths[:, None] * u])
        vectors = jnp.einsum("cij,cj->ic", self._frames, local).ravel()
        logs = math.log(4 * math.pi) - 2 * jnp.logaddexp(radii, -radii)
        volume = jnp.sum(logs + (self._length - 2) * jnp.log(widths + 1e-30))
        return Charted(vectors, volume - self._radial._log_volume(vectors))

    def coordinates(self, x: Numbers) -> Numbers:
        xp = array_module(x)
        vectors = x.reshape(*x.shape[:-1], self._length, self._count)
        local = xp.einsum("cij,...ic->...cj", self._frames, vectors)
        across = local[..., 1:] + 1e-15  # A pole has no direction of its own.
        width = xp.sqrt(xp.sum(across**2, -1, keepdims=True))
        radii = xp.arctanh(xp.minimum(xp.arctan2(width, local[..., :1]) / math.pi, 1 - 1e-6))
        return (across * radii / width).reshape(*x.shape[:-1], self.size)
