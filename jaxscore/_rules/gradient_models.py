"""Models that are given by their gradient in x, and have no value."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PyTree

from .._core.settings import Withheld
from .._core.types import Model, Scalar

_VALUE_IS_UNUSED = contextvars.ContextVar("value_is_unused", default=False)


@contextlib.contextmanager
def derivatives_only(holds: bool = True) -> Iterator[None]:
    """A context, or a decorator, in which only ℓ's derivatives matter, and its value may be any."""
    token = _VALUE_IS_UNUSED.set(holds or _VALUE_IS_UNUSED.get())
    try:
        yield
    finally:
        _VALUE_IS_UNUSED.reset(token)


class FromGradientHasNoValue(Withheld):
    """What a `from_gradient` model returns: a stand-in for ℓ, to which terms may only be added."""

    level: Scalar

    def release(self) -> Scalar:
        return self.level if _VALUE_IS_UNUSED.get() else _refuse()

    def __add__(self, other: "ArrayLike | FromGradientHasNoValue") -> "FromGradientHasNoValue":
        is_alike = isinstance(other, FromGradientHasNoValue)
        return FromGradientHasNoValue(self.level + (other.level if is_alike else other))

    def __neg__(self) -> "FromGradientHasNoValue":
        return FromGradientHasNoValue(-self.level)

    def __sub__(self, other: "Scalar | FromGradientHasNoValue") -> "FromGradientHasNoValue":
        return self + -other

    def __mul__(self, other: object) -> NoReturn:
        _refuse()

    __radd__, __rmul__, __truediv__ = __add__, __mul__, __mul__


def from_gradient(field: Callable[..., PyTree]) -> Model:
    """A model whose gradient ∇ₓℓ is `field(params, x, ...)`, such as a score network.

    `field` takes what a model would, and returns an array or a dict shaped like x. It need not be
    the gradient of any function. The model works with each rule that needs only derivatives of ℓ,
    and with `jax.grad` in x. Terms may be added to it. Whatever needs the value of ℓ raises
    `TypeError`.

    >>> model = from_gradient(lambda mean, x: mean - x)
    >>> score(Hyvarinen(), model, 1.0, [1.0, 3.0]).tolist()  # −1 + (x − 1)²/2
    [-1.0, 1.0]
    """
    if not callable(field):
        raise TypeError(f"`field` must be a function `field(params, x)`, got {field!r}.")

    def logdensity(params: PyTree, x: PyTree, *covariates: PyTree, **keywords: PyTree) -> PyTree:
        # A custom derivative may not close over anything that is being differentiated.
        arrays, rest = eqx.partition((field, params, covariates, keywords), eqx.is_array)

        def slope(x: PyTree, arrays: PyTree) -> PyTree:
            field, params, covariates, keywords = eqx.combine(arrays, rest)
            return _shaped_like(x, field(params, x, *covariates, **keywords))

        def zero(x: PyTree, arrays: PyTree) -> Scalar:
            # Through this product the guards see a field that is not finite, and the checks of
            # `fit` see its equations. `vmap` needs it to depend on x even if the field does not.
            return _total(jax.tree.map(lambda part, x: 0 * (part + x), slope(x, arrays), x))

        def differentiate(primals: PyTree, tangents: PyTree) -> PyTree:
            change = _total(jax.tree.map(jnp.multiply, slope(*primals), tangents[0]))
            return level(*primals), change

        level = jax.custom_jvp(zero if _VALUE_IS_UNUSED.get() else lambda *a: zero(*a) + jnp.nan)
        level.defjvp(differentiate)
        if _VALUE_IS_UNUSED.get():
            return FromGradientHasNoValue(level(x, arrays))
        # Differentiation goes straight to the rule, so only a call for the value meets the refusal.
        refusing = jax.custom_jvp(_refuse)
        refusing.defjvp(differentiate)
        return refusing(x, arrays)

    with contextlib.suppress(ValueError):  # Some built-in callables do not say what they take.
        vars(logdensity)["__signature__"] = inspect.signature(field, follow_wrapped=False)
    return logdensity


def _refuse(*_: PyTree) -> NoReturn:
    raise TypeError(
        "This needs the value of the log-density, but a `from_gradient` model has only its "
        "gradient. Write the model as an energy, or use a rule that needs only derivatives, such "
        "as `Denoising`, `NoiseConditional` or `Hyvarinen`. A rule of your own must declare an "
        "`order` above 0, and `is_homogeneous`."
    )


def _shaped_like(x: PyTree, slope: PyTree) -> PyTree:
    found, wanted = (jax.tree.map(jnp.shape, tree) for tree in (slope, x))
    if found != wanted:
        raise ValueError(
            f"The `field` of `from_gradient` must return a gradient shaped like the point, "
            f"{wanted}, but returned {found}. It is given one point, never a batch."
        )
    return slope


def _total(tree: PyTree) -> Scalar:
    first, *others = map(jnp.sum, jax.tree.leaves(tree))
    return sum(others, first)
