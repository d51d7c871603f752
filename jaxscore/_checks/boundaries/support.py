"""Ask the model where its support ends, and whether the rule's boundary term vanishes there.

That term is w·q·∂ℓ across the boundary. It biases the fit unless the weight w or the density q
fades out first.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..._core.types import Vector
from ..._core.warnings import warn
from ..probe import PerPoint, Probe
from ..sample import Table

# Enough to find a boundary near a few rows in a hundred. A quarter decide whether to look closer.
_RAYS = 128
# Distances along a ray, in the data's spreads. The data cannot feel a boundary beyond the last.
_STEPS = np.array([0.03, 0.1, 0.3, 1, 3])
# The term is measured at two distances from the boundary, this many times apart.
_CLOSER = 100
# For q like distanceᵅ⁻¹ it then shrinks by 100ᵅ⁻². These are α = 2.25, and α = 3.5. A fit that an
# edge has biased reaches an α of about 2, so only the second clears an edge that the data show.
_VANISHES, _SURELY_VANISHES = 3, 1000
# The rule has weighted a boundary away if it keeps less than this share of its weight there.
_HEEDED = 1e-2


class _Rays(NamedTuple):
    """Lines that start at sampled `rows`, along which the model is evaluated `at` parameters."""

    probe: Probe
    at: Vector
    rows: Int[np.ndarray, " rays"]
    directions: Table

    def select(self, index: np.ndarray | slice) -> "_Rays":
        return self._replace(rows=self.rows[index], directions=self.directions[index])

    def points(self, distances: PerPoint | float) -> Table:
        probe, starts = self.probe, self.probe.table[self.rows]
        points = starts + np.reshape(distances, (-1, 1)) * self.directions
        # A ray stops just short of a declared bound, which the rule already knows.
        lower = np.where(starts >= probe.lower, 0.999 * probe.lower + 0.001 * starts, -np.inf)
        upper = np.where(starts <= probe.upper, 0.999 * probe.upper + 0.001 * starts, np.inf)
        return probe.on_surfaces(np.clip(points, lower, upper))

    def heights(self, distances: PerPoint | float) -> PerPoint:
        """ℓ, with −inf wherever it is not finite."""
        values = self.probe.evaluate(self.at, self.points(distances), self.rows)[0]
        return np.where(np.isfinite(values), values, -np.inf)

    def ends(self, outside: PerPoint) -> PerPoint:
        """The furthest distances in the support, by bisection from some that are `outside` it."""
        inside = np.zeros(len(self.rows))
        for _ in range(np.finfo(self.probe.dtype).nmant):
            is_inside = self.heights(middle := (inside + outside) / 2) > -np.inf
            inside, outside = np.where(is_inside, [middle, outside], [inside, middle])
        return inside

    def log_terms(self, ends: PerPoint) -> Float[np.ndarray, "2 rays"]:
        """log q(1 + |∂ℓ|) as near the `ends` as rounding allows, and `_CLOSER` times further."""
        gap, terms = float(np.finfo(self.probe.dtype).eps) ** 0.7, []
        for distances in np.maximum(ends - gap, 0), np.maximum(ends - _CLOSER * gap, 0):
            values, grads = self.probe.evaluate(self.at, self.points(distances), self.rows)
            terms.append(values + np.log1p(np.abs(np.sum(grads * self.directions, 1))))
        return np.nan_to_num(terms, nan=-np.inf, neginf=-np.inf)


def check_support(probe: Probe, at: Vector) -> None:
    """Warn of a boundary that the model states, if the data reach it and the rule ignores it."""
    moves = probe.orders >= 2
    if not moves.any() or probe.degree < np.inf:
        return
    rays = _random_rays(probe, at, moves)
    if all(rays.select(slice(_RAYS // 4)).heights(step).min() > -np.inf for step in _STEPS[-3:]):
        return
    ahead, behind = ([rays.heights(sign * step) for step in _STEPS] for sign in (1, -1))
    peaks, beyond = np.max([*ahead, *behind, rays.heights(0)], 0), np.isinf(ahead)
    hit = beyond.any(0) & np.isfinite(peaks)
    if not hit.any():
        return
    rays, peaks = rays.select(hit), peaks[hit]
    ends = rays.ends(_STEPS[beyond.argmax(0)][hit])
    near, far = rays.log_terms(ends)
    terms = np.exp(near - peaks) * (near > far - np.log(_VANISHES))
    # The bias is about the mean term, in units in which a standard error is 1/√n.
    visible = _RAYS / probe.problem.rows.num_used() ** 0.5
    if terms.sum() > visible:
        weights = [probe.weights(rays.points(t), rays.directions) for t in (0.9999 * ends, 0)]
        if np.sum(terms, where=(heeded := weights[0] > _HEEDED * weights[1])) > visible:
            warn(
                "The model's support has an edge that the rule does not know, and its density does "
                "not fade out before it, so the fit is biased. "
                + _advice(probe, rays.points(ends)[heeded])
            )


def _random_rays(probe: Probe, at: Vector, moves: np.ndarray) -> _Rays:
    """Half go along one column, and half as far as from one row to another."""
    table, rng = probe.table, np.random.default_rng(0)
    rows, first, second = rng.integers(len(table), size=(3, _RAYS))
    directions = (table[first] - table[second]) * moves
    columns = np.resize(rng.permutation(np.flatnonzero(moves)), _RAYS // 4).repeat(2)
    directions[::2] = 0
    signs = np.resize([1, -1], len(columns))
    directions[np.arange(0, _RAYS, 2), columns] = signs * table.std(0)[columns]
    return _Rays(probe, at, rows, directions)


def _advice(probe: Probe, boundary: Table) -> str:
    """An `Interval` if a few values of single columns account for the whole `boundary`."""
    slack, everything = 1e-3 * probe.table.std(0), np.vstack([boundary, probe.table])
    bounds = np.array([everything.min(0), everything.max(0)])
    on_face = np.abs(boundary - bounds[:, None]) < slack
    on_face &= (faces := on_face.sum(1) >= min(2, len(boundary)))[:, None]
    if on_face.any((0, 2)).mean() < 0.9:
        return (
            "The edge is curved or slanted, which no bounds on single columns describe. Use "
            "`Hyvarinen(Region(inside))`, where `inside(x)` is 0 on it and positive within."
        )
    column = int(np.argmax(faces.any(0)))
    lower, upper = np.where(faces, bounds * (np.abs(bounds) > slack), [probe.lower, probe.upper])
    return (
        f"It lies in {probe.describe(np.flatnonzero(faces.any(0)))}. Give the rule the model's "
        f"bounds, as in `Hyvarinen(Interval({lower[column] + 0:.4g}, {upper[column] + 0:.4g}))`."
    )


def _rays_to_edge(probe: Probe, at: Vector, column: int, sign: int) -> tuple[_Rays, PerPoint]:
    """From rows all over a column towards its least value, times `sign`, and a spread past it."""
    values = sign * probe.table[:, column]
    rows = np.argsort(values)[np.linspace(0, len(values) - 1, 18).astype(int)[1:-1]]
    directions = np.tile(-sign * probe.axis(column) * values.var(), (len(rows), 1))
    return _Rays(probe, at, rows, directions), (values[rows] - values.min()) / values.std() + 1


def ends_near(probe: Probe, at: Vector, column: int, sign: int) -> bool:
    """Whether the model's support ends just past the data."""
    rays, outside = _rays_to_edge(probe, at, column, sign)
    return bool(np.isinf(rays.heights(outside)).all())


def fades_out(probe: Probe, at: Vector, column: int, sign: int) -> bool:
    """Whether the model describes the column, and has no boundary term where that ends."""
    rays, outside = _rays_to_edge(probe, at, column, sign)
    near, far = rays.log_terms(ends := rays.ends(outside))
    if not np.all((near == -np.inf) | (near < far - np.log(_SURELY_VANISHES))):
        return False
    # Each row's rank in its conditional law, on a grid that is even in the log distance to the end.
    ratios = np.geomspace(1e-4, 1e4, 40)
    masses = np.array([rays.heights(ends * (1 - ratio)) + np.log(ratio) for ratio in ratios])
    masses = np.exp(masses - masses.max(0))
    return bool(0.1 < np.mean(masses[ratios < 1].sum(0) / masses.sum(0)) < 0.9)
