"""A matrix product of two values that both depend on x."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..jacobians.factored import Directions, Jacobian
from ..jacobians.linear import push_linear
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
