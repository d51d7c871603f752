"""Whether the model computes with a leaf of `params` that cannot be estimated, or changes one."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from .._compiler.integers import quantities
from .._compiler.program import Program, Var, trace
from .._core.parameters import has_state, inestimable, with_jax_arrays
from .._core.settings import is_concrete, scalar_valued
from .._core.warnings import warn


def check_unestimated(
    model: Callable[[PyTree], ArrayLike], params: PyTree, frozen: PyTree = None
) -> None:
    """`model` is the log-density at some point, as a function of `params`."""
    if has_state(params):
        # Flax objects to a change of state only in a module that was made outside the trace.
        jax.eval_shape(functools.partial(scalar_valued(model), with_jax_arrays(params)))
    if not (suspects := inestimable(params, frozen)):
        return
    leaves, tree = jax.tree.flatten(with_jax_arrays(params))

    def of_suspects(arrays: dict[int, PyTree]) -> ArrayLike:
        return scalar_valued(model)(tree.unflatten((dict(enumerate(leaves)) | arrays).values()))

    try:
        program = trace(of_suspects, {place: leaves[place] for place in suspects})
    except (TypeError, IndexError):
        return  # The model needs their values, as it would for a shape.
    for var, (place, name) in zip(program.inputs, suspects.items(), strict=True):
        if any(_carried(program, {var}, _masking_eqns(leaves[place]))):
            kind, remedy = (
                ("complex", "Give its real and imaginary parts as two float arrays")
                if jnp.iscomplexobj(leaves[place])
                else ("an integer array", "Make it a float array")
            )
            warn(
                f"`{name}` is {kind}, so it is not estimated, though the model computes with it. "
                f"{remedy}. If it is meant to stay fixed, let the model close over it, or mark it "
                "in `frozen` where there is one."
            )


def _masking_eqns(leaf: PyTree) -> set[str]:
    """The products in which this leaf is a mask or a graph. A start is more often 0, 1 or I."""
    if jnp.iscomplexobj(leaf):
        return set()
    if is_concrete(leaf):
        array = np.asarray(leaf)
        if {*np.unique(array)} != {0, 1} or np.array_equal(array, np.eye(len(array))):
            return set()
    return {"mul", "dot_general"} if leaf.ndim > 1 else {"mul"}


def _carried(program: Program, sources: set[Var], stops: set[str]) -> list[bool]:
    """Which outputs the sources reach as numbers: not as indices, conditions or keys."""
    reached = set(sources)
    for eqn in program.eqns:
        if eqn.name in stops or reached.isdisjoint(quantities(eqn)):
            continue
        bodies = [] if eqn.name.startswith("scatter") else list(eqn.subprograms())
        outputs = [] if bodies else list(eqn.outputs)
        for body in bodies:
            # A body's inputs are the last of its equation's operands.
            pairs = zip(body.inputs[::-1], eqn.inputs[::-1], strict=False)
            found = _carried(body, {inner for inner, outer in pairs if outer in reached}, stops)
            outputs += [var for var, flag in zip(eqn.outputs, found, strict=False) if flag]
        reached.update(var for var in outputs if program.has_kind(var, jnp.number))
    return [var in reached for var in program.outputs]
