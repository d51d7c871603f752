"""Rewrite a function so that JAX gets its derivatives right at ties, and at powers of zero.

JAX breaks each tie for itself: `max` takes the mean of two slopes, `abs` the slope on the right,
`where(x > 0)` that on the left. A smooth function made of such pieces then gets a derivative that
is none of its own. Here every piece takes the branch that holds just beyond x in one direction.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..analyses.custom_rules import is_call_of
from ..degree import is_natural
from ..primitives import CONSTANT_IN_PIECES, CUSTOM_JVP
from ..program import Equation, Program, Values, Var, execute, trace_if_possible

_Run = Callable[..., Sequence[Array]]
_ORDERINGS = frozenset({"ge", "gt", "le", "lt"})
_KEEP_SIGN = frozenset({"broadcast_in_dim", "convert_element_type", "reduce_sum", "reshape"})
# A fit takes four derivatives, of which JAX gets those beyond the k-th of 0ᵏ wrong: 0 × ∞.
_LOW_POWERS = range(4)


def with_ties_broken(
    f: Callable[[PyTree], Array], *, in_x: bool = True
) -> Callable[[PyTree], Array]:
    """`f` with the same values, and consistent derivatives: in x too, only if `in_x`."""
    sound: set[Hashable] = set()

    def function(x: PyTree) -> Array:
        leaves, tree = jax.tree.flatten(x)
        kind = tree, *map(jax.typeof, leaves)
        if kind in sound or not (program := trace_if_possible(f, x)):
            return f(x)
        rewritten = with_exact_singularities(program, in_x)
        if in_x and (ties := _ties(rewritten)):
            return _from_one_side(rewritten, ties, leaves)
        if rewritten is not program:
            return jnp.asarray(rewritten(*leaves)[0])
        sound.add(kind)
        return f(x)

    return function


def with_exact_singularities(program: Program, in_x: bool) -> Program:
    """Rewrite powers of 0 and sorted pairs, whose derivatives are wrong in the parameters too."""
    if not any(eqn.name in ("min", "pow") for eqn in program.eqns):
        return program
    traced = program.traced
    moving = traced | program.varying if in_x else traced
    pairs = {
        name: {tuple(map(program.origin, s.inputs)) for s in program.eqns if s.name == name}
        for name in ("min", "max")
    }
    ordered = pairs["min"] & pairs["max"]

    def rewrite(program: Program, eqn: Equation) -> Equation:
        if moving.isdisjoint(eqn.inputs) or not program.has_kind(eqn.inputs[0], jnp.floating):
            return eqn
        if eqn.name in pairs and tuple(map(program.origin, eqn.inputs)) in ordered:
            # `betaln` sorts its arguments so. At a tie, each result must be one of them.
            side = int(eqn.name == "max")
            run = lambda *ab: [jnp.where(ab[0] == ab[1], ab[side], *eqn.run(*ab))]  # noqa: E731
            return eqn.replace(run=run)
        if eqn.name != "pow" or eqn.inputs[0] not in moving:
            return eqn
        exponent = eqn.inputs[1]
        if (literal := program.literals.get(exponent)) is not None:
            is_low = is_natural(literal + 1) and int(literal) in _LOW_POWERS
            return eqn.replace(run=lambda x, _: [x ** int(literal)]) if is_low else eqn
        # A single exponent that may be estimated is whole only in passing.
        is_fitted = exponent in traced and program.has_kind(program.origin(exponent), jnp.floating)
        if is_fitted and program.size(program.origin(exponent)) == 1:
            return eqn
        return eqn.replace(run=functools.partial(_power, eqn.run))

    return program.rewritten(rewrite)


def _power(power: _Run, x: Array, y: Array) -> list[Array]:
    cases = [(x == 0) & (y == k) for k in _LOW_POWERS]
    (result,) = power(jnp.where(functools.reduce(jnp.logical_or, cases), 1, x), y)
    for k, case in zip(_LOW_POWERS, cases, strict=True):
        result = jnp.where(case, jnp.where(case, x, 0) ** k, result)
    return [result]


def _ties(program: Program) -> dict[Equation, tuple[Var, ...]]:
    """The equations with ties to break, and what each compares. Empty if JAX is consistent."""
    if not any(eqn.name in ("abs", "clamp", "max", "min", "sign") for eqn in program.eqns):
        return {}
    active, ties = _differentiated(program), {}
    for eqn in program.eqns:
        if not active.isdisjoint(eqn.outputs):
            compared = _compared(program, eqn)
            if not active.isdisjoint(compared):
                ties[eqn] = compared
    names = [eqn.name for eqn in ties]
    if names == ["abs"] or {*names} <= {"select_n"} or {*names} == {CUSTOM_JVP}:
        return {}
    has_effects = any(eqn.has_effects for eqn in program.eqns)
    return {} if has_effects or program.may_lack_forward_mode() else ties


def _differentiated(program: Program) -> set[Var]:
    """The values through which derivatives pass from x to the result, or to a comparison."""
    active, reaching = set(program.inputs), set(program.outputs)
    eqns = [eqn for eqn in program.eqns if eqn.name not in CONSTANT_IN_PIECES]
    for eqn in eqns:
        if not active.isdisjoint(eqn.inputs):
            active.update(eqn.outputs)
        active -= {s for s in eqn.outputs if not program.has_kind(s, jnp.inexact)}
    for eqn in reversed(program.eqns):
        if eqn.name not in ("is_finite", "stop_gradient") and reaching & {*eqn.outputs}:
            reaching.update(eqn.inputs)
    return {var for var in active & reaching if program.has_kind(var, jnp.inexact)}


def _compared(program: Program, eqn: Equation) -> tuple[Var, ...]:
    """The values whose order chooses an equation's branch, if it has branches that meet."""
    if not all(program.has_kind(var, jnp.floating) for var in eqn.outputs):
        return ()
    if eqn.name == "abs":
        (var,) = eqn.inputs
        is_real = program.has_kind(var, jnp.floating)
        return eqn.inputs if is_real and not _is_exponential(program, var) else ()
    if eqn.name in ("clamp", "max", "min") or _is_relu(program, eqn):
        return eqn.inputs
    if eqn.name == "mul":
        signs = (program.makers.get(var) for var in eqn.inputs)
        return next((sign.inputs for sign in signs if sign and sign.name == "sign"), ())
    test = program.makers.get(eqn.inputs[0]) if eqn.name == "select_n" else None
    # A branch of −inf marks the end of the support, where no pieces meet.
    if test and test.name in _ORDERINGS:
        meet = all(np.isfinite(program.uniform_value(var) or 0) for var in eqn.inputs[1:])
        return test.inputs if meet else ()
    return ()


