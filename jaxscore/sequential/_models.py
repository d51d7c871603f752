"""A user's model and its starting parameters, as `Custom` and `MinimumScore` hold them."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from .._core.parameters import split_estimated, with_jax_arrays
from .._core.settings import is_concrete
from .._core.types import Model
from ._families.shapes import flattened, shaped_like, size_of
from ._forecasts import Vector


def held_model(logdensity: Model) -> Model:
    """As a pytree, so that its owner can be passed into `jit`."""
    if not callable(logdensity):
        raise TypeError(f"`logdensity` must be a function, got {type(logdensity).__name__}.")
    is_plain = jax.tree_util.all_leaves([logdensity])
    return jax.tree_util.Partial(logdensity) if is_plain else logdensity


def checked_start(params: PyTree) -> PyTree:
    floats, rest = split_estimated(params)
    if not size_of(floats):
        raise ValueError("`params` holds nothing to estimate. Give it floats or float arrays.")
    if is_concrete(floats) and not all(np.isfinite(a).all() for a in jax.tree.leaves(floats)):
        raise ValueError("`params` is not finite. Start from numbers.")
    return eqx.combine(floats, rest)


def entries_of(params: PyTree) -> Vector:
    return flattened(split_estimated(params)[0])


def num_entries(params: PyTree) -> int:
    return size_of(split_estimated(params)[0])


def with_entries(params: PyTree, entries: Vector) -> PyTree:
    floats, rest = split_estimated(params)
    return eqx.combine(shaped_like(floats, entries), with_jax_arrays(rest))
