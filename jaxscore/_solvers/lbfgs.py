"""L-BFGS, with a diagonal preconditioner that it learns from its own memory.

optax's starts from a multiple of the identity, and copies its whole memory at every step.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg.blas import saxpy  # pyright: ignore[reportAttributeAccessIssue]

from .._core.types import Iterate, Preconditioner, Vector
from .function import SmoothFunction, has_settled, wolfe_search
from .newton import out_of_steps
from .solver import Cause, DescentSolver, Outcome, Status, Step

Single = Float[np.ndarray, " size"]
# Steps s and changes y of the gradient, the newest last. Each pair is scaled so that s·y = 1, which
# keeps it within the range of float32. A pair of zeros does nothing.
Pairs = tuple[tuple[Single, Single], ...]
_MEMORY = 10
# An entry that has hardly moved says little of its curvature, and is drawn towards the average.
_SHRINKAGE = 0.3


class _State(NamedTuple):
    """`pairs` are in the preconditioned variables. No array of them is ever changed."""

    at: Vector
    pairs: Pairs
    in_float32: bool


class LBFGS(DescentSolver[_State]):
    """It hands over at step `last`, or once it gains nothing more.

    For a problem that `is_large` it works in float32 until that stalls, and in any better
    variables that the objective knows.
    """

    name = "L-BFGS"

    def __init__(self, objective: SmoothFunction, last: int, is_large: bool):
        super().__init__(objective)
        self._last, self._is_large = last, is_large
        self._latest: tuple[Iterate, Vector] | None = None

    def init(self, at: Vector) -> _State:
        zeros = np.zeros(len(at), np.float32)
        is_narrow = self._is_large and self._objective.in_float32 is not self._objective
        return _State(at, ((zeros, zeros),) * _MEMORY, is_narrow)

    def step(self, state: _State, taken: int, most: int) -> Step:
        if not most:
            failure = Outcome(state.at, out_of_steps(taken), Status.FAILED, Cause.OUT_OF_STEPS)
            return Step(state, outcome=failure)
        if taken >= self._last:
            return Step(state, hands_over=True)
        objective = self._objective.in_float32 if state.in_float32 else self._objective
        slope = self._slope(current := objective.evaluate(state.at))
        own = -_two_loop_recursion(state.pairs, slope)
        step = own - self._preconditioner.times(own) if self._preconditioner else own
        found, values = wolfe_search(objective, current, step), []
        if found is not None:
            place = np.argmax(np.abs(step))
            length = (found.at[place] - current.at[place]) / step[place]
            pairs = _with_pair(state.pairs, length * own, self._slope(found) - slope)
            state, values = state._replace(at=found.at, pairs=pairs), [found.value]
        if found is not None and not has_settled(self._objective, current, found):
            return Step(state, values)
        return Step(state._replace(in_float32=False), values, hands_over=not state.in_float32)

    @functools.cached_property
    def _preconditioner(self) -> Preconditioner | None:
        return self._objective.in_float32.preconditioner() if self._is_large else None

    def _slope(self, iterate: Iterate) -> Vector:
        """The gradient in the preconditioned variables."""
        if self._latest is None or self._latest[0] is not iterate:
            grad, change = iterate.grad, self._preconditioner
            self._latest = iterate, grad - change.transposed(grad) if change else grad
        return self._latest[1]


def _with_pair(pairs: Pairs, step: Vector, change: Vector) -> Pairs:
    if not (curvature := step @ change) > 0:
        return pairs
    scale = curvature**-0.5
    return (*pairs[1:], ((step * scale).astype(np.float32), (change * scale).astype(np.float32)))


def _two_loop_recursion(memory: Pairs, slope: Vector) -> Vector:
    size = np.linalg.norm(slope)
    pairs = [pair for pair in memory if pair[0].any()]
    if not (pairs and size):
        return slope / max(size, 1)
    found, weights = (slope / size).astype(np.float32), []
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
