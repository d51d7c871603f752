"""Newton directions: from the whole Hessian for few parameters, by conjugate gradients for many."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from .._core.types import Vector
from . import products
from .function import SmoothFunction
from .products import FLAT_ROUNDINGS, Mask, Matrix, NotPositive, Operator

# Up to this many parameters the Hessian is formed, at the cost of one product for each.
FEW_PARAMETERS = 500
# Conjugate gradients that need more products than the first of these are preconditioned. The
# second is for a quadratic model, which the next step will replace in any case.
_PLAIN_PRODUCTS, PRODUCTS_PER_STEP = 150, 500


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
        # Where it varies, the estimate's own error adds to rounding.
        self._flat = np.abs(self._values) <= max(FLAT_ROUNDINGS * eps, 1e-12 * varies) * self._top
        self._downward = ~self._flat & (self._values < 0)
        self.is_convex, self.num_flat = not self._downward.any(), int(self._flat.sum())

    def solve(self, grad: Vector, at: Vector, magnitude: float) -> Direction:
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

    def firm_step(self, grad: Vector) -> Vector | None:
        """The Newton step in the firm directions alone, if some others may really be flat."""
        is_firm = np.abs(self._values) > np.sqrt(self._eps) * self._top
        if not self._varies or np.all(is_firm | self._flat):
            return None
        slopes = self._vectors.T @ (self._scale * grad)
        return self._unscaled(-slopes / np.where(is_firm, self._values, np.inf))

    def _unscaled(self, moves: Vector) -> Vector:
        return self._scale * (self._vectors @ moves)

    def undetermined(self) -> Mask:
        """The parameters that can change, together, while the objective does not."""
        return np.sum(self._vectors[:, self._flat] ** 2, 1) > np.sqrt(self._eps)

    def loose_directions(self) -> Float[np.ndarray, "free loose"]:
        """The directions along which the objective does not change."""
        return (self._scale * self.undetermined())[:, None] * self._vectors[:, self._flat]

    def loose_part(self, move: Vector) -> Vector:
        return self.loose_directions() @ (self._vectors[:, self._flat].T @ (move / self._scale))

    def whitening(self) -> Float[np.ndarray, "free firm"]:
        """Columns W with WᵀKW = I, which span all that is determined. K must be convex."""
        firm = ~self._flat
        return self._scale[:, None] * self._vectors[:, firm] / np.sqrt(self._values[firm])

    def inverse(self) -> Matrix:
        """A generalised inverse, which is right for the parameters that are determined."""
        vectors = self._scale[:, None] * self._vectors[:, ~self._flat]
        return vectors / self._values[~self._flat] @ vectors.T


class IterativeCurvature:
    """Conjugate gradients on Hessian-vector products, preconditioned once they prove slow."""

    diagonal = None

    def __init__(self, product: Operator, size: int, eps: float, most: int = PRODUCTS_PER_STEP):
        self._product, self._size, self._eps, self._most = product, size, eps, most
        self._scale: Vector | None = None

    def solve(self, grad: Vector, at: Vector, magnitude: float) -> Direction:
        """To six digits in float64, since the next step will refine this one."""
        # Plain iterations go first: they keep the symmetries of a redundant parameterisation,
        # such as a full matrix in a quadratic form, which a random preconditioner would break.
        found = self._iterate(-grad, at, self._eps**0.4, None)
        if found.is_accurate:
            return found
        return self._iterate(-grad, at, self._eps**0.4, self._equilibrate(), found.step)

    def undetermined(self) -> Mask:
        """Solving H y = H z recovers all of a random z but its part in the null space."""
        scale = 1 if self._scale is None else self._scale
        probe = np.random.default_rng(0).normal(size=self._size) / scale
        found = self._iterate(self._product(probe), probe, self._eps**0.8, self._scale)
        if not found.is_accurate and self._scale is None:
            self._equilibrate()
            return self.undetermined()
        return (np.abs(found.step - probe) * scale > 1e-3) & found.is_accurate

    def _equilibrate(self) -> Vector:
        if self._scale is None:
            self._scale = products.equilibrate(self._product, self._size, self._eps)
        return self._scale

    def _iterate(
        self,
        target: Vector,
        at: Vector,
        tolerance: float,
        scale: Vector | None,
        start: Vector | None = None,
    ) -> Direction:
        scale, most = (np.ones_like(at), _PLAIN_PRODUCTS) if scale is None else (scale, self._most)
        product, eps = products.rescaled(self._product, scale), self._eps
        # A gradient is a difference of terms as large as this, so it has that much rounding.
        noise = 10 * eps * np.linalg.norm(self._product(at) / scale)
        goal = max(tolerance * np.linalg.norm(residual := target / scale), noise)
        solution = best = np.zeros_like(target) if start is None else start * scale
        residual = residual - product(solution) if solution.any() else residual
        least = np.linalg.norm(residual)
        moves = products.conjugate_gradients(product, residual, eps)
        try:
            for _ in range(most):
                if least <= goal:
                    return Direction(best / scale)
                move, residual = next(moves)
                solution = solution + move.step
                if (length := np.linalg.norm(residual)) < least:
                    least, best = length, solution
        except NotPositive as end:
            if not end.curves_down and least <= noise / np.sqrt(eps):
                return Direction(best / scale)
            return Direction((solution if solution.any() else end.move.step) / scale, end.move.step)
        return Direction(solution / scale, is_accurate=False)


Curvature = DenseCurvature | IterativeCurvature


def dense_curvature(
    objective: SmoothFunction, at: Vector, block: slice = slice(None)
) -> DenseCurvature | None:
    """The Hessian in the entries `block`, the others held still, or None if it is not finite."""
    hessian = objective.hessian(at, block)
    if not np.isfinite(hessian).all():
        return None
    return DenseCurvature(
        (hessian + hessian.T) / 2, objective.eps, varies=not objective.is_quadratic
    )


def curvature_at(
    objective: SmoothFunction, at: Vector, block: slice = slice(None)
) -> Curvature | None:
    if len(at[block]) <= FEW_PARAMETERS:
        return dense_curvature(objective, at, block)
    most = 4 * len(at) if objective.is_quadratic_in_each_block else PRODUCTS_PER_STEP
    return IterativeCurvature(_hessian(objective, at, block), len(at[block]), objective.eps, most)


def _hessian(objective: SmoothFunction, at: Vector, block: slice) -> Operator:
    return products.restricted(lambda v: objective.hessian_product(at, v), len(at), block)
