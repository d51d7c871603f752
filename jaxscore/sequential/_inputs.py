"""Read the steps of a stream. Bad values raise where concrete, and are flagged where traced."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PyTree

from .._core.settings import is_concrete, unmasked
from .._core.types import Flags, Numbers, Shape
from .._data.arrays import as_array
from .._data.labels import warn_if_indexes_disagree
from .._data.rows import MASKED, is_list_of_numbers, with_names
from .._domains.named import map_named
from .._quadrature.floats import derivatives_of, nan_unless
from ._forecasts import ErrorCode, advice
from ._learner import Condition, SampleSpace, all_by_row

_FINITE = Condition(
    np.isfinite,
    f"is not finite. Drop or impute it. {MASKED} `prequential` passes over NaN with "
    '`missing="skip"`.',
)


class Steps(NamedTuple):
    """Points and their covariates, stacked along axis 0, with shapes that suit the learner."""

    points: PyTree  # An array, or a dict of them. They may be NumPy's until they are `checked`.
    covariates: PyTree

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.points)[0])

    def gaps(self) -> Flags:
        """The rows with a NaN in the point or the covariates."""
        return ~all_by_row(leaf == leaf for leaf in jax.tree.leaves(self))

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

    def checked(self, space: SampleSpace) -> tuple["Steps", Bool[Array, " rows"]]:
        """The rows in the learner's types, and which of them are valid."""
        points = jax.tree.map(jnp.asarray, self.points)
        flags = [holds(points) for holds, _ in space.conditions]
        ok = jnp.asarray(all_by_row([*flags, *map(jnp.isfinite, jax.tree.leaves(self))]))
        return Steps(space.cast(points), space.cast_covariates(self.covariates)), ok


