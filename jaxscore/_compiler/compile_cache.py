"""Compile a function once per computation, whichever Python object describes it.

`jax.jit` caches on identity: a new lambda compiles again, and a mutated closure returns stale
results. Here the function is traced on every request, what it closes over becomes an argument,
and the cache is keyed on the equations that remain.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, ArrayLike, PyTree

from .._core.settings import is_concrete
from .footprint import accelerator_memory, footprint, working_size
from .primitives import CUSTOM_JVP, CUSTOM_VJP
from .program import (
    NO_DERIVATIVE,
    Equation,
    Program,
    Values,
    Var,
    closed_over,
    flatten,
    is_jaxpr,
    trace,
    trace_with_structure,
)
from .rewrites.kernels import shielded

_Result = TypeVar("_Result")
# More entries spare recompiling, but each holds an executable and its memory maps.
_CAPACITY = 96
# The cache holds arrays of at most this many entries, which are quickly copied and hashed.
_MOST_ENTRIES = 2**18
# With these, level 1 about halves a CPU's time to compile, and may add half to the time of a run.
# That pays for a program that writes at most `_LIGHT` entries, and so runs in a few milliseconds,
# or for one whose calls together take no longer than `_FEW_CALLS` of those.
# Level 0 halves it again, and runs four times slower. It pays if all the calls together are light.
_QUICK: dict[str, Any] = {}
if jaxlib.version.__version_info__ < (0, 11):
    _QUICK["xla_cpu_use_fusion_emitters"] = False
_LIGHT, _FEW_CALLS = 2**23, 32


def compile_for(
    fn: Callable[..., _Result],
    *examples: PyTree,
    identity: Hashable | None = None,
    calls: float = math.inf,
) -> Callable[..., _Result]:
    """`fn`, compiled for about so many `calls` on arguments with the types of `examples`.

    An `identity`, built on `identify`, says what `fn` computes. It is then traced only once.
    """
    if identity is not None:
        leaves, tree = jax.tree.flatten(examples)
        key = identity, tree, *map(jax.typeof, leaves), _tracing_context()
        return remembered(key, lambda: compile_for(fn, *examples, calls=calls))
    program, structure = trace_with_structure(fn, *examples)
    constants = list(map(_own_copy, closed_over(program)))
    closed = program.with_constants_as_inputs()
    if not is_concrete(constants, examples):
        # An outer transformation will need the custom derivatives, which the key leaves out.
        run = shielded(closed)
    else:
        key = describe_program(closed), _tracing_context(), calls
        if _holds_large_arrays(program):
            run = functools.partial(_run_executable, remembered((key, "large"), dict), closed)
        else:
            run = remembered(key, lambda: _jitted(closed, calls))
        with jax.ensure_compile_time_eval():  # The result may outlive an outer trace.
            constants = jax.device_put(constants)
    return lambda *args: jax.tree.unflatten(structure, run(*constants, *jax.tree.leaves(args)))


def _options(program: Program, calls: float = math.inf) -> dict[str, Any]:
    """Less optimisation, where compiling would take far longer than running."""
    is_set = accelerator_memory() or jax.config.read("jax_disable_most_optimizations")
    loops = any(eqn.name == "while" for eqn in program.all_eqns())
    if is_set or loops or (entries := footprint(program)) > _LIGHT * max(_FEW_CALLS / calls, 1):
        return {}
    return _QUICK | {"xla_backend_optimization_level": 0 if calls * entries <= _LIGHT else 1}


def _jitted(program: Program, calls: float) -> Callable[..., list[Array]]:
    run = shielded(program)
    plain, quick = jax.jit(run), jax.jit(run, compiler_options=_options(program, calls))
    with eval_context():
        untraced = get_opaque_trace_state()
    # Only an outermost `jit` may have options.
    return lambda *args: (quick if get_opaque_trace_state() == untraced else plain)(*args)


def _holds_large_arrays(program: Program) -> bool:
    bodies = (body for eqn in program.eqns for body in eqn.subprograms())
    entries = sum(map(program.size, program.constants))
    return entries > _MOST_ENTRIES or any(map(_holds_large_arrays, bodies))


def _run_executable(kept: dict[Hashable, Any], program: Program, *args: Array) -> list[Array]:
    """Like `jax.jit`, which would keep the custom derivatives and all that they close over."""
    if not is_concrete(args):
        return shielded(program)(*args)
    places = [a.sharding if getattr(a, "committed", False) else None for a in args]
    if (key := (jax.default_device.value, *map(jax.typeof, args), *places)) not in kept:
        lowered = jax.jit(functools.partial(shielded(program))).lower(*args)
        kept[key] = lowered.compile(_options(program))
    return kept[key](*args)


def _tracing_context() -> Hashable:
    """The settings that a trace fixes. `jax.jit` follows the others itself."""
    flags = jax.enable_x64, jax.default_matmul_precision
    flags += jax.default_prng_impl, jax.threefry_partitionable
    return *(flag.value for flag in flags), jax.sharding.get_abstract_mesh(), working_size()


def _own_copy(value: Array) -> Array:
    """A copy of a small array, since its owner may donate it while the cache holds it."""
    if isinstance(value, Tracer) or not isinstance(value, jax.Array) or value.size > _MOST_ENTRIES:
        return value
    with jax.ensure_compile_time_eval():
        return jax.device_put(value, may_alias=False)


def with_literals_as_constants(program: Program) -> Program:
    """The same function, which `compile_for` need not compile again when a number in it changes."""
    used = (var for var in program.used() if var in program.literals)
    places: dict[Any, dict[bytes, list[Var]]] = {}
    for var in (var for var in used if program.has_kind(var, jnp.number)):
        value = np.asarray(program.literals[var]).astype(program.types[var].dtype)
        places.setdefault(value.dtype, {}).setdefault(value.tobytes(), []).append(var)
    literals = dict(program.literals)
    for dtype, by_value in places.items():
        # JAX writes a scalar into the program, and a vector it does not.
        vector = jnp.asarray(np.frombuffer(b"".join(by_value), dtype).copy())
        for entry, variables in zip(jnp.unstack(vector), by_value.values(), strict=True):
            literals |= dict.fromkeys(variables, entry)
    return program.replace(literals=literals)


def remembered(key: Hashable, make: Callable[[], _Result]) -> _Result:
    """What `make` returned for this key, if that was recent."""
    if not (kept := _kept_for(key)):
        kept.append(make())
    return kept[0]


@functools.lru_cache(_CAPACITY)
def _kept_for(key: Hashable) -> list[Any]:
    return []


def identify(program: Program, sources: Sequence[Var]) -> Hashable | None:
    """A key that is equal only for programs with the same values, or None if none can be made.

    Their first two derivatives in `sources` are then the same too, custom ones included. A
    program that closes over large arrays gets none, so that the cache never holds those.
    """
    if program.traced or _holds_large_arrays(program):
        return None
    if not all(getattr(each, "is_fully_addressable", True) for each in closed_over(program)):
        return None
    if any(eqn.opaque or eqn.has_effects for eqn in program.all_eqns()):
        return None
    varying, rules = program.descendants(sources), []
    for eqn in program.eqns:
        moving = [s for s in eqn.inputs if s in varying and program.has_kind(s, jnp.inexact)]
        if moving and any(inner.has_custom_derivative for inner in eqn.all_eqns()):
            try:
                derivatives = _trace_derivatives(program, eqn, list(dict.fromkeys(moving)))
            except NO_DERIVATIVE:
                return None  # If the fit does need what failed here, it will say so itself.
            rules.append(describe_program(derivatives))
    return describe_program(program), *rules


def _trace_derivatives(program: Program, eqn: Equation, moving: list[Var]) -> Program:
    """Forward over reverse mode of one equation, which spells out every rule that those use."""
    outputs = [var for var in eqn.outputs if program.has_kind(var, jnp.inexact)]

    def differentiate(operands: Values, tangents: list[Array], adjoints: list[Array]) -> PyTree:
        def pulled_back(primals: list[Array], adjoints: list[Array]) -> PyTree:
            results, pull_back = jax.vjp(eqn.as_function(moving, outputs, operands), *primals)
            return results, pull_back(adjoints)

        return jax.jvp(pulled_back, ([operands[s] for s in moving], adjoints), (tangents, adjoints))

    operands = {var: program.types[var] for var in eqn.inputs}
    return trace(differentiate, operands, program.types_of(moving), program.types_of(outputs))


def describe_program(program: Program) -> Hashable:
    """A key that is equal only for programs with the same values."""

    def settings(eqn: Equation) -> Hashable:
        if eqn.name in (CUSTOM_JVP, CUSTOM_VJP):
            return _describe(eqn.params["call_jaxpr"])
        return eqn.opaque, *((key, _describe(value)) for key, value in sorted(eqn.params.items()))

    eqns = tuple((eqn.name, eqn.inputs, eqn.outputs, settings(eqn)) for eqn in program.eqns)
    embedded = {**program.literals, **program.constants}
    values = tuple((var, describe_array(value)) for var, value in embedded.items())
    return eqns, values, program.inputs, program.outputs, tuple(program.types)


def _describe(value: object) -> Hashable:
    if is_jaxpr(value):
        return describe_program(flatten(value))
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if isinstance(value, float | np.ndarray | jax.Array):
        return describe_array(value)
    try:
        hash(value)
    except TypeError:
        return object()  # Equal to nothing else, so this program is compiled anew.
    return value


def describe_array(value: ArrayLike) -> Hashable:
    if isinstance(value, Tracer):
        return id(value)  # Such descriptions are only compared, while both programs are alive.
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()
