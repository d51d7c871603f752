"""`CountRegression`."""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Self

import jax.numpy as jnp
import jax.scipy.special
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import scipy.linalg
import scipy.special
from jaxtyping import Bool
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .. import FitResult, fit, log_score
from ._base import Estimator, Seed
from ._columns import Values
from ._formulas import Design, Formula, Matrix
from ._tables import as_frame, refusing_gaps, warn, without_gaps

Flags = Bool[np.ndarray, " parameters"]
# Past the second, ℓ loses too many digits to cancellation.
_MOST_COUNT, _MOST_MODE = 10**9, 10**11
# A law is summed over the narrowest of these windows at whose end ℓ has fallen so far.
_WIDTHS, _FALL = np.round(2 ** np.arange(6, 40, 0.5)), 36
_NODES, _ROWS_AT_ONCE, _MOST_STEPS = 64, 2**13, 300


class CountRegression(Estimator):
    """Conway–Maxwell–Poisson regression, p(y) ∝ λʸ/(y!)^ν with log λ = xᵀβ, by maximum likelihood.

    ν = 1 is Poisson regression. Counts with less spread than that have a larger ν, and those with
    more a smaller, down to the geometric law at 0. The mean is about λ^(1/ν).

    Rows with a gap in the formula's columns are left out of `fit` and `score` with a warning, and
    get NaN from `predict` and `score_samples`. Counts may be up to 10⁹.

    Args:
        formula: in formulaic's language, as "visits ~ age + log(income) + region", with up to 500
            terms. An array's columns are x0, x1 and so on. A `y` takes the place of the left side.

    Attributes:
        dispersion_: ν.
        result_: the `FitResult`, with β by the names of the terms, and ν as "dispersion". What
            lies at 0 or at infinity is frozen there. If terms lie so far from 0 that errors would
            be lost in rounding, it has an "Intercept at the means".

    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(2000, 1))
    >>> model = CountRegression("x0").fit(X, rng.poisson(np.exp(1 + X[:, 0] / 2)))
    >>> print(f"{model.dispersion_:.1f}", model.predict([[-2.0], [0.0]]).round())  # 1 and e
    1.0 [1. 3.]
    """

    def __init__(self, formula: str):
        self.formula = formula

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit an array or a pandas, Polars or Arrow table."""
        formula = Formula(self.formula, X, type(self).__name__)
        counts = _counts(rows := without_gaps(formula.variables(X, y)))
        design = Design(formula, rows)
        if not np.ptp(counts):
            raise ValueError(f"The response {rows.columns[-1]!r} is constant, so it has no law.")
        matrix = design.matrix(rows)
        estimate, step = _maximum(matrix @ design.basis, counts)
        basis = scipy.linalg.block_diag(design.basis, 1)
        estimate, sizes = basis @ estimate, np.append(np.abs(matrix).max(0), 1)
        names = *design.names, "dispersion" + "_" * ("dispersion" in design.names)
        # Only towards an infinite estimate do the steps stay long when they gain nothing.
        if (is_held := np.abs(basis @ step) * sizes > 0.01).any():
            warn(
                f"Each of {np.array(names)[is_held].tolist()} has no finite estimate, as when all "
                "the counts of a label are 0, or the counts take only two values. The predictions "
                "are those of the limit. Pool or drop rare labels to estimate these."
            )
        is_held[-1] |= estimate[-1] == 0
        is_held[0] &= not is_held.all()
        self.result_ = _result(names, estimate, is_held, counts, matrix)
        if names[0] == "Intercept" and _lost(self.result_):
            # The covariance may be too nearly singular in terms that lie far from 0.
            means = np.append(0, matrix[:, 1:].mean(0))
            moved = np.append(estimate[0] + means @ estimate[:-1], estimate[1:])
            given = ("Intercept at the means", *names[1:]), moved, is_held, counts, matrix - means
            self.result_ = min(self.result_, _result(*given), key=_lost)
        self._design, self._slopes, self.dispersion_ = design, estimate[:-1], float(estimate[-1])
        self._formula, self._has_column = formula, y is None and formula.header.has_names
        self._remember(formula.header)
        return self

    def predict(self, X: Any) -> Values:
        """The mean count of each row. Columns are matched by name."""
        check_is_fitted(self)
        rows = (table := self._formula.covariates(X)).dropna()
        return pd.Series(self._laws(rows)[2], rows.index).reindex(table.index).to_numpy(copy=True)

    def score_samples(self, X: Any, y: Any = None) -> Values:
        """log p of each row's count, given its other columns."""
        check_is_fitted(self)
        table = self._formula.variables(X, y)
        return self._log_probs(table.dropna()).reindex(table.index).to_numpy(copy=True)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`. Higher is better."""
        check_is_fitted(self)
        return float(self._log_probs(without_gaps(self._formula.variables(X, y))).mean())

    def sample(self, X: Any, random_state: Seed = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The table `X` with a draw in the response's column, or the draws if `fit` had a `y`."""
        check_is_fitted(self)
        rows = refusing_gaps(self._formula.covariates(X), "Drop or fill such rows.")
        log_rates, log_z, _ = self._laws(rows)
        counts = _draws(log_rates, self.dispersion_, log_z, self._randomness(random_state)[0])
        if not self._has_column or (frame := as_frame(X)) is None:
            return counts
        drawn = nw.new_series(str(self._formula.response), counts, backend=frame.implementation)
        return frame.with_columns(drawn).to_native()

    def _log_probs(self, rows: pd.DataFrame) -> pd.Series:
        counts, (log_rates, log_z, _) = _counts(rows), self._laws(rows)
        return pd.Series(_logs(counts, log_rates, self.dispersion_) - log_z, rows.index)

    def _laws(self, rows: pd.DataFrame) -> tuple[Values, Values, Values]:
        """log λ, log Z and the mean."""
        log_rates = self._design.matrix(rows) @ self._slopes
        log_z, means = _moments(log_rates, self.dispersion_)[:2]
        for bad in rows.index[~np.isfinite(log_z)][:1]:
            raise ValueError(
                f"Row {bad} lies so far from those fitted that its mean is over {_MOST_MODE:.0e}, "
                "or infinite. Check its units."
            )
        return log_rates, log_z, means

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags


def _counts(rows: pd.DataFrame) -> Values:
    values = rows.iloc[:, -1].to_numpy()
    counts = np.full(len(values), -1.0) if values.dtype == object else values.astype(float)
    for bad in np.flatnonzero(counts != np.clip(np.round(counts), 0, _MOST_COUNT))[:1]:
        raise ValueError(
            f"Row {rows.index[bad]} of the response {rows.columns[-1]!r} is "
            f"{values.tolist()[bad]!r}, but counts are whole, from 0 to {_MOST_COUNT:,}."
        )
    return counts


def _result(names: Sequence[str], at: Values, held: Flags, y: Values, terms: Matrix) -> FitResult:
    params, frozen = (OrderedDict(zip(names, each.tolist(), strict=True)) for each in (at, held))
    options = {"frozen": frozen, "covariance": True, "check": False, "throw": False}
    return fit(log_score, _log_probability, params, y, covariates=terms, **options)


def _lost(result: FitResult) -> float:
    """How many standard errors it lacks."""
    return np.inf if result.covariance is None else np.isnan(result.covariance.diagonal()).sum()


def _logs(y: Any, log_rate: Any, nu: Any, xp: ModuleType = np, origin: Any = 0) -> Any:
    """ℓ(y) − ℓ(origin). Near y, an origin keeps the digits of the derivatives."""
    gammaln = (scipy if xp is np else jax.scipy).special.gammaln
    return (y - origin) * log_rate - nu * (gammaln(y + 1.0) - gammaln(origin + 1.0))


@functools.cache
def _gauss_rules() -> np.ndarray:
    """For a sum over 0, …, width − 1: the nodes and log weights of each width's Gauss rule.

    They come from the discrete Chebyshev polynomials. At the least width they are the sum itself.
    """
    n, rules = np.arange(1.0, _NODES), []
    for width in _WIDTHS:
        sides = n / 2 * np.sqrt((width**2 - n**2) / (4 * n**2 - 1))
        nodes, vectors = scipy.linalg.eigh_tridiagonal(np.full(_NODES, (width - 1) / 2), sides)
        rules.append([nodes.round(10), np.log(width * vectors[0] ** 2)])
    return np.stack(rules, 1)


def _mode(log_rate: Any, nu: Any, xp: ModuleType = np) -> Any:
    return xp.floor(xp.exp(xp.clip(log_rate / xp.maximum(nu, 1e-30), -1, 30)))


def _series(log_rate: Any, nu: Any, xp: ModuleType = np, origin: Any = 0) -> tuple[Any, Any]:
    """Nodes along a new axis, and the logarithms of their terms of Z. NaN if Z is out of reach."""
    log_rate = log_rate[..., None]
    mode = _mode(log_rate, nu, xp)
    # ℓ is concave, and falls faster below the mode than above it.
    firsts = xp.maximum(mode - _WIDTHS // 2, 0)
    falls = -_logs(firsts + _WIDTHS - 1, log_rate, nu, xp, mode)
    is_enough = (falls > _FALL) & (mode <= _MOST_MODE) & (nu >= 0)
    nodes, log_weights = xp.asarray(_gauss_rules())[:, chosen := xp.argmax(is_enough, -1)]
    nodes = nodes + xp.take_along_axis(firsts, chosen[..., None], -1)
    logs = log_weights + _logs(nodes, log_rate, nu, xp, origin)
    return nodes, xp.where(is_enough.any(-1, keepdims=True), logs, np.nan)


def _log_probability(params: dict[str, jax.Array], y: jax.Array, terms: jax.Array) -> jax.Array:
    *slopes, nu = params.values()
    return -jax.nn.logsumexp(_series(terms @ jnp.stack(slopes), nu, jnp, y)[1])


def _moments(log_rates: Values, nu: float) -> np.ndarray:
    """log Z; the means of y and of s = −log y!; Var y; s's slope on y, and what it leaves."""
    found = []
    for block in np.array_split(log_rates, 1 + len(log_rates) // _ROWS_AT_ONCE):
        y, logs = _series(block, nu)
        chances, s = scipy.special.softmax(logs, 1), _logs(y, 0, 1)
        mean = functools.partial(np.vecdot, chances)
        dy, ds = y - mean(y)[:, None], s - mean(s)[:, None]
        slope = mean(dy * ds) / (variance := mean(dy**2) + 1e-300)
        left = mean((ds - slope[:, None] * dy) ** 2)
        found.append([scipy.special.logsumexp(logs, 1), mean(y), mean(s), variance, slope, left])
    return np.hstack(found)


def _maximum(terms: Matrix, y: Values) -> tuple[Values, Values]:
    """(β, ν) by Newton's method with ν ≥ 0, and the step that would come next.

    The likelihood is concave. Each step is solved as least squares, since for large counts y and
    log y! are too nearly collinear to square.
    """

    def evaluate(at: Values) -> tuple[float, np.ndarray]:
        moments = _moments(log_rates := terms @ at[:-1], at[-1])
        return float(np.sum(_logs(y, log_rates, at[-1]) - moments[0])), moments

    start = np.log(y + 0.5) @ terms / len(y)
    at, previous = np.append(start / max(1, np.max(terms @ start) / np.log(y.max() + 1)), 1), np.inf
    value, moments = evaluate(at)
    for _ in range(_MOST_STEPS):
        _, mean, mean_s, variance, slope, left = moments
        roots = np.sqrt(np.append(variance, left.sum() + 1e-300))
        factor = roots[:, None] * np.block([[terms, slope[:, None]], [0 * terms[0], 1]])
        target = np.append(y - mean, np.sum(_logs(y, 0, 1) - mean_s - slope * (y - mean))) / roots
        step = np.linalg.lstsq(factor, target, 1e-14)[0]
        if at[-1] == 0 and step[-1] < 0:
            step = np.append(np.linalg.lstsq(factor[:, :-1], target, 1e-14)[0], 0)
        if max(gain := np.sum((factor @ step) ** 2), previous) < 1e-8:
            return at, step
        for share in 0.5 ** np.arange(200):
            trial = at + step * (min(share, at[-1] / -step[-1]) if step[-1] < 0 else share)
            trial[-1] *= trial[-1] > 1e-12 * at[-1]
            # A small gain is lost in rounding.
            if (found := evaluate(trial))[0] > (value if gain > 0.01 else -np.inf):
                at, (value, moments), previous = trial, found, gain
                break
    raise ValueError("The likelihood has no maximum within reach. Look for outlying rows.")


def _draws(log_rates: Values, nu: float, log_z: Values, rng: np.random.Generator) -> np.ndarray:
    """By rejection under a bound on every log-concave law (Devroye 1987), which keeps a fifth."""
    draws = (modes := _mode(log_rates, nu)).astype(np.int64)
    tops, left = _logs(modes, log_rates, nu), np.arange(len(modes))
    while len(left):
        peak, (u, v, w, sign) = np.exp(tops - log_z)[left], rng.random((4, len(left)))
        flat = 1 + peak / 2
        distance = np.where(u <= flat / (1 + flat), v * flat, flat - np.log1p(-v))
        y = modes[left] + np.round(distance / peak) * np.where(sign < 0.5, -1, 1)
        ratio = np.exp(_logs(np.abs(y), log_rates[left], nu) - tops[left])
        is_kept = (y >= 0) & (w * np.exp(np.minimum(flat - distance, 0)) <= ratio)
        draws[left[is_kept]], left = y[is_kept], left[~is_kept]
    return draws
