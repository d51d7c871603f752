"""Whether the density is as smooth in x as its rule needs. Autodiff cannot see a kink."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._compiler.inspection import coarsest_resolution, has_pieces, possible_breaks
from .._compiler.rewrites.singular_points import with_ties_broken
from .._scoring.batched import Batched
from .._scoring.density import Density
from .findings import Finding, Severity
from .jumps import GRID, Jet, Jump, derivatives_up_to, find_jump, jump_within
from .periodicity import turned
from .weight import weights

_SEGMENTS = 12
_WHAT_JUMPS = ("it", "its gradient", "its second derivative")
# A jump whose size changes by less than this share when the parameters do is independent of them.
_UNCHANGED = 1e-3
# Where the rule has less than this share of its weight, a kink adds nothing to the score.
_NO_WEIGHT = 1e-6
# A row's derivative is wrong if it is this many times further from its neighbours' than they are
# from a smooth curve, and off by this share of the derivatives' usual size.
_APART, _NOTICEABLE = 10, 0.01
# In steps beside a row. The shortest tells a single point from a narrow peak.
_OFFSETS = np.array([0, 1 / 32, -1, 1, -2, 2])
_MOST_ROWS_NAMED = 5


class Segment(NamedTuple):
    """Two points, the guide row that lends them its covariates, and the rule's order there."""

    ends: Float[np.ndarray, "2 columns"]
    row: int
    order: int


def check_kinks(density: Density) -> Iterator[Finding]:
    """Look for a jump in ℓ or its derivatives, along segments between the rows."""
    for order in np.unique(density.orders[density.orders >= 2]).tolist():
        variables = density.variables(density.orders == order)
        suspects = [words for x in variables for words in possible_breaks(density.program, x)]
        is_fixed = False
        for jump, segment in _jumps(density, order) if suspects else ():
            moved = jump_within(_jet(density.nudged(), segment), jump.order, jump.start, jump.stop)
            if jump.order == order:
                # The last derivative may jump, so long as the parameters do not move the place.
                is_biased = moved < _UNCHANGED * jump.size
            else:
                is_biased, is_fixed = abs(moved - jump.size) > _UNCHANGED * jump.size, True
            if is_biased:
                yield _kink(jump.order, list(dict.fromkeys(suspects)))
                return
        if is_fixed:
            yield Finding(
                "The log-density is not smooth enough for this rule: it has a kink in x. The kink "
                "biases no estimate, but scores omit its share, so do not test the model by them "
                "or compare them with other models'. Use a smooth function, or the rule "
                "`Denoising`."
            )


def _kink(order: int, suspects: list[str]) -> Finding:
    what = _WHAT_JUMPS[order] if order < 3 else f"its derivative of order {order}"
    return Finding(
        f"The log-density is not smooth enough for this rule: {what} jumps in x, at a kink that "
        f"automatic derivatives miss. Look for {'; or '.join(suspects)}. Use a smooth activation "
        "(SiLU, softplus, tanh, GELU), or the rule `Denoising` or `Contrastive`.",
        Severity.ERROR,
    )


def _jumps(density: Density, order: int) -> Iterator[tuple[Jump, Segment]]:
    """Those in the columns of a rule of this order, where that rule has weight."""
    eps = coarsest_resolution(density.program, density.variables(density.orders == order))
    for segment in _segments(density, order):
        a, b = segment.ends
        finest = eps * np.abs(segment.ends).max() / np.abs(b - a).max()
        for derivative in range(order + 1):
            jump = find_jump(_jet(density, segment), derivative, eps, finest)
            if jump is not None and not _is_weighted_away(density, jump, segment):
                yield jump, segment


def _is_weighted_away(density: Density, jump: Jump, segment: Segment) -> bool:
    """Whether the jump lies in a hole of the domain, or where the rule's weight vanishes."""
    a, b = segment.ends
    points = a + np.array([[jump.start], [0.05], [0.95]]) * (b - a)
    # A chord of a surface is outside it all along, and says as much as a path within it.
    at_jump, *near_ends = density.contains(points)
    if not at_jump:
        return any(near_ends)
    found = weights(density, points, (b - a) / np.linalg.norm(b - a))
    return segment.order == 2 and bool(found[0] < _NO_WEIGHT * found.max())


