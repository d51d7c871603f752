"""Move rows to the devices: once if they fit, and otherwise a piece at a time for each pass."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, ArrayLike, DTypeLike, Float, Int, PyTree

from .._tracing.blocks import even_split
from .._tracing.compile_cache import compile_for, remembered
from .._types import Numbers
from .arrays import piece_bytes
from .rows import Rows


class Piece(NamedTuple):
    """Rows from number `first` on. Their weights are shares of the whole; None means equal."""

    rows: Rows
    first: Int[ArrayLike, ""] | None = None


class Devices:
    """The default device, or a mesh of one axis over which rows are split."""

    def __init__(self, mesh: Mesh | None = None):
        self.mesh = mesh
        self.count = 1 if mesh is None else mesh.size
        self.spans_processes = mesh is not None and mesh.is_multi_process

    def rounded_up(self, size: int) -> int:
        return math.ceil(size / self.count) * self.count

    def split(self, read: Callable[[slice], PyTree], size: int, axis: int = 0) -> PyTree:
        """The `size` rows that `read` gives along `axis`. A process reads only its own."""
        if self.mesh is None:
            return jax.device_put(read(slice(0, size)))
        sharding = NamedSharding(self.mesh, jax.P(*[None] * axis, *self.mesh.axis_names))
        each = size // self.count
        parts = [
            jax.device_put(read(slice(place * each, (place + 1) * each)), device)
            for place, device in enumerate(self.mesh.devices)
            if device.process_index == jax.process_index()
        ]

        def assemble(*shards: Array) -> Array:
            shape = (*shards[0].shape[:axis], size, *shards[0].shape[axis + 1 :])
            return jax.make_array_from_single_device_arrays(shape, sharding, list(shards))

        return jax.tree.map(assemble, *parts)

    def kept_split(self, rows: PyTree) -> PyTree:
        """Traced rows, of which each device is to work on its share."""
        if self.mesh is None:
            return rows
        sharding = NamedSharding(self.mesh, jax.P(*self.mesh.axis_names))
        return jax.lax.with_sharding_constraint(rows, sharding)

    def copied(self, tree: PyTree) -> PyTree:
        """`tree` whole on every device."""
        if self.mesh is None:
            return tree
        return compile_for(self._whole, tree)(tree)

    def compile(
        self, fn: Callable[..., PyTree], *examples: PyTree, identity: Hashable | None = None
    ) -> Callable[..., PyTree]:
        """Like `compile_for`, with results that every process can read.

        Functions of equal `identity` are traced only once.
        """

        def make() -> Callable[..., PyTree]:
            return compile_for(lambda *arguments: self._whole(fn(*arguments)), *examples)

        if identity is None:
            return make()
        leaves, tree = jax.tree.flatten(examples)
        settings = jax.enable_x64.value, jax.default_matmul_precision.value, self.mesh
        return remembered((identity, tree, tuple(map(jax.typeof, leaves)), settings), make)

    def _whole(self, tree: PyTree) -> PyTree:
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, jax.P()))


class Pieces:
    """Equal pieces that cover `rows`, the last filled up with a real row of share 0."""

    def __init__(self, rows: Rows, devices: Devices | None = None, dtype: DTypeLike | None = None):
        self._rows, self.devices, self._dtype = rows, devices or Devices(), dtype
        most = piece_bytes() * self.devices.count / rows.bytes_each if rows.is_stored else math.inf
        self.size = self.devices.rounded_up(even_split(rows.size, min(most, rows.size))[1])
        self.count = math.ceil(rows.size / self.size)
        self._total = rows.size if rows.weights is None else np.sum(rows.weights, dtype=float)
        self.first = self._load(0)

    def __iter__(self) -> Iterator[Piece]:
        yield self.first
        yield from map(self._load, range(self.size, self._rows.size, self.size))

    def read(self, index: int | slice | Int[np.ndarray, "..."]) -> Rows:
        """Some rows on the host, in the working precision."""
        return cast_floats(self._rows.take(index), self._dtype)

    def shares(self, index: Int[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        given = self._rows.weights
        weights = np.ones(index.shape) if given is None else np.asarray(given[index], float)
        return (weights / self._total).astype(self._dtype or jax.dtypes.canonicalize_dtype(float))

    def sample(self, most: int) -> PyTree:
        """Up to `most` rows of positive weight, evenly spread, as `blocks` gives them."""
        used = self._rows.used()
        index = used[:: len(used) // most + 1]
        return *self.read(index)[:2], index.astype(np.int32)

    def blocks(
        self, order: Int[np.ndarray, " rows"] | None, most: float
    ) -> Iterator[tuple[Int[np.ndarray, " block"], PyTree]]:
        """Row numbers in `order`, and on the devices those rows' data, covariates and numbers.

        Blocks have one size, of about `most` rows or fewer. The last repeats its last row.
        """
        length, most = self._rows.size, min(most, piece_bytes() / self._rows.bytes_each)
        size = self.devices.rounded_up(even_split(length, most)[1])

        def read(index: np.ndarray, part: slice) -> PyTree:
            index = index[part]
            is_run = order is None and index[-1] - index[0] == len(index) - 1
            rows = self.read(slice(index[0], index[-1] + 1) if is_run else index)
            return *rows[:2], index.astype(np.int32)

        for first in range(0, length, size):
            index = np.minimum(np.arange(first, first + size), length - 1)
            index = index if order is None else order[index]
            yield index[: length - first], self.devices.split(functools.partial(read, index), size)

    def _load(self, first: int) -> Piece:
        length = self._rows.size

        def read(part: slice) -> Rows:
            start, stop = first + part.start, first + part.stop
            if self._rows.weights is None and self.size == length:
                return self.read(slice(start, stop))
            index = np.minimum(np.arange(start, stop), length - 1)
            rows, shares = (
                self.read(slice(start, stop) if stop <= length else index),
                self.shares(index),
            )
            shares[max(length - start, 0) :] = 0
            return rows._replace(weights=shares)

        return Piece(
            self.devices.split(read, self.size), np.int32(first) if self.count > 1 else None
        )

    def compile_each(
        self, fn: Callable[..., PyTree], *examples: PyTree, identity: Hashable | None = None
    ) -> Callable[..., Iterator[PyTree]]:
        """Compile `fn(piece, *arguments)`. The result yields its value for each piece."""
        compiled = self.devices.compile(fn, self.first, *examples, identity=identity)

        def each(*arguments: PyTree) -> Iterator[PyTree]:
            running = None
            for piece in self:
                # The piece was read while the devices worked on the one before.
                if running is not None:
                    yield jax.block_until_ready(running)
                running = compiled(piece, *arguments)
            yield running

        return each

    def compile_sum(
        self, fn: Callable[..., PyTree], *examples: PyTree, identity: Hashable | None = None
    ) -> Callable[..., PyTree]:
        """Compile `fn(piece, *arguments)`. The result adds it up over the pieces."""
        each = self.compile_each(fn, *examples, identity=identity)

        def total(*arguments: PyTree) -> PyTree:
            results = each(*arguments)
            sums = next(results)
            for result in results:
                sums = jax.tree.map(lambda a, b: np.asarray(a, float) + np.asarray(b), sums, result)
            return sums

        return total


def cast_floats(tree: PyTree, dtype: DTypeLike | None) -> PyTree:
    def cast(array: Numbers) -> Numbers:
        is_float = dtype is not None and jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(dtype, copy=False) if is_float else array

    with np.errstate(over="ignore"):
        return jax.tree.map(cast, tree)
