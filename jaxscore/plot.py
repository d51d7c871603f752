"""Pictures of fits. Each function draws on `ax`, or on a new figure, and returns the axes.

matplotlib is optional, and is imported only when a new figure is needed.
"""

import itertools
import math
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from ._checking import plain_number
from ._data.arrays import as_array
from ._data.rows import is_list_of_numbers, read_rows, with_names
from ._data.sharding import to_host
from ._fit.path import PathResult
from ._fit.result import FitResult
from ._fit.selection import ChosenFit
from ._goodness.interface import WitnessedTest
from ._inference.wald import Test
from ._rules.logarithmic import log_score
from ._scoring.scoring import score
from ._types import Model
from .sequential._predictors.base import Predictor
from .sequential._prequential import one_step_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

__all__ = ["density", "forecast", "graph", "history", "pairs", "path", "regret", "witness"]

# Finer than a screen shows, and still one quick call of the model.
_CELLS_PER_AXIS = {1: 1000, 2: 200}
# Beyond these, bars, a legend or a noisy line can no longer be read.
_MOST_BINS = 100
_MOST_LABELS = 10
_MOST_PAIRED = 8
_MOST_POINTS = 2000
_MOST_LEVEL_NAMES = 16
_MOST_STEPS_UNSMOOTHED = 200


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

    ax, discrete = _axes(ax), grid.dtype.kind != "f" and max(heights.shape) <= _MOST_BINS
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
        lower, upper = _window(column.astype(float)) if limits is None else limits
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


