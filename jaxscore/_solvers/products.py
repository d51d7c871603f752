"""Conjugate gradients and equilibration, for a symmetric matrix known only by its products."""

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


def rescaled(product: Operator, scale: Vector) -> Operator:
    """A Hessian in the variables `scale * θ`."""
    return lambda vector: product(vector / scale) / scale


class Move(NamedTuple):
    """A step, and its product with the matrix. Below, `top` is about its largest eigenvalue."""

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
        """Whether it does by a wide margin, since that is taken as proof of no minimum."""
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
) -> Iterator[tuple[Move, Vector]]:
    """Moves that add up to the x with Ax = `residual`, each with the residual that it leaves.

    Each costs one product. The caller says when to stop, unless `NotPositive` is raised. SciPy's
    cannot report a direction that does not curve up, which shows that a fit has no minimum.
    """
    step = precondition(residual)
    while True:
        move = Move(step, product(step))
        if not move.curves_up(eps, top := max(top, move.curvature)):
            raise NotPositive(move, move.curves_down(eps, top))
        curvature = float(step @ move.change)
        taken = move.times(float(residual @ step) / curvature)
        residual = residual - taken.change
        yield taken, residual
        ahead = precondition(residual)
        step = ahead - ahead @ move.change / curvature * step


def row_norms(product: Operator, size: int, seed: int) -> Vector:
    """The rows' norms, estimated with random signs. Equal rows get equal estimates."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (_PROBES, size))
    return np.sqrt(np.mean([product(probe) ** 2 for probe in signs], 0))


def fill_gaps(scale: Vector, eps: float) -> Vector:
    """`scale`, with its median for each entry whose own is only rounding."""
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
