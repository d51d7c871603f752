"""The pictures of directions, compositions and maps."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.ndimage
import scipy.sparse
from jaxtyping import Complex

from ._columns import Values
from ._tables import Numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any  # matplotlib is optional.

# Points of the plane, as x + iy.
Places = Complex[np.ndarray, " points"]
DRAWS, _CELLS, _SECTORS = 20_000, 200, 24
_TURN = np.exp(2j * np.pi * np.linspace(0, 1, 1441))


def rose(rows: Numbers, log_probs: Callable[[Numbers], Values], ax: Axes | None) -> Axes:
    """The radius is the root of the density, so that area is in proportion to probability."""
    ax, angles = _plane(ax), np.angle(rows @ [1, 1j])
    heights, edges = np.histogram(angles, _SECTORS, (-np.pi, np.pi), density=True)
    petals = np.sqrt(heights)[:, None] * np.exp(1j * np.linspace(edges[:-1], edges[1:], 8).T)
    ax.fill(*_xy(np.c_[np.zeros(_SECTORS), petals].ravel()), fc="0.82", ec="white", label="data")
    curve = np.exp(log_probs(np.c_[_xy(_TURN)]) / 2) * _TURN
    ax.plot(*_xy(curve), label="model")
    radius = 1.05 * max(np.abs(curve).max(), np.abs(petals).max())
    _frame(ax, radius * _TURN, 1.1 * radius * 1j ** np.arange(4), ["0°", "90°", "180°", "270°"])
    return ax


def sphere(
    rows: Numbers, draws: Numbers, names: Sequence[object], is_axial: bool, ax: Axes | None
) -> Axes:
    """Lambert's projection about the rows' main axis. An axis is shown by its nearer end."""
    # The view is the rows' alone, so that the pictures of different models can be compared.
    ax, axes = _plane(ax), np.linalg.eigh(-rows.T @ rows)[1][:, :3]
    axes *= np.copysign(1, rows.mean(0) @ axes)
    if len(axes) == 3:  # Otherwise the sphere would be seen from inside half of the time.
        axes[:, 2] *= np.sign(np.linalg.det(axes[np.argsort([*map(str, names)])]))

    def projected(points: Numbers) -> Places:
        up, across = points @ axes[:, 0], points @ axes[:, 1:] @ [1, 1j]
        if is_axial:
            up, across = np.abs(up), np.copysign(1, up) * across
        return 2 * np.sin(np.arctan2(np.abs(across), up) / 2) * np.exp(1j * np.angle(across))

    points, drawn = projected(rows), projected(draws)
    farthest = max(np.abs(points).max(), np.quantile(np.abs(drawn), 0.99))
    radius = min(2**0.5 if is_axial else 2, 1.1 * farthest)
    _compare(ax, points, drawn, radius * _TURN)
    ends = projected(np.r_[np.eye(len(axes)), -np.eye(len(axes))])
    is_in_front = np.r_[axes, -axes][:, 0] > -(not is_axial)
    shown = (np.abs(ends) < radius) & is_in_front & (len(axes) == 3)
    texts = np.array([f"{sign}{name}" for sign in "+−" for name in names])
    _frame(ax, radius * _TURN, ends[shown], texts[shown].tolist())
    reach = np.degrees(2 * np.arcsin(radius / 2))
    ax.set_title(f"within {reach:.3g}° of the main axis", size="medium")
    return ax


def ternary(rows: Numbers, draws: Numbers, names: Sequence[object], ax: Axes | None) -> Axes:
    ax, corners = _plane(ax), 1j * np.exp(2j * np.pi * np.arange(3) / 3)
    for share in 0.2, 0.4, 0.6, 0.8:
        ends = share * corners + (1 - share) * np.array([np.roll(corners, k) for k in (1, 2)])
        ax.plot(*_xy(ends), color="0.85", linewidth=0.5)
    outline = np.r_[corners, corners[0]]
    _compare(ax, rows @ corners / rows.sum(1), draws @ corners / draws.sum(1), outline)
    _frame(ax, outline, corners + 0.08j * np.sign(corners.imag), names)
    return ax


def sites(places: Places, graph: scipy.sparse.coo_array, values: Values, ax: Axes | None) -> Axes:
    """Each site in the colour of its value, with a line to each neighbour."""
    lines = np.c_[places[graph.row], places[graph.col], np.full(graph.nnz, np.nan)].ravel()
    (ax := _plane(ax)).plot(*_xy(lines), color="0.8", linewidth=0.4, zorder=0)
    ax.scatter(*_xy(places), min(150, 25_000 / len(places)), values, linewidths=0)
    return ax


def _compare(ax: Axes, points: Places, drawn: Places, outline: Places) -> None:
    """The rows, over the least regions that hold 95%, 80% and 50% of the smoothed draws."""
    counts, *edges = np.histogram2d(*_xy(drawn), _CELLS)
    heights = scipy.ndimage.gaussian_filter(counts, _CELLS / 50)
    levels = np.quantile(heights, [0.05, 0.2, 0.5, 1], weights=counts, method="inverted_cdf")
    centres, levels[-1] = [(edge[:-1] + edge[1:]) / 2 for edge in edges], 2 * heights.max()
    shading = ax.contourf(*centres, heights.T, levels, colors=["#deebf7", "#9ecae1", "#4292c6"])
    shading.set_clip_path(ax.fill(*_xy(outline), visible=False)[0])
    shading.sticky_edges.x[:], shading.sticky_edges.y[:] = [], []
    ax.fill([], [], color="#9ecae1", label="model: 50, 80, 95%")
    size = np.clip(2000 / len(points), 2, 12)
    ax.scatter(*_xy(points), size, "darkorange", linewidths=0, label="data", zorder=3)


def _frame(ax: Axes, outline: Places, places: Places, names: Sequence[object]) -> None:
    ax.plot(*_xy(outline), color="0.3", linewidth=0.8)
    for place, name in zip(places, names, strict=True):
        ax.text(place.real, place.imag, str(name), ha="center", va="center", parse_math=False)
    ax.margins(0.1)
    ax.legend(loc="upper left", fontsize="small", frameon=False, borderaxespad=0)


def _plane(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


def _xy(places: Places) -> tuple[Values, Values]:
    return np.real(places), np.imag(places)
