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
from scipy.special import xlogy

from .._core.types import Vector
from .._solvers.curvature import DenseCurvature
from .rows import RowBlock, RowDerivatives, Terms, cluster_sums

# With five terms a 95% interval covers about 85%. A higher limit would trouble fits of 30 rows.
_ENOUGH = 5.5
# A sample of fewer rows than this is plainly small. It is then news only if a parameter rests on
# less than the first share of the terms, or the second of the rows.
_SMALL_SAMPLE, _SHARE_OF_TERMS, _SHARE_OF_ROWS = 100, 1 / 8, 1 / 50
# Each parameter costs a pass over the rows. Past this many entries in all, one pass
# picks the suspects: at most so many, and only those that seem to rest on fewer terms than this.
_CHEAP_ENTRIES, _MOST_SUSPECTS, _SUSPICIOUS = 5 * 10**6, 8, 100


def fewest_terms(num_rows: int, num_terms: float) -> float:
    """The effective number of terms below which the user should be told."""
    if num_rows >= _SMALL_SAMPLE:
        return _ENOUGH
    return min(_ENOUGH, max(num_terms * _SHARE_OF_TERMS, num_rows * _SHARE_OF_ROWS))


def effective_number(
    blocks: Iterable[tuple[Terms, Terms | int, Terms | int]],
) -> Float[np.ndarray, " columns"]:
    """exp(−Σ s log s), for each term's share s of its column. It is NaN for a column of zeros.

    A block has the sizes of some terms, a factor for each term, and how often each occurs.
    """
    total = entropy = np.zeros(1)
    with np.errstate(all="ignore"):
        for sizes, factors, copies in blocks:
            factors = np.broadcast_to(factors, (len(sizes), 1))
            logs = sizes + np.finfo(sizes.dtype).tiny
            np.log(logs, out=logs)
            logs *= sizes
            weights = (copies * np.hstack([factors, xlogy(factors, factors)])).T.astype(sizes.dtype)
            sums, own = weights @ sizes
            total, entropy = total + sums, entropy - own - weights[0] @ logs
        return total * np.exp(entropy / total)


def thinly_supported(derivatives: RowDerivatives, curvature: DenseCurvature) -> dict[int, float]:
    """The parameters that rest on too few terms, and their effective numbers, the least first."""
    rows, dependence = derivatives.objective.problem.rows, derivatives.dependence
    inverse = curvature.inverse()

    def count(sizes: Callable[[RowBlock], Terms]) -> Vector:
        if dependence.labels is None:
            return effective_number((sizes(b), b.shares**2, b.copies) for b in derivatives)
        blocks = ((b.numbers, b.shares**2 * sizes(b) / copies(b)) for b in derivatives)
        return effective_number((sums, 1, 1) for sums in cluster_sums(blocks, dependence.labels))

    def copies(block: RowBlock) -> Terms | int:
        """Those that are in one share, as they are in a cluster."""
        return 1 if rows.counts is None else np.maximum(rows.counts[block.numbers, None], 1)

    suspects = np.flatnonzero(~curvature.undetermined())
    if rows.size * len(inverse) * len(suspects) > _CHEAP_ENTRIES:
        # For a Hessian of rank 1, these squares are the shares times noise that is alike for all.
        unit = np.sqrt(np.where(curvature.diagonal > 0, curvature.diagonal, 1))
        step = np.random.default_rng(0).normal(size=len(unit)) * (curvature.diagonal > 0) / unit
        # In these units float32 is enough for a guess.
        even = (inverse * unit * unit[:, None]).astype(np.float32)
        guess = count(lambda b: (np.float32(b.products(step) / unit) @ even) ** 2)[suspects]
        suspects = suspects[np.argsort(guess)[: min(_MOST_SUSPECTS, np.sum(guess < _SUSPICIOUS))]]
    if not len(suspects):
        return {}

    columns = inverse[suspects] / np.sqrt(inverse[suspects, suspects])[:, None]
    found = count(lambda block: np.abs([block.products(a) @ a for a in columns]).T)
    limit = fewest_terms(rows.num_used(), dependence.num_terms(rows))
    return {int(suspects[k]): float(found[k]) for k in np.argsort(found) if found[k] < limit}
