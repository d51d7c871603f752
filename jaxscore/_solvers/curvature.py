"""Newton directions: from the whole Hessian for few parameters, by conjugate gradients for many."""

import functools
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float
from scipy.linalg.lapack import dpocon, dpotrf, dtrtri  # pyright: ignore

from .._core.threads import one_blas_thread
from .._core.types import Vector
from .function import SmoothFunction
from .products import (
    FLAT_ROUNDINGS,
    Mask,
    Matrix,
    NotPositive,
    conjugate_gradients,
    equilibrate,
    rescaled,
)

# Up to this many parameters the Hessian is formed, at the cost of one product for each.
FEW_PARAMETERS = 500
# The most products for a quadratic model, which the next step will replace in any case.
PRODUCTS_PER_STEP = 500


class Direction(NamedTuple):
    """A descent direction. `escape` is set if the objective falls without curving up along it."""

    step: Vector
    escape: Vector | None = None
    is_accurate: bool = True


class DenseCurvature:
    """A basis in which the Hessian is diagonal, after scaling it so that units do not matter.

    That is its eigenvectors, unless it is so clearly positive that its Cholesky factor will do.
    """

    def __init__(self, hessian: Matrix, eps: float, varies: bool):
        """`varies` says that the Hessian depends on the parameters, and so on their rounding."""
        self.diagonal = np.abs(np.diagonal(hessian))
        self._eps, self._varies = eps, varies
        self._scale = 1 / np.sqrt(np.where(self.diagonal > 0, self.diagonal, 1))
        scaled = self._scale[:, None] * hessian * self._scale
        self._values, self._vectors = _by_cholesky(scaled, eps) or scipy.linalg.eigh(scaled)
        self._top = max(np.abs(self._values).max(), 1.0)
        # Where it varies, the estimate's own error adds to rounding.
        self._flat = np.abs(self._values) <= max(FLAT_ROUNDINGS * eps, 1e-12 * varies) * self._top
        self._downward = ~self._flat & (self._values < 0)
        self.is_convex = not self._downward.any()

    def solve(self, grad: Vector, at: Vector, magnitude: float) -> Direction:
        """The Newton direction. The `magnitude` of the objective's terms sets the noise."""
        slopes = self._vectors.T @ (self._scale * grad)
        # Beside a curved valley of equal minima, such as the rotations of a factor, the zero
        # eigenvalues are off by about the gradient. A step in the other directions will tell.
        is_firm = np.abs(self._values) > np.sqrt(self._eps) * self._top
        slack = 10 * np.linalg.norm(slopes[is_firm]) / np.sqrt(magnitude) if self._varies else 0
        unsure = ~self._flat & (np.abs(self._values) < slack * self._top) & (slack < 1e-3)
        flat = self._flat | (unsure & (self._downward | ~is_firm))
        downward = self._downward & ~unsure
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

    def _unscaled(self, moves: Vector) -> Vector:
        return self._scale * (self._vectors @ moves)

    def undetermined(self) -> Mask:
        """The parameters that can change, together, while the objective does not."""
        return np.sum(self._vectors[:, self._flat] ** 2, 1) > np.sqrt(self._eps)

    def loose_directions(self) -> Float[np.ndarray, "free loose"]:
        """The directions along which the objective does not change."""
        return (self._scale * self.undetermined())[:, None] * self._vectors[:, self._flat]

    def loose_part(self, move: Vector) -> Vector:
        """The part of `move` along those directions."""
        return self.loose_directions() @ (self._vectors[:, self._flat].T @ (move / self._scale))

    def whitening(self) -> Float[np.ndarray, "free firm"]:
        """Columns W with WᵀKW = I, which span all that is determined. K must be convex."""
        firm = ~self._flat if self._flat.any() else slice(None)
        return self._scale[:, None] * self._vectors[:, firm] / np.sqrt(np.abs(self._values[firm]))

    def inverse(self) -> Matrix:
        """A generalised inverse, which is right for the parameters that are determined."""
        return self._inverse

    @functools.cached_property
    def _inverse(self) -> Matrix:
        root = self.whitening()
        return root @ (root if self.is_convex else root * np.sign(self._values[~self._flat])).T


