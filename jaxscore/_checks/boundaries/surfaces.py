"""Whether the data lie on a sphere or a simplex that the rule does not know."""

from collections.abc import Iterator

import numpy as np

from ..._scoring.density import Columns, Density, Table
from ..findings import Finding
from ..weight import weights

# A rule knows a surface if its weight across it is below this share of that in a random direction.
_BLIND = 0.1


def check_surfaces(density: Density) -> Iterator[Finding]:
    """Rows of one length or of one sum have no density in the space around them."""
    watched = (density.orders >= 2) & density.knows_domain
    parts = [p.columns for p in density.parts if watched[p.columns].all() and not p.is_on_surface]
    for columns in [*parts, np.hstack(parts)] if len(parts) > 1 else parts:
        table, found = density.table[:, columns], []
        if len(table) < 5 or np.count_nonzero(np.ptp(table, axis=0)) < 2:
            continue
        if _lies_on_sphere(table):
            found.append((table, "have the same length, so they lie on a sphere", "Sphere"))
        if _lies_on_simplex(table):
            found.append((table * 0 + 1, "have the same sum, so they are compositions", "Simplex"))
        if found and all(_has_weight(density, columns, normals) for normals, *_ in found):
            (_, what, domain), is_all = found[0], len(columns) == density.table.shape[1]
            yield Finding(
                f"All the points{'' if is_all else f' in {density.describe(columns)}'} {what}. "
                "They have no density in the surrounding space, which this rule assumes. Scale "
                f"them to 1 and use `Hyvarinen({domain}())`."
            )
            return


def _has_weight(density: Density, columns: Columns, normals: Table) -> bool:
    points, found = density.table[:16], []
    for part in normals[:16], np.random.default_rng(0).normal(size=normals[:16].shape):
        directions = np.zeros_like(points)
        directions[:, columns] = part / np.linalg.norm(part, axis=1, keepdims=True)
        found.append(weights(density, points, directions).mean())
    return bool(found[0] > _BLIND * found[1])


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
