"""Whether a density has infinite mass far from the data, found by following rays outwards.

`fit` follows a few, and warns of growth. The samplers search for more, and refuse any such tail.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._core.types import Vector
from .._scoring.density import ColumnFlags, Density, PerPoint, Table
from .findings import Finding
from .weight import is_unbounded

_RANDOM_RAYS, _EXTREME_AXES, _CLIMBERS, _CLIMBS = 32, 4, 16, 24
_AXES_AFTER_A_FIT, _AXES_SEARCHED, _MOST_COLUMNS = 16, 128, 64
# Eigenvectors take the cube of the number of columns.
_MOST_FOR_EIGENVECTORS = 1024
# In widths. A ray that ends in NaN before this may only have met the edge of the support.
_FAR = 100
# In nats for each doubling of the radius. Student's tail on 0.02 degrees of freedom falls by more.
_LEVEL = 0.01
# In nats: the least rise between two far points, and over the highest of the data, to warn of.
_RISE, _EXCESS = 1, 10


class Space(NamedTuple):
    """A log-density on the host, and the directions in which its support goes on.

    Attributes:
        values: the log-density at some points, and whether floats resolve each from a boundary.
        widths: the scale of each column, which is 0 if it is bounded on both sides.
        sides: whether each column is unbounded below, and above.
        is_solid: whether the support is known to have volume along all those columns.
    """

    values: Callable[[Table], tuple[PerPoint, Bool[np.ndarray, " points"]]]
    gradients: Callable[[Table], Table]
    widths: Float[np.ndarray, " columns"]
    sides: Bool[np.ndarray, "2 columns"]
    is_count: ColumnFlags
    is_solid: bool


class Tail(NamedTuple):
    """A ray of infinite mass, with its last point, the log-density there, and its last rises."""

    ray: Vector
    end: Vector
    height: float
    rises: Vector

    @property
    def along(self) -> ColumnFlags:
        return np.abs(self.ray) > np.abs(self.ray).max() / 2

    @property
    def trend(self) -> str:
        rise = self.rises[-1]
        return "grows" if rise > _LEVEL else "levels off" if rise > -_LEVEL else "falls too slowly"


def check_tails(density: Density) -> Iterator[Finding]:
    """Look for growth from the centre of the rows, where the score never saw the density."""
    table = density.table
    # A model that indexes with its counts has no tail to look along.
    moves = density.knows_domain & density.is_float & (density.is_continuous | density.is_discrete)
    sides = moves & np.isinf([density.lower, density.upper])
    if not (moves := sides.any(0)).any():
        return
    space = Space(
        values=lambda points: (density.evaluate(points)[0], np.ones(len(points), bool)),
        gradients=lambda points: np.nan_to_num(density.evaluate(points)[1]),
        widths=table.std(0) * moves,
        sides=sides,
        is_count=moves & density.is_discrete,
        is_solid=False,
    )
    # The other columns take the values of real rows, so that each label is tried.
    starts, rng = np.where(moves, np.median(table, 0), table), np.random.default_rng(0)
    rays = _axes(space, _AXES_AFTER_A_FIT, rng)
    if density.degree == 2:
        rays += _least_curved(space, starts[0])
    # Further out, rounding in a quadratic form could pass for growth.
    radii = float(np.finfo(density.dtype).eps) ** -0.3 / np.array([4, 2, 1])
    goes_on = functools.cache(functools.partial(is_unbounded, density))
    highest = np.nanmax([-np.inf, *density.evaluate(np.vstack([table[:16], starts[0]]))[0]])
    for tail in _follow(space, starts, rays, radii, rng):
        ray, end, height, rises = tail
        if not (rises[0] > _RISE and rises[-1] > rises[0] / 2 and height > highest + _EXCESS):
            continue
        columns = np.argsort(-np.abs(ray))[: min(np.count_nonzero(ray), _MOST_COLUMNS)]
        is_open = map(goes_on, columns.tolist(), np.sign(ray[columns]).tolist())
        if density.contains(end[None])[0] and all(is_open):
            yield Finding(
                "The fitted density grows in its tails, far out along "
                f"{density.describe(np.flatnonzero(tail.along))}, so it may not be normalisable "
                "and cannot be sampled. The score sees it only near the data. Constrain the "
                "leading term's sign, or add a confining term such as `-x @ x / 2`."
            )
            return


def find_infinite_tail(space: Space, table: Table, dtype: np.dtype) -> Tail | None:
    """A thorough search, from rows of non-zero density, out to where `dtype` fails."""
    if not space.widths.any():
        return None
    rng = np.random.default_rng(0)
    standard = (table - table.mean(0)) / np.where(space.widths > 0, space.widths, np.inf)
    furthest = standard[np.argsort(-np.sum(standard**2, 1))[:_CLIMBERS]]
    rays, starts = [*_axes(space, _AXES_SEARCHED, rng), furthest], rng.permutation(table)
    smooth = space._replace(widths=space.widths * ~space.is_count)
    if space.is_solid and np.count_nonzero(smooth.widths) > 1:
        rays += _least_curved(smooth, starts[0]) + _flattest(smooth, starts, rng)
        rays.append(_climbed(smooth, starts[0], rng))
    radii = 2.0 ** np.arange(23 if dtype == np.float64 else 11)
    return next(_follow(space, starts, rays, radii, rng), None)


def _follow(
    space: Space, starts: Table, directions: list[Table], radii: Vector, rng: np.random.Generator
) -> Iterator[Tail]:
    """The tails along random rays, and both ways along `directions`. The `radii` double."""
    below, above = space.sides
    random = rng.normal(size=(_RANDOM_RAYS, len(below)))
    random = np.where(below & above, random, np.abs(random) * np.where(above, 1, -1))
    rays = np.concatenate([random, *(sign * part for part in directions for sign in (1.0, -1.0))])
    rays = np.where(np.where(rays > 0, above, below), rays, 0)
    # A random ray stands for a cone, whose volume grows with every open column.
    is_cone = (np.arange(len(rays)) < _RANDOM_RAYS) & space.is_solid
    powers, lengths = np.where(is_cone, np.sum(below | above), 1), np.linalg.norm(rays, axis=1)
    tried, each = np.flatnonzero(lengths), math.ceil(2**14 / len(below))
    for block in np.split(tried, np.arange(each, len(tried), each)):
        steps = rays[block] / lengths[block, None] * space.widths
        points = starts[block % len(starts), None] + radii[:, None] * steps[:, None]
        points = np.where(space.is_count, points.round(), points)
        found = (each.reshape(len(block), -1) for each in space.values(np.concatenate(points)))
        for number, path, values, is_resolved in zip(block.tolist(), points, *found, strict=True):
            if (rises := _last_rises(values, is_resolved, radii, int(powers[number]))) is not None:
                last = np.flatnonzero(is_resolved & (values < math.inf))[-1]
                yield Tail(rays[number], path[last], values[last], rises)


def _last_rises(
    values: Vector, is_resolved: Bool[np.ndarray, " radii"], radii: Vector, power: int
) -> Vector | None:
    """The last changes of the log-density along a ray, unless the mass ends up falling."""
    known = np.flatnonzero(is_resolved & (values < math.inf))
    if len(known) < 2 or not np.isfinite(last := values[known[-3:]]).all():
        return None
    beyond = known[-1] + 1
    meets_bound = beyond < len(radii) and not is_resolved[beyond]
    overflows = beyond < len(radii) and values[beyond] == math.inf
    if not (meets_bound or overflows or radii[known[-1]] > _FAR):
        return None
    rises = np.diff(last) / np.diff(known[-3:])
    if rises[-1] > _RISE and last[-1] < values[known[0]]:
        return None  # It is only climbing out of a valley, as from the neck of a funnel.
    # Floats end so soon in a logarithmic chart that a slow fall cannot yet show in the mass.
    volume = 0 if meets_bound else power * math.log(2)
    # Where another column has made ℓ huge and negative, rounding hides any fall.
    rounding = 1e-12 * max(-last.min(), 0)
    return rises if np.all(rises + volume > rounding - _LEVEL) else None


def _axes(space: Space, most: int, rng: np.random.Generator) -> list[Table]:
    """Some of the open columns, and their diagonal."""
    columns, size = rng.permutation(np.flatnonzero(space.widths))[:most], len(space.widths)
    return [columns[:, None] == np.arange(size), np.ones((1, size))]


def _least_curved(space: Space, centre: Vector) -> list[Table]:
    """The highest eigenvectors of the Hessian, by finite differences."""
    if not 1 < np.count_nonzero(space.widths) <= len(centre) <= _MOST_FOR_EIGENVECTORS:
        return []
    steps = np.diag(space.widths)[is_open := space.widths > 0]
    grads = space.gradients(np.vstack([centre, centre + steps]))
    hessian = np.clip((grads[1:] - grads[0]) * space.widths, -1e100, 1e100)[:, is_open]
    return [np.linalg.eigh(hessian + hessian.T)[1].T[-_EXTREME_AXES:] @ (steps > 0)]


def _flattest(space: Space, table: Table, rng: np.random.Generator) -> list[Table]:
    """The directions in which the gradient changes least, as it does not along a flat ridge."""
    if (size := len(space.widths)) > _MOST_FOR_EIGENVECTORS:
        return []
    rows, is_open = np.resize(table, (2 * size + 32, size)), space.widths > 0
    moved = rows + rng.normal(size=rows.shape) * space.widths
    slopes = np.clip((space.gradients(moved) - space.gradients(rows)) * space.widths, -1e100, 1e100)
    vectors = np.linalg.svd(slopes[:, is_open], full_matrices=False)[2][-_EXTREME_AXES:]
    return [vectors @ np.eye(size)[is_open]]


def _climbed(space: Space, start: Vector, rng: np.random.Generator) -> Table:
    """Turn uphill on a far sphere, since a density may grow only within a narrow cone."""
    widths = space.widths
    rays = rng.normal(size=(_CLIMBERS, len(start))) * (widths > 0)
    for angle in np.geomspace(0.5, 0.01, _CLIMBS):
        rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
        slopes = np.clip(space.gradients(start + _FAR * rays * widths) * widths, -1e100, 1e100)
        slopes -= rays * np.sum(slopes * rays, 1, keepdims=True)
        rays = rays + angle * slopes / (np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300)
    return rays
