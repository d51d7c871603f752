"""Draws from a noise-conditional model, by Langevin moves at each scale from the largest down."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float
from tqdm import tqdm

from .._compiler.compile_cache import compile_for
from .._core.types import Scalar
from .._core.warnings import warn
from .._domains.charts import Table
from .._rules.gradient_models import derivatives_only
from .doubts import warn_if_astray
from .groups import spreads
from .request import GuidedModel
from .tails import infinite_mass
from .target import as_point_like, as_table

_BATCH = 1024
# Moves in all, shared among the scales. The largest gets more, to forget where it began.
_MOVES, _FEWEST_MOVES, _FIRST_MOVES = 2400, 20, 300
# A step as a share of 1/curvature. Leimkuhler and Matthews's scheme has the exact variance for a
# normal law at any stable step.
_STEP = 0.4
_RUNAWAY = 1e3


class Langevin:
    """The model is asked only about the listed scales, which may be all that it has learned."""

    def __init__(self, request: GuidedModel, dtype: DTypeLike):
        self.rows, self._dtype, model = as_table(request.guide), dtype, request.model(dtype)
        like = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:], dtype), request.guide)

        def log_density(x: Float[Array, " entries"], scale: Scalar) -> Scalar:
            with derivatives_only():
                return model(as_point_like(like, x), noise_scale=scale)

        self._field = jax.vmap(jax.grad(log_density), (0, None))
        jax.eval_shape(self._field, self.rows[:1].astype(dtype), np.ones((), dtype))

    def draws(self, rng: np.random.Generator, scales: np.ndarray, count: int, bar: tqdm) -> Table:
        scales, batches = np.unique(scales)[::-1], math.ceil(count / _BATCH)
        shape = max(math.ceil(count / batches), 256), self.rows.shape[1]
        example = np.zeros(shape, self._dtype), np.ones((), self._dtype)
        compiled = compile_for(self._field, *example)

        def field(x: Table, scale: float) -> Table:
            bar.update()
            return np.asarray(
                compiled(x.astype(self._dtype), np.asarray(scale, self._dtype)), float
            )

        moves = max(_MOVES // len(scales), _FEWEST_MOVES)
        bar.total, found = batches * (moves * len(scales) + _FIRST_MOVES), []
        for _ in range(batches):
            start = self.rows[rng.integers(len(self.rows), size=shape[0])]
            x = start + scales[0] * rng.normal(size=shape)
            x = self._settle(field, rng, x, scales[0], moves + _FIRST_MOVES)
            if not found:
                _warn_if_remembered(start, x)
            for above, scale in itertools.pairwise(scales):
                x = self._settle(field, rng, x, scale, moves, above)
            found.append(x)
        draws = np.concatenate(found)[:count]
        warn_if_astray(self.rows, found[0], scales[-1])
        return draws

    def _settle(
        self,
        field: Callable[[Table, float], Table],
        rng: np.random.Generator,
        x: Table,
        scale: float,
        moves: int,
        above: float | None = None,
    ) -> Table:
        """Equilibrium at `scale`, for points that are in it at the scale `above`."""
        noise, step = rng.standard_normal(x.shape), _STEP * scale**2
        reach = _RUNAWAY * (np.ptp(self.rows, axis=0) + spreads(self.rows) + (above or scale))
        anchors, centre = x, self.rows.mean(0)
        for move in range(moves):
            slopes = field(x, scale)
            if not np.isfinite(slopes).all():
                raise ValueError(
                    f"The model's gradient is not finite at `noise_scale={scale:g}`. Check "
                    "`params`, and pass the scales that it was trained on."
                )
            if move % 16 == 0:
                # Smoothing bounds the curvature by 1/σ², and the mean of |g|² is its trace.
                squares = np.mean(np.sum(slopes**2, 1))
                step = _STEP * min(max(scale**2, 1 / max(squares, 1e-300)), reach.max() ** 2 / 1e7)
            if above is not None and move < moves // 4:
                # Reversing the added noise keeps each mode's mass, where a descent would not.
                slopes, step = (
                    slopes + (anchors - x) / (above**2 - scale**2),
                    min(step, 0.5 * (above**2 - scale**2)),
                )
            earlier, noise = noise, rng.standard_normal(x.shape)
            x = x + step * slopes + math.sqrt(step / 2) * (earlier + noise)
            if np.any(np.abs(x - centre) > reach):
                raise infinite_mass(f"at `noise_scale={scale:g}` the draws run away from the data")
        return x


def _warn_if_remembered(start: Table, end: Table) -> None:
    """Along the guide's widest direction, where its modes are most likely to lie apart."""
    start, end = start - start.mean(0), end - end.mean(0)
    axis = np.linalg.svd(start[:256], full_matrices=False)[2][0]
    before, after = start @ axis, end @ axis
    if before @ after > 0.3 * np.linalg.norm(before) * np.linalg.norm(after):
        warn(
            "The largest of `noise_scales` is too small for the draws to forget where they "
            "began, so separated modes keep the proportions of `data`. Train and sample with "
            "scales up to about half the distance between the modes."
        )
