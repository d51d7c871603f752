"""Jacobians of complex values, and of Fourier transforms.

Inner products take no conjugates, so holomorphic equations need nothing new. The others see each
basis as its real part plus i times its imaginary part, and then change only the scales.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from ...program import Values
from ..nodes import Node
from .factored import (
    Basis,
    Dense,
    Directions,
    Jacobian,
    Move,
    Places,
    Selection,
    Shape,
    Term,
    product,
    scale_of,
)
from .moves import broadcast, unbundled
from .squared_norms import KnownNorms, is_distinct

PART_PRIMITIVES = frozenset({"complex", "conj", "convert_element_type", "imag", "real"})
_Type = jax.lax.FftType
_INVERSES = {_Type.FFT: _Type.IFFT, _Type.RFFT: _Type.IRFFT}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Waves(KnownNorms):
    """A complex basis whose squares and squared `moduli` are known.

    `inverse` names the transform that undoes it, if it is the spectrum of x itself.
    """

    moduli: Float[Array, "*shape"]
    directions: Directions
    inverse: tuple[_Type, Shape] | None = None

    def moved(self, move: Move, places: Places = ()) -> "Waves":
        moduli = move(self.moduli)
        last = [place - moduli.ndim for place in places if place is not None]
        count = len(self.inverse[1]) if self.inverse else 0
        whole = len(last) == len(places) and last[-count:] == list(range(-count, 0))
        inverse = self.inverse if whole else None
        return dataclasses.replace(super().moved(move), moduli=moduli, inverse=inverse)  # pyright: ignore[reportReturnType]

    @functools.cached_property
    def parts(self) -> tuple[KnownNorms, KnownNorms]:
        def part(take: Callable[[Array], Array], sign: int) -> KnownNorms:
            def write_out() -> Jacobian:
                return _taken(take, self.directions.written_out(self), self.shape, self.directions)

            def with_other(other: Basis) -> Array | None:
                if any(other is each for each in self.parts):
                    return self.squares.imag / 2
                known = self.inner(other, self.directions) if isinstance(other, Selection) else None
                return None if known is None else take(known)

            squares = (self.moduli + sign * self.squares.real) / 2
            return KnownNorms(squares, write_out, self.shared, with_other)

        return part(jnp.real, 1), part(jnp.imag, -1)


def push_parts(
    node: Node, values: Values, jacobians: Sequence[Jacobian], directions: Directions
) -> Jacobian:
    """Take a part or the conjugate of a value, or make a complex value."""
    name, result = node.eqn.name, values[node.outputs[0]]
    if name in ("imag", "conj") or not jnp.iscomplexobj(result):
        take = {"imag": jnp.imag, "conj": jnp.conj}.get(name, jnp.real)
        return _taken(take, jacobians[0], result.shape, directions)
    terms: list[Term] = []
    for var, unit in zip(node.eqn.inputs, (None, jnp.full_like(result, 1j)), strict=False):
        if var in node.inputs:
            old = jnp.shape(values[var])
            spread = broadcast(
                jacobians[node.inputs.index(var)], old, result.shape, range(len(old))
            )
            terms += [Term(t.basis, product(t.scale, unit), t.fixed) for t in spread]
    return directions.add(terms, result.shape)


def _taken(take: Callable, jacobian: Jacobian, shape: Shape, directions: Directions) -> Jacobian:
    """The real part, the imaginary part or the conjugate."""
    terms = []
    for term, unit in _in_real_bases(unbundled(jacobian, shape)):
        if jnp.iscomplexobj(term.scale):
            scale = take(product(term.scale, None if unit == 1 else unit))
        elif factor := {jnp.real: unit.real, jnp.imag: unit.imag}.get(take, unit.conjugate()):
            scale = product(term.scale, None if factor == 1 else jnp.asarray(factor))
        else:
            continue
        scale = None if scale is None else jnp.broadcast_to(scale, shape)
        terms.append(Term(term.basis, scale, term.fixed))
    return directions.add(terms, shape)


def _in_real_bases(jacobian: Jacobian) -> Iterator[tuple[Term, complex]]:
    """Terms with real bases, each to be multiplied by 1 or i."""
    for term in jacobian:
        basis = term.basis
        bases = basis.parts if isinstance(basis, Waves) else [basis]
        if isinstance(basis, Dense) and jnp.iscomplexobj(basis.rows):
            bases = [basis.with_rows(take(basis.rows)) for take in (jnp.real, jnp.imag)]
        for each, unit in zip(bases, (1, 1j), strict=False):
            yield Term(each, term.scale, term.fixed), unit


def push_fourier(
    node: Node,
    values: Values,
    jacobian: Jacobian,
    directions: Directions,
    write_out: Callable[[Jacobian], Jacobian],
) -> Jacobian:
    """The Jacobian of an FFT, in closed form for a transform of x and for a filter's way back."""
    operand, result = values[node.inputs[0]], values[node.outputs[0]]
    kind, lengths = node.eqn.params["fft_type"], tuple(node.eqn.params["fft_lengths"])
    terms, rest = [], []
    for term in jacobian:
        later = functools.cache(functools.partial(write_out, (term,)))
        if operand.size and kind != _Type.IRFFT and is_distinct(term, operand.shape):
            terms.append(Term(_spectrum(term, operand, result, kind, lengths, directions, later)))
        elif isinstance(term.basis, Waves) and term.basis.inverse == (kind, lengths):
            (response,) = node.function(values)(scale_of(term, operand).astype(operand.dtype))
            terms.append(Term(_circulant(term, response, len(lengths), directions, later)))
        else:
            rest.append(term)
    return directions.add([*terms, *(write_out(tuple(rest)) if rest else ())], result.shape)


