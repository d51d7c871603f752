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
    factors: dict[Slot, tuple[Slot, ...]] = {}

    def emit(step: Step, like: Slot, shape: Sequence[int]) -> Slot:
        types.append(ShapedArray(tuple(shape), types[like].dtype))
        steps.append(step.replace(outputs=(len(types) - 1,)))
        return len(types) - 1

    def summed_early(step: Step) -> Step:
        """A sum that adds up no copies, and takes out the factors that all its terms share."""
        (operand,), axes = step.inputs, tuple(step.params["axes"])
        whole, shared, parts = types[operand].shape, [], [operand]
        if not math.prod(whole) or types[operand].dtype.itemsize < 4:
            return step
        while pair := factors.get(parts[0]):
            steady = [s for s in pair if all(_length(types[s].shape, a) == 1 for a in axes)]
            if len(steady) != 1:
                break
            shared, parts = [*shared, *steady], [s for s in pair if s not in steady]
        rest = narrow.get(parts[0], parts[0])
        if rest == operand:
            return step
        kept = types[step.outputs[0]].shape
        copies = math.prod(whole[axis] // _length(types[rest].shape, axis) for axis in axes)
        shape = tuple(1 if a in axes else n for a, n in enumerate(types[rest].shape))
        run = functools.partial(_sum_of_copies, axes=axes, copies=copies)
        total = emit(step.replace(inputs=(rest,), run=run), operand, shape)
        run = functools.partial(_product, axes=axes, shape=kept)
        return Step("mul", {}, (total, *shared), step.outputs, run)

    for step in program.steps:
        if step.name == "mul" and is_plain(program, step):
            factors[step.outputs[0]] = tuple(narrow.get(slot, slot) for slot in step.inputs)
        if step.name == "broadcast_in_dim" and is_plain(program, step):
            source, shape = narrow.get(step.inputs[0], step.inputs[0]), step.params["shape"]
            if types[source].shape:
                axes = step.params["broadcast_dimensions"]
                lengths = dict(zip(axes, types[source].shape, strict=True))
                shape = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
                run = functools.partial(step.run, shape=shape)
                source = emit(step.replace(inputs=(source,), run=run), source, shape)
            narrow[step.outputs[0]] = source
        elif step.name == "reduce_sum" and is_plain(program, step):
            step = summed_early(step)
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


def _length(shape: Sequence[int], axis: int) -> int:
    return shape[axis] if shape else 1


def _sum_of_copies(array: Array, axes: Sequence[int], copies: int) -> list[Array]:
    total = jnp.sum(array, axes, keepdims=True) if jnp.ndim(array) else array
    return [total if copies == 1 else total * float(copies)]


def _product(*arrays: Array, axes: Sequence[int], shape: Sequence[int]) -> list[Array]:
    squeezed = (jnp.squeeze(array, axes) if jnp.ndim(array) else array for array in arrays)
    return [jnp.broadcast_to(functools.reduce(jax.lax.mul, squeezed), shape)]


def is_plain(program: Program, step: Step) -> bool:
    """Whether its result is floating-point, and not split between devices."""
    (output,) = step.outputs
    split = any(any(program.types[slot].sharding.spec) for slot in (*step.inputs, output))
    return program.has_kind(output, jnp.floating) and not split
