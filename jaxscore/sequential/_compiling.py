"""Compile a computation on a family or predictor, and keep NaN out of the derivatives of a sum."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, PyTree

from .._compiler.compile_cache import compile_for
from .._compiler.program import closed_over, trace_with_structure
from .._core.precision import full_precision
from .._core.settings import is_concrete
from .._core.types import AnyRule
from .._rules.base import unheld
from .._rules.logarithmic import log_score

_Result = TypeVar("_Result")


def compiled_call(
    function: Callable[..., _Result],
    owner: PyTree,
    *args: PyTree,
    static: tuple[Hashable, ...] = (),
) -> _Result:
    """`function(*static, owner, *args)`, compiled.

    A user's function in `owner` may close over values that change, so it is traced on each call.
    Without one, `jax.jit` spares that trace, which takes far longer than an update.
    """
    if not any(map(_is_users_code, jax.tree.leaves(owner, is_leaf=_is_users_code))):
        return _jitted(function, static, owner, *args)
    call = functools.partial(_with_standard_settings, function, static, owner)
    return (compile_for(call, *args) if is_concrete(owner, args) else jax.jit(call))(*args)


def _is_users_code(node: object) -> bool:
    if callable(node):
        return unheld(cast(AnyRule, node)) is not log_score
    return isinstance(node, eqx.Module) and not type(node).__module__.startswith(f"{__package__}._")


def _with_standard_settings(
    function: Callable[..., _Result], static: tuple[Hashable, ...], *args: PyTree
) -> _Result:
    with full_precision(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return function(*static, *args)


_jitted = jax.jit(_with_standard_settings, static_argnums=(0, 1))


def skipping_non_finite(function: Callable[[], tuple[Array, PyTree]]) -> tuple[Array, PyTree]:
    """`function()`, whose first result passes back no derivative unless it is finite.

    Leaving a NaN loss out of a total is not enough, since its derivative is 0 × NaN. That is
    stopped at everything that the function closes over.
    """
    program, structure = trace_with_structure(function)
    closed = program.with_constants_as_inputs()

    def gated(*inputs: Array) -> list[Array]:
        ok = jnp.isfinite(closed(*stop_gradient(inputs))[0])
        return closed(*(jnp.where(ok, a, stop_gradient(a)) if _is_float(a) else a for a in inputs))

    @jax.custom_jvp
    def call(*inputs: Array) -> list[Array]:
        return closed(*inputs)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> PyTree:
        moving = [not isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents]
        varied, held = eqx.partition(list(primals), moving)
        tangents = eqx.filter(list(tangents), moving)
        return jax.jvp(lambda varied: gated(*eqx.combine(varied, held)), (varied,), (tangents,))

    return jax.tree.unflatten(structure, call(*closed_over(program)))


def _is_float(value: Array) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)
