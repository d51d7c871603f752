"""Type aliases shared by the whole package."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree, Shaped

Point = Float[Array, "*shape"]
Scalar = Float[Array, ""]
Vector = Float[np.ndarray, " free"]
Shape = tuple[int, ...]
# Values that are checked on the host where they are concrete, and on the device where traced.
Numbers = Shaped[Array | np.ndarray, "..."]
Flags = Bool[Array | np.ndarray, "..."]
Key = PRNGKeyArray | None
Method = Literal["auto", "hessian"]

# A function of one point, and a model: `(params, x)` or `(params, x, covariates)`.
LogDensity = Callable[[PyTree], ArrayLike]
Model = Callable[..., ArrayLike]


class Iterate(NamedTuple):
    """A point, with a function's value and gradient there."""

    at: Vector
    value: float
    grad: Vector

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.grad).all())


class AnyRule(Protocol):
    """Anything that scores a one-argument log-density at one point."""

    def __call__(
        self, logdensity: LogDensity, x: PyTree, /, *, key: PRNGKeyArray | None = None
    ) -> Scalar: ...


class Preconditioner(NamedTuple):
    """A linear N with N² = 0, such that θ + Nθ is better conditioned than θ, and its transpose."""

    times: Callable[[Vector], Vector]
    transposed: Callable[[Vector], Vector]
