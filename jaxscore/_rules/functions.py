"""The functions that users put into rules: holding them, checking them, differentiating them."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._laplacian.derivatives import weight_drift
from .._laplacian.plan import is_elementwise
from .._tracing.program import trace
from .._types import Point, Scalar


class _Function(eqx.Module):
    """A plain function as a pytree with no leaves, so that a rule can be passed into `jax.jit`."""

    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **keywords)


def held(function: Any, name: str, *arguments: str, **keywords: Any) -> Callable[..., Any]:
    """`function` as a field of a rule, once it is known to take these arguments."""
    check_call(function, name, *arguments, **keywords)
    return _Function(function) if jax.tree_util.all_leaves([function]) else function


def check_call(function: Any, name: str, *arguments: str, hint: str = "", **keywords: Any) -> None:
    expected = f"{name}({', '.join([*arguments, *(f'{word}=...' for word in keywords)])})"
    if not callable(function):
        raise TypeError(f"`{name}` must be a function `{expected}`, got {type(function).__name__}.")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
    except ValueError:
        pass  # Some built-in callables do not say what they take.
    except TypeError as error:
        raise TypeError(f"`{name}` must accept the call `{expected}`: {error}.{hint}") from None


def acts_on_each_entry(function: Callable[[Array], Array], x: Array) -> bool:
    """Whether the Jacobian of `function` is provably diagonal."""
    try:
        program = trace(function, x)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return False  # Python control flow on x cannot be traced.
    return is_elementwise(program, program.inputs)


def divergence(field: Callable[[Point], Point], x: Point) -> Scalar:
    """Σᵢ ∂ᵢ fieldᵢ at `x`, in bounded memory."""
    # Reverse mode, because a `custom_vjp` has no other. The transpose has the same trace.
    value, pull_back = jax.vjp(field, x)
    # Ones that depend on the point stop JAX from storing every block of unit vectors.
    ones = jnp.where(jnp.isfinite(value), 1, jnp.nan).astype(x.dtype)
    return weight_drift(lambda v: pull_back(v)[0], value, ones)
