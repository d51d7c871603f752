"""The mean score as a function of the vector of free parameters, at the best precision it allows."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._calculus import (
    coarsest_resolution,
    compile_for,
    even_split,
    full_precision,
    polynomial_degree,
    scalar_valued,
    trace,
    working_size,
)
from .._types import Scalar
from .chunks import Chunks
from .parameters import Parameters, Vector
from .rows import Rows
from .scoring import Scorer, row_key


class FitWarning(UserWarning):
    """A fit finished, but there is reason to doubt part of its result."""


def warn(message: str) -> None:
    warnings.warn(message, FitWarning, stacklevel=2)


@dataclasses.dataclass(frozen=True)
class Problem:
    """What is to be minimised, before any choice of solver or precision."""

    scorer: Scorer
    parameters: Parameters
    rows: Rows
    held_out: Rows | None
    key: Any
    penalty: Callable[[PyTree], Any] | None

    def penalty_of(self, params: PyTree) -> Any:
        with full_precision():
            return 0 if self.penalty is None else scalar_valued(self.penalty, "`penalty`")(params)


class Iterate(NamedTuple):
    at: Vector
    value: float
    grad: Vector

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.grad).all())


class Objective:
    """Derivatives for the solvers, NumPy in and out. `eps` is the precision of their arithmetic."""

    def __init__(self, problem: Problem, dtype: Any):
        self.problem, self.dtype = problem, dtype
        self.rows, self.held_out = _on_device((problem.rows, problem.held_out), dtype)
        self.start = problem.parameters.start.astype(dtype)

        def of_first_row(vector: Array) -> tuple[Scalar, Any]:
            params, (x, covariates, _) = self.params(vector), self.rows.take(0)
            score = problem.scorer.of_row(params, x, covariates, problem.key)
            return score, jnp.asarray(problem.penalty_of(params))

        program = trace(of_first_row, self.start)
        self.is_quadratic = max(polynomial_degree(program, [1])) <= 2
        self.eps = coarsest_resolution(program)

    def params(self, vector: Any) -> PyTree:
        parameters = self.problem.parameters
        return parameters.combine(parameters.unravel(jnp.asarray(vector, self.dtype)))

    def value(self, vector: Float[Array, " free"]) -> Scalar:
        """The objective, for tracing."""
        params, problem = self.params(vector), self.problem
        total = problem.scorer.mean(params, self.rows, problem.key) + problem.penalty_of(params)
        return total.astype(self.dtype)

    def evaluate(self, at: Vector) -> Iterate:
        at = at.astype(self.dtype).astype(float)
        value, grad = self._second_order(at, np.zeros_like(at))[0]
        return Iterate(at, float(value), np.asarray(grad, float))

    def hessian_product(self, at: Vector, direction: Vector) -> Vector:
        return np.asarray(self._second_order(at, direction)[1][1], float)

    def hessian(self, at: Vector, block: slice = slice(None)) -> Float[np.ndarray, "block block"]:
        units = np.eye(len(at))[block]
        columns = np.stack([self.hessian_product(at, unit)[block] for unit in units])
        return (columns + columns.T) / 2

    @functools.cached_property
    def _second_order(self) -> Callable[[Vector, Vector], Any]:
        # One program serves values, gradients and Hessians, since compiling outweighs running.
        def derivatives(at: Array, direction: Array) -> Any:
            return jax.jvp(jax.value_and_grad(self.value), (at,), (direction,))

        compiled = compile_for(derivatives, self.start, self.start)
        return lambda *vectors: compiled(*(vector.astype(self.dtype) for vector in vectors))

    def held_out_score(self, at: Vector) -> float:
        return float(self._held_out_score(at.astype(self.dtype)))

    @functools.cached_property
    def _held_out_score(self) -> Callable[[Vector], Scalar]:
        scorer, rows, key = self.problem.scorer, self.held_out, self.problem.key
        return compile_for(lambda at: scorer.mean(self.params(at), rows, key), self.start)

    def row_gradients(self, at: Vector) -> Iterator[tuple[slice, Float[np.ndarray, "rows free"]]]:
        """The gradient of each row's score, a block of rows at a time."""
        problem, length = self.problem, self.rows.size
        _, size = even_split(length, working_size() / len(at))

        def of_block(vector: Array, start: Array) -> Array:
            def of_row(row: Any, number: Array) -> Array:
                key = row_key(problem.key, start + number)
                return jax.grad(lambda v: problem.scorer.of_row(self.params(v), *row, key))(vector)

            rows = self.rows.data, self.rows.covariates
            block = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size), rows)
            with full_precision():
                return Chunks(of_row, block).map()

        compiled = compile_for(of_block, self.start, np.int32(0))
        for first in range(0, length, size):
            start = min(first, length - size)
            grads = np.asarray(compiled(at.astype(self.dtype), np.int32(start)), float)
            yield slice(first, start + size), grads[first - start :]


@contextlib.contextmanager
def precise_objective(problem: Problem) -> Iterator[Objective]:
    """The objective in float64, whatever JAX's flag says, or in float32 if the model insists."""
    with jax.enable_x64(True):
        try:
            objective, refusal = Objective(problem, np.float64), None
        except TypeError as error:
            objective, refusal = None, str(error).splitlines()[0]
        if objective is not None:
            if objective.eps > np.finfo(float).eps:
                warn(
                    "The model casts to a precision below float64, so the fit uses tolerances "
                    "for float32. Remove the cast for more digits."
                )
            yield objective
            return
    with jax.enable_x64(False):
        objective = Objective(problem, np.float32)
        warn(
            f"The model does not run in float64 ({refusal}), so the fit uses float32. For more "
            "digits, cast the arrays that it closes over to `x.dtype`."
        )
        yield objective


def _on_device(tree: PyTree, dtype: Any) -> PyTree:
    return jax.tree.map(lambda a: jnp.asarray(a, dtype if _is_float(a) else None), tree)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
