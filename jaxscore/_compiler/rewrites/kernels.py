"""Steer products, sums and updates away from the compiled kernels that are slow, or wrong."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jaxtyping import Array, PyTree

from ..footprint import accelerator_memory
from ..primitives import ELEMENTWISE, MOVES
from ..program import Equation, Program, Rewrite, Var, trace_with_structure
from .arithmetic import is_plain

# On a CPU, jaxlib 0.10.2 compiles some sums and updates wrongly. 0.12 does not.
_MISCOMPILES = jaxlib.version.__version_info__ < (0, 12)
_LARGE_SUM, _LARGE_SUM_OF_ROW = 4096, 64
_SHORT_RUN, _MOST_AXES = 8, 6
_FUSED = ELEMENTWISE | MOVES | {"optimization_barrier"}
_KEEP_UNIFORM = ELEMENTWISE | {"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"}


def with_better_kernels(program: Program) -> Program:
    """Rewrite the products and sums of a program whose shapes are final, with no `vmap` to come."""
    return program.rewritten_throughout(
        *_shields(), _as_matrix_product, _summed_last, _as_plain_sum
    )


def shielded(program: Program) -> Program:
    """The same function, without the updates and products that XLA may get wrong."""
    return program.rewritten_throughout(*_shields()) if _MISCOMPILES else program


def run_shielded(function: Callable[[Array], PyTree], x: Array, *, sums: bool) -> PyTree:
    """`function(x)`, without the updates, products and, if asked, `sums` that XLA may get wrong.

    Those are the sums over short axes of a whole Hessian, once it is under `vmap`.
    """
    if not _MISCOMPILES:
        return function(x)
    plain_sum = functools.partial(_as_plain_sum, smallest=_LARGE_SUM_OF_ROW)
    shields = _shields() + [plain_sum] * sums
    return run_rewritten(lambda program: program.rewritten_throughout(*shields), function, x)


def _shields() -> list[Rewrite]:
    return [_without_overlap, _without_padded_sum, _without_uniform_operand] * _MISCOMPILES


def run_rewritten(
    rewrite: Callable[[Program], Program], function: Callable[..., PyTree], *args: PyTree
) -> PyTree:
    """`function(*args)`, by way of a `rewrite` of its program."""
    program, structure = trace_with_structure(function, *args)
    return jax.tree.unflatten(structure, rewrite(program)(*jax.tree.leaves(args)))


def _without_uniform_operand(program: Program, eqn: Equation) -> Equation:
    """Rewrite a product with an array of equal entries as a sum.

    In JAX 0.10.2, XLA may count such an entry only once if a large sum follows. A sum is less
    work on any device, so this does not ask which one will run it.
    """
    if eqn.name != "dot_general" or not is_plain(program, eqn):
        return eqn
    summed = eqn.params["dimension_numbers"][0]
    side = next((i for i in (0, 1) if _is_uniform(program, eqn.inputs[i])), None)
    if side is None or math.prod(program.shape(eqn.inputs[side])[a] for a in summed[side]) < 2:
        return eqn

    def run(*operands: Array) -> list[Array]:
        dtype = program.types[eqn.outputs[0]].dtype
        first = tuple(slice(1 if a in summed[side] else None) for a in range(operands[side].ndim))
        total = jnp.sum(operands[1 - side], summed[1 - side], dtype, keepdims=True)
        pair = operands[side][first].astype(dtype), total
        return list(eqn.run(*(pair[::-1] if side else pair)))

    return eqn.replace(run=run)


def _is_uniform(program: Program, var: Var) -> bool:
    makers = map(program.makers.get, _sources(program, var, _KEEP_UNIFORM))
    return all(maker and maker.name in _KEEP_UNIFORM for maker in makers)


def _without_overlap(program: Program, eqn: Equation) -> Equation:
    """Rewrite an update that reads its own array, as `x.at[1:].set(x[:-1])` does, as a choice.

    After a reshape, XLA in JAX 0.10.2 makes it in place, and reads what it has just written.
    """
    is_update = eqn.name in ("dynamic_update_slice", "scatter")
    if not is_update or program.has_kind(eqn.outputs[0], jax.dtypes.extended):
        return eqn
    array, place = eqn.inputs[0], 1 + (eqn.name == "scatter")
    own, read = (set(_sources(program, s, _FUSED)) for s in (array, eqn.inputs[place]))
    if all(program.size(var) != program.size(array) for var in own & read):
        return eqn

    def run(array: Array, *others: Array) -> list[Array]:
        def placed(update: Array) -> Array:
            given = *others[: place - 1], update, *others[place:]
            return eqn.run(jnp.zeros_like(array, update.dtype), *given)[0]

        update = others[place - 1]
        return [jnp.where(placed(jnp.ones_like(update, bool)), placed(update), array)]

    return eqn.replace(run=run)


def _without_padded_sum(program: Program, eqn: Equation) -> Equation:
    """Rewrite a sum over an outer product as a matrix product, if the result is to be padded.

    In JAX 0.10.2, XLA gets the two wrong together. They arise in the gradient of `outer` of slices.
    """
    product = program.makers.get(eqn.inputs[0]) if eqn.name == "reduce_sum" else None
    if not (product and product.name == "mul" and is_plain(program, eqn)):
        return eqn
    shape, pads = program.shape(eqn.inputs[0]), ("pad", "concatenate")
    is_outer = all(1 < program.size(program.origin(s)) < math.prod(shape) for s in product.inputs)
    padded = (var for each in program.eqns if each.name in pads for var in each.inputs)
    sources = (_sources(program, var, _FUSED | {"reduce_sum"}) for var in padded)
    if not (is_outer and any(eqn.outputs[0] in each for each in sources)):
        return eqn
    axes = list(range(len(shape)))
    kept = [axis for axis in axes if axis not in eqn.params["axes"]]

    def run(left: Array, right: Array) -> list[Array]:
        return [jnp.einsum(left, axes, right, axes, kept, precision="highest")]

    return eqn.replace(inputs=product.inputs, run=run)


def _sources(program: Program, var: Var, names: Collection[str]) -> Iterator[Var]:
    """It and the arrays that reach it through equations of these `names`. Scalars do not count."""
    pending, seen = [var], set()
    while pending:
        if (var := pending.pop()) not in seen and program.size(var) != 1:
            seen.add(var)
            yield var
            maker = program.makers.get(var)
            pending += maker.inputs if maker and maker.name in names else ()


def _as_matrix_product(program: Program, eqn: Equation) -> Equation:
    """Rewrite a product with an operand such as (rows, directions, width) as one of matrices.

    Otherwise XLA copies the large operand, transposed, to form the matrix's gradient.
    """
    if eqn.name != "dot_general" or eqn.params.get("out_sharding") is not None:
        return eqn
    (contracting, other), batch = eqn.params["dimension_numbers"]
    shape, is_matrix = program.shape(eqn.inputs[0]), len(program.shape(eqn.inputs[1])) < 3
    if any(batch) or len(shape) < 2 + is_matrix or tuple(contracting) != (len(shape) - 1,):
        return eqn
    (axis,) = other
    multiply = functools.partial(eqn.run, dimension_numbers=(((1,), (axis * is_matrix,)), batch))

    def run(left: Array, right: Array) -> list[Array]:
        right = right if is_matrix else jax.lax.collapse(jnp.moveaxis(right, axis, 0), 1)
        (result,) = multiply(left.reshape(math.prod(shape[:-1]), shape[-1]), right)
        return [result.reshape(program.shape(eqn.outputs[0]))]

    return eqn.replace(run=run)


def _summed_last(program: Program, eqn: Equation) -> Equation:
    """Rewrite a stack of matrix products so that the left one's summed axes come last.

    A CPU hands any other stack to a library that takes up to 9 times as long.
    """
    if eqn.name != "dot_general" or not is_plain(program, eqn) or accelerator_memory():
        return eqn
    (summed, other), (batch, paired) = eqn.params["dimension_numbers"]
    left, right = (len(program.shape(var)) for var in eqn.inputs)
    order = [*batch, *(axis for axis in range(left) if axis not in (*batch, *summed)), *summed]
    if not batch or order == sorted(order) or not 0 < len(summed) < min(left, right) - len(batch):
        return eqn
    numbers = (tuple(map(order.index, summed)), other), (tuple(range(len(batch))), paired)

    def run(left: Array, right: Array) -> list[Array]:
        # XLA would fold a transpose on either side back into the product.
        left = jax.lax.optimization_barrier(jnp.transpose(left, order))
        return jax.lax.optimization_barrier(list(eqn.run(left, right, dimension_numbers=numbers)))

    return eqn.replace(run=run)


def _as_plain_sum(program: Program, eqn: Equation, smallest: int = _LARGE_SUM) -> Equation:
    """Rewrite a large sum as a plain loop, where a CPU would hand it to a slower library.

    That takes 4 times as long if the last axes are short, and 15 times as long on a product that
    has an axis of length 1. In JAX 0.10.2 it can crash on seven axes.
    """
    if eqn.name != "reduce_sum" or not is_plain(program, eqn):
        return eqn
    (operand,), axes = eqn.inputs, tuple(eqn.params["axes"])
    if program.size(operand) < smallest or program.types[operand].dtype.itemsize < 4:
        return eqn
    shape = program.shape(operand)
    long = [(axis in axes, length) for axis, length in enumerate(shape) if length > 1]
    last = itertools.takewhile(lambda each: each[0] == long[-1][0], reversed(long))
    is_short = math.prod(length for _, length in last) <= _SHORT_RUN
    if is_short or len(shape) > _MOST_AXES or (1 in shape and _is_product(program, operand)):
        return eqn.replace(run=lambda array: [_plain_sum(array, axes)])
    if shape[-1] <= _SHORT_RUN and (final := len(shape) - 1) in axes:
        others = tuple(axis for axis in axes if axis != final)
        return eqn.replace(run=lambda array: [jnp.sum(_plain_sum(array, (final,)), others)])
    return eqn


def _is_product(program: Program, var: Var) -> bool:
    maker = program.makers.get(var)
    if maker and maker.only_reshapes:
        return _is_product(program, maker.inputs[0])
    return maker is not None and maker.name in ("integer_pow", "mul", "square")


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _plain_sum(array: Array, axes: tuple[int, ...]) -> Array:
    def on_cpu(array: Array) -> Array:
        with contextlib.suppress(RuntimeError):  # `jax_platforms` may leave the CPU out.
            if jax.device_count("cpu") > 1:
                return _sum_by_slices(array, axes)
        # Equal to an addition, and not recognised as one.
        return jax.lax.reduce(array, np.zeros((), array.dtype), lambda a, b: a - (-b), axes)

    return jax.lax.platform_dependent(array, cpu=on_cpu, default=lambda a: jnp.sum(a, axes))


def _sum_by_slices(array: Array, axes: tuple[int, ...]) -> Array:
    """A sum whose short axes are added slice by slice, which XLA can split over devices."""
    for axis in sorted(axes, reverse=True):
        if array.shape[axis] <= _SHORT_RUN:
            array = jnp.expand_dims(functools.reduce(jnp.add, jnp.unstack(array, axis=axis)), axis)
    long = [axis for axis in range(array.ndim) if array.shape[axis] > 1]
    kept = [length for axis, length in enumerate(array.shape) if axis not in axes]
    return jnp.sum(array.squeeze(), [long.index(a) for a in axes if a in long]).reshape(kept)


@_plain_sum.defjvp
def _(axes: tuple[int, ...], arrays: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _plain_sum(arrays[0], axes), jnp.sum(tangents[0], axes)
