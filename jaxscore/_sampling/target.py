"""A model and its guide rows, as a density of one vector of coordinates and discrete sites."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, DTypeLike, Float, PyTree

from .._compiler.compile_cache import compile_for
from .._compiler.footprint import footprint, working_size
from .._compiler.program import trace
from .._core.precision import using_x64
from .._core.types import Scalar, Shape
from .._domains.base import Domain
from .._domains.charts import BoxChart, Chart, SimplexChart, Table, chart_of
from .._domains.discrete import Finite
from .._domains.named import Domains
from .._domains.region import Region
from .._rules.base import declared
from .._rules.product import as_model_takes
from .request import GuidedModel, rule_on

Particle = Float[Array, " columns"]
# In nats.
_FLOAT32_ERROR = 2e-3
_MOST_STATES = 2**20
# Entries in one call of the model, which is enough to hide the cost of the call.
_BATCH_ENTRIES, _BATCH_ROWS = 2**18, 2048


@dataclasses.dataclass(frozen=True)
class PointPart:
    """The leaves that share a domain. `chart` is None for discrete sites and a user's domain."""

    domain: Domain | None
    chart: Chart | None
    shape: Shape
    entries: slice
    columns: slice

    @property
    def is_discrete(self) -> bool:
        return self.domain is not None and self.domain._is_discrete

    @property
    def is_own(self) -> bool:
        return self.chart is None and not self.is_discrete

    @functools.cached_property
    def states(self) -> np.ndarray | None:
        if not isinstance(self.domain, Finite):
            return None
        if len(self.domain.states) > _MOST_STATES:
            raise ValueError(f"A site has more than {_MOST_STATES:,} states, which is the limit.")
        return np.sort(np.array(self.domain.states, float))


class Values(NamedTuple):
    """The log-density of the coordinates, which may be NaN, and whether floats resolve x."""

    logs: Float[np.ndarray, " rows"]
    is_resolved: Bool[np.ndarray, " rows"]
    entries: Table

    @property
    def known(self) -> Float[np.ndarray, " rows"]:
        return np.where(self.is_resolved & (self.logs < np.inf), self.logs, -np.inf)


