"""The derivatives of an elementwise step, which are arrays shaped like its value."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._tracing.program import Values
from .plan import Node

# A value, and its slope in each input.
FirstOrder = tuple[Array, Sequence[Array]]
Curvatures = dict[tuple[int, int], Array]

_NO_CURVATURE = {("mul", 0, 0), ("mul", 1, 1), ("div", 0, 0)}


class Elementwise:
    """`value`, and one of `slopes` for each input that carries derivatives."""

    def __init__(self, node: Node, values: Values, shape: tuple[int, ...]):
        self._node = node
        self._function = node.function(values)
        self._shapes = [values[slot].shape for slot in node.inputs]
        self._args = [jnp.broadcast_to(values[slot], shape) for slot in node.inputs]
        self._second = None
        if node.curved and not node.selects:
            self._second = self._second_order(None)
            self.value, self.slopes = self._second[0]
        else:
            self.value, self.slopes = self._first_order(None, *self._args)

    def pull_back(self, adjoints: list[Array]) -> list[Array]:
        # A branch that was not taken must drop an infinite adjoint, which a zero slope would not.
        if self._node.selects:
            cotangents = self._first_order(adjoints[0], *self._args)[1]
        else:
            cotangents = [adjoints[0].astype(slope.dtype) * slope for slope in self.slopes]
        return list(map(_sum_to_shape, cotangents, self._shapes))

    def curvatures(self, adjoint: Array) -> tuple[Sequence[Array], Curvatures]:
        """The slopes of the value itself, and the adjoint times each second derivative."""
        if self._second is None:
            return self._second_order(adjoint)[1:]
        _, slopes, curvatures = self._second
        return slopes, {pair: adjoint * curvature for pair, curvature in curvatures.items()}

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

            first, (slope, changes) = jax.jvp(first_order, (arg,), (jnp.ones_like(arg),))
            slopes.append(slope)
            for a, change in enumerate(changes):
                if len(changes) == 1 or (self._node.step.name, a, b) not in _NO_CURVATURE:
                    curvatures[a, b] = change
        assert first is not None
        return first, slopes, curvatures


def _sum_to_shape(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    axes = [axis for axis in range(array.ndim) if not shape or shape[axis] != array.shape[axis]]
    return jnp.sum(array, axes).reshape(shape)
