"""The jackknife covariance Σ δδᵀ, where δ is the Newton step on leaving out a row or a cluster.

No term's Hessian is formed. A Krylov method needs at most as many products with it as its rank,
and fewer if its leverage is small.

Where the parameters are not natural, a term's Hessian also holds its gradient times their
curvature. A refit cancels that by the objective's third derivative, but Newton's step does not, and
a weakly curved direction can magnify it without limit. A first step, along K⁻¹g alone, is nearly
free of that. So when the whole step is seen to be wrong, the most influential terms are refitted,
and the others take that first step.
"""

import functools
import heapq
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
from jaxtyping import Float

from .._core.types import Vector
from .._solvers.curvature import DenseCurvature
from .rows import Index, RowBlock, RowDerivatives, Terms, cluster_sums
from .sandwich import Sandwich

# Multiplies each row of its argument by a matrix of that row's own.
_Product = Callable[[Terms], Terms]


# Newton's steps are tested if a variance differs by this factor from that of the first steps.
_SUSPECT = 1.2
# The same curvature gives a few terms any leverage at all, so a first step allows for this much.
_MOST_LEVERAGE = 0.5
_REFITS = 8


class _Steps(NamedTuple):
    """Each term's `whole` solution and `first` step, and unit vectors along which one is `flat`."""

    whole: Terms
    first: Terms
    flat: Terms


def jackknife(rows: RowDerivatives, curvature: DenseCurvature) -> Sandwich:
    """δᵢ = (K − Kᵢ)⁻¹gᵢ, found in coordinates where K is the identity and Kᵢ is a leverage.

    What a single term determines is added to the `loose` directions.
    """
    basis, eps = curvature.whitening(), rows.objective.eps
    size, optimism = basis.shape[1], 0.0
    sums = np.zeros((3, size, size))

    def solved(product: _Product, targets: Terms) -> _Steps:
        return _solve(lambda steps: steps - product(steps @ basis.T) @ basis, targets, eps)

    def squares(terms: tuple[Terms, _Product, Index]) -> tuple[list[Terms], float]:
        gradients, product, _ = terms
        whitened = gradients @ basis
        steps = solved(product, whitened)
        return [each.T @ each for each in steps], float(np.vdot(whitened, whitened))

    for found, of_gradients in rows.map(squares, _terms(rows)):
        for total, part in zip(sums, found, strict=True):
            total += part
        optimism += of_gradients
    (covariance, cautious), lost = basis @ sums[:2] @ basis.T, sums[2]
    # A term has no slope along what it alone determines, so only a random direction reveals that.
    if size and np.linalg.matrix_rank(sums[0], hermitian=True, rtol=np.sqrt(eps)) < size:
        probe = np.random.default_rng(0).normal(size=size)
        for gradients, product, _ in _terms(rows):
            flat = solved(product, np.tile(probe, (len(gradients), 1))).flat
            lost += flat.T @ flat
    low, high = np.sort([np.diagonal(covariance), np.diagonal(cautious)], 0)
    ratios = high / np.where(low > 0, low, np.inf)
    if not rows.objective.is_quadratic and ratios.max() > _SUSPECT:
        blocks = ((solved(product, g @ basis), labels) for g, product, labels in _terms(rows))
        if (change := _correction(rows, basis, blocks, int(ratios.argmax()))) is not None:
            covariance = cautious + basis @ change @ basis.T
    loose = curvature.loose_directions()
    loose = np.hstack([loose, _directions(lost, basis, curvature, eps)]) if lost.any() else loose
    return Sandwich((covariance + covariance.T) / 2, optimism, loose, "jackknife")


def _correction(
    rows: RowDerivatives,
    basis: Float[np.ndarray, "free size"],
    blocks: Iterator[tuple[_Steps, Index]],
    entry: int,
) -> Float[np.ndarray, "size size"] | None:
    """What refits add to the first steps' covariance, or None if Newton's steps hold.

    They do if the one that adds most to `entry` errs there by under half of that.
    """
    counts = rows.objective.problem.rows.counts if rows.dependence.clusters is None else None
    suspects, largest = [], []
    for (whole, first, _), labels in blocks:
        copies = np.ones(len(labels)) if counts is None else np.maximum(counts[labels], 1)
        whole, first = (steps / np.sqrt(copies)[:, None] for steps in (whole, first))
        added, sizes = np.abs((whole - first) @ basis[entry]), np.vecdot(first, first)
        suspects.append((added.max(), whole[added.argmax()].copy()))
        for k in np.argsort(sizes)[-_REFITS:]:
            largest.append((sizes[k], labels[k], copies[k], first[k].copy()))
    most, step = max(suspects, key=operator.itemgetter(0))
    here, there = (rows.objective.evaluate(at).grad for at in (rows.at, rows.at + basis @ step))
    if abs(basis[entry] @ (step - (there - here) @ basis)) < most / 2:
        return None
    change = np.zeros((len(step),) * 2)
    for size, label, copies, first in heapq.nlargest(_REFITS, largest, operator.itemgetter(0)):
        refit = _refit(rows, basis, label, copies, first) if size else first
        change += copies * (np.outer(refit, refit) - np.outer(first, first))
    return change


