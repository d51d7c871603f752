"""Turn a function of one row into a function of a chunk of rows, with its shared work done once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jaxtyping import Array, Float

from .convolutions import with_convolutions_as_products
from .footprint import footprint
from .program import Program, Slot, Step, trace
from .rewrites import with_fast_products_and_sums, with_late_broadcasts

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

    def for_chunks(
        self, chunk: Sequence[Array | jax.ShapeDtypeStruct]
    ) -> Callable[..., Float[Array, " rows"]]:
        """The function `(shared, rows) -> results`, for rows with the types of `chunk`."""

        def of_row(shared: Sequence[Array], row: Sequence[Array]) -> Array:
            return self._program(*shared, *row)[0]

        batched = trace(jax.vmap(of_row, (None, 0)), self.shared, list(chunk))
        batched = with_fast_products_and_sums(batched)
        return lambda shared, rows: batched(*shared, *rows)[0]


def stage(
    of_row: Callable[[list[Array]], Array], row: Sequence[Array | jax.ShapeDtypeStruct]
) -> Staged:
    """Trace `of_row` for the types in `row`, and evaluate all that does not depend on the row.

    Everything it closes over, integer tracers included, ends up in `shared`.
    """
    program = trace(of_row, list(row))
    if any(step.name == "conv_general_dilated" for step in program.steps):
        # Traced again, so that the estimate of memory sees the patches.
        restated = with_convolutions_as_products(program)
        program = trace(lambda row: restated(*row), list(row))
    program = with_late_broadcasts(program)
    per_row = program.descendants(program.inputs)
    once = tuple(s for s in program.steps if per_row.isdisjoint(s.outputs) and not s.has_effects)
    stored = {*program.constants}.union(*(s.outputs for s in once if s.name not in _FREE))
    each = program.without(stored).pruned()
    crossing = [slot for slot in each.used() if slot in stored]
    shared = program.replace(steps=once, inputs=()).yielding(crossing)()
    each = each.rewritten(functools.partial(_with_row_operand_first, per_row))
    each = each.replace(inputs=(*crossing, *program.inputs), constants={})
    entries = footprint(each, per_row) + sum(map(program.size, program.inputs))
    return Staged(shared, entries, each)


def _with_row_operand_first(per_row: set[Slot], program: Program, step: Step) -> Step:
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
    return step.replace(inputs=step.inputs[::-1], run=functools.partial(step.run, **swapped))
