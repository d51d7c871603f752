"""A traced function as a flat list of equations. All that depends on a jaxpr's layout is here."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive
from jaxtyping import Array, DTypeLike, PyTree

from .._core.precision import keep_widths_apart
from .primitives import CALLS, CHECKPOINTS, CUSTOM_JVP, CUSTOM_VJP, STANDARD

# Values are numbered, because one jaxpr's variables may be inlined many times.
Var = int
Values = dict[Var, Array]

Rewrite = Callable[["Program", "Equation"], "Equation"]

# What JAX raises for a function that lacks a derivative, in one mode or in both.
NO_DERIVATIVE = (TypeError, ValueError, NotImplementedError)
_BODIES = ("body_jaxpr", "branches", "cond_jaxpr", "jaxpr")
_REPEATS = frozenset({"broadcast_in_dim", "convert_element_type", "pvary"})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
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

    @property
    def quantities(self) -> tuple[Var, ...]:
        """Its operands, less those that only say where to read or write, or which case to take."""
        if self.name in ("gather", "dynamic_slice", "dynamic_update_slice"):
            return self.inputs[: 1 + (self.name == "dynamic_update_slice")]
        if self.name.startswith("scatter"):
            return self.inputs[::2]
        return self.inputs[self.name in ("select_n", "cond") :]

    def replace(self, **changes: object) -> "Equation":
        return dataclasses.replace(self, **changes)

    def as_function(
        self, inputs: Sequence[Var], outputs: Sequence[Var], values: Values
    ) -> Callable[..., list[Array]]:
        """The equation as a function from `inputs` to `outputs`, with the rest held at `values`."""

        def run(*args: Array) -> list[Array]:
            given = dict(zip(inputs, args, strict=True))
            results = self.run(*(given[s] if s in given else values[s] for s in self.inputs))
            return [results[self.outputs.index(var)] for var in outputs]

        return run

    def linearised(
        self, inputs: Sequence[Var], outputs: Sequence[Var], values: Values
    ) -> Callable[..., list[Array]]:
        """Its derivative at `values`: from the tangents of `inputs` to those of `outputs`."""
        function, primals = self.as_function(inputs, outputs, values), [values[s] for s in inputs]
        return lambda *tangents: jax.jvp(function, primals, list(tangents))[1]

    def subprograms(self) -> Iterator["Program"]:
        """The bodies of a scan, a cond, a custom derivative and the like."""
        return iter(self._bodies)

    @functools.cached_property
    def _bodies(self) -> list["Program"]:
        groups = (p if isinstance(p, tuple | list) else (p,) for p in self.params.values())
        return [flatten(item) for group in groups for item in group if is_jaxpr(item)]

    def all_eqns(self) -> Iterator["Equation"]:
        """Itself, and every equation in its bodies."""
        yield self
        for body in self.subprograms():
            yield from body.all_eqns()


# JAX names a function by its `repr`, which would print every jaxpr in it.
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A flat jaxpr. `constants` are closed-over arrays and tracers, and `literals` are scalars.

    `one_hots` are the operands of its calls of `jax.nn.one_hot`, which inlining would hide.
    """

    eqns: tuple[Equation, ...]
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    constants: Mapping[Var, Array]
    literals: Mapping[Var, Array]
    types: Sequence[ShapedArray]
    one_hots: tuple[Var, ...] = ()

    def __call__(self, *args: Array) -> list[Array]:
        values = self.initial_values(*args)
        for eqn in self.eqns:
            execute(eqn, values)
        return [values[var] for var in self.outputs]

    def initial_values(self, *args: Array) -> Values:
        return {**self.literals, **self.constants, **dict(zip(self.inputs, args, strict=True))}

    def replace(self, **changes: object) -> "Program":
        return dataclasses.replace(self, **changes)

    def rewritten(self, *rewrites: Rewrite) -> "Program":
        """With each equation changed by the first rewrite that applies, or itself if none does."""

        def first(eqn: Equation) -> Equation:
            return next((new for each in rewrites if (new := each(self, eqn)) is not eqn), eqn)

        eqns = tuple(map(first, self.eqns))
        return self if eqns == self.eqns else self.replace(eqns=eqns)

    def rewritten_throughout(self, *rewrites: Rewrite) -> "Program":
        """`rewritten`, in loops, branches and checkpoints too if their types do not change."""

        def renewed(old: Any) -> Any:
            if (new := (body := flatten(old)).rewritten_throughout(*rewrites)) is body:
                return old
            traced = jax.make_jaxpr(new)(*body.types_of(body.inputs))
            if traced.consts or list(traced.out_avals) != body.types_of(body.outputs):
                return old
            return traced if isinstance(old, ClosedJaxpr) else traced.jaxpr

        def in_body(_: Program, eqn: Equation) -> Equation:
            is_settled = eqn.has_effects or eqn.params.get("branches_platforms")
            if eqn.name not in ("cond", "scan", "while", *CHECKPOINTS) or is_settled:
                return eqn
            old = {name: each for name, each in eqn.params.items() if name in _BODIES}
            new = jax.tree.map(renewed, old)
            return eqn if new == old else eqn.replace(run=functools.partial(eqn.run, **new))

        return self.rewritten(in_body, *rewrites)

    def retraced(self, inline: frozenset[str] = CALLS) -> "Program":
        """Traced again, so that whatever a rewrite runs is in view as equations."""
        return trace(self, *self.types_of(self.inputs), inline=inline)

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
        """The part of the function that computes `outputs`."""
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

    def split_at(self, variables: Sequence[Var]) -> "Program":
        """The rest of the function, which takes `variables` before its own inputs."""
        return self.without(variables).replace(inputs=(*variables, *self.inputs)).pruned()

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
        return (inner for eqn in self.eqns for inner in eqn.all_eqns())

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
    def varying(self) -> frozenset[Var]:
        """The variables that depend on an input."""
        return frozenset(self.descendants(self.inputs))

    @functools.cached_property
    def traced(self) -> frozenset[Var]:
        """The variables that depend on a tracer that it closes over, such as a parameter."""
        tracers = (var for var, value in self.constants.items() if isinstance(value, Tracer))
        return frozenset(self.descendants(tracers))

    @functools.cached_property
    def makers(self) -> dict[Var, Equation]:
        return {var: eqn for eqn in self.eqns for var in eqn.outputs}

    def types_of(self, variables: Iterable[Var]) -> list[ShapedArray]:
        return [self.types[var] for var in variables]

    def is_array(self, var: Var) -> bool:
        return isinstance(self.types[var], ShapedArray)

    def has_kind(self, var: Var, kind: DTypeLike) -> bool:
        return self.is_array(var) and jnp.issubdtype(self.types[var].dtype, kind)

    def shape(self, var: Var) -> tuple[int, ...]:
        return getattr(self.types[var], "shape", ())

    def size(self, var: Var) -> int:
        return math.prod(self.shape(var))


