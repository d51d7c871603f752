"""Positive definite approximations to a Hessian, which can be inverted on any active set."""

import abc

import numpy as np
import scipy.linalg
from jaxtyping import Float

from ..._core.types import Vector
from ..products import Mask, Matrix, Operator, equilibrate, fill_gaps, rescaled, row_norms
from .groups import PenaltyHessian

# Each eigenvector saves iterations, but costs time in every one of them, and memory (256 MB).
_MOST_RANK, _MOST_ENTRIES = 400, 2**25
# Lanczos's method has reached the bulk once this many steps in a row look alike.
_LANCZOS_BATCH = 8


class Preconditioner(abc.ABC):
    """It is for the variables `scale * θ`, in which its largest eigenvalue is about `top`."""

    scale: Vector
    top: float
    _factored: tuple[bytes, float] | None = None

    @abc.abstractmethod
    def times(self, vector: Vector) -> Vector: ...

    @abc.abstractmethod
    def _factor(self, active: Mask, damping: float, added: PenaltyHessian | None) -> Operator:
        """The inverse of a block, for vectors with only the block's entries."""

    def inverse(
        self, active: Mask, damping: float, added: PenaltyHessian | None = None
    ) -> Operator:
        """The inverse of the `active` block, plus `damping` and `added`. The rest is 0."""
        if added or self._factored != (active.tobytes(), damping):
            added = added and PenaltyHessian(added.diagonal[active], added.columns[active])
            self._solve = self._factor(active, damping, added)
            self._factored = None if added else (active.tobytes(), damping)
        of_block = self._solve

        def solve(target: Vector) -> Vector:
            solution = np.zeros(len(target))
            solution[active] = of_block(target[active])
            return solution

        return solve


class DensePreconditioner(Preconditioner):
    """The whole Hessian, from one product for each entry, with its eigenvalues made positive."""

    def __init__(self, product: Operator, size: int, eps: float):
        columns = np.stack([product(unit) for unit in np.eye(size)])
        self.hessian = (columns + columns.T) / 2
        self.scale = fill_gaps(np.sqrt(np.abs(np.diagonal(self.hessian))), eps)
        for _ in range(8):
            # Away from a minimum the diagonal may be far smaller than the rest of its row.
            largest = np.abs(self.hessian / self.scale).max(1) / self.scale
            self.scale = self.scale * np.sqrt(np.maximum(largest, 1))
        values, vectors = np.linalg.eigh(self.hessian / self.scale / self.scale[:, None])
        values = np.abs(values)
        self.top = max(values.max(), 1.0)
        # The ridge makes a singular matrix invertible. The larger it is, the less rounding
        # upsets the balance between redundant parameters.
        least = values[values > 1e3 * eps * self.top].min(initial=1)
        self._matrix = vectors * (values + max(1e-2 * least, 100 * eps * self.top)) @ vectors.T

    def times(self, vector: Vector) -> Vector:
        return self._matrix @ vector

    def _factor(self, active: Mask, damping: float, added: PenaltyHessian | None) -> Operator:
        block = self._matrix[active][:, active]
        if added:
            block += np.diag(added.diagonal) - (added.columns @ added.columns.T).toarray()
        return _cholesky_inverse(block, damping)


