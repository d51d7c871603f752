"""Check the settings of families and predictors, and turn their parameters to and from vectors."""

import math
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, PyTree

from .._core.parameters import split_estimated, with_jax_arrays
from .._core.settings import Sign, check_number, check_numbers, is_concrete
from .._core.types import Model, Numbers
from .._quadrature.floats import nan_unless, real
from ._forecasts import Vector


def signed(value: ArrayLike, name: str, sign: Sign) -> Numbers | float:
    """Check a setting's sign. A traced one is NaN if invalid, and a number stays hashable."""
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


def held_model(logdensity: Model) -> Model:
    """The model as a pytree, so that its owner can be passed into `jit`."""
    if not callable(logdensity):
        raise TypeError(f"`logdensity` must be a function, got {type(logdensity).__name__}.")
    is_plain = jax.tree_util.all_leaves([logdensity])
    return jax.tree_util.Partial(logdensity) if is_plain else logdensity


def checked_start(params: PyTree) -> PyTree:
    """Starting parameters, which must be finite, with arrays in place of Python numbers."""
    floats, rest = split_estimated(params)
    if not size_of(floats):
        raise ValueError("`params` holds nothing to estimate. Give it floats or float arrays.")
    if is_concrete(floats) and not all(np.isfinite(a).all() for a in jax.tree.leaves(floats)):
        raise ValueError("`params` is not finite. Start from numbers.")
    return eqx.combine(floats, rest)


def size_of(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def flattened(tree: PyTree) -> Vector:
    return ravel_pytree(jax.tree.map(real, tree))[0]


def shaped_like(shapes: PyTree, vector: Vector) -> PyTree:
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, vector.dtype), shapes)
    return ravel_pytree(zeros)[1](vector)


def entries_of(params: PyTree) -> Vector:
    """The entries that `fit` would estimate."""
    return flattened(split_estimated(params)[0])


def num_entries(params: PyTree) -> int:
    return size_of(split_estimated(params)[0])


def with_entries(params: PyTree, entries: Vector) -> PyTree:
    """`params`, with these entries in the leaves that are estimated."""
    floats, rest = split_estimated(params)
    return eqx.combine(shaped_like(floats, entries), with_jax_arrays(rest))
