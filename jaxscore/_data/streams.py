"""Batches from an iterator or a data loader, padded to one width and sent many at a time."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from .._core.types import AnyRule
from .arrays import as_array, piece_bytes
from .batches import Supply
from .held_out import named_rows
from .pieces import Devices, Piece, padded
from .processes import shared_inputs
from .rows import Inputs, Rows, read_rows
from .sharding import in_any_process, to_host

# The checks see the first batches, up to this many rows or entries. They sample no more than that.
_FIRST_ROWS, _FIRST_ENTRIES = 5000, 2**20
# Enough to hide the cost of a call. A call for fewer steps is sent as much, so more would waste.
_MOST_STEPS_PER_CALL = 32
# A list of so few arrays is far more likely a loader's columns than a batch of rows.
_MOST_COLUMNS = 3
_END = object()


def is_stream(data: object) -> bool:
    """Whether `data` gives batches: an iterable that is no container, array, frame or series."""
    if not isinstance(data, Iterable) or isinstance(data, Sequence | Mapping | Set):
        return False
    return not any(hasattr(type(data), name) for name in ("__array__", "shape"))


class Stream:
    """The batches of an iterator or a loader, as a source of minibatches like `Batches`.

    `fetch` sends some steps' batches to the devices, and `pick` takes one from those.
    Weights count relative to `usual_weight`, the mean of the first rows'. Dividing by each batch's
    own total would bias the gradient.
    """

    def __init__(self, rule: AnyRule, source: Any, devices: Devices, max_steps: int):
        self._rule, self._source, self.devices = rule, source, devices
        self._iterator, self._count = iter(source), 0
        # The data and covariates of the first batch, as they were given.
        self.first_batch: tuple[Any, Any] = None, None
        self._shapes: PyTree = None
        self._waiting: collections.deque[Rows] = collections.deque()
        rows = entries = 0
        while rows < _FIRST_ROWS and entries < _FIRST_ENTRIES and self._count < max_steps:
            # A second pass would show the checks each row twice, as if it were tied.
            if (batch := self._read(may_restart=False)) is None:
                break
            self._waiting.append(batch)
            rows, entries = rows + batch.size, entries + sum(map(np.size, jax.tree.leaves(batch)))
        if not rows:
            raise ValueError("`data` gave no batch. If it is an iterator, it has been used up.")
        first = _concatenated(self._waiting)
        self.usual_weight = float(first.weights.mean())
        weights = (first.weights / first.weights.max()).astype(_working_float())
        self.first_rows = first._replace(weights=None if np.all(weights == 1) else weights)
        self.width = max(batch.size for batch in self._waiting)
        self._most = int(
            np.clip(piece_bytes() // (self.width * first.bytes_each), 1, _MOST_STEPS_PER_CALL)
        )

    def fetch(self, step: int, count: int) -> Supply:
        """The next `count` batches or fewer, padded to the widest so far."""
        fetched: list[Rows] = []
        while len(fetched) < min(count, self._most):
            if (batch := self._waiting.popleft() if self._waiting else self._read()) is None:
                break
            fetched.append(batch)
        if not fetched:
            return Supply(None, 0, 0)
        self.width = max(self.width, *(batch.size for batch in fetched))
        each = self.devices.share_of(self.width)

        def part_of(batch: Rows, device: int) -> Rows:
            shard = range(batch.size)[device * each : (device + 1) * each]
            rows = batch.take(padded(shard, each))
            shares = rows.weights / (self.usual_weight * batch.size)
            shares[len(shard) :] = 0
            return rows._replace(weights=shares.astype(_working_float()))

        def read(device: int) -> Rows:
            parts = [part_of(batch, device) for batch in fetched]
            return _concatenated(parts + parts[-1:] * (self._most - len(parts)))

        return Supply(self.devices.put(read), 0, len(fetched))

    def pick(self, supply: Rows, position: Int[Array, ""]) -> Piece:
        """Under a trace, the batch at `position` in what `fetch` gave."""
        return Piece(self.devices.batch_of(supply, position, self._most))

    def stand_in(self) -> Rows:
        """Two rows that depend on nothing but the shapes, for a checkpoint to know the model by."""

        def made_up(array: np.ndarray) -> np.ndarray:
            shape = 2, *array.shape[1:]
            pattern = np.sin(np.arange(1.0, math.prod(shape) + 1)).reshape(shape) ** 2
            # The whole row is a count or a label, and the other lies in most intervals.
            pattern[0] = pattern[0].round()
            return pattern.astype(array.dtype)

        return jax.tree.map(made_up, self.first_rows._replace(weights=None))

    def _read(self, may_restart: bool = True) -> Rows | None:
        batch = next(self._iterator, _END)
        if batch is _END and may_restart and not isinstance(self._source, Iterator):
            self._iterator = iter(self._source)
            batch = next(self._iterator, _END)
        has_ended = batch is _END
        if in_any_process(has_ended) if self.devices.spans_processes else has_ended:
            return None
        self._count += 1
        try:
            return self._as_rows(batch)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"In batch {self._count - 1}, counting from 0: {error}") from None

    def _as_rows(self, batch: object) -> Rows:
        """A batch as rows, with float64 weights on their own scale, which all batches share."""
        if self._shapes is None:
            _refuse_columns(batch)
        is_wrapper = isinstance(batch, Mapping) and "data" in batch
        named = named_rows(self._rule, batch, is_wrapper, *self.first_batch, "batch")
        original = Inputs(**named)
        if self.devices.spans_processes:
            given = Rows(*shared_inputs(original, None)[0][:3]).loaded()
        else:
            given = to_host(original)
        # A loader may fill the same buffer again.
        rows = jax.tree.map(np.array, read_rows(self._rule, *given[:3]).loaded())
        shapes = jax.tree.map(lambda array: array.shape[1:], rows[:2])
        if self._shapes is None:
            self._shapes, self.first_batch = shapes, original[:2]
        if shapes != self._shapes:
            raise ValueError(
                f"Its points and covariates have the shapes {shapes}, but those of the first batch "
                f"have {self._shapes}. Only the number of rows may differ."
            )
        if given.weights is None:
            return rows._replace(weights=np.ones(rows.size))
        with jax.enable_x64(True):
            return rows._replace(weights=np.array(as_array(given.weights, "`weights`")[:], float))


def _concatenated(batches: Iterable[Rows]) -> Rows:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def _refuse_columns(batch: Any) -> None:
    is_short = isinstance(batch, list | tuple) and 0 < len(batch) <= _MOST_COLUMNS
    if is_short and all(getattr(part, "ndim", 0) for part in batch):
        raise TypeError(
            f"It is a {type(batch).__name__} of arrays, as a `TensorDataset` gives, which would be "
            "read as so many rows. Give one array of rows, or a dict of `data`, `covariates` and "
            "`weights`."
        )


def _working_float() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float)
