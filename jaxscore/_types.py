"""Type aliases shared by the whole package."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

Point = Float[Array, "*shape"]
Scalar = Float[Array, ""]
Vector = Float[np.ndarray, " free"]
Method = Literal["auto", "hessian"]

# A function of one point, and a model: `(params, x)` or `(params, x, covariates)`.
LogDensity = Callable[[Array], ArrayLike]
Model = Callable[..., Any]


class Iterate(NamedTuple):
    """A point, with a function's value and gradient there."""

    at: Vector
    value: float
    grad: Vector

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.grad).all())


class Rule(Protocol):
    """Anything that scores a one-argument log-density at one point."""

    def __call__(
        self, logdensity: LogDensity, x: Array, /, *, key: PRNGKeyArray | None = None
    ) -> Scalar: ...
