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

from .._compiler.blocks import even_split
from .._compiler.compile_cache import compile_for, remembered
from .._core.types import Numbers
from .arrays import piece_bytes
from .dealing import deal
from .rows import Rows
from .scattered import scattered_in


class Piece(NamedTuple):
    """Rows from number `first` on, or those with the `numbers`.

    Their weights are shares of the whole; None means equal.
    """

    rows: Rows
    first: Int[ArrayLike, ""] | None = None
    numbers: Int[ArrayLike, " rows"] | None = None


class Block(NamedTuple):
    """On the devices, some rows' data, covariates and numbers. Only those at `real` count."""

    numbers: Int[np.ndarray, " real"]
    real: Int[np.ndarray, " real"] | slice
    rows: PyTree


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
    """Equal pieces that cover `rows`, filled up with real rows of share 0.

    Rows that are scattered over processes go to the devices of their own.
    """

    def __init__(self, rows: Rows, devices: Devices | None = None, dtype: DTypeLike | None = None):
        self._rows, self.devices, self._dtype = rows, devices or Devices(), dtype
        self._deal = deal(rows, self.devices.mesh)
        length = self._deal.size if self._deal else rows.size
        is_split = rows.is_large if self._deal else rows.is_stored
        most = piece_bytes() * self.devices.count / rows.bytes_each if is_split else math.inf
        self.size = self.devices.rounded_up(even_split(length, min(most, length))[1])
        self.count = math.ceil(length / self.size)
        self._total = rows.size if rows.weights is None else np.sum(rows.weights, dtype=float)
        self.first = self._load(0)

    def __iter__(self) -> Iterator[Piece]:
        yield self.first
        yield from map(self._load, range(self.size, self.count * self.size, self.size))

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

    @functools.cached_property
    def places(self) -> Int[np.ndarray, " rows"] | None:
        """Where each row is in the only piece, unless that is its own number."""
        return self._deal.places() if self._deal else None

    def reader(self, index: Int[np.ndarray, "... width"]) -> Callable[[slice], Rows]:
        """For `Devices.split`: the rows of one part of the last axis."""
        if scattered_in(self._rows) is not None:  # All the processes must ask for the same rows.
            whole = self.read(index)
            return lambda part: whole.take((*[slice(None)] * (index.ndim - 1), part))  # pyright: ignore[reportArgumentType]

        def read(part: slice) -> Rows:
            own = index[..., part]
            is_run = own.ndim == 1 and np.all(np.diff(own) == 1)
            return self.read(slice(own[0], own[-1] + 1) if is_run else own)

        return read

    def blocks(self, order: Int[np.ndarray, " rows"] | None, most: float) -> Iterator[Block]:
        """The rows in `order`, or in any, in blocks of one size: about `most` rows or fewer."""
        dealt = self._deal if order is None else None
        length = dealt.size if dealt else self._rows.size
        most = min(most, piece_bytes() / self._rows.bytes_each)
        size = self.devices.rounded_up(even_split(length, most)[1])

        def part_of(read: Callable[[slice], Rows], index: np.ndarray, part: slice) -> PyTree:
            return *read(part)[:2], np.maximum(index[part], 0).astype(np.int32)

        for first in range(0, length, size):
            if dealt:
                index = dealt.numbers(first, size)
                read, real = functools.partial(self._read_dealt, index), np.flatnonzero(index >= 0)
            else:
                index = np.minimum(np.arange(first, first + size), length - 1)
                index = index if order is None else order[index]
                read, real = self.reader(index), slice(length - first)
            rows = self.devices.split(functools.partial(part_of, read, index), size)
            yield Block(index[real], real, rows)

    def _read_dealt(self, index: Int[np.ndarray, " size"], part: slice) -> Rows:
        assert self._deal
        return cast_floats(self._deal.read(index[part]), self._dtype)

    def _load(self, first: int) -> Piece:
        if self._deal:
            return self._load_dealt(self._deal.numbers(first, self.size))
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

    def _load_dealt(self, index: Int[np.ndarray, " size"]) -> Piece:
        def read(part: slice) -> Piece:
            own, rows = index[part], self._read_dealt(index, part)
            rows = rows._replace(weights=self.shares(own) * (own >= 0))
            return Piece(rows, None, np.maximum(own, 0))

        return self.devices.split(read, self.size)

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