def _refit(
    rows: RowDerivatives,
    basis: Float[np.ndarray, "free size"],
    label: int,
    copies: float,
    first: Vector,
) -> Vector:
    """The step to the minimum without one copy of a term, from its `first` step."""
    data, clusters, unit = (
        rows.objective.problem.rows,
        rows.dependence.clusters,
        np.linalg.norm(first),
    )
    is_own = (np.arange(data.size) if clusters is None else clusters) == label
    weights = (1 - is_own / copies) * (1.0 if data.weights is None else data.weights)
    rest = rows.objective.on(data._replace(weights=weights))
    level = rest.evaluate(rows.at).value

    def in_units(step: Vector) -> tuple[float, Vector]:
        if not (found := rest.evaluate(rows.at + unit * basis @ step)).is_finite():
            return np.inf, np.zeros_like(step)
        return float((found.value - level) / unit**2), found.grad @ basis / unit

    options = {"maxiter": 100, "ftol": 0, "gtol": 1e-5}
    with np.errstate(all="ignore"):
        found = scipy.optimize.minimize(
            in_units, first / unit, jac=True, method="L-BFGS-B", options=options
        )
    return unit * found.x


def _terms(rows: RowDerivatives) -> Iterator[tuple[Terms, _Product, Index]]:
    """Some terms' weighted gradients, the product with their shares of K, and their labels."""
    objective, clusters = rows.objective, rows.dependence.clusters
    penalty = objective.penalty_hessian(rows.at)

    def of_rows(block: RowBlock, steps: Terms) -> Terms:
        return block.shares * (block.products(steps) + (0 if penalty is None else steps @ penalty))

    if clusters is None:
        yield from ((b.terms(), functools.partial(of_rows, b), b.numbers) for b in rows)
        return
    labels, codes = np.unique(clusters, return_inverse=True)

    def of_clusters(steps: Terms) -> Terms:
        blocks = ((b.numbers, of_rows(b, steps[codes[b.numbers]])) for b in rows)
        return np.vstack([*cluster_sums(blocks, clusters)])

    yield np.vstack([*cluster_sums(rows.terms(), clusters)]), of_clusters, labels


@np.errstate(divide="ignore", invalid="ignore")
def _solve(product: _Product, targets: Terms, eps: float) -> _Steps:
    """Conjugate residuals, for each term at once.

    Unlike conjugate gradients, it leaves just the part of a target that is in the null space.
    """

    def dot(a: Terms, b: Terms) -> Float[np.ndarray, "terms 1"]:
        return np.vecdot(a, b)[:, None]

    residual, sizes = targets.copy(), dot(targets, targets)
    solution, first, move, change = np.zeros_like(targets), None, 0.0, 0.0
    goal, previous, is_flat = eps**0.9 * sizes, np.inf, np.zeros(sizes.shape, bool)
    for _ in range(4 * targets.shape[1] + 10):
        if not (is_open := (sizes > goal) & ~is_flat).any():
            break
        image = product(residual)
        is_flat |= is_open & (dot(image, image) <= eps * sizes)
        curvature = dot(residual, image)
        if first is None:
            first = targets / np.nan_to_num(curvature / sizes).clip(1 - _MOST_LEVERAGE, 1)
        is_open &= ~is_flat & (curvature != 0)
        kept = np.where(is_open & (previous != 0), curvature / previous, 0)
        move, change = residual + kept * move, image + kept * change
        length = np.where(is_open, curvature / dot(change, change), 0)
        solution += length * move
        residual -= length * change
        sizes, previous = dot(residual, residual), curvature
    # With little leverage the matrix is near the identity, so this is one more step for nothing.
    solution += residual * ~is_flat
    flat = residual[is_flat[:, 0]] / np.sqrt(sizes[is_flat[:, 0]])
    return _Steps(solution, solution if first is None else first, flat)


def _directions(
    lost: Float[np.ndarray, "size size"],
    basis: Float[np.ndarray, "free size"],
    curvature: DenseCurvature,
    eps: float,
) -> Float[np.ndarray, "free lost"]:
    """The range of `lost` among the parameters, with exactly 0 for those that it does not move."""
    directions = basis @ scipy.linalg.orth(lost, np.sqrt(eps))
    scaled = np.sqrt(curvature.diagonal)[:, None] * directions
    shares = np.sum(scaled**2 / np.sum(scaled**2, 0), 1)
    return directions * (shares > np.sqrt(eps))[:, None]
