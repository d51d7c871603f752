"""How a traced function depends on its precision."""

from collections.abc import Sequence

import jax.numpy as jnp

from .program import Program, Var


def coarsest_resolution(program: Program, sources: Sequence[Var]) -> float:
    """The machine epsilon of the least precise floating-point value that depends on `sources`."""
    variables = [var for var in program.descendants(sources) if program.has_kind(var, jnp.inexact)]
    return max(float(jnp.finfo(program.types[var].dtype).eps) for var in variables)


def draws_in_64_bits(program: Program, ignored_keys: Sequence[Var]) -> bool:
    """Whether it draws random numbers that would come out otherwise with x64 off."""
    own = program.without(program.descendants(ignored_keys))
    return any(
        eqn.name == "random_gamma" or (eqn.name == "random_bits" and eqn.params["bit_width"] > 32)
        for eqn in own.all_eqns()
    )
