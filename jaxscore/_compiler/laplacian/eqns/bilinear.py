"""Equations of degree two in what depends on x: a matrix product, and a squared distance."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..jacobians.factored import Directions, Jacobian, Term, scaled
from ..jacobians.linear import push_linear, push_sum
from ..jacobians.moves import Bundle
from ..jacobians.slabs import cross_share
from .base import Linear, Request, is_one_sided


class Bilinear(Linear):
    """A product a · b, whose share is 2 Σᵢ wᵢ ⟨adjoint, aᵢ · bᵢ⟩ for the Jacobians aᵢ and bᵢ."""

    def shares(self, request: Request) -> list[Array]:
        node, directions = self.node, request.directions
        a, b = (request.sides[node.inputs.index(var)] for var in node.eqn.inputs)
        if is_one_sided([a, b]):
            return [2 * self._cross(a[0], b[0], directions)]
        return [self._cross(a[0], b[1], directions), self._cross(a[1], b[0], directions)]

    def _cross(self, left: Jacobian, right: Jacobian, directions: Directions) -> Array:
        node, (adjoint,) = self.node, self.adjoints
        operands = [self.values[var] for var in node.eqn.inputs]
        if not left or not right:
            return jnp.zeros((), adjoint.dtype)
        if self.sweep.plan.is_aligned(node):
            coefficient = adjoint.reshape(adjoint.shape + (1,) * (operands[0].ndim - adjoint.ndim))
            products = directions.inner(left, right, coefficient)
            return jnp.sum(jnp.broadcast_to(products, operands[0].shape))
        share = cross_share(node, self.values, adjoint, (left, right), directions)
        if share is not None:
            return share
        # The directions are one more axis to contract: one large product, for many small ones.
        first, second = map(directions.table, (left, right), operands)
        summed, batch = jax.tree.map(lambda a: a + 1, node.eqn.params["dimension_numbers"])
        numbers = tuple((0, *axes) for axes in summed), batch
        first = directions.weighted(first).astype(first.dtype)
        (products,) = node.eqn.run(first, second, dimension_numbers=numbers)
        return jnp.sum(products * adjoint)

    def push(self, jacobians: Sequence[Jacobian], request: Request) -> list[Jacobian]:
        """The product rule: a linear map of each operand, with the other held still."""
        node, terms = self.node, []
        for side, var in enumerate(node.eqn.inputs):
            jacobian = jacobians[node.inputs.index(var)]
            terms += push_linear(
                *node.linear_in([side], self.values), [jacobian], request.directions
            )[0]
        return [request.directions.add(terms, self.results[0].shape)]


class Distance(Linear):
    """A squared distance. If each uₐ's Jacobian has squared norm n, its own has 4n Σₐ uₐ²."""

    def shares(self, request: Request) -> list[Array]:
        ((inner, outer),), axes = request.sides, self.node.eqn.params["axes"]
        shape = self.primals[0].shape
        if request.directions.are_coordinates:
            width = math.prod(shape[axis] for axis in axes)
            return [2 * width * self._norm(inner, request.directions) * self.adjoints[0]]
        norms = jnp.broadcast_to(request.directions.inner(inner, outer), shape)
        return [2 * jnp.sum(norms, axes) * self.adjoints[0]]

    def push(self, jacobians: Sequence[Jacobian], request: Request) -> list[Jacobian]:
        (jacobian,), (u,), directions = jacobians, self.primals, request.directions
        of_squares = scaled(jacobian, 2 * u, fixed=False)
        terms = push_sum(of_squares, u, self.node.eqn.params["axes"], directions)
        if not directions.are_coordinates or not terms:
            return [terms]
        squares = 4 * self._norm(jacobian, directions) * self.results[0]
        return [(Term(Bundle(terms, shared=False, squares=squares), fixed=False),)]

    def _norm(self, jacobian: Jacobian, directions: Directions) -> Array:
        norms = jnp.broadcast_to(directions.inner(jacobian, jacobian), self.primals[0].shape)
        return norms[..., *[0] * len(self.node.eqn.params["axes"])].astype(self.results[0].dtype)