def _spectrum(
    term: Term,
    operand: Array,
    result: Array,
    kind: _Type,
    lengths: Shape,
    directions: Directions,
    write_out: Callable[[], Jacobian],
) -> Waves:
    """The basis of a transform of x, in which entry k moves by sⱼωʲᵏ along direction j.

    Its squares add up to the transform of s² at 2k.
    """
    assert isinstance(term.basis, Selection)
    axes, scale = range(-len(lengths), 0), scale_of(term, operand)
    weights = product(term.basis.index >= 0, directions.weights_of(term.basis))
    if kind == _Type.IFFT:
        scale = scale / math.prod(lengths)
    squares = jax.lax.fft((weights * scale**2).astype(result.dtype), _Type.FFT, lengths)
    for axis, length in zip(axes, lengths, strict=True):
        doubled = (-2 if kind == _Type.IFFT else 2) * np.arange(result.shape[axis]) % length
        squares = jnp.take(squares, doubled, axis, mode="clip")
    moduli = jnp.sum(weights * jnp.real(scale * jnp.conj(scale)), tuple(axes), keepdims=True)
    # Unequal weights or scales would need a convolution by FFT, which loses the small norms.
    plain = term.basis.in_order and term.scale is None and directions.weights is None
    inverse = (_INVERSES[kind], lengths) if plain and kind in _INVERSES else None
    moduli = jnp.broadcast_to(moduli, result.shape)
    return Waves(
        squares, write_out, term.shared, moduli=moduli, directions=directions, inverse=inverse
    )


def _circulant(
    term: Term,
    response: Complex[Array, "*shape"] | Float[Array, "*shape"],
    rank: int,
    directions: Directions,
    write_out: Callable[[], Jacobian],
) -> KnownNorms:
    """The basis of a filter of x, whose every row is a shift of the `response` to one impulse."""
    axes = tuple(range(-rank, 0))

    def added(array: Array) -> Array:
        return jnp.broadcast_to(jnp.sum(array, axes, keepdims=True), response.shape)

    def with_x(other: Basis) -> Array | None:
        is_x = isinstance(other, Selection) and other.in_order
        if (
            not is_x
            or other.shape[-rank:] != response.shape[-rank:]
            or math.prod(other.shape[:-rank]) > 1
        ):
            return None
        return jnp.broadcast_to(response[..., *[slice(1)] * rank], response.shape)

    known = added(response**2), write_out, term.shared, with_x
    if not jnp.iscomplexobj(response):
        return KnownNorms(*known)
    return Waves(*known, moduli=added(response.real**2 + response.imag**2), directions=directions)
