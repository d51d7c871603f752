"""Save a predictor's state, and refuse to load it for another predictor."""

import dataclasses
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._core import archive
from .._core.archive import FilePath, Header, Mismatch, Shapes
from .._core.settings import HeldFunction, is_concrete
from ._predictors.base import Predictor, State, check_predictor

# Of a longer array, such as a quadrature's nodes, the header holds only the shape and the norm.
_MOST_LISTED = 16
# Settings this close are the same, so that one may have passed through float32.
_TOLERANCE = 1e-6

_Setting = str | list[float]


def save(path: FilePath, predictor: Predictor, state: State) -> None:
    """Write `state`, or a batch of states from `jax.vmap`, to one checksummed file.

    A failed save leaves an older file whole. `load` reads it.

    >>> import tempfile
    >>> predictor, folder = SNML(Poisson()), tempfile.TemporaryDirectory()
    >>> save(f"{folder.name}/state.npz", predictor, prequential(predictor, [2, 0, 4]).state)
    >>> int(load(f"{folder.name}/state.npz", predictor).count)
    3
    >>> folder.cleanup()
    """
    check_predictor(predictor)
    predictor._check_state(state, batch=True)
    if not is_concrete(predictor, state):
        raise TypeError("`save` writes a file, so it needs values. Call it outside `jit`.")
    entries, arrays = archive.pack(state, "state")
    header = {"predictor": dict(_settings(predictor)), "batch": np.shape(state.count)}
    archive.write(path, "state", header | {"state": entries}, arrays)


def load(path: FilePath, predictor: Predictor) -> State:
    """The state that `save` wrote, which goes on with the same results as if it had not stopped.

    A file of another predictor, family or setting raises `ValueError`, as does a damaged one.
    Your own functions are compared only by name.

    >>> import tempfile
    >>> predictor, folder = Bayes(Poisson()), tempfile.TemporaryDirectory()
    >>> save(path := f"{folder.name}/state.npz", predictor, prequential(predictor, [2, 4]).state)
    >>> float(predictor.params(load(path, predictor)))
    3.0
    >>> folder.cleanup()
    """
    check_predictor(predictor)
    start, ours = predictor.init(), dict(_settings(predictor))

    def refusal(reason: str) -> Mismatch:
        return Mismatch(
            f"{path} holds the state of another predictor: {reason}. Load it with the predictor "
            "that saved it."
        )

    def expect(header: Header) -> Shapes:
        for name, theirs in header["predictor"].items():
            if not _is_same(theirs, ours.get(name, "nothing")):
                raise refusal(f"`{name}` is {theirs} there and {ours.get(name, 'nothing')} here")
        like = jax.tree.map(lambda a: np.broadcast_to(a, (*header["batch"], *a.shape)), start)
        return archive.shapes_like(header["state"], like, "state", refusal)

    header, arrays = archive.read(path, "state", expect)
    saved = archive.unpack(header["state"], arrays, start, "state")
    if any(jax.tree.leaves(jax.tree.map(lambda a, b: a.itemsize > b.itemsize, saved, start))):
        raise Mismatch(
            f"{path} holds a 64-bit state, which would lose digits here. Turn on `jax_enable_x64`."
        )
    return jax.tree.map(lambda array, like: jnp.asarray(array, like.dtype), saved, start)


def _settings(value: PyTree, name: str = "predictor") -> Iterator[tuple[str, _Setting]]:
    """Only public fields are described, so that a later version describes them alike."""
    value = value.function if isinstance(value, HeldFunction) else value
    if isinstance(value, jax.tree_util.Partial):
        yield from _settings(value.func, name)
        yield from _settings({**dict(enumerate(value.args)), **value.keywords}, f"{name}.bound")
    elif isinstance(value, eqx.Module):
        yield name, type(value).__name__
        for field in dataclasses.fields(value):
            if not field.name.startswith("_"):
                yield from _settings(getattr(value, field.name), f"{name}.{field.name}")
    elif isinstance(value, dict | list | tuple):
        yield name, f"a collection of {len(value)}"
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _settings(part, f"{name}[{key!r}]")
    elif isinstance(value, str | range | None):
        yield name, repr(value)
    elif eqx.is_array_like(value) and jnp.isdtype(
        jnp.result_type(value), ("bool", "integral", "real floating")
    ):
        array = np.asarray(value, float)
        few = array.size <= _MOST_LISTED
        yield name, array.ravel().tolist() if few else [*array.shape, float(np.linalg.norm(array))]
    else:
        yield name, getattr(value, "__name__", type(value).__name__)


def _is_same(a: _Setting, b: _Setting) -> bool:
    if isinstance(a, str) or isinstance(b, str):
        return a == b
    return len(a) == len(b) and np.allclose(a, b, _TOLERANCE, 0, equal_nan=True)
