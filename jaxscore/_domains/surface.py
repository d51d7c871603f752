"""What the sphere and the simplex share.

Each has a matrix W whose range is the tangent space. W is a diagonal matrix plus one of low rank,
so tr(W ∇²ℓ) is a weighted Laplacian plus one Hessian-vector product.
"""

import abc
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.types import Flags, Numbers, Point, Scalar, Shape
from .base import PlainDomain

# Data that were saved with five or six digits pass, and those that were never normalised do not.
_TOLERANCE = 1e-4


class Surface(PlainDomain):
    """The points at which one function of all the entries is 1."""

    _is_surface = True
    _too_short: ClassVar[str]

    @abc.abstractmethod
    def _holds(self, vectors: Numbers, tolerance: float) -> Flags: ...

    def _inside(self, points: Numbers, point_shape: Shape) -> Flags:
        vectors = points.reshape(*points.shape[: points.ndim - len(point_shape)], -1)
        if vectors.shape[-1] < 2:
            raise ValueError(
                f"A point of `{type(self).__name__}` has at least 2 entries, got shape "
                f"{point_shape}. {self._too_short}"
            )
        if not jnp.issubdtype(vectors.dtype, jnp.floating):
            vectors = vectors.astype(float)
        return self._holds(vectors, max(_TOLERANCE, 4 * float(jnp.finfo(vectors.dtype).eps)))


def hessian_form(f: Callable[[Array], Scalar], x: Point, left: Point, right: Point) -> Scalar:
    # Reverse mode, because a `custom_vjp` has no other.
    return jnp.sum(jax.vjp(jax.grad(f), x)[1](left)[0] * right)
