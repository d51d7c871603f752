"""Find the types in which a model takes a point, by tracing it on each in turn.

Floats come first, because their arithmetic neither wraps round, as that of small integers does, nor
turns sums into "or". A model that does logic needs booleans, and one that indexes needs integers.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, DTypeLike, PyTree

from .._core.settings import at_least_single
from .primitives import CALLS
from .program import Equation, Program, trace
from .rewrites.manual_axes import rebuilt

# What JAX, and the libraries on it, raise for an array of the wrong type.
REFUSALS = (TypeError, ValueError, IndexError, OverflowError, AssertionError, Warning)
_Point = TypeVar("_Point")
_HALVES = (jnp.bfloat16, jnp.float16)


class Candidates(NamedTuple):
    """The types that one leaf of a point may be given in, in order of preference."""

    for_arithmetic: DTypeLike
    for_logic: DTypeLike
    for_indexing: DTypeLike


def trace_if_accepted(
    fn: Callable[..., PyTree], *args: PyTree, inline: frozenset[str] = CALLS
) -> Program | None:
    """Trace `fn`, or return None if it refuses these types.

    A fault of the function itself may look the same, and comes up again when it is called.
    """
    try:
        return trace(fn, *args, inline=inline)
    except REFUSALS:
        return None


def accepted_types(
    fn: Callable[[PyTree], ArrayLike], x: PyTree, candidates: Sequence[Candidates]
) -> tuple[Sequence[DTypeLike], Program | None]:
    """For each leaf of `x`, the first of its candidates that `fn` accepts; and `fn` traced so.

    If it accepts none, there is no program.
    """
    leaves, tree = jax.tree.flatten(x)

    @functools.cache
    def traced(types: tuple[DTypeLike, ...], weak: bool = False) -> Program | None:
        # Integers have no precision of their own, so as floats they take that of the parameters.
        shapes = (
            jax.ShapeDtypeStruct(a.shape, t, weak_type=weak or _is_float(t) > _is_float(a.dtype))
            for a, t in zip(leaves, types, strict=True)
        )
        return trace_if_accepted(fn, tree.unflatten(shapes))

    floats, logical, whole = zip(*candidates, strict=True)
    if floats != whole and (program := traced(whole, weak=True)):
        # Given floats, `one_hot` warns and does not refuse. A weak operand has not been cast.
        uncast = {var for var in program.one_hots if program.types[var].weak_type}
        pinned = (not uncast.isdisjoint(program.descendants([var])) for var in program.inputs)
        pairs = zip(candidates, pinned, strict=True)
        floats, logical, _ = zip(*([c.for_indexing] * 3 if p else c for c, p in pairs), strict=True)

    types = next(filter(traced, (floats, logical, whole)), logical)
    if types != floats:  # One leaf's need must not be forced on the others.
        for wanted, place in itertools.product((logical, floats), range(len(types))):
            relaxed = (*types[:place], wanted[place], *types[place + 1 :])
            types = relaxed if traced(relaxed) else types
    return types, traced(types)


def widened(fn: Callable[..., Array], x: _Point) -> tuple[Callable[..., Array], _Point]:
    """A model and its point, in float32 if the point is in half precision."""
    if not (halves := [leaf.dtype for leaf in jax.tree.leaves(x) if leaf.dtype in _HALVES]):
        return fn, x

    def of_wide(y: PyTree, **scales: Array) -> Array:
        def call(y: PyTree, scales: dict[str, Array]) -> Array:
            return fn(y, **scales)

        # A convolution, for one, refuses a point that is wider than its kernel.
        narrow = x, dict.fromkeys(scales, jax.ShapeDtypeStruct((), halves[0]))
        if trace_if_accepted(call, y, scales) or not (program := trace_if_accepted(call, *narrow)):
            return call(y, scales)
        return at_least_single(program.rewritten(_in_single)(*jax.tree.leaves((y, scales)))[0])

    return of_wide, jax.tree.map(at_least_single, x)


def _in_single(program: Program, eqn: Equation) -> Equation:
    """Rewrite an equation to compute in float32, unless its bits or a hidden body forbid that."""
    if (wide := rebuilt(program, eqn, _in_single, lambda a, *_: at_least_single(a))) is not eqn:
        return wide
    if eqn.opaque or any(eqn.subprograms()) or eqn.name == "bitcast_convert_type":
        types = [each.dtype for each in program.types_of(eqn.inputs)]
        return eqn.replace(run=lambda *operands: eqn.run(*map(jnp.asarray, operands, types)))
    halves = [k for k, v in eqn.params.items() if isinstance(v, jnp.dtype) and v in _HALVES]
    run = functools.partial(eqn.run, **dict.fromkeys(halves, jnp.dtype("float32")))
    return eqn.replace(run=lambda *operands: run(*map(at_least_single, operands)))


def refuse_inverted_integers(program: Program) -> None:
    """Raise an error if a model that needs integers applies `~` to them, as if to booleans."""
    inverted = (eqn.inputs[0] for eqn in program.eqns if eqn.name == "not")
    if any(var in program.varying and program.has_kind(var, jnp.integer) for var in inverted):
        raise TypeError(
            "The model is given its point as integers, but inverts it with `~`, which turns an "
            "integer 0 into −1. Write `1 - x`; or store booleans, and index with `x.astype(int)`."
        )


def _is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)
