"""Why a prediction or an update has no answer, and what to do about it."""

import enum
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Trouble(enum.IntEnum):
    """Why a family that computes numerically has no answer."""

    NONE = 0
    DOMAIN = 1
    SINGULAR = 2
    EDGE = 3
    COARSE = 4
    TRIAL_STEP = 5
    NO_DENSITY = 6
    TRIAL_EDGE = 7

    def unless(self, ok: Bool[Array, ""], otherwise: Any = 0) -> Int[Array, ""]:
        return jnp.where(ok, otherwise, int(self)).astype(jnp.int8)


ADVICE = {
    Trouble.DOMAIN: "the parameters are outside the model's domain, where its log-density is not "
    "finite. Use unconstrained parameters such as logarithms, or raise `count` for shorter steps",
    Trouble.SINGULAR: "the Fisher matrix is singular or not finite. Remove any redundant "
    "parameter, and check that the covariates seen determine the rest",
    Trouble.EDGE: "the edge of the quadrature holds too much of a normaliser. Widen it. If the "
    "support ends there, return -inf beyond it",
    Trouble.TRIAL_EDGE: "the edge of the quadrature holds too much of SNML's normaliser. Widen it "
    "if it is tight. If it is wide, steps towards its far points overshoot, or the normaliser is "
    "infinite: raise `count`, use mean parameters, or use `Flattened`",
    Trouble.COARSE: "the density is too narrow for the quadrature. Give that more points or, if "
    "they are outcomes, use `Quadrature.finite`",
    Trouble.TRIAL_STEP: "SNML's step towards some point of the quadrature leaves the model's "
    "domain. Use mean parameters or unconstrained ones, raise `count`, or use `Flattened`",
    Trouble.NO_DENSITY: "an observation had no finite log-density or gradient, so no step could "
    "be taken. Check that it lies in the model's support",
}
