"""A traced function as a flat list of equations. All that depends on a jaxpr's layout is here."""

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
Var = int
Values = dict[Var, Array]

_REPEATS = frozenset({"broadcast_in_dim", "convert_element_type", "pvary"})


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    """One primitive. `run` maps the values of `inputs` to the list of values of `outputs`."""

    name: str
    params: Mapping[str, Any]
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    run: Callable[..., Sequence[Array]]
    has_effects: bool = False
    # A primitive that is not one of JAX's standard ones. It may hide any function and any rule.
    opaque: Primitive | None = None

    @property
    def has_custom_derivative(self) -> bool:
        return self.name in (CUSTOM_JVP, CUSTOM_VJP) or self.opaque is not None

    @property
    def only_reshapes(self) -> bool:
        """Whether it keeps every entry, in the same order."""
        return self.name == "squeeze" or (self.name == "reshape" and not self.params["dimensions"])

    def replace(self, **changes: object) -> "Equation":
        return dataclasses.replace(self, **changes)

    def as_function(
        self, inputs: Sequence[Var], outputs: Sequence[Var], values: Values
    ) -> Callable[..., list[Array]]:
        """From `inputs` to `outputs`, with its other operands held at `values`."""

        def run(*args: Array) -> list[Array]:
            given = dict(zip(inputs, args, strict=True))
            results = self.run(*(given[s] if s in given else values[s] for s in self.inputs))
            return [results[self.outputs.index(var)] for var in outputs]

        return run

    def linearised(
        self, inputs: Sequence[Var], outputs: Sequence[Var], values: Values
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
    """A flat jaxpr. `constants` are closed-over arrays and tracers, and `literals` are scalars."""

    eqns: tuple[Equation, ...]
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    constants: Mapping[Var, Array]
    literals: Mapping[Var, Array]
    types: Sequence[ShapedArray]

    def __call__(self, *args: Array) -> list[Array]:
        values = self.initial_values(*args)
        for eqn in self.eqns:
            execute(eqn, values)
        return [values[var] for var in self.outputs]

    def initial_values(self, *args: Array) -> Values:
        return {**self.literals, **self.constants, **dict(zip(self.inputs, args, strict=True))}

    def replace(self, **changes: object) -> "Program":
        return dataclasses.replace(self, **changes)

    def rewritten(self, rewrite: Callable[["Program", Equation], Equation]) -> "Program":
        """With `rewrite` applied to each equation. If none changes, this very program."""
        eqns = tuple(rewrite(self, eqn) for eqn in self.eqns)
        return self if eqns == self.eqns else self.replace(eqns=eqns)

    def rewritten_throughout(self, rewrite: Callable[["Program", Equation], Equation]) -> "Program":
        """The same, in the bodies of scans and checkpoints too. Their types must not change."""

        def of_eqn(program: Program, eqn: Equation) -> Equation:
            if eqn.name not in ("scan", *CHECKPOINTS) or eqn.has_effects:
                return rewrite(program, eqn)
            old = eqn.params["jaxpr"]
            body = flatten(old)
            if (new := body.rewritten_throughout(rewrite)) is body:
                return eqn
            traced = jax.make_jaxpr(new)(*(body.types[var] for var in body.inputs))
            if traced.consts or tuple(traced.out_avals) != tuple(
                body.types[s] for s in body.outputs
            ):
                return eqn
            jaxpr = traced if isinstance(old, ClosedJaxpr) else traced.jaxpr
            return eqn.replace(run=functools.partial(eqn.run, jaxpr=jaxpr))

        return self.rewritten(of_eqn)

    def pruned(self) -> "Program":
        """The same function without the equations and constants that nothing uses."""
        used, kept = set(self.outputs), []
        for eqn in reversed(self.eqns):
            if eqn.has_effects or not used.isdisjoint(eqn.outputs):
                kept.append(eqn)
                used.update(eqn.inputs)
        constants = {var: value for var, value in self.constants.items() if var in used}
        return self.replace(eqns=tuple(reversed(kept)), constants=constants)

    def yielding(self, outputs: Iterable[Var]) -> "Program":
        return self.replace(outputs=tuple(outputs)).pruned()

    def without(self, variables: Iterable[Var]) -> "Program":
        """What is left to do once `variables` are given."""
        given = set(variables)
        return self.replace(eqns=tuple(s for s in self.eqns if given.isdisjoint(s.outputs)))

    def used(self) -> list[Var]:
        """The variables that an equation reads or the program returns, each once."""
        return list(dict.fromkeys([*(s for eqn in self.eqns for s in eqn.inputs), *self.outputs]))

    def with_constants_as_inputs(self) -> "Program":
        return self.replace(inputs=(*self.constants, *self.inputs), constants={})

    def descendants(self, sources: Iterable[Var]) -> set[Var]:
        """The variables whose values may change with `sources`, or with the program's state."""
        reached = set(sources)
        for eqn in self.eqns:
            stateful = eqn.has_effects or not all(map(self.is_array, eqn.outputs))
            if stateful or not reached.isdisjoint(eqn.inputs):
                reached.update(eqn.outputs)
        return reached

    def all_eqns(self) -> Iterator[Equation]:
        """Every equation, those inside other equations included."""
        for eqn in self.eqns:
            yield eqn
            for inner in eqn.subprograms():
                yield from inner.all_eqns()

    def may_lack_forward_mode(self) -> bool:
        return any(eqn.name == CUSTOM_VJP or eqn.opaque for eqn in self.all_eqns())

    def origin(self, var: Var) -> Var:
        """The value that `var` holds, before any broadcast or change of float type."""
        eqn = self.makers.get(var)
        if eqn and eqn.name in _REPEATS and self.has_kind(var, jnp.floating):
            return self.origin(eqn.inputs[0])
        return var

    def uniform_value(self, var: Var) -> Array | None:
        """The literal that fills `var`, if one does."""
        return self.literals.get(self.origin(var))

    @functools.cached_property
    def makers(self) -> dict[Var, Equation]:
        return {var: eqn for eqn in self.eqns for var in eqn.outputs}

    def is_array(self, var: Var) -> bool:
        return isinstance(self.types[var], ShapedArray)

    def has_kind(self, var: Var, kind: DTypeLike) -> bool:
        return self.is_array(var) and jnp.issubdtype(self.types[var].dtype, kind)

    def shape(self, var: Var) -> tuple[int, ...]:
        return getattr(self.types[var], "shape", ())

    def size(self, var: Var) -> int:
        return math.prod(self.shape(var))


def execute(eqn: Equation, values: Values) -> None:
    results = eqn.run(*(values[var] for var in eqn.inputs))
    values.update(zip(eqn.outputs, results, strict=True))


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
    eqns: list[Equation] = []
    types: list[ShapedArray] = []
    constants: Values = {}
    literals: Values = {}

    def new_var(variable: Any) -> Var:
        types.append(variable.aval)
        return len(types) - 1

    def splice(closed: Any, arguments: Sequence[Var]) -> tuple[Var, ...]:
        body = getattr(closed, "jaxpr", closed)
        variables = dict(zip(body.invars, arguments, strict=True))
        for variable, value in zip(body.constvars, getattr(closed, "consts", ()), strict=True):
            variables[variable] = new_var(variable)
            constants[variables[variable]] = value

        def read(atom: Any) -> Var:
            if not isinstance(atom, Literal):
                return variables[atom]
            var = new_var(atom)
            (constants if np.ndim(atom.val) else literals)[var] = atom.val
            return var

        for eqn in body.eqns:
            name, inputs = eqn.primitive.name, tuple(map(read, eqn.invars))
            if name in inline:
                outputs = splice(eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")), inputs)
            else:
                outputs = tuple(map(new_var, eqn.outvars))
                run, effects = functools.partial(_bind, eqn), bool(eqn.effects)
                opaque = None if name in STANDARD else eqn.primitive
                if name == "scatter" and eqn.params["update_jaxpr"] is not None:
                    name = "scatter-apply"  # `.at[].apply(f)` is no more linear than f is.
                eqns.append(Equation(name, eqn.params, inputs, outputs, run, effects, opaque))
            variables.update(zip(eqn.outvars, outputs, strict=True))
        return tuple(map(read, body.outvars))

    inputs = tuple(map(new_var, getattr(jaxpr, "jaxpr", jaxpr).invars))
    outputs = splice(jaxpr, inputs)
    return Program(tuple(eqns), inputs, outputs, constants, literals, types)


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
