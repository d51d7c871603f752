"""Densities that add up lookups and comparisons of one or two sites, as in `J[i, j, x[i], x[j]]`.

Each entry of such a term is a function of two sites. Giving all first sites one state, and all
second sites another, finds one number of every entry's table at once.
"""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from ..degree import polynomial_degree
from ..integers import quantities
from ..primitives import ELEMENTWISE, MOVES
from ..program import Program, Slot, Step
from .tables import Tables

# The couplings may be this many times the terms' own tables, or else have this many entries.
_MOST_PADDING, _SMALL_TABLE = 4, 2**24

# Each names a way in which a value's entries are matched with sites. Equal names mean equal ways.
Roles = tuple[Hashable, ...]


def lookup_tables(program: Program, states: Shaped[Array, " states"]) -> Tables | None:
    """None unless ℓ is affine in such terms, and they join enough of the pairs."""
    reader, (point,) = _Reader(program), program.inputs
    rest = program.without(reader.terms).pruned()
    terms, sites, count = (
        [s for s in rest.used() if s in reader.terms],
        program.size(point),
        len(states),
    )
    if not terms or point in rest.used():
        return None
    rest = rest.replace(inputs=tuple(terms))
    if polynomial_degree(rest, [1] * len(terms), strict=True)[0] > 1:
        return None
    paired = count**2 * sum(program.size(s) for s in terms if len(reader.roles[s]) == 2)
    if (count * sites) ** 2 > max(_MOST_PADDING * paired, _SMALL_TABLE):
        return None

    zeros = [jnp.zeros(program.shape(slot), program.types[slot].dtype) for slot in terms]
    constant, pull_back = jax.vjp(lambda *terms: rest(*terms)[0], *zeros)
    # A NaN comes back through a product with 0, and not through a `where` that drops the entry.
    reached = jax.lax.stop_gradient(pull_back(jnp.full_like(constant, jnp.nan)))
    fields = jnp.zeros((sites, count), jnp.promote_types(constant.dtype, jnp.float32))
    couplings = jnp.zeros((sites, sites, count, count), fields.dtype)
    for slot, weight, trace in zip(terms, pull_back(jnp.ones_like(constant)), reached, strict=True):
        table, places = reader.table(slot, states), tuple(a.ravel() for a in reader.sites(slot))
        weight, trace = (a.reshape(-1, *[1] * len(places)) for a in (weight, trace))
        is_finite = jnp.isfinite(table)
        beyond = jax.lax.stop_gradient(jnp.where(is_finite | (trace == 0), 0, weight * table))
        table = (weight * jnp.where(is_finite, table, 0) + beyond).astype(fields.dtype)
        if len(places) == 1:
            fields = fields.at[places].add(table)
        else:
            couplings = couplings.at[places].add(table)
    couplings = couplings.transpose(2, 0, 3, 1) + couplings.transpose(3, 1, 2, 0)
    return Tables(constant, fields.T, couplings, are_finite=False)


