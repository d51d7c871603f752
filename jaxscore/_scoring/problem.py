"""What is to be minimised, before any choice of solver or precision."""

import dataclasses
from collections.abc import Callable

from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from .._checking import scalar_valued
from .._data.pieces import Devices
from .._data.rows import Rows
from .._parameters import Parameters
from .._tracing.precision import full_precision
from .._types import Scalar
from .scoring import Scorer

Penalty = Callable[[PyTree], ArrayLike]


@dataclasses.dataclass(frozen=True)
class Problem:
    """The mean score of `rows`, plus a penalty, as a function of the free parameters."""

    scorer: Scorer
    parameters: Parameters
    rows: Rows
    held_out: Rows | None
    key: PRNGKeyArray | None
    penalty: Penalty | None
    devices: Devices = dataclasses.field(default_factory=Devices)

    def penalty_of(self, params: PyTree) -> Scalar | int:
        with full_precision():
            return 0 if self.penalty is None else scalar_valued(self.penalty, "`penalty`")(params)
