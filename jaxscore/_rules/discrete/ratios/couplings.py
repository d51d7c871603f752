"""Read the Hessian of a quadratic form straight from the matrices that it is written with.

The gradient of `x @ J @ x` multiplies by J and then by Jᵀ. With the Hessian J + Jᵀ in hand a
point needs only one product, and finding it this way costs no more than reading J.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...._tracing.primitives import SUMS
from ...._tracing.program import Program, Slot, Step, execute, trace
from ...._types import Point, Scalar

_SCALINGS = SUMS | {"mul", "div", "dot_general"}


def coupling_matrix(f: Callable[[Point], Scalar], x: Point) -> Float[Array, "sites sites"] | None:
    """The Hessian of a quadratic `f`, or None if its gradient is not a sum of single products."""
    if x.ndim != 1:
        return None
    program = trace(jax.grad(f), x)
    varying = program.descendants(program.inputs)
    steps = [step for step in program.steps if not varying.isdisjoint(step.outputs)]
    if not _has_single_products(program, steps, varying):
        return None

    values = program.initial_values(x)
    # A Jacobian is a vector while it is diagonal. After a product, row i is the slope along xᵢ.
    jacobians = {program.inputs[0]: jnp.ones_like(x)}
    for step in program.steps:
        execute(step, values)
        if varying.isdisjoint(step.outputs):
            continue
        moving = [slot for slot in dict.fromkeys(step.inputs) if slot in varying]
        given = [jacobians[slot] for slot in moving]
        slope = step.linearised(moving, step.outputs, values)
        if _is_product(step):
            found = given[0][:, None] * matrix_by_site(step, moving[0], values)
        elif all(jacobian.ndim == 1 for jacobian in given):
            (found,) = slope(*given)
        else:
            dense = (jnp.diag(jacobian) if jacobian.ndim == 1 else jacobian for jacobian in given)
            (found,) = jax.vmap(slope)(*dense)
        jacobians[step.outputs[0]] = found.astype(program.types[step.outputs[0]].dtype)
    return jacobians[program.outputs[0]]


def matrix_by_site(step: Step, vector: Slot, values: Mapping[Slot, Array]) -> Array:
    """The other operand of a product, with a row for each entry of `vector`."""
    side = 1 - step.inputs.index(vector)
    (axis,) = step.params["dimension_numbers"][0][side]
    return jnp.moveaxis(values[step.inputs[side]], axis, 0)


def _has_single_products(program: Program, steps: list[Step], varying: set[Slot]) -> bool:
    """Whether the steps only scale and add vectors, with one matrix on any path from x."""
    shape, dense = program.shape(program.inputs[0]), set()
    for step in steps:
        if len(step.outputs) != 1 or program.shape(step.outputs[0]) != shape:
            return False
        if not program.has_kind(step.outputs[0], jnp.floating):
            return False
        after_product = not dense.isdisjoint(step.inputs)
        if _is_product(step):
            fixed = [program.shape(slot) for slot in step.inputs if slot not in varying]
            contracting, batch = step.params["dimension_numbers"]
            if after_product or fixed != [2 * shape] or batch[0] or len(contracting[0]) != 1:
                return False
        elif step.name not in _SCALINGS:
            return False
        if after_product or _is_product(step):
            dense.update(step.outputs)
    return program.outputs[0] in dense


def _is_product(step: Step) -> bool:
    """One that contracts nothing only scales, as the gradient of `x @ y` does."""
    return step.name == "dot_general" and bool(step.params["dimension_numbers"][0][0])
