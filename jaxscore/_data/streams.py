"""Batches from an iterator or a data loader, padded to one width and sent many at a time."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from .._core.precision import using_x64
from .._core.types import AnyRule
from .._core.warnings import warn
from .arrays import as_array, piece_bytes
from .batches import Supply
from .held_out import named_rows
from .pieces import Devices, Piece, padded
from .processes import choose_devices, shared_inputs
from .rows import Inputs, Rows, is_points, read_rows
from .sharding import in_any_process, to_host

# The checks see the first batches, up to this many rows or entries. They sample no more than that.
_FIRST_ROWS, _FIRST_ENTRIES = 5000, 2**20
# Enough to hide the cost of a call. A call for fewer steps is sent as much, so more would waste.
_MOST_STEPS_PER_CALL = 32
# Rows are in order if their stretch explains this share of some moment's variance, beyond chance.
_SHARE_EXPLAINED = 0.1
_END = object()

Settings = Callable[[], contextlib.AbstractContextManager[None]]


def present_settings() -> Settings:
    """The caller's mesh, device and precision, in which a fit runs their loader and callback."""
    mesh, device = jax.sharding.get_mesh(), jax.default_device.value
    has_x64 = jax.enable_x64.value

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        with jax.set_mesh(mesh), jax.default_device(device), using_x64(has_x64):
            yield

    return settings


def is_stream(data: object) -> bool:
    """Whether `data` gives batches: an iterable that is no container, array, frame or series."""
    if not isinstance(data, Iterable) or isinstance(data, Sequence | Mapping | Set):
        return False
    return not any(hasattr(type(data), name) for name in ("__array__", "shape"))


