"""What a model's steps reveal about it: where it may break, how flexible it is, what it indexes."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .primitives import EXTREMES, LINEAR, PIECEWISE_LINEAR, PRODUCTS, SMOOTH
from .program import Program, Slot, Step

# How a user would have written the primitives at which a function or its derivatives can jump.
_BREAKS = {
    "`relu`, `maximum`, `minimum` or `clip`": "max min clamp",
    "`abs`": "abs",
    "`where`, as in ELU, leaky ReLU or a Huber loss": "lt le gt ge",
    "`max`, `sort` or max pooling": "reduce_max reduce_min reduce_window_max reduce_window_min "
    "argmax argmin cummax cummin sort top_k",
    "`sign`, `round` or `%`": "sign floor ceil round rem atan2",
    "a root, a norm or a fractional power": "sqrt cbrt pow acos asin svd eigh",
}
_PIECES = PIECEWISE_LINEAR | EXTREMES | {"cond", "sign", "sort"}
_POLYNOMIAL = LINEAR | PRODUCTS | {"div", "integer_pow", "select_n", "square"}


def _steps_from(program: Program, *groups: Sequence[Slot]) -> Iterator[tuple[Program, Step]]:
    """The steps that depend on something in every group, and all the steps inside those."""
    reached = [program.descendants(group) for group in groups]
    for step in program.steps:
        if not any(slots.isdisjoint(step.inputs) for slots in reached):
            yield program, step
            for inner in step.subprograms():
                yield from _steps_from(inner, inner.inputs)


def possible_breaks(program: Program, x: Slot) -> list[str]:
    """What in the program could make it less than smooth in x. Softplus has such steps too."""
    names = {step.name for _, step in _steps_from(program, [x])} - SMOOTH
    found = [words for words, primitives in _BREAKS.items() if names & {*primitives.split()}]
    unknown = ", ".join(sorted(names.difference(*map(str.split, _BREAKS.values()))))
    return [*found, f"a kink inside the step {unknown}"] if unknown else found


def has_pieces(program: Program, sources: Sequence[Slot]) -> bool:
    """Whether it branches on `sources`, outside any function that brings its own derivative."""
    reached = program.descendants(sources)
    return any(
        step.name in _PIECES or any(has_pieces(body, body.inputs) for body in step.subprograms())
        for step in program.steps
        if not (step.has_custom_derivative or reached.isdisjoint(step.inputs))
    )


def curved_units(program: Program, *groups: Sequence[Slot]) -> int:
    """The size of the largest curved function of something in every group."""
    sizes = (
        # A sealed step may hold a whole network, of which only the weights show.
        sum(map(owner.size, step.outputs + (step.inputs if step.sealed else ())))
        for owner, step in _steps_from(program, *groups)
        if step.name not in _POLYNOMIAL
    )
    return max(sizes, default=0)


def width_broadcast_to(program: Program, x: Slot, params: Sequence[Slot]) -> int:
    """How many entries come of subtracting parameters from x."""
    from_x, from_params = program.descendants([x]), program.descendants(params)
    widths = (
        program.size(step.outputs[0])
        for step in program.steps
        if step.name == "sub"
        and any(slot in from_x and slot not in from_params for slot in step.inputs)
        and any(slot in from_params and slot not in from_x for slot in step.inputs)
    )
    return max(widths, default=0)


def unchecked_lookups(program: Program) -> list[Step]:
    """The steps that clamp an index, where NumPy would raise an error."""
    promised = jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return [
        step
        for step in program.steps
        if (
            step.name == "gather"
            and step.params["mode"] == promised
            and program.size(step.inputs[1])
        )
        or (step.name == "dynamic_slice" and len(step.inputs) > 1)
    ]


def overshoot(program: Program, lookups: Sequence[Step], *args: Array) -> Int[Array, "steps 3"]:
    """For each lookup: how far an index lies out of range, that index, and its axis's length."""
    slots = tuple(slot for step in lookups for slot in step.inputs[1:])
    values = dict(zip(slots, program.yielding(slots)(*args), strict=True))
    found = []
    for step in lookups:
        lengths = np.array(program.shape(step.inputs[0]))
        if step.name == "gather":
            axes = list(step.params["dimension_numbers"].start_index_map)
            starts = jnp.reshape(values[step.inputs[1]], (-1, len(axes)))
        else:
            axes, starts = slice(None), jnp.stack([values[slot] for slot in step.inputs[1:]])[None]
        starts, last = starts.astype(jnp.int32), (lengths - step.params["slice_sizes"])[axes]
        excess = jnp.maximum(starts - last, -starts)
        table = jnp.stack(jnp.broadcast_arrays(excess, starts, lengths[axes]), -1).reshape(-1, 3)
        found.append(table[jnp.argmax(table[:, 0])])
    return jnp.stack(found)
