"""What a family supplies to the predictors and to the geometry."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._checking import is_concrete
from ..._quadrature.floats import nan_unless, real
from ..._types import Scalar
from .._troubles import Trouble

Vector = Float[Array, " d"]
# A log prior as a function of the flat parameter vector. None stands for Jeffreys' prior.
Prior = Callable[[Vector], Scalar] | None


class Past(NamedTuple):
    """All that a prediction may depend on: statistics, their count, and the next covariates."""

    stats: PyTree
    count: Int[Array, ""]  # pyright: ignore[reportIncompatibleMethodOverride]
    covariates: PyTree = None

    @property
    def t(self) -> Scalar:
        return real(self.count)


class Forecast(NamedTuple):
    """A predictive log-density, which is NaN where undefined, and any known reason for that."""

    log_prob: Callable[[Array], Scalar]
    trouble: Int[Array, ""] | None = None


class Expansion(NamedTuple):
    """The flattened predictor's parts. `terms(x)` is ½(sᵀJ⁻¹s − tr J⁻¹I), and J⁻¹s."""

    plug_in: Forecast
    params: Vector
    terms: Callable[[Array], tuple[Scalar, Vector]]


class Family(eqx.Module):
    """A parametric model. Its methods trust their inputs, and take flat parameter vectors."""

    # None if it cannot be told.
    _discrete: ClassVar[bool | None] = False
    _has_snml: ClassVar[bool] = True
    # A sentence on what the estimate needs, for warnings.
    _needs: ClassVar[str] = "The estimate needs one observation."

    # What a point is.

    @property
    def _point_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def _width(self) -> int | None:
        """The number of covariates, or None if it is not fixed."""
        return 0

    def _admits(self, x: Any) -> Any:
        """Whether each finite point is in the support. NumPy input gives NumPy output."""
        return True

    def _refusal(self) -> str:
        """What is wrong with a point that is not admitted, and the remedy."""
        raise NotImplementedError

    def _cast(self, x: Array) -> Array:
        return real(x)

    @property
    def _capacity(self) -> int:
        return jnp.iinfo(jnp.result_type(int)).max

    # Learning.

    def _start(self, has_prior: bool) -> PyTree:
        raise NotImplementedError

    def _absorb(self, past: Past, x: Array) -> PyTree:
        raise NotImplementedError

    def _estimate(self, past: Past) -> Vector:
        raise NotImplementedError

    def _failure(self, stats: PyTree) -> Int[Array, ""] | None:
        """The trouble that stopped the learning, if any can."""
        return None

    def _present(self, params: Vector) -> PyTree:
        """The parameters as users see them."""
        return params[0] if params.shape == (1,) else params

    # Predicting.

    def _plug_in(self, past: Past) -> Forecast:
        raise NotImplementedError

    def _snml(self, past: Past, prior: Prior) -> Forecast:
        raise NotImplementedError

    def _expansion(self, past: Past) -> Expansion:
        raise NotImplementedError

    def _joint(self, past: Past, prior: Prior) -> Forecast:
        raise NotImplementedError

    def _bayes(self, past: Past, prior: Prior) -> Forecast:
        raise NotImplementedError

    def _log_jeffreys(self, past: Past, params: Vector) -> Scalar:
        """½ log det J, up to a constant."""
        raise NotImplementedError

    def _log_beta(self, past: Past, prior: Prior, params: Vector) -> Scalar:
        return real(0) if prior is None else prior(params) - self._log_jeffreys(past, params)

    def _obstacle(self, predictor: str, has_prior: bool) -> str | None:
        """Why `JointSNML` or `Bayes` cannot be computed, if that is so."""
        if predictor == "Bayes" and has_prior and self._size > 2:
            return (
                f"with `log_prior` it would integrate over {self._size} parameters, and can over "
                "at most 2. `Flattened` agrees with it to O(1/t²)."
            )
        return None

    # Geometry.

    @property
    def _size(self) -> int:
        """The number of parameters."""
        return 1

    def _flatten(self, params: Any) -> Vector:
        vector = real(params)
        if vector.size != self._size or vector.ndim > 1:
            raise ValueError(
                f"`params` must be a flat vector of {self._size} for {self._name}, got shape "
                f"{vector.shape}. The family's docstring gives their order."
            )
        return vector.ravel()

    def _trouble_at(self, params: Vector, covariates: PyTree) -> Int[Array, ""]:
        return Trouble.DOMAIN.unless(self._contains(params))

    def _contains(self, params: Vector) -> Bool[Array, ""]:
        """Whether finite parameters are in the interior of the domain."""
        return jnp.array(True)

    def _log_density(self, params: Vector, x: Array, covariates: PyTree) -> Scalar:
        """log p(x), up to terms that are free of the parameters."""
        raise NotImplementedError

    def _mean_log_density(self, truth: Vector, params: Vector, covariates: PyTree) -> Scalar:
        """The mean of `_log_density` when x follows `truth`. All the geometry comes from it."""
        raise NotImplementedError

    def _fisher(self, params: Vector, covariates: PyTree) -> Float[Array, "d d"]:
        return jax.jacfwd(jax.grad(self._mean_log_density, 1), 0)(params, params, covariates)

    @property
    def _name(self) -> str:
        """The family, with the settings that fix the layout of its state."""
        return f"`{type(self).__name__}`"


def as_setting(value: Any, name: str, *, may_vanish: bool = False) -> Any:
    """A positive setting. Python numbers stay so, and traced values that are invalid become NaN."""
    if not is_concrete(value):
        value = real(value)
        return nan_unless(jnp.isfinite(value) & (value >= 0 if may_vanish else value > 0), value)
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"`{name}` must be a number, got {value!r}.")
    if not np.all(np.isfinite(array) & (array >= 0 if may_vanish else array > 0)):
        bound = "non-negative" if may_vanish else "positive"
        raise ValueError(f"`{name}` must be finite and {bound}, got {value!r}.")
    return array.astype(float) if array.ndim else float(array)


def as_scalar_setting(value: Any, name: str) -> Any:
    value = as_setting(value, name)
    if jnp.ndim(value):
        raise ValueError(f"`{name}` must be a single number, got shape {jnp.shape(value)}.")
    return value


def check_family(family: Any) -> None:
    if isinstance(family, type) and issubclass(family, Family):
        name = family.__name__
        raise TypeError(f"`family` is the class `{name}`. Pass an instance: `{name}(...)`.")
    if not isinstance(family, Family):
        raise TypeError(
            f"`family` must be a family such as `Poisson()`, got {type(family).__name__}. "
            "Wrap your own log-density in `Custom`."
        )
