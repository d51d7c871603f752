"""Draws from a noise-conditional model, by annealed Langevin dynamics."""

import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from tqdm import tqdm

from .._checks.findings import Finding, Severity
from .._checks.modes.groups import spreads
from .._compiler.compile_cache import compile_for
from .._core.parameters import with_jax_arrays
from .._core.types import Scalar
from .._domains.charts import Table
from .._scoring.density import Density
from .diagnostics import check_strays, infinite_mass
from .weights import Answer

_BATCH = 1024
# Moves in all, shared among the scales. The largest gets more, to forget where it began.
_MOVES, _FEWEST_MOVES, _FIRST_MOVES = 2400, 20, 300
# A step as a share of 1/curvature. Leimkuhler and Matthews's scheme has the exact variance for a
# normal law at any stable step.
_STEP = 0.4
_RUNAWAY = 1e3
# More principal axes would hide the one that the chains remember among those of chance.
_AXES = 32


class Langevin:
    """It asks the model only about the listed scales, which may be all that it has learned."""

    def __init__(self, density: Density, count: int, rng: np.random.Generator, bar: tqdm):
        self._rows, self._dtype, self._rng, self._bar = density.table, density.dtype, rng, bar
        self._batches = math.ceil(count / _BATCH)
        self._size = max(math.ceil(count / self._batches), 256)
        params, covariates = density.params(), with_jax_arrays(density.covariates(0))

        def log_density(x: Float[Array, " entries"], scale: Scalar) -> Scalar:
            return density(params, density.point(x), covariates, noise_scale=scale)

        example = np.zeros((self._size, self._rows.shape[1]), self._dtype), np.ones((), self._dtype)
        self._field = compile_for(jax.vmap(jax.grad(log_density), (0, None)), *example)

    def draw(self, given: ArrayLike | Sequence[float]) -> Answer:
        """Equilibrium at each scale in turn, from the largest down."""
        scales, rng, draws, findings = np.unique(np.asarray(given, float))[::-1], self._rng, [], []
        moves = max(_MOVES // len(scales), _FEWEST_MOVES)
        self._bar.total = self._batches * (moves * len(scales) + _FIRST_MOVES)
        for _ in range(self._batches):
            start = self._rows[rng.integers(len(self._rows), size=self._size)]
            x = start + scales[0] * rng.normal(size=start.shape)
            for above, scale in zip([None, *scales], scales, strict=False):
                x = self._settle(x, scale, moves + _FIRST_MOVES * (above is None), above)
                if isinstance(x, Finding):
                    return Answer(start, findings=[x])
                if above is None and not draws:
                    findings += _check_forgetting(start, x)
            draws.append(x)
        findings += check_strays(self._rows, draws[0], scales[-1])
        return Answer(np.concatenate(draws), findings=findings)

    def _settle(self, x: Table, scale: float, moves: int, above: float | None) -> Table | Finding:
        """Take points in equilibrium at the scale `above` to that at `scale`, or say why not."""
        noise, step = self._rng.standard_normal(x.shape), _STEP * scale**2
        reach = _RUNAWAY * (np.ptp(self._rows, axis=0) + spreads(self._rows) + (above or scale))
        anchors, centre, level = x, self._rows.mean(0), np.asarray(scale, self._dtype)
        for move in range(moves):
            self._bar.update()
            slopes = np.asarray(self._field(x.astype(self._dtype), level), float)
            if not np.isfinite(slopes).all():
                return Finding(
                    f"The model's gradient is not finite at `noise_scale={scale:g}`. Check "
                    "`params`, and pass the scales that it was trained on.",
                    Severity.ERROR,
                )
            if move % 16 == 0:
                # Smoothing bounds the curvature by 1/σ², and the mean of |g|² is its trace.
                squares = np.mean(np.sum(slopes**2, 1))
                step = _STEP * min(max(scale**2, 1 / max(squares, 1e-300)), reach.max() ** 2 / 1e7)
            if above is not None and move < moves // 4:
                # Reversing the added noise keeps each mode's mass, where a descent would not.
                slopes = slopes + (anchors - x) / (above**2 - scale**2)
                step = min(step, 0.5 * (above**2 - scale**2))
            earlier, noise = noise, self._rng.standard_normal(x.shape)
            x = x + step * slopes + math.sqrt(step / 2) * (earlier + noise)
            if np.any(np.abs(x - centre) > reach):
                return infinite_mass(f"at `noise_scale={scale:g}` the draws run away from the data")
        return x


def _check_forgetting(start: Table, end: Table) -> Iterator[Finding]:
    """Chains must forget their start in each column, and along the axis that they remember best.

    Half of them choose that axis, so that chance does not count for the rest.
    """
    start, end = ((rows - rows.mean(0)) / spreads(end) for rows in (start, end))
    _, lengths, axes = np.linalg.svd(end[:256], full_matrices=False)
    whitening, half = axes[:_AXES].T / lengths[:_AXES], len(end) // 2
    products = (start[:half] @ whitening).T @ (end[:half] @ whitening)
    axis = whitening @ np.linalg.eigh(products + products.T)[1][:, -1]
    before, after = (np.c_[rows, rows @ axis][half:] for rows in (start, end))
    scales = np.linalg.norm(before, axis=0) * np.linalg.norm(after, axis=0)
    if np.any(np.sum(before * after, 0) > max(0.3, 5 / math.sqrt(half)) * scales):
        yield Finding(
            "The largest of `noise_scales` is too small for the draws to forget where they "
            "began, so separated modes keep the proportions of `data`. Train and sample with "
            "scales up to about half the distance between the modes."
        )
