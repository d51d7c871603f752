"""A problem's derivatives in its parameters, at the best precision that it allows."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Int, PRNGKeyArray, PyTree

from .._compiler.blocks import even_split
from .._compiler.compile_cache import compile_for
from .._compiler.degree import polynomial_degree
from .._compiler.footprint import footprint, work, working_size
from .._compiler.precision import coarsest_resolution, draws_in_64_bits
from .._compiler.program import trace
from .._core.parameters import with_floats_in
from .._core.precision import full_precision, in_best_precision, using_x64
from .._core.types import Iterate, Preconditioner, Scalar, Vector
from .._data.pieces import Block, Piece, Pieces
from .._data.rows import Rows
from .._rules.base import declared, mean_fields
from .centring import centring
from .chunks import map_rows
from .gram import Gram, SquaredTerms, form_gram, squared_terms
from .problem import Problem
from .scoring import row_key

# Up to this many parameters, programs of their own for gradients and for products would not
# repay their compilation.
_FEW_FOR_ONE_PROGRAM = 100
# From this much `work`, a few tenths of a second, a further program repays its compilation.
_WORTH_COMPILING = 2 * 10**8
# About how many passes a solve takes, and how many products a path does.
_USUAL_PASSES, _PATH_PRODUCTS = 30, 1000
# Products with this many directions at once make matrix products of a model's vector ones.
_DIRECTIONS_AT_ONCE = 32
# Sufficient statistics stand for the rows unless their terms are this many times the result.
_MOST_CANCELLED = 1e4
_ROWS_FOR_MEANS = 5000
# A step so long that the difference of two gradients cancels no digits.
_FAR = 2.0**100

_OfVector = Callable[[Float[Array, " free"]], Scalar]


def _value_and_grad(value: _OfVector, at: Array) -> PyTree:
    return jax.value_and_grad(value)(at)


def _product(value: _OfVector, at: Array, direction: Array) -> PyTree:
    return jax.jvp(jax.grad(value), (at,), (direction,))[1]


def _both(value: _OfVector, at: Array, direction: Array) -> PyTree:
    return jax.jvp(jax.value_and_grad(value), (at,), (direction,))


def _products(value: _OfVector, at: Array, directions: Array) -> PyTree:
    return jax.vmap(functools.partial(_product, value, at))(directions)


class Objective:
    """Derivatives for the solvers, NumPy in and out. `eps` is the precision of their arithmetic.

    One program serves values, gradients and Hessians, unless there will be so `many_calls`, or
    each is so long, that running outweighs compiling. A quadratic's Hessian is then formed once.
    """

    def __init__(self, problem: Problem, dtype: DTypeLike, many_calls: bool = False):
        self.problem, self.dtype, parameters = problem, np.dtype(dtype), problem.parameters
        self.start = parameters.start.astype(dtype)
        self.blocks = [place for _, _, place in parameters.free_arrays()]
        self._many_calls = many_calls
        self._forget()

        def of_row(arrays: list[Array], row: PyTree, key: PRNGKeyArray | None) -> PyTree:
            params = parameters.combine(parameters.from_arrays(arrays, dtype))
            score = problem.scorer.of_row(params, row[0], row[1], key)
            return score, jnp.asarray(problem.penalty_of(params))

        def quadratic_in(degrees: Iterable[float]) -> bool:
            others = [0] * (len(program.inputs) - len(arrays))
            return max(polynomial_degree(program, [*degrees, *others])) <= 2

        arrays = [np.zeros(shape, dtype) for _, shape, _ in parameters.free_arrays()]
        program = trace(
            of_row, arrays, with_floats_in(dtype, problem.rows.take(0)[:2]), problem.key
        )
        estimated = program.inputs[: len(arrays)]
        keys = () if problem.key is None else program.inputs[-1:]
        self._identify = functools.cache(lambda: problem.identity(program, estimated))
        self.is_quadratic = quadratic_in([1] * len(arrays))
        self.is_quadratic_in_each_block = all(map(quadratic_in, np.eye(len(arrays))))
        self.eps = coarsest_resolution(program, estimated)
        self.model_draws_in_64_bits = draws_in_64_bits(program, keys)
        per_row = program.descendants(program.inputs[len(arrays) :])
        self._row_entries = max(footprint(program, per_row), 1)
        self._work = problem.rows.size * work(program, per_row)
        self._is_lean = _USUAL_PASSES * self._work >= _WORTH_COMPILING or (
            many_calls and parameters.size > _FEW_FOR_ONE_PROGRAM
        )
        self._by_differences = self.is_quadratic and self.eps == np.finfo(float).eps

    @functools.cached_property
    def _pieces(self) -> Pieces:
        """The rows reach the devices only now, since training may never need them so."""
        with self.precision():
            return Pieces(self.problem.rows, self.problem.devices, self.dtype)

    @property
    def _identity(self) -> Hashable | None:
        return (found := self._identify()) and (found, self._pieces.count)

    def precision(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to use it."""
        return using_x64(self.dtype == np.float64)

    def _forget(self) -> None:
        """Drop all that depends on the rows."""
        self._compiled: dict[Callable[..., PyTree], Callable[..., PyTree]] = {}
        for name in ("in_float32", "_pieces"):
            vars(self).pop(name, None)
        self._latest: Iterate | None = None
        self._origin: Iterate | None = None
        self._gram: Gram | None = None
        self._num_products, self._has_tried_gram = 0, False

    def on(self, rows: Rows) -> "Objective":
        """The same model on other rows of the same shapes, without tracing it again."""
        other = copy.copy(self)
        other.problem = dataclasses.replace(self.problem, rows=rows)
        other._forget()
        return other

    @functools.cached_property
    def in_float32(self) -> "Objective":
        # Random numbers differ between the precisions.
        is_random = self.model_draws_in_64_bits or self.problem.key is not None
        if is_random or self.eps > np.finfo(float).eps or not self._is_lean:
            return self
        with contextlib.suppress(TypeError), using_x64(False):
            return Objective(self.problem, np.float32, self._many_calls)
        return self

    def preconditioner(self) -> Preconditioner | None:
        scorer, (points, covariates, _) = self.problem.scorer, self._pieces.sample(_ROWS_FOR_MEANS)
        first = jax.tree.map(lambda array: array[0], covariates)

        def fields(vector: Array) -> PyTree:
            params = self.params(vector)
            return mean_fields(scorer.rule, lambda x: scorer.model(params, x, first), points)

        if not (self._is_lean and declared(scorer.rule).is_discrete):
            return None
        with self.precision():
            return centring(fields, self.start, self.blocks)

    def describe(self, positions: np.ndarray) -> str:
        return self.problem.parameters.describe(positions)

    def params(self, vector: Vector | Array) -> PyTree:
        parameters = self.problem.parameters
        return parameters.combine(parameters.unravel(jnp.asarray(vector, self.dtype)))

    def _derivatives(self, fn: Callable[..., PyTree], *vectors: Vector) -> PyTree:
        """`fn(value, *vectors)`, which must be linear in `value`, the objective's function."""
        problem, scorer = self.problem, self.problem.scorer
        if vectors[-1].ndim > 1:  # Each of several directions takes the memory of a chunk.
            rows = 2 * working_size() / self._row_entries / len(vectors[-1])
            scorer = dataclasses.replace(scorer, chunk_size=max(int(rows), 1))

        def value(piece: Piece, vector: Float[Array, " free"]) -> Scalar:
            params = self.params(vector)
            penalty = problem.penalty_of(params) / self._pieces.count
            share = scorer.share_of(params, piece, problem.key)
            return (share + penalty).astype(self.dtype)

        given = [vector.astype(self.dtype, copy=False) for vector in vectors]
        with self.precision():
            if fn not in self._compiled:
                self._compiled[fn] = self._pieces.compile_sum(
                    lambda piece, *arguments: fn(functools.partial(value, piece), *arguments),
                    *given,
                    identity=self._identity and (self._identity, fn),
                )
            return self._compiled[fn](*given)

    def _penalty_of(self, vector: Array) -> Scalar:
        return jnp.asarray(self.problem.penalty_of(self.params(vector)))

    @functools.cached_property
    def _penalty_slope(self) -> Callable[..., PyTree]:
        return compile_for(functools.partial(_value_and_grad, self._penalty_of), self.start)

    @functools.cached_property
    def _penalty_product(self) -> Callable[..., PyTree]:
        return compile_for(functools.partial(_product, self._penalty_of), self.start, self.start)

    def penalty(self, at: Vector) -> Iterate:
        if self.problem.penalty is None:
            return Iterate(at, 0.0, np.zeros_like(at))
        value, grad = self._penalty_slope(at.astype(self.dtype))
        return Iterate(at, float(value), np.asarray(grad, float))

    def evaluate(self, at: Vector) -> Iterate:
        if self._latest is not None and at is self._latest.at:
            return self._latest
        at = at.astype(self.dtype).astype(float, copy=False)
        if self._latest is None or not np.array_equal(at, self._latest.at):
            self._latest = self._from_statistics(at) or self._from_rows(at)
        return self._latest

    def _from_rows(self, at: Vector) -> Iterate:
        if self._is_lean:
            value, grad = self._derivatives(_value_and_grad, at)
        else:
            (value, grad), _ = self._derivatives(_both, at, np.zeros_like(at))
        return Iterate(at, float(value), np.asarray(grad, float))

    def _from_statistics(self, at: Vector) -> Iterate | None:
        if self._gram is None or self._origin is None:
            return None
        (_, level, slope), change = self._origin, self._gram.times(at)
        value = level + float(at @ (slope + change / 2))
        is_accurate = abs(level) + self._gram.diagonal @ at**2 <= _MOST_CANCELLED * abs(value)
        return Iterate(at, value, slope + change) if is_accurate else None

    def hessian(self, at: Vector, block: slice) -> Float[np.ndarray, "block block"]:
        """The columns for the entries `block`, in those rows."""
        places = np.arange(len(at))[block]
        self._expect_products(at, len(places))
        together = self._gram is None and len(places) * self._work >= _WORTH_COMPILING
        width, columns = even_split(len(at), _DIRECTIONS_AT_ONCE)[1] if together else 1, []
        for first in range(0, len(places), width):
            units = 1.0 * (np.resize(places[first:], width)[:, None] == np.arange(len(at)))
            if together:
                columns.append(np.asarray(self._derivatives(_products, at, units), float)[:, block])
            else:
                columns.append(self.hessian_product(at, units[0])[block])
        return np.vstack(columns)[: len(places)]

    def hessian_product(self, at: Vector, direction: Vector, grad: Vector | None = None) -> Vector:
        self._num_products += 1
        self._expect_products(at, max(self._num_products, _PATH_PRODUCTS * self._many_calls))
        if self._gram is None:
            return self._product_from_rows(at, direction, grad)
        return self._gram.times(direction) + self._product_of_penalty(at, direction)

    def _product_of_penalty(self, at: Vector, direction: Vector) -> Vector | float:
        if self.problem.penalty is None:
            return 0.0
        given = at.astype(self.dtype), direction.astype(self.dtype)
        return np.asarray(self._penalty_product(*given), float)

    def _product_from_rows(self, at: Vector, direction: Vector, grad: Vector | None) -> Vector:
        # A float32 model has little range to spare.
        unit = direction / (length := np.abs(direction).max() or 1)
        if not self._is_lean:
            return length * np.asarray(self._derivatives(_both, at, unit)[1][1], float)
        if self._by_differences and grad is not None:
            # A quadratic's gradient changes by exactly the product, so one program does for both.
            if (far := self._from_rows(at + _FAR * unit)).is_finite():
                return length / _FAR * (far.grad - grad)
            self._by_differences = False  # The log-density is not finite so far away.
        return length * np.asarray(self._derivatives(_product, at, unit), float)

    def _expect_products(self, at: Vector, count: int) -> None:
        """Form the Hessian of a quadratic, if that is cheaper than `count` passes over the rows."""
        if self._has_tried_gram or not self.is_quadratic or count * self._work < _WORTH_COMPILING:
            return
        # It takes at least as many directions as a term has parameters.
        if (terms := self._terms) is None or count < min(len(at), 4 * len(at) / terms.count):
            return
        self._has_tried_gram = True
        if (gram := form_gram(terms, at.astype(self.dtype), self._pieces, self._identity)) is None:
            return
        # A few rows have shown which parameters each term involves, and others may differ.
        probe = gram.probe()
        product = self._product_from_rows(at, probe, self.evaluate(at).grad)
        if gram.agrees(probe, product := product - self._product_of_penalty(at, probe), self.eps):
            self._gram = gram.with_twins(product)
            if self._many_calls and terms.is_everywhere and self.problem.penalty is None:
                self._origin = self._from_rows(np.zeros_like(at))

    @functools.cached_property
    def _terms(self) -> SquaredTerms | None:
        def of_row(vector: Array, row: PyTree) -> Scalar:
            key = row_key(self.problem.key, row[2])
            with full_precision():
                return self.problem.scorer.of_row(self.params(vector), row[0], row[1], key)

        return squared_terms(trace(of_row, self.start, (*self._pieces.read(0)[:2], np.int32(0))))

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

    def row_terms(
        self, at: Vector, order: Int[np.ndarray, " rows"] | None
    ) -> Iterator[tuple[Int[np.ndarray, " block"], Float[np.ndarray, "block free"]]]:
        """Blocks of row numbers, in `order`, and each row's share times its centred gradient."""
        mean = self.evaluate(at).grad - self.penalty(at).grad
        for index, grads in self._row_gradients(order):
            terms = grads(at) - mean
            terms *= self._pieces.shares(index)[:, None]
            yield index, terms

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
            changes = changes[0] if len(changes) == 1 else np.concatenate(changes, 1)
            changes *= shares[:, None]
            yield index, shares, changes

    def _row_gradients(
        self, order: Int[np.ndarray, " rows"] | None, with_hessians: bool = False
    ) -> Iterator[tuple[Int[np.ndarray, " block"], Callable[[Vector], np.ndarray]]]:
        problem, devices = self.problem, self.problem.devices
        entries = len(self.start) * (1 + with_hessians * len(self.start))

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

        def on_host(fn: Callable[..., Array], block: Block, at: Vector) -> np.ndarray:
            return np.asarray(fn(at.astype(self.dtype), block.rows), float)[block.real]

        compiled = None
        identity = self._identity and (self._identity, of_block.__code__, with_hessians)
        for block in self._pieces.blocks(order, working_size() / 4 / entries):
            compiled = compiled or devices.compile(
                of_block, self.start, block.rows, identity=identity
            )
            yield block.numbers, functools.partial(on_host, compiled, block)


def precise_objective(
    problem: Problem, dtype: type | None = None, many_calls: bool = False
) -> tuple[Objective, str | None]:
    """The objective in float64, whatever JAX's flag says, unless `dtype` or the model objects.

    This is the one choice of precision in a fit. The text says how the model limits it, if it does.
    """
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

    objective = in_best_precision(attempt, dtype)
    if refusals:
        return objective, f"The fit uses float32, because the model {refusals[0]} for more digits."
    if objective.dtype == np.float64 and objective.eps > np.finfo(float).eps:
        return objective, (
            "The model casts to a precision below float64, so the fit uses tolerances for "
            "float32. Remove the cast for more digits."
        )
    return objective, None
