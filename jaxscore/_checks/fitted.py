"""Checks on the density at which a fit ended."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from .._data.rows import Rows
from .._domains.boxes import Interval, Positive
from .._domains.surfaces import Sphere
from .._parameters import Vector
from .._rules.discrete.counts import Counts
from .._rules.hyvarinen import Hyvarinen
from .._rules.stochastic import Denoising
from .._warnings import warn
from .probe import Subject

_RAYS, _MOST_FOR_EIGENVECTORS, _MOST_FOR_NEIGHBOURS = 16, 1000, 5000


def has_slid_flat(subject: Subject, at: Vector) -> bool:
    """The flat density has score 0 and gradient 0, so it attracts fits that start far away."""
    rule, variances = subject.rule, subject.table.var(0)
    if isinstance(rule, Denoising):
        variances = variances + float(rule.noise_scale) ** 2
    elif not (subject.may_have_no_boundary or isinstance(subject.domain, Positive)):
        return False
    if subject.is_linear_in_parameters or not variances.all():
        return False
    rows = np.arange(len(subject.table))[:: len(subject.table) // 128 + 1]
    grads = subject.evaluate(at, subject.table[rows], rows)[1] * np.sqrt(variances)
    # If the model is right, E[(x − mean) ∂ℓ] = −1, which makes this at least 1.
    steepness = np.mean(grads**2)
    # A wide density may be what was asked for, but not with all the data on one side of it.
    is_lopsided = np.mean(grads.mean(0) ** 2) >= 0.8 * steepness
    is_flat = steepness < 0.02 if subject.is_flexible else steepness < 0.3 and is_lopsided
    if subject.domain is not None and subject.degree <= 2:
        return False  # On the positive half-line those may well fall all the way.
    return bool(is_flat) and not subject.is_periodic(0)


def has_collapsed(subject: Subject, at: Vector, mean_score: float) -> bool:
    """A density that can narrow freely scores best, without limit, with a spike on one row."""
    problem, (low, high) = subject.problem, np.quantile(subject.table, [0.25, 0.75], 0)
    if subject.order < 2 or subject.degree <= 2 or problem.rows.num_used() < 20:
        return False
    # Only a score far below that of any density as wide as the data is worth a pass over them.
    if not (subject.has_no_boundary and mean_score < -5 * np.sum((high - low) ** -2.0)):
        return False
    params = problem.parameters.combine(problem.parameters.unravel(jnp.asarray(at, subject.dtype)))
    scores = problem.scorer.over_pieces(params, problem.rows, problem.key, each=True)
    gains = np.sort(np.maximum(-scores[problem.rows.used()], 0))
    return bool(gains[-min(len(gains) // 10, 10) :].sum() > 0.9 * gains.sum())


def check_tails(subject: Subject, at: Vector) -> None:
    table = subject.table
    below = above = np.ones(table.shape[1], bool)
    if isinstance(subject.domain, Interval):
        below, above = (np.isinf(b).ravel() for b in subject.domain._bounds(table, subject.shape))
    elif isinstance(subject.domain, Positive) or isinstance(subject.rule, Counts):
        below = ~below
    elif not (subject.has_no_boundary or isinstance(subject.rule, Denoising)):
        if not subject.may_have_no_boundary:
            return
        below = table.min(0) < 0
    centre, spread = np.median(table, 0), table.std(0)
    rays = _directions(subject, at, centre, spread)
    rays = np.where(np.where(rays > 0, above, below), rays, 0)
    rays = rays[rays.any(1)]
    if not len(rays):
        return
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    # Further out, rounding in a quadratic form could pass for growth.
    radii = float(np.finfo(subject.dtype).eps) ** -0.3 / np.array([4, 2, 1])
    points = (centre + radii[:, None, None] * rays * spread).reshape(-1, len(centre))
    values = subject.evaluate(at, np.concatenate([points, table[:16], [centre]]))[0]
    far, near = values[: len(points)].reshape(3, -1), values[len(points) :]
    rises = np.diff(far, axis=0)
    grows = (rises[0] > 1) & (rises[1] > rises[0] / 2) & (far[2] > np.nanmax([-np.inf, *near]) + 10)
    if grows.any():
        ray = np.abs(rays[np.argmax(grows)])
        warn(
            "The fitted density grows in its tails, far out along "
            f"{subject.describe(np.flatnonzero(ray > ray.max() / 2))}, so it may not be "
            "normalisable and cannot be sampled. The score sees it only near the data. Constrain "
            "the leading term's sign, or add a term such as `-x @ x / 2` that confines it."
        )


def _directions(subject: Subject, at: Vector, centre: Vector, spread: Vector) -> np.ndarray:
    """Some axes, the diagonal, some at random and, for a quadratic, those that curve down least."""
    size, rng = len(centre), np.random.default_rng(0)
    axes = rng.choice(size, min(size, _RAYS), replace=False)[:, None] == np.arange(size)
    found = [axes, np.ones((1, size)), rng.normal(size=(_RAYS * (size > 1), size))]
    if subject.degree == 2 and 1 < size <= _MOST_FOR_EIGENVECTORS:
        grads = subject.evaluate(at, np.concatenate([[centre], centre + np.diag(spread)]))[1]
        hessian = np.nan_to_num((grads[1:] - grads[0]) * spread)
        found.append(np.linalg.eigh(hessian + hessian.T)[1].T[-3:])
    return np.concatenate([sign * part for part in found for sign in (1.0, -1.0)])


def check_overfitting(
    subject: Subject, mean_score: float, rescore: Callable[[Rows], float]
) -> None:
    """Points partway to each row's nearest neighbour stand in for held-out data."""
    rows = subject.problem.rows
    size = subject.problem.parameters.size * (10 if rows.covariates is None else 1)
    if subject.order < 2 or rows.size > min(size, _MOST_FOR_NEIGHBOURS) or rows.is_stored:
        return
    if not (mean_score < 0 and subject.is_flexible):
        return
    points = np.asarray(rows.data, float).reshape(rows.size, -1)
    steps, rng = points[_nearest_others(points)] - points, np.random.default_rng(0)
    scores = []
    for _ in range(3):
        moved = points + rng.uniform(0.2, 0.8, (rows.size, 1)) * steps
        if isinstance(subject.rule, Hyvarinen) and isinstance(subject.domain, Sphere):
            moved /= np.linalg.norm(moved, axis=1, keepdims=True)
        dtype = rows.data.dtype if rows.data.dtype.kind == "f" else subject.dtype
        scores.append(rescore(rows._replace(data=moved.reshape(rows.data.shape).astype(dtype))))
    # Spikes on tight groups of rows pass that test, but nothing honest beats a Gaussian so far.
    is_extreme = subject.has_no_boundary and rows.covariates is None and 50 * rows.size < size
    if is_extreme:
        covariance = np.atleast_2d(np.cov(points.T))
        is_extreme = mean_score < -10 * np.trace(np.linalg.pinv(covariance, hermitian=True))
    if np.median(scores) > mean_score / 2 or is_extreme:
        warn(
            f"The score is running away: it is {mean_score:.4g} on the {rows.num_used()} training "
            f"rows, and {np.median(scores):.4g} just beside them. The model is overfitting, with "
            "spikes on the rows. Pass `validation=0.2` to stop early, or use a smaller model."
        )


def _nearest_others(points: np.ndarray) -> np.ndarray:
    scaled = (points - points.mean(0)) / np.where(points.std(0) > 0, points.std(0), 1)
    squares, found = np.sum(scaled**2, 1), []
    for start in range(0, len(points), 256):
        own = squares[start : start + 256, None]
        distances = own + squares - 2 * scaled[start : start + 256] @ scaled.T
        found.append(np.where(distances > 1e-13 * own, distances, np.inf).argmin(1))
    return np.concatenate(found)
