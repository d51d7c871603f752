"""The mean score as a function of the free parameters, at the best precision that it allows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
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
from .chunks import map_rows
from .doubts import warn
from .parameters import Parameters, Vector
from .rows import Rows
from .scoring import Scorer, row_key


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
        parameters = problem.parameters
        self.start = parameters.start.astype(dtype)

        def of_first_row(arrays: list[Array]) -> tuple[Scalar, Any]:
            params = parameters.combine(parameters.from_arrays(arrays, dtype))
            x, covariates, _ = self.rows.take(0)
            score = problem.scorer.of_row(params, x, covariates, problem.key)
            return score, jnp.asarray(problem.penalty_of(params))

        def quadratic_in(degrees: Iterable[float]) -> bool:
            return max(polynomial_degree(program, list(degrees))) <= 2

        arrays = [np.zeros(shape, dtype) for _, shape, _ in parameters.free_arrays()]
        program = trace(of_first_row, arrays)
        self.is_quadratic = quadratic_in([1] * len(arrays))
        self.is_quadratic_in_each_array = all(map(quadratic_in, np.eye(len(arrays))))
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

    def hessian_product(self, at: Vector, block: slice, direction: Vector) -> Vector:
        """The product with the Hessian in the entries `block`, the others held still."""
        whole = np.zeros_like(at)
        whole[block] = direction
        return np.asarray(self._second_order(at, whole)[1][1], float)[block]

    def hessian(self, at: Vector, block: slice = slice(None)) -> Float[np.ndarray, "block block"]:
        columns = np.stack([self.hessian_product(at, block, u) for u in np.eye(len(at[block]))])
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
                score, key = problem.scorer.of_row, row_key(problem.key, start + number)
                return jax.grad(lambda v: score(self.params(v), row[0], row[1], key))(vector)

            rows = self.rows.data, self.rows.covariates
            block = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size), rows)
            with full_precision():
                return map_rows(of_row, block)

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
