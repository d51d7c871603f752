"""Limit BLAS's threads, which spin while they wait and so slow XLA's and each other."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import threadpoolctl

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_LOCK, _LIMITS = threading.Lock(), []


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def blas_threads() -> int:
    """How many BLAS may use now."""
    return min((pool.num_threads for pool in _blas().lib_controllers), default=1)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so all threads share one stack, and the last lifts it."""
    with _LOCK:
        _LIMITS.append(_blas().limit(limits=1))
    try:
        yield
    finally:
        with _LOCK:
            _LIMITS.pop().restore_original_limits()


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> Iterator[_Result]:
    """`map`, for a function that spends its time in NumPy. It takes all the `items` at once."""
    with one_blas_thread(), concurrent.futures.ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items)
