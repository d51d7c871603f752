"""Seeded random densities `f(p, x)` of a 6 x 6 parameter and a point that is a matrix.

Every layer maps matrices to a matrix, and is smooth, so that rounding cannot choose a branch.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from tests.support.densities import half_honoured_rule, true_reverse
from tests.support.sparse_densities import conv, local, random_layer, standardised, take


def pick(rng, options):
    return options[rng.integers(len(options))]


def mixing(p, rows, columns):
    return take(jnp.roll(p, rows), rows, columns) * 2 / rows**0.5


def messages(rng, p, a, b):
    senders, receivers = rng.integers(len(a), size=(2, 3 * len(a)))
    return jax.ops.segment_sum(p[0, 1] * a[senders], receivers, len(a))


def positive(a):
    return jnp.tanh(a) @ jnp.tanh(a).T / a.shape[1] + jnp.eye(len(a))


def windows(rng, p, a, b):
    return random_layer(rng, p, a[None])[0, :9, :9]


# These keep a polynomial one, so that discrete rules meet their shortcuts.
POLYNOMIAL = [
    lambda rng, p, a, b: a @ mixing(p, a.shape[1], pick(rng, (2, 5, 16))),
    lambda rng, p, a, b: mixing(p, len(a), pick(rng, (1, 7))).T @ a,
    lambda rng, p, a, b: (a.ravel() @ mixing(p, a.size, 12)).reshape(3, 4),
    lambda rng, p, a, b: a * take(p, *a.shape) + take(b, *a.shape),
    lambda rng, p, a, b: a * jnp.roll(take(b, *a.shape), 1, rng.integers(2)) / 2,
    lambda rng, p, a, b: a[rng.integers(len(a), size=len(a) + 1)].T,
    lambda rng, p, a, b: jnp.pad(a[::-1], 1, pick(rng, ("constant", "wrap")))[1:, ::2],
    lambda rng, p, a, b: jnp.concatenate([a, take(b, 2, a.shape[1])]),
    lambda rng, p, a, b: jnp.cumsum(a, rng.integers(2)) / 3,
    lambda rng, p, a, b: a - a.mean(pick(rng, (None, 0, 1)), keepdims=True) / 2,
    lambda rng, p, a, b: conv(take(p, 2, 1, 2, 3), a).reshape(-1, a.shape[1]),
    messages,
    windows,
]
CURVED = [
    lambda rng, p, a, b: pick(rng, (jnp.tanh, nn.silu, nn.gelu, nn.softplus))(a),
    lambda rng, p, a, b: jnp.sin(a + p[0, 0]),
    lambda rng, p, a, b: nn.softmax(a, int(rng.integers(2))),
    lambda rng, p, a, b: a - nn.logsumexp(a, pick(rng, (None, 0, 1)), keepdims=True) / 2,
    lambda rng, p, a, b: standardised(a, pick(rng, (None, 1))),
    lambda rng, p, a, b: jnp.exp(-jnp.mean((a[:, None] - a) ** 2, -1)),
    lambda rng, p, a, b: jnp.tanh(a @ a.T / a.shape[1]),
    lambda rng, p, a, b: jnp.real(jnp.fft.fft(a) ** 2) / a.size,
    lambda rng, p, a, b: lax.scan(lambda old, new: (new, jnp.sin(old * new)), a[-1], a)[1],
    lambda rng, p, a, b: lax.scan(lambda h, row: (jnp.tanh(p[1, 1] * h + row), h), a[0], a)[1],
    lambda rng, p, a, b: jax.checkpoint(lambda u: jnp.tanh(u * p[2, 2]))(a),
    lambda rng, p, a, b: pick(rng, (half_honoured_rule, true_reverse))(a),
    lambda rng, p, a, b: a * jnp.linalg.slogdet(positive(a))[1],
    lambda rng, p, a, b: jnp.linalg.solve(positive(a), take(b, len(a), 3)),
    lambda rng, p, a, b: jnp.linalg.cholesky(positive(a)),
    lambda rng, p, a, b: jnp.exp(-jnp.sum((a[:, None] - take(p, 4, a.shape[1])) ** 2, -1) / 8),
    lambda rng, p, a, b: jnp.abs(jnp.fft.rfft2(a)) ** 2 / a.size,
    lambda rng, p, a, b: lax.cond(p[0, 0] > 0, jnp.sin, lambda u: u * take(b, *a.shape), a),
]


def random_model(seed, layers, depth):
    def model(p, x):
        rng, values = np.random.default_rng(seed), [x]
        for _ in range(depth):
            values.append(pick(rng, layers)(rng, p, values[-1], pick(rng, values)))
        last = values[-1] * take(p, *values[-1].shape)
        return local(last) if layers[-1] in CURVED else jnp.sum(last * values[-1][::-1]) / 4

    return model
