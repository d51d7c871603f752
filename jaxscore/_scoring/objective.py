"""What is to be minimised, and its derivatives at the best precision that it allows."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike, Float, Int, PRNGKeyArray, PyTree

from .._checking import scalar_valued
from .._data.arrays import piece_bytes
from .._data.pieces import Devices, Piece, Pieces
from .._data.rows import Rows
from .._parameters import Parameters
from .._tracing.blocks import even_split
from .._tracing.compile_cache import compile_for, identify
from .._tracing.degree import polynomial_degree
from .._tracing.footprint import working_size
from .._tracing.precision import coarsest_resolution, draws_in_64_bits, full_precision
from .._tracing.program import trace
from .._tracing.x64 import in_best_precision, using_x64
from .._types import Iterate, Scalar, Vector
from .._warnings import warn
from .chunks import map_rows
from .scoring import Scorer, row_key

# Up to this many parameters, programs of their own for gradients and for products would not
# repay their compilation.
_FEW_FOR_ONE_PROGRAM = 100
# A step so long that the difference of two gradients cancels no digits.
_FAR = 2.0**100

_OfVector = Callable[[Float[Array, " free"]], Scalar]
Penalty = Callable[[PyTree], ArrayLike]


@dataclasses.dataclass(frozen=True)
class Problem:
    """The mean score of `rows`, plus a penalty, as a function of the free parameters."""

    scorer: Scorer
    parameters: Parameters
    rows: Rows
    held_out: Rows | None
    key: PRNGKeyArray | None
    penalty: Penalty | None
    devices: Devices = dataclasses.field(default_factory=Devices)

    def penalty_of(self, params: PyTree) -> Scalar | int:
        with full_precision():
            return 0 if self.penalty is None else scalar_valued(self.penalty, "`penalty`")(params)

    def placed(self) -> "Problem":
        """Without its mesh, if the model closes over arrays that are tied to explicit axes.

        JAX lets those meet no array of another mesh, and rows are split over one of our own.
        """
        if self.devices.mesh is None or self.devices.spans_processes:
            return self

        def of_row(vector: Array, row: Rows) -> PyTree:
            params = self.parameters.combine(self.parameters.unravel(vector))
            return self.scorer.of_row(params, row[0], row[1], self.key), self.penalty_of(params)

        # A fault of the model itself comes up again in the fit.
        with contextlib.suppress(Exception):
            program = trace(of_row, self.parameters.start, self.rows.take(0))
            if any(jax.typeof(c).sharding.mesh.explicit_axes for c in program.constants.values()):
                return dataclasses.replace(self, devices=Devices())
        return self


def _value_and_grad(value: _OfVector, at: Array) -> PyTree:
    return jax.value_and_grad(value)(at)


def _product(value: _OfVector, at: Array, direction: Array) -> PyTree:
    return jax.jvp(jax.grad(value), (at,), (direction,))[1]


def _both(value: _OfVector, at: Array, direction: Array) -> PyTree:
    return jax.jvp(jax.value_and_grad(value), (at,), (direction,))


class Objective:
    """Derivatives for the solvers, NumPy in and out. `eps` is the precision of their arithmetic.

    One program serves values, gradients and Hessians, unless there will be so `many_calls` that
    running outweighs compiling.
    """

    def __init__(self, problem: Problem, dtype: DTypeLike, many_calls: bool = False):
        self.problem, self.dtype, parameters = problem, np.dtype(dtype), problem.parameters
        self.start = parameters.start.astype(dtype)
        self.blocks = [place for _, _, place in parameters.free_arrays()]
        self._pieces = Pieces(problem.rows, problem.devices, dtype)
        self._is_lean = many_calls and parameters.size > _FEW_FOR_ONE_PROGRAM
        self._compiled: dict[Callable[..., PyTree], Callable[..., PyTree]] = {}

        def of_row(arrays: list[Array], row: PyTree, key: PRNGKeyArray | None) -> PyTree:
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
        self._identity = (found := identify(program, estimated)) and (
            found,
            parameters.is_frozen.tobytes(),
            parameters.frozen_values.tobytes(),
            None if problem.key is None else np.asarray(jax.random.key_data(problem.key)).tobytes(),
            self._pieces.count,
        )
        self.is_quadratic = quadratic_in([1] * len(arrays))
        self.is_quadratic_in_each_block = all(map(quadratic_in, np.eye(len(arrays))))
        self.eps = coarsest_resolution(program, estimated)
        self.model_draws_in_64_bits = draws_in_64_bits(program, keys)
        self._by_differences = self.is_quadratic and self.eps == np.finfo(float).eps

    def on(self, rows: Rows) -> "Objective":
        """The same model on other rows of the same shapes, without tracing it again."""
        other = copy.copy(self)
        other.problem, other._compiled = dataclasses.replace(self.problem, rows=rows), {}
        other._pieces = Pieces(rows, self.problem.devices, self.dtype)
        return other

    def describe(self, positions: np.ndarray) -> str:
        return self.problem.parameters.describe(positions)

    def params(self, vector: Vector | Array) -> PyTree:
        parameters = self.problem.parameters
        return parameters.combine(parameters.unravel(jnp.asarray(vector, self.dtype)))

    def _derivatives(self, fn: Callable[..., PyTree], *vectors: Vector) -> PyTree:
        """`fn(value, *vectors)`, which must be linear in `value`, the objective's function."""
        problem = self.problem

        def value(piece: Piece, vector: Float[Array, " free"]) -> Scalar:
            params = self.params(vector)
            penalty = problem.penalty_of(params) / self._pieces.count
            share = problem.scorer.share_of(params, piece, problem.key)
            return (share + penalty).astype(self.dtype)

        if fn not in self._compiled:
            self._compiled[fn] = self._pieces.compile_sum(
                lambda piece, *arguments: fn(functools.partial(value, piece), *arguments),
                *[self.start] * len(vectors),
                identity=self._identity and (self._identity, fn),
            )
        return self._compiled[fn](*(vector.astype(self.dtype) for vector in vectors))

    def penalty(self, at: Vector) -> Iterate:
        if self.problem.penalty is None:
            return Iterate(at, 0.0, np.zeros_like(at))
        of_vector = jax.value_and_grad(lambda v: self.problem.penalty_of(self.params(v)))
        value, grad = compile_for(of_vector, self.start)(at.astype(self.dtype))
        return Iterate(at, float(value), np.asarray(grad, float))

    def evaluate(self, at: Vector) -> Iterate:
        at = at.astype(self.dtype).astype(float)
        if self._is_lean:
            value, grad = self._derivatives(_value_and_grad, at)
        else:
            (value, grad), _ = self._derivatives(_both, at, np.zeros_like(at))
        return Iterate(at, float(value), np.asarray(grad, float))

    def hessian_product(self, at: Vector, direction: Vector, grad: Vector | None = None) -> Vector:
        # A float32 model has little range to spare.
        unit = direction / (length := np.abs(direction).max() or 1)
        if not self._is_lean:
            return length * np.asarray(self._derivatives(_both, at, unit)[1][1], float)
        if self._by_differences and grad is not None:
            # A quadratic's gradient changes by exactly the product, so one program does for both.
            if (far := self.evaluate(at + _FAR * unit)).is_finite():
                return length / _FAR * (far.grad - grad)
            self._by_differences = False  # The log-density is not finite so far away.
        return length * np.asarray(self._derivatives(_product, at, unit), float)

    @functools.cached_property
    def held_out_score(self) -> Callable[[Vector], float] | None:
        problem = self.problem
        if problem.held_out is None:
            return None
        mean = Pieces(problem.held_out, problem.devices, self.dtype).compile_sum(
            lambda piece, at: problem.scorer.share_of(self.params(at), piece, problem.key),
            self.start,
        )
        return lambda at: float(mean(at.astype(self.dtype)))

    def row_terms(
        self, at: Vector, order: Int[np.ndarray, " rows"] | None
    ) -> Iterator[tuple[Int[np.ndarray, " block"], Float[np.ndarray, "block free"]]]:
        """Blocks of row numbers, in `order`, and each row's share times its centred gradient."""
        mean = self.evaluate(at).grad - self.penalty(at).grad
        for index, grads in self._row_gradients(order):
            yield index, self._pieces.shares(index)[:, None] * (grads(at) - mean)

    def row_expansions(
        self, at: Vector, order: Int[np.ndarray, " rows"] | None
    ) -> Iterator[tuple[Int[np.ndarray, " block"], Float[np.ndarray, "block 1+free free"]]]:
        """Like `row_terms`, with the row's share of the Hessian below each, penalty included."""
        mean = self.evaluate(at).grad
        for index, derivatives in self._row_gradients(order, with_hessians=True):
            terms = derivatives(at)
            terms = np.concatenate([terms[:, :1] - mean, terms[:, 1:]], 1)
            yield index, self._pieces.shares(index)[:, None, None] * terms

    def row_changes(
        self,
        at: Vector,
        steps: Float[np.ndarray, "steps free"],
        views: Float[np.ndarray, "steps free each"],
        order: Int[np.ndarray, " rows"] | None,
    ) -> Iterator[tuple[Int[np.ndarray, " block"], Vector, Float[np.ndarray, "block columns"]]]:
        """Blocks of row numbers, their shares, and what each step adds to their terms, in its view.

        Differences of gradients need no program beyond that of `row_terms`.
        """
        for index, grads in self._row_gradients(order):
            here, shares = grads(at), self._pieces.shares(index).astype(float)
            changes = [(grads(at + s) - here) @ view for s, view in zip(steps, views, strict=True)]
            yield index, shares, shares[:, None] * np.concatenate(changes, 1)

    def _row_gradients(
        self, order: Int[np.ndarray, " rows"] | None, with_hessians: bool = False
    ) -> Iterator[tuple[Int[np.ndarray, " block"], Callable[[Vector], np.ndarray]]]:
        problem, devices, length = self.problem, self.problem.devices, self.problem.rows.size
        entries = len(self.start) * (1 + with_hessians * len(self.start))
        most = min(working_size() / 4 / entries, piece_bytes() / problem.rows.bytes_each)
        size = devices.rounded_up(even_split(length, most)[1])

        def of_block(vector: Array, block: PyTree) -> Array:
            def of_row(row: PyTree, _: Array) -> Array:
                score, key = problem.scorer.of_row, row_key(problem.key, row[2])

                def value(vector: Array) -> Scalar:
                    params = self.params(vector)
                    own = score(params, row[0], row[1], key)
                    return own + problem.penalty_of(params) if with_hessians else own

                if not with_hessians:
                    return jax.grad(value)(vector)
                grad, product = jax.linearize(jax.grad(value), vector)
                units = jnp.eye(len(vector), dtype=vector.dtype)
                return jnp.vstack([grad, jax.vmap(product)(units)])

            with full_precision():
                return map_rows(of_row, block)

        def read(index: np.ndarray, part: slice) -> PyTree:
            return *self._pieces.read(index[part])[:2], index[part].astype(np.int32)

        def on_host(fn: Callable[..., Array], block: PyTree, count: int, at: Vector) -> np.ndarray:
            return np.asarray(fn(at.astype(self.dtype), block), float)[:count]

        compiled = None
        identity = self._identity and (self._identity, of_block.__code__, with_hessians)
        for first in range(0, length, size):
            index = np.minimum(np.arange(first, first + size), length - 1)
            index = index if order is None else order[index]
            block = devices.split(functools.partial(read, index), size)
            compiled = compiled or devices.compile(of_block, self.start, block, identity=identity)
            index = index[: length - first]
            yield index, functools.partial(on_host, compiled, block, len(index))


@contextlib.contextmanager
def precise_objective(problem: Problem, many_calls: bool = False) -> Iterator[Objective]:
    """The objective in float64, whatever JAX's flag says, or in float32 if the model insists."""
    user_has_x64, refusals = jax.enable_x64.value, []

    def attempt(dtype: type) -> Objective:
        try:
            objective = Objective(problem, dtype, many_calls)
        except TypeError as error:
            refusals.append(
                f"does not run in float64 ({str(error).splitlines()[0]}). Cast the arrays that it "
                "closes over to `x.dtype`"
            )
            raise
        if objective.model_draws_in_64_bits and not (user_has_x64 or refusals):
            refusals.append(
                "draws random numbers, which differ in float64. Draw them outside the model"
            )
            raise TypeError(refusals[0])
        return objective

    objective = in_best_precision(attempt)
    if refusals:
        warn(f"The fit uses float32, because the model {refusals[0]} for more digits.")
    elif objective.eps > np.finfo(float).eps:
        warn(
            "The model casts to a precision below float64, so the fit uses tolerances for "
            "float32. Remove the cast for more digits."
        )
    with using_x64(not refusals):
        yield objective
