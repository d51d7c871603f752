"""What `forecast` returns: the law of the next point, as users question it."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ..._core.settings import check_key, check_numbers, checked_count, is_concrete, required_key
from ..._core.types import Numbers, Point, Scalar, Shape
from ..._core.warnings import warn
from ..._quadrature.floats import nan_unless, real, resolution
from .._compiling import compiled_call
from .._forecasts import Forecast, Past, Trouble, advice, first_trouble
from .._inputs import cast_covariates, whole
from .._laws.base import AT_ONCE, NextLaw, quantile_of

if TYPE_CHECKING:
    from .base import Predictor, State


class Prediction(eqx.Module):
    """The law of the next point. For vectors, all but `log_prob` and `sample` are marginal.

    Where it is undefined every answer is NaN, and outside a trace a warning says why.
    """

    _predictor: "Predictor"
    _state: "State"
    _covariates: PyTree  # A stack of one row.

    def __repr__(self) -> str:
        return f"Prediction of the next point by {self._predictor._label}"

    @property
    def mean(self) -> Point:
        """E[x]. It is inf or NaN if it does not exist."""
        return self._answer(_mean)

    @property
    def variance(self) -> Point:
        """Each entry's variance. It is inf or NaN if it does not exist."""
        return self._answer(_variance)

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
        """Independent draws, as floats. Their shape is `shape`, then a point's."""
        check_key(key)
        key = required_key(key, "`sample` draws random numbers")
        shape = tuple(checked_count(n, "shape", 0) for n in np.ravel(shape).tolist())
        return self._answer(_sampler(shape), key)

    @property
    def _shape(self) -> Shape:
        return self._predictor._learner._point_shape or ()

    def _points(self, x: ArrayLike) -> Numbers:
        points, shape = whole(x), self._shape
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

    def _answer(self, question: Callable[..., Array], *args: PyTree) -> Array:
        predictor = self._predictor
        predictor._check_state(self._state)
        given = self._state, self._covariates, args
        result, trouble = compiled_call(
            _asked(question), predictor, *given, opaque=predictor._opaque
        )
        if is_concrete(result) and np.isnan(result).any():
            reason = f"The cause is that {advice(trouble)}." if trouble else _why(self)
            warn(
                f"The forecast of {predictor._label} after {self._state.count} observations is "
                f"undefined, so this is NaN. {reason}"
            )
        return result


def _why(prediction: Prediction) -> str:
    if not prediction._state._valid:
        return "The state has met bad input under a trace, and cannot be used again."
    numerical = (
        "Without a formula, NaN may also mean that an integral did not converge, as for a moment "
        "that does not exist."
    )
    predictor = prediction._predictor
    return " ".join(filter(None, [predictor._learner._needs, predictor._caveat, numerical]))


def checked_levels(value: ArrayLike, name: str) -> Array:
    """A traced level that is out of range becomes NaN."""
    check_numbers(value, name)
    if is_concrete(value) and not np.all((np.asarray(value) > 0) & (np.asarray(value) < 1)):
        raise ValueError(f"`{name}` must lie strictly between 0 and 1, as 0.9 does, got {value}.")
    level = real(value)
    return nan_unless((level > 0) & (level < 1), level)


class _Next:
    """A forecast under a trace, with what the questions need to know of its predictor."""

    def __init__(self, predictor: "Predictor", state: "State", covariates: PyTree):
        self.learner = learner = predictor._learner
        self.shape = learner._point_shape or ()
        covariates = jax.tree.map(lambda a: a[0], cast_covariates(learner, covariates))
        finite = [jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(covariates)]
        self.ok = jnp.all(jnp.stack([state._valid, *finite]))
        self._predictor, self._past = predictor, Past(state._stats, state.count, covariates)
        self.forecast: Forecast = predictor._forecast(self._past)

    def law(self) -> NextLaw:
        return self._predictor._law(self._past, self.forecast)

    def at_each(self, function: Callable[[Array], Array], points: Array) -> Array:
        batch = points.shape[: points.ndim - len(self.shape)]
        values = jax.lax.map(function, real(points).reshape(-1, *self.shape), batch_size=AT_ONCE)
        dtype = jnp.result_type(jnp.float32, points.dtype)
        return values.reshape(batch + values.shape[1:]).astype(dtype)


@functools.cache
def _asked(question: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """One function for each question, since compiled programs are kept by its identity."""

    def answer(predictor: "Predictor", state: "State", covariates: PyTree, args: PyTree) -> PyTree:
        step = _Next(predictor, state, covariates)
        trouble = jnp.int8(0) if step.forecast.trouble is None else step.forecast.trouble
        is_negative = step.forecast.is_negative
        if is_negative is not None:
            trouble = first_trouble(trouble, Trouble.NEGATIVE.unless(~is_negative()))
        return nan_unless(step.ok & (trouble == 0), question(step, *args)), trouble

    return answer


def _mean(step: _Next) -> Point:
    return step.law().moments(1)[0]


def _variance(step: _Next) -> Point:
    return step.law().moments(2)[1]


def _log_prob(step: _Next, points: Array) -> Array:
    def at(x: Array) -> Scalar:
        inside = jnp.all(step.learner._supports(x[None])) & jnp.all(jnp.isfinite(x))
        value = step.forecast.log_prob(step.learner._cast(x))
        value = jnp.where(inside, nan_unless(value < jnp.inf, value), -jnp.inf)
        return nan_unless(~jnp.isnan(x).any(), value)

    return step.at_each(at, points)


def _cdf(step: _Next, points: Array) -> Array:
    cdf = step.law().marginals()
    return step.at_each(lambda x: nan_unless(~jnp.isnan(x), cdf(x)), points)


def _quantile(step: _Next, p: Array) -> Array:
    if step.learner._discrete is not False:
        p *= 1 - 8 * resolution()  # A level that an outcome reaches exactly must survive rounding.
    cdf = step.law().marginals()
    levels = jnp.broadcast_to(p.reshape(p.shape + (1,) * len(step.shape)), p.shape + step.shape)
    return step.at_each(lambda level: quantile_of(cdf, level), levels)


@functools.lru_cache(64)
def _sampler(shape: Shape) -> Callable[[_Next, PRNGKeyArray], Array]:
    return lambda step, key: step.law().draw(key, math.prod(shape)).reshape(shape + step.shape)
