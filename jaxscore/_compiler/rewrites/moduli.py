"""Restate the modulus of a complex value as a function of its two real parts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..program import Program, Step


def with_real_moduli(program: Program) -> Program | None:
    """The same function, to be traced again, or None if it takes no such modulus."""
    restated = program.rewritten(_restated)
    return None if restated is program else restated


def _restated(program: Program, step: Step) -> Step:
    if _is_modulus(program, step):
        return step.replace(run=lambda z: [_modulus(z.real, z.imag)])
    squares = step.name == "square" or (step.name == "integer_pow" and step.params["y"] == 2)
    if squares and (maker := program.makers.get(step.inputs[0])) and _is_modulus(program, maker):
        # This is also smooth at 0, where JAX would give |z|² no curvature.
        return step.replace(inputs=maker.inputs, run=lambda z: [z.real**2 + z.imag**2])
    return step


def _is_modulus(program: Program, step: Step) -> bool:
    return step.name == "abs" and program.has_kind(step.inputs[0], jnp.complexfloating)


@jax.custom_jvp
def _modulus(a: Array, b: Array) -> Array:
    return jnp.hypot(a, b)


@_modulus.defjvp
def _(parts: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """JAX's own rule, which has the slope 0 at 0."""
    modulus = _modulus(*parts)
    divisor = jnp.where(modulus == 0, 1, modulus)
    return modulus, tangents[0] * (parts[0] / divisor) + tangents[1] * (parts[1] / divisor)
