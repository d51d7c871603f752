"""Evaluate a function of one row over many rows, a chunk at a time, in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PyTree

from .._compiler.blocks import even_split, scan_blocks
from .._compiler.footprint import working_size
from .._compiler.rewrites.kernels import run_rewritten, with_better_kernels
from .._compiler.staging import stage
from .._core.precision import full_precision
from .._core.settings import at_least_single
from .._core.types import Scalar
from .._data.sharding import count_shards, row_type

# Takes one row of a pytree of arrays, and the row's number.
RowFunction = Callable[[PyTree, Array], Array]
# Which chunk it is.
Index = Array | int
# A smaller chunk's gradient would take longer to trace again than it could ever save.
_TUNED_ENTRIES = 2**17
# A larger chunk is no quicker, whatever `chunk_size` allows.
_MOST_ENTRIES = 2**30


def map_rows(
    of_row: RowFunction, rows: PyTree, chunk_size: int | None = None
) -> Float[Array, "rows ..."]:
    """Every row's result."""
    loop, shared, arrays = _prepare(of_row, rows, chunk_size)
    arrays = loop.by_shard(arrays)

    def of_chunk(_: None, index: Index) -> tuple[None, Array]:
        return None, loop.evaluate(shared, loop.slice(arrays, index), index)

    _, results = scan_blocks(of_chunk, None, loop.count)
    if loop.count == 1:
        return results[0]
    rest = results.shape[2:]
    results = results.reshape(loop.count, loop.shards, loop.size, *rest).swapaxes(0, 1)
    whole, last = results[:, :-1].reshape(loop.shards, -1, *rest), results[:, -1, loop.overlap :]
    return jnp.concatenate([whole, last], 1).reshape(-1, *rest)


def average_rows(
    of_row: RowFunction, rows: PyTree, shares: Float[Array, " rows"] | None, chunk_size: int | None
) -> Scalar:
    """Σ share × result, with equal shares by default. Its gradient is added up chunk by chunk."""
    loop, shared, arrays = _prepare(of_row, rows, chunk_size)
    weighted = loop.by_shard((arrays, None if shares is None else jnp.asarray(shares)))

    if loop.count == 1 and not loop.is_worth_tuning:
        return loop.sum_chunk(shared, loop.slice(weighted, 0), 0)

    # Reverse mode over a loop would keep every chunk's residuals, or compute them twice.
    # Unlike a `custom_vjp`, this leaves forward mode and higher derivatives working.
    total = jax.custom_jvp(loop.total)
    total.defjvp(loop.differentiate, symbolic_zeros=True)
    return total(shared, weighted)


