"""Inside `shard_map`, run on varying rows what was traced for rows that do not vary.

JAX wants a loop's carry, the branches of a `cond` and a tangent to vary just as their partners do,
which a model that starts its recurrence from 0.0 does not arrange. Plain equations adapt as they
run. Those with a body are built again here.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..analyses.custom_rules import trace_rule
from ..primitives import CHECKPOINTS, CUSTOM_JVP
from ..program import Equation, Program, Rewrite, flatten, varying_like
from .loops import carried_inputs

# A body, whose results vary as all its equation's operands do.
_Opener = Callable[[Program], Callable[..., list[Array]]]
_Pair = tuple[list[Array], list[Array]]


def for_varying_operands(program: Program, eqn: Equation) -> Equation:
    """Rewrite an equation with a body, so that its operands and results all vary alike."""
    return rebuilt(program, eqn, for_varying_operands, varying_like)


def rebuilt(
    program: Program, eqn: Equation, rewrite: Rewrite, cast: Callable[..., Array]
) -> Equation:
    """With a `rewrite` in its bodies, and `cast(value, *operands)` on all that enters or leaves."""
    if (build := _BUILDERS.get(eqn.name)) is None:
        return eqn

    def run(*operands: Array) -> Sequence[Array]:
        def opened(body: Program) -> Callable[..., list[Array]]:
            body = body.rewritten(rewrite)
            return lambda *args: [cast(result, *operands) for result in body(*args)]

        return build(program, eqn, opened, [cast(each, *operands) for each in operands])

    return eqn.replace(run=run)


def _scan(program: Program, eqn: Equation, opened: _Opener, operands: list[Array]) -> list[Array]:
    (body,) = eqn.subprograms()
    carried = carried_inputs(program, eqn, body)

    def advance(carry: list[Array], sliced: list[Array]) -> _Pair:
        results = opened(body)(*operands[: carried.start], *carry, *sliced)
        return results[: len(carry)], results[len(carry) :]

    settings = eqn.params["length"], eqn.params["reverse"]
    finals, stacked = jax.lax.scan(advance, operands[carried], operands[carried.stop :], *settings)
    return [*finals, *stacked]


def _while(_: Program, eqn: Equation, opened: _Opener, operands: list[Array]) -> list[Array]:
    test, body = (opened(flatten(eqn.params[key])) for key in ("cond_jaxpr", "body_jaxpr"))
    first = eqn.params["cond_nconsts"]
    last = first + eqn.params["body_nconsts"]
    return jax.lax.while_loop(
        lambda carry: test(*operands[:first], *carry)[0],
        lambda carry: body(*operands[first:last], *carry),
        operands[last:],
    )


def _cond(_: Program, eqn: Equation, opened: _Opener, operands: list[Array]) -> list[Array]:
    return jax.lax.switch(operands[0], list(map(opened, eqn.subprograms())), *operands[1:])


def _checkpoint(_: Program, eqn: Equation, opened: _Opener, operands: list[Array]) -> list[Array]:
    return jax.checkpoint(opened(*eqn.subprograms()))(*operands)  # pyright: ignore[reportPrivateImportUsage]


def _custom(program: Program, eqn: Equation, opened: _Opener, operands: list[Array]) -> list[Array]:
    call = jax.custom_jvp(opened(*eqn.subprograms()))

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(primals: Sequence[Array], tangents: Sequence[Array]) -> _Pair:
        moving = [
            i
            for i, t in enumerate(tangents)
            if isinstance(t, jax.Array) and jnp.issubdtype(t.dtype, jnp.inexact)
        ]
        rule = trace_rule(eqn.run, program.types_of(eqn.inputs), moving)
        results = opened(rule)(*primals, *(tangents[i] for i in moving))
        return results[: len(eqn.outputs)], results[len(eqn.outputs) :]

    return call(*operands)


_BUILDERS = {"scan": _scan, "while": _while, "cond": _cond, CUSTOM_JVP: _custom}
_BUILDERS |= dict.fromkeys(CHECKPOINTS, _checkpoint)
