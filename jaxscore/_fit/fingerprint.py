"""Tell whether a fit's rule, model or penalty has changed, by the values that each gives."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, PyTree

from .._compiler.compile_cache import compile_for
from .._core.precision import using_x64
from .._core.types import Scalar, Vector
from .._data.pieces import Pieces
from .._scoring.problem import Problem
from .._scoring.scoring import Scorer

# So many rows, spread over the data, cost next to nothing at each save.
_ROWS = 16
# A difference below this share of the largest value may be another device's rounding.
_TOLERANCE = 1e-4

# For each part, its values at each of some points.
Parts = dict[str, list[list[float]]]


class Fingerprint:
    """The rule's scores of a fixed density, its scores of the model, and the penalty.

    The last two are taken at the start, near it, and where the fit has got to: a change that is
    lost in the large scores of a poor start, or that acts only far from it, shows there.
    """

    def __init__(self, problem: Problem, dtype: DTypeLike | None):
        self._parameters, self._dtype, self._x64 = problem.parameters, dtype, jax.enable_x64.value
        used, parameters, key = problem.rows.used(), problem.parameters, problem.key
        index = used[np.unique(np.linspace(0, len(used) - 1, _ROWS).astype(int))]
        self._rows = rows = Pieces(problem.rows.take(index), dtype=dtype).read(slice(None))

        def values(floats: PyTree, rows: PyTree) -> dict[str, Array]:
            params = parameters.combine(floats)
            penalty = jnp.reshape(problem.penalty_of(params), 1)
            return {"model": problem.scorer.each(params, rows, key), "penalty": penalty}

        def of_rule(rows: PyTree) -> Array:
            return Scorer(problem.scorer.rule, _fixed_density).each(None, rows, key)

        self._values = compile_for(values, self._floats(parameters.start), rows)
        self._fixed = [self._at(parameters.start), self._at(parameters.nudged())]
        try:
            self._rule = {"rule": [np.asarray(compile_for(of_rule, rows)(rows), float).tolist()]}
        except Exception:  # A user's own rule may ask anything of its model.
            self._rule = {}

    def of(self, at: Vector) -> Parts:
        found = [*self._fixed, self._at(at)]
        return self._rule | {part: [values[part] for values in found] for part in found[0]}

    def differences(self, saved: Parts, at: Vector) -> list[str]:
        """The parts that are not as they were when `of(at)` gave `saved`."""
        ours = self.of(at)
        changed = [p for p in ours if p in saved and not all(map(_agree, ours[p], saved[p]))]
        if "rule" in changed:  # Then the model's scores say nothing of the model.
            return [part for part in changed if part != "model"]
        return [f"{p} or rule" if p == "model" and not self._rule else p for p in changed]

    def _floats(self, at: Vector) -> PyTree:
        if self._dtype is None:
            return self._parameters.floats_at(at)
        return self._parameters.unravel(jnp.asarray(at, self._dtype))

    def _at(self, at: Vector) -> dict[str, list[float]]:
        with using_x64(self._x64):
            found = self._values(self._floats(at), self._rows)
        return {part: np.asarray(values, float).tolist() for part, values in found.items()}


def _fixed_density(_: None, x: PyTree, *covariates: PyTree, **keywords: PyTree) -> Scalar:
    """It couples the coordinates and has no symmetry, so that different rules score it apart."""
    flat = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(x)])
    return -jnp.log1p(jnp.sum((flat - jnp.sin(1.0 + jnp.arange(flat.size))) ** 2))


def _agree(ours: list[float], theirs: list[float]) -> bool:
    scale = np.max(np.abs(ours), initial=0, where=np.isfinite(ours))
    return np.allclose(ours, theirs, 0, _TOLERANCE * scale, equal_nan=True)
