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
from ..program import Program, Slot, Step, execute, trace

_SCALINGS = SUMS | {"mul", "div", "dot_general"}
# These keep every entry, as long as they keep the size.
_RENUMBERINGS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})


def coupling_matrix(f: Callable[[Point], Scalar], x: Point) -> Float[Array, "sites sites"] | None:
    """The Hessian of a quadratic `f`, or None if its gradient is not a sum of single products."""
    if x.ndim != 1:
        return None
    program = trace(jax.grad(f), x)
    has_product = any(map(_is_product, _moving_steps(program)))
    found = read_jacobians(program, x) if has_product else None
    return found and found[0]  # pyright: ignore[reportReturnType]


def read_jacobians(
    program: Program, x: Array
) -> list[Float[Array, "inputs outputs"] | None] | None:
    """For each result of an affine `program`, its slopes along each entry of x, or None for 0.

    There is no list unless its steps only scale and add, with one matrix on any path from x.
    """
    if (orders := _orders(program)) is None:
        return None
    values, moving_steps = program.initial_values(x), set(_moving_steps(program))
    # A Jacobian has its value's shape while it is diagonal. After a product it has one more axis.
    jacobians = {program.inputs[0]: jnp.ones_like(x)}

    def dense(slot: Slot) -> Array:
        if slot not in orders:
            return jacobians[slot]
        numbers = jnp.arange(x.size).reshape(-1, *[1] * orders[slot].ndim)
        return jnp.where(numbers == orders[slot], jacobians[slot], 0)

    for step in program.steps:
        execute(step, values)
        if step not in moving_steps:
            continue
        (output,), moving = step.outputs, [s for s in dict.fromkeys(step.inputs) if s in jacobians]
        slope = step.linearised(moving, step.outputs, values)
        if _is_product(step):
            side, summed = step.inputs.index(moving[0]), step.params["dimension_numbers"][0]
            rows = jnp.moveaxis(
                values[step.inputs[1 - side]], summed[1 - side], range(len(summed[0]))
            )
            order = orders[moving[0]].transpose(summed[side]).ravel()
            scales = jacobians[moving[0]].transpose(summed[side]).reshape(-1, 1)
            found = (scales * rows.reshape(x.size, -1)).reshape(-1, *program.shape(output))
            found = found if np.all(np.diff(order) > 0) else found[np.argsort(order)]
        elif output in orders:
            (found,) = slope(*(jacobians[slot] for slot in moving))
        else:
            (found,) = jax.vmap(slope)(*map(dense, moving))
        jacobians[output] = found.astype(program.types[output].dtype)
    return [dense(s).reshape(x.size, -1) if s in jacobians else None for s in program.outputs]


def _moving_steps(program: Program) -> list[Step]:
    varying = program.descendants(program.inputs)
    return [step for step in program.steps if not varying.isdisjoint(step.outputs)]


def _orders(program: Program) -> dict[Slot, np.ndarray] | None:
    """For each value before a product, the entry of x that each of its own is a multiple of."""
    (point,), varying = program.inputs, program.descendants(program.inputs)
    orders = {point: np.arange(program.size(point)).reshape(program.shape(point))}
    for step in _moving_steps(program):
        moving, output = [slot for slot in step.inputs if slot in varying], step.outputs[0]
        if step.name not in _SCALINGS | _RENUMBERINGS or not program.has_kind(output, jnp.floating):
            return None
        given = [orders[slot] for slot in moving if slot in orders]
        if _is_product(step):
            summed = step.params["dimension_numbers"][0][0]
            if len(moving) > 1 or not given or given[0].ndim != len(summed):
                return None
        elif any(program.size(slot) != program.size(output) for slot in moving):
            return None
        elif len(given) == len(moving) and all(np.array_equal(given[0], a) for a in given):
            axes = step.params.get("permutation") or step.params.get("dimensions")
            if step.name == "dot_general":  # It puts the axes that both operands have first.
                shared = step.params["dimension_numbers"][1][step.inputs.index(moving[0])]
                axes = *shared, *(axis for axis in range(given[0].ndim) if axis not in shared)
            order = given[0].transpose(axes) if axes and step.name != "squeeze" else given[0]
            orders[output] = order.reshape(program.shape(output))
    return orders


def _is_product(step: Step) -> bool:
    """One that contracts nothing only scales, as the gradient of `x @ y` does."""
    return step.name == "dot_general" and bool(step.params["dimension_numbers"][0][0])
