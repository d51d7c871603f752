"""Rewrite the modulus of a complex value as a function of its two real parts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..program import Equation, Program


def modulus_of_parts(program: Program, eqn: Equation) -> Equation:
    """Rewrite |z| and |z|² in terms of the real and imaginary parts of z."""
    if _is_modulus(program, eqn):
        return eqn.replace(run=lambda z: [_modulus(z.real, z.imag)])
    squares = eqn.name == "square" or (eqn.name == "integer_pow" and eqn.params["y"] == 2)
    if squares and (maker := program.makers.get(eqn.inputs[0])) and _is_modulus(program, maker):
        # This is also smooth at 0, where JAX would give |z|² no curvature.
        return eqn.replace(inputs=maker.inputs, run=lambda z: [z.real**2 + z.imag**2])
    return eqn


def _is_modulus(program: Program, eqn: Equation) -> bool:
    return eqn.name == "abs" and program.has_kind(eqn.inputs[0], jnp.complexfloating)


@jax.custom_jvp
def _modulus(a: Array, b: Array) -> Array:
    return jnp.hypot(a, b)


@_modulus.defjvp
def _(parts: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """JAX's own rule, which has the slope 0 at 0."""
    modulus = _modulus(*parts)
    divisor = jnp.where(modulus == 0, 1, modulus)
    return modulus, tangents[0] * (parts[0] / divisor) + tangents[1] * (parts[1] / divisor)
