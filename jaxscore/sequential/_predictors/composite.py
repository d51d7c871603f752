"""What the predictors that are made of other predictors share."""

import functools
import operator
from collections.abc import Sequence

from jaxtyping import Array, PyTree

from ..._core.types import Flags, Shape
from .._forecasts import Past
from .._inputs import cast_covariates, each_row
from .._learner import Learner
from .base import Predictor


class Composite(Predictor, Learner):
    """It keeps its own statistics, and takes the points that all its members take."""

    @property
    def _members(self) -> Sequence[Predictor]:
        raise NotImplementedError

    @property
    def _learner(self) -> Learner:
        return self

    @property
    def _learners(self) -> list[Learner]:
        return [member._learner for member in self._members]

    @property
    def _name(self) -> str:
        return f"`{type(self).__name__}({self._layout.replace('`', '')})`"

    @property
    def _layout(self) -> str:
        return ", ".join(member._label for member in self._members)

    @property
    def _is_opaque(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return any(member._opaque for member in self._members)

    @property
    def _is_normalised(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return all(learner._is_normalised for learner in self._learners)

    @property
    def _needs(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        notes = (note for m in self._members for note in (m._learner._needs, m._caveat))
        return " ".join(filter(None, dict.fromkeys(notes)))

    @property
    def _point_shape(self) -> Shape | None:
        return next(iter(self._declared("_point_shape")), None)

    @property
    def _discrete(self) -> bool | None:
        return next(iter(self._declared("_discrete")), None)

    @property
    def _width(self) -> int | None:
        widths = [learner._width for learner in self._learners]
        return next(filter(None, widths), None if None in widths else 0)

    @property
    def _capacity(self) -> int:
        return min(learner._capacity for learner in self._learners)

    def _declared(self, name: str) -> set[PyTree]:
        return {getattr(learner, name) for learner in self._learners} - {None}

    def _named(self, data: PyTree) -> PyTree:
        return functools.reduce(lambda data, learner: learner._named(data), self._learners, data)

    def _admits(self, x: PyTree) -> Flags | bool:
        return functools.reduce(operator.and_, (_by_row(a._admits(x)) for a in self._learners))

    def _supports(self, x: PyTree) -> Flags | bool:
        return functools.reduce(operator.or_, (_by_row(a._supports(x)) for a in self._learners))

    def _refusal(self) -> str:
        return " Or it ".join(dict.fromkeys(learner._refusal() for learner in self._learners))


def _by_row(flags: Flags | bool) -> Flags | bool:
    return flags if isinstance(flags, bool) else each_row(flags)


def past_of(member: Predictor, stats: PyTree, count: Array, covariates: PyTree) -> Past:
    """A member that takes no covariates ignores those of the others."""
    learner = member._learner
    return Past(stats, count, None if learner._width == 0 else cast_covariates(learner, covariates))
