"""Validate the settings, functions and points that a user passes in."""

import abc
import inspect
import numbers
import operator
import sys
from collections.abc import Callable, Collection
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from .types import Point, Scalar

Sign = Literal["positive", "non-negative"]

# The most that JAX can count in 32 bits, and the most memory that a setting may ask for.
MOST_COUNT, _MOST_GIBIBYTES = 2**31 - 1, 4


class MissingKey(ValueError):
    """Random numbers are needed, and there is no key."""


def is_concrete(*trees: PyTree) -> bool:
    return not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def checked_count(value: object, name: str, least: int = 1, most: int = MOST_COUNT) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"`{name}` must be a Python integer, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"`{name}` must be at least {least}, got {value}.")
    if int(value) > most:
        raise ValueError(f"`{name}` must be at most {most:,}, got {int(value):,}.")
    return int(value)


def optional_count(value: object, name: str) -> int | None:
    return None if value is None else checked_count(value, name)


def check_length(values: object, name: str, most: int) -> None:
    """Refuse too long a list before it is read, since a `range` takes no memory until then."""
    if operator.length_hint(values[: most + 1] if isinstance(values, range) else values) > most:
        raise ValueError(f"`{name}` must list at most {most:,} values.")


def check_memory(entries: float, name: str, remedy: str) -> None:
    """Refuse an array of this many numbers if an ordinary machine could not hold it."""
    if (size := entries * jnp.result_type(float).itemsize / 2**30) > _MOST_GIBIBYTES:
        raise ValueError(
            f"{name} needs {size:.4g} GiB of memory, and the limit is {_MOST_GIBIBYTES} GiB. "
            f"{remedy}."
        )


def check_numbers(value: object, name: str, sign: Sign | None = None) -> None:
    """Require finite real numbers, of any shape. Traced ones are for the caller to guard."""
    if not is_concrete(value):
        return
    array = np.asarray(value)
    if not (array.dtype.kind in "iu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"`{name}` must be a number, got {value!r}.")
    array = array.astype(float)
    allowed = {None: True, "positive": array > 0, "non-negative": array >= 0}[sign]
    if not np.all(np.isfinite(array) & allowed):
        raise ValueError(f"`{name}` must be finite{f' and {sign}' if sign else ''}, got {value!r}.")


def check_number(value: Any, name: str, sign: Sign | None = None, remedy: str = "") -> None:
    """Require one finite real number."""
    if isinstance(value, list | tuple) or np.ndim(value):
        raise ValueError(f"`{name}` must be one number, got {value!r}. {remedy}".rstrip())
    check_numbers(value, name, sign)


def plain_number(value: Any, name: str, sign: Sign | None = None) -> float:
    """One concrete number, as a float, for a setting that shapes the computation."""
    if not is_concrete(value):
        raise TypeError(f"`{name}` must be one plain number. Set it outside `jit`.")
    check_number(value, name, sign)
    return float(value)


def check_choice(value: object, name: str, choices: Collection[str]) -> None:
    if value not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"`{name}` must be {listed}, got {value!r}.")


def check_flag(value: object, name: str) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, got {value!r}.")


def check_key(key: object) -> None:
    if key is not None and not eqx.is_array(key):
        raise TypeError(f"`key` must be a JAX key such as `jax.random.key(0)`, got {key!r}.")


def required_key(key: PRNGKeyArray | None, reason: str) -> PRNGKeyArray:
    if key is None:
        raise MissingKey(f"{reason}, so it needs a key: pass `key=jax.random.key(0)`.")
    return key


def host_generator(key: PRNGKeyArray | None, *purpose: int) -> np.random.Generator:
    """NumPy's random numbers for a key, for work on the host.

    Rows that are chosen for a `purpose` need no key. A checkpoint resumes on the same split and
    minibatches only as long as their seeding stays.
    """
    check_key(key)
    if not purpose:  # With none, key 0 would repeat the numbers of a user's own seed 0.
        key, purpose = required_key(key, "This function draws random numbers"), (2**32 - 1,)
    if not is_concrete(key):
        raise TypeError("This function cannot be traced. Call it outside `jit` and `vmap`.")
    words = [] if key is None else np.asarray(jax.random.key_data(key)).ravel().tolist()
    return np.random.default_rng([*purpose, *words])


def check_call(
    function: object, name: str, *arguments: str, hint: str = "", **keywords: object
) -> None:
    """Require a function that can be called with these `arguments` and `keywords`."""
    expected = f"{name}({', '.join([*arguments, *(f'{word}=...' for word in keywords)])})"
    if not callable(function):
        raise TypeError(f"`{name}` must be a function `{expected}`, got {type(function).__name__}.")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
    except ValueError:
        pass  # Some built-in callables do not say what they take.
    except TypeError as error:
        raise TypeError(f"`{name}` must accept the call `{expected}`: {error}.{hint}") from None


