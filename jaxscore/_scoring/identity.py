"""Identify a score by its rule and its model, which take far less time to trace than it does."""

import dataclasses
from collections.abc import Callable, Hashable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._compiler.compile_cache import describe_array, identify
from .._compiler.dtypes import trace_if_accepted
from .._core.settings import is_concrete
from .._core.types import AnyRule, Scalar
from .._rules.base import declared

_PACKAGE = __name__.rsplit(".", 2)[0] + "."


def score_identity(
    rule: AnyRule, model: Callable[..., Scalar], x: PyTree, *others: PyTree
) -> Hashable | None:
    """An identity for `compile_for`, from a fresh trace of `model(x, *others)`, if one can be made.

    A discrete rule has none, since it may give the model its point in another type.
    """
    found, leaves, settings = declared(rule), jax.tree.leaves(x), _settings(rule)
    if not found.is_continuous or found.parts or (found.order or 0) > 2 or settings is None:
        return None
    if not all(leaf.dtype in (jnp.float32, jnp.float64) for leaf in leaves):
        return None
    program = trace_if_accepted(model, x, *others)
    known = program and identify(program, program.inputs[: len(leaves)])
    return known and (settings, known)


def _settings(value: object) -> Hashable | None:
    """A key for a rule, or None if it holds the user's code, whose behaviour may have changed."""
    if isinstance(value, eqx.Module) and type(value).__module__.startswith(_PACKAGE):
        parts = _settings([getattr(value, field.name) for field in dataclasses.fields(value)])
        return None if parts is None else (type(value), parts)
    if isinstance(value, tuple | list):
        return None if None in (parts := tuple(map(_settings, value))) else parts
    if isinstance(value, int | float | np.number | np.ndarray | jax.Array) and is_concrete(value):
        return jax.typeof(value), describe_array(value)
    return repr(value) if isinstance(value, str | None) else None
