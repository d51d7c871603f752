"""A traced function as a flat list of steps. All that depends on a jaxpr's layout is here."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive
from jaxtyping import Array, DTypeLike, PyTree

from .._core.precision import keep_widths_apart
from .primitives import CALLS, CHECKPOINTS, CUSTOM_JVP, CUSTOM_VJP, STANDARD

# Values are numbered, because one jaxpr's variables may be inlined many times.
Slot = int
Values = dict[Slot, Array]

_REPEATS = frozenset({"broadcast_in_dim", "convert_element_type", "pvary"})


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One primitive. `run` maps the values of `inputs` to the list of values of `outputs`."""

    name: str
    params: Mapping[str, Any]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    run: Callable[..., Sequence[Array]]
    has_effects: bool = False
    # A primitive that is not one of JAX's standard ones. It may hide any function and any rule.
    sealed: Primitive | None = None

    @property
    def has_custom_derivative(self) -> bool:
        return self.name in (CUSTOM_JVP, CUSTOM_VJP) or self.sealed is not None

    @property
    def only_reshapes(self) -> bool:
        """Whether it keeps every entry, in the same order."""
        return self.name == "squeeze" or (self.name == "reshape" and not self.params["dimensions"])

    def replace(self, **changes: object) -> "Step":
        return dataclasses.replace(self, **changes)

    def as_function(
        self, inputs: Sequence[Slot], outputs: Sequence[Slot], values: Values
    ) -> Callable[..., list[Array]]:
        """From `inputs` to `outputs`, with its other operands held at `values`."""

        def run(*args: Array) -> list[Array]:
            given = dict(zip(inputs, args, strict=True))
            results = self.run(*(given[s] if s in given else values[s] for s in self.inputs))
            return [results[self.outputs.index(slot)] for slot in outputs]

        return run

    def linearised(
        self, inputs: Sequence[Slot], outputs: Sequence[Slot], values: Values
    ) -> Callable[..., list[Array]]:
        """From the tangents of `inputs` to those of `outputs`."""
        function, primals = self.as_function(inputs, outputs, values), [values[s] for s in inputs]
        return lambda *tangents: jax.jvp(function, primals, list(tangents))[1]

    def subprograms(self) -> Iterator["Program"]:
        """The bodies of a scan, a cond, a custom derivative and the like."""
        for param in self.params.values():
            for item in param if isinstance(param, tuple | list) else (param,):
                if is_jaxpr(item):
                    yield flatten(item)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Steps in order. `constants` are closed-over arrays and tracers; `literals` are scalars."""

    steps: tuple[Step, ...]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    constants: Mapping[Slot, Array]
    literals: Mapping[Slot, Array]
    types: Sequence[ShapedArray]

    def __call__(self, *args: Array) -> list[Array]:
        values = self.initial_values(*args)
        for step in self.steps:
            execute(step, values)
        return [values[slot] for slot in self.outputs]

    def initial_values(self, *args: Array) -> Values:
        return {**self.literals, **self.constants, **dict(zip(self.inputs, args, strict=True))}

    def replace(self, **changes: object) -> "Program":
        return dataclasses.replace(self, **changes)

    def rewritten(self, rewrite: Callable[["Program", Step], Step]) -> "Program":
        """Each step replaced by what `rewrite` makes of it. If none changes, this very program."""
        steps = tuple(rewrite(self, step) for step in self.steps)
        return self if steps == self.steps else self.replace(steps=steps)

    def rewritten_throughout(self, rewrite: Callable[["Program", Step], Step]) -> "Program":
        """The same, in the bodies of scans and checkpoints too. Their types must not change."""

        def of_step(program: Program, step: Step) -> Step:
            if step.name not in ("scan", *CHECKPOINTS) or step.has_effects:
                return rewrite(program, step)
            old = step.params["jaxpr"]
            body = flatten(old)
            if (new := body.rewritten_throughout(rewrite)) is body:
                return step
            traced = jax.make_jaxpr(new)(*(body.types[slot] for slot in body.inputs))
            if traced.consts or tuple(traced.out_avals) != tuple(
                body.types[s] for s in body.outputs
            ):
                return step
            jaxpr = traced if isinstance(old, ClosedJaxpr) else traced.jaxpr
            return step.replace(run=functools.partial(step.run, jaxpr=jaxpr))

        return self.rewritten(of_step)

    def pruned(self) -> "Program":
        """The same function without the steps and constants that nothing uses."""
        used, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if step.has_effects or not used.isdisjoint(step.outputs):
                kept.append(step)
                used.update(step.inputs)
        constants = {slot: value for slot, value in self.constants.items() if slot in used}
        return self.replace(steps=tuple(reversed(kept)), constants=constants)

    def yielding(self, outputs: Iterable[Slot]) -> "Program":
        return self.replace(outputs=tuple(outputs)).pruned()

    def without(self, slots: Iterable[Slot]) -> "Program":
        """What is left to do once `slots` are given."""
        given = set(slots)
        return self.replace(steps=tuple(s for s in self.steps if given.isdisjoint(s.outputs)))

    def used(self) -> list[Slot]:
        """The slots that a step reads or the program returns, each once."""
        return list(
            dict.fromkeys([*(s for step in self.steps for s in step.inputs), *self.outputs])
        )

    def with_constants_as_inputs(self) -> "Program":
        return self.replace(inputs=(*self.constants, *self.inputs), constants={})

    def descendants(self, sources: Iterable[Slot]) -> set[Slot]:
        """The slots whose values may change with `sources`, or with the program's state."""
        reached = set(sources)
        for step in self.steps:
            stateful = step.has_effects or not all(map(self.is_array, step.outputs))
            if stateful or not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return reached

    def all_steps(self) -> Iterator[Step]:
        """Every step, those inside other steps included."""
        for step in self.steps:
            yield step
            for inner in step.subprograms():
                yield from inner.all_steps()

    def may_lack_forward_mode(self) -> bool:
        return any(step.name == CUSTOM_VJP or step.sealed for step in self.all_steps())

    def origin(self, slot: Slot) -> Slot:
        """The value that `slot` holds, before any broadcast or change of float type."""
        step = self.makers.get(slot)
        if step and step.name in _REPEATS and self.has_kind(slot, jnp.floating):
            return self.origin(step.inputs[0])
        return slot

    def uniform_value(self, slot: Slot) -> Array | None:
        """The literal that fills `slot`, if one does."""
        return self.literals.get(self.origin(slot))

    @functools.cached_property
    def makers(self) -> dict[Slot, Step]:
        return {slot: step for step in self.steps for slot in step.outputs}

    def is_array(self, slot: Slot) -> bool:
        return isinstance(self.types[slot], ShapedArray)

    def has_kind(self, slot: Slot, kind: DTypeLike) -> bool:
        return self.is_array(slot) and jnp.issubdtype(self.types[slot].dtype, kind)

    def shape(self, slot: Slot) -> tuple[int, ...]:
        return getattr(self.types[slot], "shape", ())

    def size(self, slot: Slot) -> int:
        return math.prod(self.shape(slot))


