"""Calculus on jets: a point x of the line, with the list ℓ₀, ℓ₁, … of a function's derivatives."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.types import Scalar

Jet = Sequence[Scalar]


def jet_of(f: Callable[[Array], Scalar], x: Scalar, order: int) -> list[Scalar]:
    """f and its first `order` derivatives at `x`."""
    if order == 0:
        return [f(x)]

    def highest_and_all(x: Scalar) -> tuple[Scalar, list[Scalar]]:
        lower = jet_of(f, x, order - 1)
        return lower[-1], lower

    # Reverse mode allows a `custom_vjp`, and at high orders it makes the shorter program.
    highest, lower = jax.grad(highest_and_all, has_aux=True)(x)
    return [*lower, highest]


def density_ratios(jet: Jet) -> list[Scalar]:
    """rₖ = qₖ/q₀ for q = exp ℓ, by Leibniz's rule on q′ = ℓ′q. Nothing is exponentiated."""
    ratios = [jnp.ones_like(jet[0])]
    for k in range(len(jet) - 1):
        terms = (math.comb(k, j) * jet[j + 1] * ratios[k - j] for j in range(k))
        ratios.append(sum(terms, jet[k + 1]))
    return ratios


def total_derivative(
    f: Callable[[Scalar, Jet], tuple[Scalar, PyTree]], x: Scalar, jet: Jet
) -> tuple[Scalar, Scalar, PyTree]:
    """(g, Dg, aux), where f returns (g, aux) and takes a jet that is one entry shorter."""
    return jax.jvp(f, (x, list(jet[:-1])), (jnp.ones_like(x), list(jet[1:])), has_aux=True)


def alternating_sum(
    terms: Callable[[Scalar, Jet], Sequence[Scalar]], x: Scalar, jet: Jet, *, tilted: bool = False
) -> Scalar:
    """Σₖ (−1)ᵏ⁺¹ Dᵏ termsₖ over k = 0 … m, for terms of ℓ₀ … ℓₘ and a jet that reaches ℓ₂ₘ.

    If `tilted`, D is replaced by e^(−ℓ₀) D e^(ℓ₀) = D + ℓ₁.
    """
    top = len(jet) // 2

    # Horner's scheme evaluates the terms once, under m derivatives.
    def tail(k: int, x: Scalar, jet: Jet) -> tuple[Scalar, Sequence[Scalar]]:
        if k == top:
            values = terms(x, jet)
            return values[top], values
        rest, slope, values = total_derivative(lambda x, jet: tail(k + 1, x, jet), x, jet)
        return values[k] - (slope + jet[1] * rest if tilted else slope), values

    return -tail(0, x, jet)[0]
