"""The flat density has score 0 and gradient 0, so it attracts fits that start far away."""

import numpy as np

from .._core.types import Vector
from .periodicity import seems_periodic
from .probe import Probe

# E[(∂ℓ)²] var(x) is at least 1 for a right model. A network is given longer to get there.
_FLAT, _FLAT_IF_FLEXIBLE = 0.3, 0.02
# The share of that which is the same on all rows, if they lie on one side of the density.
_LOPSIDED = 0.8


def has_slid_flat(probe: Probe, at: Vector) -> bool:
    # A density between two bounds may well be flat.
    is_open = np.isinf(probe.lower) | np.isinf(probe.upper)
    columns = np.flatnonzero(probe.is_continuous & probe.knows_domain & is_open)
    variances = (probe.table.var(0) + probe.noise_scales**2)[columns]
    if not len(columns) or not variances.all() or probe.degree_in(probe.estimated) <= 1:
        return False
    rows = np.arange(len(probe.table))[:: len(probe.table) // 128 + 1]
    grads = probe.evaluate(at, probe.table[rows], rows)[1][:, columns] * np.sqrt(variances)
    steepness = np.mean(grads**2)
    if probe.is_flexible:
        is_flat = steepness < _FLAT_IF_FLEXIBLE
    else:
        # A wide density may be what was asked for, but not with all the data on one side of it.
        is_flat = steepness < _FLAT and np.mean(grads.mean(0) ** 2) >= _LOPSIDED * steepness
    if not is_flat:
        return False
    # On a half-line, a quadratic may well fall all the way.
    enough = all if probe.degree <= 2 else any
    is_endless = enough(probe.goes_on(columns[0], sign) for sign in (1, -1))
    return is_endless and not seems_periodic(probe, columns[0])
