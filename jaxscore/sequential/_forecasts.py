"""What passes between a predictor and a family."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Float, Int, PyTree

from .._quadrature.floats import real
from .._types import Scalar

Vector = Float[Array, " d"]
Matrix = Float[Array, "d d"]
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