def _segments(density: Density, order: int) -> list[Segment]:
    """Between the extremes of a few columns, between random rows, and once round a circle."""
    table, moves, rng = density.table, density.orders == order, np.random.default_rng(0)
    columns = np.flatnonzero(moves)[np.unique(np.linspace(0, moves.sum() - 1, 4).astype(int))]
    extremes = np.stack([table[:, columns].argmin(0), table[:, columns].argmax(0)], 1)
    count = _SEGMENTS - len(columns) if moves.sum() > 1 else 3
    rows, others = np.concatenate([extremes, rng.integers(len(table), size=(count, 2))]).T
    stops = np.vstack([table[others], turned(density, table[rows[-1:]], np.ones(1))])
    return [
        Segment(np.stack([table[row], np.where(moves, stop, table[row])]), row, order)
        for row, stop in zip([*rows, rows[-1]], stops, strict=True)
        if np.any(moves & (stop != table[row]))
    ]


def _jet(density: Density, segment: Segment) -> Jet:
    """ℓ and its derivatives along the segment."""

    def on_grid(shared: tuple[Array, Array, PyTree], grid: Array) -> Array:
        vector, (a, b), covariates = shared

        def along(t: Array) -> Array:
            return density(density.params(vector), density.nearest(a + t * (b - a)), covariates)

        return jax.vmap(functools.partial(derivatives_up_to, along, order=segment.order))(grid)

    run = density.kept(("jet", segment.order), lambda: Batched(on_grid, GRID, density.dtype))

    def jet(grid: np.ndarray) -> np.ndarray:
        values = run((density.vector, segment.ends, density.covariates(segment.row)), grid).T
        # The end of the model's support is a boundary, which is another check's to judge.
        return np.where(np.isfinite(values[0]), values, np.nan)

    return jet


def check_breakpoints(density: Density) -> Iterator[Finding]:
    """Look for rows whose derivatives differ from those on both sides, which agree."""
    table, moves = density.table, density.orders >= 2
    if not moves.any() or not has_pieces(density.program, density.variables(moves)):
        return
    direction = moves * table.std(0) * np.random.default_rng(0).uniform(1, 2, len(moves))
    offsets = _OFFSETS * np.finfo(density.dtype).eps ** (1 / 3)

    def beside(shared: tuple[Array, Array, Array], row: Array, covariates: PyTree) -> Array:
        vector, direction, offsets = shared
        params = density.params(vector)
        model = with_ties_broken(lambda row: density(params, density.point(row), covariates))
        # Reverse mode comes first, since a `custom_vjp` has no other.
        slope = jax.value_and_grad(lambda t: jax.grad(model)(row + t * direction) @ direction)
        return jax.vmap(lambda t: jnp.stack(slope(t)))(offsets)

    given = (density.vector, direction, offsets), table, density.covariates(np.arange(len(table)))
    try:
        found = density.for_points("breakpoints", beside)(*given)
    except (TypeError, ValueError):
        return  # The model has no reverse mode, which a user's own rule may not need.
    here, near, left, right, far_left, far_right = found.swapaxes(0, 1)
    error = np.abs(here - (left + right) / 2)
    bend, jump = left + right - far_left - far_right, right - left - (far_right - far_left) / 2
    usual = np.abs(np.nan_to_num(here)).sum(1).mean()
    is_apart = error > _APART * (np.abs(bend) + np.abs(jump)) + _NOTICEABLE * usual
    if not len(wrong := np.flatnonzero((is_apart & (np.abs(near - here) > error / 4)).any(1))):
        return
    numbers = ", ".join(map(str, density.guide.numbers[wrong[:_MOST_ROWS_NAMED]]))
    rows = f"row{'s' * (len(wrong) > 1)} {numbers}{' and more' * (len(wrong) > _MOST_ROWS_NAMED)}"
    yield Finding(
        f"The model's automatic derivatives are wrong at {rows} of `data`, such as x = "
        f"{np.array2string(table[wrong[0]], threshold=6)}: they differ from those on both sides. "
        "Such rows lie exactly where the pieces of a `where`, `abs` or `maximum` meet, and bias "
        "the fit. Write the function in one piece, as `softplus` and `sinc` are, or use its "
        "series near that point."
    )
