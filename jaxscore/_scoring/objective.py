"""The mean score as a function of the free parameters, at the best precision that it allows."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._data.arrays import piece_bytes
from .._data.pieces import Piece, Pieces
from .._solvers.curvature import DenseCurvature
from .._tracing.blocks import even_split
from .._tracing.compile_cache import compile_for, identify
from .._tracing.degree import polynomial_degree
from .._tracing.footprint import working_size
from .._tracing.precision import coarsest_resolution, draws_in_64_bits, full_precision
from .._tracing.program import trace
from .._tracing.x64 import using_x64
from .._types import Scalar, Vector
from .._warnings import warn
from .chunks import map_rows
from .problem import Problem
from .scoring import row_key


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
        self._pieces = Pieces(problem.rows, problem.devices, dtype)
        parameters = problem.parameters
        self.start = parameters.start.astype(dtype)

        def of_row(arrays: list[Array], row: PyTree, key: Any) -> tuple[Scalar, Any]:
            params = parameters.combine(parameters.from_arrays(arrays, dtype))
            score = problem.scorer.of_row(params, row[0], row[1], key)
            return score, jnp.asarray(problem.penalty_of(params))

        def quadratic_in(degrees: Iterable[float]) -> bool:
            others = [0] * (len(program.inputs) - len(arrays))
            return max(polynomial_degree(program, [*degrees, *others])) <= 2

        arrays = [np.zeros(shape, dtype) for _, shape, _ in parameters.free_arrays()]
        program = trace(of_row, arrays, self._pieces.read(0)[:2], problem.key)
        estimated = program.inputs[: len(arrays)]
        keys = () if problem.key is None else program.inputs[-1:]
        # With the frozen values and the key, this one trace determines all that is compiled.
        self._identity = (found := identify(program, problem.scorer.logdensity)) and (
            found,
            parameters.is_frozen.tobytes(),
            parameters.frozen_values.tobytes(),
            None if problem.key is None else np.asarray(jax.random.key_data(problem.key)).tobytes(),
            self._pieces.count,
        )
        self.is_quadratic = quadratic_in([1] * len(arrays))
        self.is_quadratic_in_each_array = all(map(quadratic_in, np.eye(len(arrays))))
        self.eps = coarsest_resolution(program, estimated)
        self.model_draws_in_64_bits = draws_in_64_bits(program, keys)

    def params(self, vector: Any) -> PyTree:
        parameters = self.problem.parameters
        return parameters.combine(parameters.unravel(jnp.asarray(vector, self.dtype)))

    def compile_sum(self, fn: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
        """Compile `fn(value, *arguments)`, which is linear in `value`, the objective's function."""
        assert fn.__closure__ is None, "`fn` is known by its code alone."
        problem = self.problem

        def value(piece: Piece, vector: Float[Array, " free"]) -> Scalar:
            params = self.params(vector)
            penalty = problem.penalty_of(params) / self._pieces.count
            return (problem.scorer.share_of(params, piece, problem.key) + penalty).astype(
                self.dtype
            )

        return self._pieces.compile_sum(
            lambda piece, *arguments: fn(functools.partial(value, piece), *arguments),
            *examples,
            identity=self._identity and (self._identity, fn.__code__),
        )

    def penalty(self, at: Vector) -> Iterate:
        if self.problem.penalty is None:
            return Iterate(at, 0.0, np.zeros_like(at))
        of_vector = jax.value_and_grad(lambda v: self.problem.penalty_of(self.params(v)))
        value, grad = compile_for(of_vector, self.start)(at.astype(self.dtype))
        return Iterate(at, float(value), np.asarray(grad, float))

    def evaluate(self, at: Vector) -> Iterate:
        at = at.astype(self.dtype).astype(float)
        value, grad = self._second_order(at, np.zeros_like(at))[0]
        return Iterate(at, float(value), np.asarray(grad, float))

    def hessian_product(self, at: Vector, block: slice, direction: Vector) -> Vector:
        """The product with the Hessian in the entries `block`, the others held still."""
        whole = np.zeros_like(at)
        whole[block] = direction
        return np.asarray(self._second_order(at, whole)[1][1], float)[block]

    def dense_curvature(self, at: Vector, block: slice = slice(None)) -> DenseCurvature | None:
        """The whole Hessian in the entries `block`, or None if it is not finite."""
        columns = np.stack([self.hessian_product(at, block, u) for u in np.eye(len(at[block]))])
        if not np.isfinite(columns).all():
            return None
        return DenseCurvature((columns + columns.T) / 2, self.eps, varies=not self.is_quadratic)

    @functools.cached_property
    def _second_order(self) -> Callable[[Vector, Vector], Any]:
        # One program serves values, gradients and Hessians, since compiling outweighs running.
        def derivatives(value: Any, at: Array, direction: Array) -> Any:
            return jax.jvp(jax.value_and_grad(value), (at,), (direction,))

        compiled = self.compile_sum(derivatives, self.start, self.start)
        return lambda *vectors: compiled(*(vector.astype(self.dtype) for vector in vectors))

    def held_out_score(self, at: Vector) -> float:
        return float(self._held_out_score(at.astype(self.dtype)))

    @functools.cached_property
    def _held_out_score(self) -> Callable[[Vector], Scalar]:
        problem = self.problem
        assert problem.held_out is not None
        return Pieces(problem.held_out, problem.devices, self.dtype).compile_sum(
            lambda piece, at: problem.scorer.share_of(self.params(at), piece, problem.key),
            self.start,
        )

    def row_terms(
        self, at: Vector, order: Int[np.ndarray, " rows"] | None
    ) -> Iterator[tuple[Int[np.ndarray, " block"], Float[np.ndarray, "block free"]]]:
        """Blocks of row numbers, in `order`, and each row's share times its centred gradient."""
        problem, devices, length = self.problem, self.problem.devices, self.problem.rows.size
        most = min(working_size() / 4 / len(at), piece_bytes() / problem.rows.bytes_each)
        size = devices.rounded_up(even_split(length, most)[1])
        mean = self.evaluate(at).grad - self.penalty(at).grad

        def of_block(vector: Array, block: PyTree) -> Array:
            def of_row(row: Any, _: Array) -> Array:
                score, key = problem.scorer.of_row, row_key(problem.key, row[2])
                return jax.grad(lambda v: score(self.params(v), row[0], row[1], key))(vector)

            with full_precision():
                return map_rows(of_row, block)

        def read(index: np.ndarray, part: slice) -> PyTree:
            return *self._pieces.read(index[part])[:2], index[part].astype(np.int32)

        compiled = None
        for first in range(0, length, size):
            index = np.minimum(np.arange(first, first + size), length - 1)
            index = index if order is None else order[index]
            block = devices.split(functools.partial(read, index), size)
            compiled = compiled or devices.compile(
                of_block,
                self.start,
                block,
                identity=self._identity and (self._identity, of_block.__code__),
            )
            grads = np.asarray(compiled(at.astype(self.dtype), block), float)[: length - first]
            index = index[: len(grads)]
            yield index, self._pieces.shares(index)[:, None] * (grads - mean)


@contextlib.contextmanager
def precise_objective(problem: Problem) -> Iterator[Objective]:
    """The objective in float64, whatever JAX's flag says, or in float32 if the model insists."""
    user_has_x64 = jax.enable_x64.value
    with using_x64(True):
        try:
            objective, refusal = Objective(problem, np.float64), None
        except TypeError as error:
            objective = None
            refusal = (
                f"does not run in float64 ({str(error).splitlines()[0]}). Cast the arrays that it "
                "closes over to `x.dtype`"
            )
        if objective is not None and objective.model_draws_in_64_bits and not user_has_x64:
            objective = None
            refusal = "draws random numbers, which differ in float64. Draw them outside the model"
        if objective is not None:
            if objective.eps > np.finfo(float).eps:
                warn(
                    "The model casts to a precision below float64, so the fit uses tolerances "
                    "for float32. Remove the cast for more digits."
                )
            yield objective
            return
    with using_x64(False):
        objective = Objective(problem, np.float32)
        warn(f"The fit uses float32, because the model {refusal} for more digits.")
        yield objective
