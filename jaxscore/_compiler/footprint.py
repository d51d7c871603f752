"""Estimates of working memory, and how much of it each kind of device should use at a time."""

import math
from collections.abc import Collection

import jax

from .primitives import CHECKPOINTS, ELEMENTWISE
from .program import Program, Slot, Step

# XLA fuses these into their consumers, so only a share of their results is ever stored.
_FUSED = ELEMENTWISE | {"broadcast_in_dim", "iota", "reshape", "squeeze"}
_STORED_SHARE = 1 / 16
# Larger chunks mean fewer turns of a loop, until they spill out of a cache or fill the memory.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**22, 2**28
# An entry may take 8 bytes, a tangent doubles that, and a chunk may be twice its usual size. This
# leaves three quarters of a card to the data, the parameters and the error of the estimate.
_BYTES_FOR_EACH_ENTRY = 128
# What a small card has, for one that does not say.
_USUAL_MEMORY = 2**33


def accelerator_memory() -> int | None:
    """The bytes that JAX may use on its default device, or None if that is a CPU."""
    if jax.default_backend() == "cpu":
        return None
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _USUAL_MEMORY)


def working_size() -> int:
    """Array entries to work on at once: a CPU's cache, or a slice of an accelerator's memory."""
    if (memory := accelerator_memory()) is None:
        return _CPU_ENTRIES
    # A power of 2, so that hosts whose cards differ a little still compile one program.
    return min(2 ** round(math.log2(memory / _BYTES_FOR_EACH_ENTRY)), _ACCELERATOR_ENTRIES)


def footprint(program: Program, slots: Collection[Slot] | None = None) -> float:
    """Roughly how many array entries a reverse pass over `program` keeps, among `slots`."""
    total = 0.0
    for step in program.steps:
        outputs = [slot for slot in step.outputs if slots is None or slot in slots]
        if not outputs:
            continue
        size = sum(map(program.size, outputs))
        if step.name in _FUSED:
            total += size * _STORED_SHARE
        else:
            inputs = {slot for slot in step.inputs if slots is None or slot in slots}
            total += size + sum(map(program.size, inputs)) + interior(program, step, slots)
    return total


def interior(program: Program, step: Step, slots: Collection[Slot] | None = None) -> float:
    """The footprint of the programs inside `step`, as far as it depends on `slots`."""
    total = 0.0
    for body in step.subprograms():
        sources = body.inputs
        if slots is not None and len(body.inputs) == len(step.inputs):
            # A loop's carry may start as a constant and vary later, so count whatever is
            # shaped like a result too.
            results = set(map(body.shape, body.outputs)) if step.name == "scan" else ()
            sources = [
                inner
                for inner, outer in zip(body.inputs, step.inputs, strict=True)
                if outer in slots or program.shape(outer) in results
            ]
        reached = body.descendants(sources)
        once = footprint(body, reached)
        recomputed = sum(interior(body, s, reached) for s in body.steps if s.name in CHECKPOINTS)
        total += recomputed + (once - recomputed) * step.params.get("length", 1)
    return total


def work(program: Program, slots: Collection[Slot]) -> float:
    """Roughly the time that computing `slots` takes, in entries written to memory."""
    total = footprint(program, slots)
    for step in program.steps:
        if step.name == "dot_general" and step.outputs[0] in slots:
            shape, summed = program.shape(step.inputs[0]), step.params["dimension_numbers"][0][0]
            terms = program.size(step.outputs[0]) * math.prod(shape[axis] for axis in summed)
            total += terms * _STORED_SHARE
    return total