def _is_exponential(program: Program, var: Var) -> bool:
    """Whether it is a sum of exponentials, of which `logsumexp` takes the absolute value."""
    while (eqn := program.makers.get(var)) and eqn.name in _KEEP_SIGN:
        var = eqn.inputs[0]
    return eqn is not None and eqn.name == "exp"


def _is_relu(program: Program, eqn: Equation) -> bool:
    if eqn.name != CUSTOM_JVP or len(eqn.inputs) != 1:
        return False
    is_maximum = [inner.name for inner in next(eqn.subprograms()).eqns] == ["max"]
    return is_maximum and is_call_of(program, eqn, "relu", [jax.nn.relu])


def _from_one_side(
    program: Program, ties: Mapping[Equation, tuple[Var, ...]], leaves: Sequence[Array]
) -> Array:
    """Run `program`, along with the slopes in one direction of whatever its ties compare."""
    values, rng = program.initial_values(*leaves), np.random.default_rng(0)
    compared = program.yielding(var for variables in ties.values() for var in variables)
    needed = _differentiated(compared)
    # Unequal entries, so that ties between coordinates are broken too.
    slopes: Values = {
        var: jnp.zeros_like(values[var]) + rng.uniform(1, 2, program.shape(var)).astype(kind)
        for var in program.inputs
        if var in needed and (kind := program.types[var].dtype)
    }
    for eqn in program.eqns:
        if eqn in ties:
            eqn = eqn.replace(run=_with_tie_broken(program, eqn, ties[eqn], values, slopes))
        execute(eqn, values)
        if outputs := [var for var in eqn.outputs if var in needed]:
            moving = [var for var in dict.fromkeys(eqn.inputs) if var in slopes]
            held = {var: jax.lax.stop_gradient(values[var]) for var in eqn.inputs}
            found = eqn.linearised(moving, outputs, held)(*(slopes[var] for var in moving))
            slopes.update(zip(outputs, found, strict=True))
    return values[program.outputs[0]]


def _with_tie_broken(
    program: Program, eqn: Equation, compared: Sequence[Var], values: Values, slopes: Values
) -> _Run:
    """The equation, taking at an exact tie the branch that holds just beyond it."""

    def passes(a: Var | None, b: Var | None) -> Array:
        """Whether a equals b here, and exceeds it just beyond. None stands for zero."""
        (here_a, slope_a), (here_b, slope_b) = (
            (0, 0) if var is None else (values[var], slopes.get(var, 0)) for var in (a, b)
        )
        return jnp.logical_and(here_a == here_b, slope_a > slope_b)

    first, second = compared[0], compared[1] if len(compared) > 1 else None
    rises, falls = passes(first, second), passes(second, first)

    def branches(*operands: Array) -> list[tuple[Array, Array]]:
        a, b = operands[0], operands[-1]
        if eqn.name == "abs":
            return [(rises, a), (falls, -a)]
        if eqn.name == CUSTOM_JVP:
            return [(rises, a)]
        if eqn.name in ("max", "min"):
            return [(rises, a), (falls, b)] if eqn.name == "max" else [(rises, b), (falls, a)]
        if eqn.name == "clamp":
            x, (_, middle, top) = operands[1], compared
            return [(rises, a), (falls, x), (passes(middle, top), b), (passes(top, middle), x)]
        if eqn.name == "mul":
            sign = program.makers.get(eqn.inputs[0])
            other = b if sign and sign.name == "sign" else a
            return [(rises & (other == 0), other), (falls & (other == 0), -other)]
        # Where the branches of a `where` do not meet, its value must stand.
        is_greater = program.makers[eqn.inputs[0]].name in ("ge", "gt")
        above, below = (b, operands[1]) if is_greater else (operands[1], b)
        return [(rises & (above == below), above), (falls & (above == below), below)]

    def run(*operands: Array) -> list[Array]:
        (result,) = eqn.run(*operands)
        for condition, branch in branches(*operands):
            result = jnp.where(condition, branch, result)
        return [result]

    return run
