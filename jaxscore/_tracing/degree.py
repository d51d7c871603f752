"""Prove a function's polynomial degree from its steps alone."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .loops import carried_inputs
from .primitives import CALLS, CHECKPOINTS, LINEAR, PRODUCTS
from .program import Program, Step


def polynomial_degree(program: Program, degrees: Sequence[float]) -> list[float]:
    """Upper bounds on the outputs' degrees, given the inputs'. Infinite means not proved.

    The bound holds wherever all values are finite: tests for finiteness count as constants.
    """
    known = dict(zip(program.inputs, degrees, strict=True))
    for step in program.steps:
        given = [known.get(slot, 0) for slot in step.inputs]
        if not all(map(program.is_array, step.inputs)):
            results = [math.inf] * len(step.outputs)
        elif not any(given):
            continue
        else:
            results = _step_degrees(program, step, given)
        for slot, degree in zip(step.outputs, results, strict=True):
            rounded = degree and not program.has_kind(slot, jnp.inexact)
            known[slot] = math.inf if rounded else degree
    return [known.get(slot, 0) for slot in program.outputs]


def _step_degrees(program: Program, step: Step, given: list[float]) -> list[float]:
    name, literal = step.name, program.literals.get(step.inputs[-1])
    if name in CALLS | CHECKPOINTS:
        return polynomial_degree(next(step.subprograms()), given)
    if name == "scan":
        return _scan_degrees(program, step, given)
    if name == "cond" and not given[0]:
        branches = [polynomial_degree(branch, given[1:]) for branch in step.subprograms()]
        return [max(degrees) for degrees in zip(*branches, strict=True)]
    if name == "is_finite" or (name == "eq" and literal is not None and np.isinf(literal)):
        degree = 0
    elif name in LINEAR or name == "select_n":
        degree = max(given)  # An index or predicate that varies is already infinite.
    elif name in PRODUCTS:
        degree = sum(given)
    elif name == "div" and not given[1]:
        degree = given[0]
    elif name in ("polynomial", "triangular_solve") and not given[0]:
        degree = max(given)  # Linear in all but their first operand.
    elif name == "square":
        degree = 2 * given[0]
    elif name == "integer_pow" and step.params["y"] >= 0:
        degree = step.params["y"] and step.params["y"] * given[0]
    elif name == "pow" and _is_natural(literal):
        degree = int(literal) * given[0]  # pyright: ignore[reportArgumentType]
    else:
        degree = math.inf
    return [degree] * len(step.outputs)


def _is_natural(value: Array | None) -> bool:
    return value is not None and not jnp.iscomplexobj(value) and bool(value > 0 and value % 1 == 0)


def _scan_degrees(program: Program, step: Step, given: list[float]) -> list[float]:
    (body,) = step.subprograms()
    carry = carried_inputs(program, step, body)
    count = carry.stop - carry.start
    for _ in range(count + 2):
        results = polynomial_degree(body, given)
        raised = list(map(max, given[carry], results[:count]))
        if raised == given[carry]:
            return [*raised, *results[count:]]
        given[carry] = raised
    return [math.inf] * len(step.outputs)