def execute(step: Step, values: Values) -> None:
    results = step.run(*(values[slot] for slot in step.inputs))
    values.update(zip(step.outputs, results, strict=True))


def is_jaxpr(value: object) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def trace(fn: Callable[..., PyTree], *args: PyTree, inline: frozenset[str] = CALLS) -> Program:
    """Trace `fn` afresh. The program maps the leaves of `args` to the leaves of the result."""
    try:
        # A new wrapper each time: JAX caches on identity, which would miss a mutated closure.
        program = flatten(jax.make_jaxpr(lambda *inner: fn(*inner))(*args), inline).pruned()
    except TypeError:
        # The caller may have switched x64 since JAX converted an array. This succeeds only once.
        if not keep_widths_apart():
            raise
        return trace(fn, *args, inline=inline)
    # While JAX's own form of a NumPy array is held, later traces miss changes to the array.
    copies = {s: c.copy() for s, c in program.constants.items() if isinstance(c, np.ndarray)}
    return program.replace(constants={**program.constants, **copies})


def trace_with_structure(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Program, Any]:
    """Also the tree that the program's results are the leaves of."""
    structures = []

    def flat(*inner: PyTree) -> list[Array]:
        leaves, structure = jax.tree.flatten(fn(*inner))
        structures.append(structure)
        return leaves

    return trace(flat, *args), structures[0]


