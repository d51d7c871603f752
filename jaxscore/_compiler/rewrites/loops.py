"""Do without a `scan` that is short, or through which no value is really carried.

A Markov chain's carry is only the previous entry, and a `fori_loop` that adds up terms carries
only a counter and a total. Without the loop, the structure of such a model is in plain view.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..program import Equation, Program, Var

# Under `vmap` these would run branches that are not taken, whose derivatives may be NaN.
_BRANCHING = frozenset({"cond", "while"})
# Unrolling shows a loop's structure, but every equation that it adds has to be compiled.
_MOST_UNROLLED_EQNS = 96


def unrolled_if_short(program: Program, eqn: Equation) -> Equation:
    """Rewrite a short scan on the path from x as its turns, one after another."""
    if eqn.name != "scan" or program.varying.isdisjoint(eqn.inputs) or eqn.has_effects:
        return eqn
    (body,), length = eqn.subprograms(), eqn.params["length"]
    if not 0 < length * max(_unrolled_size(body), 1) <= _MOST_UNROLLED_EQNS:
        return eqn
    settings = carried_inputs(program, eqn, body), length, eqn.params["reverse"]
    return eqn.replace(run=functools.partial(_unroll, body, *settings))


def _unrolled_size(program: Program) -> int:
    return sum(
        1
        if eqn.has_custom_derivative
        else max(1, eqn.params.get("length", 1) * sum(map(_unrolled_size, eqn.subprograms())))
        for eqn in program.eqns
    )


def _unroll(
    body: Program, carried: slice, length: int, reverse: bool, *operands: Array
) -> list[Array]:
    carry, stacked = list(operands[carried]), {}
    slices = [jnp.unstack(array) for array in operands[carried.stop :]]
    for turn in reversed(range(length)) if reverse else range(length):
        results = body(*operands[: carried.start], *carry, *(each[turn] for each in slices))
        carry, stacked[turn] = results[: len(carry)], results[len(carry) :]
    return [*carry, *map(jnp.stack, zip(*map(stacked.__getitem__, range(length)), strict=True))]


def carried_inputs(program: Program, eqn: Equation, body: Program) -> slice:
    """Where a scan's carry lies among its inputs. It is also the start of its outputs."""

    def unstacked(outer: Sequence[int], inner: Sequence[int]) -> int:
        return sum(program.shape(a) == body.shape(b) for a, b in zip(outer, inner, strict=True))

    # Shapes tell this in every JAX version; the equation's parameters do not.
    count, stop = unstacked(eqn.outputs, body.outputs), unstacked(eqn.inputs, body.inputs)
    return slice(stop - count, stop)


def vectorised_if_parallel(program: Program, eqn: Equation) -> Equation:
    """Rewrite a scan on the path from x with `vmap`, if it carries only copies and totals."""
    if eqn.name != "scan" or program.varying.isdisjoint(eqn.inputs):
        return eqn
    (body,) = eqn.subprograms()
    branches = any(inner.name in _BRANCHING or inner.opaque for inner in body.all_eqns())
    plain = all(body.has_kind(var, jnp.number) for var in body.outputs)
    if eqn.has_effects or branches or not plain or not eqn.params["length"]:
        return eqn
    carried = carried_inputs(program, eqn, body)
    waiting, order = dict(enumerate(body.inputs[carried])), {}
    while waiting:
        unknown = body.descendants(waiting.values())
        # For each carry that can be worked out now, whether it is a running total.
        ready = {
            at: body.outputs[at] in unknown
            for at, var in waiting.items()
            if _is_resolved(body, body.outputs[at], var, unknown)
        }
        if not ready:
            return eqn
        order |= ready
        waiting = {at: var for at, var in waiting.items() if at not in ready}
    settings = eqn.params["length"], eqn.params["reverse"]
    return eqn.replace(run=functools.partial(_run, body, carried, order, *settings))


def _is_resolved(body: Program, result: Var, own: Var, unknown: set[Var]) -> bool:
    """Whether a carry's next value is known, or is its `own` with something known added to it."""
    if result not in unknown:
        return True
    while result != own:
        last = body.makers.get(result)
        # A conversion here can only drop a weak type, since every value on the way has one dtype.
        if last is None or last.name not in ("add", "convert_element_type", "sub"):
            return False
        result, *others = (var for var in last.inputs if var in unknown)
        negated = last.name == "sub" and result != last.inputs[0]
        if others or negated or body.types[result].dtype != body.types[own].dtype:
            return False
    return True


def _run(
    body: Program,
    carried: slice,
    order: dict[int, bool],
    length: int,
    reverse: bool,
    *operands: Array,
) -> list[Array]:
    """A scan's results, from one `vmap` over its turns for each carry, in their `order`."""
    flip = (lambda array: array[::-1]) if reverse else (lambda array: array)
    shared, starts = operands[: carried.start], [jnp.asarray(a) for a in operands[carried]]
    # A total that is not known yet stands as zero, so that the body returns what it would add.
    seen = [jnp.zeros((length, *start.shape), start.dtype) for start in starts]
    sliced, finals = [flip(array) for array in operands[carried.stop :]], list(starts)

    def at_every_turn(outputs: Sequence[Var]) -> list[Array]:
        part = functools.partial(body.yielding(outputs), *shared)
        return jax.vmap(part, axis_size=length)(*seen, *sliced)

    for position, is_total in order.items():
        start, (values,) = starts[position], at_every_turn([body.outputs[position]])
        values, finals[position] = values.astype(start.dtype), values[-1].astype(start.dtype)
        if is_total:
            finals[position] = start + jnp.sum(values, 0, start.dtype)
            values = start + jnp.cumsum(values, 0, start.dtype)
        seen[position] = jnp.concatenate([start[None], values[:-1]])
    return [*finals, *map(flip, at_every_turn(body.outputs[len(starts) :]))]
