"""Restate a function so that JAX gets its derivatives right at ties, and at powers of zero.

JAX settles each tie for itself: `max` takes the mean of two slopes, `abs` the slope on the right,
`where(x > 0)` that on the left. A smooth function made of such pieces then gets a derivative that
is none of its own. Here every piece takes the branch that holds just beyond x in one direction.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, PyTree

from ..compile_cache import describe_program
from ..custom_rules import trace_rule
from ..degree import is_natural
from ..primitives import CONSTANT_IN_PIECES, CUSTOM_JVP
from ..program import Program, Slot, Step, Values, trace

_Run = Callable[..., Sequence[Array]]
_ORDERINGS = frozenset({"ge", "gt", "le", "lt"})
_KEEP_SIGN = frozenset({"broadcast_in_dim", "convert_element_type", "reduce_sum", "reshape"})
# A fit takes four derivatives, of which JAX gets those beyond the k-th of 0ᵏ wrong: 0 × ∞.
_LOW_POWERS = range(4)


def mended(f: Callable[[PyTree], Array], *, in_x: bool = True) -> Callable[[PyTree], Array]:
    """`f` with the same values. Ties in x are settled only if `in_x`."""
    sound: set[Hashable] = set()

    def function(x: PyTree) -> Array:
        leaves, tree = jax.tree.flatten(x)
        if (kind := (tree, *map(jax.typeof, leaves))) in sound:
            return f(x)
        try:
            program = trace(f, x)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return f(x)  # Python control flow on x cannot be traced.
        restated = _restated(program, in_x)
        if in_x and (ties := _ties(restated)):
            return _from_one_side(restated, ties, leaves)
        if restated is not program:
            return jnp.asarray(restated(*leaves)[0])
        sound.add(kind)
        return f(x)

    return function


def _restated(program: Program, in_x: bool) -> Program:
    """With the steps replaced that are wrong in the parameters as well as in x."""
    if not any(step.name in ("min", "pow") for step in program.steps):
        return program
    traced = program.descendants(s for s, c in program.constants.items() if isinstance(c, Tracer))
    moving = traced | program.descendants(program.inputs) if in_x else traced
    pairs = {
        name: {tuple(map(program.origin, s.inputs)) for s in program.steps if s.name == name}
        for name in ("min", "max")
    }
    ordered = pairs["min"] & pairs["max"]

    def restate(program: Program, step: Step) -> Step:
        if moving.isdisjoint(step.inputs) or not program.has_kind(step.inputs[0], jnp.floating):
            return step
        if step.name in pairs and tuple(map(program.origin, step.inputs)) in ordered:
            # `betaln` sorts its arguments so. At a tie, each result must be one of them.
            side = int(step.name == "max")
            run = lambda *ab: [jnp.where(ab[0] == ab[1], ab[side], *step.run(*ab))]  # noqa: E731
            return step.replace(run=run)
        if step.name != "pow" or step.inputs[0] not in moving:
            return step
        exponent = step.inputs[1]
        if (literal := program.literals.get(exponent)) is not None:
            is_low = is_natural(literal + 1) and int(literal) in _LOW_POWERS
            return step.replace(run=lambda x, _: [x ** int(literal)]) if is_low else step
        # A single exponent that may be estimated is whole only in passing.
        is_fitted = exponent in traced and program.has_kind(program.origin(exponent), jnp.floating)
        if is_fitted and program.size(program.origin(exponent)) == 1:
            return step
        return step.replace(run=functools.partial(_power, step.run))

    return program.rewritten(lambda p, step: restate(p, step) if step.inputs else step)


def _power(power: _Run, x: Array, y: Array) -> list[Array]:
    cases = [(x == 0) & (y == k) for k in _LOW_POWERS]
    (result,) = power(jnp.where(functools.reduce(jnp.logical_or, cases), 1, x), y)
    for k, case in zip(_LOW_POWERS, cases, strict=True):
        result = jnp.where(case, jnp.where(case, x, 0) ** k, result)
    return [result]


def _ties(program: Program) -> dict[Step, tuple[Slot, ...]]:
    """The steps to settle, each with the values that it compares. Empty if JAX is consistent."""
    if not any(step.name in ("abs", "clamp", "max", "min", "sign") for step in program.steps):
        return {}
    active, ties = _differentiated(program), {}
    for step in program.steps:
        if not active.isdisjoint(step.outputs):
            compared = _compared(program, step)
            if not active.isdisjoint(compared):
                ties[step] = compared
    names = [step.name for step in ties]
    if names == ["abs"] or {*names} <= {"select_n"} or {*names} == {CUSTOM_JVP}:
        return {}
    has_effects = any(step.has_effects for step in program.steps)
    return {} if has_effects or program.may_lack_forward_mode() else ties


def _differentiated(program: Program) -> set[Slot]:
    """The values through which derivatives pass from x to the result, or to a comparison."""
    active, reaching = set(program.inputs), set(program.outputs)
    steps = [step for step in program.steps if step.name not in CONSTANT_IN_PIECES]
    for step in steps:
        if not active.isdisjoint(step.inputs):
            active.update(step.outputs)
        active -= {s for s in step.outputs if not program.has_kind(s, jnp.inexact)}
    for step in reversed(program.steps):
        if step.name not in ("is_finite", "stop_gradient") and reaching & {*step.outputs}:
            reaching.update(step.inputs)
    return {slot for slot in active & reaching if program.has_kind(slot, jnp.inexact)}


def _compared(program: Program, step: Step) -> tuple[Slot, ...]:
    if not all(program.has_kind(slot, jnp.floating) for slot in step.outputs):
        return ()
    if step.name == "abs":
        (slot,) = step.inputs
        is_real = program.has_kind(slot, jnp.floating)
        return step.inputs if is_real and not _is_exponential(program, slot) else ()
    if step.name in ("clamp", "max", "min") or _is_relu(program, step):
        return step.inputs
    if step.name == "mul":
        signs = (program.makers.get(slot) for slot in step.inputs)
        return next((sign.inputs for sign in signs if sign and sign.name == "sign"), ())
    test = program.makers.get(step.inputs[0]) if step.name == "select_n" else None
    # A branch of −inf marks the end of the support, where no pieces meet.
    if test and test.name in _ORDERINGS:
        meet = all(np.isfinite(program.uniform_value(slot) or 0) for slot in step.inputs[1:])
        return test.inputs if meet else ()
    return ()


def _is_exponential(program: Program, slot: Slot) -> bool:
    """Whether it is a sum of exponentials, of which `logsumexp` takes the absolute value."""
    while (step := program.makers.get(slot)) and step.name in _KEEP_SIGN:
        slot = step.inputs[0]
    return step is not None and step.name == "exp"


def _is_relu(program: Program, step: Step) -> bool:
    if step.name != CUSTOM_JVP or len(step.inputs) != 1:
        return False
    if [inner.name for inner in next(step.subprograms()).steps] != ["max"]:
        return False
    types = [program.types[step.inputs[0]]]
    rules = (trace_rule(run, types, [0]) for run in (step.run, lambda a: [jax.nn.relu(a)]))
    return len({*map(describe_program, rules)}) == 1


def _from_one_side(
    program: Program, ties: Mapping[Step, tuple[Slot, ...]], leaves: Sequence[Array]
) -> Array:
    """Run `program`, along with the slopes in one direction of whatever its ties compare."""
    values, rng = program.initial_values(*leaves), np.random.default_rng(0)
    compared = program.yielding(slot for slots in ties.values() for slot in slots)
    needed = _differentiated(compared)
    # Unequal entries, so that ties between coordinates are broken too.
    slopes: Values = {
        slot: jnp.zeros_like(values[slot]) + rng.uniform(1, 2, program.shape(slot)).astype(kind)
        for slot in program.inputs
        if slot in needed and (kind := program.types[slot].dtype)
    }
    for step in program.steps:
        if step in ties:
            step = step.replace(run=_settled(program, step, ties[step], values, slopes))
        results = step.run(*(values[slot] for slot in step.inputs))
        values.update(zip(step.outputs, results, strict=True))
        if outputs := [slot for slot in step.outputs if slot in needed]:
            moving = [slot for slot in dict.fromkeys(step.inputs) if slot in slopes]
            held = {slot: jax.lax.stop_gradient(values[slot]) for slot in step.inputs}
            found = step.linearised(moving, outputs, held)(*(slopes[slot] for slot in moving))
            slopes.update(zip(outputs, found, strict=True))
    return values[program.outputs[0]]


def _settled(
    program: Program, step: Step, compared: Sequence[Slot], values: Values, slopes: Values
) -> _Run:
    """The step, taking at an exact tie the branch that holds just beyond it."""

    def passes(a: Slot | None, b: Slot | None) -> Array:
        """Whether a equals b here, and exceeds it just beyond. None stands for zero."""
        (here_a, slope_a), (here_b, slope_b) = (
            (0, 0) if slot is None else (values[slot], slopes.get(slot, 0)) for slot in (a, b)
        )
        return jnp.logical_and(here_a == here_b, slope_a > slope_b)

    first, second = compared[0], compared[1] if len(compared) > 1 else None
    rises, falls = passes(first, second), passes(second, first)

    def branches(*operands: Array) -> list[tuple[Array, Array]]:
        a, b = operands[0], operands[-1]
        if step.name == "abs":
            return [(rises, a), (falls, -a)]
        if step.name == CUSTOM_JVP:
            return [(rises, a)]
        if step.name in ("max", "min"):
            return [(rises, a), (falls, b)] if step.name == "max" else [(rises, b), (falls, a)]
        if step.name == "clamp":
            x, (_, middle, top) = operands[1], compared
            return [(rises, a), (falls, x), (passes(middle, top), b), (passes(top, middle), x)]
        if step.name == "mul":
            sign = program.makers.get(step.inputs[0])
            other = b if sign and sign.name == "sign" else a
            return [(rises & (other == 0), other), (falls & (other == 0), -other)]
        # Where the branches of a `where` do not meet, its value must stand.
        is_greater = program.makers[step.inputs[0]].name in ("ge", "gt")
        above, below = (b, operands[1]) if is_greater else (operands[1], b)
        return [(rises & (above == below), above), (falls & (above == below), below)]

    def run(*operands: Array) -> list[Array]:
        (result,) = step.run(*operands)
        for condition, branch in branches(*operands):
            result = jnp.where(condition, branch, result)
        return [result]

    return run
