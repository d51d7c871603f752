"""Whether the model is free to weigh groups of rows that the rule cannot compare.

A local rule sees only the slope of ℓ near each row. So it hardly notices a constant that is added
to ℓ on one side of a gap, and that constant sets the weights of the modes.
"""

import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np
import scipy.spatial
from jaxtyping import Array, Float, Int, PyTree

from ..._scoring.density import Columns, Density, Table, as_table
from ..findings import Finding, Fit, Severity
from ..ties import is_tied
from .groups import Side, separations, spreads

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
# The default number of draws of `Contrastive`, and the widest table to decompose.
_DRAWS, _MOST_AXES = 16, 64
# A model is seldom as thin as data that lie on a surface, so no spread counts as less than this
# share of the median one.
_THINNEST = 0.25


def check_modes(fit: Fit) -> Iterator[Finding]:
    """Look for groups of rows that the rule cannot compare, and that the model is free to weigh."""
    density = fit.density
    reaches = density.by_column(lambda part: part.declared.reach)
    columns = np.flatnonzero(density.is_continuous & np.isfinite(reaches))
    # A polynomial's shape within the groups fixes their weights, and a normaliser reveals them.
    if not (len(columns) and density.declared.is_homogeneous and density.degree == math.inf):
        return
    # After a failure the weight may have wandered to where one mode is gone.
    tried = [density, density.at(fit.problem.parameters.start)][: 1 + fit.has_failed]
    for side in itertools.islice(_unseen_splits(density, columns, reaches), _MOST_SPLITS):
        if _follows_covariates(density, side):
            continue
        if fit.may_be_undertrained or any(_can_weigh(each, columns, side) for each in tried):
            yield Finding(_message(density, columns, side), Severity.CAUSE)
            return


def _unseen_splits(density: Density, columns: Columns, reaches: np.ndarray) -> Iterator[Side]:
    rows_each = density.guide.total / len(density.table)
    yield from separations(_as_seen(density, columns, reaches), rows_each)
    # Noise that smooths the law closes a gap, but a rule of order 0 must land in the other group.
    if len(columns) > _FEW_COLUMNS and not density.orders.any():
        sharp = separations(_as_seen(density, columns, 0 * reaches), rows_each)
        tried = itertools.islice(sharp, _MOST_SPLITS)
        yield from (side for side in tried if _is_out_of_reach(density, columns, side))


def _is_out_of_reach(density: Density, columns: Columns, side: Side) -> bool:
    """Whether not one row's draws would land in the other group, even at the best scale."""
    # The parts of a point move one at a time, and so in fewer columns.
    if len(columns) <= _FEW_COLUMNS or len(density.parts) > 1:
        return False
    return _landings(density.table[:, columns], side) * density.guide.total < 1


def _as_seen(density: Density, columns: Columns, reaches: Float[np.ndarray, " columns"]) -> Table:
    """The rows, blurred by noise of these scales, with each angle as a point on a circle."""
    table, blur = density.table.copy(), reaches.astype(float)
    # The gaps between rounded values are another check's.
    for column in np.flatnonzero(is_tied(table)):
        gaps = np.diff(np.unique(table[:, column]))
        blur[column] = max(blur[column], np.median(gaps) / 2 if len(gaps) else 0)
    # Simulated data often come from a small seed, and would be blurred by their own noise.
    noise = np.random.default_rng(0).spawn(1)[0].normal(size=(len(table), len(columns)))
    table[:, columns] += blur[columns] * noise
    parts = []
    for part in density.parts:
        own = np.intersect1d(part.columns, columns)
        if not (part.domain and part.domain._is_periodic):
            parts.append(table[:, own])
        elif np.isfinite(density.upper[own]).all():  # A change of variable hides the period.
            angles = 2 * np.pi * table[:, own] / density.upper[own]
            parts += [np.cos(angles), np.sin(angles)]
    return np.hstack([table[:, :0], *parts])


def _follows_covariates(density: Density, side: Side) -> bool:
    """Whether rows with like covariates lie on one side, so that each law has only one mode."""
    if not jax.tree.leaves(density.guide.rows.covariates):
        return False
    rows = _some_rows(len(side))
    table, side = as_table(density.guide.rows.covariates)[rows], side[rows]
    table = (table - table.mean(0)) / spreads(table)
    # Neighbours find a curved dependence on few covariates, and a line a plain one among many.
    nearest = np.asarray(scipy.spatial.KDTree(table).query(table, 2)[1])
    other = np.where(nearest[:, 0] == np.arange(len(rows)), nearest[:, 1], nearest[:, 0])
    error = min(np.mean(side != side[other]) / (2 * side.var() or 1), _unexplained(table, side))
    return error < _EXPLAINED


def _can_weigh(density: Density, columns: Columns, side: Side) -> bool:
    """Whether some change of the parameters imitates a step in ℓ between the groups."""
    if not _dips(density, side):
        return False
    if len(density.vector) > _MOST_PARAMETERS:
        return True

    def of_point(vector: Array, row: Array, covariates: PyTree) -> Array:
        return jax.grad(lambda v: density(density.params(v), density.point(row), covariates))(
            vector
        )

    points = density.table[rows := _some_rows(len(side))]
    changes = density.for_points("changes", of_point)(
        density.vector, points, density.covariates(rows)
    )
    error = _unexplained(np.nan_to_num(changes, posinf=0, neginf=0), side[rows])
    return error < min(_OF_A_TILT * _unexplained(points[:, columns], side[rows]), _OF_THE_STEP)


def _dips(density: Density, side: Side) -> bool:
    """Whether the model has a mode on each side. A robust one beside its outliers has not."""
    rng = np.random.default_rng(0)
    for _ in range(3):
        a, b = (rng.choice(np.flatnonzero(side == which)) for which in (False, True))
        path = density.on_surfaces(np.linspace(density.table[a], density.table[b], _STEPS))
        path = np.where(density.is_continuous, path, density.table[a])
        heights = np.nan_to_num(density.evaluate(path, np.full(_STEPS, a))[0], nan=-np.inf)
        before, after = np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])
        if np.any(np.minimum(before, after[::-1]) - heights > _DIP):
            return True
    return False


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


def _message(density: Density, columns: Columns, side: Side) -> str:
    table, share = density.table[:, columns], min(side.mean(), 1 - side.mean())
    shift = np.median(table[side], 0) - np.median(table[~side], 0)
    apart = np.abs(shift) / np.where(table.std(0) > 0, table.std(0), np.inf)
    domain = ", domain=rule.domain" * any(part.domain is not None for part in density.parts)
    return (
        f"The rows fall into groups ({share:.0%} of them in one) with nearly empty space between "
        f"them in {density.describe(columns[apart >= apart.max() / 2])}. This rule cannot see "
        f"across that space, so the weights of the model's modes are left to chance. Use the "
        f"rule `NoiseContrastive(reference_mixture(data, key=key{domain}))`."
    )


def _landings(table: Table, side: Side) -> float:
    """How many of a row's draws land in the other group, at the best scale σ.

    The groups are taken to be normal, a distance D apart, with the spreads sₖ along d axes.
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
    return float(_DRAWS * overlap * math.exp(-max(width, 2) / 2))
