"""The test itself: sums of the rows' terms, beside the same sums under random signs."""

import math
from typing import NamedTuple

import numpy as np
import scipy.special
import scipy.stats
from jaxtyping import Float, PRNGKeyArray

from ..._core.types import Vector
from ..._data.rows import Rows
from ..._rules.base import declared
from ..._solvers.curvature import DenseCurvature
from .features import Features, families
from .tilting import Tilting

# The first are the data's own, so that the least p-value is 1 over this.
SIGNS = 1000
# The curvature only calibrates the test, and these many rows fix it well enough.
_ROWS_FOR_CURVATURE, _ROWS_FOR_EACH_PARAMETER = 8192, 100
# The terms of the rows that were fitted are too small, as the residuals of a regression are. This
# is the share of a row that each parameter uses up, found by simulating Gaussian fits.
_SPENT = 0.6


class NotFinite(ValueError):
    """Some row's score, or its gradient, is not finite."""


class Verdict(NamedTuple):
    statistic: float
    pvalue: float
    features: Features
    coefficients: Float[np.ndarray, "2 frequencies"]


def judge(
    tilting: Tilting, estimate: Vector, rows: Rows, key: PRNGKeyArray, rng: np.random.Generator
) -> Verdict:
    features, free = tilting.features(rows, rng), tilting.num_free
    is_stochastic = declared(tilting.scorer.rule).is_stochastic is not False
    sums, squares, energy, gradient = 0, 0, 0, np.zeros(free)
    projection = None
    for terms in tilting.terms(estimate, features, rows, key):
        if not np.isfinite(terms).all():
            raise NotFinite(
                "The score's gradient is not finite. Check `params`, and rescale the data."
            )
        _check_homogeneous(terms[:, free:], tilting.dtype)
        slopes, terms = terms[:, :free], terms[:, free:-1]
        if free:
            if projection is None:
                projection = _projection(tilting, estimate, features, rows, key, rng)
            # What the fit has already used of each row is no evidence against it.
            terms = terms - slopes @ projection
            gradient, squares = gradient + slopes.sum(0), squares + slopes.T @ slopes
        sums += _signed_sums(terms, rng)
        energy += np.sum(terms**2, 0)
    if free:
        _check_fitted(gradient, np.asarray(squares), rows.size, is_stochastic)
    sums, members = np.asarray(sums), families(features)
    # Each statistic has the mean 1 under the signs.
    scales = np.maximum(members @ energy, np.finfo(float).tiny)
    statistics = sums**2 @ members.T / scales
    statistics[0] *= 1 - _SPENT * free / rows.size
    # Ranks put the families on one scale. Their ties go by the largest statistic.
    ranks = scipy.stats.rankdata(-statistics, "max", axis=0).min(1)
    largest = statistics.max(1)
    as_extreme = (ranks < ranks[0]) | ((ranks == ranks[0]) & (largest >= largest[0] * (1 - 1e-12)))
    coefficients = -sums[0] / rows.size / features.frequencies.shape[1]
    return Verdict(
        float(largest[0]), float(as_extreme.mean()), features, coefficients.reshape(2, -1)
    )


def _signed_sums(
    terms: np.ndarray, rng: np.random.Generator
) -> Float[np.ndarray, "signs features"]:
    bits = np.unpackbits(rng.integers(256, size=(len(terms), SIGNS // 8), dtype=np.uint8), 1)
    bits[:, 0] = 0
    # This product is most of the work, and float32 halves it.
    unit = np.abs(terms).max() or 1
    flipped = bits.T.astype(np.float32) @ (terms / unit).astype(np.float32)
    return terms.sum(0) - 2 * unit * flipped.astype(float)


def _projection(
    tilting: Tilting,
    estimate: Vector,
    features: Features,
    rows: Rows,
    key: PRNGKeyArray,
    rng: np.random.Generator,
) -> Float[np.ndarray, "free features"]:
    """K_θθ⁻¹ K_θε, for the mean Hessian K."""
    free = tilting.num_free
    count = min(rows.size, max(_ROWS_FOR_CURVATURE, _ROWS_FOR_EACH_PARAMETER * free))
    chosen = np.sort(rng.choice(rows.size, count, replace=False))
    columns = tilting.curvature(estimate, features, rows, key, chosen)
    if not np.isfinite(columns).all():
        raise NotFinite("The score's Hessian is not finite. Check `params`, and rescale the data.")
    curvature = DenseCurvature(columns[:free], float(np.finfo(tilting.dtype).eps), varies=True)
    return curvature.inverse() @ columns[free:-1].T


def not_homogeneous() -> ValueError:
    return ValueError(
        "`rule` is not homogeneous: its score changes when a constant is added to ℓ, and the test "
        "needs one that does not. Use `Hyvarinen(domain)` for continuous data, and "
        "`PseudoLikelihood(states)` or `Counts()` for discrete data. If `params` were fitted by "
        "another rule, such as the log score, refit them."
    )


def _check_homogeneous(terms: np.ndarray, dtype: np.dtype) -> None:
    """The last column is the slope in a constant, which finds out a rule that declares nothing."""
    if np.abs(terms[:, -1]).max() > np.finfo(dtype).eps ** 0.4 * np.abs(terms).max():
        raise not_homogeneous()


def _check_fitted(gradient: Vector, squares: np.ndarray, count: int, is_stochastic: bool) -> None:
    """The correction is a Newton step, so it mends an estimate that is off by about its error."""
    scales = np.sqrt(np.where(np.diagonal(squares) > 0, np.diagonal(squares), 1))
    values, vectors = np.linalg.eigh(squares / scales / scales[:, None])
    firm = values > 1e-10
    share = np.sum(((gradient / scales) @ vectors[:, firm]) ** 2 / values[firm]) / count
    distance = count * share / max(1 - share, 1e-12)
    # Another key gives a stochastic rule another minimum, as far off as the truth is.
    if distance > (1 + is_stochastic) * scipy.special.chdtri(max(firm.sum(), 1), 1e-5):
        raise ValueError(
            "`params` do not minimise this rule's mean score on these rows: its gradient is "
            f"{math.sqrt(distance):.3g} standard errors from 0. Pass the rule, the rows and the "
            "`frozen` of the fit, which must have had no penalty or weights. For parameters that "
            "were fixed beforehand, or fitted to other rows, pass `fitted=False`."
        )
