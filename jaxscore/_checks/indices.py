"""Whether the model reads past an array's end, broadcasts a point, or has an integer parameter."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._compiler.compile_cache import compile_for
from .._compiler.inspection import overshoot, unchecked_lookups, width_broadcast_to
from .._core.warnings import warn
from .._data.pieces import cast_floats
from .._scoring.unestimated import check_unestimated
from .probe import Probe


def check_indices(probe: Probe) -> None:
    program, parameters = probe.program, probe.problem.parameters
    if not (lookups := unchecked_lookups(program)):
        return
    from_rows = program.descendants(program.inputs[len(probe.estimated) :])
    varies = [not from_rows.isdisjoint(eqn.inputs[1:]) for eqn in lookups]
    rows = np.arange(len(probe.table) if any(varies) else 1)
    given = probe.table[rows], probe.covariates(rows, probe.dtype), parameters.free_leaves()

    def of_rows(table: Array, covariates: PyTree, floats: list[Array]) -> Array:
        def of_row(row: tuple[Array, PyTree]) -> Array:
            arrays = jax.tree.leaves((probe.point(row[0]), row[1]))
            return overshoot(program, lookups, *floats, *arrays)

        return jax.lax.map(of_row, (table, covariates))

    given = cast_floats(given, probe.dtype)
    found = np.asarray(compile_for(of_rows, *given)(*given))
    for eqn, is_varying, table in zip(lookups, varies, found.swapaxes(0, 1), strict=True):
        excess, index, length = table[np.argmax(table[:, 0])]
        if excess > 0:
            message = (
                f"The model reads index {index if index >= 0 else index - length} of an axis of "
                f"length {length}, which JAX clamps without an error. A point has shape "
                f"{_point_shape(probe)}: check the width of the data, the parameters' shapes, and "
                "that labels count from 0."
            )
            # An array of indices, or one that varies, may be masked afterwards.
            if eqn.name == "dynamic_slice" and not is_varying:
                raise ValueError(message)
            warn(message)
            return


def check_width(probe: Probe) -> None:
    if probe.table.shape[1] > 1 or probe.degree > 2:
        return
    (x,) = probe.slots(np.ones(1, bool))
    if (width := width_broadcast_to(probe.program, x, probe.estimated)) > 1:
        warn(
            f"A point has shape {_point_shape(probe)}, but the model broadcasts it against {width} "
            "parameters. Check the width of the data: points are stacked along axis 0."
        )


def check_unestimated_leaves(probe: Probe) -> None:
    parameters, model = probe.problem.parameters, probe.problem.scorer.model

    def at_first_row(params: PyTree) -> Array:
        x = probe.point(jnp.asarray(probe.table[0], probe.dtype))
        return model(params, x, jax.tree.map(jnp.asarray, probe.covariates(0, probe.dtype)))

    params = parameters.combine(cast_floats(parameters.floats, probe.dtype))
    check_unestimated(at_first_row, params, parameters.frozen)


def _point_shape(probe: Probe) -> PyTree:
    return jax.tree.map(lambda array: array.shape[1:], probe.rows.data)
