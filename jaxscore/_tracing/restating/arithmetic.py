"""Restate steps so that they, and their derivatives in the parameters, compile to better code."""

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
# XLA's own sum is slow only where it adds a few large arrays.
_LARGE_RESULT = 1024
_SHORT_AXIS = 32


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
        if step.name == "broadcast_in_dim" and _is_plain(program, step):
            source, shape = narrow.get(step.inputs[0], step.inputs[0]), step.params["shape"]
            if types[source].shape:
                axes = step.params["broadcast_dimensions"]
                lengths = dict(zip(axes, types[source].shape, strict=True))
                shape = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
                run = functools.partial(step.run, shape=shape)
                source = emit(step.replace(inputs=(source,), run=run), source, shape)
            narrow[step.outputs[0]] = source
        elif (
            step.name in _BROADCASTING | _UNARY
            and not narrow.keys().isdisjoint(step.inputs)
            and _is_plain(program, step)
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


def _is_plain(program: Program, step: Step) -> bool:
    """Whether its result is floating-point, and not split between devices."""
    (output,) = step.outputs
    split = any(any(program.types[slot].sharding.spec) for slot in (*step.inputs, output))
    return program.has_kind(output, jnp.floating) and not split


def with_fast_products_and_sums(program: Program) -> Program:
    program = program.rewritten(_as_matrix_product)
    if jax.default_backend() != "cpu":
        return program
    return program.rewritten(_sum_by_product).rewritten(_broadcast_by_product)


def _as_matrix_product(program: Program, step: Step) -> Step:
    """Restate a product of (rows, directions, width) by a matrix as a two-dimensional one.

    Otherwise XLA copies the large operand, transposed, to form the matrix's gradient.
    """
    if step.name != "dot_general" or step.params.get("out_sharding") is not None:
        return step
    (contracting, other), batch = step.params["dimension_numbers"]
    shape = program.shape(step.inputs[0])
    if any(batch) or len(shape) < 3 or tuple(contracting) != (len(shape) - 1,):
        return step
    multiply = functools.partial(step.run, dimension_numbers=(((1,), other), batch))

    def run(left: Array, right: Array) -> list[Array]:
        (result,) = multiply(left.reshape(math.prod(shape[:-1]), shape[-1]), right)
        return [result.reshape(program.shape(step.outputs[0]))]

    return step.replace(run=run)


def _leading_axis(narrow: Sequence[int], shape: Sequence[int]) -> int | None:
    """The first axis of `shape` longer than 1, if it is short and a large `narrow` lacks it."""
    axis = next((axis for axis, length in enumerate(shape) if length > 1), None)
    if axis is None or len(narrow) != len(shape) or narrow[axis] > 1:
        return None
    return axis if shape[axis] <= _SHORT_AXIS and math.prod(narrow) >= _LARGE_RESULT else None


def _sum_by_product(program: Program, step: Step) -> Step:
    """On a CPU, XLA adds up a product along its first axis ten times as slowly as along another.

    A product with a vector of ones does the same at full speed.
    """
    if step.name != "reduce_sum" or not _is_plain(program, step):
        return step
    shape, axes = program.shape(step.inputs[0]), step.params["axes"]
    axis = _leading_axis([1 if a in axes else n for a, n in enumerate(shape)], shape)
    if axis is None or program.types[step.inputs[0]].dtype.itemsize < 4:
        return step

    def run(array: Array) -> Sequence[Array]:
        ones = jnp.ones(shape[axis], array.dtype)
        summed = jnp.matmul(ones, array.reshape(shape[axis], -1), precision="highest")
        return step.run(summed.reshape(*shape[:axis], 1, *shape[axis + 1 :]))

    return step.replace(run=run)


def _broadcast_by_product(program: Program, step: Step) -> Step:
    """The same for a broadcast, whose transpose is such a sum."""
    if step.name not in ("mul", "div", "broadcast_in_dim") or not _is_plain(program, step):
        return step
    shape, shapes = program.shape(step.outputs[0]), [program.shape(s) for s in step.inputs]
    if step.name == "broadcast_in_dim":
        places = step.params["broadcast_dimensions"]
        lengths = dict(zip(places, shapes[0], strict=True))
        ordered = list(places) == sorted(places)
        shapes = [tuple(lengths.get(axis, 1) for axis in range(len(shape))) if ordered else ()]
    axes = [_leading_axis(narrow, shape) for narrow in shapes]
    if all(axis is None for axis in axes) or program.types[step.outputs[0]].dtype.itemsize < 4:
        return step

    def run(*operands: Array) -> Sequence[Array]:
        arrays = [_repeated(*each, shape) for each in zip(operands, shapes, axes, strict=True)]
        return _spread(arrays[0], shape) if step.name == "broadcast_in_dim" else step.run(*arrays)

    return step.replace(run=run)


def _repeated(array: Array, narrow: Sequence[int], axis: int | None, shape: Sequence[int]) -> Array:
    if axis is None:
        return array
    ones = jnp.ones(shape[axis], array.dtype)
    copies = jnp.tensordot(ones, array.ravel(), 0, precision="highest")
    return copies.reshape(*narrow[:axis], shape[axis], *narrow[axis + 1 :])