def _prepare(
    of_row: RowFunction, rows: PyTree, chunk_size: int | None
) -> tuple["_Loop", list[Array], list[Array]]:
    """The loop for these rows, the values that they share, and their arrays."""
    arrays, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, rows))
    shards, are_devices = count_shards(arrays)
    length = len(arrays[0]) // shards

    def types(*leading: int) -> list[jax.ShapeDtypeStruct]:
        return [*(row_type(a, leading) for a in arrays), jax.ShapeDtypeStruct(leading, jnp.int32)]

    staged = stage(lambda row: of_row(jax.tree.unflatten(tree, row[:-1]), row[-1]), types())
    if chunk_size is None:
        # Each chunk reads the shared values and adds to their gradients, so it must have enough
        # rows to be worth that.
        entries = max(working_size(), 2 * sum(jnp.size(value) for value in staged.shared))
        chunk_size = int(entries / staged.row_entries)
        if length * (1 if are_devices else shards) <= 2 * chunk_size:
            chunk_size = length * shards  # Two chunks do not repay the cost of a loop.
    chunk_size = min(chunk_size, int(_MOST_ENTRIES / staged.row_entries))
    count, size = even_split(length, chunk_size if are_devices else chunk_size / shards)
    if count == 1:
        length, size, shards = length * shards, size * shards, 1
    else:
        staged = staged.varying_as(arrays)
    tuned = staged.row_entries * size >= _TUNED_ENTRIES and staged.has_reverse_mode
    loop = _Loop(staged.for_chunks(types(shards * size)), shards, length, count, size, tuned)
    return loop, staged.shared, arrays


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A loop over `count` chunks, all of one `size` so that there is one compilation.

    Each of the `shards` runs of `length` rows gives `size` rows to a chunk, so that rows on
    different devices stay there. The last chunk may overlap the one before it, which needs no
    padded copy and invents no rows. This holds no arrays, because cached programs refer to it.
    """

    of_chunk: Callable[..., Array]
    shards: int
    length: int
    count: int
    size: int
    is_worth_tuning: bool

    @property
    def overlap(self) -> int:
        return self.count * self.size - self.length

    def slice(self, rows: PyTree, index: Index) -> PyTree:
        if self.count == 1:
            return rows

        def take(array: Array) -> Array:
            part = jax.lax.dynamic_slice_in_dim(
                array, self._start(index), self.size, self._axis, allow_negative_indices=False
            )
            return part.reshape(self.shards * self.size, *array.shape[self._axis + 1 :])

        return jax.tree.map(take, rows)

    def by_shard(self, rows: PyTree) -> PyTree:
        if self.shards == 1:
            return rows
        return jax.tree.map(
            lambda a: a.reshape(self.shards, len(a) // self.shards, *a.shape[1:]), rows
        )

    @property
    def _axis(self) -> int:
        return int(self.shards > 1)

    def evaluate(self, shared: Sequence[Array], chunk: Sequence[Array], index: Index) -> Array:
        return self.of_chunk(shared, [*chunk, self._numbers(index)])

    def sum_chunk(self, shared: Sequence[Array], weighted_chunk: PyTree, index: Index) -> Scalar:
        chunk, shares = weighted_chunk
        results = at_least_single(self.evaluate(shared, chunk, index))
        # Rows that do not count are masked, since a zero share would turn +inf into NaN.
        if self.overlap:
            results = jnp.where(self._places(index) >= index * self.size, results, 0)
        if shares is None:
            return jnp.sum(results) / (self.shards * self.length)
        return jnp.sum(jnp.where(shares != 0, results, 0) * shares.astype(results.dtype))

    def total(self, shared: list[Array], weighted: PyTree) -> Scalar:
        def of_chunk(_: None, index: Index) -> tuple[None, Scalar]:
            return None, self.sum_chunk(shared, self.slice(weighted, index), index)

        return jnp.sum(scan_blocks(of_chunk, None, self.count)[1])

    def differentiate(self, primals: PyTree, tangents: PyTree) -> tuple[Scalar, Scalar]:
        """`total` and its tangent, from one pass that adds up the gradient in whatever moves."""
        tangents = jax.tree.map(lambda t: t if _is_perturbed(t) else None, tangents)

        def moving(tree: PyTree) -> PyTree:
            return _map_with_gaps(lambda t, a: None if t is None else a, tangents, tree)

        def add_chunk(grads: PyTree, index: Index) -> tuple[PyTree, Scalar]:
            at = primals[0], self.slice(primals[1], index)

            def of_moving(given: PyTree) -> Scalar:
                shared, chunk = _map_with_gaps(lambda new, a: a if new is None else new, given, at)
                return self.sum_chunk(shared, chunk, index)

            def put_back(array: Array, old: Array, new: Array) -> Array:
                update, start = self.by_shard(old + new), self._start(index)
                return jax.lax.dynamic_update_slice_in_dim(array, update, start, self._axis)

            both = jax.value_and_grad(of_moving)
            value, found = run_rewritten(with_better_kernels, both, moving(at))
            of_shared, of_chunk = jax.tree.map(at_least_single, found)
            of_rows = jax.tree.map(put_back, grads[1], self.slice(grads[1], index), of_chunk)
            return (jax.tree.map(jnp.add, grads[0], of_shared), of_rows), value

        zeros = jax.tree.map(lambda a: at_least_single(jnp.zeros_like(a)), moving(primals))
        with full_precision():
            grads, values = scan_blocks(add_chunk, zeros, self.count)
        value = jnp.sum(values)
        pairs = zip(jax.tree.leaves(grads), jax.tree.leaves(tangents), strict=True)
        changes = (jnp.sum(jnp.real(g * t.astype(g.dtype))).astype(value.dtype) for g, t in pairs)
        return value, functools.reduce(jnp.add, changes, jnp.zeros_like(value))

    def _start(self, index: Index) -> Index:
        start = index * self.size
        return jnp.minimum(start, self.length - self.size) if self.overlap else start

    def _places(self, index: Index) -> Array:
        """Where in its shard each row of a chunk lies."""
        offsets = jnp.arange(self.shards * self.size, dtype=jnp.int32)
        return self._start(index) + (offsets % self.size if self.shards > 1 else offsets)

    def _numbers(self, index: Index) -> Array:
        if self.shards == 1:
            return self._places(index)
        shard = jnp.arange(self.shards * self.size, dtype=jnp.int32) // self.size
        return shard * self.length + self._places(index)


def _is_perturbed(tangent: Array | SymbolicZero) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _map_with_gaps(
    function: Callable[[PyTree, PyTree], PyTree], gappy: PyTree, whole: PyTree
) -> PyTree:
    return jax.tree.map(function, gappy, whole, is_leaf=lambda node: node is None)
