"""Whether the fitted density grows far from the data, where the score never saw it."""

import functools
from collections.abc import Iterator

import numpy as np

from .._core.types import Vector
from .._scoring.density import Density, Table
from .findings import Finding
from .weight import is_unbounded

_RAYS, _MOST_COLUMNS = 16, 64
# Eigenvectors take the cube of the number of columns.
_MOST_FOR_EIGENVECTORS = 1000
# In nats: the least rise between two far points, and over the highest of the data, that is growth.
_RISE, _EXCESS = 1, 10


def check_tails(density: Density) -> Iterator[Finding]:
    """Follow rays from the centre of the rows, in each direction that the domain leaves open."""
    table = density.table
    # A model that indexes with its counts has no tail to look along.
    moves = density.knows_domain & density.is_float & (density.is_continuous | density.is_discrete)
    below, above = moves & np.isinf(density.lower), moves & np.isinf(density.upper)
    if not (moves := below | above).any():
        return
    centre, spread = np.where(moves, np.median(table, 0), table[0]), table.std(0) * moves
    rays = _directions(density, centre, spread)
    rays = np.where(np.where(rays > 0, above, below), rays, 0)
    rays = rays[rays.any(1)]
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    # The other columns take the values of real rows, so that each label is tried.
    starts = np.where(moves, centre, table[np.arange(len(rays)) % len(table)])
    # Further out, rounding in a quadratic form could pass for growth.
    radii = float(np.finfo(density.dtype).eps) ** -0.3 / np.array([4, 2, 1])
    points = (starts + radii[:, None, None] * rays * spread).reshape(-1, len(centre))
    points = np.where(moves & density.is_discrete, np.round(points), points)
    values = density.evaluate(np.concatenate([points, table[:16], [centre]]))[0]
    far, near = values[: len(points)].reshape(3, -1), values[len(points) :]
    rises, highest = np.diff(far, axis=0), np.nanmax([-np.inf, *near])
    grows = (rises[0] > _RISE) & (rises[1] > rises[0] / 2) & (far[2] > highest + _EXCESS)
    if grows.any():
        grows &= density.contains(points[-len(rays) :])
    goes_on = functools.cache(functools.partial(is_unbounded, density))
    for ray in rays[grows]:
        columns = np.argsort(-np.abs(ray))[: min(np.count_nonzero(ray), _MOST_COLUMNS)]
        if all(goes_on(column, np.sign(ray[column])) for column in columns):
            yield Finding(
                "The fitted density grows in its tails, far out along "
                f"{density.describe(np.flatnonzero(abs(ray) > abs(ray).max() / 2))}, so it may not "
                "be normalisable and cannot be sampled. The score sees it only near the data. "
                "Constrain the leading term's sign, or add a confining term such as `-x @ x / 2`."
            )
            return


def _directions(density: Density, centre: Vector, spread: Vector) -> Table:
    """Some axes, the diagonal, some at random and, for a quadratic, those that curve down least."""
    size, rng = len(centre), np.random.default_rng(0)
    axes = rng.choice(size, min(size, _RAYS), replace=False)[:, None] == np.arange(size)
    found = [axes, np.ones((1, size)), rng.normal(size=(_RAYS * (size > 1), size))]
    if density.degree == 2 and 1 < size <= _MOST_FOR_EIGENVECTORS:
        grads = density.evaluate(np.concatenate([[centre], centre + np.diag(spread)]))[1]
        hessian = np.nan_to_num((grads[1:] - grads[0]) * spread)
        found.append(np.linalg.eigh(hessian + hessian.T)[1].T[-3:])
    return np.concatenate([sign * part for part in found for sign in (1.0, -1.0)])
