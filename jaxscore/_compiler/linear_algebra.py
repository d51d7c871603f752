"""Which steps are determinants and solves, and the equations that those solve."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .custom_rules import is_call_of
from .primitives import CUSTOM_JVP
from .program import Program, Slot, Step, flatten, trace

_KEEP_ZERO = frozenset({"abs", "integer_pow", "mul", "neg", "sqrt", "square"})


def is_determinant(program: Program, step: Step, function: Callable) -> bool:
    """Whether `step` is JAX's `det` or `slogdet` of real matrices, perhaps under `vmap`."""
    if step.name != CUSTOM_JVP or len(step.inputs) != 1:
        return False
    (body,), (matrix,) = step.subprograms(), step.inputs
    names = {inner.name for inner in body.all_steps()}
    if not program.has_kind(matrix, jnp.floating) or "lu" not in names:
        return False
    candidates = [function]
    for _ in program.shape(matrix)[:-2]:
        candidates.append(jax.vmap(candidates[-1]))
    return is_call_of(program, step, function.__name__, candidates)


def only_logged(program: Program, slot: Slot) -> bool:
    """Whether a value is used only in logarithms of multiples of its modulus or its powers."""
    users = [step for step in program.steps if slot in step.inputs]
    return slot not in program.outputs and all(
        step.name == "log" or (step.name in _KEEP_ZERO and only_logged(program, step.outputs[0]))
        for step in users
    )


@dataclasses.dataclass(frozen=True)
class Equation:
    """A step's results y solve `operator(*a, *y) = b`, for its operands at these positions."""

    operator: Program
    a: Sequence[int]
    b: Sequence[int]


def equation_of(program: Program, step: Step) -> Equation | None:
    """None unless `step` is a linear solve, with no other results than the solution."""
    if step.name == "custom_linear_solve":
        lengths = step.params["const_lengths"]
        b = range(sum(lengths), len(step.inputs))
        operator = flatten(step.params["jaxprs"].matvec)
        return Equation(operator, range(lengths.matvec), b) if len(b) == len(step.outputs) else None
    if step.name != "triangular_solve":
        return None
    settings = step.params

    def multiply(matrix: Array, y: Array) -> Array:
        skipped = int(settings["unit_diagonal"])
        matrix = jnp.tril(matrix, -skipped) if settings["lower"] else jnp.triu(matrix, skipped)
        matrix = matrix.mT if settings["transpose_a"] else matrix
        matrix = jnp.conj(matrix) if settings["conjugate_a"] else matrix
        product = matrix @ y if settings["left_side"] else y @ matrix
        return product + y if skipped else product

    return Equation(trace(multiply, *(program.types[slot] for slot in step.inputs)), [0], [1])