def requires_keyword(function: Callable[..., object], name: str) -> bool:
    """Whether it has a keyword-only argument of this name, with no default."""
    try:
        found = inspect.signature(function, follow_wrapped=False).parameters.get(name)
    except (TypeError, ValueError):
        return False
    return found is not None and found.kind is found.KEYWORD_ONLY and found.default is found.empty


class HeldFunction(eqx.Module):
    """A plain function as a pytree with no leaves, so that its owner can be passed into `jit`."""

    function: Callable[..., PyTree] = eqx.field(static=True)

    def __call__(self, *args: PyTree, **keywords: PyTree) -> PyTree:
        return self.function(*args, **keywords)


def held(
    function: Callable[..., PyTree], name: str, *arguments: str, **keywords: Any
) -> Callable[..., PyTree]:
    """`function` as a field of a module, once it is known to take these arguments."""
    check_call(function, name, *arguments, **keywords)
    return HeldFunction(function) if jax.tree_util.all_leaves([function]) else function


def as_point(x: ArrayLike) -> Point:
    """`x` as a real floating-point array, since nothing else can be differentiated."""
    x = as_one_array(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError("`x` is complex. Stack its real and imaginary parts in one real array.")
    return x.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.result_type(float))


def as_one_array(x: ArrayLike) -> Array:
    """`x` as a JAX array: with NaN where it is masked, and in floats if it would overflow."""
    check_unnamed(x)
    if isinstance(x, jax.Array) or not is_concrete(x):
        return jnp.asarray(x)
    array = np.asarray(x := unmasked(x))
    return jnp.asarray(array.astype(float) if overflows(array) else x)


def at_least_single(x: ArrayLike) -> Array:
    """`x` in float32 if it is in half precision, which can hold neither noise nor a long sum."""
    x = as_one_array(x)
    is_half = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_half else x


def overflows(array: np.ndarray) -> bool:
    """Whether it holds integers that JAX would narrow to other values, without a word."""
    if array.dtype.kind not in "iu" or not array.size:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    is_narrowed = limits.bits < 8 * array.dtype.itemsize
    return is_narrowed and bool(array.min() < limits.min or array.max() > limits.max)


def unmasked(value: PyTree) -> PyTree:
    """`value` with NaN for its masked numbers, at any depth. NumPy would drop the masks."""

    def filled(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, np.ma.MaskedArray):
            return leaf
        is_missing = leaf.dtype.kind in "biufcO" and np.ma.is_masked(leaf)
        return np.where(leaf.mask, np.nan, leaf.data) if is_missing else leaf.data

    kinds = set(map(type, jax.tree.leaves(value)))
    has_masks = any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)
    return jax.tree.map(filled, value) if has_masks else value


def check_unnamed(x: object) -> None:
    if isinstance(x, dict):
        raise TypeError(
            f"The point `x` is a dict of {list(x)}, but one array is needed here. Give each name "
            "its own rule with `Product`, or stack the columns into one array."
        )


class Withheld(eqx.Module):
    """A model's result that is no array, so that nothing but a rule can compute with it."""

    @abc.abstractmethod
    def release(self) -> Scalar: ...


def scalar_valued(f: Callable[..., PyTree], name: str = "The log-density") -> Callable[..., Scalar]:
    """`f`, refusing any result but one real number."""
    if not callable(f):
        raise TypeError(f"{name} must be a function, got {type(f).__name__}.")

    def checked(x: PyTree, **keywords: PyTree) -> Scalar:
        try:
            result = f(x, **keywords)
        except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
            raise ValueError(
                f"{name} changes the state of an nnx module, as `BatchNorm` and `Dropout` do in "
                "training mode, but it must be a fixed function of one point. Call `.eval()` on "
                "the module first, or use layers without state, such as `LayerNorm`."
            ) from error
        if isinstance(result, Withheld):
            result = result.release()
        if not eqx.is_array_like(result):
            raise TypeError(
                f"{name} must return a scalar, but returned {type(result).__name__}. "
                "Return one number for one point."
            )
        result = jnp.asarray(result)
        if result.shape != ():
            remedy = "Take `[0]` or `.squeeze()`" if result.size == 1 else "Sum over the entries"
            raise ValueError(
                f"{name} must return a scalar, but returned shape {result.shape}. "
                f"{remedy} of its result. A model or rule is given one point, never a batch."
            )
        if jnp.issubdtype(result.dtype, jnp.complexfloating):
            raise TypeError(f"{name} returned a complex number. Take its `.real` part.")
        return result if jnp.issubdtype(result.dtype, jnp.floating) else result.astype(float)

    return checked
