"""A model bound to its parameters, its domain and the layout of a point."""

import copy
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.cluster.vq
from jaxtyping import Array, Bool, DTypeLike, Float, Int, PyTree

from .._compiler.degree import polynomial_degree
from .._compiler.integers import without_wrapping
from .._compiler.program import Program, Var, trace
from .._compiler.rewrites.restacking import restacked
from .._core.parameters import Parameters, with_floats_in, with_jax_arrays
from .._core.precision import full_precision, using_x64
from .._core.types import AnyRule, Model, Scalar, Shape, Vector
from .._data.rows import Rows
from .._domains.base import Domain
from .._domains.charts import Table
from .._domains.named import as_table, contains, each_domain, map_parts, ravel_point, split_like
from .._rules.base import Declared, Path, declared, inferred_order
from .._rules.product import as_model_takes
from .batched import Batched
from .model import call_model

_Kept = TypeVar("_Kept")
Columns = Int[np.ndarray, " chosen"]
ColumnFlags = Bool[np.ndarray, " columns"]
PerPoint = Float[np.ndarray, " points"]
RowNumbers = Int[np.ndarray, " rows"]

# Large points get fewer guide rows, down to the least.
_LEAST_ROWS, _MOST_ROWS, _MOST_ENTRIES = 32, 5000, 2**20
# Far rows are sought in so many blocks of the data, by their distance from so many of the sample.
_MOST_BLOCKS, _CENTRES = 32, 32
_POINTS_PER_CALL = 32
_MOST_NAMED = 6


class Guide(NamedTuple):
    """A bounded sample of the data: its rows, their numbers, and how many they stand for.

    `types` are the data's own, where gaps have made floats of the rows.
    """

    rows: Rows
    numbers: RowNumbers
    total: int
    column_names: Sequence[object] | None
    covariate_names: Sequence[object] | None = None
    types: PyTree = None


