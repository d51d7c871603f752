"""The effective number of independent terms behind each standard error.

A term that alone determines a parameter has a residual of 0, so the sandwich cannot see it. Its
curvature can: if a row's gradient varies in proportion to its Hessian H, then it adds w² aᵀHa to
the variance of parameter j, where a is column j of K⁻¹. The effective number of terms is the
exponential of the entropy of those shares. It is k for k equal terms, and a heavy tail barely
lowers it.
"""

from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import Float

from .._core.types import Vector
from .._scoring.objective import Objective
from .._solvers.curvature import DenseCurvature
from .rows import Terms, cluster_sums, row_blocks
from .sandwich import Dependence

# With five terms a 95% interval covers about 85%. A higher limit would trouble fits of 30 rows.
_ENOUGH = 5.5
# A sample of fewer rows than this is plainly small. It is then news only if a parameter rests on
# less than the first share of the terms, or the second of the rows.
_SMALL_SAMPLE, _SHARE_OF_TERMS, _SHARE_OF_ROWS = 100, 1 / 8, 1 / 50
# Each parameter costs a pass over the rows' gradients. Past this many entries in all, one pass
# picks the suspects: at most so many, and only those that seem to rest on fewer terms than this.
_CHEAP_ENTRIES, _MOST_SUSPECTS, _SUSPICIOUS = 5 * 10**6, 8, 100


def fewest_terms(num_rows: int, num_terms: float) -> float:
    """The effective number of terms below which the user should be told."""
    if num_rows >= _SMALL_SAMPLE:
        return _ENOUGH
    return min(_ENOUGH, max(num_terms * _SHARE_OF_TERMS, num_rows * _SHARE_OF_ROWS))


def effective_number(blocks: Iterable[Terms]) -> Float[np.ndarray, " columns"]:
    """exp(−Σ s log s), for each term's share s of its column. It is NaN for a column of zeros."""
    total = entropy = np.zeros(1)
    with np.errstate(all="ignore"):
        for sizes in blocks:
            total = total + np.einsum("ij->j", sizes)
            logs = sizes + np.finfo(float).tiny
            entropy = entropy - np.einsum("ij,ij->j", sizes, np.log(logs, out=logs))
        return total * np.exp(entropy / total)


def thinly_supported(
    objective: Objective, at: Vector, curvature: DenseCurvature, dependence: Dependence
) -> dict[int, float]:
    """The parameters that rest on too few terms, and their effective numbers, the least first."""
    rows, inverse, (clusters, lags, positions) = (
        objective.problem.rows,
        curvature.inverse(),
        dependence,
    )
    # A term is a cluster, a stretch of a series as long as its window, or a row.
    labels = positions // (lags + 1) if lags and positions is not None else clusters
    # A step that changes the objective by this much is short, yet well clear of rounding.
    reach = np.sqrt(objective.eps ** (2 / 3) * (abs(objective.evaluate(at).value) or 1))

    def count(sizes: Callable[[Callable[[Vector], Terms], Terms], Terms]) -> Vector:
        blocks = (
            (numbers, shares[:, None] ** 2 * sizes(gradients, gradients(at)))
            for numbers, shares, gradients in row_blocks(objective, dependence.order())
        )
        return effective_number(cluster_sums(blocks, labels))

    # Differences of gradients stand for Hessians, and need no program beyond the sandwich's.
    suspects = np.flatnonzero(~curvature.undetermined())
    if rows.size * len(at) * len(suspects) > _CHEAP_ENTRIES:
        # For a Hessian of rank 1, these squares are the shares times noise that is alike for all.
        step = np.random.default_rng(0).normal(size=len(at)) * reach
        step /= np.sqrt(np.where(curvature.diagonal > 0, curvature.diagonal, np.inf))
        guess = count(lambda grads, here: ((grads(at + step) - here) @ inverse) ** 2)[suspects]
        suspects = suspects[np.argsort(guess)[: min(_MOST_SUSPECTS, np.sum(guess < _SUSPICIOUS))]]
    if not len(suspects):
        return {}

    columns = inverse[suspects] / np.sqrt(inverse[suspects, suspects])[:, None]
    found = count(
        lambda grads, here: np.abs([(grads(at + reach * a) - here) @ a for a in columns]).T
    )
    num_rows = rows.num_used()
    num_terms = num_rows / (lags + 1) if clusters is None else len(np.unique(clusters))
    limit = fewest_terms(num_rows, num_terms)
    return {int(suspects[k]): float(found[k]) for k in np.argsort(found) if found[k] < limit}
