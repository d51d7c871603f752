"""Where a model indexes an array. JAX clamps an index past the end, and wraps a negative one."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ..dtypes import trace_if_accepted
from ..primitives import CUSTOM_JVP, INLINED
from ..program import Equation, Program, Var, closed_over, varying_like
from ..rewrites.loops import unrolled_if_short, vectorised_if_parallel
from .bounds import Bounds, find_bounds, wraps

_MODES = jax.lax.GatherScatterMode
# A float that is read out of range is moved by this much, which no symmetry of a model undoes.
_SHIFT = math.pi / 4


class Lookups:
    """The equations of a program that may clamp an index, and those that may `wrap` one.

    `given` bounds the first input. An index that is provably in range does not count. The
    gradient in the `smooth` inputs counts too, where a custom derivative hides a lookup.
    """

    def __init__(self, program: Program, given: Bounds | None = None, smooth: Sequence[Var] = ()):
        self._inputs = program.inputs
        if any(eqn.name in INLINED for eqn in program.eqns):
            program = program.retraced(INLINED)
        bodies = (b for eqn in program.eqns if eqn.name == CUSTOM_JVP for b in eqn.subprograms())
        if smooth and any(map(_clamping, bodies)):
            program = _with_gradient(program, [*map(self._inputs.index, smooth)]) or program
        flat = program.rewritten(vectorised_if_parallel, unrolled_if_short)
        self._program = program = program if flat is program else flat.retraced()
        clamping = _clamping(program)
        eqns = [eqn for eqn in program.eqns if eqn in clamping or wraps(program, eqn)]
        bounds = find_bounds(program, {program.inputs[0]: given} if given else {}) if eqns else {}
        self._doubts = {eqn: list(_doubtful(program, eqn, bounds)) for eqn in eqns}
        self._eqns = [eqn for eqn in eqns if self._doubts[eqn]]
        self.wrap = [eqn.name == "select_n" for eqn in self._eqns]

    @property
    def may_clamp(self) -> bool:
        return not all(self.wrap)

    def __len__(self) -> int:
        return len(self._eqns)

    def depend_on(self, sources: Sequence[Var]) -> bool:
        """Whether any index may change with these inputs."""
        own = (self._program.inputs[self._inputs.index(var)] for var in sources)
        reached = self._program.descendants(own)
        return any(not reached.isdisjoint(eqn.inputs[1:]) for eqn in self._eqns)

    def overshoot(self, *args: Array) -> Int[Array, "lookups 4"]:
        """For each: how far an index is out, that index, its axis's length, and the greatest."""
        indices = tuple(var for eqn in self._eqns for var in eqn.inputs[1:])
        values = dict(zip(indices, self._program.yielding(indices)(*args), strict=True))
        found = []
        for eqn in self._eqns:
            starts, lengths, last = _ranges(
                self._program, eqn, *(values[s] for s in eqn.inputs[1:])
            )
            excess = jnp.maximum(starts - last, -starts)
            table = jnp.stack(jnp.broadcast_arrays(excess, starts, lengths, starts.max()), -1)
            found.append(table.reshape(-1, 4)[jnp.argmax(excess)])
        return jnp.stack(found)

    def disturbed(self, number: Array, *args: Array) -> Array:
        """The program's value, if that lookup gave something else wherever its index is out."""
        chosen = {eqn: number == i for i, eqn in enumerate(self._eqns)}
        return disturbed(self._program, chosen)(*args)[0]

    def are_misread(self, *args: Array) -> Bool[Array, ""] | bool:
        """Whether the program's value depends on an entry that is read beyond an array's ends."""
        program, clamping = self._program, [s for s in self._eqns if s.name != "select_n"]
        if not clamping or any(eqn.has_effects for eqn in program.eqns):
            return False
        indices, limits = zip(*(pair for s in clamping for pair in self._doubts[s]), strict=True)
        pairs = zip(program.yielding(indices)(*args), limits, strict=True)
        is_out = functools.reduce(jnp.logical_or, (jnp.any((a < 0) | (a > n)) for a, n in pairs))
        operands = jax.lax.stop_gradient([*closed_over(program), *args])

        def value(is_chosen: Array) -> Array:
            changed = disturbed(program, dict.fromkeys(clamping, is_chosen))
            return changed.with_constants_as_inputs()(*operands)[0]

        def compare(flags: tuple[Array, Array]) -> tuple[Array, Array]:
            before, after = jax.vmap(value)(jnp.stack([~flags[0], flags[0]]))
            return ~flags[0], (before != after) & ~jnp.isnan(before)

        # The model may mask what it has read. Unlike a `cond`, this is skipped under `vmap` too.
        is_out = varying_like(is_out, *operands)
        return jax.lax.while_loop(lambda flags: flags[0], compare, (is_out, is_out))[1]


