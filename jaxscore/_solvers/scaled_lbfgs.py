"""L-BFGS for many parameters, with a diagonal preconditioner that it learns from its own memory.

optax's starts from a multiple of the identity, and copies its whole memory at every step.
"""

import numpy as np
from jaxtyping import Float
from scipy.linalg.blas import saxpy  # pyright: ignore[reportAttributeAccessIssue]

from .._core.types import Iterate, Shear, Vector
from .function import SmoothFunction, wolfe_search

Single = Float[np.ndarray, " size"]
# Steps s and changes y of the gradient, the newest last. Each pair is scaled so that s·y = 1, which
# keeps it within the range of float32. A pair of zeros does nothing.
Pairs = tuple[tuple[Single, Single], ...]
_MEMORY = 10
# An entry that has hardly moved says little of its curvature, and is drawn towards the average.
_SHRINKAGE = 0.3


def no_pairs(size: int) -> Pairs:
    zeros = np.zeros(size, np.float32)
    return ((zeros, zeros),) * _MEMORY


class ScaledLBFGS:
    """`pairs` are in the variables θ + Nθ, for the `shear` N. No array of them is ever changed."""

    def __init__(self, pairs: Pairs, shear: Shear | None):
        self.pairs, self._shear = pairs, shear
        self._latest: tuple[Iterate, Vector] | None = None

    def step(self, objective: SmoothFunction, current: Iterate) -> Iterate | None:
        """The next iterate, or None if no lower one was found."""
        slope = self._slope(current)
        own = -self._solve(slope)
        step = own - self._shear.times(own) if self._shear else own
        if (found := wolfe_search(objective, current, step)) is None:
            return None
        place = np.argmax(np.abs(step))
        length = (found.at[place] - current.at[place]) / step[place]
        change = self._slope(found) - slope
        if (curvature := length * (own @ change)) > 0:
            pair = own * (length / curvature**0.5), change / curvature**0.5
            self.pairs = (*self.pairs[1:], (pair[0].astype("f"), pair[1].astype("f")))
        return found

    def _slope(self, iterate: Iterate) -> Vector:
        if self._latest is None or self._latest[0] is not iterate:
            grad, shear = iterate.grad, self._shear
            self._latest = iterate, grad - shear.transposed(grad) if shear else grad
        return self._latest[1]

    def _solve(self, slope: Vector) -> Vector:
        """The two-loop recursion."""
        size = np.linalg.norm(slope)
        pairs = [pair for pair in self.pairs if pair[0].any()]
        if not (pairs and size):
            return slope / max(size, 1)
        found, weights = (slope / size).astype("f"), []
        for s, y in reversed(pairs):
            weights.append(s @ found)
            found = saxpy(y, found, a=-weights[-1])
        found *= _inverse_diagonal(pairs)
        for (s, y), weight in zip(pairs, reversed(weights), strict=True):
            found = saxpy(s, found, a=weight - y @ found)
        return np.multiply(found, size, dtype=float)


def _inverse_diagonal(pairs: list[tuple[Single, Single]]) -> Single:
    """√(Σ s²/Σ y²) is exact for a diagonal Hessian. It is scaled so that the last yᵀDy is 1."""
    sums = np.zeros((2, len(pairs[0][0])), np.float32)
    for start in range(0, sums.shape[1], 2**16):  # A block's squares stay in the cache.
        block = slice(start, start + 2**16)
        for s, y in pairs:
            sums[0, block] += s[block] ** 2
            sums[1, block] += y[block] ** 2
    sums /= sums.mean(1, keepdims=True)
    sums += _SHRINKAGE
    diagonal, y = np.sqrt(sums[0] / sums[1]), pairs[-1][1]
    return diagonal / ((y * diagonal) @ y)
