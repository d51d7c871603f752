"""Steering a program to other kernels leaves its values and its derivatives as they were."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxscore._compiler.program import trace
from jaxscore._compiler.rewrites.kernels import with_better_kernels

LENGTHS = dict(zip("abijkl", (2, 3, 4, 5, 6, 7), strict=True))


@pytest.mark.parametrize(
    "subscripts",
    [
        "aki,akj->aij",
        "kai,jak->aij",
        "ikbla,jlakb->abij",
        "aki,ak->ai",
        "ik,jkl->ijl",
        "ijk,kl->ijl",
    ],
)
def test_a_product_is_that_of_numpy(subscripts):
    left, right, result = subscripts.replace("->", ",").split(",")
    rng = np.random.default_rng(0)
    x, y, weights = (rng.normal(size=[LENGTHS[a] for a in axes]) for axes in (left, right, result))
    summed, batch = (
        [a for a in left if a not in result],
        [a for a in result if a in left and a in right],
    )
    numbers = [([*map(left.index, axes)], [*map(right.index, axes)]) for axes in (summed, batch)]
    program = with_better_kernels(trace(lambda x, y: jax.lax.dot_general(x, y, numbers), x, y))
    np.testing.assert_allclose(jax.jit(program)(x, y)[0], np.einsum(subscripts, x, y), 1e-9)
    grad = jax.grad(lambda x: jnp.sum(weights * program(x, y)[0]))(x)
    np.testing.assert_allclose(grad, np.einsum(f"{result},{right}->{left}", weights, y), 1e-9)


def test_a_rewrite_reaches_into_loops_and_branches():
    def nested(x):
        def step(carry):
            count, x = carry
            return count + 1, jax.lax.cond(count > 0, jnp.sin, jnp.negative, x)

        return jax.lax.while_loop(lambda carry: carry[0] < 3, step, (0, x))[1]

    def as_cosine(_, eqn):
        return eqn.replace(run=lambda x: [jnp.cos(x)]) if eqn.name == "sin" else eqn

    program = trace(nested, 0.5)
    assert program.rewritten_throughout(as_cosine)(0.5)[0] == pytest.approx(np.cos(np.cos(-0.5)))
    assert program.rewritten_throughout(lambda _, eqn: eqn) is program
