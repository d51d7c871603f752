"""The structured Laplacian of a planned function.

    Δf = Σ over steps g of  ⟨∂f/∂g, Σᵢ wᵢ D²g[Jᵢ, Jᵢ]⟩,

where Jᵢ is the derivative of the step's inputs along direction i. This is the forward Laplacian
recursion with its linear part transposed: the reverse pass for ∇f already yields every ∂f/∂g, so
only Jacobians travel forward, and only as far as the last curved step.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._tracing.footprint import interior
from .._tracing.program import Slot, execute
from .._types import Point, Scalar
from .elementwise import Curvatures, Elementwise
from .jacobians.factored import (
    Dense,
    Directions,
    Jacobian,
    Term,
    along_rows,
    product,
    scaled,
    total,
)
from .jacobians.linear import push_linear
from .jacobians.moves import broadcast
from .jacobians.slabs import cross_share
from .plan import Kind, Node, Plan

# `jax.hessian` is a derivative of a derivative. The two passes see the same Jacobian, and the pair
# holds one object twice, except after a custom rule that may disagree with its function.
Sides = tuple[Jacobian, Jacobian]


class Sweep:
    """One forward and one reverse pass at a point, and then the Laplacian along any directions."""

    def __init__(self, plan: Plan, x: Point):
        self.plan, self.x = plan, x
        self.values = plan.program.initial_values(x)
        self.elementwise: dict[Node, Elementwise] = {}
        self._pullbacks = self._forward()
        (self.point,), (output,) = plan.program.inputs, plan.program.outputs
        self.value = jnp.asarray(self.values[output])
        self.adjoints = self.pull_back({output: jnp.ones_like(self.value)})
        self.grad = self.adjoints.get(self.point, jnp.zeros_like(x))

    def pull_back(self, cotangents: Mapping[Slot, Array]) -> dict[Slot, Array]:
        """The gradient of Σ ⟨cotangent, its value⟩ in every value that it depends on."""
        adjoints = dict(cotangents)
        for node in reversed(self.plan.nodes):
            if adjoints.keys().isdisjoint(node.outputs):
                continue
            given = [
                adjoints[s] if s in adjoints else jnp.zeros_like(self.values[s])
                for s in node.outputs
            ]
            for slot, cotangent in zip(node.inputs, self._pullbacks[node](given), strict=True):
                adjoints[slot] = adjoints[slot] + cotangent if slot in adjoints else cotangent
        return adjoints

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

    def entries_per_direction(self, counted: Collection[Node], given: Collection[Slot]) -> float:
        needed = self.plan.needed(counted, given)
        inside = sum(self._interior(n) for n in self.plan.nodes if needed.issuperset(n.inputs))
        return inside + sum(map(self.plan.program.size, needed))

    def _interior(self, node: Node) -> float:
        return interior(self.plan.program, node.step, node.inputs)

    def shares(
        self, counted: Collection[Node], seeds: Mapping[Slot, Sides], directions: Directions
    ) -> Iterator[tuple[Node, list[Array]]]:
        """Each counted node, with arrays that sum to its share of the Laplacian.

        `seeds` gives the Jacobian of x, and of any value that is to be treated as an input too.
        """
        plan, jacobians = self.plan, dict(seeds)
        needed = plan.needed(counted, seeds).difference(seeds)
        wanted = {node: not needed.isdisjoint(node.outputs) for node in plan.nodes}
        products_left = sum(wanted[node] and _is_matrix_product(node) for node in plan.nodes)
        for node in plan.nodes:
            if node not in counted and not wanted[node]:
                continue
            sides = [jacobians[slot] for slot in node.inputs]
            if not any(map(any, sides)):
                share, outputs = [], [same(())] * len(node.outputs)
            elif node.kind is Kind.LINEAR:
                share, outputs = [], self._push(node, sides, directions, max(products_left, 1))
                products_left -= _is_matrix_product(node)
            elif node.kind is Kind.ELEMENTWISE:
                visit = self._visit_elementwise
                share, outputs = visit(node, sides, directions, node in counted, wanted[node])
            elif node not in counted:
                carry = self._push_product if node.kind is Kind.BILINEAR else self._push
                share, outputs = [], carry(node, sides, directions)
            else:
                visit = self._visit_bilinear if node.kind is Kind.BILINEAR else self._visit_opaque
                share, outputs = visit(node, sides, directions, wanted[node])
            for slot, pair in zip(node.outputs, outputs, strict=False):
                jacobians.setdefault(slot, pair)
            if node in counted:
                yield node, share

    def add_up(self, shares: Iterable[tuple[Node, list[Array]]]) -> Scalar:
        arrays = [array for _, share in shares for array in share]
        # Arrays of one shape are added before they are summed, which compiles to fewer kernels.
        shapes = dict.fromkeys(array.shape for array in arrays)
        sums = (jnp.sum(total(a for a in arrays if a.shape == shape)) for shape in shapes)
        return total(sums).astype(self.x.dtype) if arrays else jnp.zeros((), self.x.dtype)

    def _visit_elementwise(
        self, node: Node, sides: list[Sides], directions: Directions, counted: bool, wanted: bool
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
                if counted and sides[a][0] and sides[b][1]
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
        (contracting, _), adjoint = node.step.params["dimension_numbers"], self.adjoints[output]

        def cross(left: Jacobian, right: Jacobian) -> Scalar:
            if not left or not right:
                return jnp.zeros((), adjoint.dtype)
            if self.plan.is_aligned(node):
                coefficient = adjoint.reshape(adjoint.shape + (1,) * len(contracting[0]))
                products = directions.inner(left, right, coefficient)
                return jnp.sum(jnp.broadcast_to(products, self.values[first].shape))
            share = cross_share(node, self.values, adjoint, (left, right), directions)
            if share is not None:
                return share
            tables = map(directions.table, (left, right), (self.values[first], self.values[second]))
            directions.reserve(directions.count * adjoint.size, shared=False)
            return _weighted_sum(jax.vmap(node.step.run)(*tables)[0] * adjoint, directions)

        one_sided = a[0] is a[1] and b[0] is b[1]
        shares = [2 * cross(a[0], b[0])] if one_sided else [cross(a[0], b[1]), cross(a[1], b[0])]
        return shares, self._push_product(node, sides, directions) if wanted else []

    def _push_product(self, node: Node, sides: list[Sides], directions: Directions) -> list[Sides]:
        """The product rule: a linear map of each operand, with the other held still."""

        def push(jacobians: Sequence[Jacobian]) -> list[Jacobian]:
            terms: list[Term] = []
            for side, slot in enumerate(node.step.inputs):
                # Fresh slots keep the operands apart when they are one value.
                step = node.step.replace(inputs=(-1, -2))
                values = {-1 - i: self.values[old] for i, old in enumerate(node.step.inputs)}
                values[node.outputs[0]] = result
                linear = dataclasses.replace(node, step=step, inputs=(step.inputs[side],))
                jacobian = jacobians[node.inputs.index(slot)]
                terms += push_linear(linear, values, [jacobian], directions, 1)[0]
            return [directions.add(terms, result.shape)]

        result = self.values[node.outputs[0]]
        return _on_both_sides(push, sides)

    def _visit_opaque(
        self, node: Node, sides: list[Sides], directions: Directions, wanted: bool
    ) -> tuple[list[Array], list[Sides]]:
        """Hessian-vector products of this step alone, which work for any primitive."""
        function, primals = node.function(self.values), tuple(self.values[s] for s in node.inputs)
        adjoints = [self.adjoints[slot] for slot in node.outputs]
        entries = self._interior(node) + sum(array.size for array in (*primals, *adjoints))
        directions.reserve(directions.count * entries, shared=False)

        def value_and_cotangents(*args: Array) -> tuple[list[Array], Sequence[Array]]:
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
            return shares, [same((Term(Dense(rows, shared=False)),)) for rows in tangents]
        return shares, self._push(node, sides, directions) if wanted else []

    def _push(
        self, node: Node, sides: list[Sides], directions: Directions, products_left: int = 1
    ) -> list[Sides]:
        def push(jacobians: Sequence[Jacobian]) -> list[Jacobian]:
            return push_linear(node, self.values, jacobians, directions, products_left)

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


def same(jacobian: Jacobian) -> Sides:
    return jacobian, jacobian


def _on_both_sides(
    push: Callable[[Sequence[Jacobian]], Sequence[Jacobian]], sides: Sequence[Sides]
) -> list[Sides]:
    inner, outer = zip(*sides, strict=True)
    if all(left is right for left, right in sides):
        return list(map(same, push(inner)))
    return list(zip(push(inner), push(outer), strict=True))
