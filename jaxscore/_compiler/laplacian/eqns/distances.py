"""A squared distance Σₐ uₐ², where each uₐ moves alike along a coordinate of its own."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from ..jacobians.factored import Directions, Jacobian, Term, scaled
from ..jacobians.linear import push_sum
from ..jacobians.moves import Bundle
from .base import Linear, Request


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
