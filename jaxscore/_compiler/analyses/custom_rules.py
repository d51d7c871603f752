"""What a custom derivative does, learnt by tracing it and comparing the equations."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jaxtyping import Array, PyTree

from ..compile_cache import describe_program, remembered
from ..primitives import CUSTOM_JVP, CUSTOM_VJP
from ..program import Equation, Program, trace


def trace_rule(
    run: Callable[..., PyTree],
    types: Sequence[ShapedArray],
    moving: Sequence[int],
    reverse_only: bool = False,
) -> Program:
    """The derivative of `run`: from its operands and the tangents of those `moving`, to its
    results and their tangents."""

    def differentiate(operands: list[Array], tangents: list[Array]) -> PyTree:
        def function(*varied: Array) -> PyTree:
            given = dict(zip(moving, varied, strict=True))
            return run(*(given.get(i, operand) for i, operand in enumerate(operands)))

        return jvp(function, [operands[i] for i in moving], tangents, reverse_only)

    return trace(differentiate, list(types), [types[i] for i in moving])


def jvp(
    function: Callable[..., PyTree],
    primals: Sequence[Array],
    tangents: Sequence[Array],
    reverse_only: bool,
) -> tuple[PyTree, PyTree]:
    """`jax.jvp`, by two reverse passes if a `custom_vjp` makes the function `reverse_only`."""
    if not reverse_only:
        return jax.jvp(function, list(primals), list(tangents))
    results, pull_back = jax.vjp(function, *primals)
    transposed = jax.vjp(pull_back, jax.tree.map(jnp.zeros_like, results))[1]
    return results, transposed(tuple(tangents))[0]


def calls_itself(rule: Program, moving: Sequence[int], reverse_only: bool) -> bool:
    """Whether a traced rule gets its results from a call that has the same rule."""
    inputs, outputs = rule.inputs[: -len(moving)], rule.outputs[: len(rule.outputs) // 2]
    value = rule.replace(inputs=inputs).yielding(outputs)
    if [eqn.name for eqn in value.eqns] not in ([CUSTOM_JVP], [CUSTOM_VJP]):
        return False
    again = trace_rule(value, rule.types_of(inputs), moving, reverse_only)
    return describe_program(again) == describe_program(rule)


def is_call_of(
    program: Program, eqn: Equation, kind: str, candidates: Iterable[Callable[..., PyTree]]
) -> bool:
    """Whether a `custom_jvp` has the body and the rule of one of `candidates`, named `kind`."""
    types = program.types_of(eqn.inputs)
    moving = [i for i, var in enumerate(eqn.inputs) if program.has_kind(var, jnp.inexact)]
    values = list(map(describe_program, eqn.subprograms()))

    def standard_rules() -> list[Hashable]:
        rules = []
        for function in candidates:
            with contextlib.suppress(TypeError, ValueError):  # The operands may not suit it.
                (call,) = trace(function, *types).eqns
                if list(map(describe_program, call.subprograms())) == values:
                    rules.append(describe_program(trace_rule(call.run, types, moving)))
        return rules

    rules = remembered((kind, *values), standard_rules)
    return bool(rules) and describe_program(trace_rule(eqn.run, types, moving)) in rules


def without_normaliser_rule(program: Program, eqn: Equation) -> Equation:
    """Rewrite a call of `logsumexp` or `softmax` as its body.

    Later versions of JAX give these a rule, which equals the derivative of the body and hides it.
    """
    if eqn.name != CUSTOM_JVP:
        return eqn
    (body,) = eqn.subprograms()
    maxima = [inner for inner in body.eqns if inner.name == "reduce_max"]
    if len(maxima) != 1 or not _is_normaliser(program, eqn, body, maxima[0]):
        return eqn
    # The maximum only guards against overflow: the result does not depend on it.
    shift = maxima[0].replace(run=lambda a: maxima[0].run(jax.lax.stop_gradient(a)))
    return eqn.replace(run=body.rewritten(lambda _, inner: shift if inner is maxima[0] else inner))


def _is_normaliser(program: Program, eqn: Equation, body: Program, maximum: Equation) -> bool:
    types = program.types_of(eqn.inputs)
    floats = sum(program.has_kind(var, jnp.inexact) for var in eqn.inputs)
    rank, axes = len(body.shape(maximum.inputs[0])), tuple(maximum.params["axes"])
    return is_call_of(program, eqn, "normaliser", _normalisers(types, floats, rank, axes))


def _normalisers(
    types: Sequence[ShapedArray], floats: int, rank: int, axes: tuple[int, ...]
) -> Iterator[Callable[..., PyTree]]:
    """The calls that reduce `axes`, with any number of the other axes left to `vmap`."""
    names = ["b"] * (floats > 1) + ["where"] * (len(types) > floats)
    others = [axis for axis in range(rank) if axis not in axes]
    functions: list[Callable[..., PyTree]] = [jax.nn.softmax]
    functions += [
        functools.partial(jax.nn.logsumexp, keepdims=keepdims, return_sign=return_sign)
        for return_sign, keepdims in itertools.product((False, True), repeat=2)
    ]
    for count, function in itertools.product(range(len(others) + 1), functions):
        inner = tuple(axis - sum(other < axis for other in others[:count]) for axis in axes)

        def call(a: Array, *rest: Array, function: Callable = function, inner=inner) -> PyTree:
            return function(a, axis=inner, **dict(zip(names, rest, strict=True)))

        for done, axis in reversed(list(enumerate(others[:count]))):
            call = jax.vmap(call, [axis - done if t.ndim == rank else None for t in types])
        yield call
