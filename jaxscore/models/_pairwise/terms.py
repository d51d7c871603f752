"""A table's rows as the terms v of a pairwise model, ℓ = vᵀMv/2."""

import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Bool, Float

from ... import Circle, Finite, Interval
from .._columns import Column, Labels, Values
from .._tables import Numbers

Points = dict[str, Any]
Matrix = Float[np.ndarray, "terms terms"]
REAL, BOUNDED, ANGLE = "real", "bounded", "angle"
# An angle or a bounded number is summed over so many cells, to so many deviations past its rows.
_CELLS, _MARGIN = 100, 5


class Node:
    """A column as z = (x − centre)/scale.

    Attributes:
        kind: the name of its part of a point.
        names: those of its terms. It has `rank` independent ones among the rows.
        grid, widths: the middles and sizes of cells that cover it, unless it is real.
    """

    def __init__(self, column: Column, x: Values):
        self.name, self.centre, self.scale, self.rank = column.name, 0.0, 1.0, 1
        self.names, self.bounds, edges = [str(column.name)], (-math.inf, math.inf), np.zeros(1)
        if not np.ptp(x):
            raise ValueError(f"Column {self.name!r} is constant, so it has no edges. Leave it out.")
        if isinstance(column, Labels):
            self.kind, self.rank = f"{len(column.labels)} labels", len(np.unique(x)) - 1
            self.names = [f"{self.name}={label}" for label in column.labels[1:]]
            edges = np.arange(len(column.labels) + 1) - 0.5
        elif period := getattr(column.domain, "period", None):
            self.kind, self.scale, self.rank = ANGLE, period / math.tau, 2
            self.names = [f"cos({self.name})", f"sin({self.name})"]
            edges = np.linspace(0, math.tau, _CELLS + 1)
        elif column.domain is not None:
            raise ValueError(
                f"`Graph` has no model for column {self.name!r} on {column.domain!r}. Give it "
                "`Positive`, `Interval`, `Circle`, `Finite` or None."
            )
        else:
            self.kind = REAL if column.bounds == self.bounds else BOUNDED
            self.centre, self.scale = x.mean(), x.std()
            self.bounds, z = ((np.array(a) - self.centre) / self.scale for a in (column.bounds, x))
            ends = np.clip([z.min() - _MARGIN, z.max() + _MARGIN], *self.bounds)
            even = np.linspace(0, 1, _CELLS // 2)
            edges = np.union1d(np.interp(even, [0, 1], ends), np.quantile(z, even))
        self.edges, self.grid, self.widths = edges, (edges[1:] + edges[:-1]) / 2, np.diff(edges)
        self.is_discrete, self.has_square = isinstance(column, Labels), self.kind in (REAL, BOUNDED)

    def terms(self, z: Any, xp: types.ModuleType = np) -> Any:
        """A number itself, an angle's cosine and sine, a spin of ±1, or indicators of labels."""
        if self.kind == ANGLE:
            return xp.stack([xp.cos(z), xp.sin(z)], -1)
        if len(self.names) == 1:
            return (2 * z - 1 if self.is_discrete else z)[..., None]
        return xp.maximum(1 - xp.abs(z[..., None] - np.arange(1, len(self.grid))), 0)


class Terms:
    """The first term is 1, and the real columns are the last.

    The order follows kinds and names, so that random numbers fall alike in any order of columns.

    Attributes:
        places: the columns in each part of a point.
        owners: the column of each term, and −1 for the first.
        members: 1 where a column has a term, without that first.
    """

    def __init__(self, columns: Sequence[Column], table: Numbers):
        self.nodes = [Node(c, x[~np.isnan(x)]) for c, x in zip(columns, table.T, strict=True)]
        keys = [(node.kind == REAL, node.kind, str(node.name)) for node in self.nodes]
        self.order, self.places = sorted(range(len(keys)), key=keys.__getitem__), {}
        for place in self.order:
            self.places.setdefault(self.nodes[place].kind, []).append(place)
        self.owners = np.array([-1] + [p for p in self.order for _ in self.nodes[p].names])
        self.members = 1.0 * (self.owners[1:] == np.arange(len(keys))[:, None])
        self.names = ["", *(name for p in self.order for name in self.nodes[p].names)]
        self.centres, self.scales = np.array([(n.centre, n.scale) for n in self.nodes]).T
        self.domain = {kind: self._domain(places) for kind, places in self.places.items()}

    def _domain(self, places: list[int]) -> Any:
        if (node := self.nodes[places[0]]).kind == BOUNDED:
            return Interval(*np.transpose([self.nodes[place].bounds for place in places]))
        continuous = Circle() if node.kind == ANGLE else None
        return Finite(range(len(node.grid))) if node.is_discrete else continuous

    def standard(self, table: Numbers) -> Numbers:
        return (table - self.centres) / self.scales

    def natural(self, z: Numbers) -> Numbers:
        return self.centres + self.scales * z

    def points(self, z: Numbers) -> Points:
        return {kind: z[:, places] for kind, places in self.places.items()}

    def are(self, test: Callable[[Node], bool]) -> Bool[np.ndarray, " terms"]:
        return np.array([*map(test, self.nodes), False])[self.owners]

    def of_rows(self, z: Numbers) -> Float[np.ndarray, "rows terms"]:
        parts = (self.nodes[place].terms(z[:, place]) for place in self.order)
        return np.hstack([np.ones((len(z), 1)), *parts])

    def logdensity(self, matrix: Float[ArrayLike, "terms terms"], x: Points) -> Float[Array, ""]:
        """With the matrix of the other columns' marginal law, x has no real part."""
        own = ((self.nodes[p[0]], x[kind]) for kind, p in self.places.items() if kind in x)
        v = jnp.concatenate([jnp.ones(1), *(node.terms(part, jnp).ravel() for node, part in own)])
        return v @ (matrix @ v) / 2


def integrated(matrix: Any, gone: np.ndarray, xp: types.ModuleType = np) -> Any:
    """The matrix of the other terms, once the real ones that are `gone` are integrated out."""
    if not gone.any():
        return matrix
    solve = (scipy if xp is np else jax.scipy).linalg.solve_triangular
    factor = xp.linalg.cholesky(-matrix[gone][:, gone])
    shifts = solve(factor, matrix[gone][:, ~gone], lower=True)
    volume = gone.sum() * math.log(math.tau) - 2 * xp.log(xp.diag(factor)).sum()
    corner = np.diag(np.arange(np.sum(~gone)) == 0)
    return matrix[~gone][:, ~gone] + shifts.T @ shifts + volume * corner
