"""The scales of a rule's noise: one number, or a list to pick from."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike, PRNGKeyArray

from .._core.settings import check_numbers, is_concrete
from .._core.types import Point, Scalar
from .guards import Guard

Scales = float | tuple[float, ...] | Array


def read_scales(given: ArrayLike | Sequence[float], name: str) -> Scales:
    """Checked scales, as Python numbers where possible so that a rule stays hashable."""
    check_numbers(given, name, "positive")
    array = np.asarray(given, float) if is_concrete(given) else jnp.asarray(given)
    if array.ndim > 1 or not array.size:
        raise ValueError(
            f"`{name}` must be a number or a flat list of them, got {given!r}. Standardise columns "
            "that need different scales."
        )
    if not isinstance(array, np.ndarray):
        return array
    return tuple(array.tolist()) if array.ndim else float(array)


def largest(scales: Scales | ArrayLike) -> float:
    """The largest scale, or infinity if they are traced."""
    return float(np.max(scales)) if is_concrete(scales) else math.inf


def pick_scale(scales: Scales, key: PRNGKeyArray, dtype: DTypeLike) -> tuple[Scalar, PRNGKeyArray]:
    """One of the scales, picked with equal chance, and a key for the noise."""
    choices = jnp.asarray(scales, dtype).ravel()
    if len(choices) == 1:
        return choices[0], key
    own, rest = jr.split(key)
    # `randint` draws three times as much, to remove a bias of one part in 2³².
    return choices[jr.bits(own, dtype=jnp.uint32) % len(choices)], rest


def require_visible_noise(guard: Guard, scale: Scalar, x: Point) -> None:
    guard.require(
        scale > jnp.finfo(x.dtype).eps * jnp.abs(x),
        f"is so large that {x.dtype} rounds its noise away. Centre the data, raise "
        "`noise_scale`, or use float64.",
    )
