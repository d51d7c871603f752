"""The test itself: sums of the rows' terms, beside the same sums under random signs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.special
import scipy.stats
from jaxtyping import Float

from ..._core.types import Vector
from ..._data.rows import Rows
from ..._scoring.density import RowNumbers
from ..._solvers.curvature import DenseCurvature
from ..sandwich import Dependence, Terms, cluster_sums, window_sums
from .features import Features, families
from .tilting import Tilting

# The first are the data's own, so that the least p-value is 1 over this.
_SIGNS = 1000
# The curvature only calibrates the test, and these many rows fix it well enough.
_ROWS_FOR_CURVATURE, _ROWS_FOR_EACH_PARAMETER = 8192, 100
# The terms of the rows that were fitted are too small, as the residuals of a regression are. This
# is the share of a row that each parameter uses up, found by simulating Gaussian fits.
_SPENT = 0.6
# A fit has left the weights of modes to chance if allowing for it multiplies their terms' variance
# by over the first of these, and makes the standard error of their mean the second of their spread.
_INFLATED, _VAGUE = 16, 0.2


class NotFinite(ValueError):
    """Some row's score, or its gradient, is not finite."""


class Verdict(NamedTuple):
    """The test's outcome. `coefficients` combine the features into the witness."""

    statistic: float
    pvalue: float
    coefficients: Float[np.ndarray, "2 frequencies"]


def num_independent(rows: Rows, dependence: Dependence) -> float:
    """The effective number of rows, clusters or stretches of a series, by Kish's formula."""
    weights = np.ones(rows.size) if rows.weights is None else np.asarray(rows.weights, float)
    if dependence.clusters is not None:
        weights = np.bincount(dependence.clusters, weights)
    squares = weights**2 / _copies(rows, dependence)
    return float(weights.sum() ** 2 / squares.sum() / (dependence.lags + 1))


def _copies(rows: Rows, dependence: Dependence) -> RowNumbers | int:
    """How many independent terms each row stands for."""
    if rows.counts is None or dependence.clusters is not None:
        return 1
    return np.maximum(rows.counts, 1)


def sign_test(
    tilting: Tilting,
    estimate: Vector,
    features: Features,
    rows: Rows,
    dependence: Dependence,
    rng: np.random.Generator,
) -> Verdict:
    """Each row, cluster or window of the series gets one sign. Overlapping windows make this the
    dependent wild bootstrap, with Bartlett's weights."""
    free, count = len(estimate), num_independent(rows, dependence)
    blocks = _weighted_terms(tilting, estimate, features, rows, dependence, rng)
    independent = window_sums(cluster_sums(blocks, dependence.clusters), dependence.lags)
    sums, energy, gradient, squares = 0, 0, np.zeros(free), np.zeros((free, free))
    copies, start = _copies(rows, dependence), 0
    for terms in filter(len, independent):
        each = 1 if isinstance(copies, int) else copies[start : (start := start + len(terms)), None]
        sums += _signed_sums(terms[:, free:], each, rng)
        gradient, terms = gradient + terms[:, :free].sum(0), terms / np.sqrt(each)
        squares += terms[:, :free].T @ terms[:, :free]
        energy += np.sum(terms[:, free:] ** 2, 0)
    # A row is in lags + 1 windows, each of which is divided by the root of that number.
    sums, overlap, members = np.asarray(sums), math.sqrt(dependence.lags + 1), families(features)
    sums[0] /= overlap
    slopes = sums[0]
    if tilting.weighing:
        own, allowed, plain = np.reshape(energy, (3, -1)).sum(1)
        used = 2 if allowed > max(_INFLATED, _VAGUE**2 * count) * plain else 1
        blocks = np.repeat(np.eye(3, dtype=bool), members.shape[1], 1)
        members = np.vstack([np.tile(members, 3) & blocks[0], blocks[used]])
        # The witness gives the two rules an equal say.
        unit = math.sqrt(own / ((blocks[used] @ energy) or 1))
        slopes = slopes[blocks[0]] + unit * slopes[blocks[used]]
    if free:
        is_stochastic = tilting.density.declared.is_stochastic is not False
        _check_fitted(gradient / overlap, squares, count, is_stochastic)
    # Each statistic has the mean 1 under the signs.
    statistics = sums**2 @ members.T / np.maximum(members @ energy, np.finfo(float).tiny)
    statistics[0] *= 1 - _SPENT * free / count
    # Ranks put the families on one scale. Their ties go by the largest statistic.
    ranks = scipy.stats.rankdata(-statistics, "max", axis=0).min(1)
    largest = statistics.max(1)
    as_extreme = (ranks < ranks[0]) | ((ranks == ranks[0]) & (largest >= largest[0] * (1 - 1e-12)))
    total = rows.size if rows.weights is None else rows.weights.sum()
    coefficients = -slopes.reshape(2, -1) / total / features.frequencies.shape[1]
    return Verdict(float(largest[0]), float(as_extreme.mean()), coefficients)


