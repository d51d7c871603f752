"""Estimates of working memory, and how much of it each kind of device should use at a time."""

import contextvars
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
from jaxtyping import Array

from .primitives import CHECKPOINTS, ELEMENTWISE
from .program import Equation, Program, Var

# XLA fuses these into their consumers, so only a share of their results is ever stored.
_FUSED = ELEMENTWISE | {"broadcast_in_dim", "iota", "pad", "reshape", "slice", "squeeze"}
_STORED_SHARE = 1 / 16
# Larger chunks mean fewer turns of a loop, until they spill out of a cache or fill the memory.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**22, 2**28
# An entry may take 8 bytes, a tangent doubles that, and a chunk may be twice its usual size. This
# leaves three quarters of a card to the data, the parameters and the error of the estimate.
_BYTES_FOR_EACH_ENTRY = 128
# What a small card has, for one that does not say.
_USUAL_MEMORY = 2**33
_IS_FOR_CPU = contextvars.ContextVar("is_for_cpu", default=False)


def device_in_use() -> Any:
    """JAX's default device, which may be set as a device or as the name of a platform."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def accelerator_memory() -> int | None:
    """The bytes that JAX may use on the device in use, or None if that is a CPU."""
    if _IS_FOR_CPU.get() or (device := device_in_use()).platform == "cpu":
        return None
    # An allocator that does not preallocate reports a limit of 0.
    return (device.memory_stats() or {}).get("bytes_limit") or _USUAL_MEMORY


def on_any_platform(compute: Callable[[], Array]) -> Array:
    """`compute()` under a trace, which may be run by an accelerator or by its host."""
    if accelerator_memory() is None:
        return compute()
    for_cpu = contextvars.copy_context()
    for_cpu.run(_IS_FOR_CPU.set, True)
    return jax.lax.platform_dependent(cpu=lambda: for_cpu.run(compute), default=compute)


def working_size() -> int:
    """Array entries to work on at once: a CPU's cache, or a slice of an accelerator's memory."""
    if (memory := accelerator_memory()) is None:
        return _CPU_ENTRIES
    # A power of 2, so that hosts whose cards differ a little still compile one program.
    return min(2 ** round(math.log2(memory / _BYTES_FOR_EACH_ENTRY)), _ACCELERATOR_ENTRIES)


def footprint(program: Program, variables: Collection[Var] | None = None) -> float:
    """Roughly how many array entries a reverse pass over `program` keeps, among `variables`."""
    total = 0.0
    for eqn in program.eqns:
        outputs = [var for var in eqn.outputs if variables is None or var in variables]
        if not outputs:
            continue
        size = sum(map(program.size, outputs))
        if eqn.name in _FUSED:
            total += size * _STORED_SHARE
        else:
            inputs = {var for var in eqn.inputs if variables is None or var in variables}
            total += size + sum(map(program.size, inputs)) + interior(program, eqn, variables)
    return total


def interior(program: Program, eqn: Equation, variables: Collection[Var] | None = None) -> float:
    """The footprint of the programs inside `eqn`, as far as it depends on `variables`."""
    total = 0.0
    for body in eqn.subprograms():
        sources = body.inputs
        if variables is not None and len(body.inputs) == len(eqn.inputs):
            # A loop's carry may start as a constant and vary later, so count whatever is
            # shaped like a result too.
            results = set(map(body.shape, body.outputs)) if eqn.name == "scan" else ()
            sources = [
                inner
                for inner, outer in zip(body.inputs, eqn.inputs, strict=True)
                if outer in variables or program.shape(outer) in results
            ]
        reached = body.descendants(sources)
        once = footprint(body, reached)
        recomputed = sum(interior(body, s, reached) for s in body.eqns if s.name in CHECKPOINTS)
        total += recomputed + (once - recomputed) * eqn.params.get("length", 1)
    return total


def work(program: Program, variables: Collection[Var]) -> float:
    """Roughly the time that computing `variables` takes, in entries written to memory."""
    total = footprint(program, variables)
    for eqn in program.eqns:
        if eqn.name == "dot_general" and eqn.outputs[0] in variables:
            shape, summed = program.shape(eqn.inputs[0]), eqn.params["dimension_numbers"][0][0]
            terms = program.size(eqn.outputs[0]) * math.prod(shape[axis] for axis in summed)
            total += terms * _STORED_SHARE
    return total
