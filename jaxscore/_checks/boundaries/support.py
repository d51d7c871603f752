"""Ask the model where its support ends, and whether the rule's boundary term vanishes there.

That term is w·q·∂ℓ across the boundary. It biases the fit unless the weight w or the density q
fades out first.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._scoring.density import Density, PerPoint, RowNumbers, Table
from ..findings import Finding
from ..weight import weights

# Enough to find a boundary near a few rows in a hundred. A quarter decide whether to look closer.
_RAYS = 128
# Distances along a ray, in the data's spreads. The data cannot feel a boundary beyond the last.
_STEPS = np.array([0.03, 0.1, 0.3, 1, 3])
# The term is measured at two distances from the boundary, this many times apart.
_CLOSER = 100
# For q like distanceᵅ⁻¹ it then shrinks by 100ᵅ⁻². This is α = 2.5: the fit is biased if the true α
# is below 2, and the bias takes the estimate to just above 2.
_VANISHES = 10
# The rule has weighted a boundary away if it keeps less than this share of its weight there.
_WEIGHT = 1e-2


class _Rays(NamedTuple):
    """Lines that start at guide `rows`, along which the model is evaluated."""

    density: Density
    rows: RowNumbers
    directions: Table

    def select(self, index: np.ndarray | slice) -> "_Rays":
        return self._replace(rows=self.rows[index], directions=self.directions[index])

    def points(self, distances: PerPoint | float) -> Table:
        density, starts = self.density, self.density.table[self.rows]
        points = starts + np.reshape(distances, (-1, 1)) * self.directions
        # A ray stops just short of a declared bound, which the rule already knows.
        lower = np.where(starts >= density.lower, 0.999 * density.lower + 0.001 * starts, -np.inf)
        upper = np.where(starts <= density.upper, 0.999 * density.upper + 0.001 * starts, np.inf)
        return density.on_surfaces(np.clip(points, lower, upper))

    def heights(self, distances: PerPoint | float) -> PerPoint:
        """ℓ, with −inf wherever it is not finite."""
        values = self.density.evaluate(self.points(distances), self.rows)[0]
        return np.where(np.isfinite(values), values, -np.inf)

    def ends(self, outside: PerPoint) -> PerPoint:
        """The furthest distances in the support, by bisection from some that are `outside` it."""
        inside = np.zeros(len(self.rows))
        for _ in range(np.finfo(self.density.dtype).nmant):
            is_inside = self.heights(middle := (inside + outside) / 2) > -np.inf
            inside, outside = np.where(is_inside, [middle, outside], [inside, middle])
        return inside

    def log_terms(self, ends: PerPoint, gap: float) -> PerPoint:
        """log q(1 + |∂ℓ|), at a distance `gap` before the `ends`."""
        values, grads = self.density.evaluate(self.points(np.maximum(ends - gap, 0)), self.rows)
        terms = values + np.log1p(np.abs(np.sum(grads * self.directions, 1)))
        return np.nan_to_num(terms, nan=-np.inf, neginf=-np.inf)


def check_support(density: Density) -> Iterator[Finding]:
    """Look for a boundary that the model states, if the data reach it and the rule ignores it."""
    moves = density.orders >= 2
    if not moves.any() or density.degree < np.inf:
        return
    rays = _random_rays(density, moves)
    if all(rays.select(slice(_RAYS // 4)).heights(step).min() > -np.inf for step in _STEPS[-3:]):
        return
    ahead, behind = ([rays.heights(sign * step) for step in _STEPS] for sign in (1, -1))
    peaks, beyond = np.max([*ahead, *behind, rays.heights(0)], 0), np.isinf(ahead)
    hit = beyond.any(0) & np.isfinite(peaks)
    if not hit.any():
        return
    rays, peaks = rays.select(hit), peaks[hit]
    ends = rays.ends(_STEPS[beyond.argmax(0)][hit])
    # Whether the term vanishes shows as near as rounding allows, and its size where the rows end.
    gap = float(np.finfo(density.dtype).eps) ** 0.7
    near, far, felt = (
        rays.log_terms(ends, g) for g in (gap, _CLOSER * gap, 1 / density.guide.total)
    )
    terms = np.exp(felt - peaks) * (near > far - np.log(_VANISHES))
    # The bias is about the mean term, in units in which a standard error is 1/√n.
    visible = _RAYS / density.guide.total**0.5
    if terms.sum() > visible:
        at_end, at_row = [
            weights(density, rays.points(t), rays.directions) for t in (0.9999 * ends, 0)
        ]
        if np.sum(terms, where=(counts := at_end > _WEIGHT * at_row)) > visible:
            yield Finding(
                "The model's support has an edge that the rule does not know, and its density does "
                "not fade out before it, so the fit is biased. "
                + _advice(density, rays.points(ends)[counts])
            )


def _random_rays(density: Density, moves: np.ndarray) -> _Rays:
    """Half go along one column, and half as far as from one row to another."""
    table, rng = density.table, np.random.default_rng(0)
    rows, first, second = rng.integers(len(table), size=(3, _RAYS))
    directions = (table[first] - table[second]) * moves
    columns = np.resize(rng.permutation(np.flatnonzero(moves)), _RAYS // 4).repeat(2)
    directions[::2] = 0
    signs = np.resize([1, -1], len(columns))
    directions[np.arange(0, _RAYS, 2), columns] = signs * table.std(0)[columns]
    return _Rays(density, rows, directions)


def _advice(density: Density, boundary: Table) -> str:
    """An `Interval` if a few values of single columns account for the whole `boundary`."""
    slack, everything = 1e-3 * density.table.std(0), np.vstack([boundary, density.table])
    bounds = np.array([everything.min(0), everything.max(0)])
    on_face = (np.abs(boundary - bounds[:, None]) < slack) & (density.orders >= 2)
    on_face &= (faces := on_face.sum(1) >= min(2, len(boundary)))[:, None]
    if on_face.any((0, 2)).mean() < 0.9:
        return (
            "The edge is curved or slanted, which no bounds on single columns describe. Use "
            "`Hyvarinen(Region(inside))`, where `inside(x)` is 0 on it and positive within."
        )
    column = int(np.argmax(faces.any(0)))
    lower, upper = np.where(
        faces, bounds * (np.abs(bounds) > slack), [density.lower, density.upper]
    )
    return (
        f"It lies in {density.describe(np.flatnonzero(faces.any(0)))}. Give the rule the model's "
        f"bounds, as in `Hyvarinen(Interval({lower[column] + 0:.4g}, {upper[column] + 0:.4g}))`."
    )
