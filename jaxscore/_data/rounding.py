"""Whether a floating-point format is too coarse for the spread of the data."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import PyTree

from .._core.settings import unmasked
from .._core.warnings import warn
from .arrays import Stored
from .rows import is_list_of_numbers, is_points

# The size of the sample, which `loss` takes at every call outside `jit`.
_ROWS, _ENTRIES = 1000, 2**17
# With fewer steps of float32 than this to a standard deviation, rounding makes ties.
_FEWEST_STEPS = 50


def warn_if_narrowing_loses(data: PyTree, covariates: PyTree, *, floats_only: bool = False) -> None:
    """For 64-bit arrays on the host that are about to become float32."""
    if not jax.enable_x64.value:
        for argument, tree in ("data", data), ("covariates", covariates):
            for name, array in _samples(argument, tree):
                if array.dtype == np.float64 or (argument == "data" and not floats_only):
                    _warn_if_coarse(name, array, "is rounded to")


def warn_if_already_rounded(data: PyTree, covariates: PyTree) -> None:
    for name, array in (*_samples("data", data), *_samples("covariates", covariates)):
        if array.dtype == np.float32:
            _warn_if_coarse(name, array, "has been rounded to")


def _samples(argument: str, tree: PyTree) -> Iterator[tuple[str, np.ndarray]]:
    is_leaf = is_points if argument == "data" else is_list_of_numbers
    for path, value in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
        if isinstance(value, list | tuple):
            value = value[:: len(value) // _ROWS + 1]
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            array = value if isinstance(value, Stored) else np.asarray(unmasked(value))
            step = max(len(array) // _ROWS, min(array.size // _ENTRIES, len(array) // 8)) + 1
            yield f"`{argument}{jax.tree_util.keystr(path)}`", array[::step]


def _warn_if_coarse(name: str, array: np.ndarray, verb: str) -> None:
    if array.dtype.kind not in "fiu" or not array.size:
        return
    with np.errstate(all="ignore"):
        columns = array.reshape(len(array), -1)[:, :_ENTRIES].astype(float)
        columns = columns[np.isfinite(columns).all(1)]
        if len(columns) < 5:
            return
        spread, grain = columns.std(0), np.abs(columns.mean(0)) * float(np.finfo(np.float32).eps)
    # A column that is constant but for the last digits of float64 has nothing to lose.
    coarse = np.flatnonzero((spread > 1e-6 * grain) & (grain > spread / _FEWEST_STEPS))
    if len(coarse):
        column = coarse[0]
        where = f"Column {column} of {name}" if columns.shape[1] > 1 else name
        warn(
            f"{where} {verb} float32, whose steps near {columns[:, column].mean():.6g} are about "
            f"{grain[column]:.2g}, while its spread is only {spread[column]:.2g}. That precision "
            "loses detail and makes ties. Centre the values while they are still float64."
        )
