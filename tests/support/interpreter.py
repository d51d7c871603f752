"""Run a traced function in NumPy: a fourth derivative takes far longer to compile than to run."""

import operator

import jax
import numpy as np
from jax.extend.core import Literal


def broadcast_in_dim(a, *, shape, broadcast_dimensions, **_):
    ordered = np.transpose(a, np.argsort(broadcast_dimensions).astype(int))
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(ordered, new), shape)


def dot_general(a, b, *, dimension_numbers, **_):
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    paired = dict(zip((*b_summed, *b_batch), (*a_summed, *a_batch), strict=True))
    left, right = range(a.ndim), [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [label for label in (*left, *right) if label not in paired.values()]
    return np.einsum(a, [*left], b, right, [*a_batch, *free])


def pad(a, value, *, padding_config):
    for axis, (low, high, between) in enumerate(padding_config):
        places = low + (between + 1) * np.arange(a.shape[axis])
        length = low + high + len(places) + between * max(len(places) - 1, 0)
        kept, a = (places >= 0) & (places < length), np.moveaxis(a, axis, 0)
        padded = np.full((length, *a.shape[1:]), value, a.dtype)
        padded[places[kept]] = a[kept]
        a = np.moveaxis(padded, 0, axis)
    return a


def scan(*operands, jaxpr, length, reverse, outputs, **_):
    body = getattr(jaxpr, "jaxpr", jaxpr)
    stop = sum(a.shape == b.aval.shape for a, b in zip(operands, body.invars, strict=True))
    count = sum(a.aval.shape == b.aval.shape for a, b in zip(outputs, body.outvars, strict=True))
    shared, carry = operands[: stop - count], operands[stop - count : stop]
    stacked = [np.empty(output.aval.shape, output.aval.dtype) for output in outputs[count:]]
    for at in range(length)[:: -1 if reverse else 1]:
        results = run(jaxpr, *shared, *carry, *(array[at] for array in operands[stop:]))
        carry = results[:count]
        for array, result in zip(stacked, results[count:], strict=True):
            array[at] = result
    return [*carry, *stacked]


def iota(*, shape, dimension, **_):
    return broadcast_in_dim(
        np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension]
    )


def plainly(function):
    return lambda *operands, **_: function(*operands)


UFUNCS = "abs", "cos", "exp", "log", "log1p", "sin", "sqrt", "square", "tanh"
OPERATORS = "add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub"
RULES = {
    **{name: plainly(getattr(np, name)) for name in UFUNCS},
    **{name: plainly(getattr(operator, name)) for name in OPERATORS},
    "add_any": plainly(np.add),
    "and": plainly(np.bitwise_and),
    "broadcast_in_dim": broadcast_in_dim,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "convert_element_type": lambda a, **_: a if a.dtype.kind != "c" else NotImplemented,
    "div": lambda a, b: a / b if a.dtype.kind in "fc" else NotImplemented,
    "dot_general": dot_general,
    "integer_pow": lambda a, *, y: a**y,
    "iota": iota,
    "is_finite": plainly(np.isfinite),
    "max": plainly(np.maximum),
    "not": plainly(np.invert),
    "or": plainly(np.bitwise_or),
    "pad": pad,
    "reduce_and": lambda a, *, axes, **_: np.all(a, tuple(axes)),
    "reduce_sum": lambda a, *, axes, **_: np.sum(a, tuple(axes)),
    "reshape": lambda a, *, new_sizes, dimensions, **_: np.reshape(
        np.transpose(a, dimensions) if dimensions else a, new_sizes
    ),
    "rev": lambda a, *, dimensions: np.flip(a, tuple(dimensions)),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "slice": lambda a, *, start_indices, limit_indices, strides: a[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))
    ],
    "split": lambda a, *, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, *, dimensions: np.squeeze(a, tuple(dimensions)),
    "stop_gradient": lambda a: a,
    "transpose": lambda a, *, permutation: np.transpose(a, permutation),
}
CALLS = {"closed_call", "custom_jvp_call", "jit", "remat2"}


def interpret(function, *arrays):
    """The leaves of `function(*arrays)`. JAX runs the primitives that have no rule here."""
    with np.errstate(all="ignore"):
        return run(jax.make_jaxpr(function)(*arrays), *arrays)


def run(closed, *arguments):
    jaxpr, values = getattr(closed, "jaxpr", closed), {}

    def typed(atom, value):
        is_key = jax.dtypes.issubdtype(atom.aval.dtype, jax.dtypes.extended)
        return value if is_key else np.asarray(value, atom.aval.dtype)

    def read(atom):
        return typed(atom, atom.val if isinstance(atom, Literal) else values[atom])

    values.update(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))
    for eqn in jaxpr.eqns:
        primitive, operands = eqn.primitive, list(map(read, eqn.invars))
        if primitive.name in CALLS:
            result = run(eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")), *operands)
        elif primitive.name == "scan":
            result = scan(*operands, **eqn.params, outputs=eqn.outvars)
        elif primitive.name in RULES:
            result = RULES[primitive.name](*operands, **eqn.params)
        else:
            result = NotImplemented
        if result is NotImplemented:
            result = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
        values.update(
            zip(eqn.outvars, result if primitive.multiple_results else [result], strict=True)
        )
    return list(map(read, jaxpr.outvars))
