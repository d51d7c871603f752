"""Read points and covariates. Bad values raise where concrete, and are flagged where traced."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from .._core.settings import is_concrete, unmasked
from .._core.types import Flags, Numbers
from .._data.arrays import Stored, as_array
from .._data.labels import warn_if_indexes_disagree
from .._data.rows import MASKED, is_list_of_numbers
from .._domains.named import map_named
from .._quadrature.floats import derivatives_of, nan_unless, real
from .._quadrature.nodes import Listed
from ._learner import Learner

# Names a row in a message, from its position.
Namer = Callable[[int], str]
at_step: Namer = "At step {}".format
_NOT_FINITE = (
    f"is not finite. Drop or impute it. {MASKED} `prequential` passes over NaN with "
    '`missing="skip"`.'
)


class Steps(NamedTuple):
    """Points and their covariates, stacked along axis 0, with shapes that suit the family."""

    points: PyTree  # An array, or a dict of them. They may be NumPy's until they are `checked`.
    covariates: PyTree

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.points)[0])

    def gaps(self) -> Flags:
        """The rows with a NaN in the point or the covariates."""
        return ~_all_rows(leaf == leaf for leaf in jax.tree.leaves(self))

    def filled(self, gaps: Flags) -> "Steps":
        """With a whole row in each gap, since a NaN that is not used still spoils derivatives."""
        rows = jnp.where(gaps, jnp.argmin(gaps), jnp.arange(self.size))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], self)

    def spoiled_unless(self, ok: Bool[Array, " rows"], values: Array) -> Array:
        """A value for each row, in the inputs' precision: NaN with NaN derivatives unless `ok`."""
        floats = [a for a in jax.tree.leaves(self) if jnp.issubdtype(a.dtype, jnp.floating)]
        if not floats:
            return nan_unless(ok, values)
        # A value that was looked up in a table would otherwise have derivatives of 0.
        link = sum(jnp.sin(a).reshape(len(a), -1).sum(1) for a in floats)
        values = nan_unless(ok, values + derivatives_of(jnp.where(ok, 0, link)))
        return values.astype(jnp.result_type(jnp.float32, *(a.dtype for a in floats)))

    def checked(self, learner: Learner) -> tuple["Steps", Bool[Array, " rows"]]:
        """The rows in the family's types, and which of them are valid."""
        points = jax.tree.map(jnp.asarray, self.points)
        admitted = jnp.asarray(learner._admits(points))
        ok = jnp.asarray(_all_rows([admitted, *map(jnp.isfinite, jax.tree.leaves(self))]))
        return Steps(learner._cast(points), cast_covariates(learner, self.covariates)), ok


def cast_covariates(learner: Learner, covariates: PyTree) -> PyTree:
    def converted(leaf: Numbers) -> Array:
        # A model of the user's own may index with its integer covariates.
        keep = learner._width is None and not jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.asarray(leaf) if keep else real(leaf)

    return jax.tree.map(converted, covariates)


def each_row(ok: Flags) -> Flags:
    return ok.all(tuple(range(1, ok.ndim)))  # pyright: ignore[reportReturnType]


def _all_rows(flags: Iterable[Flags]) -> Flags:
    return functools.reduce(operator.and_, map(each_row, flags))


def stacked(value: PyTree) -> PyTree:
    """One point, or one row of covariates, as a stack of one."""

    def stack(leaf: Listed) -> Listed:
        if isinstance(leaf, jax.Array | np.ndarray):
            return leaf[None]
        return [leaf] if isinstance(leaf, list | tuple) else np.asarray(leaf)[None]

    return jax.tree.map(stack, value, is_leaf=is_list_of_numbers)


def read_step(learner: Learner, x: Listed, covariates: PyTree, name: Namer) -> Steps:
    point = stacked(map_named(whole, x))
    return read_steps(learner, point, stacked_row(learner, covariates), name, "`x`")


def stacked_row(learner: Learner, covariates: PyTree) -> PyTree:
    return stacked(whole(covariates) if learner._width and covariates is not None else covariates)


def whole(value: PyTree) -> PyTree:
    """A nested sequence as one array, rather than as a pytree of numbers."""
    if isinstance(value, jax.Array | dict):
        return value
    return np.asarray(unmasked(value)) if is_concrete(value) else jnp.asarray(value)