def disturbed(program: Program, chosen: Mapping[Equation, Array] | None = None) -> Program:
    """The program, whose `chosen` lookups, or else all, give something else at a clamped index."""

    def run(eqn: Equation, is_chosen: Array | bool, *operands: Array) -> list[Array]:
        (value,) = eqn.run(*operands)
        if eqn.name == "select_n":
            return [jnp.where(is_chosen & operands[0], 0, value)]
        if eqn.name == "gather":
            ones, fill = jnp.ones(operands[0].shape, bool), _MODES.FILL_OR_DROP
            is_out = ~eqn.run(ones, operands[1], mode=fill, fill_value=False)[0]
        else:
            starts, _, last = _ranges(program, eqn, *operands[1:])
            is_out = jnp.any((starts < 0) | (starts > last))
        shift = _SHIFT if program.has_kind(eqn.outputs[0], jnp.inexact) else 1
        other = ~value if value.dtype == bool else value + shift
        return [jnp.where(is_chosen & is_out, other, value)]

    flags = chosen or dict.fromkeys(_clamping(program), True)
    runs = {eqn: functools.partial(run, eqn, flag) for eqn, flag in flags.items()}
    return program.rewritten(lambda _, s: s.replace(run=runs[s]) if s in runs else s)


def _with_gradient(program: Program, places: Sequence[int]) -> Program | None:
    """Its value, plus a function of its gradient in which no two entries' changes cancel."""

    def both(*args: Array) -> Array:
        value, grads = jax.value_and_grad(lambda *a: program(*a)[0], tuple(places))(*args)
        return value + sum(jnp.sum(jnp.sin(jnp.cumsum(grad))) for grad in grads)

    return trace_if_accepted(both, *program.types_of(program.inputs))


def _ranges(
    program: Program, eqn: Equation, *indices: Array
) -> tuple[Array, Array | np.ndarray, Array | np.ndarray]:
    """The indices with a column for each axis, the axes' lengths, and the last valid ones."""
    if eqn.name == "select_n":
        given, wrapped = (jnp.asarray(each, jnp.int32).reshape(-1, 1) for each in indices)
        return given, wrapped - given, given
    lengths, last = _limits(program, eqn)
    return jnp.stack(indices, -1).reshape(-1, len(last)).astype(jnp.int32), lengths, last


def _limits(program: Program, eqn: Equation) -> tuple[np.ndarray, np.ndarray]:
    """The length of each axis that is indexed, and its last valid index."""
    lengths, numbers = np.array(program.shape(eqn.inputs[0])), eqn.params.get("dimension_numbers")
    axes = list(numbers.start_index_map) if numbers else slice(None)
    return lengths[axes], (lengths - eqn.params["slice_sizes"])[axes]


def _doubtful(
    program: Program, eqn: Equation, bounds: Mapping[Var, Bounds]
) -> Iterator[tuple[Var, np.ndarray]]:
    """Each array of indices that may be out of range, with its last valid ones."""
    if eqn.name == "select_n":
        indices, last = eqn.inputs[1:2], np.array([np.inf])
    else:
        indices, (_, last) = eqn.inputs[1:], _limits(program, eqn)
        joining, axis = program.makers.get(indices[0]), len(program.shape(indices[0])) - 1
        if joining and joining.name == "concatenate" and joining.params["dimension"] == axis:
            indices = joining.inputs if len(joining.inputs) == len(last) else indices
    for var, own in zip(indices, np.split(last, len(indices)), strict=True):
        least, greatest = bounds[var]
        if least < 0 or greatest > own.min():
            yield var, own


def _clamping(program: Program) -> set[Equation]:
    """The lookups that clamp unasked.

    A single index is a dynamic slice, whose axis is then squeezed out. Any other such slice is a
    window, which is meant to stay inside its array.
    """
    squeezed = {eqn.inputs[0] for eqn in program.eqns if eqn.name == "squeeze"}
    squeezed |= {s.inputs[0] for s in program.eqns if s.name == "rev" and s.outputs[0] in squeezed}

    def clamps(eqn: Equation) -> bool:
        mode = eqn.params["mode"] if eqn.name == "gather" else None
        # `vmap` makes this of a dynamic slice.
        is_slice = mode == _MODES.CLIP and not eqn.params["dimension_numbers"].collapsed_slice_dims
        is_single = (is_slice or eqn.name == "dynamic_slice") and eqn.outputs[0] in squeezed
        is_lookup = is_single or mode == _MODES.PROMISE_IN_BOUNDS
        is_lookup = is_lookup and sum(map(program.size, eqn.inputs[1:])) > 0
        return is_lookup and not program.has_kind(eqn.outputs[0], jax.dtypes.extended)

    return set(filter(clamps, program.eqns))
