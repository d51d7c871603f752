"""The order of a rule that does not declare one."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.types import AnyRule
from .base import Path


def inferred_order(rule: AnyRule, x: PyTree, path: Path) -> int:
    """How many times, up to 2, the rule differentiates a density of the part of x at `path`."""
    reached = [0]

    def derivative(order: int, x: Array) -> Array:
        reached.append(order)
        if order == 2:
            return jnp.exp(x)
        noting = jax.custom_jvp(jnp.exp)
        noting.defjvps(lambda tangent, _, x: derivative(order + 1, x) * tangent)
        return noting(x)

    def logdensity(x: PyTree) -> Array:
        for name in path:
            x = x[name]
        return sum((derivative(0, leaf * 1.0).sum() for leaf in jax.tree.leaves(x)), jnp.zeros(()))

    try:
        jax.eval_shape(lambda x: rule(logdensity, x, key=jax.random.key(0)), x)
    except (TypeError, ValueError):
        return 0  # The rule needs more of a density than this one has.
    return max(reached)
