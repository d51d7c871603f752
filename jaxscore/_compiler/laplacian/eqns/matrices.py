"""Log-determinants and Cholesky factors of a matrix that depends on x."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...._core.precision import full_precision
from ..jacobians.factored import Directions, Jacobian, Outer, product, scaled
from ..jacobians.linear import push_sum
from ..jacobians.slabs import gather_slabs, weighted_rows
from .base import Answer, Linear, Request, per_point, same

Matrices = Float[Array, "*batch n n"]


class LogDeterminant(Linear):
    """log|det A|, which with B = A⁻¹ has the slope tr(BȦ) and the curvature −tr(BȦBȦ)."""

    def evaluate(self) -> None:
        self.results = self.node.function(self.values)(*self.primals)
        self._inverse = _inverse(self.primals[0])

    def pull_back(self, adjoints: list[Array]) -> Sequence[Array]:
        return [adjoints[0][..., None, None] * self._inverse.mT]

    def visit(self, request: Request) -> Answer:
        self._slopes: dict[Jacobian, Array] = {}  # tr(BȦ), where the share has found it.
        return super().visit(request)

    def shares(self, request: Request) -> list[Array]:
        ((inner, outer),), directions = request.sides, request.directions
        return [-self.adjoints[0] * self._trace_of_product(inner, outer, directions)]

    def _trace_of_product(self, left: Jacobian, right: Jacobian, directions: Directions) -> Array:
        """Σᵢ wᵢ tr(B leftᵢ B rightᵢ), for each matrix."""
        inverse, (matrix,) = self._inverse, self.primals
        by_axis, rest = gather_slabs(left, matrix)
        if left is right and len(by_axis) == 1 and min(by_axis) >= matrix.ndim - 2:
            # Each coordinate moves one row or column, so Ȧ has rank 1 and tr(BȦBȦ) = tr(BȦ)².
            ((axis, (rows, _)),) = by_axis.items()
            traces = jnp.sum(rows * inverse.mT, -1 if axis == matrix.ndim - 2 else -2)
            own = jnp.sum(weighted_rows(traces, matrix.ndim - 2, directions) * traces, (0, -1))
            if not rest:
                return own
            if outer := _outer_form(rest, matrix, axis):
                added, slopes = _of_pooled(outer, rows, inverse, directions)
                self._slopes[left] = slopes + jnp.moveaxis(traces, -1, 0).reshape(slopes.shape)
                return own + added
        directions.reserve(directions.count * matrix.size, shared=False)
        relative = {}
        for jacobian in dict.fromkeys([left, right]):
            table = directions.table(jacobian, matrix)
            relative[jacobian] = jnp.einsum("d...ij,...jk->...dik", table, inverse)
            self._slopes[jacobian] = jnp.moveaxis(jnp.trace(relative[jacobian], 0, -2, -1), -1, 0)
        first, second = relative[left], relative[right]
        traces = _trace_of_square(first) if left is right else _traces(first, second)
        return jnp.sum(product(traces, directions.weights), -1)

    def push(self, jacobians: Sequence[Jacobian], request: Request) -> list[Jacobian]:
        (jacobian,), axes = jacobians, (self._inverse.ndim - 2, self._inverse.ndim - 1)
        if jacobian in self._slopes:
            return [per_point(self._slopes[jacobian])]
        slopes = scaled(jacobian, self._inverse.mT, fixed=False)
        return [push_sum(slopes, self.primals[0], axes, request.directions)]


def _outer_form(jacobian: Jacobian, matrix: Matrices, axis: int) -> Outer | None:
    """That of a lone table, if it has one along `axis` with no more features than entries."""
    term, *others = jacobian
    outer = getattr(term.basis, "outer", None)
    if others or term.scale is not None or not outer or term.basis.shape != matrix.shape:
        return None
    return outer if outer.axis == axis and len(outer.left) <= matrix.shape[-1] ** 2 else None


def _of_pooled(
    outer: Outer, own: Array, inverse: Matrices, directions: Directions
) -> tuple[Float[Array, "*batch"], Float[Array, "directions *batch"]]:
    """What Σₕ pₕuₕvₕᵀ adds to Σ w tr(BȦBȦ) and to tr(BȦ), beside each row's `own` change.

    Its square needs only the matrix of vₕᵀBuₖ, since each feature's term has rank 1.
    """
    pooled, left, right, axis = outer
    if axis == inverse.ndim - 1:
        own, right, inverse = own.mT, right.mT, inverse.mT
    weighted, before = directions.weighted(pooled), jnp.moveaxis(right[..., 0, :], 0, -2) @ inverse
    core, after = before @ left.T, jnp.einsum("f...jm,...mh->...jfh", own, inverse @ left.T)
    crossed = after * before.mT[..., None, :] * weighted.reshape(after.shape[-3:])
    squares = jnp.sum(weighted.T @ pooled * core * core.mT, (-2, -1))
    slopes = jnp.einsum("dh,...h->d...", pooled, jnp.sum(before * left, -1))
    return squares + 2 * jnp.sum(crossed, (-3, -2, -1)), slopes


# JAX's own derivatives of these two take several more solves, and transposed copies.
@jax.custom_jvp
def _inverse(matrix: Matrices) -> Matrices:
    return jnp.linalg.inv(matrix)


@_inverse.defjvp
@full_precision()
def _(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[Matrices, Matrices]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


def _traces(first: Array, second: Array) -> Float[Array, "*batch directions"]:
    return jnp.sum(first * second.mT, (-2, -1))


_trace_of_square = jax.custom_jvp(lambda table: _traces(table, table))
_trace_of_square.defjvps(lambda change, _, table: 2 * _traces(change, table))


class Cholesky(Linear):
    """A Cholesky factor L. With S = L⁻¹ȦL⁻ᵀ, M = half(S): L̇ = LM, L̈ = L(MM − half(MS + SMᵀ))."""

    def visit(self, request: Request) -> Answer:
        directions, factor = request.directions, jnp.tril(self.results[0])
        directions.reserve(3 * directions.count * factor.size, shared=False)
        identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
        inverse = jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)
        half = jnp.tril(1 - identity / 2)
        (inner,), (outer,) = self.tables(request)
        first = inverse @ inner @ inverse.mT
        second = first if inner is outer else inverse @ outer @ inverse.mT

        adjoint, change = factor.mT @ self.adjoints[0], half * second
        lower = half * adjoint
        curvature = half * (change.mT @ adjoint) - change.mT @ lower - lower @ change
        sides = per_point(factor @ (half * first)), per_point(factor @ change)
        shares = [directions.sum_rows(first * curvature)]
        return shares, [same(sides[0]) if inner is outer else sides]
