"""A density of single sites and pairs, on finitely many states, as tables.

However the model is written, a point then costs one product of its indicators with a matrix.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._core.types import Scalar


class Tables(NamedTuple):
    """ℓ = `constant` + Σᵢ `fields`[xᵢ, i] + ½ Σᵢⱼ `couplings`[xᵢ, i, xⱼ, j], with i = j included.

    The couplings are symmetric. Unless the tables `are_finite`, any entry may be infinite or NaN.
    """

    constant: Scalar
    fields: Float[Array, "states sites"]
    couplings: Float[Array, "states sites states sites"]
    are_finite: bool

    def changes(
        self, x: Float[Array, " sites"], states: np.ndarray
    ) -> tuple[Scalar, Float[Array, "other_states sites"]]:
        """ℓ(x), and its change when a site takes each other one of the ordered `states`."""
        count, sites = self.fields.shape
        middles = np.hstack([-np.inf, (states[:-1] + states[1:]) / 2, np.inf])[:, None]
        is_own, above = (middles[:-1] < x) & (x <= middles[1:]), x > middles[1:-1]
        matrix = self.couplings.reshape(count * sites, -1)
        fields = self.fields.ravel() + jnp.diagonal(matrix) / 2
        # A site's own part of the matrix adds its fields, whatever its state.
        site = np.tile(np.arange(sites), count)
        matrix = jnp.where(jnp.equal(site[:, None], site), fields, matrix)
        indicators = jnp.asarray(is_own, matrix.dtype).ravel()
        logits = self._product(indicators, matrix).reshape(count, sites)
        own = jnp.sum(jnp.where(is_own, logits, 0), 0)
        value = self.constant + (jnp.sum(own) + self._product(indicators, fields)) / 2
        return value, jnp.where(above, logits[:-1], logits[1:]) - own

    def _product(self, indicators: Array, matrix: Array) -> Array:
        """An entry that is not finite must matter only to the points that have it."""
        if self.are_finite:
            return indicators @ matrix
        # So −inf becomes a huge number, and NaN or +inf one that outweighs any sum of those.
        sites = self.fields.shape[1]
        huge = float(jnp.finfo(matrix.dtype).max) / (4 * sites**2)
        code = jnp.where(matrix < 0, -huge, 2 * sites * huge).astype(matrix.dtype)
        sums = indicators @ jnp.where(jnp.abs(matrix) < huge, matrix, code)
        return jnp.where(jnp.abs(sums) < huge / 2, sums, jnp.where(sums < 0, -jnp.inf, jnp.nan))
