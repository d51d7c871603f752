"""Whether a floating-point format is too coarse for the spread of the data."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._warnings import warn
from .rows import is_list_of_numbers

_ROWS, _ENTRIES = 1000, 2**17


def warn_if_narrowing_loses(data: Any, covariates: Any, *, floats_only: bool = False) -> None:
    """For 64-bit arrays on the host that are about to become float32."""
    if not jax.enable_x64.value:
        for name, array in _samples(data, covariates):
            if array.dtype == np.float64 or not (floats_only or name != "`data`"):
                _warn_if_coarse(name, array, np.float32, "is rounded to")


def warn_if_already_rounded(data: Any, covariates: Any) -> None:
    for name, array in _samples(data, covariates):
        if array.dtype == np.float32:
            _warn_if_coarse(name, array, np.float32, "has been rounded to")


def _samples(data: Any, covariates: Any) -> Iterator[tuple[str, np.ndarray]]:
    leaves = jax.tree.leaves_with_path(covariates, is_leaf=is_list_of_numbers)
    named = ((f"`covariates{jax.tree_util.keystr(path)}`", leaf) for path, leaf in leaves)
    for name, value in (("`data`", data), *named):
        if isinstance(value, list | tuple):
            value = value[:: len(value) // _ROWS + 1]
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            array = np.asarray(value)
            step = max(len(array) // _ROWS, min(array.size // _ENTRIES, len(array) // 8)) + 1
            yield name, array[::step]


def _warn_if_coarse(name: str, array: np.ndarray, dtype: Any, verb: str) -> None:
    if array.dtype.kind not in "fiu" or not array.size:
        return
    with np.errstate(all="ignore"):
        columns = array.reshape(len(array), -1)[:, :_ENTRIES].astype(float)
        columns = columns[np.isfinite(columns).all(1)]
        if len(columns) < 5:
            return
        spread, grain = columns.std(0), np.abs(columns.mean(0)) * float(jnp.finfo(dtype).eps)
    # A column that is constant but for the last digits of float64 has nothing to lose.
    coarse = np.flatnonzero((spread > 1e-6 * grain) & (grain > spread / 50))
    if len(coarse):
        column = coarse[0]
        where = f"Column {column} of {name}" if columns.shape[1] > 1 else name
        warn(
            f"{where} {verb} float32, whose steps near {columns[:, column].mean():.6g} are about "
            f"{grain[column]:.2g}, while its spread is only {spread[column]:.2g}. That precision "
            "loses detail and makes ties. Centre the values while they are still float64."
        )
