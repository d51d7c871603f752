"""Run by test_tracing.py, with flags under which JAX hides a function inside one primitive."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscore as js
from tests import conftest  # noqa: F401
from tests.support.definition import hessian_score
from tests.support.densities import DENSITIES

rng = np.random.default_rng(0)
params, data = rng.normal(size=(6, 6)) * 0.4, rng.normal(size=(40, 6))


def network(weights, x):
    return -jax.checkpoint(lambda x: jnp.sum(jax.nn.relu(weights @ x)))(x) - x @ x / 2


with pytest.raises(ValueError, match="not smooth"):
    js.fit(js.Hyvarinen(), network, params[:2, :2], data[:, :2])

for name in ("custom_jvp that differs once", "custom_vjp, nonlinear"):
    model, rows = DENSITIES[name], data[:4]

    def ours(p, model=model, rows=rows):
        return js.loss(js.Hyvarinen(), model, p, rows, chunk_size=2)

    def definition(p, model=model, rows=rows):
        return jax.vmap(lambda x: hessian_score(lambda x: model(p, x), x))(rows).mean()

    got, wanted = (jax.jit(jax.value_and_grad(f))(params) for f in (ours, definition))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-8, 1e-10), got, wanted)
