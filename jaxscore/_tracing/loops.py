"""Run a `scan` on all its steps at once, when no value is really carried through it.

A Markov chain's carry is only the previous entry, and a `fori_loop` that adds up terms carries
only a counter and a total. Without the loop, the structure of such a model is in plain view.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .program import Program, Slot, Step

# Under `vmap` these would run branches that are not taken, whose derivatives may be NaN.
_BRANCHING = frozenset({"cond", "while"})


@dataclasses.dataclass(frozen=True)
class _Carry:
    """A carry whose next value depends on its own only by having something added to it, if so."""

    position: int
    accumulates: bool


def without_needless_loops(program: Program) -> Program | None:
    """The same function, to be traced again, or None if it has no such loop on the path from x."""
    varying = program.descendants(program.inputs)
    steps = tuple(
        step if step.name != "scan" or varying.isdisjoint(step.inputs) else _unlooped(program, step)
        for step in program.steps
    )
    return None if steps == program.steps else program.replace(steps=steps)


def carried_inputs(program: Program, step: Step, body: Program) -> slice:
    """Where a scan's carry lies among its inputs. It is also the start of its outputs."""

    def unstacked(outer: Sequence[int], inner: Sequence[int]) -> int:
        return sum(program.shape(a) == body.shape(b) for a, b in zip(outer, inner, strict=True))

    # Shapes tell this in every JAX version; the step's parameters do not.
    count, stop = unstacked(step.outputs, body.outputs), unstacked(step.inputs, body.inputs)
    return slice(stop - count, stop)


def _unlooped(program: Program, step: Step) -> Step:
    (body,) = step.subprograms()
    branches = any(inner.name in _BRANCHING or inner.sealed for inner in body.all_steps())
    plain = all(body.has_kind(slot, jnp.number) for slot in body.outputs)
    if step.has_effects or branches or not plain or not step.params["length"]:
        return step
    carried = carried_inputs(program, step, body)
    waiting, order = dict(enumerate(body.inputs[carried])), []
    while waiting:
        unknown = body.descendants(waiting.values())
        ready = [c for at, slot in waiting.items() if (c := _resolve(body, at, slot, unknown))]
        if not ready:
            return step
        order += ready
        waiting = {at: s for at, s in waiting.items() if all(c.position != at for c in ready)}
    settings = step.params["length"], step.params["reverse"]
    return dataclasses.replace(step, run=functools.partial(_run, body, carried, order, *settings))


def _resolve(body: Program, position: int, own: Slot, unknown: set[Slot]) -> _Carry | None:
    result = body.outputs[position]
    if result not in unknown:
        return _Carry(position, accumulates=False)
    makers = {slot: step for step in body.steps for slot in step.outputs}
    while result != own:
        last = makers.get(result)
        # A conversion here can only drop a weak type, since every value on the way has one dtype.
        if last is None or last.name not in ("add", "convert_element_type", "sub"):
            return None
        result, *others = (slot for slot in last.inputs if slot in unknown)
        negated = last.name == "sub" and result != last.inputs[0]
        if others or negated or body.types[result].dtype != body.types[own].dtype:
            return None
    return _Carry(position, accumulates=True)


def _run(
    body: Program,
    carried: slice,
    order: Sequence[_Carry],
    length: int,
    reverse: bool,
    *operands: Array,
) -> list[Array]:
    flip = (lambda array: array[::-1]) if reverse else (lambda array: array)
    shared, starts = operands[: carried.start], [jnp.asarray(a) for a in operands[carried]]
    # A total that is not known yet stands as zero, so that the body returns what it would add.
    seen = [jnp.zeros((length, *start.shape), start.dtype) for start in starts]
    sliced, finals = [flip(array) for array in operands[carried.stop :]], list(starts)

    def at_every_step(outputs: Sequence[Slot]) -> list[Array]:
        part = functools.partial(body.yielding(outputs), *shared)
        return jax.vmap(part, axis_size=length)(*seen, *sliced)

    for carry in order:
        start, (values,) = starts[carry.position], at_every_step([body.outputs[carry.position]])
        values, finals[carry.position] = values.astype(start.dtype), values[-1].astype(start.dtype)
        if carry.accumulates:
            finals[carry.position] = start + jnp.sum(values, 0, start.dtype)
            values = start + jnp.cumsum(values, 0, start.dtype)
        seen[carry.position] = jnp.concatenate([start[None], values[:-1]])
    return [*finals, *map(flip, at_every_step(body.outputs[len(starts) :]))]
