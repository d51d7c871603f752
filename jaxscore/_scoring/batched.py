"""The loop on the host over any number of rows, from one compiled program."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import DTypeLike, PyTree

from .._compiler.compile_cache import compile_for
from .._core.parameters import with_floats_in
from .._core.precision import using_x64


class Batched:
    """`function(shared, *arrays)`, applied to `size` rows of the arrays at a time.

    It takes and returns NumPy arrays, computes in `dtype`, and returns floats as float64. The last
    batch is padded with a real row, since a row of zeros may lie outside the model's support.
    """

    def __init__(self, function: Callable[..., PyTree], size: int, dtype: DTypeLike):
        self._function, self._size, self._dtype = function, size, np.dtype(dtype)
        self._compiled: Callable[..., PyTree] | None = None

    def __call__(self, shared: PyTree, *arrays: PyTree) -> PyTree:
        count, results = len(jax.tree.leaves(arrays)[0]), []
        with using_x64(self._dtype == np.float64):
            shared = jax.device_put(with_floats_in(self._dtype, shared))
            for start in range(0, count, self._size):
                index = np.minimum(np.arange(start, start + self._size), count - 1)
                batch = jax.tree.map(lambda array, index=index: array[index], arrays)
                given = shared, *with_floats_in(self._dtype, batch)
                self._compiled = self._compiled or compile_for(self._function, *given)
                results.append(self._compiled(*given))

        def join(*batches: np.ndarray) -> np.ndarray:
            whole = np.concatenate(batches)[:count]
            return whole if whole.dtype.kind in "biu" else whole.astype(float, copy=False)

        return jax.tree.map(join, *results)
