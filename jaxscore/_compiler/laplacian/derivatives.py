"""Laplacians and divergences: by structure where that is possible, by products elsewhere."""

from collections.abc import Callable
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ..._core.precision import full_precision
from ..._core.settings import as_point, check_choice, check_memory, scalar_valued
from ..._core.types import LogDensity, Method, Point, Scalar
from ..primitives import INLINED
from ..program import Program, trace, trace_if_possible
from ..rewrites.kernels import run_shielded
from ..rewrites.singular_points import with_ties_broken
from .plan import Unsupported, is_elementwise, make_plan
from .strategy import structured_derivatives, weighted_trace

_PRODUCTS = ("conv_general_dilated", "dot_general")


class Derivatives(NamedTuple):
    value: Scalar
    grad: Point
    laplacian: Scalar


def laplacian(f: LogDensity, x: ArrayLike, *, method: Method = "auto") -> Scalar:
    """The Laplacian Δf(x) = Σᵢ ∂²f/∂xᵢ², for a scalar function of an array of any shape.

    `method="hessian"` is the trace of `jax.hessian`. The default gives the same value and the
    same derivatives, at the cost of a Laplacian derived by hand wherever `f` has structure.

    >>> float(laplacian(lambda x: jnp.sum(x**3), jnp.array([1.0, 2.0])))
    18.0
    """
    check_choice(method, "method", get_args(Method))
    function = with_ties_broken(scalar_valued(f, "`f`"))
    return derivatives(function, as_point(x), method=method).laplacian


@full_precision()
def derivatives(
    f: Callable[[Array], Scalar], x: Point, weights: Point | None = None, *, method: Method = "auto"
) -> Derivatives:
    """f, ∇f and Σᵢ wᵢ ∂ᵢ²f at `x`."""
    # Python control flow on x cannot be traced, but can be differentiated at a concrete x.
    if x.size == 0 or not (program := trace_if_possible(f, x, inline=INLINED)):
        return _by_definition(f, x, weights)

    try:
        plan = None if method == "hessian" else make_plan(program)
    except Unsupported:
        plan = None

    def at(x: Point) -> Derivatives:
        if method == "hessian":
            return _by_definition(f, x, weights)
        if plan is None:
            return _by_products(f, x, weights, program)
        # The user's function is traced by now; these settings cover only our own arithmetic.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return Derivatives(*structured_derivatives(plan, x, weights))

    if plan is None or any(eqn.name in _PRODUCTS for eqn in program.all_eqns()):
        return run_shielded(at, x, sums=plan is None)
    return at(x)


def _by_definition(f: Callable[[Array], Scalar], x: Point, weights: Point | None) -> Derivatives:
    check_memory(x.size**2, "The Hessian", 'Leave `method` at "auto"')
    diagonal = jnp.diagonal(jax.hessian(f)(x).reshape(x.size, x.size))
    weighted = diagonal if weights is None else diagonal * weights.ravel()
    return Derivatives(*jax.value_and_grad(f)(x), jnp.sum(weighted))


def _by_products(
    f: Callable[[Array], Scalar], x: Point, weights: Point | None, program: Program
) -> Derivatives:
    """The derivatives from one Hessian-vector product of the whole function for each entry."""

    def grad_and_value(x: Point) -> tuple[Point, Scalar]:
        return jax.value_and_grad(f)(x)[::-1]

    if program.may_lack_forward_mode() and trace(jax.grad(f), x).may_lack_forward_mode():
        # A `custom_vjp` that survives one derivative has no forward mode; the transposed
        # Hessian has the same diagonal.
        grad, pull_back, value = jax.vjp(grad_and_value, x, has_aux=True)
        return Derivatives(
            value, grad, weighted_trace(lambda v: pull_back(v)[0], grad, weights, program)
        )
    grad, hessian_product, value = jax.linearize(grad_and_value, x, has_aux=True)
    return Derivatives(value, grad, weighted_trace(hessian_product, grad, weights, program))


def weight_drift(w: Callable[[Point], Array], x: Point, v: Point) -> Scalar:
    """Σᵢ vᵢ ∂ᵢwᵢ, for a `w` that is scalar or shaped like `x`."""
    value, linear = jax.linearize(w, x)
    if value.ndim == 0:
        return linear(v)
    if not (program := trace_if_possible(w, x)):
        return jnp.diagonal(jax.jacfwd(w)(x).reshape(x.size, x.size)) @ v.ravel()
    if is_elementwise(program, program.inputs):
        return jnp.sum(linear(v))
    return weighted_trace(linear, v.astype(x.dtype), v, program)


def divergence(field: Callable[[Point], Point], x: Point) -> Scalar:
    """Σᵢ ∂ᵢ fieldᵢ at `x`, in bounded memory."""
    # Reverse mode, because a `custom_vjp` has no other. The transpose has the same trace.
    value, pull_back = jax.vjp(field, x)
    # Ones that depend on the point stop JAX from storing every block of unit vectors.
    ones = jnp.where(jnp.isfinite(value), 1, jnp.nan).astype(x.dtype)
    return weight_drift(lambda v: pull_back(v)[0], value, ones)


def acts_on_each_entry(function: Callable[[Array], Array], x: Array) -> bool:
    """Whether the Jacobian of `function` is provably diagonal."""
    program = trace_if_possible(function, x)
    return program is not None and is_elementwise(program, program.inputs)
