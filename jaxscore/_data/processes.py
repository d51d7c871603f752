"""What `fit` needs before it can span a mesh: its devices, and one request on every host."""

import hashlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from .arrays import Stored, as_array
from .pieces import Devices
from .rows import as_labels, is_list_of_numbers, is_missing, is_points
from .scattered import BYTES_AT_ONCE, Homes, Scattered, concatenated, from_all, homes_of, own_rows
from .sharding import is_spread, to_host

_NAME = "Each array of rows"


def choose_devices(mesh: Mesh | None, data: PyTree) -> Devices:
    """All the devices of `mesh`, whatever its axes, or else those on which the data lie."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(
            "`mesh` must be a `jax.sharding.Mesh`, such as "
            f"`jax.make_mesh((jax.device_count(),), ('rows',))`, got {mesh!r}."
        )
    for array in jax.tree.leaves(data, is_leaf=is_points):
        if mesh is None and isinstance(array, jax.Array) and is_spread(array):
            mesh = getattr(array.sharding, "mesh", None)
    return Devices(None if mesh is None else Mesh(mesh.devices.ravel(), ("rows",)))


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
            block = array[start : start + step]
            state.update(block.astype("<c16" if block.dtype.kind == "c" else "<f8").tobytes())
    return state.hexdigest()


def agree(tree: PyTree) -> bool:
    """Whether every process holds the same values."""
    digests = from_all(np.frombuffer(bytes.fromhex(digest(tree)), np.uint8))
    return bool((digests == digests[0]).all())


def in_any_process(flag: bool) -> bool:
    return bool(from_all(np.array([flag], np.uint8)).any())


def shared_inputs(given: PyTree, validation: PyTree, *same: PyTree) -> tuple[PyTree, PyTree]:
    """One data set in every process, from its data, covariates, weights and clusters.

    Only the last two, which have one number for each row, are copied to every host.
    """
    if not agree(same):
        raise ValueError(
            "The processes were given different `params` or `key`. Use one seed in all of them."
        )
    if isinstance(validation, dict):
        points = {name: value for name, value in validation.items() if name != "weights"}
        points, weights = _joined(points, validation.get("weights"))
        validation = {**points, "weights": weights}
    if (clusters := to_host(given[3])) is not None:
        # Labels of any kind become numbers that mean the same in every process.
        labels = as_labels(clusters).tolist()
        clusters = np.array([np.nan if is_missing(x) else _label_number(x) for x in labels])
    points, numbers = _joined(given[:2], (given[2], clusters))
    return (*points, *numbers), validation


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
        arrays = [as_array(leaf, _NAME) for leaf in leaves if not isinstance(leaf, Scattered)]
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
    lengths = from_all(np.array([*map(len, arrays)])).T
    if len(uneven := np.flatnonzero(np.ptp(lengths, axis=0))):
        raise ValueError(
            f"In process {uneven[0]}, the arrays have {lengths[:, uneven[0]].tolist()} rows. Give "
            "`data`, `covariates`, `weights` and `clusters` one for each of that process's points."
        )
    homes = Homes(np.append(0, np.cumsum(lengths[0])), np.arange(jax.process_count()))
    return tree.unflatten(
        [_scattered(leaf, homes) for leaf in leaves[:count]]
        + [concatenated(np.asarray(array[:]), lengths[0]) for array in arrays[count:]]
    )


def _left_in_place(leaves: list[PyTree]) -> list[PyTree]:
    """Global arrays stay where they are, if they are split by rows as the first of them is."""
    homes, found = None, []
    for leaf in leaves:
        is_split = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        if is_split and not leaf.is_fully_replicated and (own := homes_of(leaf)):
            homes = homes or own
            if all(map(np.array_equal, (own.edges, own.owners), (homes.edges, homes.owners))):
                leaf = _scattered(own_rows(leaf, homes), homes)
        found.append(leaf)
    return found


def _scattered(own: PyTree, homes: Homes) -> Scattered:
    with jax.enable_x64(True):
        wide = as_array(own, _NAME)
    with jax.enable_x64(False):
        overflows = wide.dtype.kind in "iu" and as_array(own, _NAME).dtype.kind == "f"
    is_large, overflows = from_all(np.array([isinstance(wide, Stored), overflows])).max(0)
    return Scattered(wide, homes, bool(is_large), bool(overflows))  # pyright: ignore[reportArgumentType]
