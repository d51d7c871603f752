"""Arrays whose rows lie in several processes, and stay there."""

import copy
import math

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Int, PyTree

from .arrays import Index, Stored, narrowed

# Sent at a time, so that any device can hold it.
BYTES_AT_ONCE = 2**24

RowNumbers = Int[np.ndarray, " rows"]


class Homes:
    """The rows from `edges[i]` up to `edges[i + 1]` are in the process `owners[i]`."""

    def __init__(self, edges: RowNumbers, owners: RowNumbers):
        self.edges, self.owners = edges, owners
        lengths = np.diff(edges) * (owners == jax.process_index())
        self._shifts = np.cumsum(lengths) - lengths - edges[:-1]

    def owner(self, rows: RowNumbers) -> RowNumbers:
        return self.owners[self._run(rows)]

    def place(self, rows: RowNumbers) -> RowNumbers:
        """Where this process keeps some of its own rows."""
        return rows + self._shifts[self._run(rows)]

    def _run(self, rows: RowNumbers) -> RowNumbers:
        return np.searchsorted(self.edges, rows, "right") - 1


class Scattered(Stored):
    """Indexing fetches rows from their homes, so every process must ask for the same ones.

    `own` holds this process's rows. It `is_large` if any process's are too many for its devices,
    and `overflows` if any has integers that need 64 bits.
    """

    def __init__(self, own: np.ndarray | Stored, homes: Homes, is_large: bool, overflows: bool):
        self._own, self._homes, self.is_large, self._overflows = own, homes, is_large, overflows
        self._index, self.dtype = None, own.dtype
        self.shape = (int(homes.edges[-1]), *own.shape[1:])

    def __getitem__(self, index: Index) -> np.ndarray:
        index = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        rows, inverse = np.unique(np.asarray(self._source_rows(index)), return_inverse=True)
        owners = self._homes.owner(rows)
        own = self._read(rows[owners == jax.process_index()])
        joined = concatenated(own, np.bincount(owners, minlength=jax.process_count()))
        return joined[np.argsort(np.argsort(owners, kind="stable"))[inverse]]

    def owner(self, index: RowNumbers) -> RowNumbers:
        return self._homes.owner(np.asarray(self._source_rows(index)))

    def read_own(self, index: RowNumbers) -> np.ndarray:
        return self._read(np.asarray(self._source_rows(index)))

    def _read(self, rows: RowNumbers) -> np.ndarray:
        return narrowed(self._own[self._homes.place(rows)], self.dtype)

    def in_working_precision(self) -> "Scattered":
        other, is_cut = copy.copy(self), self._overflows and not jax.enable_x64.value
        other.dtype = jax.dtypes.canonicalize_dtype(float if is_cut else self._own.dtype)
        return other


def scattered_in(tree: PyTree) -> Scattered | None:
    """One of its scattered arrays, which all have the same homes."""
    return next((leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Scattered)), None)


def take_own(tree: PyTree, index: RowNumbers) -> PyTree:
    """Rows that are in this process, without a word to the others."""
    return jax.tree.map(lambda a: a.read_own(index) if isinstance(a, Scattered) else a[index], tree)


def homes_of(array: Array) -> Homes | None:
    """For a global array whose every shard has whole rows."""
    runs: dict[int, list[int]] = {}
    for device, (rows, *rest) in array.sharding.devices_indices_map(array.shape).items():
        if any(len(range(n)[part]) < n for part, n in zip(rest, array.shape[1:], strict=True)):
            return None
        runs.setdefault(rows.start or 0, []).append(device.process_index)
    starts = sorted(runs)
    # Of the processes that hold a run, each takes its turn.
    owners = [runs[start][turn % len(runs[start])] for turn, start in enumerate(starts)]
    return Homes(np.array([*starts, len(array)]), np.array(owners))


def own_rows(array: Array, homes: Homes) -> np.ndarray:
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    starts = homes.edges[:-1][homes.owners == jax.process_index()]
    none = np.zeros((0, *array.shape[1:]), array.dtype)
    return np.concatenate([none, *(np.asarray(shards[start]) for start in starts)])


def concatenated(own: np.ndarray, lengths: RowNumbers) -> np.ndarray:
    """The rows of all the processes in turn, of which each has its one of the `lengths`."""
    sizes = lengths * math.prod(own.shape[1:]) * own.dtype.itemsize
    # Each new size is a compilation, so sizes are rounded up.
    step = min(2 ** int(sizes.max()).bit_length(), BYTES_AT_ONCE)
    padded = np.zeros(max(math.ceil(sizes.max() / step), 1) * step, np.uint8)
    padded[: own.nbytes] = np.ascontiguousarray(own).reshape(-1).view(np.uint8)
    table = np.hstack([from_all(part) for part in padded.reshape(-1, step)])
    whole = np.concatenate([row[:size] for row, size in zip(table, sizes, strict=True)])
    return whole.view(own.dtype).reshape(lengths.sum(), *own.shape[1:])


def from_all(vector: np.ndarray) -> np.ndarray:
    """A row for each process. It travels as bytes, which JAX cannot narrow."""
    table = np.array(multihost_utils.process_allgather(vector.view(np.uint8)))
    return table.reshape(-1, vector.nbytes).view(vector.dtype)
