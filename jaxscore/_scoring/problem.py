"""What is to be minimised: a rule, a model, its rows and any penalty."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from .._compiler.compile_cache import describe_array, identify
from .._compiler.dtypes import trace_if_accepted
from .._compiler.program import Program, Var, closed_over
from .._core.parameters import Parameters
from .._core.precision import full_precision
from .._core.settings import scalar_valued
from .._core.types import Key, Scalar
from .._data.pieces import Devices
from .._data.rows import Rows
from .scoring import Scorer

Penalty = Callable[[PyTree], ArrayLike]


@dataclasses.dataclass(frozen=True)
class Problem:
    """The mean score of `rows`, plus a penalty, as a function of the free parameters.

    `given` is the rows as the user numbers them, if some have been held out of them.
    """

    scorer: Scorer
    parameters: Parameters
    rows: Rows
    held_out: Rows | None
    key: PRNGKeyArray | None
    penalty: Penalty | None
    devices: Devices = dataclasses.field(default_factory=Devices)
    given: Rows | None = None

    def penalty_of(self, params: PyTree) -> Scalar | int:
        with full_precision():
            return 0 if self.penalty is None else scalar_valued(self.penalty, "`penalty`")(params)

    def of_row(self, floats: PyTree, row: tuple[PyTree, PyTree], key: Key) -> tuple[Scalar, Scalar]:
        """The score of one point with its covariates, and the penalty."""
        params = self.parameters.combine(floats)
        return self.scorer.of_row(params, *row, key), jnp.asarray(self.penalty_of(params))

    def identity(self, program: Program, estimated: Sequence[Var]) -> Hashable | None:
        """With the frozen values and the key, one row's trace determines all that is compiled."""
        return (found := identify(program, estimated)) and (
            found,
            describe_array(self.parameters.is_frozen),
            describe_array(self.parameters.frozen_values),
            None if self.key is None else np.asarray(jax.random.key_data(self.key)).tobytes(),
        )

    def placed(self) -> "Problem":
        """Without its mesh, if the model closes over arrays that are tied to explicit axes.

        JAX lets those meet no array of another mesh, and rows are split over one of our own.
        """
        if self.devices.mesh is None or self.devices.spans_processes:
            return self
        given = self.parameters.floats, self.rows.take(0)[:2], self.key
        program = trace_if_accepted(self.of_row, *given)
        constants = closed_over(program) if program else ()
        is_tied = any(jax.typeof(array).sharding.mesh.explicit_axes for array in constants)
        return dataclasses.replace(self, devices=Devices()) if is_tied else self
