"""A fit for each way of ending. The first release saved each one as `saved/NAME-1.npz`."""

import jax.numpy as jnp
import numpy as np
import optax

import jaxscore as js

# The mean is e^θ. From 1 it heads for the rows' mean, 3, and so passes a held-out row at 2.
DESCENT = {"optimizer": optax.sgd(0.01), "max_steps": 100}
ENDINGS = {
    "solved": ({}, "CONVERGED"),
    "solved-validated": ({"params": np.log(3), "validation": [2.0]}, "CONVERGED"),
    "solved-past-best": ({"validation": [2.5]}, "STOPPED"),
    "out-of-steps": ({"max_steps": 1}, "FAILED"),
    "trained": (DESCENT, "MAX_STEPS"),
    "trained-past-best": (DESCENT | {"validation": [2.0], "max_steps": 38}, "MAX_STEPS"),
    "trained-stopped": (DESCENT | {"validation": [2.0]}, "STOPPED"),
    "diverged": ({"optimizer": optax.sgd(1e3), "max_steps": 9}, "FAILED"),
}


def fit(params=0.0, **options):
    def logdensity(log_mean, x):
        return -((x - jnp.exp(log_mean)) ** 2) / 2

    options |= {"check": False, "throw": False, "covariance": False}
    return js.fit(js.Hyvarinen(), logdensity, params, [1.0, 2.0, 3.0, 6.0], **options)
