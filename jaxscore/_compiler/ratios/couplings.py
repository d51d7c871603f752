"""Read the Hessian of a quadratic form straight from the matrices that it is written with.

The gradient of `x @ J @ x` multiplies by J and then by Jᵀ. With the Hessian J + Jᵀ in hand a
point needs only one product, and finding it this way costs no more than reading J.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._core.types import Point, Scalar
from ..primitives import SUMS
from ..program import Equation, Program, Var, execute, trace

_SCALINGS = SUMS | {"mul", "div", "dot_general"}
# These keep every entry, as long as they keep the size.
_RENUMBERINGS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})


def coupling_matrix(f: Callable[[Point], Scalar], x: Point) -> Float[Array, "sites sites"] | None:
    """The Hessian of a quadratic `f`, or None if its gradient is not a sum of single products."""
    if x.ndim != 1:
        return None
    program = trace(jax.grad(f), x)
    has_product = any(map(_is_product, _moving_eqns(program)))
    found = read_jacobians(program, x) if has_product else None
    return found and found[0]  # pyright: ignore[reportReturnType]


def read_jacobians(
    program: Program, x: Array
) -> list[Float[Array, "inputs outputs"] | None] | None:
    """For each result of an affine `program`, its slopes along each entry of x, or None for 0.

    There is no list unless its equations only scale and add, with one matrix on any path from x.
    """
    if (orders := _orders(program)) is None:
        return None
    values, moving_eqns = program.initial_values(x), set(_moving_eqns(program))
    # A Jacobian has its value's shape while it is diagonal. After a product it has one more axis.
    jacobians = {program.inputs[0]: jnp.ones_like(x)}

    def dense(var: Var) -> Array:
        if var not in orders:
            return jacobians[var]
        numbers = jnp.arange(x.size).reshape(-1, *[1] * orders[var].ndim)
        return jnp.where(numbers == orders[var], jacobians[var], 0)

    for eqn in program.eqns:
        execute(eqn, values)
        if eqn not in moving_eqns:
            continue
        (output,), moving = eqn.outputs, [s for s in dict.fromkeys(eqn.inputs) if s in jacobians]
        slope = eqn.linearised(moving, eqn.outputs, values)
        if _is_product(eqn):
            side, summed = eqn.inputs.index(moving[0]), eqn.params["dimension_numbers"][0]
            rows = jnp.moveaxis(
                values[eqn.inputs[1 - side]], summed[1 - side], range(len(summed[0]))
            )
            order = orders[moving[0]].transpose(summed[side]).ravel()
            scales = jacobians[moving[0]].transpose(summed[side]).reshape(-1, 1)
            found = (scales * rows.reshape(x.size, -1)).reshape(-1, *program.shape(output))
            found = found if np.all(np.diff(order) > 0) else found[np.argsort(order)]
        elif output in orders:
            (found,) = slope(*(jacobians[var] for var in moving))
        else:
            (found,) = jax.vmap(slope)(*map(dense, moving))
        jacobians[output] = found.astype(program.types[output].dtype)
    return [dense(s).reshape(x.size, -1) if s in jacobians else None for s in program.outputs]


def _moving_eqns(program: Program) -> list[Equation]:
    varying = program.descendants(program.inputs)
    return [eqn for eqn in program.eqns if not varying.isdisjoint(eqn.outputs)]


def _orders(program: Program) -> dict[Var, np.ndarray] | None:
    """For each value before a product, the entry of x that each of its own is a multiple of."""
    (point,), varying = program.inputs, program.descendants(program.inputs)
    orders = {point: np.arange(program.size(point)).reshape(program.shape(point))}
    for eqn in _moving_eqns(program):
        moving, output = [var for var in eqn.inputs if var in varying], eqn.outputs[0]
        if eqn.name not in _SCALINGS | _RENUMBERINGS or not program.has_kind(output, jnp.floating):
            return None
        given = [orders[var] for var in moving if var in orders]
        if _is_product(eqn):
            summed = eqn.params["dimension_numbers"][0][0]
            if len(moving) > 1 or not given or given[0].ndim != len(summed):
                return None
        elif any(program.size(var) != program.size(output) for var in moving):
            return None
        elif len(given) == len(moving) and all(np.array_equal(given[0], a) for a in given):
            axes = eqn.params.get("permutation") or eqn.params.get("dimensions")
            if eqn.name == "dot_general":  # It puts the axes that both operands have first.
                shared = eqn.params["dimension_numbers"][1][eqn.inputs.index(moving[0])]
                axes = *shared, *(axis for axis in range(given[0].ndim) if axis not in shared)
            order = given[0].transpose(axes) if axes and eqn.name != "squeeze" else given[0]
            orders[output] = order.reshape(program.shape(output))
    return orders


def _is_product(eqn: Equation) -> bool:
    """One that contracts nothing only scales, as the gradient of `x @ y` does."""
    return eqn.name == "dot_general" and bool(eqn.params["dimension_numbers"][0][0])
