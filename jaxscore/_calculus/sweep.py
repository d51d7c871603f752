"""The structured Laplacian of a planned function.

    Δf = Σ over steps g of  ⟨∂f/∂g, Σᵢ wᵢ D²g[Jᵢ, Jᵢ]⟩,

where Jᵢ is the derivative of the step's inputs along direction i. This is the forward Laplacian
recursion with its linear part transposed: the reverse pass for ∇f already yields every ∂f/∂g, so
only Jacobians travel forward, and only as far as the last curved step.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._types import Point, Scalar
from .blocks import sum_over_directions
from .elementwise import Curvatures, Elementwise
from .footprint import interior, working_size
from .jacobian import (
    Dense,
    Directions,
    Jacobian,
    Selection,
    Term,
    TooLarge,
    along_rows,
    product,
    scaled,
    total,
)
from .linear import broadcast, push_linear, push_tables
from .plan import Kind, Node, Plan
from .program import Slot, execute

# `jax.hessian` is a derivative of a derivative. The two passes see the same Jacobian, and the pair
# holds one object twice, except after a custom rule that may disagree with its function.
Sides = tuple[Jacobian, Jacobian]


def structured_derivatives(
    plan: Plan, x: Point, weights: Point | None
) -> tuple[Scalar, Point, Scalar]:
    """The value, the gradient and Σᵢ wᵢ ∂ᵢ²f."""
    sweep = _Sweep(plan, x)
    flat_weights = None if weights is None else weights.reshape(-1)
    try:
        identity = Selection(jnp.arange(x.size).reshape(x.shape), shared=True, in_order=True)
        directions = Directions(x.size, flat_weights, allowance=4 * working_size())
        laplacian = sweep.laplacian(Term(identity), directions)
    except TooLarge:

        def of_block(rows: Array, block_weights: Array | None) -> Scalar:
            seed = Term(Dense(rows, shared=True))
            return sweep.laplacian(seed, Directions(len(rows), block_weights))

        laplacian = sum_over_directions(
            of_block, sweep.grad, flat_weights, sweep.entries_per_direction()
        )
    return sweep.value, sweep.grad, laplacian


class _Sweep:
    """One forward and one reverse pass at a point, and then the Laplacian along any directions."""

    def __init__(self, plan: Plan, x: Point):
        self.plan, self.x = plan, x
        self.values = plan.program.initial_values(x)
        self.elementwise: dict[Node, Elementwise] = {}
        self.adjoints: dict[Slot, Array] = {}
        pullbacks = self._forward()
        self.value = jnp.asarray(self.values[plan.program.outputs[0]])
        self.adjoints[plan.program.outputs[0]] = jnp.ones_like(self.value)
        for node in reversed(plan.nodes):
            cotangents = pullbacks[node]([self.adjoints[slot] for slot in node.outputs])
            for slot, cotangent in zip(node.inputs, cotangents, strict=True):
                earlier = self.adjoints.get(slot)
                self.adjoints[slot] = cotangent if earlier is None else earlier + cotangent
        self.grad = self.adjoints.get(plan.program.inputs[0], jnp.zeros_like(x))

    def _forward(self) -> dict[Node, Callable[[list[Array]], Sequence[Array]]]:
        nodes, values, pullbacks = {node.step: node for node in self.plan.nodes}, self.values, {}
        for step in self.plan.program.steps:
            node = nodes.get(step)
            if node is None or node.outputs != step.outputs:
                execute(step, values)
            if node is None:
                continue
            primals = [values[slot] for slot in node.inputs]
            if node.kind is Kind.ELEMENTWISE:
                shape = self.plan.program.shape(node.outputs[0])
                local = self.elementwise[node] = Elementwise(node, values, shape)
                results, pullbacks[node] = [local.value], local.pull_back
            else:
                results, pullbacks[node] = jax.vjp(node.function(values), *primals)
            values.update(zip(node.outputs, results, strict=True))
        return pullbacks

    def entries_per_direction(self) -> float:
        program = self.plan.program
        inside = sum(self._interior(node) for node in self.plan.nodes)
        return inside + sum(map(program.size, self.plan.needed))

    def _interior(self, node: Node) -> float:
        return interior(self.plan.program, node.step, node.inputs)

    def laplacian(self, seed: Term, directions: Directions) -> Scalar:
        plan = self.plan
        jacobians: dict[Slot, Sides] = {plan.program.inputs[0]: _same((seed,))}
        wanted = {node: not plan.needed.isdisjoint(node.outputs) for node in plan.nodes}
        products_left = sum(wanted[node] and _is_matrix_product(node) for node in plan.nodes)
        shares: list[Array] = []
        for node in plan.nodes:
            if not node.curved and not wanted[node]:
                continue
            sides = [jacobians[slot] for slot in node.inputs]
            if node.kind is Kind.LINEAR:
                push = functools.partial(push_linear, node, self.values)
                left = max(products_left, 1)
                outputs = _on_both_sides(lambda js: push(js, directions, left), sides)  # noqa: B023
                products_left -= _is_matrix_product(node)
            else:
                visit = {
                    Kind.ELEMENTWISE: self._visit_elementwise,
                    Kind.BILINEAR: self._visit_bilinear,
                    Kind.OPAQUE: self._visit_opaque,
                }[node.kind]
                share, outputs = visit(node, sides, directions, wanted[node])
                shares += share
            jacobians.update(zip(node.outputs, outputs, strict=False))
        # Arrays of one shape are added before they are summed, which compiles to fewer kernels.
        shapes = dict.fromkeys(share.shape for share in shares)
        sums = (jnp.sum(total(s for s in shares if s.shape == shape)) for shape in shapes)
        return total(sums).astype(self.x.dtype) if shares else jnp.zeros((), self.x.dtype)

    def _visit_elementwise(
        self, node: Node, sides: list[Sides], directions: Directions, wanted: bool
    ) -> tuple[list[Array], list[Sides]]:
        local, shape = self.elementwise[node], self.elementwise[node].value.shape
        for position, slot in enumerate(node.inputs):
            old = self.values[slot].shape
            spread = functools.partial(broadcast, old=old, shape=shape, axes=range(len(old)))
            sides[position] = _on_both_sides(lambda js: [spread(js[0])], [sides[position]])[0]  # noqa: B023

        slopes, outer_slopes, shares = local.slopes, local.slopes, []
        if node.curved:
            outer_slopes, curvatures = local.curvatures(self.adjoints[node.outputs[0]])
            if not self.plan.gaps.isdisjoint(node.inputs):
                # The root of a padded zero has infinite slope, but x cannot move it. Reverse
                # mode discards such entries; multiplying them by a zero Jacobian would not.
                still = [directions.inner(*pair) == 0 for pair in sides]
                slopes = list(map(_finite_where, still, slopes))
                outer_slopes = list(map(_finite_where, still, outer_slopes))
                curvatures = {
                    (a, b): _finite_where(still[a] | still[b], curvature)
                    for (a, b), curvature in curvatures.items()
                }
            if all(inner is outer for inner, outer in sides):
                curvatures = _upper_triangle(curvatures)
            shares = [
                directions.inner(sides[a][0], sides[b][1], curvature)
                for (a, b), curvature in curvatures.items()
            ]
        if not wanted:
            return shares, []

        def push(jacobians: Sequence[Jacobian], slopes: Sequence[Array]) -> Jacobian:
            parts = (scaled(j, s, node.fixed) for j, s in zip(jacobians, slopes, strict=True))
            return directions.add(itertools.chain.from_iterable(parts), shape)

        if node.two_sided:
            inner, outer = zip(*sides, strict=True)
            return shares, [(push(inner, slopes), push(outer, outer_slopes))]
        return shares, _on_both_sides(lambda jacobians: [push(jacobians, slopes)], sides)

    def _visit_bilinear(
        self, node: Node, sides: list[Sides], directions: Directions, wanted: bool
    ) -> tuple[list[Array], list[Sides]]:
        (output,), (first, second) = node.outputs, node.step.inputs
        a, b = (sides[node.inputs.index(slot)] for slot in (first, second))
        (contracting, batch), adjoint = node.step.params["dimension_numbers"], self.adjoints[output]
        axes = (*batch[0], *contracting[0])
        aligned = axes == (*batch[1], *contracting[1]) == tuple(range(self.values[first].ndim))
        aligned = aligned and self.values[first].shape == self.values[second].shape

        def cross(left: Jacobian, right: Jacobian) -> Scalar:
            if aligned:
                coefficient = adjoint.reshape(adjoint.shape + (1,) * len(contracting[0]))
                products = directions.inner(left, right, coefficient)
                return jnp.sum(jnp.broadcast_to(products, self.values[first].shape))
            tables = map(directions.table, (left, right), (self.values[first], self.values[second]))
            directions.reserve(directions.count * adjoint.size, shared=False)
            return _weighted_sum(jax.vmap(node.step.run)(*tables)[0] * adjoint, directions)

        one_sided = a[0] is a[1] and b[0] is b[1]
        shares = [2 * cross(a[0], b[0])] if one_sided else [cross(a[0], b[1]), cross(a[1], b[0])]
        return shares, self._push_dense(node, sides, directions) if wanted else []

    def _visit_opaque(
        self, node: Node, sides: list[Sides], directions: Directions, wanted: bool
    ) -> tuple[list[Array], list[Sides]]:
        """Hessian-vector products of this step alone, which work for any primitive."""
        function, primals = node.function(self.values), tuple(self.values[s] for s in node.inputs)
        adjoints = [self.adjoints[slot] for slot in node.outputs]
        entries = self._interior(node) + sum(array.size for array in (*primals, *adjoints))
        directions.reserve(directions.count * entries, shared=False)

        def value_and_cotangents(*args: Array) -> Any:
            results, pull_back = jax.vjp(function, *args)
            return results, pull_back(adjoints)

        inner, outer = (list(map(directions.table, js, primals)) for js in zip(*sides, strict=True))
        tangents, products = jax.vmap(lambda *r: jax.jvp(value_and_cotangents, primals, r)[1])(
            *outer
        )
        shares = [
            _weighted_sum(jnp.real(rows * changes), directions)
            for rows, changes in zip(inner, products, strict=True)
        ]
        if all(left is right for left, right in sides):
            return shares, [_same(_dense(rows)) for rows in tangents]
        return shares, self._push_dense(node, sides, directions) if wanted else []

    def _push_dense(self, node: Node, sides: list[Sides], directions: Directions) -> list[Sides]:
        def push(jacobians: Sequence[Jacobian]) -> list[Jacobian]:
            size = sum(self.values[slot].size for slot in node.outputs)
            directions.reserve(directions.count * size, shared=False)
            tables = map(directions.table, jacobians, (self.values[s] for s in node.inputs))
            return list(map(_dense, push_tables(node, self.values, list(tables))))

        return _on_both_sides(push, sides)


def _upper_triangle(matrix: Curvatures) -> Curvatures:
    return {(a, b): m if a == b else m + matrix[b, a] for (a, b), m in matrix.items() if a <= b}


def _finite_where(condition: Array, array: Array) -> Array:
    return jnp.where(condition & ~jnp.isfinite(array), 0, array)


def _weighted_sum(rows: Array, directions: Directions) -> Scalar:
    weights = None if directions.weights is None else along_rows(directions.weights, rows.ndim)
    return jnp.sum(product(rows, weights))


def _is_matrix_product(node: Node) -> bool:
    return node.kind is Kind.LINEAR and node.step.name in ("dot_general", "conv_general_dilated")


def _dense(rows: Array) -> Jacobian:
    return (Term(Dense(rows, shared=False)),)


def _same(jacobian: Jacobian) -> Sides:
    return jacobian, jacobian


def _on_both_sides(
    push: Callable[[Sequence[Jacobian]], Sequence[Jacobian]], sides: Sequence[Sides]
) -> list[Sides]:
    inner, outer = zip(*sides, strict=True)
    if all(left is right for left, right in sides):
        return list(map(_same, push(inner)))
    return list(zip(push(inner), push(outer), strict=True))
