"""Turn a function of one row into a function of a chunk of rows, with its shared work done once."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from .footprint import footprint
from .program import Equation, Program, Var, trace, varying_axes, varying_like
from .rewrites.arithmetic import with_late_broadcasts
from .rewrites.convolutions import convolution_as_product
from .rewrites.kernels import shielded, with_better_kernels
from .rewrites.manual_axes import for_varying_operands
from .rewrites.repeats import without_repeats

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

    @property
    def has_reverse_mode(self) -> bool:
        return not any(eqn.name == "while" or eqn.opaque for eqn in self._program.all_eqns())

    def varying_as(self, rows: Sequence[Array]) -> "Staged":
        """The same, with shared values that vary over a `shard_map` as the `rows` do.

        JAX would add up over the devices the gradient in a value that does not vary.
        """
        axes = varying_axes(*rows, *self.shared)
        shared = [varying_like(a, axes=axes) if eqx.is_inexact_array(a) else a for a in self.shared]
        if all(map(operator.is_, shared, self.shared)):
            return self
        return Staged(shared, self.row_entries, self._program.rewritten(for_varying_operands))

    def for_chunks(
        self, chunk: Sequence[Array | jax.ShapeDtypeStruct]
    ) -> Callable[..., Float[Array, " rows"]]:
        """The function `(shared, rows) -> results`, for rows with the types of `chunk`."""

        # Under `vmap`, `rbg` draws everything from the first key. So such equations go row by row.
        program = self._program
        draws = [eqn for eqn in program.eqns if _uses_rbg(program, eqn)]
        by_rows = any(program.has_kind(s, jnp.inexact) for eqn in draws for s in eqn.inputs)
        if not by_rows:  # `sequential_vmap` has no reverse mode, which keys alone do not need.
            program = program.rewritten(lambda _, s: _row_by_row(s) if s in draws else s)

        def of_rows(shared: Sequence[Array], rows: Sequence[Array]) -> Array:
            def of_row(row: Sequence[Array]) -> Array:
                return program(*shared, *row)[0]

            if len(rows[0]) == 1:  # On a CPU, an axis of length 1 slows XLA's sums.
                return of_row([array[0] for array in rows])[None]
            return jax.lax.map(of_row, rows) if by_rows else jax.vmap(of_row)(rows)

        batched = with_better_kernels(trace(of_rows, self.shared, list(chunk)))
        return lambda shared, rows: batched(*shared, *rows)[0]


def _uses_rbg(program: Program, eqn: Equation) -> bool:
    keys = (program.types[s] for s in eqn.inputs if program.has_kind(s, jax.dtypes.prng_key))
    inner = (_uses_rbg(body, each) for body in eqn.subprograms() for each in body.eqns)
    return any("rbg" in key.dtype.name for key in keys) or any(inner)


def _row_by_row(eqn: Equation) -> Equation:
    return eqn.replace(run=sequential_vmap(lambda *operands: eqn.run(*operands)))


def stage(
    of_row: Callable[[list[Array]], Array], row: Sequence[Array | jax.ShapeDtypeStruct]
) -> Staged:
    """Trace `of_row` for the types in `row`, and evaluate all that does not depend on the row.

    Everything it closes over, integer tracers included, ends up in `shared`.
    """
    try:
        return _stage(of_row, row)
    except (TypeError, ValueError):
        if not varying_axes(*row):
            raise
    # Inside `shard_map`. If the fault was the model's own, it comes up again.
    staged = _stage(of_row, [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in row])
    return dataclasses.replace(staged, _program=staged._program.rewritten(for_varying_operands))


def _stage(
    of_row: Callable[[list[Array]], Array], row: Sequence[Array | jax.ShapeDtypeStruct]
) -> Staged:
    program = trace(of_row, list(row))
    if (rewritten := program.rewritten(convolution_as_product)) is not program:
        program = rewritten.retraced()  # So that the estimate of memory sees the patches.
    program = with_late_broadcasts(without_repeats(program))
    per_row, (once, each) = program.varying, in_two_steps(program, 0)
    shared = shielded(once)()
    each = each.rewritten(functools.partial(_with_row_operand_first, per_row))
    entries = footprint(each, per_row) + sum(map(program.size, program.inputs))
    return Staged(shared, entries, each)


def in_two_steps(program: Program, fixed: int) -> tuple[Program, Program]:
    """All that needs only the first `fixed` inputs, and a program of its results and the rest."""
    given, others = program.inputs[:fixed], program.inputs[fixed:]
    later = program.descendants(others)
    once = tuple(s for s in program.eqns if later.isdisjoint(s.outputs) and not s.has_effects)
    stored = {*program.constants, *given}.union(*(s.outputs for s in once if s.name not in _FREE))
    each = program.without(stored).pruned()
    crossing = [var for var in each.used() if var in stored]
    first = program.replace(eqns=once, inputs=given).yielding(crossing)
    return first, each.replace(inputs=(*crossing, *others), constants={})


def _with_row_operand_first(per_row: frozenset[Var], program: Program, eqn: Equation) -> Equation:
    """Rewrite `matrix @ value` as `(value.T @ matrix.T).T`, in which `vmap` puts rows first."""
    if eqn.name != "dot_general" or eqn.inputs[0] in per_row:
        return eqn
    contracting, batch = eqn.params["dimension_numbers"]
    precision = eqn.params["precision"]
    free = len(program.shape(eqn.inputs[1])) - len(contracting[1]) - len(batch[1])
    ndim, start = len(program.shape(eqn.outputs[0])), len(batch[1])
    swapped = {
        "dimension_numbers": (contracting[::-1], batch[::-1]),
        "precision": precision[::-1] if isinstance(precision, tuple) else precision,
    }

    def run(*operands: Array) -> list[Array]:
        (result,) = eqn.run(*operands, **swapped)
        return [jnp.moveaxis(result, range(start, start + free), range(ndim - free, ndim))]

    return eqn.replace(inputs=eqn.inputs[::-1], run=run)
