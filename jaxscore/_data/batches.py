"""Which rows each training step sees, and how they reach the devices."""

import functools

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .arrays import piece_bytes
from .pieces import Devices, Piece, Pieces
from .rows import Rows

# Enough to hide the cost of a call. Each call is sent the rows of this many steps.
_MOST_STEPS_PER_CALL = 200


def shuffler(key: PRNGKeyArray | None, *purpose: int) -> np.random.Generator:
    """Random numbers for choosing rows, from `key` or else from a fixed seed."""
    words = [] if key is None else np.asarray(jax.random.key_data(key)).ravel().tolist()
    return np.random.default_rng([*purpose, *words])


class Batches:
    """`supply` runs on the host, for up to `most` steps. `pick` takes one step's rows from it.

    Batches of one size are cut from a run of shuffled epochs, so every row counts equally.
    """

    def __init__(
        self,
        rows: Rows,
        key: PRNGKeyArray | None,
        devices: Devices,
        pieces: Pieces,
        batch_size: int | None,
    ):
        self._key, self._devices, self._pieces = key, devices, pieces
        self.size = batch_size if batch_size and batch_size < rows.num_used() else None
        # Indexing is cheapest where one device holds all the rows.
        self._is_indexed = pieces.count == 1 and devices.mesh is None
        each = (self.size or 0) * (4 if self._is_indexed else rows.bytes_each)
        self.most = int(np.clip(piece_bytes() // max(each, 1), 1, _MOST_STEPS_PER_CALL))
        self._used = rows.used() if self.size else np.zeros(0, int)
        self._shuffled = functools.lru_cache(1)(self._shuffle)

    def supply(self, first_step: int, steps: int) -> PyTree:
        if self.size is None:
            return self._pieces.first
        devices, size = self._devices, self.size
        index = self._numbers(first_step * size, (first_step + steps) * size).reshape(steps, size)
        width = devices.rounded_up(size)
        if self._is_indexed:
            return self._pieces.first, np.resize(index, (self.most, size)).astype(np.int32)
        index = np.pad(index, ((0, 0), (0, width - size)), "edge")

        def read(part: slice) -> PyTree:
            shares = self._pieces.shares(index[:, part]) * (np.arange(width)[part] < size)
            rows = self._pieces.read(index[:, part])._replace(weights=shares)
            return jax.tree.map(lambda a: np.resize(a, (self.most, *a.shape[1:])), rows)

        return devices.split(read, width, axis=1)

    def pick(self, supply: PyTree, position: Int[Array, ""]) -> Piece:
        if self.size is None:
            return supply
        rows = (
            supply[0].rows.take(supply[1][position]) if self._is_indexed else supply.take(position)
        )
        if rows.weights is None:
            return Piece(rows)
        # Dividing by the batch's own total weight would bias the gradient.
        return Piece(rows._replace(weights=rows.weights * (len(self._used) / self.size)))

    def _numbers(self, start: int, stop: int) -> Int[np.ndarray, " rows"]:
        length = len(self._used)
        parts = [
            self._shuffled(epoch)[max(start - epoch * length, 0) : stop - epoch * length]
            for epoch in range(start // length, (stop - 1) // length + 1)
        ]
        return np.concatenate(parts)

    def _shuffle(self, epoch: int) -> Int[np.ndarray, " rows"]:
        # Each epoch has its own seed, so a resumed run need not replay those before it.
        return shuffler(self._key, 0, epoch).permutation(self._used)
