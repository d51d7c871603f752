"""A sample of the rows as a table, and what the rule declares about each column."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._compiler.program import trace
from .._domains.base import Domain
from .._rules.base import Declared, Path, declared
from .._scoring.problem import Problem

Table = Float[np.ndarray, "rows columns"]
Columns = Int[np.ndarray, " chosen"]
ColumnFlags = Bool[np.ndarray, " columns"]

# More rows would find fainter edges, and slow every fit. Large points get fewer, down to the least.
_LEAST_ROWS, _MOST_ROWS, _MOST_ENTRIES = 32, 5000, 2**20
_MOST_NAMED = 6
_EVERYWHERE = -np.inf, np.inf


class Part(NamedTuple):
    """The columns that one rule scores. Its `order` has been inferred if it was not declared."""

    rule: Declared
    columns: Columns


class Sample:
    """`table` has a row for each sampled point, and a column for each entry of its leaves."""

    def __init__(self, problem: Problem, column_names: Sequence[object] | None):
        self.rule, self._names = declared(problem.scorer.rule), column_names
        self.numbers = _sampled_rows(problem)
        self.rows = problem.rows.take(self.numbers)
        self.table = as_table(self.rows.data)
        self.parts: list[Part] = []
        bounds, start = [], 0
        for path, rule, piece in self.rule.parts_of(self.rows.take(0).data):
            size = sum(map(np.size, jax.tree.leaves(piece)))
            order = _inferred_order(problem, path) if rule.order is None else rule.order
            self.parts.append(Part(rule._replace(order=order), np.arange(start, start + size)))
            shape, start = (size,) if isinstance(piece, dict) else np.shape(piece), start + size
            box = rule.domain._bounds(shape) if isinstance(rule.domain, Domain) else _EVERYWHERE
            bounds.append([np.broadcast_to(np.asarray(b, float), shape).ravel() for b in box])
        self.lower, self.upper = np.hstack(bounds)
        self.orders = self._by_column("order")
        self.knows_domain, self.is_discrete = map(self._by_column, ("knows_domain", "is_discrete"))
        self.noise_scales, self.reaches = map(self._by_column, ("noise_scale", "reach"))
        self.is_continuous = self._by_column("is_continuous")

    def _by_column(self, declaration: str) -> np.ndarray:
        return np.hstack([np.full(len(c), getattr(rule, declaration)) for rule, c in self.parts])

    def describe(self, columns: Sequence[int] | Columns) -> str:
        """Some columns by name, to follow "in"."""
        if self.table.shape[1] == 1 and not (self._names or isinstance(self.rows.data, dict)):
            return "`data`"
        names = ", ".join(self._name(int(column)) for column in columns[:_MOST_NAMED])
        more = f" and {len(columns) - _MOST_NAMED} more" if len(columns) > _MOST_NAMED else ""
        return f"column{'s' * (len(columns) > 1)} {names}{more} of `data`"

    def _name(self, column: int) -> str:
        for path, leaf in jax.tree.leaves_with_path(self.rows.data):
            if path and column < leaf[0].size:
                name = repr(path[0].key) + jax.tree_util.keystr(path[1:])
                return name if leaf.ndim == 1 else f"{name}[{column}]"
            column -= leaf[0].size if path else 0
        return repr(self._names[column]) if self._names else str(column)


def as_table(arrays: PyTree) -> Table:
    return np.hstack([np.asarray(a, float).reshape(len(a), -1) for a in jax.tree.leaves(arrays)])


def _sampled_rows(problem: Problem) -> Int[np.ndarray, " rows"]:
    rows, rng = problem.rows, np.random.default_rng(0)
    width = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows.data))
    most = int(np.clip(_MOST_ENTRIES // width, _LEAST_ROWS, _MOST_ROWS))
    if rows.weights is None:
        return np.sort(rng.choice(rows.size, min(rows.size, most), replace=False))
    # Keeping each row in proportion to its weight gives a sample of the weighted law.
    # The cap stops a few heavy rows from leaving no sample at all.
    cap = np.quantile(rows.weights[rows.weights > 0], 0.8)
    kept = np.flatnonzero(rng.uniform(size=rows.size) * cap < rows.weights)
    return np.sort(rng.choice(kept, min(len(kept), most), replace=False))


def _inferred_order(problem: Problem, path: Path) -> int:
    """How many times, up to 2, the rule differentiates a density of the part at `path`."""
    reached = [0]

    def derivative(order: int, x: Array) -> Array:
        reached.append(order)
        if order == 2:
            return jnp.exp(x)
        noting = jax.custom_jvp(jnp.exp)
        noting.defjvps(lambda tangent, _, x: derivative(order + 1, x) * tangent)
        return noting(x)

    def logdensity(x: PyTree) -> Array:
        for name in path:
            x = x[name]
        return sum((derivative(0, leaf * 1.0).sum() for leaf in jax.tree.leaves(x)), jnp.zeros(()))

    try:
        rule, x = problem.scorer.rule, problem.rows.take(int(problem.rows.used()[0])).data
        trace(lambda x: rule(logdensity, x, key=problem.key), x)
    except (TypeError, ValueError):
        return 0  # The rule needs more of a density than this one has.
    return max(reached)