class _Reader:
    """Finds the `roles` of the values that are exact functions of at most two sites in each entry.

    The `terms` are the first floats that are made from those.
    """

    def __init__(self, program: Program):
        self._program, (self._point,) = program, program.inputs
        self._varying, self._fixed = (
            program.descendants(program.inputs),
            {**program.literals, **program.constants},
        )
        self.roles: dict[Slot, Roles] = {self._point: (None,)}
        self.terms: set[Slot] = set()
        self.sites = functools.cache(self._sites)
        for step in program.steps:
            moving = {*self._moving(step)}
            if not moving or len(step.outputs) != 1 or moving & self.terms:
                continue
            is_known = step.name == "gather" or moving <= self.roles.keys()
            is_known = is_known and {*self._columns(step)} <= self.roles.keys() - self.terms
            if is_known and 0 < len(found := self._after(step)) < 3:
                self.roles[output := step.outputs[0]] = found
                if program.has_kind(output, jnp.inexact) and not self._is_move(step):
                    self.terms.add(output)

    def _moving(self, step: Step) -> list[Slot]:
        return [slot for slot in step.inputs if slot in self._varying]

    def _is_move(self, step: Step) -> bool:
        return step.name in MOVES and set(self._moving(step)) <= set(quantities(step))

    def _columns(self, step: Step) -> list[Slot]:
        """What each entry of a step that is not a move reads at its own place."""
        maker = self._program.makers.get(step.inputs[-1])
        if step.name != "gather" or self._is_move(step) or not maker or maker.name != "concatenate":
            return self._moving(step)
        last = len(self._program.shape(step.inputs[-1])) - 1
        return self._moving(maker if maker.params["dimension"] == last else step)

    def _after(self, step: Step) -> Roles:
        program, (output,), moving = self._program, step.outputs, self._moving(step)
        if self._is_move(step):
            counts = [len(self.roles[slot]) for slot in moving]
            # The sites' numbers take the same move, in the same type.
            holds_numbers = program.types[output].dtype.itemsize >= 4
            is_clear = holds_numbers and (len(counts) == 1 or max(counts) == 1)
            return tuple((output, number) for number in range(counts[0] * is_clear))
        columns = self._columns(step)
        if step.name == "gather":
            is_clear = step.inputs[0] not in moving and all(
                program.shape(slot)[-1] == 1 and program.size(slot) == program.size(output)
                for slot in columns
            )
        else:
            # Any other float might not have a derivative at a state of zero density.
            is_exact = step.name == "convert_element_type" or not program.has_kind(
                output, jnp.inexact
            )
            is_clear = step.name in ELEMENTWISE and is_exact
        is_real = not program.has_kind(output, jnp.complexfloating)
        roles = (role for slot in columns for role in self.roles[slot])
        return tuple(dict.fromkeys(roles)) if is_clear and is_real else ()

    def _sites(self, slot: Slot) -> list[Int[Array, "..."]]:
        """For each role, the site of each entry. An entry that depends on none may have any."""
        program, shape, total = (
            self._program,
            self._program.shape(slot),
            self._program.size(self._point),
        )
        if slot == self._point:
            return [jnp.arange(total).reshape(shape)]
        step = program.makers[slot]
        if not self._is_move(step):
            spread = jnp.reshape if step.name == "gather" else jnp.broadcast_to
            found = {
                r: a
                for s in self._columns(step)
                for r, a in zip(self.roles[s], self.sites(s), strict=True)
            }
            return [spread(found[role], shape) for role in self.roles[slot]]

        def moved(number: int) -> Array:
            given = {
                s: self.sites(s)[number].astype(program.types[s].dtype) for s in self._moving(step)
            }
            (numbers,) = step.run(*((self._fixed | given)[s] for s in step.inputs))
            return jnp.clip(numbers.astype(int), 0, total - 1)

        return list(map(moved, range(len(self.roles[slot]))))

    def table(self, slot: Slot, states: Shaped[Array, " states"]) -> Float[Array, "entries ..."]:
        """Its entries, with a further axis for the state of each role."""

        def at(*given: Array) -> Array:
            return self._value(slot, given, {}).ravel()

        if len(self.roles[slot]) == 1:
            return jax.vmap(at, 0, 1)(states)
        return jax.vmap(jax.vmap(at, (None, 0), 1), (0, None), 1)(states, states)

    def _value(self, slot: Slot, states: Sequence[Array], known: dict[Hashable, Array]) -> Array:
        """With the sites of each role in its one of `states`."""
        if slot == self._point:
            return jnp.full(self._program.shape(slot), states[0])
        if (key := (slot, *map(id, states))) in known:
            return known[key]
        step, by_role = self._program.makers[slot], dict(zip(self.roles[slot], states, strict=True))

        def operand(slot: Slot) -> Array:
            if slot not in self._varying:
                return self._fixed[slot]
            if self._is_move(step):
                return self._value(slot, states, known)
            if slot in self._columns(step):
                return self._value(slot, [by_role[role] for role in self.roles[slot]], known)
            joining = self._program.makers[slot]
            return joining.run(*map(operand, joining.inputs))[0]

        (known[key],) = step.run(*map(operand, step.inputs))
        return known[key]
