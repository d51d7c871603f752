"""How well random moves, as `Contrastive` makes, can pass from one group of rows to another."""

import math
from typing import NamedTuple

import numpy as np
import scipy.spatial

from ..._scoring.density import Table
from .groups import Side

# Enough rows to find a distance, the default number of draws, and the widest table to decompose.
_ROWS, _DRAWS, _MOST_AXES = 512, 16, 64
# A model is seldom as thin as data that lie on a surface, so no spread counts as less than this
# share of the median one.
_THINNEST = 0.25


class Crossing(NamedTuple):
    """The best noise scale, and how many of a row's draws then land in the other group."""

    scale: float
    landings: float


def best_crossing(table: Table, side: Side) -> Crossing:
    """For normal groups a distance D apart, with the spreads sₖ along d axes.

    A draw is N(x, 2σ²I), and a group's typical set has the volume Π √(2πe) sₖ. So one lands there
    with a chance of exp(−D²/4σ²) Π √(e/2) sₖ/σ, which is greatest at σ = D/√(2d).
    """
    rng = np.random.default_rng(0)
    near, far = (table[rng.permutation(np.flatnonzero(side == s))[:_ROWS]] for s in (False, True))
    # Groups that surround one another have one centre, but their rows are still apart.
    nearest = scipy.spatial.KDTree(far).query(near)[0]
    distance = max(np.linalg.norm(np.median(far, 0) - np.median(near, 0)), np.median(nearest))
    width = table.shape[1]
    scale = float(distance) / math.sqrt(2 * max(width, 2))
    within = np.vstack([near - near.mean(0), far - far.mean(0)]) / math.sqrt(len(near) + len(far))
    is_narrow = width <= min(_MOST_AXES, len(within) / 4)
    spreads = np.linalg.svdvals(within) if is_narrow else np.linalg.norm(within, axis=0)
    spreads = np.maximum(spreads, _THINNEST * np.median(spreads))
    # An axis along which the groups are wider than the noise is no obstacle, and no help.
    overlap = np.prod(np.minimum(math.sqrt(math.e / 2) * spreads / scale, 1))
    return Crossing(scale, float(_DRAWS * overlap * math.exp(-max(width, 2) / 2)))
