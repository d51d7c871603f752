"""Functions from points to points: whether they act on each entry alone, and their divergence."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._tracing.program import trace
from .._types import Point, Scalar
from .derivatives import weight_drift
from .plan import is_elementwise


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
