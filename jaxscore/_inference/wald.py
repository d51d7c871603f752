"""Wald's test of restrictions on the parameters."""

import dataclasses

import numpy as np
import scipy.special
from jaxtyping import Float

from .sandwich import Sandwich

# Restrictions written with float32 constants repeat each other only to about this.
_REDUNDANT = 1e-6
# A variance this far below the largest is only the rounding of the covariance.
_NO_VARIANCE = 1e-14


@dataclasses.dataclass(frozen=True, repr=False)
class Test:
    """The outcome of a test. A small `pvalue` is evidence against the hypothesis.

    Attributes:
        statistic: how far the data are from the hypothesis.
        pvalue: the chance of a statistic at least so large if it holds.
        df: the degrees of freedom q, or None for a statistic that has none.
        denominator_df: G − q, for G independent rows, clusters or blocks. The statistic times
            (G − q)/((G − 1) q) is then referred to F(q, G − q). If it is None, that is χ²(q).

    >>> result = fit(Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0, [1.0, 3.0, 3.0, 5.0])
    >>> result.test(lambda mean: mean - 2)
    Test(statistic=1.125, df=1, denominator_df=3, pvalue=0.367)
    """

    __test__ = False  # Or pytest would collect it from any test file that imports it.

    statistic: float
    pvalue: float
    df: int | None
    denominator_df: int | None = dataclasses.field(default=None, kw_only=True)

    def __repr__(self) -> str:
        df = "" if self.df is None else f", df={self.df}"
        df += "" if self.denominator_df is None else f", denominator_df={self.denominator_df}"
        return f"Test(statistic={self.statistic:.4g}{df}, pvalue={self.pvalue:.3g})"


def wald_test(
    values: Float[np.ndarray, " outputs"],
    jacobian: Float[np.ndarray, "outputs free"],
    found: Sandwich,
) -> Test:
    """W = rᵀ(R Cov Rᵀ)⁺r, for restrictions with `values` r and `jacobian` R."""
    _check_restrictions(values, jacobian, found)
    # In standard errors, and with rows of length 1, the rank depends on no units.
    errors = np.sqrt(np.diagonal(found.generalised))
    errors = np.where(errors > 0, errors, 1)
    lengths = np.linalg.norm(jacobian * errors, axis=1)
    moves = lengths > 0
    values, rows = (
        values[moves] / lengths[moves],
        jacobian[moves] * errors / lengths[moves, None],
    )
    left, sizes, right = np.linalg.svd(rows, full_matrices=False)
    df = int(np.sum(sizes > _REDUNDANT * sizes[0]))
    left, sizes, right = left[:, :df], sizes[:df], right[:df]
    # A pseudo-inverse would drop this part without a word.
    if np.linalg.norm(values - left @ (values @ left)) > 1e-4 * (1 + np.linalg.norm(values)):
        raise ValueError(
            "The restrictions of `fn` contradict each other, or one repeats another in a "
            "nonlinear form. State each of them once."
        )
    if (terms := found.num_terms) and df >= terms:
        raise ValueError(
            f"`fn` makes {df} independent restrictions, but {terms} rows, clusters or blocks give "
            f"their covariance at most rank {terms - 1}. Test fewer restrictions."
        )
    correlation = found.generalised / errors / errors[:, None]
    variances, axes = np.linalg.eigh(right @ correlation @ right.T)
    if (rank := int(np.sum(variances > _NO_VARIANCE * len(errors)))) < df:
        raise ValueError(
            f"`fn` makes {df} independent restrictions, but their covariance has rank {rank}. "
            "Test fewer than there are clusters or rows, and centre data that are far from 0."
        )
    statistic = float(np.sum((values @ left / sizes @ axes) ** 2 / variances))
    if terms is None:
        return Test(statistic, float(scipy.special.chdtrc(df, statistic)), df)
    pvalue = scipy.special.fdtrc(df, terms - df, statistic * (terms - df) / ((terms - 1) * df))
    return Test(statistic, float(pvalue), df, denominator_df=terms - df)


def _check_restrictions(values: np.ndarray, jacobian: np.ndarray, found: Sandwich) -> None:
    def refuse(is_bad: np.ndarray, why: str) -> None:
        if is_bad.any():
            raise ValueError(f"Entry {np.argmax(is_bad)} of `fn(params)` {why}.")

    refuse(
        ~(np.isfinite(values) & np.isfinite(jacobian).all(1)),
        "or its gradient is not finite at the estimate. Write the restriction in a smooth form",
    )
    if not jacobian.any():
        raise ValueError(
            "`fn(params)` does not change with any free parameter. Return what is 0 under the "
            "hypothesis, such as `a - b`, and not a comparison such as `a == b`."
        )
    refuse(
        ~jacobian.any(1) & (values != 0),
        "is not 0, and no free parameter changes it. Leave out what is frozen or constant",
    )
    refuse(
        np.isnan(found.variances(jacobian)),
        "is not determined by the data. Test only what has a standard error in `derived`",
    )
