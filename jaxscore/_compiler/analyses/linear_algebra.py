"""Recognise determinants and linear solves, and find the system that each solve solves."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..primitives import CUSTOM_JVP
from ..program import Equation, Program, Var, flatten, trace
from .custom_rules import is_call_of

_KEEP_ZERO = frozenset({"abs", "integer_pow", "mul", "neg", "sqrt", "square"})


def is_determinant(program: Program, eqn: Equation, function: Callable) -> bool:
    """Whether `eqn` is JAX's `det` or `slogdet` of real matrices, perhaps under `vmap`."""
    if eqn.name != CUSTOM_JVP or len(eqn.inputs) != 1:
        return False
    (body,), (matrix,) = eqn.subprograms(), eqn.inputs
    names = {inner.name for inner in body.all_eqns()}
    if not program.has_kind(matrix, jnp.floating) or "lu" not in names:
        return False
    candidates = [function]
    for _ in program.shape(matrix)[:-2]:
        candidates.append(jax.vmap(candidates[-1]))
    return is_call_of(program, eqn, function.__name__, candidates)


def only_logged(program: Program, var: Var) -> bool:
    """Whether a value is used only in logarithms of multiples of its modulus or its powers."""
    users = [eqn for eqn in program.eqns if var in eqn.inputs]
    return var not in program.outputs and all(
        eqn.name == "log" or (eqn.name in _KEEP_ZERO and only_logged(program, eqn.outputs[0]))
        for eqn in users
    )


@dataclasses.dataclass(frozen=True)
class LinearSystem:
    """An equation's results y solve `operator(*a, *y) = b`, for its operands at these positions."""

    operator: Program
    a: Sequence[int]
    b: Sequence[int]


def linear_system(program: Program, eqn: Equation) -> LinearSystem | None:
    """The system that `eqn` solves, or None if it is no solve or has other results too."""
    if eqn.name == "custom_linear_solve":
        lengths = eqn.params["const_lengths"]
        b = range(sum(lengths), len(eqn.inputs))
        system = LinearSystem(flatten(eqn.params["jaxprs"].matvec), range(lengths.matvec), b)
        return system if len(b) == len(eqn.outputs) else None
    if eqn.name != "triangular_solve":
        return None
    settings = eqn.params

    def multiply(matrix: Array, y: Array) -> Array:
        skipped = int(settings["unit_diagonal"])
        matrix = jnp.tril(matrix, -skipped) if settings["lower"] else jnp.triu(matrix, skipped)
        matrix = matrix.mT if settings["transpose_a"] else matrix
        matrix = jnp.conj(matrix) if settings["conjugate_a"] else matrix
        product = matrix @ y if settings["left_side"] else y @ matrix
        return product + y if skipped else product

    return LinearSystem(trace(multiply, *program.types_of(eqn.inputs)), [0], [1])
