"""Let a function index with its integers, and yet do arithmetic on them that does not wrap round.

Giving it floats would stop it indexing, and would round a difference of two timestamps. So its
integer arithmetic is repeated in floats, which take over only where the integers have overflowed.
"""

import functools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, PyTree

from .dtypes import trace_if_accepted
from .primitives import INLINED, MOVES
from .program import Equation, Program, Var, execute

_GROWING = {"cumprod", "dot_general", "integer_pow", "mul", "reduce_prod", "square"}
_WRAPPING = _GROWING | {"add", "cumsum", "neg", "reduce_sum", "sub"}
_CARRYING = MOVES | {
    *["abs", "clamp", "convert_element_type", "copy", "div", "max", "min", "reduce_max"],
    *["reduce_min", "select_n", "sign", "stop_gradient"],
}
_COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
# Their results depend on the width of the type.
_ON_BITS = {"bitcast_convert_type", "clz", "not", "population_count", "shift_left"}


def without_wrapping(fn: Callable[[PyTree], Array], given: PyTree, booleans: bool = True) -> Array:
    """`fn(given)`, with no overflow in its arithmetic on the integers among `given`.

    With `booleans`, those that it only counts with are given as 0 and 1.
    """
    leaves, tree = jax.tree.flatten(given)
    kinds = "biu" if booleans else "iu"
    places = [i for i, a in enumerate(leaves) if _kind(a) in kinds]
    if not places:
        return fn(given)

    def call(*arrays: Array) -> Array:
        replaced = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
        return fn(tree.unflatten(replaced.values()))

    @functools.cache
    def traced(types: tuple[DTypeLike, ...]) -> Program | None:
        shapes = map(jax.ShapeDtypeStruct, (leaves[i].shape for i in places), types)
        return trace_if_accepted(call, *shapes, inline=INLINED)

    types = _safest_types(traced, tuple(leaves[i].dtype for i in places))
    pairs = zip((leaves[i] for i in places), types, strict=True)
    arrays = [leaf if leaf.dtype == kind else leaf.astype(kind) for leaf, kind in pairs]
    if not (program := traced(types)):
        return call(*arrays)
    # An unsigned integer may be too large for the signed type of its width.
    signed = {
        var: (jnp.asarray(leaves[i], float), jnp.any(array < 0))
        for var, i, array in zip(program.inputs, places, arrays, strict=True)
        if _kind(leaves[i]) + _kind(array) == "ui" and leaves[i].dtype.itemsize >= 4
    }
    repeated = _eqns_to_repeat(program, set(signed))
    return _run(program, repeated, arrays, signed) if repeated else call(*arrays)


def multiplies_integers(program: Program) -> bool:
    return _makes(program, _GROWING, jnp.integer)


def _kind(leaf: object) -> str:
    return getattr(leaf.dtype, "kind", "?") if eqx.is_array(leaf) else "?"  # pyright: ignore


def _safest_types(
    traced: Callable[[tuple[DTypeLike, ...]], Program | None], types: tuple[DTypeLike, ...]
) -> tuple[DTypeLike, ...]:
    """Signed types of 32 bits or more, and floats for what is multiplied in a loop or a branch."""

    def changed(place: int, kind: DTypeLike) -> tuple[DTypeLike, ...]:
        return (*types[:place], jnp.dtype(kind), *types[place + 1 :])

    real, stored = jnp.result_type(float), traced(types)
    for place, kind in enumerate(jnp.dtype(kind) for kind in types):
        wide = f"i{max(kind.itemsize, 4)}"
        if kind.kind == "b":
            # To JAX a sum of booleans is `or`. A function that takes floats does not mean that.
            widens = not stored or _makes(stored, {"or", "dot_general"}, kind)
            widens = widens and traced(changed(place, real))
        else:
            subtracts = kind.kind == "u" and stored and _makes(stored, {"sub", "neg"}, kind)
            widens = kind.itemsize < 4 or subtracts
            widens = widens and not (stored and _makes(stored, _ON_BITS, kind))
        if widens and (not stored or traced(changed(place, wide))):
            types = changed(place, wide)
        if (program := traced(types)) and _overflows_out_of_sight(program, program.inputs[place]):
            types = changed(place, real) if traced(changed(place, real)) else types
    return types


