"""Gradients and Hessian-vector products for a solver that needs hundreds of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from .._types import Vector
from .objective import Iterate, Objective

# Up to this many parameters, leaner programs would not repay their compilation.
_FEW = 100
_FAR = 2.0**100


class Derivatives:
    """The objective's own program computes a gradient and a product together. These do one each."""

    def __init__(self, objective: Objective):
        self.objective, self._few = objective, len(objective.start) <= _FEW
        self._by_differences = objective.is_quadratic and objective.eps == np.finfo(float).eps

    def evaluate(self, at: Vector) -> Iterate:
        if self._few:
            return self.objective.evaluate(at)
        at = at.astype(self.objective.dtype)
        value, grad = self._value_and_grad(at)
        return Iterate(at.astype(float), float(value), np.asarray(grad, float))

    def product(self, iterate: Iterate, direction: Vector) -> Vector:
        """The Hessian at `iterate`, times `direction`."""
        # A float32 model has little range to spare.
        length = np.abs(direction).max() or 1
        at, unit = iterate.at, direction / length
        if self._few:
            return length * self.objective.hessian_product(at, slice(None), unit)
        if self._by_differences:
            # A quadratic's gradient changes by exactly the product, so one program does for both.
            # A long step leaves nothing to cancel, but the log-density may not be finite so far.
            if (far := self.evaluate(at + _FAR * unit)).is_finite():
                return length / _FAR * (far.grad - iterate.grad)
            self._by_differences = False
        dtype = self.objective.dtype
        return length * np.asarray(self._product(at.astype(dtype), unit.astype(dtype)), float)

    @functools.cached_property
    def _value_and_grad(self) -> Callable[..., Any]:
        def both(value: Any, at: Array) -> tuple[Array, Array]:
            return jax.value_and_grad(value)(at)

        return self.objective.compile_sum(both, self.objective.start)

    @functools.cached_property
    def _product(self) -> Callable[..., Any]:
        def product(value: Any, at: Array, direction: Array) -> Array:
            return jax.jvp(jax.grad(value), (at,), (direction,))[1]

        return self.objective.compile_sum(product, self.objective.start, self.objective.start)
