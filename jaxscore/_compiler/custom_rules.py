"""What a custom derivative does, learnt by tracing it and comparing the steps."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jaxtyping import Array, PyTree

from .compile_cache import describe_program, remembered
from .primitives import CUSTOM_JVP, CUSTOM_VJP
from .program import Program, Step, trace


def trace_rule(
    run: Callable[..., PyTree], types: Sequence[ShapedArray], moving: Sequence[int]
) -> Program:
    """From the operands and the tangents of those `moving`, to the results and their tangents."""

    def differentiate(operands: list[Array], tangents: list[Array]) -> PyTree:
        return jax.jvp(_of_moving(run, operands, moving), [operands[i] for i in moving], tangents)

    return trace(differentiate, list(types), [types[i] for i in moving])


def tangents_by_reverse_mode(
    function: Callable[..., PyTree], primals: Sequence[Array], tangents: Sequence[Array]
) -> PyTree:
    """What `jax.jvp` would give, for a function that has a `custom_vjp` and so no forward mode."""
    results, pull_back = jax.vjp(function, *primals)
    return jax.vjp(pull_back, jax.tree.map(jnp.zeros_like, results))[1](tuple(tangents))[0]


def trace_reverse_rule(
    run: Callable[..., PyTree], types: Sequence[ShapedArray], moving: Sequence[int]
) -> Program:
    """As `trace_rule`, by reverse mode."""

    def differentiate(operands: list[Array], tangents: list[Array]) -> PyTree:
        function, primals = _of_moving(run, operands, moving), [operands[i] for i in moving]
        results = jax.vjp(function, *primals)[0]
        return results, tangents_by_reverse_mode(function, primals, tangents)

    return trace(differentiate, list(types), [types[i] for i in moving])


def _of_moving(
    run: Callable[..., PyTree], operands: Sequence[Array], moving: Sequence[int]
) -> Callable[..., PyTree]:
    def function(*varied: Array) -> PyTree:
        given = dict(zip(moving, varied, strict=True))
        return run(*(given.get(i, operand) for i, operand in enumerate(operands)))

    return function


def calls_itself(
    rule: Program, moving: Sequence[int], tracer: Callable[..., Program] = trace_rule
) -> bool:
    """Whether a rule, as `tracer` gave it, gets its results from a call that has the same rule."""
    inputs, outputs = rule.inputs[: -len(moving)], rule.outputs[: len(rule.outputs) // 2]
    value = rule.replace(inputs=inputs).yielding(outputs)
    if [step.name for step in value.steps] not in ([CUSTOM_JVP], [CUSTOM_VJP]):
        return False
    again = tracer(value, [rule.types[slot] for slot in inputs], moving)
    return describe_program(again) == describe_program(rule)


def is_call_of(
    program: Program, step: Step, kind: str, candidates: Iterable[Callable[..., PyTree]]
) -> bool:
    """Whether a `custom_jvp`'s body and rule are, step for step, those of a function of `kind`."""
    types = tuple(program.types[slot] for slot in step.inputs)
    moving = [i for i, slot in enumerate(step.inputs) if program.has_kind(slot, jnp.inexact)]
    values = list(map(describe_program, step.subprograms()))

    def standard_rules() -> list[Hashable]:
        rules = []
        for function in candidates:
            with contextlib.suppress(TypeError, ValueError):  # The operands may not suit it.
                (call,) = trace(function, *types).steps
                if list(map(describe_program, call.subprograms())) == values:
                    rules.append(describe_program(trace_rule(call.run, types, moving)))
        return rules

    rules = remembered((kind, *values), standard_rules)
    return bool(rules) and describe_program(trace_rule(step.run, types, moving)) in rules


def without_normaliser_rules(program: Program) -> Program | None:
    """The same function, to be traced again, or None if no `logsumexp` or `softmax` hides steps.

    Later versions of JAX give these a rule that equals the derivative of the body.
    """
    opened = program.rewritten(_opened)
    return None if opened is program else opened


def _opened(program: Program, step: Step) -> Step:
    if step.name != CUSTOM_JVP:
        return step
    (body,) = step.subprograms()
    maxima = [inner for inner in body.steps if inner.name == "reduce_max"]
    if len(maxima) != 1 or not _is_normaliser(program, step, body, maxima[0]):
        return step
    # The maximum only guards against overflow: the result does not depend on it.
    shift = maxima[0].replace(run=lambda a: maxima[0].run(jax.lax.stop_gradient(a)))
    return step.replace(run=body.rewritten(lambda _, inner: shift if inner is maxima[0] else inner))


def _is_normaliser(program: Program, step: Step, body: Program, maximum: Step) -> bool:
    types = [program.types[slot] for slot in step.inputs]
    floats = sum(program.has_kind(slot, jnp.inexact) for slot in step.inputs)
    rank, axes = len(body.shape(maximum.inputs[0])), tuple(maximum.params["axes"])
    return is_call_of(program, step, "normaliser", _normalisers(types, floats, rank, axes))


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
