"""Whether the model computes with a leaf of `params` that cannot be estimated, or changes one."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from .._compiler.dtypes import trace_if_accepted
from .._compiler.inspection import computes_with
from .._core.parameters import has_state, inestimable, with_floats_in, with_jax_arrays
from .._core.settings import is_concrete, scalar_valued
from .._scoring.density import Density
from .findings import Finding


def check_unestimated(density: Density) -> Iterator[Finding]:
    """An integer or complex leaf is not estimated, though the model may compute with it."""

    def at_first_row(params: PyTree) -> Array:
        x, covariates = jax.tree.map(jnp.asarray, (density.table[0], density.covariates(0)))
        return density(params, density.point(x), covariates)

    if parameters := density.parameters:
        params = parameters.combine(with_floats_in(density.dtype, parameters.floats))
        yield from unestimated_leaves(at_first_row, params, parameters.frozen)


def unestimated_leaves(
    model: Callable[[PyTree], ArrayLike], params: PyTree, frozen: PyTree = None
) -> Iterator[Finding]:
    """The same, where `model` is the log-density at some point, in terms of `params`."""
    if has_state(params):
        # Flax objects to a change of state only in a module that was made outside the trace.
        jax.eval_shape(functools.partial(scalar_valued(model), with_jax_arrays(params)))
    if not (suspects := inestimable(params, frozen)):
        return
    leaves, tree = jax.tree.flatten(with_jax_arrays(params))

    def of_suspects(arrays: dict[int, Array]) -> ArrayLike:
        return scalar_valued(model)(tree.unflatten((dict(enumerate(leaves)) | arrays).values()))

    if not (program := trace_if_accepted(of_suspects, {i: leaves[i] for i in suspects})):
        return  # The model needs their values, as it would for a shape.
    for var, (place, name) in zip(program.inputs, suspects.items(), strict=True):
        leaf = leaves[place]
        if computes_with(program, var, mask_rank=max(leaf.ndim, 1) if _is_mask(leaf) else 0):
            kind, remedy = (
                ("complex", "Give its real and imaginary parts as two float arrays")
                if jnp.iscomplexobj(leaf)
                else ("an integer array", "Make it a float array")
            )
            yield Finding(
                f"`{name}` is {kind}, so it is not estimated, though the model computes with it. "
                f"{remedy}. If it is meant to stay fixed, let the model close over it, or mark it "
                "in `frozen` where there is one."
            )


def _is_mask(leaf: Array) -> bool:
    """Whether it may be a mask or a graph. A start is more often all 0, all 1 or the identity."""
    if jnp.iscomplexobj(leaf) or not is_concrete(leaf):
        return not jnp.iscomplexobj(leaf)
    array = np.asarray(leaf)
    return {*np.unique(array)} == {0, 1} and not np.array_equal(array, np.eye(len(array)))
