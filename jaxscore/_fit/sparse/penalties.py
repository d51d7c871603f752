"""Read `fit_path`'s `penalized` and `groups`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int, PyTree

from ..._core.parameters import Parameters
from ..._core.types import Vector
from ..._solvers.l1.groups import Groups


class SparsePenalty(NamedTuple):
    """The penalty at strength 1. `frozen` is what the frozen entries add to it."""

    multipliers: Vector
    groups: Groups
    frozen: float

    def __call__(self, at: Vector) -> float:
        return self.groups.penalty(at, self.multipliers) + self.frozen


def read_penalty(penalized: PyTree, groups: PyTree, parameters: Parameters) -> SparsePenalty:
    """The penalty on the free parameters that the user's two trees describe."""
    leaves = parameters.for_each_entry(penalized, "penalized", float)
    each, is_frozen = np.concatenate([leaf.ravel() for leaf in leaves]), parameters.is_frozen
    if not np.all(np.isfinite(each) & (each >= 0)):
        raise ValueError(
            "`penalized` must be finite and non-negative. To hold an entry at 0, start it there "
            "and use `frozen`."
        )
    multipliers, held = each[~is_frozen], each[is_frozen]
    if not multipliers.any():
        raise ValueError(
            "`penalized` is 0 for every free parameter. Give some a positive multiplier, or use "
            "`fit`."
        )
    labels = np.where(each > 0, _read_labels(groups, parameters), -1)
    # A frozen value that is not penalised may be infinite.
    values = np.where(held > 0, parameters.frozen_values, 0)
    free = labels[~is_frozen]
    if len(mixed := np.flatnonzero((free >= 0) & np.isin(free, labels[is_frozen][values != 0]))):
        raise ValueError(
            f"The group of {parameters.describe(mixed)} has a frozen entry that is not 0, so the "
            "penalty could never remove it. Give that entry the label −1 in `groups`."
        )
    return SparsePenalty(multipliers, Groups(free), Groups(labels[is_frozen]).penalty(values, held))


def _read_labels(groups: PyTree, parameters: Parameters) -> Int[np.ndarray, " entries"]:
    """Labels that no two leaves share."""
    parts, taken = [], 0
    for leaf in parameters.for_each_entry(groups, "groups", int):
        if leaf.min(initial=0) < -1:
            raise ValueError(
                f"`groups` has the label {leaf.min()}. Use 0 and above for groups, and −1 for an "
                "entry that is alone."
            )
        distinct, codes = np.unique(leaf.ravel(), return_inverse=True)
        parts.append(np.where(leaf.ravel() < 0, -1, taken + codes))
        taken += len(distinct)
    return np.concatenate(parts)
