"""Update a model's first linear layer when one site changes, instead of computing it again.

If u depends on x site by site, changing site i adds (u′ᵢ − uᵢ) × row i of W to u @ W. That rounds
differently from the product itself, so it is kept to functions with no jump and no singularity.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._core.types import Point, Scalar
from ..footprint import footprint
from ..primitives import CUSTOM_JVP, ELEMENTWISE, LINEAR, PRODUCTS
from ..program import Equation, Program, Var

_POSITIVE = frozenset({"cosh", "exp", "logistic"})
_KEEP_POSITIVE = frozenset({"add", "broadcast_in_dim", "convert_element_type", "mul", "reduce_sum"})
_CONTINUOUS = "abs cos erf erfc expm1 max min reduce_max reduce_min sin sinh square tanh"
_REGULAR = LINEAR | PRODUCTS | _POSITIVE | {*_CONTINUOUS.split()}
# Stable forms such as `logaddexp` branch only on whether values are finite, as here they all are.
_BRANCHING = frozenset({"is_finite", "select_n", "stop_gradient"})


def is_regular(program: Program, also: frozenset[str] = frozenset()) -> bool:
    """Whether it is provably finite and continuous in its inputs, overflow aside."""
    varying = program.varying
    positive = {
        s for s, value in program.literals.items() if not jnp.iscomplexobj(value) and value > 0
    }
    for eqn in program.eqns:
        signs = [var in positive for var in eqn.inputs]
        if eqn.name in _POSITIVE or (eqn.name in _KEEP_POSITIVE and all(signs)):
            positive.update(eqn.outputs)
        if varying.isdisjoint(eqn.outputs) or eqn.name in also:
            continue
        if also and eqn.name in ("eq", "gt", "lt", "ne") and _tests_finiteness(program, eqn):
            continue
        if eqn.name == CUSTOM_JVP:
            regular = is_regular(next(eqn.subprograms()), _BRANCHING)
        elif eqn.name in ("div", "log", "log1p"):
            regular = signs[-1] or eqn.inputs[-1] not in varying
        elif eqn.name == "integer_pow":
            regular = eqn.params["y"] > 0
        else:
            regular = eqn.name in _REGULAR
        variables = [var for var in (*eqn.inputs, *eqn.outputs) if var in varying]
        if not (regular and all(program.has_kind(var, jnp.floating) for var in variables)):
            return False
    return True


def _tests_finiteness(program: Program, comparison: Equation) -> bool:
    """Whether a comparison tests for NaN or infinity. Rounding may cross any other threshold."""
    left, right = comparison.inputs
    return left == right or bool(np.isinf(program.uniform_value(right) or 0))


def updated_evaluation(
    program: Program, x: Point, alternatives: Float[Array, "alternatives sites"]
) -> tuple[Callable[[Array, Point], Scalar], float]:
    """A function of a neighbour's number and point, equal to `program` there, and its footprint."""
    (point,), varying = program.inputs, program.varying
    sitewise, layers = {point}, []
    for eqn in program.eqns:
        moving = [var for var in eqn.inputs if var in varying]
        if not moving or not sitewise.issuperset(moving):
            continue
        is_entrywise = eqn.only_reshapes or eqn.name in ELEMENTWISE
        if is_entrywise and program.size(eqn.outputs[0]) == x.size:
            sitewise.update(eqn.outputs)
        elif len(moving) == 1 and _sums_over_sites(program, eqn, moving[0]):
            layers.append((eqn, moving[0]))

    outputs = tuple(eqn.outputs[0] for eqn, _ in layers)
    features = program.yielding(var for _, var in layers)
    starts = program.yielding(outputs)(x)
    # Every site takes its alternative at once, since the features do not mix them.
    changed = jax.vmap(features)(alternatives.reshape(-1, *x.shape))
    changes = [(new - old).ravel() for new, old in zip(changed, features(x), strict=True)]
    rows = [_rows(program, eqn, var) for eqn, var in layers]
    rest = program.split_at(outputs)

    def at(number: Array, neighbour: Point) -> Scalar:
        updated = (
            start + (change[number] * row[number % x.size]).astype(start.dtype)
            for start, change, row in zip(starts, changes, rows, strict=True)
        )
        return rest(*updated, neighbour)[0]

    entries = sum(program.size(var) for var in rest.used() if var in rest.inputs)
    return at, 1 + entries + footprint(rest, rest.varying)


def _sums_over_sites(program: Program, eqn: Equation, features: Var) -> bool:
    if eqn.name == "reduce_sum":
        return program.shape(eqn.outputs[0]) == ()
    if eqn.name != "dot_general" or len(program.shape(features)) != 1:
        return False
    contracting, batch = eqn.params["dimension_numbers"]
    return len(contracting[0]) == 1 and not batch[0]


def _rows(program: Program, eqn: Equation, features: Var) -> Float[Array, "sites ..."]:
    """What each site's feature is multiplied by."""
    if eqn.name == "reduce_sum":
        return jnp.ones(program.size(features), program.types[features].dtype)
    side = 1 - eqn.inputs.index(features)
    (axis,) = eqn.params["dimension_numbers"][0][side]
    return jnp.moveaxis(program.constants[eqn.inputs[side]], axis, 0)
