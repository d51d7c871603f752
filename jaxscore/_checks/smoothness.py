"""Whether the density is as smooth in x as its rule needs. Autodiff cannot see a kink."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from .._domains.surfaces import Sphere
from .._parameters import Vector
from .._rules.hyvarinen import Hyvarinen
from .._tracing.compile_cache import compile_for
from .._tracing.inspection import possible_breaks
from .._tracing.precision import coarsest_resolution
from .._tracing.program import trace
from .._tracing.x64 import in_best_precision
from .._warnings import warn
from .jumps import GRID, Jet, Jump, derivatives_up_to, find_jump, jump_within
from .probe import Subject

_SEGMENTS = 12
_WHAT_JUMPS = ("it", "its gradient", "its second derivative")


class Smoothness:
    """Looks along segments between data points, where the model has steps that might break."""

    def __init__(self, subject: Subject):
        self._subject, self._has_warned = subject, False
        self._suspects = possible_breaks(subject.program, subject.x) if subject.order >= 2 else []

    def fault(self, at: Vector) -> str | None:
        """Why a fit through `at` would be meaningless, if it would."""
        if not self._suspects:
            return None
        for ends in self._segments():
            for order in range(self._subject.order + 1):
                jump = find_jump(self._jet(at, ends), order, self._eps, self._finest(ends))
                if jump is not None and self._spoils_fit(jump, at, ends):
                    what = _WHAT_JUMPS[order] if order < 3 else f"its derivative of order {order}"
                    return (
                        f"the log-density is not smooth enough for this rule: {what} jumps in x, "
                        "at a kink that automatic derivatives miss. Look for "
                        f"{'; or '.join(self._suspects)}. Use a smooth activation (SiLU, softplus, "
                        "tanh, GELU), or the rule `Denoising`"
                    )
        return None

    def _spoils_fit(self, jump: Jump, at: Vector, ends: np.ndarray) -> bool:
        rule, parameters = self._subject.rule, self._subject.problem.parameters
        if isinstance(rule, Hyvarinen) and rule.weight is not None:
            a, b = self._subject.table[ends].reshape(2, *self._subject.shape)
            weights = [np.max(rule._weights(a + t * (b - a))) for t in (jump.start, 0, 1)]
            if weights[0] <= 1e-6 * max(weights):
                return False
        moved = self._jet(at + parameters.nudged() - parameters.start, ends)
        size = jump_within(moved, jump.order, jump.start, jump.stop)
        if jump.order == self._subject.order:
            # The last derivative may jump, so long as the place does not move with the parameters.
            return size < 1e-3 * jump.size
        if abs(size - jump.size) > 1e-3 * jump.size:
            return True
        if not self._has_warned:
            self._has_warned = True
            warn(
                "The log-density is not smooth enough for this rule: it has a kink in x. The kink "
                "does not depend on the parameters, but scores omit its share, so do not compare "
                "them with other models'. Use a smooth function, or the rule `Denoising`."
            )
        return False

    def _segments(self) -> np.ndarray:
        """Pairs of rows: the extremes of a few columns, and some at random."""
        table, rng = self._subject.table, np.random.default_rng(0)
        columns = np.unique(np.linspace(0, table.shape[1] - 1, 4).astype(int))
        extremes = np.stack([table[:, columns].argmin(0), table[:, columns].argmax(0)], 1)
        count = _SEGMENTS - len(columns) if table.shape[1] > 1 else 3
        pairs = np.concatenate([extremes, rng.integers(len(table), size=(count, 2))])
        return pairs[np.any(table[pairs[:, 0]] != table[pairs[:, 1]], 1)]

    def _finest(self, ends: np.ndarray) -> float:
        a, b = self._subject.table[ends]
        return self._eps * np.abs([a, b]).max() / np.abs(b - a).max()

    def _jet(self, at: Vector, ends: np.ndarray) -> Jet:
        compiled, dtype, _ = self._compiled
        arguments = self._arguments(at, ends, dtype)

        def jet(grid: np.ndarray) -> np.ndarray:
            with jax.enable_x64(dtype == np.float64):
                return np.asarray(compiled(grid.astype(dtype), *arguments), float).T

        return jet

    def _arguments(self, at: Vector, ends: np.ndarray, dtype: Any) -> tuple[Any, ...]:
        subject = self._subject
        return at.astype(dtype), subject.row(ends, dtype)[0], subject.row(ends[0], dtype)[1]

    @property
    def _eps(self) -> float:
        return self._compiled[2]

    @functools.cached_property
    def _compiled(self) -> tuple[Any, Any, float]:
        return in_best_precision(self._compile)

    def _compile(self, dtype: Any) -> tuple[Any, Any, float]:
        subject, parameters = self._subject, self._subject.problem.parameters

        def along(t: Array, vector: Array, ends: Array, covariates: PyTree) -> Array:
            x = ends[0] + t * (ends[1] - ends[0])
            if isinstance(subject.domain, Sphere):
                x = x / jax.numpy.linalg.norm(x)
            return subject.logdensity(parameters.unravel(vector), x, covariates)

        def jet(grid: Array, *others: Any) -> Array:
            return jax.vmap(
                lambda t: derivatives_up_to(lambda t: along(t, *others), t, subject.order)
            )(grid)

        arguments = self._arguments(parameters.start, np.zeros(2, int), dtype)
        program = trace(along, np.zeros((), dtype), *arguments)
        eps = coarsest_resolution(program, program.inputs[:1])
        return compile_for(jet, np.zeros(GRID, dtype), *arguments), dtype, eps
