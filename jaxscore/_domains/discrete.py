"""Finitely many states at each site, and counts."""

import abc
import functools
import math
import operator
from collections.abc import Iterable
from typing import ClassVar, NoReturn

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._core.settings import at_least_single, check_length, check_number, is_concrete
from .._core.types import Flags, Numbers, Point, Shape
from .base import PlainDomain
from .charts import Chart, Charted, Coordinates, Table, array_module

# Up to this many, comparing with each state in turn is quicker than a search.
_FEW_STATES = 8
# Rules and the sampler keep a number for each state of each site.
MOST_STATES = 2**20


class _Discrete(PlainDomain):
    _is_discrete: ClassVar[bool] = True

    def weight_matrix(self, x: Point, v: Point) -> NoReturn:
        raise TypeError(
            f"`{type(self).__name__}` is discrete, so it has no derivatives to weight. Use a "
            "discrete rule, such as `PseudoLikelihood` or `Counts`."
        )

    def perturb(self, key: PRNGKeyArray, x: ArrayLike, scale: ArrayLike) -> Array:
        """Change each site with the chance `scale`."""
        check_number(scale, "scale", "non-negative")
        if is_concrete(scale) and np.asarray(scale) > 1:
            raise ValueError(f"`scale` is the chance that a site changes: at most 1, got {scale}.")
        x, (which, where) = at_least_single(x), jr.split(key)
        changes = jr.uniform(which, x.shape) < jnp.asarray(scale, float)
        return jnp.where(changes, self._changed(where, x), x)

    @abc.abstractmethod
    def _changed(self, key: PRNGKeyArray, x: Array) -> Array: ...


class Finite(_Discrete):
    """Points whose every entry is one of `states`: the domain of the sitewise rules.

    A site that `perturb` changes takes each other state with equal chance. There may be up to 2²⁰.

    >>> [bool(Finite((-1, 1)).contains(x)) for x in ([1, -1], [1, 0])]
    [True, False]
    """

    states: tuple[float, ...] = eqx.field(static=True)

    def __init__(self, states: Iterable[float]):
        wanted = "`states` must list the values that a site takes, such as `(-1, 1)` or `range(3)`"
        if not is_concrete(states):
            raise TypeError(f"{wanted}. They cannot be traced: create the rule outside `jit`.")
        check_length(states, "states", MOST_STATES)
        values = np.asarray(sorted(states) if isinstance(states, set | frozenset) else states)
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise TypeError(f"{wanted}, got {states!r}.")
        if len(values) < 2 or not np.isfinite(values).all():
            raise ValueError(f"{wanted}: at least two, all finite. Got {states!r}.")
        if len(np.unique(values.astype(np.float32))) < len(values):
            raise ValueError(
                f"`states` must differ from each other, even in float32. Got {states!r}."
            )
        self.states = tuple(values.tolist())

    @property
    def _is_whole(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return all(state % 1 == 0 for state in self.states)

    @property
    def _states(self) -> np.ndarray:
        return np.sort(np.array(self.states, float))

    @property
    def _refusal(self) -> str:
        shown = np.array2string(np.array(self.states), separator=", ", threshold=12)
        return (
            f"has an entry that is not one of the `states` {shown}. Pass the states that the data "
            "use, or recode the data: `2 * x - 1` turns 0 and 1 into −1 and 1."
        )

    def _inside(self, points: Numbers, point_shape: Shape) -> Flags:
        points = points.astype(float)
        # A state such as 0.1 is not the same number in data that were once float32.
        spellings = np.union1d(self.states, np.array(self.states, np.float32)).tolist()
        if len(spellings) > _FEW_STATES:
            return array_module(points).isin(points, np.array(spellings, points.dtype))
        return functools.reduce(operator.or_, (points == state for state in spellings))

    def _bounds(self, shape: Shape) -> tuple[float, float]:
        return min(self.states), max(self.states)

    def _chart(self, points: np.ndarray, softening: float) -> Chart:
        return _FiniteChart(points[0].size, self._states)

    def _takes_booleans(self, dtype: np.dtype) -> bool:
        is_logical = dtype.kind == "b" or isinstance(self.states[0], bool)
        return is_logical and len(self.states) == 2 and set(self.states) == {0, 1}

    def _changed(self, key: PRNGKeyArray, x: Array) -> Array:
        states = self._states
        places = jnp.searchsorted((states[:-1] + states[1:]) / 2, x.astype(float))
        places = (places + jr.randint(key, x.shape, 1, len(states))) % len(states)
        fits = np.allclose(states.astype(x.dtype), states)
        return jnp.asarray(states.astype(x.dtype) if fits else states)[places]


class Outcomes(Finite):
    """0, …, `count` − 1, which may be too many to list: the domain of `Clique`."""

    _is_whole: ClassVar[bool] = True  # pyright: ignore[reportIncompatibleMethodOverride]

    def __init__(self, count: int):
        self.states = range(count)  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def _refusal(self) -> str:
        return (
            f"is not an outcome of the `cliques`, which are the whole numbers 0 to "
            f"{self.states[-1]}. Number the outcomes from 0, and list the last in a clique."
        )

    def _inside(self, points: Numbers, point_shape: Shape) -> Flags:
        return is_whole_below(points, len(self.states))

    def _bounds(self, shape: Shape) -> tuple[float, float]:
        return 0, self.states[-1]

    def _chart(self, points: np.ndarray, softening: float) -> Chart:
        if len(self.states) > MOST_STATES:
            return _CountChart(points[0].size, len(self.states))
        return super()._chart(points, softening)


class Naturals(_Discrete):
    """Points whose every entry is one of 0, 1, 2, …: the domain of `Counts`.

    A site that `perturb` changes moves by ±1 with equal chance, or stays at 0 for a move below it.

    >>> [bool(Naturals().contains(x)) for x in (3, -1, 0.5)]
    [True, False, False]
    """

    _is_whole: ClassVar[bool] = True

    @property
    def _refusal(self) -> str:
        return (
            "is not a count: it has an entry that is negative or fractional. Correct it, or use "
            "`Hyvarinen` for measurements."
        )

    def _inside(self, points: Numbers, point_shape: Shape) -> Flags:
        return is_whole_below(points, math.inf)

    def _bounds(self, shape: Shape) -> tuple[float, float]:
        return 0, math.inf

    def _chart(self, points: np.ndarray, softening: float) -> Chart:
        return _CountChart(points[0].size, math.inf)

    def _changed(self, key: PRNGKeyArray, x: Array) -> Array:
        # A small integer type would wrap round.
        x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(int)
        return jnp.maximum(x + jr.rademacher(key, x.shape, x.dtype), 0)


class _FiniteChart(Chart):
    """The states themselves."""

    has_tails, is_discrete = False, True

    def __init__(self, size: int, states: np.ndarray):
        super().__init__(size)
        self.states = self._states = states

    def as_draws(self, table: Table) -> Table:
        return self._states[np.searchsorted((self._states[1:] + self._states[:-1]) / 2, table)]


class _CountChart(Chart):
    """The whole numbers below `stop`, which are too many to list."""

    is_discrete = True

    def __init__(self, size: int, stop: float):
        super().__init__(size)
        self._stop, self.has_tails = float(stop), stop == math.inf
        self.has_bounds = not self.has_tails

    def point(self, u: Coordinates) -> Charted:
        return Charted(u, jnp.where(jnp.all(u < self._stop), 0, -jnp.inf).astype(u.dtype))


def is_whole_below(x: Numbers, stop: float) -> Flags:
    x = x.astype(float)  # In a small integer type, `stop` would wrap round.
    return (x >= 0) & (x < stop) & (x == x.round())