def _by_cholesky(matrix: Matrix, eps: float) -> tuple[Vector, Matrix] | None:
    """Ones, and the inverse of the upper factor, in a tenth of the time that eigenvectors take."""
    with one_blas_thread():  # SciPy's threads would wait on NumPy's, which have just made it.
        upper, failure = dpotrf(matrix.T)
        if failure or not dpocon(upper, np.abs(matrix).sum(0).max())[0] > eps**0.4:
            return None
        return np.ones(len(matrix)), dtrtri(upper, overwrite_c=True)[0]


class IterativeCurvature:
    """Conjugate gradients on Hessian-vector products, with the Hessian's rows scaled alike."""

    diagonal = None

    def __init__(self, objective: SmoothFunction, at: Vector, block: slice | Mask):
        def product(part: Vector) -> Vector:
            whole = np.zeros(len(at))
            whole[block] = part
            return objective.hessian_product(at, whole)[block]

        self._most = 4 * len(at) if objective.is_quadratic_in_each_block else PRODUCTS_PER_STEP
        self._eps, self._scale = objective.eps, equilibrate(product, len(at[block]), objective.eps)
        self._product = rescaled(product, self._scale)

    def solve(self, grad: Vector, at: Vector, magnitude: float) -> Direction:
        """The Newton direction, to six digits in float64, since the next step refines it."""
        # A gradient is a difference of terms as large as this.
        terms = np.linalg.norm(self._product(at * self._scale))
        found = self._iterate(-grad / self._scale, self._eps**0.4, 10 * self._eps * float(terms))
        return found._replace(step=found.step / self._scale)

    def undetermined(self) -> Mask:
        """Solving H y = H z recovers all of a random z but its part in the null space."""
        target = self._product(probe := np.random.default_rng(0).normal(size=len(self._scale)))
        found = self._iterate(
            target, self._eps**0.8, 10 * self._eps * float(np.linalg.norm(target))
        )
        return (np.abs(found.step - probe) > 1e-3) & found.is_accurate

    def _iterate(self, target: Vector, tolerance: float, noise: float) -> Direction:
        """Solve H y = `target`, to a relative `tolerance` or to the `noise` in the target."""
        solution = best = np.zeros_like(target)
        least = np.linalg.norm(target)
        goal, moves = (
            max(tolerance * least, noise),
            conjugate_gradients(self._product, target, self._eps),
        )
        try:
            for _ in range(self._most):
                if least <= goal:
                    return Direction(best)
                move, residual = next(moves)
                solution = solution + move.step
                if (length := np.linalg.norm(residual)) < least:
                    least, best = length, solution
        except NotPositive as end:
            if not end.curves_down and least <= noise / np.sqrt(self._eps):
                return Direction(best)
            return Direction(solution if solution.any() else end.move.step, end.move.step)
        return Direction(solution, is_accurate=False)


Curvature = DenseCurvature | IterativeCurvature


def dense_curvature(
    objective: SmoothFunction, at: Vector, block: slice | Mask = slice(None)
) -> DenseCurvature | None:
    """The Hessian in the entries `block`, the others held still, or None if it is not finite."""
    hessian = objective.hessian(at, block)
    if not np.isfinite(hessian).all():
        return None
    return DenseCurvature(
        (hessian + hessian.T) / 2, objective.eps, varies=not objective.is_quadratic
    )


def curvature_at(
    objective: SmoothFunction, at: Vector, block: slice | Mask = slice(None)
) -> Curvature | None:
    """The Hessian in the entries `block`, in whichever form suits their number."""
    if len(at[block]) <= FEW_PARAMETERS:
        return dense_curvature(objective, at, block)
    return IterativeCurvature(objective, at, block)
