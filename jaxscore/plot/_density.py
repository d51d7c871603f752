"""A density on a grid, beside the data."""

import math
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Float, PyTree

from .._core.types import Model
from .._data.rows import read_rows
from .._data.sharding import to_host
from .._rules.logarithmic import log_score
from .._scoring.scoring import score
from ._canvas import MOST_BINS, axes_for, window_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Finer than a screen shows, and still one quick call of the model.
_CELLS_PER_AXIS = {1: 1000, 2: 200}


def density(
    logdensity: Model,
    params: PyTree,
    data: PyTree,
    *,
    limits: PyTree = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a model of one or two variables over its data: a curve on a histogram, or contours.

    The height is s·exp(ℓ)/∫exp(ℓ), where the integral is over the window and s is the share of
    the data inside it. Where ℓ is not finite the density is 0. Data of an integer type are drawn
    on their own lattice, with probabilities. Column names, or a dict's, label the axes.

    Args:
        logdensity, params, data: as for `score`, without covariates.
        limits: the window, as `(lower, upper)` or one such pair for each variable. The default
            is a little wider than the data, less far outliers. It does not cross 0 for
            non-negative data, or 1 for proportions.
        ax: matplotlib axes to draw on.

    >>> normal = lambda mean, x: -((x - mean) ** 2) / 2
    >>> ax = density(normal, 0.0, [-1.0, 0.5, 1.0], limits=(-6, 6))
    >>> print(f"{ax.lines[0].get_ydata().max():.3f}")  # 1/√(2π)
    0.399
    """
    rows = read_rows(log_score, to_host(data)).loaded().data
    parts = {name: rows[name] for name in data} if isinstance(rows, dict) else {None: rows}
    columns = [c for part in parts.values() for c in np.reshape(part, (len(part), -1)).T]
    count = len(columns)
    if count not in _CELLS_PER_AXIS:
        shapes = jax.tree.map(lambda array: array.shape[1:], rows)
        raise ValueError(
            f"`density` draws one or two variables, but each point has shape {shapes}. "
            "Pass two columns, with a log-density that holds the others fixed."
        )
    windows = zip(map(np.asarray, columns), _read_limits(limits, count), strict=True)
    centres, edges = zip(*(_cells(*pair, _CELLS_PER_AXIS[count]) for pair in windows), strict=True)
    grid = np.stack(np.meshgrid(*centres), -1)
    cells, points = iter(np.meshgrid(*centres)), np.stack(columns, 1)
    nodes = {
        name: np.stack([next(cells) for _ in range(part[0].size)], -1).reshape(-1, *part.shape[1:])
        for name, part in parts.items()
    }
    heights = _heights(logdensity, params, nodes.get(None, nodes))
    lower, upper = np.array([edge[[0, -1]] for edge in edges]).T
    share = np.all((lower <= points) & (points <= upper), 1).mean() or 1
    heights = heights.reshape(grid.shape[:-1]) * share / heights.mean() / np.prod(upper - lower)

    ax, discrete = axes_for(ax), grid.dtype.kind != "f" and max(heights.shape) <= MOST_BINS
    title = "probability" if discrete else "density"
    if discrete:
        heights *= share / heights.sum()
    if count == 1:
        _draw_histogram(ax, points[:, 0].astype(float), edges[0], discrete)
        ax.plot(centres[0], heights, "o" if discrete else "-", markersize=4, label="model")
        ax.set(xlim=(lower[0], upper[0]), ylabel=title)
    else:
        if discrete or min(heights.shape) == 1:
            shading = ax.pcolormesh(*edges, heights, cmap="Blues", vmin=0)
        else:
            shading = ax.contourf(*centres, heights, 14, cmap="Blues")
        ax.figure.colorbar(shading, ax=ax, label=title)
        size = np.clip(2000 / len(points), 0.5, 10)
        ax.scatter(*points.T, s=size, color="darkorange", linewidths=0, label="data")
        ax.set(xlim=(lower[0], upper[0]), ylim=(lower[1], upper[1]))
    names = getattr(data, "columns", [getattr(data, "name", None)] if None in parts else parts)
    for set_label, name in zip((ax.set_xlabel, ax.set_ylabel), names, strict=False):
        if isinstance(name, str):
            set_label(name)
    ax.legend(loc="best" if count == 1 else "upper left")
    return ax


def _read_limits(limits: PyTree, count: int) -> list[np.ndarray | None]:
    if limits is None:
        return [None] * count
    try:
        pairs = np.broadcast_to(np.asarray(limits, float), (count, 2))
    except (TypeError, ValueError):
        pairs = np.full((count, 2), np.nan)
    if not (np.isfinite(pairs).all() and np.all(pairs[:, 0] < pairs[:, 1])):
        raise ValueError(
            "`limits` must be a finite pair `(lower, upper)` with lower < upper, or one for each "
            f"of the {count} variables, got {limits!r}."
        )
    return list(pairs)


def _cells(
    column: np.ndarray, limits: np.ndarray | None, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The centres and edges of equal cells. Centres avoid a pole at the end of the support."""
    if column.dtype.kind not in "biu":
        lower, upper = window_of(column.astype(float)) if limits is None else limits
        edges = np.linspace(lower, upper, most + 1)
        return (edges[:-1] + edges[1:]) / 2, edges
    # There is no margin, because a table of probabilities has no entry beyond its ends.
    least = int(column.min())
    spacing = int(np.gcd.reduce(column.astype(np.int64) - least)) or 1
    lower, upper = (least, int(column.max())) if limits is None else limits
    first = least + spacing * math.ceil((lower - least) / spacing)
    if first > upper:
        raise ValueError("`limits` hold none of the values that these integer data can take.")
    spacing *= int((upper - first) / spacing / most) + 1
    centres = np.arange(first, math.floor(upper) + 1, spacing)
    return centres, np.append(centres, centres[-1] + spacing) - spacing / 2


def _heights(logdensity: Model, params: PyTree, grid: PyTree) -> Float[np.ndarray, " cells"]:
    # Under a trace, a point outside the support scores NaN instead of raising an error.
    logs = -np.asarray(
        jax.jit(lambda grid: score(log_score, logdensity, params, grid))(grid), float
    )
    if not (finite := np.isfinite(logs)).any():
        raise ValueError(
            "The log-density is not finite anywhere in the window. Check `params` and `limits`."
        )
    return np.exp(np.where(finite, logs, -np.inf) - logs[finite].max())


def _draw_histogram(ax: "Axes", column: np.ndarray, edges: np.ndarray, discrete: bool) -> None:
    inside = column[(edges[0] <= column) & (column <= edges[-1])]
    if not discrete:
        count = int(np.clip(3 * len(inside) ** (1 / 3), 5, MOST_BINS))
        # Joining whole cells gives every bin but the last equally many lattice points.
        edges = np.append(edges[: -1 : len(edges) // count], edges[-1])
    heights = np.histogram(inside, edges)[0] / len(column) / (1 if discrete else np.diff(edges))
    ax.bar(edges[:-1], heights, np.diff(edges), align="edge", color="0.82", label="data")
