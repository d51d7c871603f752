"""What can be learned of a symmetric matrix from its products with vectors."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._core.types import Vector

Operator = Callable[[Vector], Vector]
Matrix = Float[np.ndarray, "free free"]
Mask = Bool[np.ndarray, " free"]

# Rounding leaves a singular matrix with eigenvalues of either sign, up to this many eps of its
# largest. More would take small curvatures for 0, and less would invert noise.
FLAT_ROUNDINGS = 20
# Each costs a product, and together they give a row's norm to 1/√(2 × 12), or 20%.
_PROBES = 12


def restricted(product: Operator, size: int, places: slice | np.ndarray) -> Operator:
    """The block of the matrix in these rows and columns."""

    def of_part(part: Vector) -> Vector:
        whole = np.zeros(size)
        whole[places] = part
        return product(whole)[places]

    return of_part


def rescaled(product: Operator, scale: Vector) -> Operator:
    """A Hessian in the variables `scale * θ`."""
    return lambda vector: product(vector / scale) / scale


def dense_matrix(product: Operator, size: int) -> Matrix:
    columns = np.stack([product(unit) for unit in np.eye(size)])
    with np.errstate(invalid="ignore"):
        return (columns + columns.T) / 2


class Move(NamedTuple):
    """A step, and its product with the matrix, whose largest eigenvalue is about `top`."""

    step: Vector
    change: Vector

    @property
    def curvature(self) -> float:
        return float(self.step @ self.change) / (float(self.step @ self.step) or 1)

    def times(self, length: float) -> "Move":
        return Move(length * self.step, length * self.change)

    def curves_up(self, eps: float, top: float) -> bool:
        return self.curvature > FLAT_ROUNDINGS * eps * top

    def curves_down(self, eps: float, top: float) -> bool:
        """The margin is wide, because this is taken as proof that there is no minimum."""
        return not self.curvature >= -np.sqrt(eps) * top


class NotPositive(Exception):
    """The matrix is flat along `move`, or else it `curves_down`."""

    def __init__(self, move: Move, curves_down: bool):
        super().__init__()
        self.move, self.curves_down = move, curves_down


def conjugate_gradients(
    product: Operator,
    residual: Vector,
    eps: float,
    precondition: Operator = np.asarray,
    top: float = 0.0,
    first: Move | None = None,
) -> Iterator[tuple[Move, Vector]]:
    """Moves that add up to the x with Ax = `residual`, each with the residual that it leaves.

    Each costs one product, except for a `first` direction that is given. The caller says when
    to stop, unless `NotPositive` is raised.
    """
    move = first or Move(step := precondition(residual), product(step))
    while True:
        if not move.curves_up(eps, top := max(top, move.curvature)):
            raise NotPositive(move, move.curves_down(eps, top))
        bend = float(move.step @ move.change)
        taken = move.times(float(residual @ move.step) / bend)
        residual = residual - taken.change
        yield taken, residual
        # Hestenes and Stiefel's form makes the next direction conjugate to any `first` one.
        step = precondition(residual)
        step = step - step @ move.change / bend * move.step
        move = Move(step, product(step))


def row_norms(product: Operator, size: int, seed: int) -> Vector:
    """Estimates from random signs. Unlike those of the diagonal, they agree for equal rows."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (_PROBES, size))
    return np.sqrt(np.mean([product(probe) ** 2 for probe in signs], 0))


def fill_gaps(scale: Vector, eps: float) -> Vector:
    """An entry with no curvature beyond rounding has no scale of its own, so it takes the usual."""
    live = scale > 30 * eps * scale.max()
    return np.where(live, scale, np.median(scale[live]) if live.any() else 1)


def equilibrate(product: Operator, size: int, eps: float) -> Vector:
    """A scale under which the `rescaled` matrix has rows of norm about 1."""
    scale, noise, level = np.ones(size), 1 / np.sqrt(2 * _PROBES), 0.0
    for seed in range(1, 13):  # Each round halves the spread of the logarithms.
        logs = np.log(fill_gaps(row_norms(rescaled(product, scale), size, seed), eps))
        logs -= (level := np.median(logs))
        spread = logs.std() if np.abs(logs).max() < 1.5 else np.inf
        # Noise in the scale would spoil a problem that is scaled well already.
        if spread >= 1.5 * noise:
            scale = scale * np.exp(logs / 2)
        if spread < 2.5 * noise:
            break
    return scale * np.exp2(np.round(level / np.log(16)) * 2)  # A power of 4 rounds nothing.
