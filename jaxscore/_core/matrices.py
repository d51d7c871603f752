"""A symmetric matrix from its distinct entries."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped
from numpy.typing import ArrayLike

from .settings import as_one_array


def symmetric(
    triangle: ArrayLike, *, diagonal: ArrayLike | None = None
) -> Shaped[Array, "*batch size size"]:
    """The matrix M with M[i, j] = M[j, i] whose upper triangle is given by rows.

    A model written with it has no redundant parameters, so each has a standard error. It is
    linear, so an objective that is quadratic in M is quadratic in `triangle`.

    Args:
        triangle: the d(d + 1)/2 entries with i ≤ j, in the order of `np.triu_indices(d)`.
            Leading axes, such as that of a path's strengths, give a stack of matrices.
        diagonal: a number, or one for each row. `triangle` then holds only the d(d − 1)/2
            entries with i < j, in the order of `np.triu_indices(d, 1)`.

    >>> symmetric([1, 2, 3]).tolist()
    [[1, 2], [2, 3]]
    >>> symmetric([1, 2, 3], diagonal=0).tolist()
    [[0, 1, 2], [1, 0, 3], [2, 3, 0]]
    """
    entries, offset = as_one_array(triangle), int(diagonal is not None)  # pyright: ignore[reportArgumentType]
    size = _size(entries.shape, offset)
    upper = jnp.zeros((*entries.shape[:-1], size, size), entries.dtype)
    # The reverse of this scatter is a gather, which is quick even when each row has its own.
    upper = upper.at[..., *np.triu_indices(size, offset)].set(
        entries, indices_are_sorted=True, unique_indices=True
    )
    matrix = jnp.where(jnp.tri(size, dtype=bool), upper.mT, upper)
    if diagonal is None:
        return matrix
    middle = jnp.asarray(diagonal)
    if middle.shape not in ((), (size,), (*entries.shape[:-1], size)):
        raise ValueError(
            f"A `triangle` of shape {entries.shape} without its diagonal makes {size} rows, so "
            f"`diagonal` must be one number or {size} of them, got shape {middle.shape}."
        )
    return jnp.where(jnp.eye(size, dtype=bool), middle[..., None], matrix)


def _size(shape: tuple[int, ...], offset: int) -> int:
    if not shape:
        raise ValueError("`triangle` must be a vector of the entries by rows, got one number.")
    side = (math.isqrt(8 * shape[-1] + 1) - 1) // 2
    if (fewer := side * (side + 1) // 2) != shape[-1]:
        raise ValueError(
            f"`triangle` has {shape[-1]} entries, but a matrix of {side + offset} rows needs "
            f"{fewer} and one of {side + offset + 1} needs {fewer + side + 1}. Pass a vector of "
            f"the entries {'above' if offset else 'on and above'} the diagonal."
        )
    return side + offset
