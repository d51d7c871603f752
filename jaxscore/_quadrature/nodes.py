"""Points and weights that turn an integral into a finite sum, and the set that they cover."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, ArrayLike, Float, Shaped

from .._core.precision import full_precision
from .._core.settings import check_length, check_memory, checked_count, is_concrete
from .._core.types import Flags, Numbers

# Finding n Gauss-Legendre nodes takes time n², so longer rules are put together from panels.
_LONGEST_PANEL = 2048
# More would take gigabytes, and is likely to come from misreading `num` as the total.
_MOST_POINTS = 10**8
# A bound this near to 0 or 1, as a share of the width, is meant to be there.
NEAR = 1e-3
# A rectangle rule of six points comes this close to the volume of its box. A sphere's does not.
_VOLUME_TOLERANCE = 0.02
# In units of the last place: enough for the rounding of two nodes and of the point itself.
_ROUNDING = 8

Listed = ArrayLike | Sequence["Listed"]


class Quadrature(eqx.Module):
    """A rule for integrals over the sample space: ∫ f ≈ Σᵢ weightsᵢ f(pointsᵢ).

    `points` are stacked along axis 0. `weights` are non-negative, one for each point, and stand
    for the measure that densities are relative to. It is a pytree of these two arrays. Values
    that are not JAX arrays are kept in NumPy, so that they lose no digits before they are used.

    One from `interval` or `finite` remembers its kind and bounds, under `jit` and tree maps too.
    Your own points are read as outcomes if they are integers, or have weights of 1 and fill no box.

    >>> over = Quadrature([0.0, 0.5, 1.0], [1 / 6, 4 / 6, 1 / 6])  # Simpson's rule
    >>> round(float(over.weights @ over.points**3), 6)
    0.25
    """

    points: Shaped[Array | np.ndarray, "num ..."]
    weights: Float[Array | np.ndarray, " num"]
    _kind: Literal["interval", "finite", "own"] = eqx.field(static=True, repr=False, default="own")
    # The rule along each axis of an interval. With the nodes it fixes the bounds, which as static
    # fields would force a compilation for each new pair. Only a rule of one node loses the width.
    _counts: tuple[int, ...] = eqx.field(static=True, repr=False, default=())
    _width: Numbers | None = eqx.field(repr=False, default=None)

    def __init__(self, points: Listed, weights: Listed):
        points, weights = _as_numbers(points, "points"), _as_numbers(weights, "weights")
        if points.ndim == 0 or points.size == 0:
            raise ValueError(
                f"Give at least one point, stacked along axis 0. Got shape {points.shape}."
            )
        if weights.shape != points.shape[:1]:
            raise ValueError(
                f"`weights` must hold one number for each of the {len(points)} points, got shape "
                f"{weights.shape}."
            )
        if is_concrete(points) and not np.isfinite(points).all():
            raise ValueError("The points of a quadrature must be finite.")
        if is_concrete(weights):
            values = np.asarray(weights)
            if not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
                raise ValueError("`weights` must be finite and non-negative, and not all 0.")
        self.points = points
        is_float = jnp.issubdtype(weights.dtype, jnp.floating)
        self.weights = weights if is_float else weights.astype(float)

    @classmethod
    def interval(cls, lower: Listed, upper: Listed, num: int | Sequence[int]) -> "Quadrature":
        """The Gauss-Legendre rule with `num` points between finite bounds, none on a bound.

        If the bounds are arrays, it covers the box between them, and a point has their shape.
        `num` then counts the points along each axis, or lists one count for each. There may be
        10⁸ points in all, in up to 4 GiB.

        >>> over = Quadrature.interval([0, 0], [1, 2], 3)
        >>> over.points.shape, round(float(over.weights.sum()), 6)
        ((9, 2), 2.0)
        """
        lower, upper = _as_numbers(lower, "lower"), _as_numbers(upper, "upper")
        xp = np if is_concrete(lower, upper) else jnp
        try:
            lower, upper = xp.broadcast_arrays(xp.asarray(lower, float), xp.asarray(upper, float))
        except ValueError:
            raise ValueError(
                f"The bounds' shapes {lower.shape} and {upper.shape} do not broadcast together."
            ) from None
        if xp is np and not (lower.size and np.isfinite([lower, upper]).all()):
            raise ValueError(
                f"The bounds must be finite, got {lower} and {upper}. For an unbounded support, "
                "choose bounds beyond which the density is negligible."
            )
        if xp is np and not np.all(lower < upper):
            raise ValueError(f"`lower` must be below `upper` everywhere, got {lower} and {upper}.")
        counts, width = _counts(num, lower.shape), upper - lower
        unit, weights = product([gauss_legendre(n) for n in counts])
        over = cls(
            lower[None] + width[None] * unit.reshape(-1, *lower.shape), weights * width.prod()
        )
        kept = xp.ravel(width) if 1 in counts else None
        return over._with(_kind="interval", _counts=tuple(counts), _width=kept)

    @classmethod
    def finite(cls, values: Listed) -> "Quadrature":
        """The sum over the distinct outcomes `values`, stacked along axis 0. Integers stay so.

        There may be up to 10⁸ of them.

        >>> Quadrature.finite(range(3)).points.tolist()
        [0, 1, 2]
        """
        values = _as_numbers(values, "values")
        if values.ndim == 0:
            raise ValueError(f"`values` must list the outcomes, as in `range({values})`.")
        over = cls(values, np.ones(len(values)))
        if is_concrete(values) and len(np.unique(values, axis=0)) < len(values):
            raise ValueError("`values` repeats an outcome, which would count twice. List it once.")
        return over._with(_kind="finite")

    def _with(self, **fields: object) -> "Quadrature":
        """For the constructors above, which know more than `__init__` can be told."""
        vars(self).update(fields)
        return self


def check_quadrature(over: object) -> None:
    if not isinstance(over, Quadrature):
        raise TypeError(
            "`over` must be a `Quadrature`, such as `Quadrature.interval(-10, 10, 200)` or "
            f"`Quadrature.finite(range(50))`, got {type(over).__name__}."
        )


def product(axes: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The points, of shape (num, len(axes)), and the weights of a product of rules on the line."""
    nodes, weights = zip(*axes, strict=True)
    points = np.stack(np.meshgrid(*nodes, indexing="ij"), -1).reshape(-1, len(axes))
    return points, functools.reduce(np.multiply.outer, weights).ravel()


