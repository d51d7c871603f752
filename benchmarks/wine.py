"""Held-out Hyvärinen scores of a plain network and a deep kernel model, on the chemistry of wines.

    python benchmarks/wine.py FILE.csv ... [--seeds 5]

The files are those of the UCI "Wine Quality" data (Cortez et al. 2009, doi:10.24432/C56S3T), with a
header and commas or semicolons. They are prepared as by Song et al. (2019), "Sliced score
matching". Prints a Markdown table of the mean and standard deviation over seeds.
"""

import argparse
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import jaxscore as js

RULE, UNITS, CENTRES, STEPS, PATIENCE = js.Hyvarinen(), 30, 200, 1000, 8
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(10), optax.adam(optax.cosine_decay_schedule(0.01, STEPS))
)


def prepared(path, rng):
    """Training, validation and test rows: dequantised, whitened and slightly blurred."""
    lines = path.read_text().replace(";", ",").splitlines()
    table = np.loadtxt(lines, delimiter=",", skiprows=1)[:, :-1]  # The last column is a grade.
    gaps = np.array([np.median(np.diff(np.unique(column))) for column in table.T])
    table = rng.permutation(table + rng.uniform(-gaps, gaps, table.shape))
    white = np.linalg.svd(table - table.mean(0), full_matrices=False)[0] * len(table) ** 0.5
    white += 0.05 * rng.normal(size=white.shape)
    rest = len(white) - len(white) // 10
    return np.split(white.astype(np.float32), [rest - rest // 10, rest])


def plain(train, validation, key):
    """A 3 × 64 network."""

    def logdensity(network, x):
        return network(x) - x @ x / 8

    network = eqx.nn.MLP(train.shape[1], "scalar", 64, 3, jax.nn.silu, key=key)
    options = {"batch_size": 128, "max_steps": 4000, "average": 0.99, "validation": validation}
    return logdensity, js.fit(RULE, logdensity, network, train, key=key, **options).params


def kernels(shape, x):
    """Σᵣ ρᵣ exp(−|φᵣ(x) − φᵣ(z)|²/2σᵣ²) at each centre z, with a network φᵣ for each term."""
    terms, log_shares = [], jax.nn.log_softmax(shape["shares"])
    for r, (network, skip) in enumerate(shape["networks"]):
        here, there = (
            (jnp.vectorize(network, signature="(n)->(m)")(y) + y @ skip)
            / jnp.exp(shape["scales"][r])
            for y in (x, shape["centres"])
        )
        # Expanded, the squared distances are one product, whose other factor all rows share.
        near = there @ here - here @ here / 2 - jnp.sum(there**2, 1) / 2
        terms.append(jnp.exp(log_shares[r] + near))
    return sum(terms)


def kernel_model(params, x):
    shape, alpha = params
    return alpha @ kernels(shape, x) - x @ x / 8


@eqx.filter_jit
def solved(shape, rows):
    """The score is quadratic in α, so with a ridge its minimum is one linear solve."""
    slope = jax.grad(lambda alpha: js.loss(RULE, kernel_model, (shape, alpha), rows))
    grads = jax.vmap(jax.jacfwd(lambda x: kernels(shape, x), 0), out_axes=1)(rows).reshape(
        CENTRES, -1
    )
    curvature = grads @ grads.T / len(rows) + jnp.exp(shape["ridge"]) * jnp.eye(CENTRES)
    return shape, -jnp.linalg.solve(curvature, slope(jnp.zeros(CENTRES)))


@eqx.filter_jit
def step(shape, state, first, second):
    """The kernels learn to make α, solved on some rows, score well on others."""
    grads = eqx.filter_grad(lambda s: js.loss(RULE, kernel_model, solved(s, first), second))(shape)
    updates, state = OPTIMIZER.update(grads, state)
    return eqx.apply_updates(shape, updates), state


def deep_kernel(train, validation, key):
    """Three deep kernels of 30 units on 200 centres, trained in a loop of its own."""

    def features(key):
        own, skip = jr.split(key)
        network = eqx.nn.MLP(train.shape[1], UNITS, UNITS, 2, jax.nn.softplus, key=own)
        return network, jr.normal(skip, (train.shape[1], UNITS)) / UNITS**0.5

    shape = {
        "networks": list(map(features, jr.split(key, 3))),
        "scales": jnp.log(jnp.array([1, 3.3, 10])),
        "shares": jnp.zeros(3),
        "centres": jnp.asarray(train[:CENTRES]),
        "ridge": jnp.log(jnp.float32(0.01)),
    }
    state, scores, tried = OPTIMIZER.init(eqx.filter(shape, eqx.is_array)), [], []
    rng = np.random.default_rng(np.asarray(jr.key_data(key)))
    for check in range(STEPS // 25):
        for _ in range(25):
            shape, state = step(shape, state, *rng.choice(train, (2, 100), replace=False))
        tried.append(solved(shape, train))
        scores.append(js.loss(RULE, kernel_model, tried[-1], validation))
        if check - np.argmin(scores) == PATIENCE:
            break
    return kernel_model, tried[np.argmin(scores)]


def held_out(path, learn, seed):
    train, validation, test = prepared(path, np.random.default_rng(seed))
    began = time.process_time()
    return js.loss(RULE, *learn(train, validation, jr.key(seed)), test), time.process_time() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    print("| Data | Model | Held-out score | CPU seconds |\n| --- | --- | --- | --- |")
    for path in given.files:
        for learn in plain, deep_kernel:
            scores, seconds = np.array([held_out(path, learn, s) for s in range(given.seeds)]).T
            spread = f"{scores.mean():.1f} ± {scores.std(ddof=1):.1f}"
            print(
                f"| {path.stem} | {learn.__name__} | {spread} | {seconds.mean():.0f} |", flush=True
            )
