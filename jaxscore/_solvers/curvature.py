"""Newton directions: from the whole Hessian for few parameters, by conjugate gradients for many."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float

from .._types import Vector

Matrix = Float[np.ndarray, "free free"]


class Direction(NamedTuple):
    """A descent direction. `escape` is set if the objective falls without curving up along it."""

    step: Vector
    escape: Vector | None = None
    is_accurate: bool = True


class DenseCurvature:
    """The Hessian's eigenvectors, after scaling its diagonal to 1 so that units do not matter."""

    def __init__(self, hessian: Matrix, eps: float, varies: bool):
        """`varies` says that the Hessian depends on the parameters, and so on their rounding."""
        self.diagonal = np.abs(np.diagonal(hessian))
        self._eps, self._varies = eps, varies
        self._scale = 1 / np.sqrt(np.where(self.diagonal > 0, self.diagonal, 1))
        self._values, self._vectors = scipy.linalg.eigh(
            self._scale[:, None] * hessian * self._scale
        )
        self._top = max(np.abs(self._values).max(), 1.0)
        # Rounding leaves a singular Hessian with eigenvalues of a few eps, of either sign.
        self._flat = np.abs(self._values) <= max(20 * eps, 1e-12 * varies) * self._top
        self._downward = ~self._flat & (self._values < 0)

    @property
    def is_convex(self) -> bool:
        return not self._downward.any()

    def solve(self, grad: Vector, magnitude: float) -> Direction:
        """`magnitude` is the size of the objective's terms, which sets the gradient's noise."""
        slopes = self._vectors.T @ (self._scale * grad)
        # Beside a curved valley of equal minima, such as the rotations of a factor, the zero
        # eigenvalues are off by about the gradient. Another step will tell what they are.
        slack = 10 * np.linalg.norm(slopes) / np.sqrt(magnitude) if self._varies else 0
        unsure = ~self._flat & (np.abs(self._values) < slack * self._top) & (slack < 1e-3)
        flat, downward = self._flat | (unsure & self._downward), self._downward & ~unsure
        sloping = flat & (np.abs(slopes) > np.sqrt(self._eps * magnitude))
        # Absolute eigenvalues turn a saddle into descent. The line search trims the rest.
        curvatures = np.where(flat, np.sqrt(self._eps) * self._top, np.abs(self._values))
        moves = np.where(flat & ~sloping, 0, -slopes / curvatures)
        if not (escaping := sloping | downward).any():
            return Direction(self._unscaled(moves), is_accurate=not unsure.any())
        if downward[0] and slopes[0] ** 2 <= self._eps * magnitude:
            # At the saddle itself the gradient points nowhere.
            moves[0] = np.copysign(np.sqrt((magnitude or 1) / curvatures[0]), moves[0])
        return Direction(self._unscaled(moves), self._vectors @ np.where(escaping, moves, 0))

    def step_to_valley_floor(self, grad: Vector) -> Vector | None:
        """The Newton step in the firm directions alone, if some others may really be flat."""
        is_firm = np.abs(self._values) > np.sqrt(self._eps) * self._top
        if not self._varies or np.all(is_firm | self._flat):
            return None
        slopes = self._vectors.T @ (self._scale * grad)
        return self._unscaled(-slopes / np.where(is_firm, self._values, np.inf))

    @property
    def num_flat(self) -> int:
        return int(self._flat.sum())

    def _unscaled(self, moves: Vector) -> Vector:
        return self._scale * (self._vectors @ moves)

    def undetermined(self) -> Bool[np.ndarray, " free"]:
        """The parameters that can change, together, while the objective does not."""
        return np.sum(self._vectors[:, self._flat] ** 2, 1) > np.sqrt(self._eps)

    def loose_directions(self) -> Float[np.ndarray, "free loose"]:
        """The directions along which the objective does not change."""
        return (self._scale * self.undetermined())[:, None] * self._vectors[:, self._flat]

    def loose_part(self, move: Vector) -> Vector:
        return self.loose_directions() @ (self._vectors[:, self._flat].T @ (move / self._scale))

    def inverse(self) -> Matrix:
        """A generalised inverse, which is right for the parameters that are determined."""
        vectors = self._scale[:, None] * self._vectors[:, ~self._flat]
        return vectors / self._values[~self._flat] @ vectors.T


class IterativeCurvature:
    """Conjugate gradients on Hessian-vector products, preconditioned once they prove slow."""

    diagonal = None

    def __init__(self, product: Callable[[Vector], Vector], at: Vector, eps: float, most: int):
        self._product, self._at, self._eps, self._most = product, at, eps, most
        self._scale: Vector | None = None

    def solve(self, grad: Vector, magnitude: float) -> Direction:
        return self._solve(-grad, self._eps**0.4)

    def _solve(self, target: Vector, tolerance: float) -> Direction:
        # Plain iterations go first: they keep the symmetries of a redundant parameterisation,
        # such as a full matrix in a quadratic form, which a random preconditioner would break.
        if self._scale is None:
            found = self._iterate(target, np.ones_like(target), tolerance, 150)
            if found.is_accurate:
                return found
            self._scale = self._equilibrate(len(target))
        return self._iterate(target, self._scale, tolerance, self._most)

    def _iterate(self, target: Vector, scale: Vector, tolerance: float, most: int) -> Direction:
        residual = scale * target
        # A gradient is a difference of terms as large as this, so it has that much rounding.
        noise = 10 * self._eps * np.linalg.norm(scale * self._product(self._at))
        square, top = residual @ residual, 0.0
        goal = max(tolerance * np.sqrt(square), noise)
        solution, search = np.zeros_like(target), residual
        least, best = square, solution
        for _ in range(most):
            if square <= goal**2:
                return Direction(scale * solution)
            change = scale * self._product(scale * search)
            curvature, length = search @ change, search @ search
            top = max(top, curvature / length)
            if not curvature > 20 * self._eps * top * length:
                flat = curvature >= -np.sqrt(self._eps) * top * length
                if flat and least <= noise**2 / self._eps:
                    return Direction(scale * best)
                return Direction(scale * (solution if solution.any() else search), search)
            solution = solution + square / curvature * search
            residual = residual - square / curvature * change
            square, earlier = residual @ residual, square
            search = residual + square / earlier * search
            if square < least:
                least, best = square, solution
        return Direction(scale * solution, is_accurate=False)

    def _equilibrate(self, size: int) -> Vector:
        """A diagonal scaling that evens out the Hessian's row norms, from random probes."""
        rng, scale = np.random.default_rng(0), np.ones(size)
        for probes in (4, 4, 4, 4, 8, 16):
            signs = rng.choice([-1.0, 1.0], (probes, size))
            squares = np.mean([(scale * self._product(scale * s)) ** 2 for s in signs], 0)
            scale = scale / np.where(squares > 0, squares, 1) ** 0.25
        return scale

    def undetermined(self) -> Bool[np.ndarray, " free"]:
        """Solving H y = H z recovers all of a random z but its part in the null space."""
        known = self._scale
        probe = np.random.default_rng(0).normal(size=len(self._at)) * (
            1 if known is None else known
        )
        at, self._at = self._at, probe
        found = self._solve(self._product(probe), self._eps**0.8)
        self._at = at
        if self._scale is not known:
            return self.undetermined()
        lost = np.abs(found.step - probe) / (1 if known is None else known)
        return (lost > 1e-3) & found.is_accurate


Curvature = DenseCurvature | IterativeCurvature
