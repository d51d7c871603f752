"""Any part of the space that inequalities describe."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._core.precision import full_precision
from .._core.settings import as_point, at_least_single, held
from .._core.types import Point, Scalar
from .base import SolidDomain
from .charts import Chart, MaskedChart
from .named import contains

# A point on the boundary must stay in the region when it is rounded to float32.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


class Region(SolidDomain):
    """The points at which every number that `inside(x)` returns is at least 0.

    The numbers are smooth in x, and one of them is 0 on each part of the boundary. W = wI, where
    w is their product by default. `inside` is given the point as the model is, with any names.

    >>> disc = Region(lambda x: 1 - x @ x)
    >>> float(Hyvarinen(disc)(lambda x: 2 * x[0], jnp.array([0.5, 0.0])))  # ∇w·∇ℓ + w|∇ℓ|²/2
    -0.5
    """

    inside: Callable[[PyTree], PyTree]

    def __init__(self, inside: Callable[[PyTree], PyTree]):
        self.inside = held(inside, "inside", "x")

    @property
    def _refusal(self) -> str:
        return (
            "is outside the `Region`: `inside(x)` is negative there. Drop or correct it, or check "
            "the signs: every number must be at least 0 in the region."
        )

    def contains(self, x: ArrayLike) -> Bool[Array, ""]:
        if isinstance(x, dict):
            return contains(self, x)
        x, slack = at_least_single(given := as_point(x)), max(_ROUNDING, jnp.finfo(given.dtype).eps)
        margins = [self._margins(x * (1 + float(shift))) for shift in (0, slack, -slack)]
        return jnp.all(jnp.any(jnp.stack(margins) >= 0, 0))

    def _weight(self, x: Point) -> Scalar:
        return jnp.prod(self._margins(x))

    def _for_vector(self, unravel: Callable[[Array], PyTree]) -> "Region":
        return Region(lambda vector: self.inside(unravel(vector)))

    def _chart(self, points: np.ndarray, softening: float) -> Chart:
        return MaskedChart(self, points.shape[1:])

    @full_precision()
    def _margins(self, x: Point) -> Float[Array, " numbers"]:
        parts = [jnp.ravel(part) for part in jax.tree.leaves(self.inside(x))]
        if not sum(part.size for part in parts) or any(part.dtype.kind == "b" for part in parts):
            raise TypeError(
                "`inside` must return smooth numbers that are 0 on the boundary, not the result "
                "of a comparison. For a disc, write `1 - x @ x` in place of `x @ x <= 1`."
            )
        return jnp.concatenate(parts).astype(x.dtype)
