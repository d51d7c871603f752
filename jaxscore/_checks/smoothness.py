"""Whether the density is as smooth in x as its rule needs. Autodiff cannot see a kink."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._compiler.compile_cache import compile_for
from .._compiler.inspection import has_pieces, possible_breaks
from .._compiler.precision import coarsest_resolution
from .._compiler.program import trace
from .._compiler.rewrites.singular_points import with_ties_broken
from .._core.precision import in_best_precision
from .._core.types import Vector
from .._core.warnings import warn
from .jumps import GRID, Jet, Jump, derivatives_up_to, find_jump, jump_within
from .periodicity import turned
from .probe import Probe

_SEGMENTS = 12
_WHAT_JUMPS = ("it", "its gradient", "its second derivative")
# A jump whose size changes by less than this share when the parameters do is independent of them.
_UNCHANGED = 1e-3
# Where the rule has less than this share of its weight, a kink adds nothing to the score.
_UNHEEDED = 1e-6
# A row's derivative is wrong if it is this many times further from its neighbours' than they are
# from a smooth curve, and off by this share of the derivatives' usual size.
_APART, _NOTICEABLE = 10, 0.01
# In steps beside a row. The shortest tells a single point from a narrow peak.
_OFFSETS = np.array([0, 1 / 32, -1, 1, -2, 2])
_MOST_ROWS_NAMED = 5


class Segment(NamedTuple):
    """Two points, and the sampled row that lends them its covariates."""

    ends: Float[np.ndarray, "2 columns"]
    row: int


class Smoothness:
    """Looks along segments between data points, in the columns that a rule of `order` scores."""

    def __init__(self, probe: Probe, order: int):
        self._probe, self._order, self._has_warned = probe, order, False
        found = (possible_breaks(probe.program, x) for x in probe.slots(probe.orders == order))
        self._suspects = list(dict.fromkeys(words for each in found for words in each))

    def fault(self, at: Vector) -> str | None:
        """Why a fit through `at` would be meaningless, if it would."""
        for segment in self._segments if self._suspects else ():
            (a, b), jet, eps = segment.ends, self._jet(at, segment), self._compiled[2]
            for order in range(self._order + 1):
                jump = find_jump(jet, order, eps, eps * np.abs([a, b]).max() / np.abs(b - a).max())
                if jump is not None and self._spoils_fit(jump, at, segment):
                    what = _WHAT_JUMPS[order] if order < 3 else f"its derivative of order {order}"
                    return (
                        f"the log-density is not smooth enough for this rule: {what} jumps in x, "
                        "at a kink that automatic derivatives miss. Look for "
                        f"{'; or '.join(self._suspects)}. Use a smooth activation (SiLU, softplus, "
                        "tanh, GELU), or the rule `Denoising` or `Contrastive`"
                    )
        return None

    def _spoils_fit(self, jump: Jump, at: Vector, segment: Segment) -> bool:
        parameters = self._probe.problem.parameters
        if self._is_unheeded(jump, segment):
            return False
        moved = self._jet(at + parameters.nudged() - parameters.start, segment)
        size = jump_within(moved, jump.order, jump.start, jump.stop)
        if jump.order == self._order:
            # The last derivative may jump, so long as the place does not move with the parameters.
            return size < _UNCHANGED * jump.size
        if abs(size - jump.size) > _UNCHANGED * jump.size:
            return True
        if not self._has_warned:
            self._has_warned = True
            warn(
                "The log-density is not smooth enough for this rule: it has a kink in x. The kink "
                "does not depend on the parameters, but scores omit its share, so do not compare "
                "them with other models'. Use a smooth function, or the rule `Denoising`."
            )
        return False

    def _is_unheeded(self, jump: Jump, segment: Segment) -> bool:
        """Whether the jump lies in a hole of the domain, or where the rule's weight vanishes."""
        a, b = segment.ends
        points = a + np.array([[jump.start], [0.05], [0.95]]) * (b - a)
        # A chord of a surface is outside it all along, and says as much as a path within it.
        at_jump, *near_ends = self._probe.contains(points)
        if not at_jump:
            return any(near_ends)
        weights = self._probe.weights(points, (b - a) / np.linalg.norm(b - a))
        return self._order == 2 and bool(weights[0] < _UNHEEDED * weights.max())

    @functools.cached_property
    def _segments(self) -> list[Segment]:
        """Between the extremes of a few columns, between random rows, and once round a circle."""
        probe, rng = self._probe, np.random.default_rng(0)
        table, moves = probe.table, probe.orders == self._order
        columns = np.flatnonzero(moves)[np.unique(np.linspace(0, moves.sum() - 1, 4).astype(int))]
        extremes = np.stack([table[:, columns].argmin(0), table[:, columns].argmax(0)], 1)
        count = _SEGMENTS - len(columns) if moves.sum() > 1 else 3
        rows, others = np.concatenate([extremes, rng.integers(len(table), size=(count, 2))]).T
        stops = np.vstack([table[others], turned(probe, table[rows[-1:]], np.ones(1))])
        return [
            Segment(np.stack([table[row], np.where(moves, stop, table[row])]), row)
            for row, stop in zip([*rows, rows[-1]], stops, strict=True)
            if np.any(moves & (stop != table[row]))
        ]

    def _jet(self, at: Vector, segment: Segment) -> Jet:
        compiled, dtype, _ = self._compiled
        arguments = self._arguments(at, segment, dtype)

        def jet(grid: np.ndarray) -> np.ndarray:
            with jax.enable_x64(dtype == np.float64):
                values = np.asarray(compiled(grid.astype(dtype), *arguments), float).T
            # The end of the model's support is a boundary, which is another check's to judge.
            return np.where(np.isfinite(values[0]), values, np.nan)

        return jet

    def _arguments(self, at: Vector, segment: Segment, dtype: type) -> PyTree:
        covariates = self._probe.covariates(segment.row, dtype)
        return at.astype(dtype), segment.ends.astype(dtype), covariates

    @functools.cached_property
    def _compiled(self) -> tuple[Callable[..., Array], type, float]:
        """The jet along a segment, its dtype, and the precision of its values."""
        probe, parameters = self._probe, self._probe.problem.parameters

        def along(t: Array, at: Array, ends: Array, covariates: PyTree) -> Array:
            x = probe.nearest(ends[0] + t * (ends[1] - ends[0]))
            return probe.logdensity(parameters.unravel(at), x, covariates)

        def jet(grid: Array, *others: PyTree) -> Array:
            of_place = functools.partial(derivatives_up_to, lambda t: along(t, *others))
            return jax.vmap(lambda t: of_place(t, self._order))(grid)

        def compile_in(dtype: type) -> tuple[Callable[..., Array], type, float]:
            arguments = self._arguments(parameters.start, self._segments[0], dtype)
            program = trace(along, np.zeros((), dtype), *arguments)
            eps = coarsest_resolution(program, program.inputs[:1])
            return compile_for(jet, np.zeros(GRID, dtype), *arguments), dtype, eps

        return in_best_precision(compile_in, probe.problem.dtype)