class Stream:
    """The batches of an iterator or a loader, as a source of minibatches like `Batches`.

    `fetch` sends some steps' batches to the devices, and `pick` takes one from those.

    Attributes:
        record: for a checkpoint, the first rows' mean `weight` and their `moments`, and the `size`
            of the largest batch. A row counts relative to those, and not to its own batch.
        length: the number of batches in a pass, once one has ended.
        fault: what is wrong with the batch that ended the stream. With `may_skip`, none does.
    """

    def __init__(
        self, rule: AnyRule, source: Any, devices: Devices, max_steps: int, settings: Settings
    ):
        self._rule, self._source, self.devices, self._settings = rule, source, devices, settings
        self._iterator, self._count, self.length, self.fault = None, 0, 0, ""
        self.may_skip = self.was_used = self.has_ended = False
        # The data and covariates of the first batch, as they were given.
        self.first_batch: tuple[Any, Any] = None, None
        self._shapes: PyTree = None
        self._waiting: collections.deque[Rows] = collections.deque()
        self._kept, self._entries, self._share, self._random = [], 0, 1.0, np.random.default_rng(0)
        rows = entries = 0
        while rows < _FIRST_ROWS and entries < _FIRST_ENTRIES and self._count < max_steps:
            # A second pass would show the checks each row twice, as if it were tied.
            if (batch := self._next(may_restart=False)) is _END:
                break
            self._waiting.append(batch := self._read(batch))
            rows, entries = rows + batch.size, entries + _num_entries(batch)
        if not rows:
            raise ValueError("`data` gave no batch. If it is an iterator, it has been used up.")
        first, self._spare = _concatenated(self._waiting), self._waiting[0]
        self.first_rows, self._moments = _with_usual_weights(first), _moments(first)
        self.width = max(batch.size for batch in self._waiting)
        self.record = {"weight": float(first.weights.mean()), "size": self.width}
        self.record["moments"] = self._moments
        self.most = int(
            np.clip(piece_bytes() // (self.width * first.bytes_each), 1, _MOST_STEPS_PER_CALL)
        )

    def fetch(self, step: int, count: int) -> Supply:
        """The next `count` batches or fewer, padded to the widest so far."""
        fetched, scales, self.was_used = [], np.ones(self.most, _working_float()), True
        while len(fetched) < min(count, self.most) and not (self.fault or self.has_ended):
            if (given := None if self._waiting else self._next()) is _END:
                self.has_ended = True
                break
            try:
                batch = self._waiting.popleft() if self._waiting else self._read(given)
            except (TypeError, ValueError) as error:
                if not self.may_skip:
                    self.fault = str(error)
                    break
                warn(f"A batch was skipped. {error}")
                batch, scales[len(fetched)] = self._spare, np.nan
            self.record["size"] = max(self.record["size"], batch.size)
            scales[len(fetched)] *= batch.size / self.record["size"]
            fetched.append(batch)
        if not fetched:
            return Supply(None, 0, 0)
        each = self.devices.share_of(self.record["size"])

        def part_of(batch: Rows, device: int) -> Rows:
            shard = range(batch.size)[device * each : (device + 1) * each]
            rows = batch.take(padded(shard, each))
            shares = rows.weights / (self.record["weight"] * batch.size)
            shares[len(shard) :] = 0
            return rows._replace(weights=shares.astype(_working_float()))

        def read(device: int) -> Rows:
            parts = [part_of(batch, device) for batch in fetched]
            return _concatenated(parts + parts[-1:] * (self.most - len(parts)))

        return Supply(self.devices.put(read), 0, len(fetched), scales)

    def pick(self, supply: Rows, position: Int[Array, ""]) -> Piece:
        """Under a trace, the batch at `position` in what `fetch` gave."""
        return Piece(self.devices.batch_of(supply, position, self.most))

    def stand_in(self) -> Rows:
        """Two rows that depend on nothing but the shapes, for a checkpoint to know the model by."""

        def made_up(array: np.ndarray) -> np.ndarray:
            shape = 2, *array.shape[1:]
            pattern = np.sin(np.arange(1.0, math.prod(shape) + 1)).reshape(shape) ** 2
            # The whole row is a count or a label, and the other lies in most intervals.
            pattern[0] = pattern[0].round()
            return pattern.astype(array.dtype)

        return jax.tree.map(made_up, self.first_rows._replace(weights=None))

    def sample(self, steps: int) -> Rows:
        """Rows at random, in order, from the first pass of a run of so many `steps`."""
        # A resumed run has read less than that. What is left of an iterator is the caller's.
        may_read = not (self.was_used and isinstance(self._source, Iterator))
        while may_read and self._count < steps and not self.length:
            if (batch := self._next(may_restart=False)) is not _END:
                with contextlib.suppress(TypeError, ValueError):  # Training skipped it.
                    self._read(batch)
        return _with_usual_weights(_concatenated(self._kept))

    @np.errstate(all="ignore")
    def is_in_order(self, stretches: int = 10) -> bool:
        """Whether so many stretches of the first pass hold rows of different kinds."""
        table = _features(_concatenated(self._kept))
        parts = np.array_split(table, stretches := min(stretches, len(table) // 20 + 1))
        between = np.var([part.sum(0) / len(part) for part in parts], 0)
        share = _SHARE_EXPLAINED + 5 * stretches / max(len(table), 1)
        return len(parts) > 1 and bool(np.any(between > share * table.var(0)))

    def is_as_recorded(self) -> bool | None:
        """Whether the first rows are those of a checkpoint. None if they may be a reshuffle."""
        if self.record["moments"] is None:
            return None
        (ours, spread, error), (theirs, _, other) = self._moments, self.record["moments"]
        gap = np.abs(ours - theirs) - 1e-9 * (np.abs(ours) + spread)
        # The rows of a batch may depend on each other, so the gap must be large as well as sure.
        if np.any(gap > np.maximum(6 * np.hypot(error, other), spread / 4)):
            return False
        return True if np.all(gap <= 0) else None

    def _next(self, may_restart: bool = True) -> object:
        with self._settings():
            self._iterator = iter(self._source) if self._iterator is None else self._iterator
            batch = next(self._iterator, _END)
        if not self._anywhere(batch is _END):
            return batch
        self.length = self.length or self._count
        if batch is _END and may_restart and not isinstance(self._source, Iterator):
            with self._settings():
                self._iterator = iter(self._source)
                batch = next(self._iterator, _END)
        return _END if self._anywhere(batch is _END) else batch

    def _anywhere(self, flag: bool) -> bool:
        return in_any_process(flag) if self.devices.spans_processes else flag

    def _read(self, batch: object) -> Rows:
        self._count += 1
        try:
            rows = self._as_rows(batch)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"In batch {self._count - 1}, counting from 0: {error}") from None
        if not self.length:
            self._keep(rows, self._share)
        # Halving what is kept, and the share of all later rows, leaves each equally likely.
        while self._entries > 2 * _FIRST_ENTRIES:
            whole, self._kept, self._entries = _concatenated(self._kept), [], 0
            self._keep(whole, 0.5)
            self._share /= 2
        return rows

    def _keep(self, rows: Rows, share: float) -> None:
        if (rows := rows.take(self._random.random(rows.size) < share)).size or not self._kept:
            self._kept.append(rows)
            self._entries += _num_entries(rows)

    def _as_rows(self, batch: Any) -> Rows:
        """A batch as rows, with float64 weights on their own scale, which all batches share."""
        is_wrapper = isinstance(batch, Mapping) and "data" in batch
        points = batch["data"] if is_wrapper else batch
        _refuse_columns(points)
        if self._shapes is None and self.devices.mesh is None:
            self.devices = choose_devices(None, points)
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


def _num_entries(rows: Rows) -> int:
    return sum(array.size for array in jax.tree.leaves(rows))


def _with_usual_weights(rows: Rows) -> Rows:
    weights = (rows.weights / rows.weights.max(initial=0)).astype(_working_float())
    return rows._replace(weights=None if np.all(weights == 1) else weights)


def _features(rows: Rows) -> np.ndarray:
    """Each column, its square about its median, and its product with the next."""
    columns = [a.real.reshape(len(a), math.prod(a.shape[1:])) for a in jax.tree.leaves(rows)]
    table = np.hstack([array.astype(float) for array in columns])
    centred = table - np.sort(table, 0)[len(table) // 2 :][:1]
    return np.hstack([table, centred**2, centred * np.roll(centred, 1, 1)])


@np.errstate(all="ignore")
def _moments(rows: Rows) -> np.ndarray:
    """The mean of each feature, its spread, and the mean's standard error."""
    table = _features(rows)
    return np.stack([table.mean(0), spread := table.std(0), spread / math.sqrt(rows.size)])


def _refuse_columns(points: Any) -> None:
    """PyTorch and Grain turn rows that are lists or tuples into a list of columns."""
    for part in jax.tree.leaves(points, is_points):
        first = next(iter(jax.tree.leaves(part[:1])), 0) if isinstance(part, list | tuple) else 0
        if getattr(first, "ndim", 0):
            raise TypeError(
                f"It has a {type(part).__name__} of arrays, as a `TensorDataset` gives, which may "
                "be columns or rows. Make one array, with `np.stack(batch, 1)` for columns or "
                "`np.stack(batch)` for rows, or a dict of `data`, `covariates` and `weights`."
            )


def _working_float() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float)
