"""Switch JAX between 32 and 64 bits without leaving a model's NumPy arrays in the wrong width.

JAX remembers the converted form of a NumPy array for as long as anything holds that form, and
reuses it under the other setting too. A model that closes over an index array then fails to trace.
"""

import collections
import contextlib
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

_Result = TypeVar("_Result")

# Converted arrays that tracing has met, by the setting under which it met them.
_converted: dict[bool, weakref.WeakValueDictionary[int, np.ndarray]] = collections.defaultdict(
    weakref.WeakValueDictionary
)
_lock = threading.RLock()


def detached(constant: Any) -> Any:
    """A traced constant in a form that can be kept."""
    if not isinstance(constant, np.ndarray):
        return constant
    with _lock:
        _converted[bool(jax.enable_x64.value)][id(constant)] = constant
    return constant.copy()


@contextlib.contextmanager
def using_x64(enabled: bool) -> Iterator[None]:
    """`jax.enable_x64`, for a block that traces a user's function."""
    if enabled == jax.enable_x64.value:
        yield
        return
    _release(not enabled)
    try:
        with jax.enable_x64(enabled):
            yield
    finally:
        _release(enabled)


def in_best_precision(attempt: Callable[[type], _Result]) -> _Result:
    """`attempt(np.float64)` in 64 bits, or `attempt(np.float32)` in 32 if the model refuses that.

    A model may close over a float32 kernel. If the fault is another, the second attempt raises it.
    """
    with contextlib.suppress(TypeError), using_x64(True):
        return attempt(np.float64)
    with using_x64(False):
        return attempt(np.float32)


def _release(setting: bool) -> None:
    with _lock:
        held = _converted[setting]
        for generation in (1, 2):
            if _has_lasting_source(held, setting):
                gc.collect(generation)
        # What is left belongs to a jitted function of the user's, whose next call would fail.
        if setting and _has_lasting_source(held, setting):
            _forget_traces()
        held.clear()


def _has_lasting_source(held: weakref.WeakValueDictionary[int, np.ndarray], x64: bool) -> bool:
    """In 64 bits a converted array is a view, so it can be seen who else holds its source."""
    arrays = list(held.values())
    if not x64:
        return bool(arrays)
    views = collections.Counter(id(array.base) for array in arrays)
    return any(
        array.dtype.itemsize == 8
        and array.base is not None
        and sys.getrefcount(array.base) > views[id(array.base)] + 1
        for array in arrays
    )


def despite_stale_widths(run: Callable[[], _Result]) -> _Result:
    """`run()`, tried once more if it fails on an index array of the other width."""
    try:
        return run()
    except TypeError as error:
        if not ("int32" in str(error) and "int64" in str(error)):
            raise
    _forget_traces()
    return run()


def _forget_traces() -> None:
    jax.clear_caches()
    gc.collect()
