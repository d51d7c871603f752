"""`Compositional`."""

import functools
import itertools
import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .. import FitError, FitResult, Hyvarinen, Simplex, fit, log_normalizer, sample, symmetric
from ._base import Estimator, Fits, complete_rows, named
from ._columns import Values
from ._pictures import DRAWS, Axes, ternary
from ._tables import Numbers, warn

Shapes = float | Sequence[float] | Mapping[Hashable, float] | None
_MOST_PARTS, _GUIDE_ROWS, _PROBES = 30, 1000, 20_000
_AT_0 = "The shapes have estimates that put the mass far from the rows, so they are fixed at 0. "
_NO_CAP = "That is not enough with this `cap`, so it is raised to 1. "
_BY_MOMENTS = (
    "The shapes of {} are estimated at −1 or less, where there is no law, so each is fixed at that "
    "of the beta law with its part's mean and variance. "
)
_REMEDY = "Pass `shapes` to choose others, or change `cap`."


class Compositional(Estimator):
    """Scealy and Wood's law of proportions (PPI): p(u) ∝ Π uⱼ^βⱼ exp(vᵀAv + b·v).

    u is a row over its total, so counts and percentages will do, and v is all its parts but the
    last. Densities and draws are of u. The fit is by score matching for √u, with the weight
    min(u₁, u₂, …, cap²). So a row with a part of 0 adds nothing, to the fit or to `score`. A row
    with a gap has no total. It is left out of both with a warning, and its log-density is NaN.

    Args:
        shapes: values above −1 at which to fix β: one for all parts, one for each, or a dict for
            some, by name. The others are estimated, by moments if the rule gives −1 or less. They
            are fixed at 0, and `cap` at 1 if need be, when they put the mass far from the rows.
        linear: whether there is a b. Without it the law depends on which part is last, as the
            published model does. With it, only the form of A and b does.
        cap: where the weight stops growing. Raise it if few rows have a part below cap².
        refine: go on to maximum likelihood, by `FitResult.refine`. Score matching sees the law only
            near the rows, so its densities may be less good.

    Attributes:
        shapes_, quadratic_, linear_: β, A and b.
        reference_: the name of the last part, which v leaves out.
        result_: the `FitResult`.

    >>> rows = np.random.default_rng(0).dirichlet([4, 5, 6], 1000)
    >>> print(f"{Compositional(shapes=[3, 4, 5]).fit(100 * rows).score(rows):.1f}")
    1.7
    """

    def __init__(
        self, *, shapes: Shapes = None, linear: bool = True, cap: float = 0.01, refine: bool = False
    ):
        self.shapes, self.linear, self.cap, self.refine = shapes, linear, cap, refine

    def fit(self, X: Any, y: None = None) -> Self:
        """Fit an array or a pandas, Polars or Arrow table of 2 to 30 parts. `y` is ignored."""
        if not (isinstance(self.cap, numbers.Real) and 0 < float(self.cap) < np.inf):
            raise ValueError(f"`cap` must be a positive number, got {self.cap!r}.")
        schema, table = self._table(X, 2, _MOST_PARTS)
        every = _proportions(table)[complete_rows(table, schema)]
        names, size = schema.names, table.shape[1] - 1
        fixed, zeros = _read_shapes(self.shapes, schema.names), np.sum(every == 0, 0)
        rows = every[every.all(1)]
        if len(rows) <= size or np.linalg.matrix_rank(rows / rows.max(0), rtol=1e-7) <= size:
            raise ValueError(
                f"The {len(rows):,} samples with no part of 0 do not vary in all {size + 1} parts, "
                f"so there is no estimate. The columns {names} have {zeros.tolist()} zeros. Add "
                "rows, or merge parts that are rare, constant or in a fixed ratio."
            )
        # To start `refine`, a law need only be about as likely as the uniform one.
        simple = math.lgamma(size + 1) - 1 if self.refine else -_normal(rows).entropy()
        warn(*self._likeliest(self._fits(rows, fixed, names), simple, len(rows)))
        if self.refine:
            self._adopt(self.result_.refine(rows, key=jax.random.key(0)))
        # Rows with zeros show the sampler where else to look, once they are moved inside.
        guide = np.random.default_rng(0).permutation(every)[:_GUIDE_ROWS]
        self._rows = _proportions(np.maximum(guide, 1e-4 * rows.min(0)))
        vars(self).pop("_log_z", None)
        self.reference_ = names[-1]
        self._remember(schema)
        return self

    def score_samples(self, X: Any) -> Values:
        """log p of each row's proportions. At a part of 0 it is infinite, unless that β is 0."""
        return self._unnormalised(_proportions(self._read(X))) - self._log_z

    def score(self, X: Any, y: None = None) -> float:
        """The mean of `score_samples` over the rows with no gap or part of 0. Higher is better."""
        rows = complete_rows(table := self._read(X), self._schema)
        if not len(inside := rows[table[rows].all(1)]):
            raise ValueError("Every row of `X` has a part of 0, so none can be scored.")
        return float(self.score_samples(X)[inside].mean())

    def plot(self, ax: Axes | None = None, *, parts: Sequence[Hashable] | None = None) -> Axes:
        """Draw a ternary plot of the model over up to 1,000 of its rows.

        `parts` names the three whose shares of their own sum are shown, by default the first.
        """
        check_is_fitted(self)
        names = self._schema.names
        parts = [*(names[:3] if parts is None else parts)]
        if len(parts) != 3 or len({*parts} & {*names}) != 3:
            raise ValueError(f"A ternary plot needs three of the parts {names}, got {parts}.")
        places, draws = [*map(names.index, parts)], self._draw(DRAWS, *self._randomness(0))
        return ternary(self._rows[:, places], draws[:, places], parts, ax)

    def _unnormalised(self, u: Numbers) -> Values:
        powers, v = scipy.special.xlogy(self.shapes_, u), u[:, :-1]
        powers[np.isneginf(powers).any(1)] = -np.inf
        return powers.sum(1) + np.sum(v * (self.linear_ + v @ self.quadratic_), 1)

    def _fits(self, rows: Numbers, given: Values, names: list[Hashable]) -> Fits:
        means, is_free, zeros = rows.mean(0), np.isnan(given), np.nan_to_num(given)
        moments = means * (means * (1 - means) / rows.var(0) - 1) - 1
        options = [(given, self.cap, ""), (zeros, self.cap, _AT_0), (zeros, 1, _AT_0 + _NO_CAP)]
        points, weights = _probes(_normal(rows))
        for fixed, cap, note in options if is_free.any() else options[:1]:
            self._solve(rows, fixed, names, cap)
            while (is_improper := self.shapes_ <= -1).any():
                self._solve(rows, fixed := np.where(is_improper, moments, fixed), names, cap)
            if changed := [*itertools.compress(names, is_free & (fixed == moments))]:
                note += _BY_MOMENTS.format(changed)
            log_z = scipy.special.logsumexp(self._unnormalised(points) + weights)
            yield self._unnormalised(rows).mean() - log_z, note and note + _REMEDY

    def _solve(self, rows: Numbers, fixed: Values, names: list[Hashable], cap: float) -> None:
        pairs, is_free = itertools.combinations_with_replacement(names[:-1], 2), np.isnan(fixed)
        entries, most = [f"A[{a}, {b}]" for a, b in pairs], float(cap) ** 2
        linear = [f"b[{name}]" for name in names[:-1] if self.linear]
        shapes = [f"shape[{name}]" for name in itertools.compress(names, is_free)]
        p = {"A": np.zeros(len(entries)), "b": np.zeros(len(linear)), "shape": np.nan_to_num(fixed)}
        rule = Hyvarinen(Simplex(metric="fisher"), weight=lambda u: jnp.minimum(u.min(), most))
        self._params, self._is_free = p, is_free
        frozen = {"A": False, "b": False, "shape": ~is_free}
        try:
            result = fit(rule, _ppi, p, rows, frozen=frozen, check=not self.refine)
        except FitError as error:
            means, advice = rows.mean(0), "Look for too few rows, and parts that move together."
            if means[-1] < means.max() / 100:
                advice = (
                    f"The last part, {names[-1]!r}, has a mean of {means[-1]:.2g}. Put a large "
                    "part last, or merge parts that are traces."
                )
            raise ValueError(f"The rows do not determine the law. {advice}") from error
        self._adopt(named(result, entries + linear + shapes))

    def _adopt(self, result: FitResult) -> None:
        # `result.params` may have been rounded to float32.
        p, self.result_ = self._params, result
        ends, upper = np.cumsum([len(p["A"]), len(p["b"])]), np.diag(0 * p["shape"][1:])
        p["A"], p["b"], p["shape"][self._is_free] = np.split(result.estimate, ends)
        upper[np.triu_indices(len(upper))] = p["A"]
        self.shapes_, self.quadratic_ = p["shape"], upper + np.triu(upper, 1).T
        self.linear_ = p["b"] if self.linear else np.zeros(len(upper))

    @functools.cached_property
    def _log_z(self) -> float:
        key = jax.random.key(0)
        return log_normalizer(_ppi, self._params, self._rows, key=key, domain=Simplex()).value

    def _draw(self, count: int, rng: np.random.Generator, key: PRNGKeyArray) -> Numbers:
        rows = sample(_ppi, self._params, self._rows, key=key, num=count, domain=Simplex())
        return _proportions(np.asarray(rows, float))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags


