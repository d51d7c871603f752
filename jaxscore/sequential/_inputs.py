"""Read points and covariates. Bad values raise where concrete, and are flagged where traced."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from .._checking import is_concrete, unmasked
from .._data.arrays import Stored, as_array
from .._data.labels import warn_if_indexes_disagree
from .._data.rows import MASKED, is_list_of_numbers
from .._quadrature.floats import derivatives_of, nan_unless, real
from .._quadrature.nodes import Listed
from .._types import Flags, Numbers
from ._families.base import Family

# Names a row in a message, from its position.
Namer = Callable[[int], str]
_Values = TypeVar("_Values", Array, np.ndarray)
_NOT_FINITE = f"is not finite. Drop or impute it. {MASKED}"


class Steps(NamedTuple):
    """Points and their covariates, stacked along axis 0, with shapes that suit the family."""

    points: Array  # Or a NumPy array, until they are `checked`.
    covariates: PyTree

    def spoiled_unless(self, ok: Bool[Array, " rows"], values: Array) -> Array:
        """A value for each row, in the inputs' precision: NaN with NaN derivatives unless `ok`."""
        floats = [a for a in jax.tree.leaves(self) if jnp.issubdtype(a.dtype, jnp.floating)]
        if not floats:
            return nan_unless(ok, values)
        # A value that was looked up in a table would otherwise have derivatives of 0.
        link = sum(jnp.sin(a).reshape(len(a), -1).sum(1) for a in floats)
        values = nan_unless(ok, values + derivatives_of(jnp.where(ok, 0, link)))
        return values.astype(jnp.result_type(jnp.float32, *(a.dtype for a in floats)))

    def checked(self, family: Family) -> tuple["Steps", Bool[Array, " rows"]]:
        """The rows in the family's types, and which of them are valid."""
        points = jnp.asarray(self.points)
        ok = _each_row(jnp.isfinite(points)) & _each_row(jnp.asarray(family._admits(points)))
        for leaf in jax.tree.leaves(self.covariates):
            ok &= _each_row(jnp.isfinite(leaf))

        def converted(leaf: Numbers) -> Array:
            # A model of the user's own may index with its integer covariates.
            keep = family._width is None and not jnp.issubdtype(leaf.dtype, jnp.floating)
            return jnp.asarray(leaf) if keep else real(leaf)

        return Steps(family._cast(points), jax.tree.map(converted, self.covariates)), ok


def _each_row(ok: _Values) -> _Values:
    return ok.all(tuple(range(1, ok.ndim)))  # pyright: ignore[reportReturnType]


def stacked(value: PyTree) -> PyTree:
    """One point, or one row of covariates, as a stack of one."""

    def stack(leaf: Listed) -> Listed:
        if isinstance(leaf, jax.Array | np.ndarray):
            return leaf[None]
        return [leaf] if isinstance(leaf, list | tuple) else np.asarray(leaf)[None]

    return jax.tree.map(stack, value, is_leaf=is_list_of_numbers)


def read_step(family: Family, x: Listed, covariates: PyTree, name: Namer) -> Steps:
    if family._width and covariates is not None:
        covariates = whole(covariates)
    return read_steps(family, stacked(whole(x)), stacked(covariates), name, "`x`")


def whole(value: PyTree) -> PyTree:
    """A nested sequence as one array, rather than as a pytree of numbers."""
    if isinstance(value, jax.Array | dict):
        return value
    return np.asarray(unmasked(value)) if is_concrete(value) else jnp.asarray(value)


def read_steps(
    family: Family, data: object, covariates: PyTree, name: Namer, label: str = "`data`"
) -> Steps:
    points = _shaped(_array(data, label, name), family._point_shape, label, family, name)
    if not len(points):
        raise ValueError(f"{label} is empty. Pass at least one point.")
    warn_if_indexes_disagree(data=data, covariates=covariates)
    covariates = read_covariates(family, covariates, name)
    for leaf in jax.tree.leaves(covariates):
        if len(leaf) != len(points):
            raise ValueError(
                f"`covariates` has {len(leaf)} rows but {label} has {len(points)}. "
                "Give one for each point, along axis 0."
            )
    if is_concrete(points):
        values = np.asarray(points)
        require(np.isfinite(values), values, label, _NOT_FINITE, name)
        if is_concrete(admitted := family._admits(values)) and not np.all(admitted):
            require(np.asarray(admitted), values, label, family._refusal(), name)
    return Steps(cast(Array, points), covariates)


def read_covariates(family: Family, covariates: PyTree, name: Namer) -> PyTree:
    label = "`covariates`"
    if family._width is None:
        covariates = jax.tree.map(
            lambda leaf: _array(leaf, label, name), covariates, is_leaf=is_list_of_numbers
        )
    elif family._width == 0 and covariates is not None:
        raise ValueError(f"{family._name} takes no covariates. Use a regression, or `Custom`.")
    elif family._width:
        if covariates is None:
            raise ValueError(f"{family._name} needs `covariates`: {family._width} for each point.")
        covariates = _shaped(_array(covariates, label, name), (family._width,), label, family, name)
    for leaf in jax.tree.leaves(covariates):
        if is_concrete(leaf):
            require(np.isfinite(leaf), leaf, label, _NOT_FINITE, name)
    return covariates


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
    array: Numbers, shape: tuple[int, ...], label: str, family: Family, name: Namer
) -> Numbers:
    # A lone number and a row of one cannot be mistaken for each other's meaning.
    if array.shape[1:] == shape or {array.shape[1:], shape} == {(), (1,)} or not len(array):
        return array.reshape(len(array), *shape)
    raise ValueError(
        f"{name(0)}: {label} has shape {array.shape[1:]}, but {family._name} takes shape {shape} "
        f"for each step. {family._shape_remedy}, or use `jax.vmap` for many points or streams."
    )


def require(ok: Flags, array: Numbers, label: str, reason: str, name: Namer) -> None:
    bad = np.flatnonzero(~_each_row(np.asarray(ok)))
    if len(bad):
        shown = np.array2string(np.asarray(array)[bad[0]], threshold=8, max_line_width=200)
        others = f" This holds for {len(bad)} steps in all." if len(bad) > 1 else ""
        raise ValueError(f"{name(int(bad[0]))}: {label} ({shown}) {reason}{others}")
