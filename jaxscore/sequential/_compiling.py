"""Compile a computation on a family or predictor, and keep NaN out of the derivatives of a sum."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, PyTree

from .._compiler.compile_cache import compile_for
from .._compiler.program import trace
from .._core.precision import full_precision
from .._core.settings import is_concrete


def compiled_call(
    function: Callable[..., PyTree], owner: PyTree, *args: PyTree, opaque: bool
) -> PyTree:
    """`function(owner, *args)`, compiled. `opaque` says that `owner` holds a user's function.

    Such a function may close over values that change, so it is traced anew on each call.
    """
    if not opaque:
        return _compiled(function, owner, *args)
    call = functools.partial(_plainly, function, owner)
    if is_concrete(owner, args):
        return compile_for(call, *args)(*args)
    return jax.jit(call)(*args)


def _plainly(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    with full_precision(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return function(*args)


_compiled = jax.jit(_plainly, static_argnums=0)


def skipping_non_finite(function: Callable[[], tuple[Array, PyTree]]) -> tuple[Array, PyTree]:
    """`function()`, whose first result passes back no derivative unless it is finite.

    Leaving a NaN loss out of a total is not enough, since its derivative is 0 × NaN. That is
    stopped at everything that the function closes over.
    """
    layout = []

    def flat() -> list[Array]:
        leaves, tree = jax.tree.flatten(function())
        layout.append(tree)
        return leaves

    program = trace(flat)
    closed = program.with_constants_as_inputs()

    def gated(*inputs: Array) -> list[Array]:
        ok = jnp.isfinite(closed(*stop_gradient(inputs))[0])
        return closed(*(jnp.where(ok, a, stop_gradient(a)) if _is_float(a) else a for a in inputs))

    @jax.custom_jvp
    def call(*inputs: Array) -> list[Array]:
        return closed(*inputs)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(primals: PyTree, tangents: PyTree) -> PyTree:
        moving = [not isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents]
        varied, held = eqx.partition(list(primals), moving)
        tangents = [t if moves else None for t, moves in zip(tangents, moving, strict=True)]
        return jax.jvp(lambda varied: gated(*eqx.combine(varied, held)), (varied,), (tangents,))

    return jax.tree.unflatten(layout[0], call(*program.constants.values()))


def _is_float(value: Array) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)