def flatten(jaxpr: Any, inline: frozenset[str] = CALLS) -> Program:
    """Convert a jaxpr, open or closed, splicing in the bodies of the calls named by `inline`."""
    steps: list[Step] = []
    types: list[ShapedArray] = []
    constants: Values = {}
    literals: Values = {}

    def new_slot(variable: Any) -> Slot:
        types.append(variable.aval)
        return len(types) - 1

    def splice(closed: Any, arguments: Sequence[Slot]) -> tuple[Slot, ...]:
        body = getattr(closed, "jaxpr", closed)
        slots = dict(zip(body.invars, arguments, strict=True))
        for variable, value in zip(body.constvars, getattr(closed, "consts", ()), strict=True):
            slots[variable] = new_slot(variable)
            constants[slots[variable]] = value

        def read(atom: Any) -> Slot:
            if not isinstance(atom, Literal):
                return slots[atom]
            slot = new_slot(atom)
            (constants if np.ndim(atom.val) else literals)[slot] = atom.val
            return slot

        for eqn in body.eqns:
            name, inputs = eqn.primitive.name, tuple(map(read, eqn.invars))
            if name in inline:
                outputs = splice(eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")), inputs)
            else:
                outputs = tuple(map(new_slot, eqn.outvars))
                run, effects = functools.partial(_bind, eqn), bool(eqn.effects)
                sealed = None if name in STANDARD else eqn.primitive
                if name == "scatter" and eqn.params["update_jaxpr"] is not None:
                    name = "scatter-apply"  # `.at[].apply(f)` is no more linear than f is.
                steps.append(Step(name, eqn.params, inputs, outputs, run, effects, sealed))
            slots.update(zip(eqn.outvars, outputs, strict=True))
        return tuple(map(read, body.outvars))

    inputs = tuple(map(new_slot, getattr(jaxpr, "jaxpr", jaxpr).invars))
    outputs = splice(jaxpr, inputs)
    return Program(tuple(steps), inputs, outputs, constants, literals, types)


def _bind(eqn: JaxprEqn, *args: Array, **overrides: object) -> Sequence[Array]:
    if jax.sharding.get_abstract_mesh().manual_axes:
        args = _varying_alike(eqn, args)
        if eqn.primitive.name == "pvary":
            return args
    with eqn.ctx.manager:
        params: Any = eqn.primitive.get_bind_params({**eqn.params, **overrides})
        result = eqn.primitive.bind(*args, **params)
    return result if eqn.primitive.multiple_results else [result]


def _varying_alike(eqn: JaxprEqn, args: Sequence[Array]) -> tuple[Array, ...]:
    """Inside `shard_map` operands must vary over the same axes, and ours may not be as traced."""
    has = [varying_axes(jax.typeof(arg)) for arg in args]
    # The function that a scatter holds only combines two entries.
    has_body = not eqn.primitive.name.startswith("scatter")
    if has_body and any(is_jaxpr(param) for param in jax.tree.leaves(dict(eqn.params))):
        wanted = [varying_axes(variable.aval) for variable in eqn.invars]
    else:
        added = eqn.params["axes"] if eqn.primitive.name == "pvary" else ()
        wanted = [frozenset(added).union(*has)] * len(args)
    return tuple(map(made_to_vary, args, wanted))


def varying_axes(kind: object) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which values of this type differ."""
    manual = getattr(kind, "manual_axis_type", None)
    return frozenset() if manual is None else manual.varying


def made_to_vary(array: Array, axes: frozenset[Hashable]) -> Array:
    missing = tuple(axes - varying_axes(jax.typeof(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def varying_like(array: Array, partner: Array) -> Array:
    """Inside `shard_map`, a tangent must vary as the value that it goes with does."""
    return made_to_vary(array, varying_axes(jax.typeof(partner)))
