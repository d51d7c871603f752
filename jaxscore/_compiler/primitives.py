"""What is known about JAX's primitives, by name. One that is not listed is slower, never wrong."""

from collections.abc import Sequence

import jax
from jax.extend.core import Primitive, primitives

CALLS = frozenset({"jit", "closed_call"})
CHECKPOINTS = frozenset({"remat2"})
INLINED = CALLS | CHECKPOINTS

# Elementwise, with a slope that is a fixed number.
SUMS = frozenset({"add", "add_any", "sub", "neg", "copy", "convert_element_type"})

# Elementwise, with no curvature but a slope that depends on the operands.
PIECEWISE_LINEAR = frozenset({"abs", "clamp", "max", "min", "select_n"})

# JAX defines their derivatives as zero.
CONSTANT_IN_PIECES = frozenset({"ceil", "floor", "round", "sign", "stop_gradient"})

_NONLINEAR = """
    acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma div erf
    erf_inv erfc exp exp2 expm1 igamma igammac integer_pow lgamma log log1p log2 logistic mul
    polygamma polynomial pow rem rsqrt sin sinh sqrt square tan tanh
"""
_LOGICAL = "and bitcast_convert_type eq ge gt is_finite le lt ne not or xor"

ELEMENTWISE = (
    SUMS | PIECEWISE_LINEAR | CONSTANT_IN_PIECES | {*_NONLINEAR.split()} | {*_LOGICAL.split()}
)

_MOVES = """
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather pad reshape rev slice
    split squeeze stack tile transpose unstack
"""
# Each output entry is a copy of one entry of a floating-point operand, or a constant.
MOVES = frozenset(_MOVES.split())

_LINEAR = """
    complex conj cumsum fft imag real reduce_sum reduce_window_sum scatter scatter-add scatter-sub
    sharding_constraint
"""
# Linear in all their floating-point operands at once.
LINEAR = SUMS | MOVES | {*_LINEAR.split()}

# Each output entry is whichever operand entry is largest or smallest, so they have no curvature.
EXTREMES = frozenset({"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"})

# Linear in each of two operands.
PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "mul"})

CUSTOM_JVP = "custom_jvp_call"
CUSTOM_VJP = "custom_vjp_call"

# JAX does not export these. They carry values unchanged, or have no derivative to get wrong.
_PLUMBING = """
    debug_callback debug_print platform_index pvary random_unwrap random_wrap reshard shard_map
"""
_EXPORTED = (p for module in (jax.lax, jax.lax.linalg, primitives) for p in vars(module).values())
# JAX's own primitives. Whatever function one of these calls is in view among its settings.
STANDARD = frozenset(
    {p.name for p in _EXPORTED if isinstance(p, Primitive)} | {*_PLUMBING.split(), "pure_callback"}
)

_SMOOTH = """
    cholesky cond cumlogsumexp cumprod custom_linear_solve device_put iota lu
    lu_pivots_to_permutation name one_minus_square optimization_barrier qr random_bits
    random_fold_in random_seed random_split reduce_and reduce_or reduce_prod scan
    shift_right_logical stop_gradient triangular_solve while
"""
# These add no kink of their own to what their operands and bodies have.
SMOOTH = frozenset(
    {*f"{_SMOOTH} {_PLUMBING} {_NONLINEAR} {_LOGICAL} select_n {CUSTOM_JVP} {CUSTOM_VJP}".split()}
    - {*["acos", "asin", "atan2", "cbrt", "ge", "gt", "le", "lt", "pow", "rem", "sqrt"]}
).union(LINEAR, PRODUCTS, INLINED)


def is_affine(name: str, moving: Sequence[bool]) -> bool:
    """Whether a primitive is affine in the operands marked as `moving`, taken together."""
    if name in PRODUCTS:
        return sum(moving) == 1
    if name == "div":
        return not moving[1]
    return name in LINEAR or name == "select_n"