def closed_over(program: Program) -> list[Array]:
    """The arrays and tracers that it closes over, in the order of `with_constants_as_inputs`."""
    return list(program.constants.values())


def execute(eqn: Equation, values: Values) -> None:
    results = eqn.run(*(values[var] for var in eqn.inputs))
    values.update(zip(eqn.outputs, results, strict=True))


def is_jaxpr(value: object) -> bool:
    return isinstance(value, (Jaxpr, ClosedJaxpr))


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


def trace_if_possible(
    fn: Callable[..., PyTree], *args: PyTree, inline: frozenset[str] = CALLS
) -> Program | None:
    """Trace `fn`, or return None if it needs its arguments' values, as Python's `if` does."""
    try:
        return trace(fn, *args, inline=inline)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return None


def trace_with_structure(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Program, Any]:
    """Trace `fn`, and also return the tree of which the program's results are the leaves."""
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
    one_hots: list[Var] = []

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
                one_hots.extend(inputs if eqn.params.get("name") == "_one_hot" else ())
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
    return Program(tuple(eqns), inputs, outputs, constants, literals, types, tuple(one_hots))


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
    """Cast operands to vary over the same axes of a `shard_map`, as JAX requires."""
    # The function that a scatter holds only combines two entries.
    has_body = not eqn.primitive.name.startswith("scatter")
    if has_body and any(is_jaxpr(param) for param in jax.tree.leaves(dict(eqn.params))):
        return tuple(map(varying_like, args, (variable.aval for variable in eqn.invars)))
    added = eqn.params["axes"] if eqn.primitive.name == "pvary" else ()
    return tuple(varying_like(arg, *args, axes=added) for arg in args)


def varying_axes(*values: object) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which any of these arrays, or types of array, differs."""
    types = (jax.typeof(value) if isinstance(value, Tracer) else value for value in values)
    found = (getattr(each, "manual_axis_type", None) for each in types)
    return frozenset().union(*(manual.varying for manual in found if manual is not None))


def varying_like(array: Array, *partners: object, axes: Iterable[Hashable] = ()) -> Array:
    """`array`, cast to vary over the axes of a `shard_map` that its `partners` do, and `axes`."""
    missing = tuple(varying_axes(*partners).union(axes) - varying_axes(array))
    return jax.lax.pcast(array, missing, to="varying") if missing else array
