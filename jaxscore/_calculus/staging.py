"""Turn a function of one row into a function of a chunk of rows, with its shared work done once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array, Float

from .footprint import footprint
from .program import Program, Slot, Step, trace

# Storing these would cost more than repeating them.
_FREE = frozenset({"broadcast_in_dim", "iota"})


@dataclasses.dataclass(frozen=True)
class Staged:
    """A function split into `shared` values and a program of (*shared, *row) that has no closure.

    `row_entries` estimates the working memory that each row of a chunk needs.
    """

    shared: list[Array]
    row_entries: float
    _program: Program

    def for_chunks(self, chunk: Sequence[Any]) -> Callable[..., Float[Array, " rows"]]:
        """The function `(shared, rows) -> results`, for rows with the types of `chunk`."""

        def of_row(shared: Sequence[Array], row: Sequence[Array]) -> Array:
            return self._program(*shared, *row)[0]

        batched = trace(jax.vmap(of_row, (None, 0)), self.shared, list(chunk))
        batched = batched.replace(
            steps=tuple(_as_matrix_product(batched, s) for s in batched.steps)
        )
        return lambda shared, rows: batched(*shared, *rows)[0]


def stage(of_row: Callable[[list[Array]], Array], row: Sequence[Any]) -> Staged:
    """Trace `of_row` for the types in `row`, and evaluate all that does not depend on the row.

    Everything it closes over, integer tracers included, ends up in `shared`.
    """
    program = trace(of_row, list(row))
    per_row = program.descendants(program.inputs)
    once = tuple(s for s in program.steps if per_row.isdisjoint(s.outputs) and not s.has_effects)
    stored = {
        *program.constants,
        *(s for step in once if step.name not in _FREE for s in step.outputs),
    }
    each = program.replace(
        steps=tuple(step for step in program.steps if stored.isdisjoint(step.outputs))
    ).pruned()
    used = (*(slot for step in each.steps for slot in step.inputs), *each.outputs)
    crossing = tuple(dict.fromkeys(slot for slot in used if slot in stored))
    shared = program.replace(steps=once, inputs=(), outputs=crossing).pruned()()
    each = each.replace(
        steps=tuple(_with_row_operand_first(each, step, per_row) for step in each.steps),
        inputs=(*crossing, *program.inputs),
        constants={},
    )
    entries = footprint(each, per_row) + sum(map(program.size, program.inputs))
    return Staged(shared, entries, each)


def _with_row_operand_first(program: Program, step: Step, per_row: set[Slot]) -> Step:
    """Restate `matrix @ vector` as `vector @ matrix.T`, which `vmap` batches with no transpose."""
    if step.name != "dot_general" or step.inputs[0] in per_row:
        return step
    contracting, batch = step.params["dimension_numbers"]
    precision = step.params["precision"]
    if len(program.shape(step.inputs[1])) > len(contracting[1]) + len(batch[1]):
        return step
    swapped = {
        "dimension_numbers": (contracting[::-1], batch[::-1]),
        "precision": precision[::-1] if isinstance(precision, tuple) else precision,
    }
    return dataclasses.replace(
        step, inputs=step.inputs[::-1], run=functools.partial(step.run, **swapped)
    )


def _as_matrix_product(program: Program, step: Step) -> Step:
    """Restate a product of (rows, directions, width) by a matrix as a two-dimensional one.

    Otherwise XLA copies the large operand, transposed, to form the matrix's gradient.
    """
    if step.name != "dot_general" or step.params.get("out_sharding") is not None:
        return step
    (contracting, other), batch = step.params["dimension_numbers"]
    shape = program.shape(step.inputs[0])
    if any(batch) or len(shape) < 3 or tuple(contracting) != (len(shape) - 1,):
        return step
    multiply = functools.partial(step.run, dimension_numbers=(((1,), other), batch))

    def run(left: Array, right: Array) -> list[Array]:
        (result,) = multiply(left.reshape(math.prod(shape[:-1]), shape[-1]), right)
        return [result.reshape(program.shape(step.outputs[0]))]

    return dataclasses.replace(step, run=run)
