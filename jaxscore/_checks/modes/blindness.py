"""Whether the model is free to weigh groups of rows that the rule cannot compare.

A local rule sees only the slope of ℓ near each row. So it hardly notices a constant that is added
to ℓ on one side of a gap, and that constant sets the weights of the modes.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import scipy.spatial
from jaxtyping import Array, Float, Int, PyTree

from ..._core.types import Vector
from ..._domains.base import Domain
from ..probe import Probe
from ..sample import Columns, Table, as_table
from ..ties import is_tied
from .groups import Side, separations
from .moves import best_crossing

# Each split that is tried costs some evaluations of the model.
_MOST_SPLITS = 4
# In nats: how far a density with a mode on each side falls between them.
_DIP, _STEPS = 1.0, 32
# The model is free if some change of its parameters imitates a step between the groups, with less
# than this share of the error that a tilt of ℓ makes, and of the step's own variance.
_OF_A_TILT, _OF_THE_STEP = 0.25, 0.1
# A model with more parameters is taken to be free. The fit of the step needs more rows than that.
_MOST_PARAMETERS, _ROWS = 100, 512
# Covariates explain the groups if they tell the side with under this share of a guess's errors.
_EXPLAINED = 0.25
# In so few columns, random moves of the right size cross any gap.
_FEW_COLUMNS = 2


def unseen_weights(probe: Probe, candidates: Sequence[Vector]) -> str | None:
    """What to say, if the model is so at any of these parameters."""
    columns = np.flatnonzero(probe.is_continuous & np.isfinite(probe.reaches))
    # A polynomial's shape within the groups fixes their weights, and a normaliser reveals them.
    if not (len(columns) and probe.rule.is_homogeneous and probe.degree == math.inf):
        return None
    model = _Model(probe, columns)
    for side in itertools.islice(_unseen_splits(probe, columns), _MOST_SPLITS):
        if _follows_covariates(probe, side):
            continue
        if probe.is_flexible or any(model.can_weigh(at, side) for at in candidates):
            return _account(probe, columns, side)
    return None


def _unseen_splits(probe: Probe, columns: Columns) -> Iterator[Side]:
    rows_each = probe.problem.rows.num_used() / len(probe.table)
    yield from separations(_as_seen(probe, columns, probe.reaches), rows_each)
    # Noise that smooths the law closes a gap, but a rule of order 0 must land in the other group.
    if len(columns) > _FEW_COLUMNS and not probe.orders.any():
        sharp = separations(_as_seen(probe, columns, 0 * probe.reaches), rows_each)
        tried = itertools.islice(sharp, _MOST_SPLITS)
        yield from (side for side in tried if _is_out_of_reach(probe, columns, side))


def _is_out_of_reach(probe: Probe, columns: Columns, side: Side) -> bool:
    """Whether not one row's draws would land in the other group, even at the best scale."""
    # The parts of a point move one at a time, and so in fewer columns.
    if len(columns) <= _FEW_COLUMNS or len(probe.parts) > 1:
        return False
    crossing = best_crossing(probe.table[:, columns], side)
    return crossing.landings * probe.problem.rows.num_used() < 1


def _as_seen(probe: Probe, columns: Columns, reaches: Float[np.ndarray, " columns"]) -> Table:
    """The rows, blurred by noise of these scales, with each angle as a point on a circle."""
    table, blur = probe.table.copy(), reaches.astype(float)
    # The gaps between rounded values are another check's.
    for column in np.flatnonzero(is_tied(table)):
        gaps = np.diff(np.unique(table[:, column]))
        blur[column] = max(blur[column], np.median(gaps) / 2 if len(gaps) else 0)
    # Simulated data often come from a small seed, and would be blurred by their own noise.
    noise = np.random.default_rng(0).spawn(1)[0].normal(size=(len(table), len(columns)))
    table[:, columns] += blur[columns] * noise
    parts = []
    for rule, own in probe.parts:
        own = np.intersect1d(own, columns)
        if not (isinstance(rule.domain, Domain) and rule.domain._is_periodic):
            parts.append(table[:, own])
        elif np.isfinite(probe.upper[own]).all():  # A change of variable hides the period.
            angles = 2 * np.pi * table[:, own] / probe.upper[own]
            parts += [np.cos(angles), np.sin(angles)]
    return np.hstack([table[:, :0], *parts])


