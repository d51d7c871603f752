"""The sandwich covariance K⁻¹JK⁻¹/n, which holds whether or not the model is right."""

from typing import NamedTuple

import numpy as np

from .curvature import DenseCurvature, Matrix
from .objective import Objective
from .parameters import Vector


class Sandwich(NamedTuple):
    """`optimism` is tr(K⁻¹J)/n: how much better the fitted rows score than new ones would."""

    covariance: Matrix
    optimism: float


def sandwich(objective: Objective, at: Vector, curvature: DenseCurvature) -> Sandwich:
    """Entries for parameters that the data do not determine are NaN."""
    rows, inverse = objective.problem.rows, curvature.inverse()
    weights = np.ones(rows.size) if rows.weights is None else np.asarray(rows.weights, float)
    shares = weights / weights.sum()
    mean, squared_shares_mean = np.zeros(len(at)), np.zeros(len(at))
    covariance, optimism = np.zeros_like(inverse), 0.0
    for block, grads in objective.row_gradients(at):
        terms = shares[block, None] * grads
        # Applying K⁻¹ before squaring keeps the digits that an ill-conditioned K would cancel.
        influences = terms @ inverse
        covariance += influences.T @ influences
        optimism += np.sum(influences * terms)
        mean += terms.sum(0)
        squared_shares_mean += shares[block] @ terms

    # Centre the gradients, whose mean is not 0 under a penalty.
    offset = squared_shares_mean - shares @ shares * mean / 2
    correction = np.outer(inverse @ offset, inverse @ mean)
    covariance -= correction + correction.T
    optimism -= 2 * offset @ inverse @ mean

    undetermined = curvature.undetermined()
    covariance[undetermined] = covariance[:, undetermined] = np.nan
    return Sandwich(covariance, float(optimism))