def _overflows_out_of_sight(program: Program, source: Var) -> bool:
    """Whether a product is made in a loop or a branch, or handed to one, where `_run` is blind."""
    reached = _integers_from(program, [source])
    products = (s for s in program.eqns if s.name in _GROWING and reached & {*s.inputs})
    grown = _integers_from(program, [eqn.outputs[0] for eqn in products])
    return any(
        grown & {*eqn.inputs} or multiplies_integers(body)
        for eqn in program.eqns
        if reached & {*eqn.inputs}
        for body in eqn.subprograms()
    )


def _makes(program: Program, names: set[str], kind: DTypeLike) -> bool:
    """Whether one of these primitives works on that type alone, at any depth."""
    return any(
        (eqn.name in names and all(program.has_kind(var, kind) for var in eqn.inputs))
        or any(_makes(body, names, kind) for body in eqn.subprograms())
        for eqn in program.eqns
    )


def _integers_from(program: Program, sources: Sequence[Var]) -> set[Var]:
    reached = {var for var in sources if program.has_kind(var, jnp.integer)}
    for eqn in program.eqns:
        if not reached.isdisjoint(eqn.inputs):
            reached.update(var for var in eqn.outputs if program.has_kind(var, jnp.integer))
    return reached


def _eqns_to_repeat(program: Program, suspects: set[Var]) -> set[Equation]:
    """The equations that may wrap or pass on what did, or none if it all ends in indices."""
    reached, eqns, matters = _integers_from(program, program.inputs), set(), False
    for eqn in program.eqns:
        is_whole = bool(eqn.outputs) and eqn.outputs[0] in reached
        follows = not suspects.isdisjoint(eqn.quantities)
        if is_whole and (eqn.name in _WRAPPING or (follows and eqn.name in _CARRYING)):
            suspects.update(eqn.outputs)
            eqns.add(eqn)
        elif follows and eqn.name in {*_COMPARISONS, "convert_element_type", "dot_general", "pow"}:
            matters = True
            eqns.add(eqn)
    return eqns if matters else set()


def _run(
    program: Program,
    repeated: set[Equation],
    arrays: Sequence[Array],
    shadows: dict[Var, tuple[Array, Array]],
) -> Array:
    """Run `program`, with the equations `repeated` run in floats as well.

    `shadows` has the value in floats of each variable that may have wrapped, and whether it has.
    """
    values, real = program.initial_values(*arrays), jnp.result_type(float)
    for eqn in program.eqns:
        execute(eqn, values)
        if eqn not in repeated:
            continue
        operands = {
            s: shadows[s][0] if s in shadows else jnp.asarray(values[s], real)
            for s in eqn.quantities
        }
        # These primitives name the type of their result.
        typed = dict.fromkeys({"new_dtype", "preferred_element_type"} & {*eqn.params}, real)
        results = eqn.run(*(operands.get(var, values[var]) for var in eqn.inputs), **typed)
        flags = (shadows[var][1] for var in operands if var in shadows)
        flag = functools.reduce(jnp.logical_or, flags, jnp.bool_(False))
        for var, result in zip(eqn.outputs, results, strict=True):
            exact = values[var]
            if not program.has_kind(var, jnp.integer):
                values[var] = jnp.where(flag, result.astype(exact.dtype), exact)
                continue
            result = jnp.trunc(result) if eqn.name == "div" else result
            # Wrapping moves a value by the type's whole range, and rounding by far less.
            gap = jnp.abs(result - exact.astype(real))
            wrapped = flag | jnp.any(gap > jnp.iinfo(exact.dtype).max / 2)
            shadows[var] = jnp.where(wrapped, result, exact.astype(real)), wrapped
    return values[program.outputs[0]]
