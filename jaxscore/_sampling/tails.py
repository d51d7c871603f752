"""Refuse a density whose integral is infinite, by following rays far beyond where its mass is."""

import math

import numpy as np

from .._domains.charts import Table
from .groups import MOST_DENSE, spreads
from .target import Target

# In widths of the rows. Further out, rounding in a quadratic form could pass for growth.
_RADII = {8: 2.0 ** np.arange(23), 4: 2.0 ** np.arange(11)}
_RANDOM_RAYS, _MOST_AXES, _EXTREME_AXES, _CLIMBERS, _CLIMBS = 32, 128, 4, 16, 24
# A ray that ends in NaN before this may only have met the edge of the support.
_FAR = 100
# In nats for each doubling of the radius. Student's tail on 0.02 degrees of freedom falls by more.
_LEVEL = 0.01


def infinite_mass(evidence: str) -> ValueError:
    return ValueError(
        f"The density cannot be normalised or sampled: {evidence}, so Z is infinite. Pass the "
        "model's support as `domain` (angles need `Circle`), constrain the sign of its leading "
        "term, or add a confining term such as `-x @ x / 2`."
    )


def check_tails(target: Target, table: Table) -> None:
    """`table` has rows of non-zero density, from which the rays start."""
    is_count = target.columns_of(lambda part: part.is_discrete and part.states is None)
    is_open = is_count | target.columns_of(
        lambda part: part.chart.has_tails if part.chart else part.is_own
    )
    if not is_open.any():
        return
    rng, radii = np.random.default_rng(0), _RADII[target.dtype.itemsize]
    widths = np.maximum(spreads(table), spreads(target.guide)) * is_open
    random = rng.normal(size=(_RANDOM_RAYS, target.size))
    rays = np.concatenate([random, _directions(target, table, widths, rng)]) * is_open
    rays = np.where(is_count, np.abs(rays) * (np.abs(rays) > 1e-6), rays)
    rays = rays[rays.any(1)]
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    starts = table[rng.integers(len(table), size=len(rays))]
    logs, resolved = np.empty((2, len(rays), len(radii)))
    for block in np.array_split(np.arange(len(rays)), math.ceil(rays.size / 2**14)):
        points = starts[block, None] + radii[:, None] * (rays[block] * widths)[:, None]
        found = target.values(np.where(is_count, points.round(), points).reshape(-1, target.size))
        logs[block], resolved[block] = (a.reshape(len(block), -1) for a in found[:2])

    # A random ray stands for a cone, whose volume grows with every open column.
    is_cone = (np.arange(len(rays)) < _RANDOM_RAYS) & (not target.own)
    powers = np.where(is_cone, is_open.sum(), 1)
    for ray, values, is_resolved, power in zip(rays, logs, resolved > 0, powers, strict=True):
        if (rise := _last_rise(values, is_resolved, radii, power)) is not None:
            how = (
                "grows" if rise > _LEVEL else "levels off" if rise > -_LEVEL else "falls too slowly"
            )
            where = target.describe(np.flatnonzero(np.abs(ray) > np.abs(ray).max() / 2))
            raise infinite_mass(f"it {how} far from the data, along {where}")


def _last_rise(
    values: np.ndarray, is_resolved: np.ndarray, radii: np.ndarray, power: int
) -> float | None:
    """The last change of the log-density along a ray, unless the mass ends up falling."""
    known = np.flatnonzero(is_resolved & (values < math.inf))
    if len(known) < 2 or not np.isfinite(last := values[known[-3:]]).all():
        return None
    beyond = known[-1] + 1
    meets_bound = beyond < len(radii) and not is_resolved[beyond]
    overflows = beyond < len(radii) and values[beyond] == math.inf
    if not (meets_bound or overflows or radii[known[-1]] > _FAR):
        return None
    rises = np.diff(last) / np.diff(known[-3:])
    # Floats end so soon in a logarithmic chart that a slow fall cannot yet show in the mass.
    volume = 0 if meets_bound else power * math.log(2)
    # Where another column has made ℓ huge and negative, rounding hides any fall.
    rounding = 1e-12 * max(-last.min(), 0)
    return float(rises[-1]) if np.all(rises + volume > rounding - _LEVEL) else None


def _directions(
    target: Target, table: Table, widths: np.ndarray, rng: np.random.Generator
) -> Table:
    """In widths: axes, the diagonal, the furthest rows, and where the density falls least."""
    size, scales = target.size, np.where(widths > 0, widths, np.inf)
    columns = rng.permutation(np.flatnonzero(widths))[:_MOST_AXES]
    standard = (table - target.guide.mean(0)) / scales
    furthest = standard[np.argsort(-np.sum(standard**2, 1))[:_CLIMBERS]]
    found = [columns[:, None] == np.arange(size), np.ones((1, size)), furthest]
    is_smooth = (widths > 0) & (np.arange(size) < target.smooth)
    if is_smooth.sum() > 1 and not target.own:
        widths = widths * is_smooth
        if is_smooth.sum() <= 4 * MOST_DENSE:
            # No gradient has any part along a direction in which the density is flat.
            rows = table[rng.integers(len(table), size=2 * size + 32)]
            moves = rng.normal(size=rows.shape)
            slopes = (target.gradients(rows + moves * widths) - target.gradients(rows)) * widths
            slopes, moves = np.clip(slopes, -1e100, 1e100)[:, is_smooth], moves[:, is_smooth]
            flattest = np.linalg.svd(slopes, full_matrices=False)[2][-_EXTREME_AXES:]
            curvature = np.linalg.lstsq(moves, slopes, rcond=None)[0]
            highest = np.linalg.eigh(curvature + curvature.T)[1].T[-_EXTREME_AXES:]
            found.append(np.zeros((len(flattest) + len(highest), size)))
            found[-1][:, is_smooth] = np.concatenate([flattest, highest])
        found.append(_climbed(target, table[:1], widths, rng.normal(size=(_CLIMBERS, size))))
    return np.concatenate([sign * part for part in found for sign in (1.0, -1.0)])


def _climbed(target: Target, start: Table, widths: np.ndarray, rays: Table) -> Table:
    """Turn uphill on a far sphere, since a density may grow only within a narrow cone."""
    rays = rays * (widths > 0)
    for angle in np.geomspace(0.5, 0.01, _CLIMBS):
        rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
        slopes = np.clip(target.gradients(start + _FAR * rays * widths) * widths, -1e100, 1e100)
        slopes -= rays * np.sum(slopes * rays, 1, keepdims=True)
        rays = rays + angle * slopes / (np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300)
    return rays
