"""Time `fit_path` on a truncated Gaussian graphical model: 100 variables, 1,000 rows, 50 strengths.

jaxscore sees only the log-density. Its peer is written for this one model: NumPy on the sufficient
statistics, with accelerated proximal gradients, warm starts and the same tolerance.
"""

import time

import jax.numpy as jnp
import numpy as np
import scipy.special

import jaxscore as js

SIZE, ROWS, CAP = 100, 1000, 3.0
UPPER, OFF_DIAGONAL = np.triu_indices(SIZE), 1 - np.eye(SIZE)
STRENGTHS = np.geomspace(0.18, 0.009, 50)


def draw(rng, rows=ROWS):
    """Gibbs chains for exp(−xᵀKx/2) on the positive orthant, where K is banded."""
    bands = np.abs(np.subtract.outer(range(SIZE), range(SIZE)))
    coupling, data = 0.3 * (bands == 1) + 0.15 * (bands == 2), np.ones((rows, SIZE))
    for column in np.tile(range(SIZE), 60):
        mean = -data @ coupling[column]
        tail = (1 - rng.uniform(size=rows)) * scipy.special.ndtr(mean)
        data[:, column] = mean - scipy.special.ndtri(tail)
    return data


def logdensity(triangle, x):
    upper = jnp.zeros((SIZE, SIZE)).at[UPPER].set(triangle)
    return -x @ (upper + jnp.triu(upper, 1).T) @ x / 2


def general(data):
    rule = js.Hyvarinen(js.Positive(), weight=lambda x: jnp.minimum(x, CAP))
    start, penalized = np.eye(SIZE)[UPPER], 2 * OFF_DIAGONAL[UPPER]
    path = js.fit_path(
        rule, logdensity, start, data, penalized=penalized, strengths=STRENGTHS, progress=False
    )
    return path.objective


def specialised(data):
    """The score is Σⱼ kⱼᵀΓⱼkⱼ/2 − bⱼᵀkⱼ over the rows kⱼ of K."""
    weights = np.minimum(data, CAP)
    grams = np.stack([data.T * column @ data for column in weights.T]) / len(data)
    linear = (data < CAP).T @ data / len(data) + np.diag(weights.mean(0))
    rate = 1 / np.linalg.eigvalsh(grams).max()

    def gradient(precision):
        rows = (grams @ precision[:, :, None])[:, :, 0] - linear
        return (rows + rows.T) / 2

    precision, objectives = np.diag(np.diag(linear) / np.einsum("jjj->j", grams)), []
    for strength in STRENGTHS:
        ahead, age, cut = precision, 0, rate * strength * OFF_DIAGONAL
        while True:
            moved = ahead - rate * gradient(ahead)
            earlier, precision = precision, moved - np.clip(moved, -cut, cut)
            if np.abs(precision - ahead).max() <= 1e-6 * rate * strength:
                break
            age = 0 if np.vdot(ahead - precision, precision - earlier) > 0 else age + 1
            ahead = precision + age / (age + 3) * (precision - earlier)
        penalty = strength * np.vdot(OFF_DIAGONAL, np.abs(precision))
        objectives.append(np.vdot(gradient(precision) - linear, precision) / 2 + penalty)
    return np.array(objectives)


def timed(solver, data):
    wall, cpu = time.perf_counter(), time.process_time()
    return solver(data), time.perf_counter() - wall, time.process_time() - cpu


rng = np.random.default_rng(0)
RUNS = {"first path, compiling included": ROWS, "second path, on new data": ROWS}
for label, rows in (RUNS | {"a path on ten times the rows": 10 * ROWS}).items():
    data = draw(rng, rows)
    ours, wall, cpu = timed(general, data)
    theirs, peer_wall, peer_cpu = timed(specialised, data)
    np.testing.assert_allclose(ours, theirs, rtol=1e-9)
    print(
        f"{label}: {wall:.2f} s ({cpu:.2f} CPU); the peer {peer_wall:.2f} s ({peer_cpu:.2f} CPU), "
        f"or {peer_wall / wall:.2f} times as long"
    )
