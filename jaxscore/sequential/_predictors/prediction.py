"""What `forecast` returns: the predictive distribution of the next point."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ..._core.settings import (
    check_key,
    check_memory,
    check_numbers,
    checked_count,
    is_concrete,
    required_key,
)
from ..._core.types import Numbers, Point, Scalar, Shape
from ..._core.warnings import warn
from ..._quadrature.floats import nan_unless, real, resolution
from .._compiling import compiled_call
from .._forecasts import Code, ErrorCode, Forecast, advice, first_error
from .._inputs import as_numbers
from .._laws.base import AT_ONCE, quantile_of
from .._learner import SampleSpace

if TYPE_CHECKING:
    from .base import Predictor, State


class Prediction(eqx.Module):
    """The law of the next point. For vectors, all but `log_prob` and `sample` are marginal.

    Where it is undefined every answer is NaN, and outside a trace a warning says why.

    >>> predictor = PlugIn(Normal(variance=4.0))
    >>> law = predictor.forecast(predictor.update(predictor.init(), 1.0))
    >>> [round(float(end), 2) for end in law.interval(0.95)]  # 1 ∓ 1.96 × 2
    [-2.92, 4.92]
    """

    _predictor: "Predictor"
    _state: "State"
    _covariates: PyTree  # A stack of one row.

    def __repr__(self) -> str:
        return f"Prediction of the next point by {self._predictor._label}"

    @property
    def mean(self) -> Point:
        """E[x]. It is inf or NaN if it does not exist."""
        return self._answer(_moment, options=(1,))

    @property
    def variance(self) -> Point:
        """Each entry's variance. It is inf or NaN if it does not exist."""
        return self._answer(_moment, options=(2,))

    def log_prob(self, x: ArrayLike) -> Array:
        """The log-density of a point, or of each in a stack. It is −inf outside the support."""
        return self._answer(_log_prob, self._points(x))

    def cdf(self, x: ArrayLike) -> Array:
        """P(X ≤ x) in each entry, for a point or a stack of them."""
        return self._answer(_cdf, self._points(x))

    def quantile(self, p: ArrayLike) -> Array:
        """The least x with cdf(x) ≥ p, for 0 < p < 1. Its shape is that of `p`, then a point's."""
        return self._answer(_quantile, checked_levels(p, "p"))

    def interval(self, level: ArrayLike = 0.95) -> tuple[Array, Array]:
        """The quantiles (1 ∓ level)/2. For a discrete law they enclose at least `level`."""
        level = checked_levels(level, "level")
        lower, upper = self._answer(_quantile, jnp.stack([1 - level, 1 + level]) / 2)
        return lower, upper

    def sample(self, key: PRNGKeyArray, shape: int | Shape = ()) -> Array:
        """Independent draws, as floats, up to 4 GiB. Their shape is `shape`, then a point's."""
        check_key(key)
        key = required_key(key, "`sample` draws random numbers")
        shape = tuple(checked_count(n, "shape", 0) for n in np.ravel(shape).tolist())
        entries = math.prod(
            max(n, 1) for n in shape + (self._predictor._learner._space.shape or ())
        )
        check_memory(entries, f"A sample of shape {shape}", "Draw it in parts")
        return self._answer(_sample, key, options=(shape,))

    def _points(self, x: ArrayLike) -> Numbers:
        points, shape = as_numbers(x), self._predictor._learner._space.shape
        if not (eqx.is_array(points) and points.dtype.kind in "biufV"):
            raise TypeError(f"`x` must be an array of real numbers, got {x!r}.")
        if shape and points.shape[-len(shape) :] != shape:
            raise ValueError(
                f"`x` has shape {points.shape}, but a point has shape {shape}. Stack points along "
                "the leading axes."
            )
        if is_concrete(points) and np.isnan(points).any():
            raise ValueError("`x` holds NaN. Drop or impute it.")
        return points if jnp.issubdtype(points.dtype, jnp.floating) else points.astype(float)

    def _answer(self, question: Callable[..., Array], *args: Numbers, options: tuple = ()) -> Array:
        predictor, state = self._predictor, self._state
        predictor._check_state(state)
        result, trouble = compiled_call(
            _ask, predictor, state, self._covariates, args, static=(question, options)
        )
        if is_concrete(trouble) and trouble == ErrorCode.NARROW:
            raise ValueError(f"The forecast of {predictor._label} is refused: {advice(trouble)}.")
        if is_concrete(result) and np.isnan(result).any():
            more = (
                "Without a formula, NaN may also mean that an integral did not converge, as for a "
                "moment that does not exist."
            )
            warn(
                f"The forecast of {predictor._label} after {state.count} observations is "
                f"undefined, so this is NaN. {predictor._why_undefined(state, trouble, more)}"
            )
        return result


