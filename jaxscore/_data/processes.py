"""What `fit` needs before it can span a mesh: its devices, and one request on every host."""

import hashlib
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import PyTree

from .._types import Numbers
from .arrays import Stored, as_array
from .pieces import Devices
from .rows import as_labels, is_list_of_numbers, is_missing, is_points
from .sharding import is_spread

# Hashed or sent at a time, so that a mapped file is never copied whole.
_BYTES_AT_ONCE = 2**24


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
        step = max(1, _BYTES_AT_ONCE // (8 * max(1, math.prod(array.shape[1:]))))
        for start in range(0, len(array), step):
            block = array[start : start + step]
            state.update(block.astype("<c16" if block.dtype.kind == "c" else "<f8").tobytes())
    return state.hexdigest()


def agree(tree: PyTree) -> bool:
    """Whether every process holds the same values."""
    digests = _from_all(np.frombuffer(bytes.fromhex(digest(tree)), np.uint8))
    return bool((digests == digests[0]).all())


def in_any_process(flag: bool) -> bool:
    return bool(_from_all(np.array([flag], np.uint8)).any())


def shared_inputs(
    original: PyTree, given: PyTree, validation: PyTree, *same: PyTree
) -> tuple[PyTree, PyTree]:
    """The same rows in every process. `given` is `original`, brought to the host."""
    if not agree(same):
        raise ValueError(
            "The processes were given different `params` or `key`. Use one seed in all of them."
        )
    if validation is not None and not isinstance(validation, numbers.Real):
        validation = _joined(validation, validation)
    *rows, clusters = given
    if clusters is not None:
        # Labels of any kind become numbers that mean the same in every process.
        labels = as_labels(clusters).tolist()
        clusters = np.array([np.nan if is_missing(x) else _label_number(x) for x in labels])
    return _joined(original, (*rows, clusters)), validation


def _label_number(label: object) -> float:
    label = label.item() if isinstance(label, np.generic) else label
    label = int(label) if isinstance(label, float) and label.is_integer() else label
    return float(int.from_bytes(hashlib.sha256(repr(label).encode()).digest()[:8]) >> 11)


def _joined(original: PyTree, given: PyTree) -> PyTree:
    """The rows of all processes, in process order, unless each was given the same ones."""
    leaves, tree = jax.tree.flatten(given, is_leaf=is_list_of_numbers)
    with jax.enable_x64(True):
        arrays = [as_array(leaf, "Each array of rows") for leaf in leaves]
    if agree(arrays):
        return given
    if not agree([len(arrays), *([*a.shape[1:], a.dtype.num] for a in arrays)]):
        raise ValueError(
            "The processes' rows differ in shape or dtype. Give each the same arrays, or its own "
            "rows of one data set."
        )
    is_global = [not getattr(a, "is_fully_addressable", True) for a in jax.tree.leaves(original)]
    if any(is_global):
        raise ValueError(
            "Some arrays span the processes while others differ between them. Pass global "
            "arrays throughout, or each process's own rows throughout."
        )
    return jax.tree.unflatten(tree, [_concatenated(array[:]) for array in arrays])


def _concatenated(array: Numbers) -> np.ndarray:
    # As bytes, which JAX cannot narrow, and in pieces, which any device can hold.
    own = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    sizes = _from_all(np.array([own.size], np.int64).view(np.uint8)).view(np.int64).ravel()
    padded = np.pad(own, (0, sizes.max() - own.size))
    starts = range(0, len(padded), _BYTES_AT_ONCE)
    table = np.hstack([_from_all(padded[start : start + _BYTES_AT_ONCE]) for start in starts])
    whole = np.concatenate([row[:size] for row, size in zip(table, sizes, strict=True)])
    return whole.view(array.dtype).reshape(-1, *array.shape[1:])


def _from_all(vector: np.ndarray) -> np.ndarray:
    return np.array(multihost_utils.process_allgather(vector)).reshape(-1, len(vector))
