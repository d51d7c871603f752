"""Time `fit` on a Gaussian graphical model: 100 variables, 5,050 parameters and 1,000 rows.

Its peer is the closed form, the inverse of the second moments, which also gives the error.
"""

import time

import jax.numpy as jnp
import numpy as np

import jaxscore as js

SIZE, ROWS = 100, 1000
UPPER = np.triu_indices(SIZE)


def logdensity(triangle, x):
    upper = jnp.zeros((SIZE, SIZE)).at[UPPER].set(triangle)
    return -x @ (upper + jnp.triu(upper, 1).T) @ x / 2


rng = np.random.default_rng(0)
precision = np.eye(SIZE) + 0.3 * (np.eye(SIZE, k=1) + np.eye(SIZE, k=-1))
for label in ("first fit, compiling included", "second fit, on new data"):
    data = rng.multivariate_normal(np.zeros(SIZE), np.linalg.inv(precision), ROWS)
    began = time.perf_counter()
    result = js.fit(js.Hyvarinen(), logdensity, np.eye(SIZE)[UPPER], data)
    seconds = time.perf_counter() - began
    error = np.abs(result.estimate - np.linalg.inv(data.T @ data / ROWS)[UPPER]).max()
    print(f"{label}: {seconds:.2f} s, largest error {error:.0e}")
