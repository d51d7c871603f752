"""An elementwise equation, whose derivatives are arrays shaped like its value."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...analyses.custom_rules import jvp
from ..jacobians.factored import Jacobian, scaled
from ..jacobians.moves import broadcast
from .base import Answer, Linear, Request, Sides, is_one_sided, on_both_sides

# A value, and its slope in each input.
FirstOrder = tuple[Array, Sequence[Array]]
Curvatures = dict[tuple[int, int], Array]

_NO_CURVATURE = {("mul", 0, 0), ("mul", 1, 1), ("div", 0, 0)}


class Elementwise(Linear):
    """An elementwise node, which changes only the scales of its inputs' Jacobians."""

    def evaluate(self) -> None:
        node = self.node
        self._shape = self.sweep.plan.program.shape(node.outputs[0])
        self._function = node.function(self.values)
        self._args = [jnp.broadcast_to(primal, self._shape) for primal in self.primals]
        # A branch that was not taken must drop an infinite adjoint, which a zero slope would not.
        # And a `custom_vjp` need not be linear in its adjoint.
        self._needs_adjoint = node.selects or node.reverse_only
        self._second = None
        if node.nonlinear and not self._needs_adjoint:
            self._second = self._second_order(None)
            value, self._slopes = self._second[0]
        else:
            value, self._slopes = self._first_order(None, *self._args)
        self.results = [value]

    def pull_back(self, adjoints: list[Array]) -> list[Array]:
        if self._needs_adjoint:
            cotangents = self._first_order(adjoints[0], *self._args)[1]
        else:
            cotangents = [adjoints[0].astype(slope.dtype) * slope for slope in self._slopes]
        return list(map(_sum_to_shape, cotangents, map(jnp.shape, self.primals)))

    def visit(self, request: Request) -> Answer:
        node, directions = self.node, request.directions
        sides = list(map(self._spread, request.sides, map(jnp.shape, self.primals)))
        slopes, outer_slopes, shares = self._slopes, self._slopes, []
        if node.nonlinear:
            slopes, outer_slopes, curvatures = self._derivatives()
            if not self.sweep.plan.gaps.isdisjoint(node.inputs):
                # The root of a padded zero has infinite slope, but x cannot move it. Reverse
                # mode discards such entries; multiplying them by a zero Jacobian would not.
                still = [directions.inner(*pair) == 0 for pair in sides]
                slopes = list(map(_finite_where, still, slopes))
                outer_slopes = list(map(_finite_where, still, outer_slopes))
                curvatures = {
                    (a, b): _finite_where(still[a] | still[b], curvature)
                    for (a, b), curvature in curvatures.items()
                }
            if is_one_sided(sides):
                curvatures = _upper_triangle(curvatures)
            shares = [
                directions.inner(sides[a][0], sides[b][1], curvature)
                for (a, b), curvature in curvatures.items()
                if request.counted and sides[a][0] and sides[b][1]
            ]
        if not any(request.wanted):
            return shares, []

        def push(jacobians: Sequence[Jacobian], slopes: Sequence[Array]) -> Jacobian:
            parts = (
                jacobian if var in node.added else scaled(jacobian, slope, node.fixed)
                for var, jacobian, slope in zip(node.inputs, jacobians, slopes, strict=True)
            )
            return directions.add(itertools.chain.from_iterable(parts), self._shape)

        if node.two_sided:
            inner, outer = zip(*sides, strict=True)
            return shares, [(push(inner, slopes), push(outer, outer_slopes))]
        return shares, on_both_sides(lambda jacobians: [push(jacobians, slopes)], sides)

    def _spread(self, sides: Sides, old: tuple[int, ...]) -> Sides:
        def spread(jacobians: Sequence[Jacobian]) -> list[Jacobian]:
            return [broadcast(jacobians[0], old, self._shape, range(len(old)))]

        return on_both_sides(spread, [sides])[0]

    def _derivatives(self) -> tuple[Sequence[Array], Sequence[Array], Curvatures]:
        """The slopes that each pass sees, and the adjoint times each second derivative."""
        (adjoint,), slopes = self.adjoints, self._slopes
        if self.node.reverse_only:
            ones = jnp.ones_like(adjoint)
            slopes = jax.jvp(lambda a: self._first_order(a, *self._args)[1], [adjoint], [ones])[1]
        if self._second is None:
            return slopes, *self._second_order(adjoint)[1:]
        _, outer_slopes, curvatures = self._second
        return slopes, outer_slopes, {pair: adjoint * each for pair, each in curvatures.items()}

    def _first_order(self, adjoint: Array | None, *args: Array) -> FirstOrder:
        (value,), pull_back = jax.vjp(self._function, *args)
        return value, pull_back([jnp.ones_like(value) if adjoint is None else adjoint])

    def _second_order(
        self, adjoint: Array | None
    ) -> tuple[FirstOrder, Sequence[Array], Curvatures]:
        """Forward over reverse, as in `jax.hessian`, so that both meet the same singularities."""
        first, slopes, curvatures = None, [], {}
        for b, arg in enumerate(self._args):

            def first_order(arg: Array, b: int = b) -> FirstOrder:
                return self._first_order(adjoint, *self._args[:b], arg, *self._args[b + 1 :])

            ones = jnp.ones_like(arg)
            first, (slope, changes) = jvp(first_order, [arg], [ones], self.node.reverse_only)
            slopes.append(slope)
            for a, change in enumerate(changes):
                if len(changes) == 1 or (self.node.eqn.name, a, b) not in _NO_CURVATURE:
                    curvatures[a, b] = change
        assert first is not None
        return first, slopes, curvatures


def _upper_triangle(matrix: Curvatures) -> Curvatures:
    return {(a, b): m if a == b else m + matrix[b, a] for (a, b), m in matrix.items() if a <= b}


def _finite_where(condition: Array, array: Array) -> Array:
    return jnp.where(condition & ~jnp.isfinite(array), 0, array)


def _sum_to_shape(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    axes = [axis for axis in range(array.ndim) if not shape or shape[axis] != array.shape[axis]]
    return jnp.sum(array, axes).reshape(shape)