def read_steps(
    learner: Learner,
    data: object,
    covariates: PyTree,
    name: Namer,
    label: str = "`data`",
    *,
    skip: bool = False,
) -> Steps:
    """With `skip`, a row that holds a NaN is let through unchecked."""
    if (shape := learner._point_shape) is None:
        points = map_named(lambda part: _array(part, label, name), learner._named(data))
    else:
        points = _shaped(_array(data, label, name), shape, label, learner, name)
    if len(lengths := {len(part) for part in jax.tree.leaves(points)}) != 1:
        raise ValueError(f"The parts of {label} must have one length, got {sorted(lengths)}.")
    if not (size := lengths.pop()):
        raise ValueError(f"{label} is empty. Pass at least one point.")
    warn_if_indexes_disagree(data=data, covariates=covariates)
    steps = Steps(points, _shaped_covariates(learner, covariates, name))
    for leaf in jax.tree.leaves(steps.covariates):
        if len(leaf) != size:
            raise ValueError(
                f"`covariates` has {len(leaf)} rows but {label} has {size}. "
                "Give one for each point, along axis 0."
            )
    if skip and not is_concrete(steps):
        return steps
    gaps = np.asarray(steps.gaps()) if skip else False
    _require_finite(steps.covariates, "`covariates`", name, gaps)
    _require_finite(points, label, name, gaps)
    if is_concrete(points):
        values = jax.tree.map(np.asarray, points)
        if is_concrete(admitted := learner._admits(values)) and not np.all(admitted):
            require(each_row(np.asarray(admitted)) | gaps, values, label, learner._refusal(), name)
    return steps


def read_covariates(learner: Learner, covariates: PyTree, name: Namer) -> PyTree:
    covariates = _shaped_covariates(learner, covariates, name)
    _require_finite(covariates, "`covariates`", name)
    return covariates


def _shaped_covariates(learner: Learner, covariates: PyTree, name: Namer) -> PyTree:
    label, width = "`covariates`", learner._width
    if width is None:
        return jax.tree.map(
            lambda leaf: _array(leaf, label, name), covariates, is_leaf=is_list_of_numbers
        )
    if width == 0 and covariates is not None:
        raise ValueError(f"{learner._name} takes no covariates. Use a regression, or `Custom`.")
    if width and covariates is None:
        raise ValueError(f"{learner._name} needs `covariates`: {width} for each point.")
    return (
        _shaped(_array(covariates, label, name), (width,), label, learner, name) if width else None
    )


def _require_finite(tree: PyTree, label: str, name: Namer, gaps: Flags | bool = False) -> None:
    for leaf in filter(is_concrete, jax.tree.leaves(tree)):
        require(each_row(np.isfinite(leaf)) | gaps, leaf, label, _NOT_FINITE, name)


def _array(value: PyTree, label: str, name: Namer) -> Numbers:
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.uint8)
    try:
        array = as_array(value, label)
    except ValueError:
        for row, item in enumerate(value if isinstance(value, list | tuple) else ()):
            if np.shape(item) != np.shape(value[0]):
                raise ValueError(
                    f"{name(row)}: {label} has shape {np.shape(item)}, but the first row has "
                    f"shape {np.shape(value[0])}. Give them all one shape."
                ) from None
        raise
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{label} is complex. Pass real numbers.")
    return array[:] if isinstance(array, Stored) else array


def _shaped(
    array: Numbers, shape: tuple[int, ...], label: str, learner: Learner, name: Namer
) -> Numbers:
    # A lone number and a row of one cannot be mistaken for each other's meaning.
    if array.shape[1:] == shape or {array.shape[1:], shape} == {(), (1,)} or not len(array):
        return array.reshape(len(array), *shape)
    raise ValueError(
        f"{name(0)}: {label} has shape {array.shape[1:]}, but {learner._name} takes shape {shape} "
        f"for each step. {learner._shape_remedy}, or use `jax.vmap` for many points or streams."
    )


def require(ok: Flags, rows: PyTree, label: str, reason: str, name: Namer) -> None:
    bad = np.flatnonzero(~each_row(np.asarray(ok)))
    if len(bad):
        text = functools.partial(np.array2string, threshold=8, max_line_width=200)
        shown = map_named(lambda array: text(np.asarray(array)[bad[0]]), rows)
        others = f" This holds for {len(bad)} steps in all." if len(bad) > 1 else ""
        raise ValueError(f"{name(int(bad[0]))}: {label} ({shown}) {reason}{others}")
