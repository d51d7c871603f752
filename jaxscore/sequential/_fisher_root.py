"""The inverse of a Fisher matrix, as a root."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._quadrature.floats import resolution

# The relative error in the inverse, from rounding, at which a matrix counts as singular.
_MOST_ERROR = 0.02


def inverse_root(matrix: Float[Array, "d d"]) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """W with WWᵀ = matrix⁻¹, and whether the matrix is positive definite beyond rounding.

    The test ignores the units of the coordinates.
    """
    present = jnp.diag(matrix) > 0
    scale = jax.lax.stop_gradient(jnp.where(present, jnp.diag(matrix), 1) ** -0.5)
    lower = jnp.linalg.cholesky(matrix * scale * scale[:, None])
    root = jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(matrix)), lower=True).T
    regular = jnp.all(present) & (jnp.max(jnp.sum(root**2, 1)) < _MOST_ERROR / resolution())
    return scale[:, None] * root, regular
