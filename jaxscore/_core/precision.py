"""Switch JAX between 32 and 64 bits without leaving a model's NumPy arrays in the wrong width.

JAX converts a NumPy array once, and reuses the result for as long as anything holds it, such as a
jitted function. In JAX 0.10 to 0.12 that table ignores the x64 flag. After a switch, a closed-over
index array fails to trace and a float array has lost its digits, in our functions and the user's.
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
# Once ours is installed, the arrays that it has been given and their converted forms.
_CONVERSIONS: list[_Arrays] = []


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
    """Have JAX remember one conversion of a NumPy array for each width. Whether that is new.

    It lasts for the process, since JAX has no way to put its own conversion back.
    """
    if _CONVERSIONS or jax.__version_info__ >= (0, 13):
        return False
    from jax.interpreters.xla import canonicalize_dtype_handlers as handlers

    kind = type(handlers[np.ndarray](np.zeros(1)))
    _CONVERSIONS.extend([_Arrays(), _Arrays()])
    handlers[np.ndarray] = functools.partial(_convert, kind, *_CONVERSIONS)
    return True


def _convert(kind: type, sources: _Arrays, results: _Arrays, array: np.ndarray) -> np.ndarray:
    """`array` in JAX's present width. Results are reused, so that each array is one constant."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    key = id(array), dtype
    # An id may pass to a new array while the old one's result lives on.
    if sources.get(key) is not array or (result := results.get(key)) is None:
        results[key] = result = np.asarray(array, dtype).view(kind)
        sources[key] = array
    return result
