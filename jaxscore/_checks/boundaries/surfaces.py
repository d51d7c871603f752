"""Whether the data lie on a sphere or a simplex that the rule does not know."""

import numpy as np

from ..._core.warnings import warn
from ..._domains.surface import Surface
from ..probe import Probe
from ..sample import Columns, Table

# A rule knows a surface if its weight across it is below this share of that in a random direction.
_BLIND = 0.1


def check_surfaces(probe: Probe) -> bool:
    """Warn of one, and say if there was one."""
    parts = [
        columns
        for rule, columns in probe.parts
        if rule.knows_domain and (rule.order or 0) >= 2 and not isinstance(rule.domain, Surface)
    ]
    for columns in [*parts, np.hstack(parts)] if len(parts) > 1 else parts:
        table, found = probe.table[:, columns], []
        if len(table) < 5 or np.count_nonzero(np.ptp(table, axis=0)) < 2:
            continue
        if _lies_on_sphere(table):
            found.append((table, "have the same length, so they lie on a sphere", "Sphere"))
        if _lies_on_simplex(table):
            found.append((table * 0 + 1, "have the same sum, so they are compositions", "Simplex"))
        if found and all(_is_heeded(probe, columns, normals) for normals, *_ in found):
            (_, what, domain), is_all = found[0], len(columns) == probe.table.shape[1]
            warn(
                f"All the points{'' if is_all else f' in {probe.describe(columns)}'} {what}. They "
                "have no density in the surrounding space, which this rule assumes. Scale them to "
                f"1 and use `Hyvarinen({domain}())`."
            )
            return True
    return False


def _is_heeded(probe: Probe, columns: Columns, normals: Table) -> bool:
    points, weights = probe.table[:16], []
    for part in normals[:16], np.random.default_rng(0).normal(size=normals[:16].shape):
        directions = np.zeros_like(points)
        directions[:, columns] = part / np.linalg.norm(part, axis=1, keepdims=True)
        weights.append(probe.weights(points, directions).mean())
    return bool(weights[0] > _BLIND * weights[1])


def _lies_on_sphere(table: Table) -> bool:
    """Of any radius to three digits, or of radius 1 as closely as two decimals would leave it."""
    norms, spread = np.linalg.norm(table, axis=1), np.linalg.norm(table.std(0))
    is_constant = np.ptp(norms) < 2e-3 * min(norms.mean(), spread)
    return bool(is_constant or np.abs(norms - 1).max() < min(0.02, spread / 20))


def _lies_on_simplex(table: Table) -> bool:
    """With any total to two digits, or as rounded shares or percentages."""
    sums, spread = table.sum(1), np.linalg.norm(table.std(0))
    is_constant = np.ptp(sums) < 1e-2 * min(sums.mean(), spread)
    errors = (np.abs(sums - whole).max() for whole in (1, 100))
    is_rounded = min(errors) < min(0.05 * sums.mean(), spread / 5)
    return bool((is_constant or is_rounded) and table.min() >= 0)
