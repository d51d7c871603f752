"""The jackknife covariance Σ δδᵀ, where δ is the Newton step on leaving out a row or a cluster."""

import numpy as np
import scipy.linalg
from jaxtyping import Float

from .._core.types import Vector
from .._core.warnings import warn
from .._scoring.objective import Objective
from .._solvers.curvature import DenseCurvature
from .rows import cluster_sums, row_blocks
from .sandwich import Dependence, Sandwich


def jackknife(
    objective: Objective, at: Vector, curvature: DenseCurvature, dependence: Dependence
) -> Sandwich:
    """δᵢ = (K − Kᵢ)⁻¹gᵢ, found in coordinates where K is the identity and Kᵢ is a leverage."""
    clusters, basis = dependence.clusters, curvature.whitening()
    size, mean = basis.shape[1], np.vstack([objective.evaluate(at).grad, np.zeros((len(at),) * 2)])
    blocks = (
        (numbers, shares[:, None, None] * (derivatives(at) - mean))
        for numbers, shares, derivatives in row_blocks(objective, dependence.order(), True)
    )
    covariance, optimism, lost = np.zeros((len(at), len(at))), 0.0, np.zeros((size, size))
    for terms in cluster_sums(blocks, clusters):
        grads, leverages = terms[:, 0] @ basis, basis.T @ terms[:, 1:] @ basis
        steps, flat = _newton_steps(grads, leverages, np.sqrt(objective.eps))
        changes = steps @ basis.T
        covariance += changes.T @ changes
        optimism += np.sum(grads**2)
        lost += flat.T @ flat
    loose = curvature.loose_directions()
    if lost.any():
        directions = _directions(lost, basis, curvature, objective.eps)
        term = "row" if clusters is None else "cluster"
        warn(
            f"The jackknife has no standard error for "
            f"{objective.describe(np.flatnonzero(directions.any(1)))}: without one {term}, the "
            f"score has no minimum in them near the estimate. Pool or drop what a single {term} "
            "determines, and look for outliers."
        )
        loose = np.hstack([loose, directions])
    return Sandwich(covariance, float(optimism), loose, is_jackknife=True)


def _newton_steps(
    grads: Float[np.ndarray, "terms size"],
    leverages: Float[np.ndarray, "terms size size"],
    least: float,
) -> tuple[Float[np.ndarray, "terms size"], Float[np.ndarray, "flat size"]]:
    """Each term's step, and the directions that keep under `least` of their curvature."""
    remaining, steps = np.eye(grads.shape[1]) - leverages, np.empty_like(grads)
    # The norm bounds the eigenvalues, so only the few heavy terms need theirs.
    heavy = np.linalg.norm(leverages, axis=(1, 2)) > 0.9
    steps[~heavy] = np.linalg.solve(remaining[~heavy], grads[~heavy, :, None])[..., 0]
    values, vectors = np.linalg.eigh(remaining[heavy])
    along = np.einsum("tij,ti->tj", vectors, grads[heavy])
    steps[heavy] = np.einsum(
        "tij,tj->ti", vectors, along / np.where(values > least, values, np.inf)
    )
    return steps, vectors.mT[values <= least]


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