class Reader(NamedTuple):
    """Converts and checks input for a `space`. Messages name its `owner`, and the row by `at`."""

    space: SampleSpace
    owner: str
    at: Callable[[int], str] = "At step {}".format

    def steps(
        self, data: object, covariates: PyTree, label: str = "`data`", *, skip: bool = False
    ) -> Steps:
        """With `skip`, a row that holds a NaN is let through unchecked."""
        if (shape := self.space.shape) is None:
            named = functools.reduce(lambda d, rule: with_names(rule, d), self.space.rules, data)
            points = map_named(lambda part: self._array(part, label), named)
        else:
            points = self._array(data, label, shape)
        if len(lengths := {len(part) for part in jax.tree.leaves(points)}) != 1:
            raise ValueError(f"The parts of {label} must have one length, got {sorted(lengths)}.")
        if not (size := lengths.pop()):
            raise ValueError(f"{label} is empty. Pass at least one point.")
        warn_if_indexes_disagree(data=data, covariates=covariates)
        steps = Steps(points, self._covariates(covariates))
        for leaf in jax.tree.leaves(steps.covariates):
            if len(leaf) != size:
                raise ValueError(
                    f"`covariates` has {len(leaf)} rows but {label} has {size}. "
                    "Give one for each point, along axis 0."
                )
        if not skip or is_concrete(steps):
            gaps = np.asarray(steps.gaps()) if skip else False
            self._require(steps.covariates, "`covariates`", gaps)
            self._require(points, label, gaps, *self.space.conditions)
        return steps

    def step(self, x: object, covariates: PyTree) -> Steps:
        """One point and its covariates, as a stack of one."""
        return self.steps(map_named(_stack_of_one, x), self.stacked(covariates), "`x`")

    def stacked(self, covariates: PyTree) -> PyTree:
        """One row of covariates as a stack of one."""
        if self.space.width and covariates is not None:
            return _stack_of_one(covariates)
        return jax.tree.map(_stack_of_one, covariates, is_leaf=is_list_of_numbers)

    def covariates(self, rows: PyTree) -> PyTree:
        self._require(rows := self._covariates(rows), "`covariates`")
        return rows

    def check_room(self, count: ArrayLike, steps: int, gaps: Flags | None = None) -> None:
        """Refuse more points than can be learned. A traced `count` is taken for 0."""
        room = max(self.space.most_steps - (int(np.asarray(count)) if is_concrete(count) else 0), 0)
        if steps <= room or not is_concrete(gaps):
            return
        if len(used := range(steps) if gaps is None else np.flatnonzero(~np.asarray(gaps))) > room:
            remedy = "Raise `capacity`" if self.space.capacity else "Turn on `jax_enable_x64`"
            raise ValueError(
                f"{self.at(used[room])}: the capacity of {self.owner}, {self.space.most_steps} "
                f"observations, is exceeded. {remedy}."
            )

    def _covariates(self, rows: PyTree) -> PyTree:
        label, width = "`covariates`", self.space.width
        if width is None:
            return jax.tree.map(lambda a: self._array(a, label), rows, is_leaf=is_list_of_numbers)
        if width == 0 and rows is not None:
            raise ValueError(f"{self.owner} takes no covariates. Use a regression, or `Custom`.")
        if width and rows is None:
            raise ValueError(f"{self.owner} needs `covariates`: {width} for each point.")
        return self._array(rows, label, (width,)) if width else None

    def _array(self, value: object, label: str, shape: Shape | None = None) -> Numbers:
        value = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
        try:
            array = as_array(value, label)
        except ValueError as error:
            shapes = list(map(np.shape, value)) if isinstance(value, list | tuple) else []
            ragged = [row for row, found in enumerate(shapes) if found != shapes[0]]
            raise ValueError(f"{self.at(ragged[0])}: {error}" if ragged else error) from None
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            raise TypeError(f"{label} is complex. Pass real numbers.")
        array, found = array if isinstance(array, jax.Array) else array[:], array.shape[1:]
        if isinstance(array, np.ndarray) and array.dtype == np.float32 and len(array) > 1:
            _check_spread(value, array, label)
        # A lone number and a row of one cannot be mistaken for each other's meaning.
        if shape in (None, found) or {found, shape} == {(), (1,)} or not len(array):
            return array if shape is None else array.reshape(len(array), *shape)
        raise ValueError(
            f"{self.at(0)}: {label} has shape {found}, but {self.owner} takes shape {shape} for "
            "each step. Correct its width, or set `point_shape` in a `Family` of your own. For "
            "many points or streams, use `jax.vmap`."
        )

    def _require(self, rows: PyTree, label: str, gaps: Flags | bool = False, *more: Condition):
        """Raise for the first concrete row that is not finite, or fails one of `more`."""
        tests = [(leaf, _FINITE) for leaf in jax.tree.leaves(rows)] + [(rows, c) for c in more]
        for values, (holds, refusal) in tests:
            if not is_concrete(values) or not is_concrete(ok := holds(jax.device_get(values))):
                continue
            if len(bad := np.flatnonzero(~(all_by_row([np.asarray(ok)]) | gaps))):
                row = jax.tree.map(lambda a: np.asarray(a)[bad[0]], values)
                shown = map_named(lambda a: np.array2string(a, 200, threshold=8), row)
                others = f" This holds for {len(bad)} steps in all." if len(bad) > 1 else ""
                raise ValueError(f"{self.at(int(bad[0]))}: {label} ({shown}) {refusal}{others}")


def _check_spread(value: object, rounded: np.ndarray, label: str) -> None:
    """Refuse a `value` if its rounding to float32 is not small beside its variation."""
    with jax.enable_x64(True):
        exact = np.asarray(as_array(value, label)[:]).reshape(len(rounded), -1)
    whole = all_by_row([np.isfinite(rounded)])
    if exact.dtype == rounded.dtype or whole.sum() < 2:
        return
    exact, rounded = exact[whole].astype(float), rounded.reshape(exact.shape)[whole]
    error, spread = np.median(np.abs(exact - rounded), 0), exact.std(0)
    if label != "`covariates`":  # The noise, which a trend or a change would hide.
        moves = np.median(np.abs(np.diff(exact, axis=0)), 0)
        spread = np.where(moves > 0, moves, spread)
    # A column that is constant but for the last digits of float64 has nothing to lose.
    if np.any((error > spread / 10) & (error < spread * 1e6)):
        raise ValueError(f"{label} cannot be held in float32: {advice(ErrorCode.NARROW)}.")


def as_numbers(value: PyTree) -> Numbers:
    """A nested sequence as one array, rather than as a pytree of numbers."""
    if isinstance(value, jax.Array) or not is_concrete(value):
        return jnp.asarray(value)
    return np.asarray(unmasked(value))


def _stack_of_one(value: PyTree) -> Numbers:
    return as_numbers(value)[None]
