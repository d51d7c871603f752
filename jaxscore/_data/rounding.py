"""Whether a floating-point format is too coarse for the spread of the data."""

from collections.abc import Iterator

import jax
import numpy as np

from .._core.settings import unmasked
from .arrays import Stored, take
from .rows import is_list_of_numbers, is_points

# The size of the sample, which `loss` takes at every call outside `jit`.
_ROWS, _ENTRIES = 1000, 2**17
# With fewer steps of float32 than this to a standard deviation, rounding makes ties.
_FEWEST_STEPS = 50


def narrowing_losses(data: object, covariates: object, *, floats_only: bool = False) -> list[str]:
    """A text for each 64-bit array on the host that will lose detail as float32.

    With `floats_only`, integer data are taken to stay integers.
    """
    if jax.enable_x64.value:
        return []
    samples = [s for s in _samples("data", data) if s[1].dtype == np.float64 or not floats_only]
    samples += [s for s in _samples("covariates", covariates) if s[1].dtype == np.float64]
    return [text for name, array in samples if (text := _loss(name, array, "is rounded to"))]


def earlier_losses(data: object, covariates: object) -> list[str]:
    """A text for each float32 array on the host that has lost detail already."""
    samples = (*_samples("data", data), *_samples("covariates", covariates))
    singles = ((name, array) for name, array in samples if array.dtype == np.float32)
    return [text for name, array in singles if (text := _loss(name, array, "has been rounded to"))]


def _samples(argument: str, tree: object) -> Iterator[tuple[str, np.ndarray]]:
    """The name of each host array in an argument, and some evenly spread rows of it."""
    is_leaf = is_points if argument == "data" else is_list_of_numbers
    for path, value in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
        if isinstance(value, list | tuple):
            value = value[:: len(value) // _ROWS + 1]
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            array = value if isinstance(value, Stored) else np.asarray(unmasked(value))
            step = max(len(array) // _ROWS, min(array.size // _ENTRIES, len(array) // 8)) + 1
            yield (
                f"`{argument}{jax.tree_util.keystr(path)}`",
                np.asarray(take(array, slice(0, None, step))),
            )


def _loss(name: str, array: np.ndarray, verb: str) -> str | None:
    """A text about the first column for whose spread float32 is too coarse, if there is one."""
    if array.dtype.kind not in "fiu" or not array.size:
        return None
    with np.errstate(all="ignore"):
        columns = array.reshape(len(array), -1)[:, :_ENTRIES].astype(float)
        columns = columns[np.isfinite(columns).all(1)]
        if len(columns) < 5:
            return None
        spread, grain = columns.std(0), np.abs(columns.mean(0)) * float(np.finfo(np.float32).eps)
    # A column that is constant but for the last digits of float64 has nothing to lose.
    coarse = np.flatnonzero((spread > 1e-6 * grain) & (grain > spread / _FEWEST_STEPS))
    if not len(coarse):
        return None
    column = coarse[0]
    where = f"Column {column} of {name}" if columns.shape[1] > 1 else name
    return (
        f"{where} {verb} float32, whose steps near {columns[:, column].mean():.6g} are about "
        f"{grain[column]:.2g}, while its spread is only {spread[column]:.2g}. That precision "
        "loses detail and makes ties. Centre the values while they are still float64."
    )
