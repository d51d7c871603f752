"""Whether one model scores better than another on the same rows."""

from typing import NamedTuple

import jax
import numpy as np
import scipy.special
from jaxtyping import Float
from numpy.typing import ArrayLike

from .._core.settings import is_concrete
from .._core.warnings import warn
from .._data.arrays import as_array
from .._data.labels import warn_if_indexes_disagree
from .._data.rows import MASKED
from .._data.sharding import to_host
from .effective import effective_number, fewest_terms
from .sandwich import check_lags, window_sums


class Comparison(NamedTuple):
    """The mean of a − b, its standard error, and the p-value of Student's t.

    Attributes:
        difference: the mean of a − b. A negative one favours a.
        stderr: its standard error.
        pvalue: two-sided, for equal expected scores.

    >>> compare([1.0, 2.0], [1.0, 2.0])
    Comparison(difference=0.0, stderr=0.0, pvalue=1.0)
    """

    difference: float
    stderr: float
    pvalue: float


def compare(scores_a: ArrayLike, scores_b: ArrayLike, *, lags: int = 0) -> Comparison:
    """Test whether two models have the same expected score (Diebold and Mariano 1995).

    stderr² = (γ₀ + 2 Σⱼ (1 − j/(lags + 1)) γⱼ)/(n − 1), for the autocovariances γ of a − b. The
    t has one degree of freedom fewer than there are stretches of `lags` + 1 rows, so with no `lags`
    this is the paired t-test. A `FitWarning` says if it rests on only a few rows or stretches.

    Args:
        scores_a, scores_b: one score for each row, by the same rule, on the same rows. Those rows
            should be held out, or the more flexible model has an advantage.
        lags: how many neighbours of a row may be correlated with it, in a series. Below n.

    >>> found = compare([1.0, 2.0, 3.0, 6.0], [2.0, 2.0, 5.0, 7.0])
    >>> print(f"{found.difference:.1f} ± {found.stderr:.2f}, p = {found.pvalue:.3f}")
    -1.0 ± 0.41, p = 0.092
    """
    a, b = _read(scores_a, "`scores_a`"), _read(scores_b, "`scores_b`")
    if len(a) != len(b):
        raise ValueError(
            f"`scores_a` has {len(a)} rows but `scores_b` has {len(b)}. Score the same rows."
        )
    warn_if_indexes_disagree(scores_a=scores_a, scores_b=scores_b)
    check_lags(lags, len(a))
    difference = float(np.mean(a - b))
    sums = np.concatenate([*window_sums([(a - b - difference)[:, None]], int(lags))])
    stderr = float(np.linalg.norm(sums)) / (len(a) * (len(a) - 1)) ** 0.5
    stretches = np.add.reduceat(np.abs(a - b), np.arange(0, len(a), lags + 1))
    _warn_if_few_terms(stretches, len(a), int(lags))
    if not stderr:
        return Comparison(difference, 0.0, float(difference == 0))
    pvalue = 2 * scipy.special.stdtr(max(len(stretches) - 1, 1), -abs(difference) / stderr)
    return Comparison(difference, stderr, float(pvalue))


def _warn_if_few_terms(stretches: Float[np.ndarray, " terms"], num_rows: int, lags: int) -> None:
    (count,) = effective_number([(stretches[:, None], 1, 1)])
    if count < fewest_terms(num_rows, len(stretches)):
        warn(
            "The standard error of the difference rests on too few independent terms (in effect, "
            f"{count:.1f}), so it and the p-value are unreliable. "
            f"{'Use fewer `lags`, and look' if lags else 'Look'} at the rows where the scores "
            "differ most."
        )


def _read(scores: ArrayLike, name: str) -> Float[np.ndarray, " rows"]:
    if hasattr(scores, "mean_score"):
        raise TypeError(
            f"{name} is a {type(scores).__name__}, but `compare` wants one score for each row. "
            "Pass `score(rule, logdensity, result.params, held_out)` for each model. Without "
            "held-out rows, compare each fit's `criterion`, or if one model is a special case of "
            "the other, use the larger fit's `test`."
        )
    if not is_concrete(scores):
        raise TypeError("`compare` cannot run under `jit`, `vmap` or `grad`. Call it outside.")
    with jax.enable_x64(True):
        array = np.asarray(as_array(to_host(scores), name)[:], float)
    if array.ndim != 1 or len(array) < 2:
        raise ValueError(
            f"{name} must hold one score for each of two or more rows, as `score` returns, "
            f"got shape {array.shape}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(array))):
        raise ValueError(
            f"Row {bad[0]} of {name} is {array[bad[0]]}. Compare only rows where both scores are "
            "finite; for sequential runs, the losses from one common `start`. " + MASKED
        )
    return array