def checked_levels(value: ArrayLike, name: str, hint: str = "as 0.9 does") -> Numbers:
    """Numbers strictly between 0 and 1. A traced one that is not becomes NaN."""
    check_numbers(value, name)
    level = np.asarray(value, float)[()] if is_concrete(value) else real(value)
    ok = (level > 0) & (level < 1)
    if is_concrete(ok) and not ok.all():
        raise ValueError(f"`{name}` must lie strictly between 0 and 1, {hint}, got {value}.")
    return level if is_concrete(ok) else nan_unless(ok, real(level))


def _ask(
    question: Callable[..., Array],
    options: tuple,
    predictor: "Predictor",
    state: "State",
    covariates: PyTree,
    args: tuple[Array, ...],
) -> tuple[Array, Code]:
    """`question(space, forecast, *args, *options)`, which is NaN unless the forecast is a law."""
    space = predictor._learner._space
    row = jax.tree.map(lambda a: a[0], space.cast_covariates(covariates))
    forecast = predictor._forecast(state._past(row))
    negative = ErrorCode.NEGATIVE.unless(jnp.logical_not(forecast.is_negative()))
    trouble = first_error(forecast.trouble, negative)
    finite = [jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(row)]
    ok = jnp.all(jnp.array([state._valid, trouble == 0, *finite]))
    return nan_unless(ok, question(space, forecast, *args, *options)), trouble


def _at_each(space: SampleSpace, function: Callable[[Array], Array], points: Array) -> Array:
    shape = space.shape or ()
    values = jax.lax.map(function, real(points).reshape(-1, *shape), batch_size=AT_ONCE)
    values = values.reshape(points.shape[: points.ndim - len(shape)] + values.shape[1:])
    return values.astype(jnp.result_type(jnp.float32, points.dtype))


def _moment(space: SampleSpace, forecast: Forecast, order: int) -> Point:
    return forecast.law().moments(order)[order - 1]


def _log_prob(space: SampleSpace, forecast: Forecast, points: Array) -> Array:
    def at(x: Array) -> Scalar:
        inside = space.supports(x) & jnp.all(jnp.isfinite(x))
        value = forecast.log_prob(space.cast(x))
        value = jnp.where(inside, nan_unless(value < jnp.inf, value), -jnp.inf)
        return nan_unless(~jnp.isnan(x).any(), value)

    return _at_each(space, at, points)


def _cdf(space: SampleSpace, forecast: Forecast, points: Array) -> Array:
    cdf = forecast.law().marginals()
    return _at_each(space, lambda x: nan_unless(~jnp.isnan(x), cdf(x)), points)


def _quantile(space: SampleSpace, forecast: Forecast, p: Array) -> Array:
    if space.is_discrete is not False:
        p *= 1 - 8 * resolution()  # A level that an outcome reaches exactly must survive rounding.
    cdf, shape = forecast.law().marginals(), space.shape or ()
    levels = jnp.broadcast_to(p.reshape(p.shape + (1,) * len(shape)), p.shape + shape)
    return _at_each(space, lambda level: quantile_of(cdf, level), levels)


def _sample(space: SampleSpace, forecast: Forecast, key: PRNGKeyArray, shape: Shape) -> Array:
    return forecast.law().draw(key, math.prod(shape)).reshape(shape + (space.shape or ()))
