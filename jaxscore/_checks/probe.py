"""Questions that the checks put to the model apart from its rule, and to the rule alone."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, DTypeLike, Float, Int, PyTree

from .._compiler.compile_cache import compile_for
from .._compiler.degree import polynomial_degree
from .._compiler.inspection import nonlinear_units
from .._compiler.program import Program, Var, trace
from .._core.precision import full_precision
from .._core.types import Vector
from .._data.pieces import cast_floats
from .._domains.named import contains, each_domain, map_parts, ravel_point
from .._domains.sphere import Sphere
from .._rules.base import without_noise
from .._rules.guards import guarded
from .._rules.product import as_model_takes
from .._scoring.problem import Problem
from .sample import ColumnFlags, Columns, Sample, Table

PerPoint = Float[np.ndarray, " points"]

# Every question is compiled for this many points, so that none is compiled twice.
_POINTS_PER_CALL = 32
# A model with fewer parameters, or a narrower layer, cannot put a spike on a single row.
_FEWEST_PARAMETERS, _FEWEST_UNITS = 24, 8
# Distances from the data's centre, in spreads, at which the support is followed outwards.
_REACHES = np.append(0, np.geomspace(0.1, 100, _POINTS_PER_CALL - 2))
# A question about each column is put to at most this many of them.
MOST_COLUMNS = 64


class Probe(Sample):
    """Use it in the precision in which it was made. Its points are rows like those of `table`."""

    def __init__(self, problem: Problem, column_names: Sequence[object] | None):
        super().__init__(problem, column_names)
        self.problem, self.dtype = problem, jax.dtypes.canonicalize_dtype(float)
        x, covariates, _ = cast_floats(self.rows.take(0), self.dtype)
        start = problem.parameters.start.astype(self.dtype)

        def coded(at: Array, x: PyTree, covariates: PyTree) -> PyTree:
            model = functools.partial(self.logdensity, problem.parameters.unravel(at))
            return as_model_takes(self.rule, lambda x: model(x, covariates), x)

        self._types, self._tree = jax.tree.flatten(jax.eval_shape(coded, start, x, covariates))
        self._starts = np.cumsum([0, *(leaf.size for leaf in self._types)])[:-1]
        floats = [jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in self._types]
        self.is_float = np.repeat(floats, [leaf.size for leaf in self._types]) | self.is_continuous

    def point(self, vector: Float[Array, " columns"]) -> PyTree:
        """A row of the table as the model takes it."""
        pieces = zip(jnp.split(vector, self._starts[1:]), self._types, self._starts, strict=True)
        return self._tree.unflatten(
            (piece if self.is_float[start] else piece.astype(like.dtype)).reshape(like.shape)
            for piece, like, start in pieces
        )

    def nearest(self, vector: Float[Array, " columns"]) -> PyTree:
        """The point, brought back onto any surface of its domain."""
        return map_parts(lambda domain, x: domain._nearest(x), self.rule.domain, self.point(vector))

    def on_surfaces(self, points: Table) -> Table:
        """`nearest` for each row, if the domain has a surface that is curved."""
        is_curved = any(isinstance(part, Sphere) for part in each_domain(self.rule.domain))
        return self._nearest((), points) if is_curved else points

    @functools.cached_property
    def _nearest(self) -> Callable[..., Table]:
        return self.for_points(lambda _, vector: ravel_point(self.nearest(vector))[0])

    def covariates(self, rows: Int[np.ndarray, "..."] | int, dtype: DTypeLike) -> PyTree:
        return cast_floats(jax.tree.map(lambda array: array[rows], self.rows.covariates), dtype)

    def logdensity(self, floats: PyTree, x: PyTree, covariates: PyTree) -> Array:
        with full_precision():
            return self.problem.scorer.model(self.problem.parameters.combine(floats), x, covariates)

    @functools.cached_property
    def program(self) -> Program:
        """The model, whose inputs are `estimated`, then the point's leaves, then any covariates."""
        parameters = self.problem.parameters

        def of_arrays(arrays: list[Array], x: PyTree, covariates: PyTree) -> Array:
            return self.logdensity(parameters.from_arrays(arrays, self.dtype), x, covariates)

        types = [
            jax.ShapeDtypeStruct(shape, self.dtype) for _, shape, _ in parameters.free_arrays()
        ]
        x = jax.eval_shape(self.point, self.table[0].astype(self.dtype))
        return trace(of_arrays, types, x, self.covariates(0, self.dtype))

    @property
    def estimated(self) -> Sequence[Var]:
        return self.program.inputs[: len(self.problem.parameters.free_arrays())]

    def slots(self, columns: ColumnFlags) -> list[Var]:
        """The inputs of `program` that hold these columns."""
        leaves = zip(self.program.inputs[len(self.estimated) :], self._starts, strict=False)
        return [slot for slot, start in leaves if columns[start]]

    def degree_in(self, slots: Sequence[Var]) -> float:
        return polynomial_degree(self.program, [slot in slots for slot in self.program.inputs])[0]

    @property
    def _moving(self) -> ColumnFlags:
        return self.is_continuous | ~self.is_continuous.any()

    @functools.cached_property
    def degree(self) -> float:
        """In the continuous entries of x, or in all of them if there are none."""
        return self.degree_in(self.slots(self._moving))

    @functools.cached_property
    def is_flexible(self) -> bool:
        """Whether the model can put a spike on a single point, as a network can."""
        moving = self._moving
        size, width, x = self.problem.parameters.size, moving.sum(), self.slots(moving)
        units = nonlinear_units(self.program, x, self.estimated)
        # One unit for each coordinate is a product of marginals, or of independent components.
        is_deep = units != width or size > 2 * width * (width + 1)
        if units >= _FEWEST_UNITS and size >= _FEWEST_PARAMETERS and is_deep:
            return True
        # A fixed basis must be far larger than the functions of pairs of coordinates would be.
        return min(nonlinear_units(self.program, x), size) >= max(_FEWEST_PARAMETERS, 4 * width**2)

    def evaluate(
        self, at: Vector, points: Table, rows: Int[np.ndarray, " points"] | None = None
    ) -> tuple[PerPoint, Table]:
        """ℓ and ∇ℓ, with the covariates of the sampled `rows`, or else of the first."""
        rows = np.zeros(len(points), int) if rows is None else rows
        return self._value_and_grad(at, points, self.covariates(rows, self.dtype))

    @functools.cached_property
    def _value_and_grad(self) -> Callable[..., tuple[PerPoint, Table]]:
        def of_point(at: Array, vector: Array, covariates: PyTree) -> tuple[Array, Array]:
            floats = self.problem.parameters.unravel(at)
            return jax.value_and_grad(lambda v: self.logdensity(floats, self.point(v), covariates))(
                vector
            )

        return self.for_points(of_point)

    def contains(self, points: Table) -> Bool[np.ndarray, " points"]:
        if self.rule.domain is None:
            return np.ones(len(points), bool)
        return (
            self.for_points(lambda _, v: contains(self.rule.domain, self.point(v)))((), points) > 0
        )

    def weights(self, points: Table, directions: Table) -> PerPoint:
        """How much the rule heeds curvature along each direction v: vᵀWv for the Hyvärinen rule.

        It is the change in score when a flat density is bent there, and NaN where there is none.
        """
        try:
            return np.abs(self._weights((), points, np.broadcast_to(directions, points.shape)))
        except (TypeError, ValueError):
            return np.full(len(points), np.nan)  # The rule needs more of a density than this.

    @functools.cached_property
    def _weights(self) -> Callable[..., PerPoint]:
        rule = without_noise(self.problem.scorer.rule)

        def of_point(_: PyTree, vector: Array, direction: Array) -> Array:
            def score(bend: Array) -> Array:
                def bent(y: PyTree) -> Array:
                    return -bend * jnp.sum(direction * (ravel_point(y)[0] - vector)) ** 2 / 2

                return guarded(rule, bent, self.point(vector), self.problem.key)

            return jnp.diff(jax.vmap(score)(jnp.arange(2, dtype=vector.dtype)))[0]

        return self.for_points(of_point)

    def axis(self, column: int) -> Vector:
        """A direction along one column, whose curvature is that of a law of the column's spread."""
        return (np.arange(self.table.shape[1]) == column) / (self.table[:, column].std() or 1)

    def goes_on(self, column: int, sign: float) -> bool:
        """Whether the support has no end that way.

        A rule with no domain may still weight a boundary away, so its weight must not fall.
        """
        values = sign * self.table[:, column]
        middle = np.argsort(values)[len(values) // 2]
        # The outermost row may lie in a dip of the weight that the other steps would pass over.
        steps = sign * np.sort([*_REACHES * (values.std() or 1), values.max() - values[middle]])
        path = np.tile(self.table[middle], (len(steps), 1))
        path[:, column] += np.round(steps) if self.is_discrete[column] else steps
        if not self.contains(path).all():
            return False
        if self.orders[column] < 2:
            return True
        weights = self.weights(path, self.axis(column))
        return bool(np.all(weights >= 0.9 * np.maximum.accumulate(weights)))

    def is_unweighted(self, columns: Columns) -> bool:
        """Whether the score is in the plain Hyvärinen rule's units, going by a few columns."""
        points = self.table[:: len(self.table) // 16 + 1]
        pairs = ((self.weights(points, self.axis(c)), self.axis(c)[c] ** 2) for c in columns[:4])
        return all(np.allclose(weights, plain, 1e-2, 0) for weights, plain in pairs)

    def for_points(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`function(shared, *row)` for each row of some arrays, NumPy in and out."""
        compiled: list[Callable[..., PyTree]] = []

        def run(shared: PyTree, *arrays: PyTree) -> PyTree:
            count, found = len(arrays[0]), []
            for start in range(0, count, _POINTS_PER_CALL):
                index = np.minimum(np.arange(start, start + _POINTS_PER_CALL), count - 1)
                block = jax.tree.map(lambda array, index=index: array[index], arrays)
                given = cast_floats((shared, *block), self.dtype)
                if not compiled:
                    mapped = jax.vmap(function, (None, *[0] * len(arrays)))
                    compiled.append(compile_for(mapped, *given))
                found.append(compiled[0](*given))
            return jax.tree.map(lambda *parts: np.concatenate(parts)[:count].astype(float), *found)

        return run
