"""What the library's own families share. They replace the derived predictors by closed forms."""

from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree

from ..._core.settings import Sign, check_number, check_numbers, is_concrete
from ..._core.types import Numbers, Scalar, Shape
from ..._domains.base import Domain
from ..._quadrature.adaptive import MOST_DIMENSIONS
from ..._quadrature.floats import nan_unless, real
from .._forecasts import Forecast, Matrix, Past, Trouble, Vector
from .._inputs import read_covariates, read_step
from .base import Family


class BuiltIn(Family):
    """The parameters are one flat vector, and the public methods follow from the hooks."""

    _is_opaque: ClassVar[bool] = False
    # False if SNML's normaliser is known beforehand to be infinite.
    _has_snml: ClassVar[bool] = True
    _shape_remedy: ClassVar[str] = "Correct its width"

    @property
    def _point_shape(self) -> Shape:
        return ()

    @property
    def support(self) -> Domain | None:
        return None

    def log_density(self, params: PyTree, x: ArrayLike) -> Scalar:
        rows, ok = read_step(self, x, None, lambda _: "In `log_density`").checked(self)
        return nan_unless(ok[0], self._log_density(self._flatten(params), rows.points[0]))

    def statistic(self, x: ArrayLike) -> Array:
        raise TypeError(f"{self._name} has no statistic of x alone. A predictor learns it.")

    def estimate(self, mean_statistic: ArrayLike) -> Array:
        raise TypeError(f"{self._name} has no statistic of x alone. Use a predictor's `params`.")

    def fisher(self, params: PyTree) -> Matrix:
        return self._fisher(self._flatten(params), read_covariates(self, None, str))

    def _check_declarations(self) -> None:
        for name in Family.__abstractmethods__:
            if not getattr(type(self), name).__module__.startswith(f"{__package__}."):
                raise TypeError(
                    f"{self._name} overrides `{name}`, which the closed forms that it inherits "
                    "would ignore. Subclass `Family` itself."
                )

    def _audit(self, past: Past) -> None:
        return None

    def _present(self, params: Vector) -> PyTree:
        return params[0] if params.shape == (1,) else params

    def _plug_in(self, past: Past) -> Forecast:
        return self._expansion(past).plug_in

    def _obstacle(self, predictor: str, has_prior: bool) -> str | None:
        if predictor == "SNML" and not self._has_snml:
            return (
                "SNML's weights decay so slowly that its normaliser is infinite at every step. Use "
                "`JointSNML` or `Flattened`."
            )
        if predictor == "Bayes" and has_prior and self._size > MOST_DIMENSIONS:
            return (
                f"with `log_prior` it would integrate over {self._size} parameters, and can over "
                f"at most {MOST_DIMENSIONS}. `Flattened` agrees with it to O(1/t²)."
            )
        return None

    @property
    def _size(self) -> int:
        return self._width or 1

    def _flatten(self, params: PyTree) -> Vector:
        vector = real(params)
        if vector.size != self._size or vector.ndim > 1:
            raise ValueError(
                f"`params` must be a flat vector of {self._size} for {self._name}, got shape "
                f"{vector.shape}. The family's docstring gives their order."
            )
        return vector.ravel()

    def _trouble_at(self, params: Vector, covariates: PyTree) -> Int[Array, ""]:
        # On the boundary and beyond it, the entropy holds the logarithm of 0 or less.
        entropy = -self._mean_log_density(params, params, covariates)
        return Trouble.DOMAIN.unless(jnp.isfinite(entropy))

    def _fisher(self, params: Vector, covariates: PyTree = None) -> Matrix:
        return jax.jacfwd(jax.grad(self._mean_log_density, 1), 0)(params, params, covariates)


def signed(value: ArrayLike, name: str, sign: Sign) -> Numbers | float:
    """A setting that may be traced, and is then NaN if invalid. A Python number stays hashable."""
    check_numbers(value, name, sign)
    if is_concrete(value):
        array = np.array(value, float)
        return array if array.ndim else float(array)
    value = real(value)
    return nan_unless(
        jnp.isfinite(value) & (value > 0 if sign == "positive" else value >= 0), value
    )


def positive_number(value: ArrayLike, name: str) -> Array | float:
    check_number(value, name)
    return cast(Array | float, signed(value, name, "positive"))
