"""Fits that the first release stopped part of the way, and saved as `saved/NAME-1.npz`."""

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import jaxscore as js

ROWS = np.random.default_rng(0).normal(2.0, 1.0, 40)


def location(mean, x):
    return -((x - jnp.sinh(mean)) ** 2) / 2


def with_state(variables, x):
    return location(variables["params"]["mean"] + variables["batch_stats"]["mean"], x)


VARIABLES = {"params": {"mean": 0.0}, "batch_stats": {"mean": 0.5}}


def minibatches(**options):
    options |= {"optimizer": optax.adam(0.05), "batch_size": 8, "max_steps": 30, "average": 0.5}
    options |= {"validation": 0.2, "key": jr.key(1), "penalty": lambda mean: mean**2 / 100}
    return js.fit(js.Denoising(0.5), location, 0.0, ROWS, **options)


def loader(**options):
    options |= {"optimizer": optax.sgd(0.05), "max_steps": 30}
    return js.fit(js.Hyvarinen(), location, 0.0, (ROWS for _ in range(30)), **options)


def trained_state(**options):
    """The release's predecessors trained `batch_stats` too."""
    options |= {"optimizer": optax.sgd(0.05), "max_steps": 300, "covariance": False}
    return js.fit(js.Hyvarinen(), with_state, VARIABLES, ROWS, check=False, **options)


def solved_state(**options):
    return js.fit(js.Hyvarinen(), with_state, VARIABLES, ROWS, check=False, **options)
