"""Keep broadcast values narrow, so that they and their derivatives cost less."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jaxtyping import Array

from ..program import Program, Slot, Step

# These take operands that are scalars, or that have length 1 along some axes.
_BROADCASTING = frozenset({"add", "add_any", "div", "mul", "sub"})
_UNARY = frozenset({"convert_element_type", "integer_pow", "neg", "square"})


def with_late_broadcasts(program: Program) -> Program:
    """Do arithmetic on broadcast values before they are broadcast.

    A coupling that every site of a lattice shares then stays one number, and so does its gradient.
    """
    types, steps = list(program.types), []
    narrow: dict[Slot, Slot] = {}

    def emit(step: Step, like: Slot, shape: Sequence[int]) -> Slot:
        types.append(ShapedArray(tuple(shape), types[like].dtype))
        steps.append(step.replace(outputs=(len(types) - 1,)))
        return len(types) - 1

    for step in program.steps:
        if step.name == "broadcast_in_dim" and is_plain(program, step):
            source, shape = narrow.get(step.inputs[0], step.inputs[0]), step.params["shape"]
            if types[source].shape:
                axes = step.params["broadcast_dimensions"]
                lengths = dict(zip(axes, types[source].shape, strict=True))
                shape = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
                run = functools.partial(step.run, shape=shape)
                source = emit(step.replace(inputs=(source,), run=run), source, shape)
            narrow[step.outputs[0]] = source
        elif step.name == "reduce_sum" and step.inputs[0] in narrow and is_plain(program, step):
            whole = program.shape(step.inputs[0])
            run = functools.partial(_sum_of_copies, whole=whole, axes=step.params["axes"])
            step = step.replace(inputs=(narrow[step.inputs[0]],), run=run)
        elif (
            step.name in _BROADCASTING | _UNARY
            and not narrow.keys().isdisjoint(step.inputs)
            and is_plain(program, step)
        ):
            (output,), inputs = step.outputs, tuple(narrow.get(s, s) for s in step.inputs)
            run = step.run if step.name != "add_any" else lambda a, b: [jax.lax.add(a, b)]
            step = step.replace(inputs=inputs, run=run)
            shape = np.broadcast_shapes(*(types[s].shape for s in inputs))
            if shape != (whole := types[output].shape):
                narrow[output] = emit(step, output, shape)
                spread = functools.partial(_spread, shape=whole)
                params = {"shape": whole, "broadcast_dimensions": tuple(range(len(shape)))}
                step = Step("broadcast_in_dim", params, (narrow[output],), (output,), spread)
        steps.append(step)
    return program.replace(steps=tuple(steps), types=types).pruned()


def _spread(array: Array, shape: tuple[int, ...]) -> list[Array]:
    return [jax.lax.broadcast_in_dim(array, shape, range(jnp.ndim(array)))]


def _sum_of_copies(array: Array, whole: tuple[int, ...], axes: Sequence[int]) -> list[Array]:
    if not math.prod(whole) or jnp.result_type(array).itemsize < 4:
        return [jnp.sum(jnp.broadcast_to(array, whole), axes)]
    array = jnp.reshape(array, jnp.shape(array) or (1,) * len(whole))
    copies = math.prod(whole[axis] // array.shape[axis] for axis in axes)
    kept = [length for axis, length in enumerate(whole) if axis not in axes]
    return [jnp.broadcast_to(jnp.sum(array, axes) * float(copies), kept)]


def is_plain(program: Program, step: Step) -> bool:
    """Whether its result is floating-point, and not split between devices."""
    (output,) = step.outputs
    split = any(any(program.types[slot].sharding.spec) for slot in (*step.inputs, output))
    return program.has_kind(output, jnp.floating) and not split
