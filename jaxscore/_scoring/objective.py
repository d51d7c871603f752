"""A problem's derivatives in its parameters."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, PRNGKeyArray, PyTree

from .._compiler.analyses.predictors import Predictors, find_predictors
from .._compiler.blocks import even_split
from .._compiler.compile_cache import compile_for
from .._compiler.degree import polynomial_degree
from .._compiler.footprint import footprint, work, working_size
from .._compiler.inspection import coarsest_resolution, draws_in_64_bits
from .._compiler.program import trace
from .._core.parameters import with_floats_in
from .._core.precision import full_precision, using_x64
from .._core.threads import blas_threads, one_blas_thread
from .._core.types import Iterate, Preconditioner, Scalar, Vector
from .._data.pieces import Piece, Pieces
from .._data.rows import Rows
from .._rules.base import declared, mean_fields
from .centring import centring
from .design import Design, RowExpansion
from .gram import Gram
from .problem import Problem
from .scoring import TracedScorer, row_key

# Up to this many parameters, programs of their own for gradients and for products would not
# repay their compilation.
_FEW_FOR_ONE_PROGRAM = 100
# From this much `work`, a few tenths of a second, a further program repays its compilation.
_WORTH_COMPILING = 2 * 10**8
# About how many passes and Hessians a solve takes, and how many products a path does.
_USUAL_PASSES, _USUAL_HESSIANS, _PATH_PRODUCTS = 30, 5, 1000
# A product with the Hessian takes about this many times the `work` of the scores alone.
_WORK_OF_PRODUCT = 8
# Products with this many directions at once make matrix products of a model's vector ones.
_DIRECTIONS_AT_ONCE = 32
# Sufficient statistics stand for the rows unless their terms are this many times the result.
_MOST_CANCELLED = 1e4
_ROWS_FOR_MEANS = 5000
# Below this many rows × parameters², and in a path's short calls, BLAS's threads do not pay.
_WORTH_THREADS = 4 * 10**9
# A step so long that the difference of two gradients cancels no digits.
_FAR = 2.0**100

Block = slice | np.ndarray
Matrix = Float[np.ndarray, "block block"]
_OfVector = Callable[[Float[Array, " free"]], Scalar]


# Each of these makes a program from a function of the free parameters.
def _product(value: _OfVector) -> Callable[[Array, Array], Array]:
    return lambda at, direction: jax.jvp(jax.grad(value), (at,), (direction,))[1]


def _both(value: _OfVector) -> Callable[[Array, Array], PyTree]:
    return lambda at, direction: jax.jvp(jax.value_and_grad(value), (at,), (direction,))


def _products(value: _OfVector) -> Callable[[Array, Array], Array]:
    return jax.vmap(_product(value), (None, 0))


class Objective:
    """The mean score plus any penalty, and its derivatives, as functions of NumPy vectors.

    One program serves values, gradients and Hessians, unless there will be so `many_calls`, or
    each is so long, that running outweighs compiling. The Hessian then comes from any predictors.
    `eps` is the precision of the arithmetic.
    """

    def __init__(self, problem: Problem, dtype: DTypeLike, many_calls: bool = False):
        self.problem, self.dtype, parameters = problem, np.dtype(dtype), problem.parameters
        self.start = parameters.start.astype(dtype)
        self.blocks = [place for _, _, place in parameters.free_arrays()]
        self.many_calls, self.threads = many_calls, blas_threads()
        self._forget()

        def of_row(arrays: list[Array], row: PyTree, key: PRNGKeyArray | None) -> PyTree:
            return problem.of_row(parameters.from_arrays(arrays, dtype), row, key)

        def quadratic_in(degrees: Iterable[float]) -> bool:
            others = [0] * (len(program.inputs) - len(arrays))
            return max(polynomial_degree(program, [*degrees, *others])) <= 2

        arrays = [np.zeros(shape, dtype) for _, shape, _ in parameters.free_arrays()]
        row = with_floats_in(dtype, problem.rows.take(0)[:2])
        program = trace(full_precision()(of_row), arrays, row, problem.key)
        rule, model = problem.scorer.rule, problem.scorer.logdensity
        self._scorer = TracedScorer(rule, model, program=program.yielding(program.outputs[:1]))
        estimated = program.inputs[: len(arrays)]
        keys = () if problem.key is None else program.inputs[-1:]
        self._identify = functools.cache(lambda: problem.identity(program, estimated))
        self.is_quadratic = quadratic_in([1] * len(arrays))
        self._num_hessians = 1 if self.is_quadratic else _USUAL_HESSIANS
        self.is_quadratic_in_each_block = all(map(quadratic_in, np.eye(len(arrays))))
        self.eps = coarsest_resolution(program, estimated)
        self.model_draws_in_64_bits = draws_in_64_bits(program, keys)
        per_row = program.descendants(program.inputs[len(arrays) :])
        self._row_entries = max(footprint(program, per_row), 1)
        self.work = problem.rows.size * work(program, per_row)
        self._by_differences = self.is_quadratic and self.eps == np.finfo(float).eps

    @functools.cached_property
    def _is_costly(self) -> bool:
        """Whether gradients get a program of their own."""
        size = len(self.start)
        if self.many_calls and size > _FEW_FOR_ONE_PROGRAM:
            return True
        return _USUAL_PASSES * self.work >= _WORTH_COMPILING or self._may_form(size)

    @functools.cached_property
    def pieces(self) -> Pieces:
        """The rows on the devices. They go there only now, since training may never need that."""
        with self.precision():
            return Pieces(self.problem.rows, self.problem.devices, self.dtype)

    def identity(self, *details: Hashable) -> Hashable | None:
        """A key under which to remember a compiled program, if the model can be identified."""
        return (found := self._identify()) and (found, self.pieces.count, details)

    def precision(self) -> contextlib.AbstractContextManager[None]:
        """The context in which JAX works in its `dtype`."""
        return using_x64(self.dtype == np.float64)

    @contextlib.contextmanager
    def solving(self) -> Iterator[None]:
        """Its `precision`, with the threads that suit the host's linear algebra."""
        is_small = self.problem.rows.size * len(self.start) ** 2 < _WORTH_THREADS
        limit = one_blas_thread if is_small or self.many_calls else contextlib.nullcontext
        with self.precision(), limit():
            yield

    def _forget(self) -> None:
        """Drop all that depends on the rows."""
        self._compiled: dict[Callable[..., PyTree], Callable[..., PyTree]] = {}
        for name in ("in_float32", "pieces", "_design"):
            vars(self).pop(name, None)
        self._latest: Iterate | None = None
        self._origin: Iterate | None = None
        self._gram: Gram | None = None
        self._num_products, self._gram_at = 0, self.start

    def on(self, rows: Rows) -> "Objective":
        """The same model on other rows of the same shapes, without tracing it again."""
        other = copy.copy(self)
        other.problem = dataclasses.replace(self.problem, rows=rows)
        other._forget()
        return other

    @functools.cached_property
    def in_float32(self) -> "Objective":
        """The same in float32, if that is the same function and worth compiling, or itself."""
        # Random numbers differ between the precisions.
        is_random = self.model_draws_in_64_bits or self.problem.key is not None
        if is_random or self.eps > np.finfo(float).eps or not self._is_costly:
            return self
        with contextlib.suppress(TypeError), using_x64(False):
            return Objective(self.problem, np.float32, self.many_calls)
        return self

    def preconditioner(self) -> Preconditioner | None:
        """Centred variables for a large discrete model, if it has any."""
        scorer, (points, covariates, _) = self.problem.scorer, self.pieces.sample(_ROWS_FOR_MEANS)
        first = jax.tree.map(lambda array: array[0], covariates)

        def fields(vector: Array) -> PyTree:
            params = self.params(vector)
            return mean_fields(scorer.rule, lambda x: scorer.model(params, x, first), points)

        if not (self._is_costly and declared(scorer.rule).is_discrete):
            return None
        with self.precision():
            return centring(fields, self.start, self.blocks)

    def describe(self, positions: np.ndarray) -> str:
        return self.problem.parameters.describe(positions)

    def params(self, vector: Vector | Array) -> PyTree:
        parameters = self.problem.parameters
        return parameters.combine(parameters.unravel(jnp.asarray(vector, self.dtype)))

    def _arrays(self, vector: Array) -> list[Array]:
        return self.problem.parameters.to_arrays(self.problem.parameters.unravel(vector))

    def _derivatives(self, fn: Callable[..., PyTree], *vectors: Vector) -> PyTree:
        """`fn(value)(*vectors)`, which must be linear in `value`, the objective's function."""
        problem, scorer = self.problem, self._scorer
        if vectors[-1].ndim > 1:  # Each of several directions takes the memory of a chunk.
            rows = 2 * working_size() / self._row_entries / len(vectors[-1])
            scorer = dataclasses.replace(scorer, chunk_size=max(int(rows), 1))

        def value(piece: Piece, vector: Float[Array, " free"]) -> Scalar:
            penalty = 0 if problem.penalty is None else self.penalty_of(vector) / self.pieces.count
            share = scorer.share_of(self._arrays(vector), piece, problem.key)
            return (share + penalty).astype(self.dtype)

        given = [vector.astype(self.dtype, copy=False) for vector in vectors]
        with self.precision():
            if fn not in self._compiled:
                self._compiled[fn] = self.pieces.compile_sum(
                    lambda piece, *arguments: fn(functools.partial(value, piece))(*arguments),
                    *given,
                    identity=self.identity(fn),
                )
            return self._compiled[fn](*given)

    def row_score(self, vector: Array, row: PyTree) -> Scalar:
        """The traced score of a point, its covariates and its number."""
        key = row_key(self.problem.key, row[2])
        return self._scorer.of_row(self._arrays(vector), row[0], row[1], key)

    def penalty_of(self, vector: Array) -> Scalar:
        """The traced penalty."""
        return jnp.asarray(self.problem.penalty_of(self.params(vector)))

    @functools.cached_property
    def _of_penalty(self) -> Callable[..., PyTree]:
        return compile_for(_both(self.penalty_of), self.start, self.start)

    def _penalty_derivatives(self, at: Vector, direction: Vector) -> tuple[Iterate, Vector | float]:
        if self.problem.penalty is None:
            return Iterate(at, 0.0, np.zeros_like(at)), 0.0
        found, (_, product) = self._of_penalty(at.astype(self.dtype), direction.astype(self.dtype))
        return Iterate(at, float(found[0]), np.asarray(found[1], float)), np.asarray(product, float)

    def penalty(self, at: Vector) -> Iterate:
        return self._penalty_derivatives(at, at)[0]

    def penalty_hessian(self, at: Vector, block: Block = slice(None)) -> Matrix | None:
        if self.problem.penalty is None:
            return None
        units = (1.0 * (np.arange(len(at)) == place) for place in np.arange(len(at))[block])
        return np.array([np.asarray(self._penalty_derivatives(at, u)[1])[block] for u in units])

    def evaluate(self, at: Vector) -> Iterate:
        if self._latest is not None and at is self._latest.at:
            return self._latest
        at = at.astype(self.dtype).astype(float, copy=False)
        if self._latest is None or not np.array_equal(at, self._latest.at):
            self._latest = self._from_statistics(at) or self._from_rows(at)
        return self._latest

    def _from_rows(self, at: Vector) -> Iterate:
        if self._is_costly:
            value, grad = self._derivatives(jax.value_and_grad, at)
        else:
            (value, grad), _ = self._derivatives(_both, at, np.zeros_like(at))
        return Iterate(at, float(value), np.asarray(grad, float))

    def _from_statistics(self, at: Vector) -> Iterate | None:
        """A quadratic from its expansion about 0, unless that would cancel too many digits."""
        if self._gram is None or self._origin is None:
            return None
        (_, level, slope), change = self._origin, self._gram.times(at)
        value = level + float(at @ (slope + change / 2))
        is_accurate = abs(level) + self._gram.diagonal @ at**2 <= _MOST_CANCELLED * abs(value)
        return Iterate(at, value, slope + change) if is_accurate else None

    def hessian(self, at: Vector, block: Block) -> Matrix:
        """The Hessian's rows and columns `block`."""
        places = np.arange(len(at))[block]
        if (gram := self._formed(at, len(places))) is not None:
            penalty = self.penalty_hessian(at, block)
            return gram.part(places) + (0 if penalty is None else penalty)
        together = len(places) * self.work >= _WORTH_COMPILING
        width, columns = even_split(len(at), _DIRECTIONS_AT_ONCE)[1] if together else 1, []
        for first in range(0, len(places), width):
            units = 1.0 * (np.resize(places[first:], width)[:, None] == np.arange(len(at)))
            if together:
                columns.append(np.asarray(self._derivatives(_products, at, units), float)[:, block])
            else:
                columns.append(self._product_from_rows(at, units[0], None)[block])
        return np.vstack(columns)[: len(places)]

    def hessian_product(self, at: Vector, direction: Vector, grad: Vector | None = None) -> Vector:
        self._num_products += 1
        expected = max(self._num_products, _PATH_PRODUCTS * self.many_calls)
        if (gram := self._formed(at, expected * self.is_quadratic)) is None:
            return self._product_from_rows(at, direction, grad)
        return gram.times(direction) + self._penalty_derivatives(at, direction)[1]

    def by_rows(self, at: Vector) -> list[RowExpansion] | None:
        """The rows' own derivatives, unchecked, if the predictors of a Hessian give those too."""
        with self.precision():
            return self._gram and self._design and self._design.by_rows(at.astype(self.dtype))

    def convex_hessian(self, at: Vector) -> Callable[[Vector], Vector] | None:
        """Quick products with the Hessian, if it can be formed and every row curves up."""
        is_hopeless = self.problem.penalty or (self._gram and not self._gram.is_convex)
        gram = None if is_hopeless else self._formed(at, _PATH_PRODUCTS // _USUAL_HESSIANS)
        return gram.times if gram and gram.is_convex else None

    def _product_from_rows(self, at: Vector, direction: Vector, grad: Vector | None) -> Vector:
        # A float32 model has little range to spare.
        unit = direction / (length := np.abs(direction).max() or 1)
        if not self._is_costly:
            return length * np.asarray(self._derivatives(_both, at, unit)[1][1], float)
        if self._by_differences:
            grad = self.evaluate(at).grad if grad is None else grad
            # A quadratic's gradient changes by exactly the product, so one program does for both.
            if (far := self._from_rows(at + _FAR * unit)).is_finite():
                return length / _FAR * (far.grad - grad)
            self._by_differences = False  # The log-density is not finite so far away.
        return length * np.asarray(self._derivatives(_product, at, unit), float)

    def _formed(self, at: Vector, count: int) -> Gram | None:
        """The Hessian without the penalty, if it is at hand or is cheaper than `count` products."""
        if self._gram and (self.is_quadratic or np.array_equal(at, self._gram_at)):
            return self._gram
        if (
            not ((count and self._gram) or self._may_form(count))
            or (design := self._design) is None
        ):
            return None
        if design.work > _WORK_OF_PRODUCT * count * self.work:
            return None
        with self.precision():
            gram = design.hessian(at.astype(self.dtype))
        # A few rows have shown which parameters each predictor involves, and others may differ.
        for probe, product, tolerance in self._true_products(at, gram.probe()):
            product = product - self._penalty_derivatives(at, probe)[1]
            if probe.any() and gram.agrees(probe, product, tolerance):
                self._gram, self._gram_at = gram.with_twins(product), at
                break
        else:
            self._design = None
            return None
        is_plain = self.is_quadratic and design.of.is_everywhere and not self.problem.penalty
        if is_plain and self.many_calls:
            self._origin = self._from_rows(np.zeros_like(at))
        return self._gram

    def _true_products(self, at: Vector, probe: Vector) -> Iterator[tuple[Vector, Vector, float]]:
        """Directions, their products and how exact those are. The first compiles nothing."""
        if not self.is_quadratic:
            step = probe * self.eps ** (1 / 3) * np.sqrt(abs(self.evaluate(at).value) / len(at))
            ahead, behind = (self._from_rows(at + sign * step).grad for sign in (1, -1))
            yield step, (ahead - behind) / 2, self.eps**0.45
        yield probe, self._product_from_rows(at, probe, None), self.eps**0.75

    def _may_form(self, count: int) -> bool:
        """Whether a `Design` is worth compiling, to save `count` products for each Hessian."""
        size, repeats = len(self.start), self._num_hessians
        found = count and repeats * count * self.work >= _WORTH_COMPILING and self._predictors
        # It takes at least as many directions as a predictor has parameters.
        return bool(found and count >= min(size, 2 * size / found.count))

    @functools.cached_property
    def _predictors(self) -> Predictors | None:
        row = *with_floats_in(self.dtype, self.problem.rows.take(0)[:2]), np.int32(0)
        with self.precision():
            return find_predictors(trace(self.row_score, self.start, row))

    @functools.cached_property
    def _design(self) -> Design | None:
        near, size = self.problem.parameters.nudged().astype(self.dtype), self.problem.rows.size
        with self.precision():
            given = near, self.pieces, self.identity(), (size, self.work), self._num_hessians
            return self._predictors and Design(self._predictors, *given)

    def held_out_score(self, at: Vector) -> float | None:
        return self._held_out_mean and float(self._held_out_mean(at.astype(self.dtype)))

    @functools.cached_property
    def _held_out_mean(self) -> Callable[[Vector], Scalar] | None:
        problem = self.problem
        if problem.held_out is None:
            return None
        return Pieces(problem.held_out, problem.devices, self.dtype).compile_sum(
            lambda piece, at: problem.scorer.share_of(self.params(at), piece, problem.key),
            self.start,
        )
