"""Whether the model reads past an array's end, or broadcasts a point."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, PyTree

from .._compiler.inspection import Lookups, width_broadcast_to
from .._scoring.density import Density
from .findings import Finding, Severity


def check_indices(density: Density) -> Iterator[Finding]:
    """JAX clamps an index that is out of range, where NumPy would raise an error."""
    program = density.program
    if not (lookups := Lookups(program)):
        return
    varies = lookups.depend_on(program.inputs[len(density.estimated) :])
    rows = np.arange(len(density.table) if any(varies) else 1)

    def of_point(arrays: list[Array], row: Array, covariates: PyTree) -> Array:
        return lookups.overshoot(*jax.tree.leaves((arrays, density.point(row), covariates)))

    given = density.free_arrays, density.table[rows], density.covariates(rows)
    tables = density.for_points("indices", of_point)(*given).swapaxes(0, 1)
    for is_scalar, is_varying, table in zip(lookups.are_scalar, varies, tables, strict=True):
        excess, index, length = table[np.argmax(table[:, 0])]
        if excess > 0:
            yield Finding(
                f"The model reads index {index if index >= 0 else index - length} of an axis of "
                f"length {length}, which JAX clamps without an error. A point has shape "
                f"{_point_shape(density)}: check the width of the data, the parameters' shapes, "
                "and that labels count from 0.",
                # An array of indices, or one that varies, may be masked afterwards.
                Severity.ERROR if is_scalar and not is_varying else Severity.WARNING,
            )
            return


def check_width(density: Density) -> Iterator[Finding]:
    """A single column broadcasts against a vector of means."""
    if density.table.shape[1] > 1 or not density.is_continuous.all() or density.degree > 2:
        return
    (x,) = density.variables(density.is_continuous)
    if (width := width_broadcast_to(density.program, x, density.estimated)) > 1:
        yield Finding(
            f"A point has shape {_point_shape(density)}, but the model broadcasts it against "
            f"{width} parameters. Check the width of the data: points are stacked along axis 0."
        )


def _point_shape(density: Density) -> PyTree:
    return jax.tree.map(lambda array: array.shape[1:], density.guide.rows.data)
