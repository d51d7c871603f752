"""What `fit` tells its `callback`."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import PyTree

from .._core.precision import using_x64
from .._core.settings import check_call
from .._core.types import Vector
from .._data.processes import in_any_process
from .._scoring.problem import Problem


class Progress(NamedTuple):
    """A fit after `step` steps. `score` is the last step's objective, on its own batch.

    `params` are those that validation scores, and `validation_score` is None without it.
    """

    step: int
    params: PyTree
    score: float
    validation_score: float | None


def for_monitor(
    callback: Callable[[Progress], object] | None, problem: Problem, has_x64: bool
) -> Callable[[int, Vector, float, float | None], bool] | None:
    if callback is None:
        return None
    check_call(callback, "callback", "progress")

    def call(step: int, at: Vector, score: float, validation_score: float | None) -> bool:
        # A default solver works in float64, and the user's code must not find itself there.
        with using_x64(has_x64):
            params = problem.parameters.like_input(at)
            stops = bool(callback(Progress(step, params, score, validation_score)))
        # A process that went on alone would wait for the others for ever.
        return in_any_process(stops) if problem.devices.spans_processes else stops

    return call
