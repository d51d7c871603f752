"""Save a predictor's state, and refuse to load it for another predictor."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._core import archive
from .._core.archive import FilePath, Header, Mismatch, Shapes
from .._core.parameters import leaf_name
from .._core.precision import full_precision
from .._core.settings import HeldFunction, is_concrete
from .._core.types import Shape
from .._quadrature.floats import real
from ._families.derived import Derived
from ._learner import UserModel
from ._predictors.base import Predictor, State, check_predictor
from ._settings import entries_of, with_entries

# Of a longer array, such as a quadrature's nodes, the header holds only the shape and the norm.
_MOST_LISTED = 16
# Settings this close are the same, so that one may have passed through float32.
_TOLERANCE = 1e-6
# Early files of format 1 lack these fields, and go on rightly with the values that they start at.
_LATER_FIELDS = ".broken", ".awaited", ".skipped", ".is_rescored", ".scores", ".earned"
# The sizes of the inputs at which a user's functions are tried.
_SIZES = 0.5, 1, 2, 4, -1, -3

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
    archive.write(
        path, "state", header | {"state": entries, "values": [*_values(predictor)]}, arrays
    )


def load(path: FilePath, predictor: Predictor) -> State:
    """The state that `save` wrote, which goes on with the same results as if it had not stopped.

    A file of another predictor, family or setting raises `ValueError`, as does a damaged one.
    Your own functions are compared by name, and by their values at a few points.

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

    def starts(header: Header) -> PyTree:
        """The starting values of the fields that the file lacks, and of those that it has."""
        saved = {entry["path"] for entry in header["state"]}
        lacks = jax.tree.map_with_path(
            lambda path, _: (name := leaf_name(path)) not in saved and name.endswith(_LATER_FIELDS),
            start,
        )
        like = jax.tree.map(lambda a: np.broadcast_to(a, (*header["batch"], *a.shape)), start)
        return eqx.partition(like, lacks)

    def expect(header: Header) -> Shapes:
        for name, theirs in header["predictor"].items():
            # Early files hold the ridge that was then the default.
            is_default = name.endswith(".ridge") and (theirs, ours.get(name)) == ([1e-6], "None")
            if not is_default and not _is_same(theirs, ours.get(name, "nothing")):
                raise refusal(f"`{name}` is {theirs} there and {ours.get(name, 'nothing')} here")
        return archive.shapes_like(header["state"], starts(header)[1], "state", refusal)

    header, arrays = archive.read(path, "state", expect)
    if not all(map(_agree, header.get("values", []), _values(predictor))):
        raise refusal("its model, family or prior gives other values")
    lacking, held = starts(header)
    saved = eqx.combine(archive.unpack(header["state"], arrays, held, "state"), lacking)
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


def _values(predictor: Predictor) -> Iterator[list[float]]:
    """What each of the user's functions gives at fixed inputs, since code has no other identity."""
    for part in predictor._innermost:
        yield from map(_model_values, (learner := part._learner)._models())
        if isinstance(learner, Derived):
            yield _tried(learner._log_density, (learner._size,), learner._point_shape)
        if part._has_prior:
            yield _tried(part._prior(), (learner._size,))  # pyright: ignore[reportAttributeAccessIssue]


def _model_values(model: UserModel) -> list[float]:
    """A state does not know the shape of a step, so this takes the first that the model accepts."""
    start, own = entries_of(model.params), map(np.shape, jax.tree.leaves(model.params))
    lengths = dict.fromkeys(itertools.chain(*own, range(1, 25)))
    shapes = [(), int, dict, *((n,) for n in lengths), (4, 4)]

    def at(nudge: Array, x: PyTree, *covariates: PyTree) -> Array:
        params = with_entries(model.params, start + nudge * (1 + jnp.abs(start)) / 8)
        x = x if isinstance(x, dict) else model.space.cast(x)
        return real(model.logdensity(params, x, *covariates))

    points = shapes if model.space.shape is None else [model.space.shape]
    layouts = itertools.chain(zip(points), itertools.product(points, shapes))
    return next(filter(None, (_tried(at, start.shape, *layout) for layout in layouts)), [])


class _AnyNames(dict):
    def __missing__(self, name: object) -> Array:
        return self[None] * (zlib.crc32(str(name).encode()) / 2**32)


def _tried(function: Callable[..., Array], *shapes: Shape | type) -> list[float]:
    """Its values at inputs of these shapes, or none if it refuses them."""

    def probe(shape: Shape | type, phase: float, size: Array) -> PyTree:
        if shape is dict:
            return _AnyNames({None: size * phase})
        if isinstance(shape, type):
            return jnp.abs(size).astype(int)
        return size * real((phase + 0.618 * np.arange(np.prod(shape))) % 1).reshape(shape)

    at = jax.vmap(lambda size: function(*map(probe, shapes, (0.31, 0.73, 0.57), [size] * 3)))
    with contextlib.suppress(Exception), full_precision():  # A model may refuse in any way.
        return np.asarray(jax.jit(at)(real(_SIZES)), float).reshape(len(_SIZES)).tolist()
    return []


def _agree(theirs: list[float], ours: list[float]) -> bool:
    """Whether they do within float32's rounding, wherever that does not overflow."""
    pairs = [pair for pair in zip(theirs, ours, strict=False) if np.abs(pair).max() < 1e15]
    a, b = np.reshape(pairs, (-1, 2)).T
    return len(theirs) == len(ours) and np.allclose(a, b, 0, 1e-4 * np.abs(a).max(initial=0))


def _is_same(a: _Setting, b: _Setting) -> bool:
    if isinstance(a, str) or isinstance(b, str):
        return a == b
    return len(a) == len(b) and np.allclose(a, b, _TOLERANCE, 0, equal_nan=True)
