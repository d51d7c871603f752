"""Run a function on numbers far outside the floating-point range, such as exp(±1000).

A number is held as mantissa × exp(scale). The scale is a whole number with no derivative, so it
adds exactly. The mantissa stays near 1 and carries all the derivatives, so they cannot overflow.
A primitive that is not handled here runs on ordinary floats, and has only their range.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int

from .._core.types import Scalar
from .compile_cache import describe_program
from .primitives import CONSTANT_IN_PIECES, CUSTOM_JVP, INLINED, MOVES
from .program import Equation, Program, Var, trace

# The scale of an exact zero, and minus that of an infinity.
_ZERO_SCALE = -1e30
# A weight of zero stands for the limit from above, taken at exp(this × the other weights' spread).
_VANISHING = -1e4
# Beyond this difference of scales, the smaller number is lost in rounding.
_NEGLIGIBLE = 40
# A mantissa stays in range under these powers, which then need no logarithm.
_SAFE_EXPONENTS = range(-4, 5)


class _Scaled(NamedTuple):
    """The number `mantissa` × exp(`scale`)."""

    mantissa: Array
    scale: Array

    def relative_to(self, scale: Array) -> Array:
        return self.mantissa * jnp.exp(self.scale - scale)

    def narrowed(self) -> Array:
        # Two factors, since a small mantissa may bring a large scale back into range.
        factor = jnp.exp(self.scale / 2)
        return self.checked().mantissa * factor * factor

    def checked(self) -> "_Scaled":
        """The same, but NaN for a zero times an overflow, which may hide a number of any size."""
        lost = (self.mantissa == 0) & (self.scale > math.log(jnp.finfo(self.scale.dtype).max))
        return _Scaled(jnp.where(lost, jnp.nan, self.mantissa), self.scale)


_Number = _Scaled | Array


def slopes_at_exponentials(
    functions: Sequence[Callable[[Array], Scalar]],
    choices: Int[Array, " points"],
    logs: Float[Array, "points size"],
    directions: Float[Array, "points size"],
) -> Float[Array, " points"]:
    """For each point, the slope of its choice of 1-homogeneous function at exp(`logs`)."""
    like = jax.ShapeDtypeStruct(logs.shape[1:], logs.dtype)
    # Functions that differ only in their constants, such as weighted copies, share one program.
    alike: dict[Hashable, dict[int, Program]] = {}
    for number, f in enumerate(functions):
        slope = trace(lambda a, v, f=f: jax.jvp(f, (a,), (v,))[1], like, like, inline=INLINED)
        eqns = slope.replace(literals={}, constants={})
        alike.setdefault(describe_program(eqns) if len(functions) > 1 else 0, {})[number] = slope

    def at(choice: Array, logs: Array, direction: Array) -> Scalar:
        logs = logs - stop_gradient(jnp.max(logs))
        vanishes = logs == -jnp.inf
        spread = 1 - stop_gradient(jnp.min(jnp.where(vanishes, 0, logs)))
        logs, total = jnp.where(vanishes, _VANISHING * spread, logs), jnp.zeros((), logs.dtype)
        for group in alike.values():
            matches = choice == np.array(list(group))
            chosen = len(alike) == 1 or jnp.any(matches)
            program = _select(list(group.values()), jnp.argmax(matches))
            (slope,) = _run(program, [_exp(jnp.where(chosen, logs, 0)), _constant(direction)])
            total += jnp.where(chosen, _narrow(slope), 0).astype(total.dtype)
        return total

    return jax.vmap(at)(choices, logs, directions)


def _select(programs: Sequence[Program], index: Array) -> Program:
    """One of several programs that have the same equations."""
    first, picked = programs[0], {}
    tables = [{**program.literals, **program.constants} for program in programs]
    for var in tables[0] if len(programs) > 1 else ():
        options = [table[var] for table in tables]
        if any(isinstance(option, Tracer) for option in options):
            picked[var] = jnp.stack(options)[index]
        elif not (np.array(options) == np.asarray(options[0])).all():
            value = jnp.asarray(np.array(options), first.types[var].dtype)[index]
            picked[var] = _constant(value) if first.has_kind(var, jnp.floating) else value
    return first.replace(constants={**first.constants, **picked})


def _run(program: Program, arguments: Sequence[_Number]) -> list[_Number]:
    """Run `program`, on scaled numbers wherever an equation has a form for them."""
    values: dict[Var, _Number] = {**program.literals, **program.constants}
    values.update(zip(program.inputs, arguments, strict=True))
    # A zero that may have a derivative must keep an ordinary scale, or sums would drop it.
    given = {var: value for var, value in values.items() if not isinstance(value, _Scaled)}
    traced = program.descendants(s for s, value in given.items() if isinstance(value, Tracer))

    def as_scaled(var: Var) -> _Number:
        value = values[var]
        if isinstance(value, _Scaled) or not program.has_kind(var, jnp.floating):
            return value
        value = jnp.asarray(value, program.types[var].dtype)
        return _plain(value) if var in traced else _constant(value)

    for eqn in program.eqns:
        operands = [values[var] for var in eqn.inputs]
        if not any(isinstance(operand, _Scaled) for operand in operands):
            results = eqn.run(*operands)
        elif eqn.name == CUSTOM_JVP and _is_smooth(body := next(eqn.subprograms())):
            results = _run(body, operands)
        elif _has_scaled_form(program, eqn):
            results = _FORMS[eqn.name](eqn, *map(as_scaled, eqn.inputs))
        else:
            results = [
                _plain(result) if program.has_kind(var, jnp.floating) else result
                for var, result in zip(eqn.outputs, eqn.run(*map(_narrow, operands)), strict=True)
            ]
        values.update(zip(eqn.outputs, results, strict=True))
    return [values[var] for var in program.outputs]


def _is_smooth(body: Program) -> bool:
    """Whether a function with a custom derivative, such as `xlogy`, can do without it."""
    names = {eqn.name for eqn in body.all_eqns()}
    # The maximum in `softmax` or `logsumexp` is only a shift, which cancels.
    return names >= {"reduce_max", "exp", "reduce_sum"} or names.isdisjoint(
        CONSTANT_IN_PIECES | {"abs", "clamp", "max", "min", "reduce_max", "reduce_min"}
    )


def _has_scaled_form(program: Program, eqn: Equation) -> bool:
    kind = jnp.bool_ if _FORMS.get(eqn.name) in (_compare, _of_mantissa_alone) else jnp.floating
    return eqn.name in _FORMS and all(program.has_kind(var, kind) for var in eqn.outputs)


def _narrow(value: _Number) -> Array:
    return value.narrowed() if isinstance(value, _Scaled) else value


def _plain(value: Array) -> _Scaled:
    return _Scaled(value, jnp.zeros_like(value))


def _constant(value: Array) -> _Scaled:
    scale = jnp.where(value == 0, _ZERO_SCALE, jnp.where(jnp.isinf(value), -_ZERO_SCALE, 0))
    return _Scaled(value, scale.astype(value.dtype))


def _exp(value: Array) -> _Scaled:
    scale = jnp.clip(jnp.round(stop_gradient(value)), _ZERO_SCALE, -_ZERO_SCALE)
    return _Scaled(jnp.exp(value - scale), scale)


def _log(value: _Scaled) -> Array:
    return jnp.log(value.mantissa) + value.scale


def _log1p(eqn: Equation, value: _Scaled) -> list[_Scaled]:
    tiny, huge = value.scale < -_NEGLIGIBLE, value.scale > _NEGLIGIBLE
    moderate = _Scaled(value.mantissa, jnp.where(tiny | huge, _ZERO_SCALE, value.scale))
    large = _log(_Scaled(jnp.where(huge, value.mantissa, 1), value.scale))
    mantissa = jnp.select([tiny, huge], [value.mantissa, large], jnp.log1p(moderate.narrowed()))
    return [_Scaled(mantissa, jnp.where(tiny, value.scale, 0))]


def _power(
    base: _Scaled, exponent: Array | float, of_mantissa: Callable[..., Sequence[Array]]
) -> list[_Scaled]:
    # The mantissa's size moves into the scale first, or a large exponent would overflow it.
    size = jnp.abs(stop_gradient(base.mantissa))
    size = jnp.where(size > 0, size, 1)
    whole = _exp(exponent * base.scale)
    rest = _exp(exponent * jnp.log(size))
    mantissa = of_mantissa(base.mantissa / size)[0] * whole.mantissa * rest.mantissa
    return [_Scaled(mantissa, whole.scale + rest.scale)]


def _fixed_power(eqn: Equation, base: _Scaled) -> list[_Scaled]:
    exponent = _EXPONENTS.get(eqn.name) or eqn.params["y"]
    if exponent in _SAFE_EXPONENTS:
        return [_Scaled(eqn.run(base.mantissa)[0], exponent * base.scale)]
    return _power(base, exponent, eqn.run)


def _pow(eqn: Equation, base: _Scaled, exponent: _Number) -> list[_Scaled]:
    exponent = _narrow(exponent)
    return _power(base, exponent, lambda mantissa: eqn.run(mantissa, exponent))


def _move(eqn: Equation, *operands: _Number) -> list[_Scaled]:
    """Apply an equation that only copies entries to mantissas and scales alike."""
    mantissas = eqn.run(*(o.mantissa if isinstance(o, _Scaled) else o for o in operands))
    scales = eqn.run(*(o.scale if isinstance(o, _Scaled) else o for o in operands))
    return list(map(_Scaled, mantissas, scales))


def _of_mantissa_alone(eqn: Equation, value: _Scaled) -> Sequence[Array]:
    return eqn.run(value.mantissa)


def _compare(eqn: Equation, left: _Scaled, right: _Scaled) -> Sequence[Array]:
    scale = jnp.maximum(left.scale, right.scale)
    return eqn.run(left.relative_to(scale), right.relative_to(scale))


def _add(eqn: Equation, left: _Scaled, right: _Scaled) -> list[_Scaled]:
    return [_Scaled(_compare(eqn, left, right)[0], jnp.maximum(left.scale, right.scale))]


def _sum(value: _Scaled, axes: Sequence[int]) -> list[_Scaled]:
    axes = tuple(axes)
    scale = jnp.max(value.scale, axes, keepdims=True, initial=_ZERO_SCALE)
    return [_Scaled(jnp.sum(value.relative_to(scale), axes), jnp.squeeze(scale, axes))]


def _cumsum(eqn: Equation, value: _Scaled) -> list[_Scaled]:
    def add(left: _Scaled, right: _Scaled) -> _Scaled:
        scale = jnp.maximum(left.scale, right.scale)
        return _Scaled(left.relative_to(scale) + right.relative_to(scale), scale)

    return [jax.lax.associative_scan(add, value, eqn.params["reverse"], eqn.params["axis"])]


def _dot(eqn: Equation, left: _Scaled, right: _Scaled) -> list[_Scaled]:
    contracting, batch = eqn.params["dimension_numbers"]
    counts = [side.mantissa.ndim - len(contracting[0]) - len(batch[0]) for side in (left, right)]

    def aligned(value: _Scaled, side: int) -> _Scaled:
        """With the axes (batch, left's own, right's own, contracted)."""
        own = np.setdiff1d(range(value.scale.ndim), [*batch[side], *contracting[side]]).tolist()
        first = len(batch[0]) + (0 if side else counts[0])
        order = [*batch[side], *own, *contracting[side]]
        new = range(first, first + counts[1 - side])
        return _Scaled(*(jnp.expand_dims(part.transpose(order), tuple(new)) for part in value))

    left, right = aligned(left, 0), aligned(right, 1)
    terms = _Scaled(left.mantissa * right.mantissa, left.scale + right.scale).checked()
    return _sum(terms, range(terms.scale.ndim - len(contracting[0]), terms.scale.ndim))


def _extreme(value: _Scaled, axes: Sequence[int], largest: bool) -> list[_Scaled]:
    axes = tuple(axes)
    # The winner is the biggest entry on its side of 0, or else the smallest on the other side.
    favoured = value.mantissa > 0 if largest else value.mantissa < 0
    scale = jnp.where(
        jnp.any(favoured, axes, keepdims=True),
        jnp.max(jnp.where(favoured, value.scale, -jnp.inf), axes, keepdims=True),
        jnp.min(value.scale, axes, keepdims=True),
    )
    entries = value.mantissa * jnp.exp(jnp.minimum(value.scale - scale, _NEGLIGIBLE))
    return [_Scaled((jnp.max if largest else jnp.min)(entries, axes), jnp.squeeze(scale, axes))]


def _extreme_of_two(eqn: Equation, left: _Scaled, right: _Scaled) -> list[_Scaled]:
    pairs = (jnp.stack(jnp.broadcast_arrays(*pair)) for pair in zip(left, right, strict=True))
    return _extreme(_Scaled(*pairs), [0], eqn.name == "max")


_EXPONENTS = {"sqrt": 1 / 2, "rsqrt": -1 / 2, "cbrt": 1 / 3, "square": 2}
_FORMS: dict[str, Callable[..., Sequence[_Number]]] = {
    **dict.fromkeys(MOVES | {"convert_element_type", "copy", "select_n", "stop_gradient"}, _move),
    **dict.fromkeys(["add", "add_any", "sub"], _add),
    **dict.fromkeys(["eq", "ge", "gt", "le", "lt", "ne"], _compare),
    **dict.fromkeys([*_EXPONENTS, "integer_pow"], _fixed_power),
    **dict.fromkeys(["max", "min"], _extreme_of_two),
    "abs": lambda eqn, a: [_Scaled(jnp.abs(a.mantissa), a.scale)],
    "cumsum": _cumsum,
    "div": lambda eqn, a, b: [_Scaled(a.mantissa / b.mantissa, a.scale - b.scale).checked()],
    "dot_general": _dot,
    "exp": lambda eqn, a: [_exp(a.narrowed())],
    "is_finite": _of_mantissa_alone,
    "log": lambda eqn, a: [_plain(_log(a))],
    "log1p": _log1p,
    "mul": lambda eqn, a, b: [_Scaled(a.mantissa * b.mantissa, a.scale + b.scale).checked()],
    "neg": lambda eqn, a: [_Scaled(-a.mantissa, a.scale)],
    "pow": _pow,
    "reduce_max": lambda eqn, a: _extreme(a, eqn.params["axes"], True),
    "reduce_min": lambda eqn, a: _extreme(a, eqn.params["axes"], False),
    "reduce_prod": lambda eqn, a: [
        _Scaled(eqn.run(a.mantissa)[0], jnp.sum(a.scale, tuple(eqn.params["axes"])))
    ],
    "reduce_sum": lambda eqn, a: _sum(a, eqn.params["axes"]),
    "sign": lambda eqn, a: [_plain(jnp.sign(a.mantissa))],
}