def _follows_covariates(probe: Probe, side: Side) -> bool:
    """Whether rows with like covariates lie on one side, so that each law has only one mode."""
    if not jax.tree.leaves(probe.rows.covariates):
        return False
    rows = _some_rows(len(side))
    table, side = as_table(probe.rows.covariates)[rows], side[rows]
    table = (table - table.mean(0)) / np.where(table.std(0) > 0, table.std(0), 1)
    # Neighbours find a curved dependence on few covariates, and a line a plain one among many.
    nearest = np.asarray(scipy.spatial.KDTree(table).query(table, 2)[1])
    other = np.where(nearest[:, 0] == np.arange(len(rows)), nearest[:, 1], nearest[:, 0])
    error = min(np.mean(side != side[other]) / (2 * side.var() or 1), _unexplained(table, side))
    return error < _EXPLAINED


class _Model:
    def __init__(self, probe: Probe, columns: Columns):
        self._probe, self._columns = probe, columns

    def can_weigh(self, at: Vector, side: Side) -> bool:
        if not self._dips(at, side):
            return False
        if len(at) > _MOST_PARAMETERS:
            return True
        probe, rows = self._probe, _some_rows(len(side))
        changes = self._changes(at, probe.table[rows], probe.covariates(rows, probe.dtype))
        error = _unexplained(np.nan_to_num(changes, posinf=0, neginf=0), side[rows])
        tilt = _unexplained(probe.table[rows][:, self._columns], side[rows])
        return error < min(_OF_A_TILT * tilt, _OF_THE_STEP)

    def _dips(self, at: Vector, side: Side) -> bool:
        """Whether it has a mode on each side. A robust model beside its outliers has not."""
        probe, rng = self._probe, np.random.default_rng(0)
        for _ in range(3):
            a, b = (rng.choice(np.flatnonzero(side == which)) for which in (False, True))
            path = probe.on_surfaces(np.linspace(probe.table[a], probe.table[b], _STEPS))
            path = np.where(probe.is_continuous, path, probe.table[a])
            heights = np.nan_to_num(probe.evaluate(at, path, np.full(_STEPS, a))[0], nan=-np.inf)
            before, after = np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])
            if np.any(np.minimum(before, after[::-1]) - heights > _DIP):
                return True
        return False

    @functools.cached_property
    def _changes(self) -> PyTree:
        """∂ℓ/∂θ at each of some points."""
        probe = self._probe

        def of_point(at: Array, vector: Array, covariates: PyTree) -> Array:
            unravel, x = probe.problem.parameters.unravel, probe.point(vector)
            return jax.grad(lambda at: probe.logdensity(unravel(at), x, covariates))(at)

        return probe.for_points(of_point)


def _some_rows(count: int) -> Int[np.ndarray, " rows"]:
    return np.random.default_rng(0).permutation(count)[:_ROWS]


def _unexplained(features: Table, side: Side) -> float:
    """The share of the variance of `side` that is left by its regression on the features."""
    features, step = features - features.mean(0), side - side.mean()
    features = features / np.where(features.any(0), np.abs(features).max(0), 1)
    coefficients, _, rank, _ = np.linalg.lstsq(features, step, rcond=1e-6)
    if rank > len(step) / 2 or not step.any():
        return 1.0
    return float(np.sum((step - features @ coefficients) ** 2) / (len(step) - rank) / step.var())


def _account(probe: Probe, columns: Columns, side: Side) -> str:
    table, share = probe.table[:, columns], min(side.mean(), 1 - side.mean())
    shift = np.median(table[side], 0) - np.median(table[~side], 0)
    apart = np.abs(shift) / np.where(table.std(0) > 0, table.std(0), np.inf)
    if _is_out_of_reach(probe, columns, side):
        remedy = (
            f"In {len(columns)} columns not even the moves of `Contrastive` cross it: fit each "
            "group by itself and weigh it by its share, or use `NoiseConditional` and anneal"
        )
    else:
        best = best_crossing(table, side).scale
        scales = ", ".join(f"{float(f'{best / part:.2g}'):g}" for part in (16, 4, 1))
        has_domain = any(rule.domain is not None for rule, _ in probe.parts if rule.is_continuous)
        call = f"Contrastive([{scales}]{', domain=...' * has_domain})"
        remedy = f"Use `{call}`, whose largest moves cross it"
    return (
        f"the rows fall into groups ({share:.0%} of them in one) with nearly empty space between "
        f"them in {probe.describe(columns[apart >= apart.max() / 2])}. This rule cannot see across "
        f"that space, so the weights of the model's modes are left to chance. {remedy}"
    )
