"""The Hessian of a quadratic form, read from the matrices that it is written with.

The gradient of `x @ J @ x` multiplies by J and then by Jᵀ. With the Hessian J + Jᵀ in hand a
point needs only one product, and finding it this way costs little more than reading J.
"""

from collections.abc import Callable, Sequence

import jax
from jaxtyping import Array, Float

from ..._core.types import Scalar
from ..footprint import work
from ..laplacian.plan import make_plan
from ..laplacian.strategy import structured_jacobians
from ..program import trace, trace_with_structure

# Reading may take this many times the model's footprint. A product of two matrices takes far more.
_MOST_WORK = 32


def coupling_matrices(
    f: Callable[..., Scalar], at: Sequence[Array], model_footprint: float
) -> dict[tuple[int, int], Float[Array, "first second"]] | None:
    """The Hessian of a quadratic `f` in each pair of its arguments that it couples.

    It is None if it would cost much more than the model does.
    """
    gradient, places = trace(jax.grad(lambda arrays: f(*arrays)), at), range(len(at))

    def read(arrays: Sequence[Array]) -> dict[tuple[int, int], Array]:
        plans = (make_plan(gradient, [i == place for i in places]) for place in places)
        rows = [structured_jacobians(plan, *arrays) for plan in plans]
        return {(i, j): m for i in places for j, m in enumerate(rows[i]) if m is not None}

    program, structure = trace_with_structure(read, at)
    if not program.outputs or work(program, program.makers) > _MOST_WORK * model_footprint:
        return None
    return jax.tree.unflatten(structure, program(*at))
