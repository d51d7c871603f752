"""What a model's equations reveal about it: where it may break, how flexible it is, what it indexes."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .primitives import EXTREMES, LINEAR, PIECEWISE_LINEAR, PRODUCTS, SMOOTH
from .program import Equation, Program, Var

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


def _eqns_from(program: Program, *groups: Sequence[Var]) -> Iterator[tuple[Program, Equation]]:
    """The equations that depend on something in every group, and all the equations inside those."""
    reached = [program.descendants(group) for group in groups]
    for eqn in program.eqns:
        if not any(variables.isdisjoint(eqn.inputs) for variables in reached):
            yield program, eqn
            for inner in eqn.subprograms():
                yield from _eqns_from(inner, inner.inputs)


def possible_breaks(program: Program, x: Var) -> list[str]:
    """What in the program could make it less than smooth in x. Softplus has such equations too."""
    names = {eqn.name for _, eqn in _eqns_from(program, [x])} - SMOOTH
    found = [words for words, primitives in _BREAKS.items() if names & {*primitives.split()}]
    unknown = ", ".join(sorted(names.difference(*map(str.split, _BREAKS.values()))))
    return [*found, f"a kink inside the step {unknown}"] if unknown else found


def has_pieces(program: Program, sources: Sequence[Var]) -> bool:
    """Whether it branches on `sources`, outside any function that brings its own derivative."""
    reached = program.descendants(sources)
    return any(
        eqn.name in _PIECES or any(has_pieces(body, body.inputs) for body in eqn.subprograms())
        for eqn in program.eqns
        if not (eqn.has_custom_derivative or reached.isdisjoint(eqn.inputs))
    )


def nonlinear_units(program: Program, *groups: Sequence[Var]) -> int:
    """The size of the largest nonlinear function of something in every group."""
    sizes = (
        # An opaque equation may hold a whole network, of which only the weights show.
        sum(map(owner.size, eqn.outputs + (eqn.inputs if eqn.opaque else ())))
        for owner, eqn in _eqns_from(program, *groups)
        if eqn.name not in _POLYNOMIAL
    )
    return max(sizes, default=0)


def width_broadcast_to(program: Program, x: Var, params: Sequence[Var]) -> int:
    """How many entries come of subtracting parameters from x."""
    from_x, from_params = program.descendants([x]), program.descendants(params)
    widths = (
        program.size(eqn.outputs[0])
        for eqn in program.eqns
        if eqn.name == "sub"
        and any(var in from_x and var not in from_params for var in eqn.inputs)
        and any(var in from_params and var not in from_x for var in eqn.inputs)
    )
    return max(widths, default=0)


def unchecked_lookups(program: Program) -> list[Equation]:
    """The equations that clamp an index, where NumPy would raise an error."""
    promised = jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return [
        eqn
        for eqn in program.eqns
        if (eqn.name == "gather" and eqn.params["mode"] == promised and program.size(eqn.inputs[1]))
        or (eqn.name == "dynamic_slice" and len(eqn.inputs) > 1)
    ]


def overshoot(program: Program, lookups: Sequence[Equation], *args: Array) -> Int[Array, "steps 3"]:
    """For each lookup: how far an index lies out of range, that index, and its axis's length."""
    variables = tuple(var for eqn in lookups for var in eqn.inputs[1:])
    values = dict(zip(variables, program.yielding(variables)(*args), strict=True))
    found = []
    for eqn in lookups:
        lengths = np.array(program.shape(eqn.inputs[0]))
        if eqn.name == "gather":
            axes = list(eqn.params["dimension_numbers"].start_index_map)
            starts = jnp.reshape(values[eqn.inputs[1]], (-1, len(axes)))
        else:
            axes, starts = slice(None), jnp.stack([values[var] for var in eqn.inputs[1:]])[None]
        starts, last = starts.astype(jnp.int32), (lengths - eqn.params["slice_sizes"])[axes]
        excess = jnp.maximum(starts - last, -starts)
        table = jnp.stack(jnp.broadcast_arrays(excess, starts, lengths[axes]), -1).reshape(-1, 3)
        found.append(table[jnp.argmax(table[:, 0])])
    return jnp.stack(found)
