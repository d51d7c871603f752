"""Rows and columns are read by position. This notices when their labels or layout say otherwise."""

import jax
import numpy as np
from jaxtyping import PyTree

from .._core.warnings import warn

# A tuple of arrays no longer than this may well be a few points, written out by hand.
_LONGEST_WRITTEN_POINT = 4


def warn_if_indexes_disagree(within: str = "", **arguments: PyTree) -> None:
    """For the pandas objects among the arguments of one call."""
    labelled = [
        (f"`{within}{argument}{jax.tree_util.keystr(path)}`", leaf.index)
        for argument, tree in arguments.items()
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_rows(argument))
        if hasattr(leaf, "iloc")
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


def _is_rows(argument: str) -> PyTree:
    """The test for a list that is one array. Only covariates may be a list of several."""
    return lambda node: (
        isinstance(node, list | tuple)
        and (argument != "covariates" or not any(hasattr(item, "iloc") for item in node[:100]))
    )


def _counts_from_zero(index: PyTree) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def warn_if_columns(value: PyTree, shape: tuple[int, ...], name: str) -> None:
    """`(x, y)` and `[frame.x, frame.y]` are two rows. `shape` is that of the array they made."""
    if not isinstance(value, list | tuple) or len(shape) < 2:
        return
    is_named = isinstance(getattr(value[0], "name", None), str)
    is_long = shape[1] > max(shape[0], *shape[2:], _LONGEST_WRITTEN_POINT)
    if is_long and (is_named or isinstance(value, tuple)):
        warn(
            f"{name} is a {type(value).__name__} of {shape[0]} long arrays, which is read as "
            f"{shape[0]} points of shape {shape[1:]}. If they are columns, pass "
            "`np.column_stack` of them, or a dict. If they are points, pass `np.stack` of them."
        )


def with_columns_of(training: PyTree, held_out: PyTree, argument: str, role: str) -> PyTree:
    """`held_out`, with the columns of each frame in the order of its twin in `training`."""
    leaves = jax.tree.leaves_with_path(training, is_leaf=_is_rows(argument))
    twins = {path: list(leaf.columns) for path, leaf in leaves if hasattr(leaf, "columns")}

    def ordered(path: jax.tree_util.KeyPath, frame: PyTree) -> PyTree:
        wanted = twins.get(path)
        if not (wanted and hasattr(frame, "columns")) or (found := list(frame.columns)) == wanted:
            return frame
        if all(found.count(column) == wanted.count(column) == 1 for column in wanted):
            return frame[wanted]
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

    return jax.tree.map_with_path(ordered, held_out, is_leaf=_is_rows(argument))