def _window(column: np.ndarray) -> tuple[float, float]:
    least, greatest = column.min(), column.max()
    low, high = np.quantile(column, [0.02, 0.98])
    reach = (high - low) or np.inf
    lower, upper = max(least, low - reach), min(greatest, high + reach)
    margin = 0.15 * ((upper - lower) or abs(upper) or 1)
    # A formula such as −rate·x goes on giving numbers beyond the support that it is meant for.
    floor = 0 if least >= 0 else -np.inf
    ceiling = 1 if least >= 0 and greatest <= 1 else np.inf
    return max(lower - margin, floor), min(upper + margin, ceiling)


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
        count = int(np.clip(3 * len(inside) ** (1 / 3), 5, _MOST_BINS))
        # Joining whole cells gives every bin but the last equally many lattice points.
        edges = np.append(edges[: -1 : len(edges) // count], edges[-1])
    heights = np.histogram(inside, edges)[0] / len(column) / (1 if discrete else np.diff(edges))
    ax.bar(edges[:-1], heights, np.diff(edges), align="edge", color="0.82", label="data")


def pairs(data: PyTree, draws: PyTree, *, columns: Iterable[object] | None = None) -> np.ndarray:
    """Set draws beside the data: histograms of each variable, and a scatter plot of each pair.

    It makes a new figure, and returns a square array of its axes, of which the lower triangle is
    shown. Variables of few values are jittered.

    Args:
        data, draws: rows of the same shapes, as `sample` takes and returns them.
        columns: the names or numbers of up to 8 variables. The default is all, or the first 8.

    >>> rng = np.random.default_rng(0)
    >>> axes = pairs({"a": rng.random(50), "b": rng.random(50)}, {"a": [0.2], "b": [0.4]})
    >>> axes.shape, axes[1, 0].get_xlabel(), axes[1, 0].get_ylabel()
    ((2, 2), 'a', 'b')
    """
    if isinstance(draws, Mapping) and hasattr(data, "columns"):
        data = {name: data[name] for name in data.columns if name in draws}
    real, drawn = _variables(data, "data"), _variables(draws, "draws")
    if isinstance(data, Mapping) and set(real) == set(drawn):
        drawn = {name: drawn[name] for name in real}
    elif len(real) != len(drawn) or isinstance(draws, Mapping):
        raise ValueError(
            f"`data` has the variables {list(real)[:10]}, but `draws` has {list(drawn)[:10]}. "
            "Pass the rows that guided `sample`."
        )
    drawn, names = (
        dict(zip(real, drawn.values(), strict=True)),
        _chosen(real, columns, _MOST_PAIRED),
    )
    count, rng = len(names), np.random.default_rng(0)
    size = (1.2 + 1.8 * count,) * 2
    axes = _pyplot().subplots(
        count, count, sharex="col", squeeze=False, figsize=size, layout="constrained"
    )[1]
    edges = {name: _shared_edges(real[name], drawn[name]) for name in names}
    for label, table, colour in ("draws", drawn, "tab:blue"), ("data", real, "darkorange"):
        total = len(table[names[0]])
        shown = rng.permutation(total)[:_MOST_POINTS]
        spots = {name: _jittered(table[name], rng)[shown] for name in names}
        for row, name in enumerate(names):
            heights = np.histogram(table[name], edges[name])[0] / total / np.diff(edges[name])
            axes[row, row].stairs(heights, edges[name], color=colour, linewidth=1.5, label=label)
            for column, other in enumerate(names[:row]):
                area = np.clip(3000 / len(shown), 2, 10)
                axes[row, column].scatter(
                    spots[other], spots[name], area, colour, linewidths=0, alpha=0.6
                )
    for row, column in np.ndindex(count, count):
        ax, window = axes[row, column], edges[names[row]][[0, -1]]
        ax.set_visible(column <= row)
        ax.set(xlim=window, yticks=[]) if row == column else ax.set(ylim=window)
        ax.set(xlabel=names[column] * (row == count - 1), ylabel=names[row] * (column == 0 < row))
    axes[0, 0].legend(fontsize="small")
    return axes


def witness(
    test: Test,
    data: PyTree,
    *,
    covariates: PyTree = None,
    columns: Iterable[object] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw `test.witness` at each row: red where the data are denser than the model says.

    One variable is drawn against the witness, and two as a map that it colours.

    Args:
        test: the result of `goodness_of_fit`.
        data, covariates: as for that function.
        columns: the names or numbers of one or two variables, the covariates counted last. Among
            more, the default is the two whose slices explain most of the witness.
        ax: matplotlib axes to draw on.

    >>> normal, data = lambda mean, x: -((x - mean) ** 2) / 2, np.linspace(-1, 1, 300)
    >>> test = goodness_of_fit(Hyvarinen(), normal, 0.0, data, key=jax.random.key(0))
    >>> witness(test, data).get_title()
    'p = 0.001'
    """
    if not isinstance(test, WitnessedTest):
        raise TypeError(f"`witness` draws the result of `goodness_of_fit`, but got {test!r:.60}.")
    values = np.asarray(test.witness(data, covariates=covariates), float)
    table = _variables(with_names(test._rule, data), "data")
    if covariates is not None:
        table |= _variables(covariates, "covariates", "z", taken=table)
    if columns is None and len(table) > 2:
        best = sorted(table, key=lambda name: -_explained(values, table[name]))[:2]
        columns = [name for name in table if name in best]
    names, rng = _chosen(table, columns, 2), np.random.default_rng(0)
    ax, shown = _axes(ax), rng.permutation(len(values))[: 4 * _MOST_POINTS]
    spots, limit = [_jittered(table[name], rng)[shown] for name in names], np.abs(values).max() or 1
    label, area = "witness: data denser than the model", np.clip(6000 / len(shown), 4, 30)
    style = {"cmap": "coolwarm", "vmin": -limit, "vmax": limit, "linewidths": 0}
    points = ax.scatter(spots[0], [*spots, values[shown]][1], area, values[shown], **style)
    if len(names) == 1:
        ax.axhline(0, color="0.6", linewidth=0.8)
    else:
        ax.figure.colorbar(points, ax=ax, label=label)
    ax.set(xlabel=names[0], ylabel=[*names, label][1], title=f"p = {test.pvalue:.3g}")
    return ax


def _variables(
    points: PyTree, argument: str, letter: str = "x", taken: Iterable[str] = ()
) -> dict[str, Float[np.ndarray, " rows"]]:
    """Each entry of a row by its name: a frame's, a dict's, or its place in the array."""
    is_tree = isinstance(points, tuple | list) and not is_list_of_numbers(points)
    if isinstance(points, Mapping) or (is_tree and argument == "covariates"):
        named = points.items() if isinstance(points, Mapping) else enumerate(points)
        found = {}
        for name, part in named:
            own = str(name) if isinstance(points, Mapping) else f"{letter}[{name}]"
            found |= _variables(part, argument, own, [*taken, *found])
        return found
    array = np.asarray(as_array(points, f"`{argument}`")[:], float)
    if not array.size or not np.isfinite(array).all():
        raise ValueError(f"`{argument}` must have at least one row, and be finite.")
    names = [f"{letter}{list(index) or ''}" for index in np.ndindex(array.shape[1:])]
    if letter in ("x", "z") and isinstance(own := getattr(points, "name", None), str):
        names = [own]
    names = [*map(str, getattr(points, "columns", names))]
    names = [name + "′" * (name in taken) for name in names]
    return dict(zip(names, array.reshape(len(array), -1).T, strict=True))


def _chosen(
    table: Mapping[str, np.ndarray], columns: Iterable[object] | None, most: int
) -> list[str]:
    names = list(table)
    if columns is None:
        return names[:most]
    known = dict(enumerate(names)) | {name: name for name in names}
    wanted = [columns] if isinstance(columns, str | int) else list(columns)
    if not 0 < len(wanted) <= most or not all(column in known for column in wanted):
        raise ValueError(
            f"`columns` must list from 1 to {most} of the variables {names[:10]}, by name or by "
            f"number, got {wanted}."
        )
    return [known[column] for column in wanted]  # pyright: ignore[reportArgumentType]


def _lattice_spacing(column: np.ndarray) -> float:
    """The least gap between values, if they are few and repeat. Otherwise 0."""
    values = np.unique(column)
    is_discrete = 1 < len(values) <= min(_MOST_BINS / 4, len(column) / 4)
    return float(np.diff(values).min()) if is_discrete else 0


def _jittered(column: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return column + _lattice_spacing(column) * rng.uniform(-0.3, 0.3, len(column))


def _shared_edges(real: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    both = np.concatenate([real, drawn])
    if (gap := _lattice_spacing(both)) and np.ptp(both) < _MOST_BINS * gap:
        return np.arange(both.min() - gap / 2, both.max() + gap, gap)
    ends = [*_window(real), *_window(drawn)]
    return np.linspace(min(ends), max(ends), int(np.clip(4 * len(real) ** (1 / 3), 8, 60)) + 1)


def _explained(values: np.ndarray, column: np.ndarray) -> float:
    """The sum of squares that the means of ten slices along `column` account for."""
    slices = np.searchsorted(np.quantile(column, np.linspace(0.1, 0.9, 9)), column)
    sums = np.bincount(slices, values - values.mean())
    return float(np.sum(sums**2 / np.maximum(np.bincount(slices), 1)))


def history(result: FitResult, *, ax: "Axes | None" = None) -> "Axes":
    """Draw `result.history`, the objective at each step. A long run also gets a running mean.

    With `validation`, it also draws the held-out score and marks the best step.

    >>> result = fit(Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0, [1.0, 3.0])
    >>> history(result).lines[0].get_ydata().tolist()
    [-0.5]
    """
    _require(result, FitResult, "`history` draws the result of `fit`")
    ax, values = _axes(ax), np.asarray(result.history)
    steps = np.arange(1, len(values) + 1)
    if len(values) <= _MOST_STEPS_UNSMOOTHED:
        ax.plot(steps, values, marker=".")
    else:
        (line,) = ax.plot(steps, values, alpha=0.3, linewidth=0.6)
        width = len(values) // 50
        means = np.lib.stride_tricks.sliding_window_view(values, width).mean(1)
        ax.plot(steps[: len(means)] + (width - 1) / 2, means, color=line.get_color())
    if len(result.validation_history):
        ax.lines[-1].set_label("training")
        checks, scores = result.validation_history.T
        (line,) = ax.plot(checks, scores, label="held-out")
        if result.best_step is not None:
            best = checks == result.best_step
            ax.plot(checks[best], scores[best], "o", color=line.get_color(), label="best step")
        ax.legend(fontsize="small")
    # A bad start would otherwise flatten everything after it.
    if len(values) and np.abs(values).max() > 100 * (typical := np.median(np.abs(values))) > 0:
        ax.set_yscale("symlog", linthresh=typical)
    ax.set(xlabel="step", ylabel="objective")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    return ax


def path(
    result: PathResult,
    *,
    ax: "Axes | None" = None,
    labels: Iterable[object] | None = None,
    names: Iterable[object] | None = None,
    chosen: ChosenFit | float | None = None,
) -> "Axes":
    """Draw each penalised parameter against the strength, which weakens from left to right.

    Up to ten are named in a legend. Among more, those that are 0 throughout are left out. So are
    the strengths at which the fit did not converge.

    Args:
        labels: one for each free, penalised entry. The legend then has the first ten to leave 0.
        names: instead, the variables' names, such as a frame's columns, if those entries (or their
            groups) are the pairs of variables in the order of `symmetric`.
        chosen: a strength to mark, or what `result.select` returned.

    >>> normal = lambda mean, x: -jnp.sum((x - mean) ** 2) / 2
    >>> data = [[3.0, 0.0], [3.0, 2.0]]
    >>> result = fit_path(Hyvarinen(), normal, jnp.zeros(2), data, penalized=1, strengths=[2, 0.5])
    >>> [line.get_ydata().round(3).tolist() for line in path(result).lines]
    [[1.0, 2.5], [0.0, 0.5]]
    """
    _require(result, PathResult, "`path` draws the result of `fit_path`")
    texts = _path_labels(result, labels, names)
    if chosen is not None:
        chosen = plain_number(getattr(chosen, "strength", chosen), "chosen", "non-negative")
    ax, order = _axes(ax), np.argsort(-result.strengths)
    strengths = result.strengths[order]
    values = np.where(result.converged[:, None], result._estimates, np.nan)[order]
    shown = np.flatnonzero(result._multipliers)
    if len(shown) > _MOST_LABELS:
        shown = shown[np.any(np.abs(values[:, shown]) > 0, 0)]
    few, marker = len(shown) <= _MOST_LABELS, "." if len(strengths) < 10 else ""
    lines = ax.plot(strengths, values[:, shown], marker=marker, linewidth=1.5 if few else 0.7)
    if texts:
        _label_earliest(lines, [texts[place] for place in shown.tolist()], values[:, shown])
    elif few:
        for line, name in zip(lines, result._parameters.names(shown), strict=True):
            line.set_label(name)
    if chosen is not None:
        ax.axvline(chosen, color="black", linestyle=":", label="chosen")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    if strengths.all():
        ax.set_xscale("log")
    elif strengths.any():
        ax.set_xscale("symlog", linthresh=strengths[strengths > 0].min())
    ax.xaxis.set_inverted(True)
    ax.set(xlabel="strength of the penalty", ylabel="estimate")
    return ax


def _path_labels(
    result: PathResult, labels: Iterable[object] | None, names: Iterable[object] | None
) -> dict[int, str]:
    """The user's label for each penalised entry, by its place among the free ones."""
    places = np.flatnonzero(result._multipliers).tolist()
    if names is None:
        if labels is None:
            return {}
        texts = _read_names(labels, len(places), "`labels`", "penalised entries")
        return dict(zip(places, texts, strict=True))
    if labels is not None:
        raise ValueError("Pass `labels` for the entries or `names` for the variables, not both.")
    names, codes = [*map(str, names)], result._groups.codes[places].tolist()
    pairs = [f"{a} – {b}" for a, b in itertools.combinations(names, 2)]
    if len(groups := dict.fromkeys(codes)) != len(pairs):
        raise ValueError(
            f"{len(names)} `names` make {len(pairs)} pairs, but the path has {len(groups)} "
            "penalised entries or groups. Pass `labels`, with one for each penalised entry."
        )
    pair_of = dict(zip(groups, pairs, strict=True))
    return {place: pair_of[code] for place, code in zip(places, codes, strict=True)}


def _label_earliest(
    lines: "list[Line2D]", texts: list[str], values: Float[np.ndarray, "strengths lines"]
) -> None:
    """Lines with one label share a colour. Those that leave 0 too late for the legend are grey."""
    sizes, colours = np.nan_to_num(np.abs(values)), {}
    for place in np.lexsort((-sizes.max(0), np.sum(sizes.cumsum(0) == 0, 0))):
        line, text = lines[place], texts[place]
        if text not in colours and len(colours) < _MOST_LABELS:
            colours[text] = f"C{len(colours)}"
            line.set_label(text)
        if text in colours:
            line.set(color=colours[text], linewidth=1.5)
        else:
            line.set(color="0.75", zorder=1)


def _read_names(names: Iterable[object], count: int, argument: str, things: str) -> list[str]:
    if len(texts := [*map(str, names)]) != count:
        raise ValueError(f"{argument} has {len(texts)} items, but there are {count} {things}.")
    return texts


def graph(
    matrix: ArrayLike, *, names: Iterable[object] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw variables round a circle, and join i to j wherever `matrix[i, j]` is not 0.

    An edge is solid blue if positive and dashed red if negative. Its width is
    0.5 + 4.5 |entry| / the largest, in points. The diagonal is ignored.

    Args:
        matrix: a symmetric matrix, or one triangle of it with zeros in the other. Negate a
            precision matrix to have the signs of the partial correlations.
        names: one for each variable. The default is a frame's columns, or else 0, 1, ….
        ax: matplotlib axes to draw on.

    >>> ax = graph(symmetric([2.0, 0.0, -1.0], diagonal=0), names=["rain", "mud", "dust"])
    >>> [(line.get_label(), line.get_linewidth()) for line in ax.lines]
    [('rain – mud', 5.0), ('mud – dust', 2.75)]
    """
    edges = _read_edges(matrix)
    count = len(edges)
    columns = list(getattr(matrix, "columns", range(count)))
    texts = _read_names(columns if names is None else names, count, "`names`", "rows in `matrix`")
    ax, nodes = _axes(ax), 1j * np.exp(-2j * np.pi * np.arange(count) / count)
    largest = np.abs(edges).max()
    for i, j in np.argwhere(edges):
        colour, style = ("tab:blue", "-") if edges[i, j] > 0 else ("tab:red", (0, (3, 1)))
        width, arc = 0.5 + 4.5 * abs(edges[i, j]) / largest, _arc(*nodes[[i, j]])
        label = f"{texts[i]} – {texts[j]}"
        ax.plot(
            np.real(arc), np.imag(arc), color=colour, linestyle=style, linewidth=width, label=label
        )
    size = min(120, 3000 / count)
    ax.scatter(nodes.real, nodes.imag, size, color="white", edgecolors="0.2", zorder=3)
    for node, text in zip(nodes, texts, strict=True):
        _name_node(ax, node, text, count)
    ax.set(aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.3, 1.3))
    ax.set_axis_off()
    return ax


def _arc(start: complex, end: complex) -> np.ndarray:
    """A curve that bends inwards. A straight line would graze the nodes between its ends."""
    middle, t = (start + end) / 2 * (1 - 0.4 * abs(end - start)), np.linspace(0, 1, 25)
    return (1 - t) ** 2 * start + 2 * t * (1 - t) * middle + t**2 * end


def _name_node(ax: "Axes", node: complex, text: str, count: int) -> None:
    """Outside the circle. Many names are turned along the radius, or they would overlap."""
    x, y = 1.08 * node.real, 1.08 * node.imag
    side = "left" if x > -1e-9 else "right"
    if count > _MOST_LEVEL_NAMES:
        angle, size = np.angle(node if side == "left" else -node, deg=True), min(9, 600 / count)
        ax.text(x, y, text, ha=side, va="center", rotation=angle, rotation_mode="anchor", size=size)
    elif abs(x) < 1e-9:
        ax.text(x, y, text, ha="center", va="bottom" if y > 0 else "top")
    else:
        ax.text(x, y, text, ha=side, va="center")


def _read_edges(matrix: ArrayLike) -> Float[np.ndarray, "size size"]:
    """The entries above the diagonal, with 0 elsewhere."""
    try:
        array = np.asarray(matrix, float)
    except (TypeError, ValueError):
        raise TypeError(
            f"`matrix` must be one square array of numbers, got a {type(matrix).__name__}."
        ) from None
    if array.ndim != 2 or not 0 < len(array) == array.shape[1]:
        raise ValueError(
            f"`matrix` must be square, got shape {array.shape}. Choose one strength of a path with "
            "`select`, and make a matrix of a triangle with `symmetric`."
        )
    upper, lower = np.triu(array, 1), np.triu(array.T, 1)
    if not np.isfinite([upper, lower]).all():
        raise ValueError("`matrix` is not finite. Put 0 where there is no edge.")
    if not (upper.any() and lower.any()):
        return upper + lower
    # The triangles of a fitted full matrix agree only to the solver's tolerance.
    if np.abs(upper - lower).max() > 1e-4 * np.abs(upper).max():
        raise ValueError("`matrix` is not symmetric. Pass `(matrix + matrix.T) / 2`.")
    return (upper + lower) / 2


def forecast(
    predictor: Predictor,
    data: PyTree,
    *,
    covariates: PyTree = None,
    level: float = 0.9,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a series inside its one-step intervals, the quantiles (1 ∓ level)/2, with the median.

    Each point is forecast from those before it, and the band is blank where that is undefined.
    A NaN is a gap. A pandas index gives the times, and a vector has a band for each entry.

    >>> predictor = sequential.PlugIn(sequential.Normal(variance=1.0))
    >>> forecast(predictor, [1.0, 3.0, 8.0]).lines[0].get_ydata().round(3).tolist()  # past means
    [nan, 1.0, 2.0]
    """
    points, ends = one_step_intervals(predictor, data, covariates, level)
    if np.isnan(ends).all():
        raise ValueError(
            f"{predictor._label} has no forecast at any step. `prequential` says what it lacks."
        )
    points, ends = points.reshape(len(points), -1), ends.reshape(3, len(points), -1)
    ax, times, count = _axes(ax), np.arange(len(points)), points.shape[1]
    index = getattr(data, "index", None)
    if has_times := getattr(getattr(index, "dtype", None), "kind", "O") in "iufM":
        times = np.asarray(index)
    names = getattr(data, "columns", range(count))
    for name, series, (lower, median, upper) in zip(names, points.T, ends.T.mT, strict=True):
        (line,) = ax.plot(times, median, label="median" if count == 1 else str(name))
        colour, label = line.get_color(), f"{100 * level:g}% interval" if count == 1 else None
        ax.fill_between(times, lower, upper, color=colour, alpha=0.25, linewidth=0, label=label)
        colour, label = ("black", "data") if count == 1 else (colour, None)
        ax.plot(times, series, ".", markersize=4, color=colour, label=label)
    # The first intervals can be so wide that they would flatten the series.
    shown = np.concatenate([points.ravel(), np.nanmedian(ends[::2], 1).ravel()])
    if margin := (np.nanmax(shown) - np.nanmin(shown)) / 4:
        low, high = ax.get_ylim()
        ax.set_ylim(max(low, np.nanmin(shown) - margin), min(high, np.nanmax(shown) + margin))
    ax.set_xlabel((has_times and getattr(index, "name", None)) or "step")
    if isinstance(name := getattr(data, "name", None), str):
        ax.set_ylabel(name)
    if count <= _MOST_LABELS:
        ax.legend()
    return ax


def regret(runs: PyTree, *, baseline: Hashable = None, ax: "Axes | None" = None) -> "Axes":
    """Draw Σₛ₌ₜ₀ᵗ (lossₛ − the baseline's lossₛ) for each run, where t₀ is their latest `start`.

    Args:
        runs: a dict from label to the result of `sequential.prequential`, all on the same data.
            A list is labelled 0, 1, …. A single run is drawn as its cumulative loss.
        baseline: the label of the run to subtract. The default is the one with the least total.
        ax: matplotlib axes to draw on.

    A line ends at its first infinite or undefined loss, and the legend says so.

    >>> seq, data = sequential, [1, 1]
    >>> runs = {c: seq.prequential(seq.Additive(seq.Bernoulli(), c), data) for c in (0.5, 1)}
    >>> print(f"{regret(runs, baseline=0.5).lines[1].get_ydata()[-1]:.4f}")  # log (3/4)/(2/3)
    0.1178
    """
    start, totals = _cumulative_losses(runs)
    if baseline is not None and baseline not in totals:
        raise ValueError(f"`baseline` must be one of the labels {list(totals)}, got {baseline!r}.")
    if baseline is None and len(totals) > 1:
        baseline = min(totals, key=lambda label: _rank(totals[label]))
    ax, subtracted = _axes(ax), 0 if baseline is None else _finite(totals[baseline])
    for label, total in totals.items():
        name = str(label)
        if len(bad := np.flatnonzero(~np.isfinite(total))):
            kind = "undefined" if np.isnan(total[bad[0]]) else "infinite"
            name += f" ({kind} at step {start + bad[0]})"
        ax.plot(start + np.arange(len(total)), _finite(total) - subtracted, label=name)
    title = "cumulative loss" if baseline is None else f"regret against {baseline}"
    ax.set(xlabel="step", ylabel=title)
    if not hasattr(runs, "losses") or not np.isfinite(totals[0]).all():
        ax.legend()
    return ax


def _cumulative_losses(runs: PyTree) -> tuple[int, dict[Hashable, Float[np.ndarray, " steps"]]]:
    if hasattr(runs, "losses"):
        runs = [runs]
    if isinstance(runs, list | tuple):
        runs = dict(enumerate(runs))
    if not isinstance(runs, Mapping) or not all(hasattr(run, "losses") for run in runs.values()):
        raise TypeError("`runs` must be a result of `prequential`, or a dict or a list of them.")
    shapes = {np.shape(run.losses) for run in runs.values()}
    if len(shapes) != 1 or len(shape := next(iter(shapes))) != 1:
        raise ValueError(
            "`runs` must hold one or more runs over the same sequence, with one loss for each "
            f"step, but their losses have shapes {sorted(shapes)}."
        )
    start = max(int(run.start) for run in runs.values())
    if start >= shape[0]:
        raise ValueError(f"No step is scored by every run: the latest starts at {start}.")
    with np.errstate(invalid="ignore"):
        return start, {k: np.asarray(run.losses, float)[start:].cumsum() for k, run in runs.items()}


def _rank(total: np.ndarray) -> tuple[int, float]:
    """Lowest for the run that stays finite the longest, and then for the least total."""
    finite = total[np.isfinite(total)]
    return -len(finite), finite[-1] if len(finite) else 0


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _require(result: object, kind: type, purpose: str) -> None:
    if not isinstance(result, kind):
        raise TypeError(f"{purpose}, a `{kind.__name__}`, but got a {type(result).__name__}.")


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        if not hasattr(ax, "plot"):
            raise TypeError(f"`ax` must be one matplotlib `Axes`, got a {type(ax).__name__}.")
        return ax
    return _pyplot().subplots(layout="constrained")[1]


def _pyplot() -> types.ModuleType:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        message = "`jaxscore.plot` needs matplotlib: `pip install matplotlib`."
        raise ModuleNotFoundError(message, name="matplotlib") from error
    return pyplot
