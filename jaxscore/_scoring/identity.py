"""Know a score by its rule and its model, which take far less time to trace than the score."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._compiler.compile_cache import SMALL_CONSTANT, describe_array, identify
from .._compiler.footprint import working_size
from .._compiler.program import trace
from .._core.settings import is_concrete
from .._core.types import AnyRule, Scalar
from .._data.sharding import is_remote
from .._rules.base import declared

_PACKAGE = __name__.rsplit(".", 2)[0] + "."


def score_identity(
    rule: AnyRule, model: Callable[..., Scalar], x: PyTree, *others: PyTree
) -> Hashable | None:
    """A key that is equal only where the scores are, or None. It traces `model(x, *others)` afresh.

    A discrete rule is left out, since it may give the model its point in another type.
    """
    found, leaves = declared(rule), jax.tree.leaves(x)
    if not found.is_continuous or found.parts or (found.order or 0) > 2:
        return None
    if not all(leaf.dtype in (jnp.float32, jnp.float64) for leaf in leaves):
        return None
    # A fault of the model itself comes up again when the score is traced.
    with contextlib.suppress(Exception):
        settings, program = _described(rule), trace(model, x, *others)
        constants = list(program.constants.values())
        if sum(map(program.size, program.constants)) > SMALL_CONSTANT:
            return None
        if is_remote(constants) or not is_concrete(constants):
            return None
        if known := identify(program, program.inputs[: len(leaves)]):
            context = repr(jax.config.values), jax.sharding.get_abstract_mesh(), working_size()
            return settings, known, context
    return None


def _described(value: object) -> Hashable:
    """It raises for anything that holds the user's code, whose behaviour may have changed."""
    if isinstance(value, eqx.Module) and type(value).__module__.startswith(_PACKAGE):
        return type(value), *(_described(getattr(value, f.name)) for f in dataclasses.fields(value))
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float | np.number | np.ndarray | jax.Array) and is_concrete(value):
        return jax.typeof(value), describe_array(value)
    raise TypeError(f"{value!r} is not a plain setting.")
