"""`Directional`."""

import itertools
from collections import OrderedDict
from types import ModuleType
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import scipy.stats
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from sklearn.utils.validation import check_is_fitted

from .. import FitResult, Hyvarinen, Sphere, fit, log_score, sample, symmetric
from ._base import Estimator, Fits, complete_rows, named
from ._columns import Values
from ._pictures import DRAWS, Axes, rose, sphere
from ._tables import Numbers, warn

# Whether each family has θ and A, and the most columns that it takes.
_FAMILIES = {
    "von_mises_fisher": (True, False, 1024),
    "bingham": (False, True, 30),
    "fisher_bingham": (True, True, 30),
}
# The score's own curvature is about 1 at most, so a penalty this strong is a constraint.
_GUIDE_ROWS, _CONSTRAINT = 1000, 1e4
_KENT = "The rows cannot tell θ from A, so the fit is Kent's law: A times the mean direction is 0."
_LIKELIHOOD = "Score matching puts the mass away from the rows, so the fit is maximum likelihood."


class Directional(Estimator):
    """A law of directions: p(x) = exp(θ·x + xᵀAx)/Z on the unit sphere, by score matching.

    Each row is a vector, whose length is ignored. A single column is an angle in radians, which
    stands for (cos, sin). Z is exact, and densities are relative to surface measure.

    If score matching puts the mass away from the rows, it warns and keeps a likelier fit: Kent's
    law, in which A times the mean direction is 0, or else the family's maximum likelihood.

    A row with a gap has no direction. It is left out of `fit` and `score` with a warning, and gets
    NaN from `score_samples`.

    Args:
        family: "von_mises_fisher" has only θ, and takes up to 1,024 columns. "bingham", for axes,
            has only A, and "fisher_bingham" has both. They take up to 30.

    Attributes:
        linear_: θ. For von Mises–Fisher it is the concentration times the mean direction.
        quadratic_: A, which is symmetric with a trace of 0.
        concentration_: the length of θ.
        result_: the `FitResult`. It leaves out the last entry of A, which the trace fixes.

    >>> rows = np.random.default_rng(0).vonmises(1.0, 4.0, (2000, 1))
    >>> print(f"{Directional().fit(rows).concentration_:.0f}")
    4
    """

    def __init__(self, family: str = "von_mises_fisher"):
        self.family = family

    def fit(self, X: Any, y: None = None) -> Self:
        """Fit an array or a pandas, Polars or Arrow table. `y` is ignored."""
        if self.family not in [*_FAMILIES]:
            raise ValueError(f"`family` must be one of {[*_FAMILIES]}, got {self.family!r}.")
        has_linear, has_quadratic, most = _FAMILIES[self.family]
        schema, table = self._table(X, 2, most)
        rows = _unit_vectors(table)[complete_rows(table, schema)]
        names = schema.names if table.shape[1] > 1 else ["cos", "sin"]
        if sorted(str(name).lower()[:3] for name in names) == ["lat", "lon"]:
            raise ValueError(
                f"The columns {names} would be read as a vector in the plane. Pass the three "
                "columns cos(lat) cos(lon), cos(lat) sin(lon) and sin(lat)."
            )
        rank = np.linalg.matrix_rank(rows - rows[0] * (has_linear and has_quadratic), rtol=1e-7)
        if rank < (needed := len(names) if has_quadratic else 2):
            raise ValueError(
                f"The {len(rows):,} samples vary in {rank} dimensions, and {self.family!r} has no "
                f"estimate with under {needed}. Add rows, or drop a column that is constant or "
                "that others imply."
            )
        size, pairs = len(names), itertools.combinations_with_replacement(names, 2)
        labels = [f"theta[{name}]" for name in names] if has_linear else []
        labels += [f"A[{a}, {b}]" for a, b in pairs][:-1] if has_quadratic else []
        linear, entries = np.split(np.zeros(len(labels)), [has_linear * size])
        fits = self._fits(OrderedDict(theta=linear, A=entries), rows, labels)
        warn(*self._likeliest(fits, _round_score(rows, has_linear, has_quadratic), len(rows)))
        self._rows = np.random.default_rng(0).permutation(rows)[:_GUIDE_ROWS].copy()
        self._remember(schema)
        return self

    def score_samples(self, X: Any) -> Values:
        """log p of each row's direction. A frame's columns are matched by name."""
        return self._log_probs(_unit_vectors(self._read(X)))

    def score(self, X: Any, y: None = None) -> float:
        """The mean of `score_samples` over the rows with no gap. Higher is better."""
        return float(self.score_samples(X)[complete_rows(self._read(X), self._schema)].mean())

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the model over up to 1,000 of its rows: a rose, or else a map of the sphere.

        The map keeps areas, and is seen from outside if the columns are right-handed in the order
        of their names, as x, y and z are. With over three columns, it shows the three leading
        principal axes.
        """
        check_is_fitted(self)
        if len(self.linear_) == 2:
            return rose(self._rows, self._log_probs, ax)
        draws = self._draw(DRAWS, *self._randomness(0))
        return sphere(self._rows, draws, self._schema.names, not self.concentration_, ax)

    def _fits(self, start: PyTree, rows: Numbers, labels: list[str]) -> Fits:
        rule, axis = Hyvarinen(Sphere()), rows.mean(0) / (np.linalg.norm(rows.mean(0)) or 1)
        yield self._adopt(fit(rule, _fisher_bingham, start, rows, throw=False), rows, labels), ""
        # θ is what score matching gets most wrong, and A's eigenvalues must differ at the start.
        axial = start | {"A": self.result_.estimate[len(start["theta"]) :]}
        if len(start["theta"]) and len(start["A"]):
            penalty = lambda p: _CONSTRAINT * jnp.sum((_traceless(p["A"]) @ axis) ** 2)  # noqa: E731
            result = fit(rule, _fisher_bingham, start, rows, penalty=penalty, covariance=True)
            yield self._adopt(result, rows, labels), _KENT
        result = fit(log_score, _log_probability, axial, rows, check=False)
        yield self._adopt(result, rows, labels), _LIKELIHOOD

    def _adopt(self, result: FitResult, rows: Numbers, labels: list[str]) -> float:
        """Take this fit's law, and give the rows' mean log-density under it."""
        linear, entries = np.split(result.estimate, [len(result.params["theta"])])
        upper = np.zeros((size := rows.shape[1], size))
        upper[np.triu_indices(size)] = np.r_[entries, 0]
        upper[-1, -1] = -upper.trace()
        self.result_, self.quadratic_ = named(result, labels), upper + np.triu(upper, 1).T
        self.linear_ = linear if len(linear) else np.zeros(size)
        self.concentration_ = float(np.linalg.norm(linear))
        self._log_z = float(_log_normalizer(self.linear_, self.quadratic_))
        return self._log_probs(rows).mean() if result.converged else -np.inf

    def _log_probs(self, rows: Numbers) -> Values:
        return np.sum(rows * (self.linear_ + rows @ self.quadratic_), 1) - self._log_z

    def _draw(self, count: int, rng: np.random.Generator, key: PRNGKeyArray) -> Numbers:
        if self.concentration_ and not self.quadratic_.any():
            direction = self.linear_ / self.concentration_
            rows = scipy.stats.vonmises_fisher(direction, self.concentration_).rvs(count, rng)  # pyright: ignore[reportArgumentType]
        else:
            # Axes are often recorded by one end, and the sampler must be shown the other.
            guide, params = np.r_[self._rows, -self._rows], self.result_.params
            rows = sample(_fisher_bingham, params, guide, key=key, num=count, domain=Sphere())
        rows = _unit_vectors(np.asarray(rows, float))
        return rows if self.n_features_in_ > 1 else np.arctan2(rows[:, 1:], rows[:, :1])


def _fisher_bingham(params: PyTree, x: Float[Array, " columns"]) -> Array:
    linear, entries = params.values()
    return (x @ _traceless(entries) @ x if len(entries) else 0) + linear @ x[: len(linear)]


def _log_probability(params: PyTree, x: Float[Array, " columns"]) -> Array:
    linear, entries = params.values()
    linear = linear if len(linear) else jnp.zeros(len(x))
    log_z = _log_normalizer(linear, _traceless(entries) if len(entries) else None, jnp)
    return _fisher_bingham(params, x) - log_z


def _traceless(entries: Float[Array, " entries"]) -> Float[Array, "columns columns"]:
    matrix = symmetric(jnp.append(entries, 0))
    return matrix.at[-1, -1].set(-matrix.trace())


def _round_score(rows: Numbers, has_linear: bool, has_quadratic: bool) -> float:
    """The rows' mean log-density in von Mises–Fisher's cluster, or with A one at each end too."""
    if has_quadratic:
        is_up = rows @ np.linalg.eigh(rows.T @ rows)[1][:, -1] > 0
        choice = scipy.stats.bernoulli.entropy(is_up.mean() if has_linear else 0.5)
        paired = _round_score(np.where(is_up[:, None], rows, -rows), True, False) - choice
        return float(max(paired, _round_score(rows, True, False)) if has_linear else paired)
    mean = rows.mean(0)
    linear = mean * (len(mean) - mean @ mean) / (1 - mean @ mean)  # Banerjee's estimate
    return linear @ mean - _log_normalizer(linear)


def _unit_vectors(table: Numbers) -> Numbers:
    if table.shape[1] == 1:
        if (largest := np.abs(np.nan_to_num(table)).max()) > 3 * np.pi:
            raise ValueError(
                f"One column (n_features=1) is an angle in radians, but it reaches {largest:.4g}. "
                "Convert degrees with `np.radians`, or pass `x % (2 * np.pi)`."
            )
        return np.c_[np.cos(table), np.sin(table)]
    if not (lengths := np.hypot.reduce(table, 1, keepdims=True)).all():
        raise ValueError(
            f"Row {np.argmax(lengths == 0)} is all 0, so it has no direction. Drop it."
        )
    return table / lengths


def _log_normalizer(linear: Any, quadratic: Any = None, xp: ModuleType = np) -> Any:
    """log Z, by inverting the Laplace transform F(t) = ∫ exp(θ·x + xᵀAx − t|x|²) dx.

    Z = (1/πi) ∫ eᵗF(t) dt. Along the rays at ±120° from the saddle point the integrand falls
    quickly and hardly oscillates, so the trapezoid rule in the log distance reaches rounding.
    """
    values = xp.zeros(len(linear))
    if quadratic is not None:
        values, vectors = xp.linalg.eigh(quadratic)
        linear = linear @ vectors
    gaps, pulls, saddle = values[-1] - values, linear**2 / 4, np.exp(20)
    # Bisection in log t. The integral does not depend on its path, so this needs no derivative.
    for step in 11 * 0.5 ** np.arange(32):
        rates = saddle + gaps
        saddle *= xp.exp(step * xp.sign(xp.sum(pulls / rates**2 + 0.5 / rates) - 1))
    steps = np.r_[0, np.exp(np.arange(-35, 35, 0.05) + 2j * np.pi / 3)]
    rates = (saddle + steps)[:, None] + gaps
    logs = saddle + steps + xp.sum(pulls / rates + xp.log(np.pi / rates) / 2, 1)
    integral = 0.05 * xp.sum(xp.exp(logs - logs[0]) * steps)
    return values[-1] + logs[0].real + xp.log(2 / np.pi * integral.imag)