def check_single_points(probe: Probe, at: Vector) -> None:
    """Warn of rows whose derivatives differ from those on both sides, which agree."""
    moves = probe.orders >= 2
    if not moves.any() or not has_pieces(probe.program, probe.slots(moves)):
        return
    table, unravel = probe.table, probe.problem.parameters.unravel
    direction = moves * table.std(0) * np.random.default_rng(0).uniform(1, 2, len(moves))
    offsets = _OFFSETS * np.finfo(probe.dtype).eps ** (1 / 3)

    def beside(shared: PyTree, row: Array, covariates: PyTree) -> Array:
        at, direction, offsets = shared
        model = with_ties_broken(
            lambda v: probe.logdensity(unravel(at), probe.point(v), covariates)
        )
        # Reverse mode comes first, since a `custom_vjp` has no other.
        slope = jax.value_and_grad(lambda t: jax.grad(model)(row + t * direction) @ direction)
        return jax.vmap(lambda t: jnp.stack(slope(t)))(offsets)

    covariates = probe.covariates(np.arange(len(table)), probe.dtype)
    try:
        found = probe.for_points(beside)((at, direction, offsets), table, covariates)
    except (TypeError, ValueError):
        return  # The model has no reverse mode, which a user's own rule may not need.
    here, near, left, right, far_left, far_right = found.swapaxes(0, 1)
    error = np.abs(here - (left + right) / 2)
    bend, jump = left + right - far_left - far_right, right - left - (far_right - far_left) / 2
    usual = np.abs(np.nan_to_num(here)).sum(1).mean()
    is_apart = error > _APART * (np.abs(bend) + np.abs(jump)) + _NOTICEABLE * usual
    if not len(wrong := np.flatnonzero((is_apart & (np.abs(near - here) > error / 4)).any(1))):
        return
    numbers = ", ".join(map(str, probe.numbers[wrong[:_MOST_ROWS_NAMED]]))
    rows = f"row{'s' * (len(wrong) > 1)} {numbers}{' and more' * (len(wrong) > _MOST_ROWS_NAMED)}"
    source = "`data`" if probe.problem.held_out is None else "the rows kept for training"
    warn(
        f"The model's automatic derivatives are wrong at {rows} of {source}, such as x = "
        f"{np.array2string(table[wrong[0]], threshold=6)}: they differ from those on both sides. "
        "Such rows lie exactly where the pieces of a `where`, `abs` or `maximum` meet, and bias "
        "the fit. Write the function in one piece, as `softplus` and `sinc` are, or use its "
        "series near that point."
    )