def _ppi(params: PyTree, u: Float[Array, " parts"]) -> Array:
    v, linear = u[:-1], params["b"]
    return params["shape"] @ jnp.log(u) + v @ symmetric(params["A"]) @ v + linear @ v[: len(linear)]


def _normal(rows: Numbers) -> Any:
    """The normal law of v. A covariance matrix would lose the parts that are mere traces."""
    _, roots, axes = np.linalg.svd(rows[:, :-1] - (mean := rows[:, :-1].mean(0)), False)
    spread: Any = scipy.stats.Covariance.from_eigendecomposition((roots**2 / len(rows), axes.T))
    return scipy.stats.multivariate_normal(mean, spread)


def _probes(normal: Any) -> tuple[Numbers, Values]:
    """Points and log weights for Z: near the rows, and for stray mass where few parts are large."""
    sparse = scipy.stats.dirichlet(np.full(normal.dim + 1, min(3 / (normal.dim + 1), 1)))
    v = normal.rvs(_PROBES, 0).reshape(_PROBES, -1)
    points = np.r_[np.c_[v, 1 - v.sum(1)], sparse.rvs(_PROBES, 0)]
    u = points[points.min(1) > 0]
    return u, -np.logaddexp(normal.logpdf(u[:, :-1]), sparse.logpdf(u.T)) - np.log(_PROBES)


def _proportions(table: Numbers) -> Numbers:
    for row, _ in np.argwhere(table < 0)[:1]:
        raise ValueError(f"Negative values in data, as in row {row}, are no parts.")
    if table.shape[1] < 2:
        raise ValueError("`X` has one part (n_features=1). Add a column for the rest of the whole.")
    if not (totals := table.sum(1, keepdims=True)).all():
        raise ValueError(
            f"Row {np.argmax(totals == 0)} is all 0, so it has no proportions. Drop it."
        )
    return table / totals


def _read_shapes(shapes: Any, names: list[Hashable]) -> Values:
    """β for each part, with NaN for those to estimate."""
    # A pandas series is matched by name too.
    is_named = hasattr(shapes, "keys") and {*shapes.keys()} <= {*names}
    try:
        values = np.full(len(names), [*map(shapes.get, names)] if is_named else shapes, float)
    except (TypeError, ValueError):
        values = np.array([np.inf])
    if np.any((values <= -1) | np.isinf(values)):
        raise ValueError(
            f"`shapes` must be a number above −1, one for each of the parts {names}, or a dict "
            f"from some of them to such numbers, got {shapes!r}."
        )
    return values
