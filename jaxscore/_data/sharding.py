"""Arrays that lie on several devices, or in several processes."""

import contextlib
import math
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import Array, Int, PyTree

from .._compiler.footprint import device_in_use
from .._core.settings import is_concrete

# Sent between processes at a time, so that any device can hold it.
BYTES_AT_ONCE = 2**24

_Leaf = TypeVar("_Leaf")


def is_spread(tree: PyTree) -> bool:
    """Whether some concrete array lies on several devices."""
    return any(map(_is_spread, jax.tree.leaves(tree)))


def _is_spread(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and is_concrete(leaf) and len(leaf.sharding.device_set) > 1


def is_remote(tree: PyTree) -> bool:
    """Whether the host could read some array only by gathering it, or copying it from a GPU."""
    arrays = (a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array) and is_concrete(a))
    return any(_is_spread(array) or _is_on_accelerator(array) for array in arrays)


def _is_on_accelerator(array: Array) -> bool:
    return any(device.platform != "cpu" for device in array.devices())


def on_device_of(tree: PyTree) -> contextlib.AbstractContextManager[object]:
    """Work on a device of the first mesh in `tree`, or of the first array that was put on any."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, Mesh) and not leaf.empty:
            homes = leaf.local_devices
        elif isinstance(leaf, jax.Array) and is_concrete(leaf) and leaf.committed:
            homes = leaf.sharding.addressable_devices
        else:
            continue
        if not homes or any(device is device_in_use() for device in homes):
            break
        return jax.default_device(min(homes, key=lambda device: device.id))
    return contextlib.nullcontext()


def to_host(tree: PyTree) -> PyTree:
    """`tree` with NumPy arrays in place of its JAX arrays of numbers."""

    def fetch(leaf: object) -> object:
        if not isinstance(leaf, jax.Array):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            words = jnp.asarray(np.asarray(jax.random.key_data(leaf)))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
        if leaf.is_fully_addressable or leaf.is_fully_replicated:
            return np.asarray(leaf)
        return multihost_utils.process_allgather(leaf, tiled=True)

    return jax.tree.map(fetch, tree)


def all_gather(array: np.ndarray) -> np.ndarray:
    """The arrays of all the processes, stacked. They travel as bytes, which JAX cannot narrow."""
    table = np.array(multihost_utils.process_allgather(array.ravel().view(np.uint8)))
    return table.view(array.dtype).reshape(jax.process_count(), *array.shape)


def in_any_process(flag: bool) -> bool:
    return bool(all_gather(np.array([flag])).any())


def gather_rows(own: np.ndarray, owners: Int[np.ndarray, " rows"]) -> np.ndarray:
    """The array whose row i is the next of the `own` rows of process `owners[i]`."""
    counts = np.bincount(owners, minlength=jax.process_count())
    places = np.split(np.argsort(owners, kind="stable"), np.cumsum(counts)[:-1])
    whole = np.empty((len(owners), *own.shape[1:]), own.dtype)
    # Each new size is a compilation, so sizes are rounded up to a power of 2.
    step = min(2 ** int(counts.max()).bit_length(), BYTES_AT_ONCE // (whole[:1].nbytes + 1) + 1)
    for start in range(0, counts.max(), step):
        part = slice(start, start + step)
        table = all_gather(np.resize(own[part], (step, *own.shape[1:])))
        for place, rows in zip(places, table, strict=True):
            whole[place[part]] = rows[: len(place[part])]
    return whole


def count_shards(arrays: list[Array]) -> tuple[int, bool]:
    """Into how many equal runs devices may have split the rows, and whether that is known."""
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    sizes = [
        math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
        for mesh in meshes
        if not mesh.empty
    ]
    # `jit(in_shardings=...)` shards its arguments only after they have been traced.
    devices = max(sizes) if sizes else 1 if is_concrete(arrays) else jax.device_count()
    return math.gcd(devices, len(arrays[0])), bool(sizes)


def row_type(array: Array, leading: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """The type of a row or a chunk of `array`. Inside `shard_map` it says along what it varies."""
    shape, whole = (*leading, *array.shape[1:]), jax.typeof(array)
    if not whole.sharding.mesh.manual_axes:
        return jax.ShapeDtypeStruct(shape, array.dtype)
    sharding = NamedSharding(whole.sharding.mesh, jax.P())
    return jax.ShapeDtypeStruct(
        shape, array.dtype, sharding=sharding, manual_axis_type=whole.manual_axis_type
    )


def with_automatic_axes(fn: Callable[[PyTree], Array], inputs: PyTree, like: object) -> Array:
    """`fn(inputs)`, with the compiler left to shard it even if the mesh has explicit axes.

    Under those every step of the user's model would have to say how it is sharded. The result is
    split like the rows of `like`, if that is a JAX array.
    """
    leaves = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.Array)]
    explicit = [leaf for leaf in leaves if jax.typeof(leaf).sharding.mesh.explicit_axes]
    if not explicit and not jax.sharding.get_abstract_mesh().explicit_axes:
        return fn(inputs)
    spec = jax.P(*jax.typeof(like).sharding.spec[:1]) if isinstance(like, jax.Array) else jax.P()
    try:
        return _with_automatic_axes(fn, inputs, explicit, spec)
    except ValueError:
        # What the model closes over may be tied to the explicit axes, where every step is defined
        # only for arrays that are whole on each device. Any other fault comes up again.
        result = fn(jax.tree.map(lambda leaf: _split_by(leaf, jax.P()), inputs))
    return _split_by(result, spec)


def _split_by(leaf: _Leaf, spec: jax.P) -> _Leaf:
    if not isinstance(leaf, jax.Array) or not jax.typeof(leaf).sharding.mesh.explicit_axes:
        return leaf
    if is_concrete(leaf):
        return jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, spec))  # pyright: ignore
    return jax.sharding.reshard(leaf, NamedSharding(jax.typeof(leaf).sharding.mesh, spec))


def _with_automatic_axes(
    fn: Callable[[PyTree], Array], inputs: PyTree, explicit: list[Array], spec: jax.P
) -> Array:
    context = jax.sharding.get_abstract_mesh()
    if context.empty and is_concrete(explicit):
        result = fn(jax.tree.map(_on_automatic_mesh, inputs))
        sharding = NamedSharding(explicit[0].sharding.mesh, spec)  # pyright: ignore
        return jax.device_put(result, sharding) if is_concrete(result) else result
    arrays, rest = eqx.partition(inputs, lambda leaf: isinstance(leaf, jax.Array))
    mesh = jax.typeof(explicit[0]).sharding.mesh if context.empty else context
    with jax.sharding.use_abstract_mesh(mesh):
        automatic: Callable[..., PyTree] = jax.sharding.auto_axes(
            lambda arrays: fn(eqx.combine(arrays, rest)), axes=mesh.explicit_axes, out_sharding=spec
        )
        return automatic(arrays)


def _on_automatic_mesh(leaf: _Leaf) -> _Leaf:
    if not isinstance(leaf, jax.Array) or not jax.typeof(leaf).sharding.mesh.explicit_axes:
        return leaf
    given = leaf.sharding
    assert isinstance(given, NamedSharding) and isinstance(given.mesh, Mesh)
    types = (AxisType.Auto,) * len(given.mesh.axis_names)
    mesh = Mesh(given.mesh.devices, given.mesh.axis_names, axis_types=types)
    return jax.device_put(leaf, NamedSharding(mesh, given.spec))
