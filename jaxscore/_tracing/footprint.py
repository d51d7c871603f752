"""Estimates of working memory, and how much of it each kind of device should use at a time."""

from collections.abc import Collection

import jax

from .primitives import CHECKPOINTS, ELEMENTWISE
from .program import Program, Slot, Step

# XLA fuses these into their consumers, so only a share of their results is ever stored.
_FUSED = ELEMENTWISE | {"broadcast_in_dim", "iota", "reshape", "squeeze"}
_STORED_SHARE = 1 / 16
# Larger chunks mean fewer turns of a loop, until they spill out of a cache or fill the memory.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**22, 2**27


def working_size() -> int:
    """Array entries to work on at once: a CPU's cache, or a slice of an accelerator's memory."""
    return _CPU_ENTRIES if jax.default_backend() == "cpu" else _ACCELERATOR_ENTRIES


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