class Target:
    """A particle has `smooth` continuous columns, and then the values of the discrete sites."""

    def __init__(self, request: GuidedModel, dtype: DTypeLike):
        self.request, self.dtype, self.model = request, np.dtype(dtype), request.model(dtype)
        self.rows = as_table(request.guide)
        self.parts = _parts(request.domain, request.guide)
        self.size = max(part.columns.stop for part in self.parts)
        self.smooth = sum(_length(p.columns) for p in self.parts if not p.is_discrete)
        self.sites = [part for part in self.parts if part.is_discrete]
        self.own = [part for part in self.parts if part.is_own]
        self.guide = self.coordinates(self.rows)

        def first(leaf: np.ndarray) -> Array:
            return jnp.asarray(leaf[0], dtype if leaf.dtype.kind not in "biu" else None)

        example = jax.tree.map(first, request.guide)
        self._like = as_model_takes(declared(rule_on(request.domain)), self.model, example)
        program = trace(self.log_density, jnp.zeros(self.size, dtype))
        self._entries_each = self.size + footprint(program, program.descendants(program.inputs))
        self.batch = int(np.clip(_BATCH_ENTRIES // self.size, 16, _BATCH_ROWS))

    def narrowed(self, table: Table) -> "Target":
        """In float32, which is several times faster, if the user works in it and nothing is lost.

        Beside a bound something always may be.
        """
        has_bounds = any(isinstance(part.chart, BoxChart | SimplexChart) for part in self.parts)
        if self.request.has_x64 or self.dtype == np.float32 or has_bounds:
            return self
        with using_x64(False):
            narrow = Target(self.request, np.float32)
            found = narrow.values(table).known
        is_alike = np.allclose(found, self.values(table).known, 0, _FLOAT32_ERROR)
        return narrow if is_alike else self

    def columns_of(self, test: Callable[[PointPart], bool]) -> Bool[np.ndarray, " columns"]:
        found = np.zeros(self.size, bool)
        for part in self.parts:
            found[part.columns] = test(part)
        return found

    def describe(self, columns: np.ndarray) -> str:
        """The entries of x that go with a few columns, for a message."""
        names = [
            f"x{jax.tree_util.keystr(path)}{list(index) or ''}"
            for path, leaf in jax.tree.leaves_with_path(self.request.guide)
            for index in np.ndindex(leaf.shape[1:])
        ]
        found = [
            f"`{names[part.entries.start + column - part.columns.start]}`"
            for column in columns[:4]
            for part in self.parts
            if part.columns.start <= column < part.columns.stop
        ]
        return ", ".join(found) + f" and {len(columns) - 4} more" * (len(columns) > 4)

    def coordinates(self, rows: Table) -> Table:
        table = np.empty((len(rows), self.size))
        for part in self.parts:
            x = rows[:, part.entries]
            if (states := part.states) is not None:
                x = states[np.searchsorted((states[1:] + states[:-1]) / 2, x)]
            table[:, part.columns] = part.chart.coordinates(x) if part.chart else x
        # A row on the boundary is moved to the nearest that is not.
        finite = np.ma.masked_invalid(table)
        lowest, highest = finite.min(0).filled(0), finite.max(0).filled(0)
        return np.clip(np.nan_to_num(table), lowest, highest)

    def of_entries(self, entries: Float[Array, " entries"]) -> Scalar:
        """ℓ, for the entries of all the leaves in one vector of floats."""
        return self.model(as_point_like(self._like, entries)).astype(self.dtype)

    def evaluate(self, particle: Particle) -> tuple[Scalar, Array, Array]:
        pieces, total = [], jnp.zeros((), self.dtype)
        resolved = inside = jnp.bool_(True)
        for part in self.parts:
            x = particle[part.columns]
            if part.chart:
                x, term, is_resolved = part.chart.point(x)
                total, resolved = total + term, resolved & is_resolved
            if part.domain is not None and (part.is_own or isinstance(part.domain, Region)):
                inside &= jnp.all(part.domain.contains(x.reshape(part.shape)))
            pieces.append(x)
        entries = jnp.concatenate(pieces)
        return jnp.where(inside, total + self.of_entries(entries), -jnp.inf), resolved, entries

    def log_density(self, particle: Particle) -> Scalar:
        """The same, with −inf wherever it is not known."""
        value, is_resolved, _ = self.evaluate(particle)
        return jnp.where(is_resolved & (value < jnp.inf), value, -jnp.inf)

    def for_each(self, function: Callable[..., PyTree], *arrays: PyTree, cost: int = 1) -> PyTree:
        """`vmap`, in chunks if `cost` evaluations of the model for each row need much memory."""
        count = len(jax.tree.leaves(arrays)[0])
        most = max(4 * working_size() / (cost * self._entries_each), 1)
        if count <= most:
            return jax.vmap(function)(*arrays)
        size = 2 ** int(math.log2(most))
        return jax.lax.map(lambda row: function(*row), arrays, batch_size=size)

    def batched(self, function: Callable[[Particle], PyTree]) -> Callable[[Table], PyTree]:
        """`function` for any number of rows on the host, from one compiled program."""
        example = np.zeros((self.batch, self.size), self.dtype)
        compiled = compile_for(lambda block: self.for_each(function, block), example)

        def join(count: int, *blocks: Array) -> np.ndarray:
            whole = np.concatenate(blocks)[:count]
            return whole.astype(float, copy=False) if whole.dtype.kind == "f" else whole

        def run(table: Table) -> PyTree:
            starts = range(0, len(table), self.batch)
            blocks = (np.resize(table[i : i + self.batch], example.shape) for i in starts)
            with np.errstate(over="ignore"):
                results = [compiled(block.astype(self.dtype, copy=False)) for block in blocks]
            return jax.tree.map(functools.partial(join, len(table)), *results)

        return run

    def values(self, table: Table) -> Values:
        return Values(*self._values(table))

    @functools.cached_property
    def _values(self) -> Callable[[Table], PyTree]:
        return self.batched(self.evaluate)

    @functools.cached_property
    def gradients(self) -> Callable[[Table], Table]:
        """Those of the log-density, or 0 where they are not finite."""
        run = self.batched(jax.grad(self.log_density))
        return lambda table: np.nan_to_num(run(table), posinf=0, neginf=0)


def as_table(points: PyTree) -> Table:
    leaves = jax.tree.leaves(points)
    return np.hstack([np.asarray(leaf, float).reshape(len(leaf), -1) for leaf in leaves])


def as_point_like(like: PyTree, entries: PyTree, leading: Shape = ()) -> PyTree:
    """The last axis of `entries`, split into leaves with the shapes and types of `like`."""
    leaves, tree = jax.tree.flatten(like)
    ends = np.cumsum([0, *(leaf.size for leaf in leaves)]).tolist()
    return tree.unflatten(
        entries[..., a:b].reshape((*leading, *leaf.shape)).astype(leaf.dtype)
        for a, b, leaf in zip(ends, ends[1:], leaves, strict=False)
    )


def named_parts(domain: Domains, points: PyTree) -> Iterator[tuple[Domain | None, PyTree]]:
    if isinstance(domain, Mapping):
        for name in sorted(domain):
            yield from named_parts(domain[name], points[name])
    else:
        yield domain, points


def _parts(domain: Domains, guide: PyTree) -> list[PointPart]:
    parts, entry = [], 0
    for own, points in named_parts(domain, guide):
        like = jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:]), points)
        size = sum(leaf.size for leaf in jax.tree.leaves(like))
        shape = (size,) if isinstance(like, dict) else like.shape
        if own is not None and isinstance(like, dict):
            floats = jax.tree.map(jnp.asarray, like)
            own = own._for_vector(functools.partial(as_point_like, floats))
        chart = chart_of(own, shape)
        parts.append(PointPart(own, chart, shape, slice(entry, entry + size), slice(0)))
        entry += size
    column = 0
    for place in sorted(range(len(parts)), key=lambda place: parts[place].is_discrete):
        part = parts[place]
        width = part.chart.size if part.chart else _length(part.entries)
        parts[place] = dataclasses.replace(part, columns=slice(column, column + width))
        column += width
    return parts


def _length(span: slice) -> int:
    return span.stop - span.start
