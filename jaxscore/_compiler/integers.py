"""Let a function index with its integers, and yet do arithmetic on them that does not wrap round.

Giving it floats would stop it indexing, and would round a difference of two timestamps. So its
integer arithmetic is repeated in floats, which take over only where the integers have overflowed.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, PyTree

from .primitives import CALLS, CHECKPOINTS, MOVES
from .program import Program, Slot, Step, execute, trace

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
    """`fn(given)`. With `booleans`, those that it only counts with are given as 0 and 1."""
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
        # A fault of the function itself comes up again when it is called.
        with contextlib.suppress(Exception), refusing_float_indices():
            return trace(call, *shapes, inline=CALLS | CHECKPOINTS)

    types = _safest_types(traced, tuple(leaves[i].dtype for i in places))
    pairs = zip((leaves[i] for i in places), types, strict=True)
    arrays = [leaf if leaf.dtype == kind else leaf.astype(kind) for leaf, kind in pairs]
    if not (program := traced(types)):
        return call(*arrays)
    # An unsigned integer may be too large for the signed type of its width.
    signed = {
        slot: (jnp.asarray(leaves[i], float), jnp.any(array < 0))
        for slot, i, array in zip(program.inputs, places, arrays, strict=True)
        if _kind(leaves[i]) + _kind(array) == "ui" and leaves[i].dtype.itemsize >= 4
    }
    repeated = _steps_to_repeat(program, set(signed))
    return _run(program, repeated, arrays, signed) if repeated else call(*arrays)


@contextlib.contextmanager
def refusing_float_indices() -> Iterator[None]:
    """Given floats, `one_hot` only warns that it will refuse them one day."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=DeprecationWarning, module=r"jax\.")
        yield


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


def _overflows_out_of_sight(program: Program, source: Slot) -> bool:
    """Whether a product is made in the body of a step, or handed to one, where `_run` is blind."""
    reached = _integers_from(program, [source])
    products = (s for s in program.steps if s.name in _GROWING and reached & {*s.inputs})
    grown = _integers_from(program, [step.outputs[0] for step in products])
    return any(
        grown & {*step.inputs} or _makes(body, _GROWING, jnp.integer)
        for step in program.steps
        if reached & {*step.inputs}
        for body in step.subprograms()
    )


def _makes(program: Program, names: set[str], kind: DTypeLike) -> bool:
    """Whether one of these primitives works on that type alone, at any depth."""
    return any(
        (step.name in names and all(program.has_kind(slot, kind) for slot in step.inputs))
        or any(_makes(body, names, kind) for body in step.subprograms())
        for step in program.steps
    )


def _integers_from(program: Program, sources: Sequence[Slot]) -> set[Slot]:
    reached = {slot for slot in sources if program.has_kind(slot, jnp.integer)}
    for step in program.steps:
        if not reached.isdisjoint(step.inputs):
            reached.update(slot for slot in step.outputs if program.has_kind(slot, jnp.integer))
    return reached


def quantities(step: Step) -> tuple[Slot, ...]:
    """The operands of a step, less those that only say where to read or write."""
    if step.name in ("gather", "dynamic_slice", "dynamic_update_slice"):
        return step.inputs[: 1 + (step.name == "dynamic_update_slice")]
    if step.name.startswith("scatter"):
        return step.inputs[::2]
    return step.inputs[step.name in ("select_n", "cond") :]


def _steps_to_repeat(program: Program, doubtful: set[Slot]) -> set[Step]:
    """Those that may wrap or pass on what did. There are none if it all ends in indices."""
    reached, steps, matters = _integers_from(program, program.inputs), set(), False
    for step in program.steps:
        is_whole = bool(step.outputs) and step.outputs[0] in reached
        follows = not doubtful.isdisjoint(quantities(step))
        if is_whole and (step.name in _WRAPPING or (follows and step.name in _CARRYING)):
            doubtful.update(step.outputs)
            steps.add(step)
        elif follows and step.name in {*_COMPARISONS, "convert_element_type", "dot_general", "pow"}:
            matters = True
            steps.add(step)
    return steps if matters else set()


def _run(
    program: Program,
    repeated: set[Step],
    arrays: Sequence[Array],
    doubts: dict[Slot, tuple[Array, Array]],
) -> Array:
    """`doubts` has the value in floats of a slot that may have wrapped, and whether it has."""
    values, real = program.initial_values(*arrays), jnp.result_type(float)
    for step in program.steps:
        execute(step, values)
        if step not in repeated:
            continue
        operands = {
            s: doubts[s][0] if s in doubts else jnp.asarray(values[s], real)
            for s in quantities(step)
        }
        # These primitives name the type of their result.
        typed = dict.fromkeys({"new_dtype", "preferred_element_type"} & {*step.params}, real)
        results = step.run(*(operands.get(slot, values[slot]) for slot in step.inputs), **typed)
        flags = (doubts[slot][1] for slot in operands if slot in doubts)
        flag = functools.reduce(jnp.logical_or, flags, jnp.bool_(False))
        for slot, result in zip(step.outputs, results, strict=True):
            exact = values[slot]
            if not program.has_kind(slot, jnp.integer):
                values[slot] = jnp.where(flag, result.astype(exact.dtype), exact)
                continue
            result = jnp.trunc(result) if step.name == "div" else result
            # Wrapping moves a value by the type's whole range, and rounding by far less.
            gap = jnp.abs(result - exact.astype(real))
            wrapped = flag | jnp.any(gap > jnp.iinfo(exact.dtype).max / 2)
            doubts[slot] = jnp.where(wrapped, result, exact.astype(real)), wrapped
    return values[program.outputs[0]]