def guide_from(rows: Rows, column_names: Sequence[object] | None = None) -> Guide:
    """The same sample each time, with any rows that lie far from it, as a copy on the host."""
    rng = np.random.default_rng(0)
    width = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows.data))
    most = int(np.clip(_MOST_ENTRIES // width, _LEAST_ROWS, _MOST_ROWS))
    counts, weights = rows.counts, rows.own_weights
    if weights is not None:
        # Keeping each row in proportion to its weight gives a sample of the weighted law.
        # The cap stops a few heavy rows from leaving no sample at all.
        odds = np.minimum(weights / np.quantile(weights[weights > 0], 0.8), 1.0)
        counts = rng.random(rows.size) < odds if counts is None else rng.binomial(counts, odds)
    total = rows.size if counts is None else int(counts.sum())
    numbers = rng.choice(total, min(total, most), replace=False)
    numbers = numbers if counts is None else np.searchsorted(np.cumsum(counts), numbers, "right")
    # Rows that are spread over processes would have to travel.
    if rows.num_used() > most and rows.owners is None:
        # The least and the greatest label show whether any is out of range.
        whole = [a for a in jax.tree.leaves(rows[:2]) if isinstance(a, np.ndarray) and a.size]
        ends = [
            f(a) // a[0].size for a in whole if a.dtype.kind in "iu" for f in (np.argmin, np.argmax)
        ]
        far = np.append(_far_rows(rows, numbers)[: most // 32], ends).astype(int)
        numbers = np.append(numbers := numbers[: most - len(far)], np.setdiff1d(far, numbers))
    chosen = rows._replace(weights=weights, counts=None).take(numbers := np.sort(numbers))
    return Guide(jax.tree.map(np.asarray, chosen), numbers, rows.num_used(), column_names)


def _far_rows(rows: Rows, sample: RowNumbers) -> RowNumbers:
    """Those that are much further from the sample than its own rows are apart, furthest first."""
    table, used = as_table(rows.take(sample)[:2]), rows.used()
    centre, spread = table.mean(0), np.where(np.ptp(table, axis=0) > 0, table.std(0), 1)

    def standardised(points: Table) -> Table:
        points -= centre
        points /= spread
        points[np.isnan(points)] = 0
        return points

    def distances(numbers: RowNumbers, others: Table) -> PerPoint:
        points = standardised(as_table(rows.take(numbers)[:2]))
        return scipy.cluster.vq.vq(points, others, check_finite=False)[1]

    # A few centres rule out nearly every row, at little cost.
    own = scipy.cluster.vq.vq(standardised(table), table[:_CENTRES], check_finite=False)[1]
    blocks = np.array_split(used, min(len(used), 1 + len(used) * len(centre) // _MOST_ENTRIES))
    blocks = blocks[:: math.ceil(len(blocks) / _MOST_BLOCKS)]
    rough = np.concatenate([distances(block, table[:_CENTRES]) for block in blocks])
    limit = 1.5 * np.quantile(own, 0.99) + 1e-3
    count = np.clip(np.sum(rough > limit), 1, len(sample) // 8 + 1)
    suspects = np.concatenate(blocks)[np.argsort(-rough)[:count]]
    # A row or two of a far group may be in the sample by chance.
    exact = distances(suspects, table[np.argsort(own)[: max(len(own) - 4, 1)]])
    return suspects[np.argsort(-exact)[: np.sum(exact > limit)]]


class Part(NamedTuple):
    """The entries of a point that share a domain, and a rule if there is one."""

    path: Path
    declared: Declared
    shape: Shape
    columns: Columns

    @property
    def domain(self) -> Domain | None:
        return self.declared.domain if isinstance(self.declared.domain, Domain) else None

    @property
    def is_on_surface(self) -> bool:
        return self.domain is not None and self.domain._is_surface


class Density:
    """An unnormalised law: the checks, the sampler, the tests of fit and the plots all read one.

    Its methods on the host take points as rows like those of `table`, which holds the guide's, and
    compute in `dtype`. Nothing is traced until it is needed.

    Args:
        params: a fixed tree, or `Parameters`, whose free entries `at` can then move.
        rule: a scoring rule, or just what is declared of a point, as by `on_domain`.
    """

    def __init__(
        self,
        logdensity: Model,
        params: PyTree | Parameters,
        rule: AnyRule | Declared,
        guide: Guide,
        dtype: DTypeLike,
    ):
        self.logdensity, self.guide, self.dtype = logdensity, guide, np.dtype(dtype)
        self.rule, self.declared = None if isinstance(rule, Declared) else rule, declared(rule)
        self.parameters = params if isinstance(params, Parameters) else None
        self.vector: Vector = self.parameters.start if self.parameters else np.zeros(0)
        self._params, self._kept = params, {}
        self.domain, self.table = self.declared.domain, as_table(guide.rows.data)
        sizes = [leaf[0].size for leaf in jax.tree.leaves(guide.rows.data)]
        self._first_columns = np.cumsum([0, *sizes[:-1]])
        self.parts: list[Part] = []
        for path, own, points in self.declared.parts_of(guide.rows.data):
            size = sum(leaf[0].size for leaf in jax.tree.leaves(points))
            if self.rule and own.order is None:
                own = own._replace(order=inferred_order(self.rule, guide.rows.take(0).data, path))
            shape = (size,) if isinstance(points, dict) else points.shape[1:]
            first = sum(len(part.columns) for part in self.parts)
            self.parts.append(Part(path, own, shape, np.arange(first, first + size)))
        self.lower, self.upper = np.hstack([_bounds(part) for part in self.parts])
        self.knows_domain = self.by_column(lambda part: part.declared.knows_domain)
        self.orders = self.by_column(lambda part: part.declared.order)
        self.is_discrete = self.by_column(lambda part: part.declared.is_discrete)
        self.is_continuous = self.by_column(lambda part: part.declared.is_continuous)

    def at(self, vector: Vector) -> "Density":
        """The same model at other values of the free parameters. It compiles nothing anew."""
        moved = copy.copy(self)
        moved.vector = vector
        return moved

    def in_precision(self, dtype: DTypeLike) -> "Density":
        """The same law in another float type. It raises `TypeError` if the model refuses that."""
        other = copy.copy(self)
        other.dtype, other._kept = np.dtype(dtype), {}
        _ = other.program
        return other

    def on(self, rows: Rows) -> "Density":
        """The same model, guided by other rows."""
        guide = Guide(*guide_from(rows)[:3], *self.guide[3:])
        return Density(self.logdensity, self._params, self.rule or self.declared, guide, self.dtype)

    def nudged(self) -> "Density":
        """At nearby parameters, without the zeros and symmetries that starts often have."""
        offset = self.parameters.nudged() - self.parameters.start if self.parameters else 0
        return self.at(self.vector + offset)

    def kept(self, name: Hashable, make: Callable[[], _Kept]) -> _Kept:
        """`make()`, found once in this precision for all values of the free parameters."""
        if name not in self._kept:
            with using_x64(self.dtype == np.float64):
                self._kept[name] = make()
        return self._kept[name]

    # Under a trace.

    def params(self, vector: Float[Array, " free"] | None = None) -> PyTree:
        """The whole tree, with every float in `dtype`."""
        if self.parameters is None:
            return with_jax_arrays(with_floats_in(self.dtype, self._params))
        free = jnp.asarray(self.vector if vector is None else vector, self.dtype)
        return self.parameters.combine(self.parameters.unravel(free))

    def __call__(self, params: PyTree, x: PyTree, covariates: PyTree, **keywords: Array) -> Scalar:
        """ℓ(x)."""
        model = functools.partial(call_model, self.logdensity, self.declared, params)
        with full_precision():
            return without_wrapping(lambda x: model(x, covariates, **keywords), x)

    def point(self, row: Float[Array, " columns"]) -> PyTree:
        """A row of the table, with the structure and the types that the model takes."""
        return split_like(self._point_type, row)

    def nearest(self, row: Float[Array, " columns"]) -> PyTree:
        """The point, brought back onto any surface of its domain."""
        return map_parts(lambda domain, x: domain._nearest(x), self.domain, self.point(row))

    @property
    def _point_type(self) -> PyTree:
        def typed(vector: Array, x: PyTree, covariates: PyTree) -> PyTree:
            params = self.params(vector)
            return as_model_takes(self.declared, lambda x: self(params, x, covariates), x)

        def find() -> PyTree:
            # A rule that declares nothing may still differentiate in x.
            leaves, tree = jax.tree.flatten(self.guide.rows.take(0).data)
            pairs = zip(leaves, self.is_continuous[self._first_columns], strict=True)
            x = tree.unflatten(leaf.astype(float) if is_real else leaf for leaf, is_real in pairs)
            given = with_floats_in(self.dtype, (self.vector, x, self.covariates(0)))
            return jax.eval_shape(typed, *given)

        return self.kept("point", find)

    # On the host.

    def covariates(self, rows: RowNumbers | int) -> PyTree:
        """Those of some guide rows."""
        chosen = jax.tree.map(lambda array: array[rows], self.guide.rows.covariates)
        return with_floats_in(self.dtype, chosen)

    def for_points(self, name: Hashable, function: Callable[..., PyTree]) -> Batched:
        """`function(shared, *row)` for each row of some arrays, kept under `name`."""

        def of_batch(shared: PyTree, *arrays: PyTree) -> PyTree:
            return jax.vmap(functools.partial(function, shared))(*arrays)

        return self.kept(name, lambda: Batched(of_batch, _POINTS_PER_CALL, self.dtype))

    def evaluate(self, points: Table, rows: RowNumbers | None = None) -> tuple[PerPoint, Table]:
        """ℓ and ∇ℓ, with the covariates of these guide `rows`, or else of the first."""

        def of_point(vector: Array, row: Array, covariates: PyTree) -> tuple[Array, Array]:
            def model(row: Array) -> Scalar:
                return self(self.params(vector), self.point(row), covariates)

            has_columns = len(self._first_columns) > 1
            return jax.value_and_grad(
                functools.partial(restacked, model) if has_columns else model
            )(row)

        covariates = self.covariates(np.zeros(len(points), int) if rows is None else rows)
        return self.for_points("evaluate", of_point)(self.vector, points, covariates)

    def contains(self, points: Table) -> Bool[np.ndarray, " points"]:
        if self.domain is None:
            return np.ones(len(points), bool)
        test = self.for_points("contains", lambda _, row: contains(self.domain, self.point(row)))
        return test((), points)

    def on_surfaces(self, points: Table) -> Table:
        """`nearest` for each row."""
        if not any(domain._is_surface for domain in each_domain(self.domain)):
            return points
        move = self.for_points("nearest", lambda _, row: ravel_point(self.nearest(row))[0])
        return move((), points)

    def by_column(self, read: Callable[[Part], Any]) -> np.ndarray:
        """Something of each part, repeated for its columns."""
        return np.hstack([np.full(len(part.columns), read(part)) for part in self.parts])

    @property
    def is_float(self) -> ColumnFlags:
        """The columns that the model takes as floats, and not as indices or conditions."""
        leaves = jax.tree.leaves(self._point_type)
        flags = [jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves]
        return np.repeat(flags, [leaf.size for leaf in leaves])

    def describe(self, columns: Sequence[int] | Columns) -> str:
        """Some columns in the user's words, to follow "in"."""
        return describe_columns(self.guide.rows.data, self.guide.column_names, columns)

    # The traced model, for the compiler's analyses.

    @property
    def free_arrays(self) -> list[np.ndarray]:
        """The leaves that have free entries, at their starting values."""
        return with_floats_in(self.dtype, self.parameters.free_leaves()) if self.parameters else []

    @property
    def program(self) -> Program:
        """ℓ, whose inputs are the `free_arrays`, then the point's leaves, then any covariates."""

        def of_arrays(arrays: list[Array], x: PyTree, covariates: PyTree) -> Scalar:
            if (parameters := self.parameters) is None:
                return self(self.params(), x, covariates)
            floats = parameters.from_arrays(arrays, self.dtype)
            return self(parameters.combine(floats), x, covariates)

        return self.kept(
            "program",
            lambda: trace(of_arrays, self.free_arrays, self._point_type, self.covariates(0)),
        )

    @property
    def estimated(self) -> Sequence[Var]:
        """The inputs of `program` that hold the free parameters."""
        return self.program.inputs[: len(self.free_arrays)]

    def variables(self, columns: ColumnFlags) -> list[Var]:
        """The inputs of `program` that hold these columns."""
        leaves = zip(self.program.inputs[len(self.estimated) :], self._first_columns, strict=False)
        return [var for var, start in leaves if columns[start]]

    def degree_in(self, variables: Sequence[Var]) -> float:
        """The degree of ℓ as a polynomial in some inputs of `program`, or infinity."""
        return polynomial_degree(self.program, [var in variables for var in self.program.inputs])[0]

    @property
    def degree(self) -> float:
        """That in the entries of x that are not discrete, or in all of them if there are none."""
        moving = ~self.is_discrete | self.is_discrete.all()
        return self.kept("degree", lambda: self.degree_in(self.variables(moving)))


def describe_columns(
    data: PyTree, names: Sequence[object] | None, columns: Sequence[int] | Columns
) -> str:
    """Some columns of the table of `data` in the user's words, to follow "in"."""

    def name(column: int) -> str:
        for path, leaf in jax.tree.leaves_with_path(data):
            if path and column < leaf[0].size:
                found = repr(path[0].key) + jax.tree_util.keystr(path[1:])
                return found if leaf.ndim == 1 else f"{found}[{column}]"
            column -= leaf[0].size if path else 0
        return repr(names[column]) if names else str(column)

    if not (names or isinstance(data, dict)) and data[0].size == 1:
        return "`data`"
    listed = ", ".join(name(int(column)) for column in columns[:_MOST_NAMED])
    more = f" and {len(columns) - _MOST_NAMED} more" if len(columns) > _MOST_NAMED else ""
    return f"column{'s' * (len(columns) > 1)} {listed}{more} of `data`"


def from_table(table: Table, like: PyTree) -> PyTree:
    """The rows as stacked points in float64, with the structure and shapes of the stack `like`."""
    leaves, tree = jax.tree.flatten(like)
    pieces = np.split(table, np.cumsum([math.prod(leaf.shape[1:]) for leaf in leaves])[:-1], 1)
    return tree.unflatten(
        piece.reshape(len(table), *leaf.shape[1:])
        for piece, leaf in zip(pieces, leaves, strict=True)
    )


def _bounds(part: Part) -> Float[np.ndarray, "2 columns"]:
    box = part.domain._bounds(part.shape) if part.domain else (-np.inf, np.inf)
    return np.array([np.broadcast_to(np.asarray(b, float), part.shape).ravel() for b in box])
