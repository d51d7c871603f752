"""Whether a checkpoint belongs to a fit.

Code has no identity that outlives a process. So a fit is known by its settings, a digest of its
data, and the values that its model and its penalty give.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, PyTree

from ..._compiler.compile_cache import compile_for
from ..._compiler.inspection import coarsest_resolution
from ..._compiler.program import trace
from ..._core import archive
from ..._core.precision import using_x64
from ..._core.types import Vector
from ..._core.warnings import warn
from ..._data.pieces import Pieces
from ..._data.processes import digest
from ..._data.rows import Rows
from ..._scoring.problem import Problem

# So many rows, spread over the data, cost next to nothing at each save.
_ROWS = 16
# A difference below this share of the largest value may be another device's rounding, and so may
# one of so many roundings in half precision.
_TOLERANCE, _ROUNDINGS = 1e-4, 8
_PARTS = {"model": "another model or rule", "penalty": "another penalty"}


class Identity:
    """What a checkpoint's header says of its fit.

    Args:
        dtype: that of the solver's arithmetic, or None for each parameter's own.
        first_moves: how far an optimiser moves at first, which shows a new learning rate.
    """

    def __init__(
        self,
        problem: Problem,
        settings: archive.Header,
        dtype: DTypeLike | None,
        first_moves: float = 0.0,
    ):
        self.problem, self._dtype, self._has_x64 = problem, dtype, jax.enable_x64.value
        self._header: archive.Header = {
            "data": digest([problem.rows, problem.held_out]),
            "key": digest(problem.key),
            "settings": settings,
            "first_moves": first_moves,
            "fixed_state": 2,
        }
        used, parameters = problem.rows.used(), problem.parameters
        index = used[np.unique(np.linspace(0, len(used) - 1, _ROWS).astype(int))]
        self._rows = Pieces(problem.rows.take(index), dtype=dtype).read(slice(None))

        def parts(floats: PyTree, rows: Rows) -> dict[str, Array]:
            params = parameters.combine(floats)
            penalty = jnp.reshape(problem.penalty_of(params), 1)
            return {"model": problem.scorer.each(params, rows, problem.key), "penalty": penalty}

        floats = self._floats(parameters.start)
        program = trace(problem.of_row, floats, self._rows.take(0)[:2], problem.key)
        self._tolerance = max(_TOLERANCE, _ROUNDINGS * coarsest_resolution(program, program.inputs))
        self._parts = compile_for(parts, floats, self._rows)
        self._near_start = [self._parts_at(parameters.start), self._parts_at(parameters.nudged())]

    def header(self, at: Vector) -> archive.Header:
        """For a fit that has got to `at`, where a change that acts far from the start shows."""
        found = [*self._near_start, self._parts_at(at)]
        return self._header | {"parts": {part: [each[part] for each in found] for part in _PARTS}}

    def check_inputs(self, saved: archive.Header, path: archive.FilePath) -> None:
        """Refuse a file with other settings, another key or other data."""
        for name, what in {
            "settings": f"other settings: {saved['settings']}",
            "key": "another `key`",
            "data": "another data set, or other weights, covariates or validation rows",
        }.items():
            if saved[name] != self._header[name]:
                raise self.refusal(path, what)

    def check_objective(
        self, saved: archive.Header, start: PyTree, at: Vector, path: archive.FilePath
    ) -> None:
        """Refuse a file from another `start`, or whose model or penalty gave other values."""
        parameters = self.problem.parameters
        if at.shape != parameters.start.shape:
            raise self.refusal(path, "another model", "other parameters were frozen")
        if not np.allclose(parameters.ravel(start), parameters.start, 1e-5, 0):
            raise self.refusal(path, "other starting parameters")
        ours, agree = self.header(at), self._agree
        if "parts" not in saved and not agree([self._objective_at_start()], saved["model"][:1]):
            raise self.refusal(path, "another model, rule or penalty")
        parts = _PARTS.keys() & saved.get("parts", {}).keys()
        if changed := [
            p for p in parts if not all(map(agree, ours["parts"][p], saved["parts"][p]))
        ]:
            raise self.refusal(path, " and ".join(_PARTS[part] for part in sorted(changed)))
        moves = ours["first_moves"]
        if not np.isclose(saved.get("first_moves", moves), moves, 1e-2, 0, equal_nan=True):
            warn(
                f"{path} was saved with another optimiser or learning rate. The fit goes on from "
                "the saved step with this one. Delete the file to start afresh."
            )

    def refusal(self, path: archive.FilePath, *what: str) -> archive.Mismatch:
        return archive.Mismatch(
            f"The checkpoint {path} was saved by a fit with {': '.join(what)}. To resume, "
            "repeat that call. To start afresh, delete the file or choose another path."
        )

    def _objective_at_start(self) -> float:
        """Early files of format 1 hold this in place of the parts."""
        problem = self.problem
        params = problem.parameters.combine(self._floats(problem.parameters.start))
        mean = problem.scorer.over_pieces(params, problem.rows, problem.key, each=False)
        return float(mean + problem.penalty_of(params))

    def _floats(self, at: Vector) -> PyTree:
        parameters = self.problem.parameters
        if self._dtype is None:
            return parameters.floats_at(at)
        return parameters.unravel(jnp.asarray(at, self._dtype))

    def _parts_at(self, at: Vector) -> dict[str, list[float]]:
        with using_x64(self._has_x64):
            found = self._parts(self._floats(at), self._rows)
        return {part: np.asarray(values, float).tolist() for part, values in found.items()}

    def _agree(self, ours: list[float], theirs: list[float]) -> bool:
        scale = np.max(np.abs(ours), initial=0, where=np.isfinite(ours))
        return np.allclose(ours, theirs, 0, self._tolerance * scale, equal_nan=True)
