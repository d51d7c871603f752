"""Where a model indexes an array. JAX clamps an index past the end, and wraps a negative one."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..program import Equation, Program, Var
from ..rewrites.loops import unrolled_if_short, vectorised_if_parallel

_MODES = jax.lax.GatherScatterMode


class Lookups:
    """The equations of a program that clamp an index, and those that `wrap` one."""

    def __init__(self, program: Program):
        self._inputs = program.inputs
        flat = program.rewritten(vectorised_if_parallel, unrolled_if_short)
        self._program = program = program if flat is program else flat.retraced()
        self._eqns = [eqn for eqn in program.eqns if _clamps(program, eqn) or _wraps(program, eqn)]
        self.wrap = [eqn.name == "select_n" for eqn in self._eqns]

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
            starts, lengths, last = self._ranges(eqn, *(values[var] for var in eqn.inputs[1:]))
            excess = jnp.maximum(starts - last, -starts)
            table = jnp.stack(jnp.broadcast_arrays(excess, starts, lengths, starts.max()), -1)
            found.append(table.reshape(-1, 4)[jnp.argmax(excess)])
        return jnp.stack(found)

    def disturbed(self, number: Array, *args: Array) -> Array:
        """The program's value, if that lookup gave something else wherever its index is out."""

        def run(eqn: Equation, is_chosen: Array, *operands: Array) -> list[Array]:
            (value,) = eqn.run(*operands)
            if eqn.name == "select_n":
                return [jnp.where(is_chosen & operands[0], 0, value)]
            if eqn.name == "gather":
                ones, fill = jnp.ones(operands[0].shape, bool), _MODES.FILL_OR_DROP
                is_out = ~eqn.run(ones, operands[1], mode=fill, fill_value=False)[0]
            else:
                starts, _, last = self._ranges(eqn, *operands[1:])
                is_out = jnp.any((starts < 0) | (starts > last))
            other = ~value if value.dtype == bool else value + 1
            return [jnp.where(is_chosen & is_out, other, value)]

        runs = {s: functools.partial(run, s, number == i) for i, s in enumerate(self._eqns)}
        changed = self._program.rewritten(lambda _, s: s.replace(run=runs[s]) if s in runs else s)
        return changed(*args)[0]

    def _ranges(self, eqn: Equation, *indices: Array) -> tuple[Array, Array | np.ndarray, Array]:
        """The indices with a column for each axis, the axes' lengths, and the last valid ones."""
        if eqn.name == "select_n":
            given, wrapped = (jnp.asarray(each, jnp.int32).reshape(-1, 1) for each in indices)
            return given, wrapped - given, given
        lengths = np.array(self._program.shape(eqn.inputs[0]))
        if eqn.name == "gather":
            axes = list(eqn.params["dimension_numbers"].start_index_map)
            starts = jnp.reshape(indices[0], (-1, len(axes)))
        else:
            axes, starts = slice(None), jnp.stack(indices)[None]
        return starts.astype(jnp.int32), lengths[axes], (lengths - eqn.params["slice_sizes"])[axes]


def _clamps(program: Program, eqn: Equation) -> bool:
    mode = eqn.params["mode"] if eqn.name == "gather" else None
    # `vmap` makes this of a dynamic slice. Any other clipping was asked for.
    is_slice = mode == _MODES.CLIP and not eqn.params["dimension_numbers"].collapsed_slice_dims
    is_lookup = is_slice or mode == _MODES.PROMISE_IN_BOUNDS or eqn.name == "dynamic_slice"
    is_lookup = is_lookup and sum(map(program.size, eqn.inputs[1:])) > 0
    return is_lookup and not program.has_kind(eqn.outputs[0], jax.dtypes.extended)


def _wraps(program: Program, eqn: Equation) -> bool:
    """Whether it is `where(k < 0, k + n, k)`, which is how JAX reads an index k."""
    if eqn.name != "select_n" or len(eqn.inputs) != 3 or not program.size(index := eqn.inputs[1]):
        return False
    makers = (program.makers.get(var) for var in eqn.inputs[::2])
    names = [maker.name for maker in makers if maker and maker.inputs[:1] == (index,)]
    return names == ["lt", "add"] and program.has_kind(index, jnp.signedinteger)
