"""What passes between a predictor and a family: the past, a forecast, or why there is none."""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from .._core.types import Scalar
from .._quadrature.floats import real
from ._laws.base import NextLaw

Vector = Float[Array, " d"]
Matrix = Float[Array, "d d"]
# A `ErrorCode` as an array, or None where there can be none.
Code = Int[Array, ""] | None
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


def no_formula() -> NextLaw:
    """The law of a forecast that has only a density. A family's predictor tabulates it instead."""
    raise ValueError("This forecast has only `log_prob`.")


class Forecast(NamedTuple):
    """A predictive log-density, which is NaN where undefined, and any known reason for that.

    `law` makes the moments, marginals and draws. `is_negative` says whether the density is
    negative somewhere, and so no law at all. Both are costly, and are computed only on demand.
    """

    log_prob: Callable[[Array], Scalar]
    trouble: Code = None
    law: Callable[[], NextLaw] = no_formula
    is_negative: Callable[[], Bool[ArrayLike, ""]] = lambda: False


class Expansion(NamedTuple):
    """The parts of `Flattened`. `terms(x)` is ½(sᵀJ⁻¹s − tr J⁻¹I), and J⁻¹s.

    `law(excess)` is that of the plug-in's density times 1 + excess(x), if it has formulas.
    """

    plug_in: Forecast
    params: Vector
    terms: Callable[[Array], tuple[Scalar, Vector]]
    law: Callable[[Callable[[Array], Scalar]], NextLaw] | None = None


class ErrorCode(enum.IntEnum):
    """Why a numerical computation has no answer. Saved states hold these numbers."""

    NONE = 0
    DOMAIN = 1
    SINGULAR = 2
    EDGE = 3
    COARSE = 4
    TRIAL_STEP = 5
    NO_DENSITY = 6
    TRIAL_EDGE = 7
    INCONSISTENT = 8
    ROUNDING = 9
    INFINITE = 10
    NORMALISER = 11
    UNNORMALISED = 12
    NEGATIVE = 13
    NO_SCORE = 14
    INHOMOGENEOUS = 15
    LAGGING = 16
    NARROW = 17

    def unless(self, ok: Bool[Array, ""], otherwise: ArrayLike = 0) -> Int[Array, ""]:
        return jnp.where(ok, otherwise, int(self)).astype(jnp.int8)


_ADVICE = {
    ErrorCode.DOMAIN: "the parameters are outside the model's domain, where its log-density is not "
    "finite. Use unconstrained parameters such as logarithms, or raise `count` for shorter steps",
    ErrorCode.SINGULAR: "the Fisher matrix is singular or not finite. Remove any redundant "
    "parameter, and check that the covariates seen determine the rest",
    ErrorCode.EDGE: "the edge of the quadrature holds too much of a normaliser. Widen it. If the "
    "support ends there, return -inf beyond it",
    ErrorCode.TRIAL_EDGE: "the edge of the quadrature holds too much of SNML's normaliser. Widen "
    "it if it is tight. If it is wide, steps towards its far points overshoot, or the normaliser "
    "is infinite: raise `count`, use mean parameters, or use `Flattened`",
    ErrorCode.COARSE: "the density is too narrow for the quadrature. Give that more points or, if "
    "they are outcomes, use `Quadrature.finite`",
    ErrorCode.TRIAL_STEP: "SNML's step towards some point of the quadrature leaves the model's "
    "domain. Use mean parameters or unconstrained ones, raise `count`, or use `Flattened`",
    ErrorCode.NO_DENSITY: "an observation had no finite log-density or gradient, so no step could "
    "be taken. Check that it lies in the model's support",
    ErrorCode.INCONSISTENT: "the family's methods disagree by more than rounding should explain. "
    "`estimate` must give the parameters under which `statistic` has that mean, and `fisher` must "
    "be in those same parameters, none of them redundant, with a dict's keys in sorted order",
    ErrorCode.ROUNDING: "the estimate is lost in the rounding of the mean statistic. Centre the "
    "data, use float64, or `start` once the points differ",
    ErrorCode.INFINITE: "SNML's weights decay so slowly that its normaliser is infinite. Use "
    "`JointSNML` or `Flattened`",
    ErrorCode.NORMALISER: "the normaliser is infinite, or its sum or integral did not converge. "
    "Check `support`, and that the methods and any prior are numbers all over it. Otherwise "
    "`start` later, or use float64 or `Flattened`",
    ErrorCode.UNNORMALISED: "the family's density does not add up to 1 over its `support`. Check "
    "that, and that `log_density` has every constant and is not spoiled by rounding",
    ErrorCode.NEGATIVE: "`Flattened` is not a distribution here. Its estimate is on the boundary, "
    "or its correction makes the density negative somewhere, as few observations, a strong prior "
    "or unusual covariates can. Use `JointSNML`, `Averaged` or `Bayes`",
    ErrorCode.NO_SCORE: "an observation had no finite score or derivatives, so no step could be "
    "taken. Check that it lies in the model's support, and use unconstrained parameters",
    ErrorCode.INHOMOGENEOUS: "the rule changes when a constant is added to the log-density, which "
    "is unnormalised. Use a homogeneous rule, such as `Hyvarinen` or `PseudoLikelihood`",
    ErrorCode.LAGGING: "the estimate has not settled: later points keep pulling it one way. Either "
    "the stream drifts, or `params` started too far off. Start from a `fit` to the first points, "
    "or use parameters in which the log-density is linear",
    ErrorCode.NARROW: "its spread is lost in the rounding of numbers so far from 0. Centre the "
    "data, or turn on `jax_enable_x64`",
}


def advice(trouble: ArrayLike) -> str:
    return _ADVICE[ErrorCode(int(np.asarray(trouble)))]


def first_error(*codes: Code) -> Int[Array, ""]:
    """The first that is not 0, if there is one."""
    known = [code for code in reversed(codes) if code is not None] or [jnp.int8(0)]
    return functools.reduce(lambda b, a: jnp.where(a != 0, a, b), known)
