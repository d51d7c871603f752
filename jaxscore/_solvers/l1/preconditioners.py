"""Positive definite stand-ins for a Hessian, which can be inverted on any subset of the entries.

Both describe the Hessian in the variables `scale * θ`, where its diagonal is near 1.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from jaxtyping import Float

from ..._core.types import Vector
from ..products import Mask, Operator, dense_matrix, equilibrate, fill_gaps, rescaled, row_norms

# Each eigenvector saves iterations, but costs time in every one of them, and memory (256 MB).
_MOST_RANK, _MOST_ENTRIES = 400, 2**25
# Lanczos's method has reached the bulk once this many steps in a row look alike.
_LANCZOS_BATCH = 8


class Bend(NamedTuple):
    """The Hessian diag(`diagonal`) − VVᵀ of a group penalty. No two `columns` of V overlap."""

    diagonal: Vector
    columns: scipy.sparse.csr_array

    def times(self, vector: Vector) -> Vector:
        return self.diagonal * vector - self.columns @ (vector @ self.columns)


class DensePreconditioner:
    """The whole Hessian, from one product for each entry, with its eigenvalues made positive."""

    def __init__(self, product: Operator, size: int, eps: float):
        self.hessian = dense_matrix(product, size)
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
        self._ridge = max(1e-2 * least, 100 * eps * self.top)
        self._matrix = vectors * values @ vectors.T
        self._factored: tuple[bytes, float] | None = None

    def times(self, vector: Vector) -> Vector:
        return np.einsum("ij,j", self._matrix, vector) + self._ridge * vector

    def solve(self, face: Mask, target: Vector, damping: float) -> Vector:
        """Invert the block `face`, with `damping` added to its diagonal. The rest is 0."""
        if self._factored != (wanted := (face.tobytes(), damping)):
            block = self._matrix[np.ix_(face, face)]
            block.flat[:: len(block) + 1] += self._ridge + damping
            self._factor, self._factored = np.linalg.cholesky(block), wanted
        solution = np.zeros_like(target)
        solution[face] = _solve_factored(self._factor, target[face])
        return solution

    def inverse_with(self, bend: Bend, face: Mask, damping: float) -> Operator:
        """Like `solve`, with `bend` added."""
        columns = bend.columns[face]
        block = self._matrix[np.ix_(face, face)] - (columns @ columns.T).toarray()
        block.flat[:: len(block) + 1] += self._ridge + damping + bend.diagonal[face]
        factor = np.linalg.cholesky(block)

        def solve(target: Vector) -> Vector:
            solution = np.zeros_like(target)
            solution[face] = _solve_factored(factor, target[face])
            return solution

        return solve


class LowRankPreconditioner:
    """I + WᵀW, where W holds the eigenvectors that stand out above the bulk of the spectrum.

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
        self._face, self._gram = np.zeros(size, bool), np.zeros((len(values), len(values)))
        self._damping: float | None = None

    def times(self, vector: Vector) -> Vector:
        return vector + _there_and_back(self._columns, vector)

    def solve(self, face: Mask, target: Vector, damping: float) -> Vector:
        """The same, by Woodbury's identity. Only the entries that changed cost anything."""
        if (changed := face != self._face).any() or damping != self._damping:
            rows = self._columns[changed]
            self._gram += np.einsum("ij,ik->jk", rows, np.where(face[changed, None], rows, -rows))
            core = self._gram + (1 + damping) * np.eye(len(self._gram))
            self._factor, self._face, self._damping = np.linalg.cholesky(core), face.copy(), damping
        target = np.where(face, target, 0)
        along = _solve_factored(self._factor, np.einsum("i,ij", target, self._columns))
        return np.where(face, target - np.einsum("ij,j", self._columns, along), 0) / (1 + damping)

    def inverse_with(self, bend: Bend, face: Mask, damping: float) -> Operator:
        """Like `solve`, with `bend` added. Sherman and Morrison's rule inverts each group."""
        inverse = face / (1 + damping + bend.diagonal)
        scaled = scipy.sparse.diags_array(inverse) @ bend.columns
        rest = 1 - (scaled * bend.columns).sum(0)

        def by_groups(targets: Float[np.ndarray, "free count"]) -> Float[np.ndarray, "free count"]:
            return inverse[:, None] * targets + scaled @ (scaled.T @ targets / rest[:, None])

        images = by_groups(self._columns)
        factor = np.linalg.cholesky(np.eye(images.shape[1]) + self._columns[face].T @ images[face])

        def solve(target: Vector) -> Vector:
            along = _solve_factored(factor, np.einsum("i,ij", target, images))
            return by_groups(target[:, None])[:, 0] - np.einsum("ij,j", images, along)

        return solve


Preconditioner = DensePreconditioner | LowRankPreconditioner


def _there_and_back(columns: Float[np.ndarray, "free rank"], vector: Vector) -> Vector:
    # Here and above, `einsum` keeps clear of BLAS, whose idle threads spin against XLA's.
    return np.einsum("ij,j", columns, np.einsum("i,ij", vector, columns))


def _solve_factored(lower: Float[np.ndarray, "n n"], target: Vector) -> Vector:
    if not len(target):
        return target
    solve = scipy.linalg.get_blas_funcs("trsv", (lower,))
    return solve(lower.T, solve(lower.T, target, trans=1))  # pyright: ignore[reportCallIssue]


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
