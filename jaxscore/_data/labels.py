"""Notice when labels or layout contradict reading rows and columns by position."""

import functools
from typing import Any

import jax
import numpy as np

from .._core.warnings import warn
from .frames import (
    column_names,
    frame_columns,
    is_frame,
    is_frame_or_series,
    pandas_index,
    select_columns,
)

# A tuple of arrays no longer than this may well be a few points, written out by hand.
_LONGEST_WRITTEN_POINT = 4


def warn_if_indexes_disagree(within: str = "", **arguments: object) -> None:
    """Warn if the pandas objects among the arguments of one call label their rows differently."""
    labelled = [
        (f"`{within}{argument}{jax.tree_util.keystr(path)}`", index)
        for argument, tree in arguments.items()
        for path, leaf in jax.tree.leaves_with_path(tree, functools.partial(_is_rows, argument))
        if (index := pandas_index(leaf)) is not None
    ]
    if any(index.dtype.kind not in "iuf" for _, index in labelled):
        # Beside dates or names, the index that pandas makes by default says nothing.
        labelled = [pair for pair in labelled if not _counts_from_zero(pair[1])]
    for name, index in labelled[1:]:
        first, theirs = labelled[0]
        # Unequal lengths have an error of their own.
        if len(index) == len(theirs) and not index.equals(theirs) and [*index] != [*theirs]:
            return warn(
                f"{name} and {first} have different pandas indexes, but their rows are matched by "
                "position. Align them with `.loc[other.index]`, or pass `.to_numpy()` if the "
                "positions are right."
            )


def _is_rows(argument: str, node: object) -> bool:
    """Whether `node` is a list that is one array. Only covariates may be a list of several."""
    return isinstance(node, list | tuple) and (
        argument != "covariates" or not any(map(is_frame_or_series, node[:100]))
    )


def _counts_from_zero(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def warn_if_columns(value: object, shape: tuple[int, ...], name: str) -> None:
    """Warn if columns, as in `(x, y)` or `[frame.x, frame.y]`, became the rows of a `shape`."""
    if not isinstance(value, list | tuple) or len(shape) < 2:
        return
    is_named = not is_frame(value[0]) and column_names(value[0])
    is_long = shape[1] > max(shape[0], *shape[2:], _LONGEST_WRITTEN_POINT)
    if is_long and (is_named or isinstance(value, tuple)):
        warn(
            f"{name} is a {type(value).__name__} of {shape[0]} long arrays, which is read as "
            f"{shape[0]} points of shape {shape[1:]}. If they are columns, pass "
            "`np.column_stack` of them, or a dict. If they are points, pass `np.stack` of them."
        )


def with_columns_of(training: object, held_out: object, argument: str, role: str) -> Any:
    """`held_out`, with the columns of each frame in the order of its counterpart in `training`."""
    is_rows = functools.partial(_is_rows, argument)
    counterparts = dict(jax.tree.leaves_with_path(training, is_rows))

    def ordered(path: jax.tree_util.KeyPath, frame: object) -> object:
        wanted, found = frame_columns(counterparts.get(path)), frame_columns(frame)
        if not wanted or found is None or found == wanted:
            return frame
        if all(found.count(column) == wanted.count(column) == 1 for column in wanted):
            return select_columns(frame, wanted)
        message = (
            f"`{role} {argument}{jax.tree_util.keystr(path)}` has the columns {found}, but "
            f"those for training are {wanted}. Give them the same names, or pass `.to_numpy()` "
            "to match them by position."
        )
        pairs = zip(found, wanted, strict=False)
        if len(found) != len(wanted) or any(a != b and a in wanted for a, b in pairs):
            raise ValueError(message)
        warn(message)
        return frame

    return jax.tree.map_with_path(ordered, held_out, is_leaf=is_rows)
