"""Switch JAX between 32 and 64 bits without leaving a model's NumPy arrays in the wrong width.

JAX converts a NumPy array once, and reuses the result for as long as anything holds it, such as a
jitted function. That table ignores the x64 flag. After a switch, a closed-over index array fails
to trace and a float array has lost its digits, whether the function is ours or the user's.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import jax
import numpy as np

_Result = TypeVar("_Result")
_Arrays = weakref.WeakValueDictionary[Hashable, np.ndarray]


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Trace products at full precision, unless the user has chosen one. Also a decorator."""
    chosen = jax.default_matmul_precision.value
    with jax.default_matmul_precision(chosen or "highest"):
        yield


@contextlib.contextmanager
def using_x64(enabled: bool) -> Iterator[None]:
    """`jax.enable_x64`, for a block that traces a user's function."""
    if enabled != jax.enable_x64.value:
        keep_widths_apart()
    with jax.enable_x64(enabled):
        yield


def in_best_precision(attempt: Callable[[type], _Result], most: type | None = None) -> _Result:
    """`attempt(np.float64)` in 64 bits, or `attempt(np.float32)` in 32 if the model refuses that.

    A model may close over a float32 kernel. If the fault is another, the second attempt raises it.
    If the `most` that is wanted is float32, there is no first attempt.
    """
    if most is not np.float32:
        with contextlib.suppress(TypeError), using_x64(True):
            return attempt(np.float64)
    with using_x64(False):
        return attempt(np.float32)


def keep_widths_apart() -> bool:
    """Register the same conversion with one entry for each width. Whether JAX needed that now.

    It lasts for the process, since a function traced in a fit may hold its arrays that long.
    """
    try:
        from jax.interpreters.xla import canonicalize_dtype_handlers as handlers

        probe, convert = np.zeros(1), handlers[np.ndarray]
    except (ImportError, KeyError):
        return False
    with jax.enable_x64(False):
        narrow = convert(probe)
    with jax.enable_x64(True):
        if convert(probe).dtype == probe.dtype:
            return False
    handlers[np.ndarray] = functools.partial(_convert, type(narrow), _Arrays(), _Arrays())
    return True


def _convert(kind: type, sources: _Arrays, results: _Arrays, array: np.ndarray) -> np.ndarray:
    """Results are reused so that an array which a model reads many times is one constant."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    key = id(array), dtype
    # An id may pass to a new array while the old one's result lives on.
    if sources.get(key) is not array or (result := results.get(key)) is None:
        results[key] = result = np.asarray(array, dtype).view(kind)
        sources[key] = array
    return result
