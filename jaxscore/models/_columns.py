"""What kind of values a column holds, and the way between those values and numbers."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from .. import Domain, Positive

Values = Float[np.ndarray, " rows"]
# A named pandas series of a column's booleans, numbers or objects, by row number, without its gaps.
Known = Any

_MOST_LABELS = 1000
# In fewer rows than this, values that all differ are no sign of an identifier.
_ROWS_OF_IDENTIFIER = 20
# Values closer than this share of the interquartile range differ only by a float's rounding.
_TIED = 1e-4


@dataclasses.dataclass(frozen=True)
class Labels:
    """A discrete column, whose labels are read as their places."""

    name: Any
    labels: tuple[Any, ...]
    dtype: np.dtype

    def read(self, values: Known) -> Values:
        places = {self._key(label): place for place, label in enumerate(self.labels)}
        codes = np.array([places.get(self._key(value), -1) for value in values.tolist()], float)
        if (unseen := np.flatnonzero(codes < 0)).size:
            raise ValueError(
                f"Row {values.index[unseen[0]]} of column {self.name!r} holds "
                f"{values.tolist()[unseen[0]]!r}, which `fit` did not see. Fit a categorical "
                "column that lists every label, or "
                f"pass `domains={{{self.name!r}: None}}` if it is a real number."
            )
        return codes

    def written(self, codes: Values) -> np.ndarray:
        return np.fromiter(self.labels, object).take(codes.astype(int), mode="clip")

    def _key(self, label: Any) -> Any:
        """0.1 is the same label in float32 and float64."""
        is_float = self.dtype.kind == "f" and isinstance(label, float)
        return float(self.dtype.type(label)) if is_float else label


@dataclasses.dataclass(frozen=True)
class Numeric:
    """A column of numbers: real ones within `bounds`, or else those of another `domain`.

    With only a name it holds any numbers, which are read and written as they are.

    Attributes:
        spacing: the usual distance from a value to the next, which is their rounding if they
            `are_tied`.
        least: the least of them, if they are whole.
    """

    name: Any
    dtype: np.dtype = np.dtype(float)  # noqa: RUF009
    domain: Domain | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    spacing: float = 0.0
    are_tied: bool = False
    least: float | None = None

    @property
    def floor(self) -> float:
        """0 for counts, and otherwise −inf."""
        return 0 if self.least is not None and self.least >= 0 and not self.domain else -math.inf

    def read(self, values: Known) -> Values:
        if values.dtype.kind not in "biuf":
            raise ValueError(f"Column {self.name!r} must hold numbers.")
        x = values.to_numpy(float)
        if not (is_inside := self.contains(x)).all():
            row = np.argmin(is_inside)
            raise ValueError(
                f"Row {values.index[row]} of column {self.name!r} holds {values.iloc[row]}, which "
                "is outside its domain. Drop the row, or change `domains`."
            )
        # A value on a bound stands for the half of its rounding that lies inside.
        lower, upper = self.bounds
        return x + self.spacing / 4 * (1.0 * (x == lower) - (x == upper))

    def contains(self, x: Values) -> Bool[np.ndarray, " rows"]:
        if self.domain is None:
            return (self.bounds[0] <= x) & (x <= self.bounds[1])
        return np.asarray(jax.vmap(self.domain.contains)(jax.numpy.asarray(x)))

    def unrounded(self, x: Values, rng: np.random.Generator) -> Values:
        """Tied values, spread evenly over the width of their rounding. Counts stay as they are."""
        if not self.are_tied:
            return x
        noise, (lower, upper) = rng.uniform(-0.5, 0.5, len(x)), self.bounds
        is_at_bound = np.minimum(x - lower, upper - x) < self.spacing / 2
        widths = self.spacing * np.where(is_at_bound, 0.5, 1)
        return np.where(self.contains(moved := x + widths * noise), moved, x)

    def written(self, x: Values) -> np.ndarray:
        if self.least is None:
            return x
        x = x.round()
        if period := getattr(self.domain, "period", None):
            x = self.least + (x - self.least) % period
        limits = np.finfo(float) if self.dtype.kind == "f" else np.iinfo(self.dtype)
        return np.clip(x, limits.min, limits.max * (1 - 2e-16)).round().astype(self.dtype)


Column = Labels | Numeric


def column_of(
    known: Known,
    categories: list[Any] | None,
    domains: Mapping[Hashable, Domain | None],
    most_whole_labels: int,
) -> Column:
    """The kind of column that these values make, given any `categories` that it lists."""
    name, values = known.name, known.to_numpy()
    if not len(values):
        raise ValueError(f"Column {name!r} has only gaps. Leave it out.")
    seen, kind = set(values.tolist()), values.dtype.kind
    are_labels = kind in "Ob" or categories is not None
    is_whole = not are_labels and (kind != "f" or bool(np.all(values == values.round())))
    span = int(values.max()) - int(values.min()) + 1 if is_whole else 0
    odd = [value for value in seen if kind == "O" and not isinstance(value, str | bytes)]
    if odd and categories is None:
        raise ValueError(
            f"Column {name!r} holds {odd[0]!r}, which is neither text nor a number. Leave it out, "
            "make it categorical, or convert it to numbers, such as days since the first."
        )
    if len(seen) == 1 and kind != "b" and categories is None:
        raise ValueError(
            f"Column {name!r} is constant over {len(values):,} sample{'s' * (len(values) > 1)}, so "
            "it has no density. Leave it out."
        )
    if name in domains:
        if are_labels and kind != "b":
            raise ValueError(f"Column {name!r} holds labels. Leave it out of `domains`.")
        if states := getattr(domains[name], "states", None):
            return Labels(name, tuple(states), values.dtype)
        return _numeric(name, values, domains[name], is_whole)
    is_distinct = len(seen) == len(values) >= _ROWS_OF_IDENTIFIER
    seen |= {False, True} if kind == "b" else {*(categories or ())}
    if (is_distinct and (are_labels or span == len(seen))) or are_labels * len(seen) > _MOST_LABELS:
        raise ValueError(
            f"Column {name!r} has {len(seen):,} different values in {len(values):,} rows, like an "
            f"identifier. Leave it out, or pass `domains={{{name!r}: None}}` if it is a real "
            f"number. A column of labels may have {_MOST_LABELS:,}."
        )
    if not (are_labels or len(seen) <= (most_whole_labels if is_whole else 2)):
        return _numeric(name, values, None, is_whole)
    if 0 < span <= most_whole_labels and len(seen) > 2:  # An absent step of a scale is rare.
        seen |= {*np.arange(values.min(), values.max()).tolist()}
    return Labels(name, tuple(sorted(seen, key=lambda x: (str(type(x)), x))), values.dtype)


def _numeric(name: Hashable, values: np.ndarray, domain: Any, is_whole: bool) -> Numeric:
    bounds = -math.inf, math.inf
    if domain == Positive():
        domain, bounds = None, (0.0, math.inf)
    elif hasattr(domain, "lower"):
        domain, bounds = None, (float(domain.lower), float(domain.upper))
    x = np.sort(values.astype(float))
    low, first, third, high = np.quantile(x, [0.01, 0.25, 0.75, 0.99])
    is_step = np.diff(x) > max(_TIED * (third - first), _TIED**2 * (high - low))
    gaps = np.r_[np.inf, np.diff(x)[is_step], np.inf]
    # Each row counts, so a heap of zeros takes the distance to its own neighbour.
    nearest = np.minimum(gaps[:-1], gaps[1:])[np.cumsum(np.r_[0, is_step])]
    spacing, least = float(np.median(nearest)), float(x[0]) if is_whole else None
    return Numeric(name, values.dtype, domain, bounds, spacing, not is_step.all(), least)
