"""Where a program's values go: which reach the result as numbers, and whether it can be −inf."""

import jax.numpy as jnp
import numpy as np

from ..program import Program, Var


def may_be_minus_infinity(program: Program) -> bool:
    """Whether it has a branch of −inf, as a log-density does outside its support."""
    cases = (var for eqn in program.eqns if eqn.name == "select_n" for var in eqn.inputs[1:])
    return any(np.isneginf(program.uniform_value(var) or 0) for var in cases)


def computes_with(program: Program, source: Var, mask_rank: int = 0) -> bool:
    """Whether `source` reaches the result as a number: not as an index, a condition or a key.

    If it is a mask, with `mask_rank` axes, products with it do not count either.
    """
    return any(_carried(program, {source}, {*("mul", "dot_general")[:mask_rank]}))


def _carried(program: Program, sources: set[Var], stops: set[str]) -> list[bool]:
    """Which outputs the sources reach as numbers, without passing a primitive in `stops`."""
    reached = set(sources)
    for eqn in program.eqns:
        if eqn.name in stops or reached.isdisjoint(eqn.quantities):
            continue
        bodies = [] if eqn.name.startswith("scatter") else list(eqn.subprograms())
        outputs = [] if bodies else list(eqn.outputs)
        for body in bodies:
            # A body's inputs are the last of its equation's operands.
            pairs = zip(body.inputs[::-1], eqn.inputs[::-1], strict=False)
            found = _carried(body, {inner for inner, outer in pairs if outer in reached}, stops)
            outputs += [var for var, flag in zip(eqn.outputs, found, strict=False) if flag]
        reached.update(var for var in outputs if program.has_kind(var, jnp.number))
    return [var in reached for var in program.outputs]
