"""What a model's equations reveal: where it may break, and how it uses its inputs and its bits."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from .primitives import EXTREMES, PIECEWISE_LINEAR, SMOOTH
from .program import Program, Var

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


def _operations_on(program: Program, sources: Sequence[Var]) -> set[str]:
    """The names of the equations that depend on `sources`, and of all those inside them."""
    reached = program.descendants(sources)
    dependent = tuple(eqn for eqn in program.eqns if not reached.isdisjoint(eqn.inputs))
    names = {eqn.name for eqn in dependent}
    bodies = (body for eqn in dependent for body in eqn.subprograms())
    return names.union(*(_operations_on(body, body.inputs) for body in bodies))


def possible_breaks(program: Program, x: Var) -> list[str]:
    """What in the program could make it less than smooth in x. Softplus has such equations too."""
    names = _operations_on(program, [x]) - SMOOTH
    found = [words for words, primitives in _BREAKS.items() if names & {*primitives.split()}]
    unknown = ", ".join(sorted(names.difference(*map(str.split, _BREAKS.values()))))
    return [*found, f"a kink inside the operation {unknown}"] if unknown else found


def has_pieces(program: Program, sources: Sequence[Var]) -> bool:
    """Whether it branches on `sources`, outside any function that brings its own derivative."""
    reached = program.descendants(sources)
    return any(
        eqn.name in _PIECES or any(has_pieces(body, body.inputs) for body in eqn.subprograms())
        for eqn in program.eqns
        if not (eqn.has_custom_derivative or reached.isdisjoint(eqn.inputs))
    )


def has_sinusoids(program: Program, sources: Sequence[Var]) -> bool:
    """Whether it takes a sine or a cosine of `sources`, and so may be periodic in them."""
    return not _operations_on(program, sources).isdisjoint({"sin", "cos"})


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


def may_be_minus_infinity(program: Program) -> bool:
    """Whether it has a branch of −inf, as a log-density does outside its support."""
    cases = (var for eqn in program.eqns if eqn.name == "select_n" for var in eqn.inputs[1:])
    return any(np.isneginf(program.uniform_value(var) or 0) for var in cases)


def computes_with(program: Program, source: Var, mask_rank: int = 0) -> bool:
    """Whether `source` reaches the result as a number: not as an index, a condition or a key.

    If it is a mask, with `mask_rank` axes, products with it do not count either.
    """
    return any(_carried(program, {source}, {*("mul", "dot_general")[:mask_rank]}))


def _carried(program: Program, sources: set[Var], stops: set[str]) -> list[bool]:
    """Which outputs the sources reach as numbers, without passing a primitive in `stops`."""
    reached = set(sources)
    for eqn in program.eqns:
        if eqn.name in stops or reached.isdisjoint(eqn.quantities):
            continue
        bodies = [] if eqn.name.startswith("scatter") else list(eqn.subprograms())
        outputs = [] if bodies else list(eqn.outputs)
        for body in bodies:
            # A body's inputs are the last of its equation's operands.
            pairs = zip(body.inputs[::-1], eqn.inputs[::-1], strict=False)
            found = _carried(body, {inner for inner, outer in pairs if outer in reached}, stops)
            outputs += [var for var, flag in zip(eqn.outputs, found, strict=False) if flag]
        reached.update(var for var in outputs if program.has_kind(var, jnp.number))
    return [var in reached for var in program.outputs]
