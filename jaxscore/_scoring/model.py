"""The one way in which a user's model is called."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._compiler.integers import without_wrapping
from .._core.settings import requires_keyword, scalar_valued
from .._core.types import Model, Scalar
from .._rules.base import Declared
from .._rules.gradient_models import derivatives_only


def call_model(
    logdensity: Model,
    rule: Declared,
    params: PyTree,
    x: PyTree,
    covariates: PyTree,
    **keywords: Array,
) -> Scalar:
    """ℓ(x). Unless `keywords` say otherwise, it is at the finest noise scale and one fixed key."""
    if rule.finest_scale is not None and "noise_scale" not in keywords:
        keywords["noise_scale"] = jnp.asarray(rule.finest_scale)
    if "key" not in keywords and requires_keyword(logdensity, "key"):
        keywords["key"] = jax.random.key(0)

    def given(extra: tuple[PyTree, ...]) -> Scalar:
        return scalar_valued(lambda x: logdensity(params, x, *extra, **keywords))(x)

    with derivatives_only(rule.needs_only_derivatives):
        return without_wrapping(given, () if covariates is None else (covariates,))
