"""The density of a noise-conditional model, by the probability flow (Song et al. 2021)."""

import math

import jax
import numpy as np
from jaxtyping import Array, PyTree
from tqdm import tqdm

from ..._compiler.laplacian.derivatives import derivatives
from ..._core.types import Scalar, Vector
from ..._core.warnings import warn
from ..._domains.charts import Table
from ..._scoring.batched import Batched
from ..._scoring.density import Density
from ..covariance import covariance_factor
from ..weights import Estimate

# The flow asks the model about the scales between those on which it was trained.
_WIDEST_GAP = 2.5
_ROWS_AT_ONCE = 64
# The tolerance is tightened until the rows' values move by less than `_AIM` nats on average.
_TOLERANCES, _AIM = 10.0 ** -np.arange(3, 8), 0.02


class Flow:
    """dx/dt = −σ²∇ℓ for t = log σ carries the law at the least scale to a nearly normal one."""

    def __init__(self, density: Density, scales: Vector):
        scales = np.unique(scales)
        if len(scales) < 2 or np.max(scales[1:] / scales[:-1]) > _WIDEST_GAP:
            raise ValueError(
                "The likelihood asks the model about every scale between those of `noise_scales`, "
                f"so it needs two or more, each within a factor of {_WIDEST_GAP} of the next. "
                "Train on a finer list, such as `np.geomspace(0.02, 10, 20)`."
            )
        self._span, self._centre = np.log(scales[[0, -1]]), density.table.mean(0)
        factor = covariance_factor(density.table - self._centre)
        self._axes, spreads = None, factor
        if factor.ndim == 2:
            self._axes, spreads, _ = np.linalg.svd(factor)
        self._variances, self._unit = spreads**2 + scales[-1] ** 2, density.table.var(0)

        def of_row(scale: Scalar, x: Array, covariates: PyTree) -> tuple[Array, Scalar]:
            params = density.params()
            model = lambda x: density(params, density.point(x), covariates, noise_scale=scale)  # noqa: E731
            return derivatives(model, x)[1:]

        self._terms = Batched(jax.vmap(of_row, (None, 0, 0)), _ROWS_AT_ONCE, density.dtype)

    def log_probs(self, table: Table, covariates: PyTree, effort: float, bar: tqdm) -> Estimate:
        """Each row's log-density, and by how much the last tightening moved it."""
        found, starts = [], range(0, len(table), _ROWS_AT_ONCE)
        bar.total = len(starts)
        for start in starts:
            rows = slice(start, start + _ROWS_AT_ONCE)
            given = table[rows], jax.tree.map(lambda array, rows=rows: array[rows], covariates)
            values = self._solved(*given, _TOLERANCES[0])
            for tolerance in _TOLERANCES[1:]:
                before, values = values, self._solved(*given, tolerance)
                if np.mean(errors := np.abs(values - before)) < _AIM / effort:
                    break
            else:
                warn("The probability flow did not reach its accuracy: see `stderr`. Use float64.")
            found.append((values, errors))  # pyright: ignore[reportPossiblyUnboundVariable]
            bar.update()
        return Estimate(*map(np.concatenate, zip(*found, strict=True)))

    def _solved(self, x: Table, covariates: PyTree, tolerance: float) -> Vector:
        """The solver sees x in units of the noisy rows' spread, so its tolerance has no units."""
        from scipy.integrate import solve_ivp

        def spread(time: float) -> Vector:
            return np.sqrt(self._unit + math.exp(2 * time))

        def slopes(time: float, state: Vector) -> Vector:
            z, variance, width = state.reshape(len(x), -1)[:, 1:], math.exp(2 * time), spread(time)
            grads, laplacians = self._terms(np.exp(time), self._centre + width * z, covariates)
            if not np.isfinite(grads.sum() + laplacians.sum()):
                raise ValueError(
                    f"The model's derivatives are not finite at `noise_scale={math.exp(time):g}`. "
                    "Check `params`, and pass the scales that it was trained on."
                )
            return -variance * np.c_[laplacians, (grads + z / width) / width].ravel()

        start = np.c_[np.zeros(len(x)), (x - self._centre) / spread(self._span[0])].ravel()
        options = {"t_eval": self._span[1:], "rtol": tolerance, "atol": tolerance}
        if not (solution := solve_ivp(slopes, self._span, start, **options)).success:
            raise ValueError(
                "The flow of some row of `data` runs off to infinity. The model's gradient must "
                "grow at most linearly in x: bound the network's output, or the factor of x."
            )
        end = solution.y.reshape(len(x), -1)
        top = end[:, 1:] * spread(self._span[1])
        top = top if self._axes is None else top @ self._axes
        squares = top**2 / self._variances + np.log(2 * math.pi * self._variances)
        return end[:, 0] - squares.sum(1) / 2
