"""Fits over a mesh: choose the devices, and make one data set from the rows of all processes."""

import hashlib
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from .arrays import AnyArray, RowNumbers, Stored, as_array, is_missing, take
from .pieces import Devices
from .rows import Inputs, as_labels, is_list_of_numbers, is_points
from .sharding import BYTES_AT_ONCE, all_gather, gather_rows, in_any_process, is_spread, to_host

_NAME = "Each array of rows"


def choose_devices(mesh: Mesh | None, data: object) -> Devices:
    """All the devices of `mesh`, whatever its axes, or else those on which the data lie."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(
            "`mesh` must be a `jax.sharding.Mesh`, such as "
            f"`jax.sharding.Mesh(jax.devices(), ('rows',))`, got {mesh!r}."
        )
    for array in jax.tree.leaves(data, is_leaf=is_points):
        if mesh is None and isinstance(array, jax.Array) and is_spread(array):
            mesh = getattr(array.sharding, "mesh", None)
    devices = Devices(None if mesh is None else Mesh(mesh.devices.ravel(), ("rows",)))
    if devices.spans_processes and len(set(devices.processes)) < jax.process_count():
        raise ValueError("A `mesh` over several processes must have a device of every process.")
    return devices


def digest(tree: PyTree) -> str:
    """A hash of the values in a tree of arrays, whatever dtype holds them."""
    state = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array = leaf if isinstance(leaf, Stored) else np.atleast_1d(leaf)
        state.update(repr(array.shape).encode())
        step = max(1, BYTES_AT_ONCE // (8 * max(1, math.prod(array.shape[1:]))))
        for start in range(0, len(array), step):
            block = np.asarray(take(array, slice(start, start + step)))
            state.update(block.astype("<c16" if block.dtype.kind == "c" else "<f8").tobytes())
    return state.hexdigest()


def agree(tree: PyTree) -> bool:
    """Whether every process holds the same values."""
    digests = all_gather(np.frombuffer(bytes.fromhex(digest(tree)), np.uint8))
    return bool((digests == digests[0]).all())


def shared_inputs(given: tuple[Any, ...], validation: Any, *same: PyTree) -> tuple[Inputs, Any]:
    """One data set and one `validation` for all the processes, which must agree on the `same`.

    Only weights and clusters, which have one number for each row, are copied to every host.
    """
    data, covariates, weights, clusters, *counts = given
    if not agree(same):
        raise ValueError(
            "The processes were given different `params` or `key`. Use one seed in all of them."
        )
    if isinstance(validation, dict):
        numbers = {k: v for k, v in validation.items() if k in ("weights", "counts")}
        points = {k: v for k, v in validation.items() if k not in numbers}
        validation = operator.or_(*_joined(points, numbers))
    if clusters is not None:
        # Labels of any kind become numbers that mean the same in every process.
        labels = as_labels(to_host(clusters)).tolist()
        clusters = np.array([np.nan if is_missing(x) else _label_number(x) for x in labels])
    points, numbers = _joined((data, covariates), (weights, clusters, *counts))
    return Inputs(*points, *numbers), validation


def _label_number(label: object) -> float:
    label = label.item() if isinstance(label, np.generic) else label
    label = int(label) if isinstance(label, float) and label.is_integer() else label
    return float(int.from_bytes(hashlib.sha256(repr(label).encode()).digest()[:8]) >> 11)


def _joined(points: PyTree, numbers: PyTree) -> tuple[PyTree, PyTree]:
    """The rows of all processes, in process order, unless each was given the same ones."""
    leaves, tree = jax.tree.flatten((points, numbers), is_leaf=is_list_of_numbers)
    count = len(jax.tree.leaves(points, is_leaf=is_list_of_numbers))
    has_global = any(not getattr(leaf, "is_fully_addressable", True) for leaf in leaves)
    leaves[:count] = _left_in_place(leaves[:count])
    leaves = to_host(leaves)
    with jax.enable_x64(True):
        arrays = [as_array(leaf, _NAME) for leaf in leaves if not isinstance(leaf, Stored)]
    if agree(arrays):
        return tree.unflatten(leaves)
    if not agree([len(arrays), *([*a.shape[1:], a.dtype.num] for a in arrays)]):
        raise ValueError(
            "The processes' rows differ in shape or dtype. Give each the same arrays, or its own "
            "rows of one data set."
        )
    if has_global:
        raise ValueError(
            "Some arrays span the processes while others differ between them. Pass global "
            "arrays throughout, or each process's own rows throughout."
        )
    lengths = all_gather(np.array([*map(len, arrays)])).T
    if len(uneven := np.flatnonzero(np.ptp(lengths, axis=0))):
        raise ValueError(
            f"In process {uneven[0]}, the arrays have {lengths[:, uneven[0]].tolist()} rows. Give "
            "`data`, `covariates`, `weights` and `clusters` one for each of that process's points."
        )
    owners = np.repeat(np.arange(jax.process_count(), dtype=np.int32), lengths[0])
    return tree.unflatten(
        [_distributed(array, owners) for array in arrays[:count]]
        + [gather_rows(np.asarray(array[:]), owners) for array in arrays[count:]]
    )


def _left_in_place(leaves: list[Any]) -> list[Any]:
    """Global arrays stay on their hosts, if they are split by rows as the first of them is."""
    owners, found = None, []
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and (its_owners := _owners_of(leaf)) is not None:
            owners = its_owners if owners is None else owners
            if np.array_equal(its_owners, owners):
                leaf = _distributed(_own_rows(leaf, owners), owners)
        found.append(leaf)
    return found


def _owners_of(array: Array) -> RowNumbers | None:
    """A process that holds each row, if the array is split between processes by rows alone."""
    has_whole_rows = array.sharding.shard_shape(array.shape)[1:] == array.shape[1:]
    if array.is_fully_addressable or array.is_fully_replicated or not has_whole_rows:
        return None
    holders: dict[range, list[int]] = {}
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        holders.setdefault(range(len(array))[index[0]], []).append(device.process_index)
    owners = np.empty(len(array), np.int32)
    # Processes that hold copies of the same shards take turns, to share the work.
    for turn, (shard, processes) in enumerate(holders.items()):
        owners[shard.start : shard.stop] = processes[turn % len(processes)]
    return owners


def _own_rows(array: Array, owners: RowNumbers) -> AnyArray:
    shards = {shard.index[0].start: shard.data for shard in array.addressable_shards}
    own = [np.asarray(shards[i]) for i in sorted(shards) if owners[i] == jax.process_index()]
    with jax.enable_x64(True):
        return as_array(np.concatenate([np.empty((0, *array.shape[1:]), array.dtype), *own]), _NAME)


def _distributed(own: AnyArray, owners: RowNumbers) -> Stored:
    """The array of which this process holds the rows `own`."""
    is_own, is_large = owners == jax.process_index(), in_any_process(isinstance(own, Stored))
    # Other processes' rows are out of range, so that reading one by mistake raises.
    places = np.where(is_own, np.cumsum(is_own) - 1, len(own))
    array = own.array if isinstance(own, Stored) else np.asarray(own)
    return Stored(array, own.dtype, places, owners, is_large)
