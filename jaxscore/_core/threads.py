"""The host's threads, of which BLAS's spin while they wait, against XLA's and each other."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import threadpoolctl

_Item, _Result = TypeVar("_Item"), TypeVar("_Result")


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def blas_threads() -> int:
    """How many BLAS may use now."""
    return min((pool.num_threads for pool in _blas().lib_controllers), default=1)


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    return _blas().limit(limits=1)


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> Iterator[_Result]:
    """`map`, for a function that spends its time in NumPy. It takes all the `items` at once."""
    with one_blas_thread(), concurrent.futures.ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items)
