"""A size past its limit is refused in words, before any memory is taken."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscore as js
from jaxscore import theory

HUGE, KEY, OVER = 10**12, jax.random.key(0), js.Quadrature.interval(0, 1, 3)
POINT = np.zeros(10**5)
REQUESTS = {
    "slices": lambda: js.Sliced(num_slices=10**8),
    "slices of a long point": lambda: js.Sliced(num_slices=10**6)(jnp.sum, POINT, key=KEY),
    "draws": lambda: js.Contrastive(1.0, num_draws=10**4, num_repeats=10**4),
    "draws of a long point": lambda: js.Contrastive(1.0, num_draws=10**6)(jnp.sum, POINT, key=KEY),
    "scales": lambda: js.NoiseConditional(range(1, HUGE)),
    "order": lambda: js.Generated(lambda x, *q: q[0], order=10**9),
    "states": lambda: js.PseudoLikelihood(range(10**30)),
    "states of many sites": lambda: js.RatioMatching(range(10**5))(jnp.sum, POINT),
    "clique": lambda: js.Clique([range(HUGE)], jnp.sum),
    "hessian": lambda: js.laplacian(jnp.sum, POINT, method="hessian"),
    "jacobian": lambda: js.Transformed(js.Hyvarinen(), jnp.flip, jnp.flip)(jnp.sum, POINT),
    "nodes": lambda: js.Quadrature.interval(0, 1, 10**30),
    "box": lambda: js.Quadrature.interval(np.zeros(26), 1, 2),
    "outcomes": lambda: js.Quadrature.finite(range(HUGE)),
    "operator": lambda: theory.L(lambda *a: a[0], order=10**9),
    "metric": lambda: theory.decision_metric(js.log_score, lambda p, x: p[0] * x, POINT, OVER),
    "chunk": lambda: js.score(js.log_score, jnp.multiply, 1.0, [1.0], chunk_size=HUGE),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_too_large_a_request_is_refused(name):
    with pytest.raises(ValueError, match=r"at most|the limit is"):
        REQUESTS[name]()


def test_a_chunk_size_is_only_an_upper_bound():
    def loss(weight, data):
        model = lambda w, x: jnp.sum(jnp.tanh(w @ jnp.tanh(w @ x)))  # noqa: E731
        return js.loss(js.Sliced(), model, weight, data, key=KEY, chunk_size=10**9)

    given = np.eye(256, dtype=np.float32), jax.ShapeDtypeStruct((10**8, 256), np.float32)
    assert jax.jit(loss).lower(*given).compile().memory_analysis().temp_size_in_bytes < 2**33