@functools.lru_cache(maxsize=32)
def gauss_legendre(num: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on (0, 1)."""
    if num <= _LONGEST_PANEL:
        nodes, weights = scipy.special.roots_legendre(num)
        return (nodes + 1) / 2, weights / 2
    (left, left_weights), (right, right_weights) = map(gauss_legendre, (num // 2, num - num // 2))
    return np.concatenate([left, 1 + right]) / 2, np.concatenate([left_weights, right_weights]) / 2


def _counts(num: int | Sequence[int], shape: tuple[int, ...]) -> list[int]:
    if type(num) is int and num > 0:
        checked_count(num, "num", most=_MOST_POINTS)
    counts = np.asarray(num) if is_concrete(num) else None
    if counts is None or counts.dtype.kind not in "iu":
        raise TypeError(f"`num` must be a Python integer, or one for each axis, got {num!r}.")
    if counts.shape not in ((), shape) or counts.min() < 1:
        raise ValueError(
            f"`num` must be one positive count, or one for each bound (shape {shape}), got {num}."
        )
    counts = np.broadcast_to(counts, shape).ravel()
    if (total := np.prod(counts, dtype=float)) > _MOST_POINTS:
        raise ValueError(
            f"The box would have {total:.3g} points, since `num` counts them along each of "
            f"{len(counts)} axes. Lower `num`, or pass your own points to `Quadrature`."
        )
    check_memory(total * len(counts), "The box", "Lower `num`")
    return counts.tolist()


def _as_numbers(value: Listed, name: str) -> Numbers:
    check_length(value, name, _MOST_POINTS)
    if isinstance(value, jax.Array) or not is_concrete(value):
        array = jnp.asarray(value)
    else:
        try:
            array = np.array(value)
        except ValueError:
            raise ValueError(f"The entries of `{name}` differ in shape.") from None
    if not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"`{name}` must be an array or a list of real numbers, got {value!r}.")
    return array if array.dtype.kind in "biu" or array.itemsize >= 4 else array.astype(np.float32)


class Extent(NamedTuple):
    """Both flags hold for the floats 0, 1, 2, … with weights of 1, which can be read either way."""

    is_sum: Flags | bool  # The points are outcomes.
    is_box: Flags | bool  # The points stand for everything between the bounds.
    bounds: Numbers  # The lower and the upper one of each coordinate, as two rows.
    slack: Numbers  # How far beyond each bound a point still counts as inside.
    ends: Flags  # Which nodes are outermost at each bound.


@full_precision()
def extent_of(over: Quadrature) -> Extent:
    """It is exact, unless the points are the user's own. Concrete input gives NumPy output."""
    xp = np if is_concrete(over) else jnp
    points, weights = xp.asarray(over.points), xp.asarray(over.weights, float)
    flat, used = points.reshape(len(points), -1).astype(float), (weights > 0)[:, None]
    hull = xp.stack([xp.where(used, flat, np.inf).min(0), xp.where(used, flat, -np.inf).max(0)])
    ends, outward = flat.T[None] == hull[..., None], np.array([[-1], [1]])
    if over._kind == "finite" or points.dtype.kind in "biu":
        return Extent(True, False, hull, xp.zeros_like(hull), ends)

    # A tree map may have dropped some of the nodes, which leaves points of the user's own.
    if over._kind == "interval" and flat.shape == (math.prod(over._counts), len(over._counts)):
        unit = np.array([gauss_legendre(count)[0][[0, -1]] for count in over._counts]).T
        width = (hull[1] - hull[0]) / (unit[1] - unit[0]) if over._width is None else over._width
        bounds = hull + (np.array([[0], [1]]) - unit) * width[None]
        rounding = _ROUNDING * abs(bounds).max(0, keepdims=True)
        bounds = xp.where(abs(bounds) <= rounding * float(jnp.finfo(points.dtype).eps), 0, bounds)
        # Data that were once float32 may have been rounded across a bound.
        slack = xp.minimum(rounding * np.finfo(np.float32).eps, NEAR * width[None])
        return Extent(False, True, bounds, xp.where(bounds == 0, 0, slack), ends)

    # The uniform law on an interval has the variance width²/12, and its rules reproduce that.
    shares, dim = weights / weights.sum(), flat.shape[1]
    centre = (shares @ flat)[None]
    width = xp.sqrt(12 * shares @ (flat - centre) ** 2)[None]
    fill, are_ones = width.prod() / weights.sum(), xp.all(weights == 1)
    is_grid = abs(fill - 1) < _VOLUME_TOLERANCE
    is_sum = are_ones & (~is_grid | xp.all((flat >= 0) & (flat % 1 == 0)))
    layer = (ends @ shares) * width
    margin = outward * (centre - hull) + width / xp.where(is_grid, fill, 1) ** (1 / dim) / 2
    bounds = hull + outward * xp.where(is_sum, 0, xp.clip(margin, 0, layer))
    at_zero = (outward * hull <= 0) & (outward * bounds >= -NEAR * width) & ~is_sum | (bounds == 0)
    is_box = is_grid | ((dim == 1) & ~are_ones)
    return Extent(is_sum, is_box, xp.where(at_zero, 0, bounds), xp.where(at_zero, 0, layer), ends)