class LowRankPreconditioner(Preconditioner):
    """I + WWᵀ, where W holds the eigenvectors that stand out above the bulk of the spectrum.

    Variables that are correlated, or not centred, give a few such directions. They would
    otherwise be rediscovered by every run of conjugate gradients along the path.
    """

    def __init__(self, product: Operator, size: int, eps: float):
        scale = equilibrate(product, size, eps)
        even = rescaled(product, scale)
        values, vectors, bulk = _outliers(even, size, eps)
        columns = vectors.T * np.sqrt(values - bulk)
        # What the outliers leave is nearly diagonal, so its row norms are a better scale.
        rest = row_norms(lambda v: even(v) - _there_and_back(columns, v), size, 0)
        rest = np.clip(rest, bulk / 10, bulk * 10)
        self.scale = scale * np.sqrt(rest)
        self._columns = np.ascontiguousarray(columns / np.sqrt(rest)[:, None])
        self.top = 1 + float(np.sum(self._columns**2, 0).max(initial=0))
        self._active, self._gram = np.zeros(size, bool), np.zeros((len(values),) * 2)

    def times(self, vector: Vector) -> Vector:
        return vector + _there_and_back(self._columns, vector)

    def _factor(self, active: Mask, damping: float, added: PenaltyHessian | None) -> Operator:
        """Woodbury's identity, around Sherman and Morrison's for each group."""
        unit = (1 + damping + (added.diagonal if added else np.zeros(active.sum()))) ** -0.5
        columns = self._columns[active]
        if added:  # In these units, the inverse without the columns is I + UUᵀ.
            radial, scaled = added.columns.T * unit, columns * unit[:, None]
            radial = radial * (1 - radial.power(2).sum(1))[:, None] ** -0.5
            gram = scaled.T @ scaled + (overlaps := radial @ scaled).T @ overlaps
            within_groups = lambda vector: vector + radial @ vector @ radial  # noqa: E731
        else:  # One active set is nearly the last.
            changed = active != self._active
            signs, moved = np.where(active, 1, -1)[changed], self._columns[changed]
            self._active, self._gram = active, self._gram + moved.T * signs @ moved
            gram, within_groups = self._gram / (1 + damping), np.asarray
        core = _cholesky_inverse(gram, 1)

        def solve(target: Vector) -> Vector:
            found = within_groups(unit * target)
            return unit * (found - within_groups(unit * (columns @ core(unit * found @ columns))))

        return solve


def _there_and_back(columns: Float[np.ndarray, "free rank"], vector: Vector) -> Vector:
    return columns @ (vector @ columns)


def _cholesky_inverse(matrix: Matrix, shift: float) -> Operator:
    """The inverse of `matrix` + `shift` I."""
    matrix.flat[:: len(matrix) + 1] += shift
    upper = np.linalg.cholesky(matrix).T
    solve = scipy.linalg.get_blas_funcs("trsv", (upper,))
    return lambda v: solve(upper, solve(upper, v, trans=1)) if len(v) else v  # pyright: ignore[reportCallIssue]


def _outliers(
    product: Operator, size: int, eps: float
) -> tuple[Float[np.ndarray, " rank"], Float[np.ndarray, "rank free"], float]:
    """The large eigenvalues, their vectors and the level of the rest, by Lanczos's method."""
    rng = np.random.default_rng(1)
    most = max(min(_MOST_RANK, size // 2, _MOST_ENTRIES // size), 1)
    basis, diagonal, beside = np.empty((most, size)), [], []

    def remainder(vector: Vector) -> Vector:
        return vector - _there_and_back(basis[: len(diagonal)].T, vector)

    # A start in the Hessian's range keeps the symmetries of a redundant parameterisation.
    vector, top = product(rng.normal(size=size)), 0.0
    while len(diagonal) < most and (length := np.linalg.norm(vector)) > np.sqrt(eps) * top:
        count = len(diagonal)
        basis[count] = vector / length
        vector = product(basis[count])
        diagonal.append(basis[count] @ vector)
        beside.append(length)
        top = max(top, np.linalg.norm(vector))
        vector = vector - diagonal[-1] * basis[count] - (length * basis[count - 1] if count else 0)
        vector = remainder(vector)
        if len(diagonal) % _LANCZOS_BATCH == 0:
            recent = np.abs(diagonal[-_LANCZOS_BATCH:])
            if recent.max() < 3 * recent.min():
                probe = remainder(rng.normal(size=size))
                if recent.max() < 6 * abs(probe @ product(probe)) / (probe @ probe):
                    break
    if not diagonal:
        return np.zeros(0), basis[:0], 1.0
    values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside[1:])
    values = np.abs(values)
    bulk = max(float(np.median(np.abs(diagonal[-_LANCZOS_BATCH:]))), np.sqrt(eps) * top)
    kept = values > 2 * bulk
    return values[kept], vectors[:, kept].T @ basis[: len(diagonal)], bulk