def _weighted_terms(
    tilting: Tilting,
    estimate: Vector,
    features: Features,
    rows: Rows,
    dependence: Dependence,
    rng: np.random.Generator,
) -> Iterator[tuple[RowNumbers, Terms]]:
    """Blocks of row numbers, with each row's ∇_θS, ũ and any weighing's u, times its weight."""
    free, order, projection = len(estimate), dependence.order(), None
    order = np.arange(rows.size) if order is None else order
    for index in np.split(order, range(tilting.size, rows.size, tilting.size)):
        if not np.isfinite(terms := tilting.terms(estimate, features, rows, index)).all():
            raise NotFinite(
                "The score's gradient is not finite. Check `params`, and rescale the data."
            )
        _check_homogeneous(terms[:, free:], tilting.density.dtype)
        plain = terms[:, free + 2 * features.frequencies.shape[1] : -1].copy()
        if free:
            if projection is None:
                projection = _projection(tilting, estimate, features, rows, rng)
            # What the fit has already used of each row is no evidence against it.
            terms[:, free:-1] -= terms[:, :free] @ projection
        terms = np.hstack([terms[:, :-1], plain])
        yield index, terms * (1 if rows.weights is None else rows.weights[index, None])


def _signed_sums(terms: Terms, copies: RowNumbers | int, rng: np.random.Generator) -> Terms:
    if np.max(copies) > 1:
        shares = rng.binomial(copies, 0.5, (len(terms), _SIGNS)) / copies * (np.arange(_SIGNS) > 0)
        return (1 - 2 * shares).T @ terms
    bits = np.unpackbits(rng.integers(256, size=(len(terms), _SIGNS // 8), dtype=np.uint8), 1)
    bits[:, 0] = 0
    # This product is most of the work, and float32 halves it.
    unit = np.abs(terms).max() or 1
    flipped = bits.T.astype(np.float32) @ (terms / unit).astype(np.float32)
    return terms.sum(0) - 2 * unit * flipped.astype(float)


def _projection(
    tilting: Tilting, estimate: Vector, features: Features, rows: Rows, rng: np.random.Generator
) -> Float[np.ndarray, "free features"]:
    """K_θθ⁻¹ K_θε, for the mean Hessian K."""
    free, used = len(estimate), rows.used()
    count = min(len(used), max(_ROWS_FOR_CURVATURE, _ROWS_FOR_EACH_PARAMETER * free))
    chosen = np.sort(rng.choice(used, count, replace=False)) if rows.counts is None else used
    if not np.isfinite(hessian := tilting.curvature(estimate, features, rows, chosen)).all():
        raise NotFinite("The score's Hessian is not finite. Check `params`, and rescale the data.")
    eps = float(np.finfo(tilting.density.dtype).eps)
    return DenseCurvature(hessian[:, :free], eps, varies=True).inverse() @ hessian[:, free:-1]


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


def _check_fitted(gradient: Vector, squares: np.ndarray, count: float, is_stochastic: bool) -> None:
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
            f"{math.sqrt(distance):.3g} standard errors from 0. Pass the rule, the rows, the "
            "`weights` and the `frozen` of the fit, which must have had no penalty. For parameters "
            "that were fixed beforehand, or fitted to other rows, pass `fitted=False`."
        )
