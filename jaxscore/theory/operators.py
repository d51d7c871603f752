"""The operators D, L and Λ of Parry, Dawid and Lauritzen (2012), in terms of ℓ = log q."""

import inspect
import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._core.precision import full_precision
from .._core.settings import as_point, checked_count, scalar_valued
from .._core.types import Scalar
from .._rules.jets import Jet, alternating_sum, total_derivative

Operand = ArrayLike | Callable[..., ArrayLike]
# That of L applied to the highest rule that `Generated` makes.
_MOST_ORDER = 24


class LocalFunction:
    """A function of (x, ℓ₀, …, ℓₘ), as `D`, `L` and `Lambda` return it.

    It ignores further derivatives, broadcasts over arrays, and supports `+`, `-` and `*`.

    >>> float((2 * D(lambda x, l0: l0) + 1)(0.0, 0.0, 3.0))  # 2ℓ₁ + 1
    7.0
    """

    def __init__(self, of_jet: Callable[..., Any], order: int):
        self._of_jet, self._order = of_jet, checked_count(order, "order", 0, _MOST_ORDER)
        names = ["x", *(f"l{k}" for k in range(order + 1))]
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        )

    def __repr__(self) -> str:
        return f"<function of {', '.join(self.__signature__.parameters)}>"

    def __call__(self, x: ArrayLike, *derivatives: ArrayLike) -> Array:
        if len(derivatives) <= self._order:
            raise TypeError(
                f"This function takes x and the {self._order + 1} values l0 … l{self._order}, but "
                f"got x and {len(derivatives)}. Pass each derivative as its own argument."
            )
        arguments = [as_point(value) for value in (x, *derivatives[: self._order + 1])]
        dtype = jnp.result_type(x, *derivatives[: self._order + 1], float)
        with full_precision():
            of_scalars = jnp.vectorize(lambda x, *jet: self._of_jet(x, jet))
            return of_scalars(*(value.astype(dtype) for value in arguments))

    def _combined(self, operation: Callable[..., Array], other: Operand) -> "LocalFunction":
        second = _local(other, None) if callable(other) else LocalFunction(lambda *_: other, 0)

        def of_jet(x: Scalar, jet: Jet) -> Scalar:
            return operation(*(f._of_jet(x, jet[: f._order + 1]) for f in (self, second)))

        return LocalFunction(of_jet, max(self._order, second._order))

    def _partials(self, x: Scalar, jet: Jet) -> Jet:
        return jax.grad(self._of_jet, 1)(x, jet)

    def __add__(self, other: Operand) -> "LocalFunction":
        return self._combined(operator.add, other)

    def __sub__(self, other: Operand) -> "LocalFunction":
        return self._combined(operator.sub, other)

    def __rsub__(self, other: Operand) -> "LocalFunction":
        return -(self - other)

    def __mul__(self, other: Operand) -> "LocalFunction":
        return self._combined(operator.mul, other)

    def __neg__(self) -> "LocalFunction":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__


def D(f: Callable[..., ArrayLike], *, order: int | None = None) -> LocalFunction:
    """The total derivative, Df = ∂f/∂x + Σₖ ℓₖ₊₁ ∂f/∂ℓₖ.

    `f(x, l0, …, lm)` is a function of a point of the line, the log-density ℓ₀ there, and its
    derivatives. Its `order` m is read from its signature, and must be given if it takes `*args`.
    The result is such a function too, here of order m + 1. Results can be added to, subtracted
    from and multiplied by numbers and other such functions. No order may pass 24.

    >>> float(D(lambda x, l0, l1: x * l1)(2.0, 0.0, 3.0, 5.0))  # ℓ₁ + xℓ₂
    13.0
    """
    local = _local(f, order)

    def of_jet(x: Scalar, jet: Jet) -> Scalar:
        return total_derivative(lambda x, jet: (local._of_jet(x, jet), None), x, jet)[1]

    return LocalFunction(of_jet, local._order + 1)


def L(f: Callable[..., ArrayLike], *, order: int | None = None) -> LocalFunction:
    """Lf = e^(−ℓ₀) Σₖ (−1)ᵏ⁺¹ Dᵏ(e^(ℓ₀) ∂f/∂ℓₖ), of twice the order of `f`. See `D` for `f`.

    A score s is stationary at the truth if Ls is a constant. If f does not depend on ℓ₀, then
    `L(f) - f` is such a score, with the constant 0.

    >>> f = lambda x, l0, l1: l1**2 / 2
    >>> float((L(f) - f)(0.0, 0.0, 3.0, -1.0))  # the Hyvärinen score, ℓ₂ + ℓ₁²/2
    3.5
    """
    local = _local(f, order)
    return LocalFunction(
        lambda x, jet: alternating_sum(local._partials, x, jet, tilted=True), 2 * local._order
    )


def Lambda(phi: Callable[..., ArrayLike], *, order: int | None = None) -> LocalFunction:
    """Λφ = e^(−ℓ₀) Σₖ (−1)ᵏ⁺¹ Dᵏ(∂φ/∂ℓₖ), of twice the order of `phi`.

    `phi(x, l0, …, lm)` is written in the derivatives of ℓ, as for `D`. Λ(e^(ℓ₀) f) = Lf − f, and
    the right side is the form to use where e^(ℓ₀) would overflow.

    >>> phi = lambda x, l0, l1: jnp.exp(l0) * l1**2 / 2
    >>> float(Lambda(phi)(0.0, 0.0, 3.0, -1.0))  # the Hyvärinen score
    3.5
    """
    local = _local(phi, order)
    return LocalFunction(
        lambda x, jet: jnp.exp(-jet[0]) * alternating_sum(local._partials, x, jet), 2 * local._order
    )


def _local(f: Callable[..., ArrayLike], order: int | None) -> LocalFunction:
    if not callable(f):
        raise TypeError(f"An operator acts on a function `f(x, l0, l1, …)`, got {f!r}.")
    if order is None and isinstance(f, LocalFunction):
        return f
    order = _order_of(f) if order is None else order
    if not isinstance(order, numbers.Integral) or order < 0:
        raise ValueError(
            f"The order must be a non-negative integer, got {order!r}. The function takes at "
            "least x and l0, even if it uses neither."
        )

    def of_jet(x: Scalar, jet: Jet) -> Scalar:
        return scalar_valued(lambda x: f(x, *jet), "The function")(x).astype(x.dtype)

    return LocalFunction(of_jet, int(order))


def _order_of(f: Callable[..., ArrayLike]) -> int:
    parameters = inspect.signature(f).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        raise TypeError(
            "A function of `*args` does not show its highest derivative. Pass it as `order`, or "
            "name the arguments: `f(x, l0, l1)`."
        )
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return sum(p.default is p.empty for p in positional) - 2
