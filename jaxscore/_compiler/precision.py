"""How a traced function depends on its precision."""

from collections.abc import Sequence

import jax.numpy as jnp

from .program import Program, Slot


def coarsest_resolution(program: Program, sources: Sequence[Slot]) -> float:
    """The machine epsilon of the least precise floating-point value that depends on `sources`."""
    slots = [slot for slot in program.descendants(sources) if program.has_kind(slot, jnp.inexact)]
    return max(float(jnp.finfo(program.types[slot].dtype).eps) for slot in slots)


def draws_in_64_bits(program: Program, ignored_keys: Sequence[Slot]) -> bool:
    """Whether it draws random numbers that would come out otherwise with x64 off."""
    own = program.without(program.descendants(ignored_keys))
    return any(
        step.name == "random_gamma"
        or (step.name == "random_bits" and step.params["bit_width"] > 32)
        for step in own.all_steps()
    )
