"""Time `prequential` per step, in float32, with compilation left out.

The peers are plain NumPy loops, which also check the totals.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxscore as js
import jaxscore.sequential as seq


def timed(function, repeats=3):
    """The result, and the least CPU seconds of several calls after the first."""
    seconds = []
    for _ in range(repeats + 1):
        began = time.process_time()
        result = jax.block_until_ready(function())
        seconds.append(time.process_time() - began)
    return result, min(seconds[1:])


def numpy_snml(data, k, order):
    counts, context, total = np.zeros((k**order, k)), 0, 0.0
    for t, x in enumerate(data):
        if t >= order:
            weights = counts[context] + 1
            total -= np.log(weights[x] / weights.sum())
            counts[context, x] += 1
        context = (context * k + x) % k**order
    return total


def against_numpy(label, family, data, k, order):
    predictor, sample = seq.SNML(family), data[:50_000]
    _, ours = timed(lambda: seq.prequential(predictor, data).total)
    expected, theirs = timed(lambda: numpy_snml(sample, k, order))
    np.testing.assert_allclose(seq.prequential(predictor, sample).total, expected, rtol=1e-5)
    step, peer = ours / len(data), theirs / len(sample)
    print(f"{label:44} {step * 1e6:9.3f} µs  {peer / step:4.0f}x NumPy, {ours:.2f} s in all")


def alone(label, predictor, data, covariates=None, rule=js.log_score):
    run = jax.jit(
        lambda data, rows: seq.prequential(predictor, data, covariates=rows, start=50, rule=rule)
    )
    total, seconds = timed(lambda: run(data, covariates).total)
    assert np.isfinite(total)
    print(f"{label:44} {seconds / len(data) * 1e6:9.3f} µs")


def working_bytes(predictor, steps):
    """What a run needs beyond its data and its result: a second copy of the losses."""
    run = jax.jit(lambda data: seq.prequential(predictor, data))
    return run.lower(np.zeros(steps)).compile().memory_analysis().temp_size_in_bytes


def graphical(triangle, x):
    return -x @ jnp.zeros((20, 20)).at[np.triu_indices(20)].set(triangle) @ x


def ising(triangle, x):
    return x @ jnp.zeros((10, 10)).at[np.triu_indices(10, 1)].set(triangle) @ x


def gaussian(params, x):
    return -((x - params[0]) ** 2) / (2 * jnp.exp(params[1]))


rng = np.random.default_rng(0)
symbols, text = rng.integers(16, size=2_000_000), rng.integers(256, size=2**20)
against_numpy("SNML, Categorical(16)", seq.Categorical(16), symbols, 16, 0)
against_numpy("SNML, Markov(256), a megabyte", seq.Markov(256), text, 256, 1)
against_numpy("SNML, Markov(256, order=2), a megabyte", seq.Markov(256, order=2), text, 256, 2)

reals, counts = rng.normal(size=200_000), rng.poisson(3, 200_000)
rows = rng.normal(size=(20_000, 10))
alone("JointSNML, Normal()", seq.JointSNML(seq.Normal()), reals)
alone("Averaged, Poisson()", seq.Averaged(seq.Poisson()), counts)
alone("JointSNML, Poisson()", seq.JointSNML(seq.Poisson()), counts[:5000])
alone(
    "Bayes, Poisson(), by integration",
    seq.Bayes(seq.Poisson(), log_prior=jnp.negative),
    counts[:500],
)
alone(
    "JointSNML, LinearRegression(10)", seq.JointSNML(seq.LinearRegression(10)), reals[:20_000], rows
)
logistic = seq.SNML(seq.LogisticRegression(10, capacity=500))
alone("SNML, LogisticRegression(10, capacity=500)", logistic, reals[:500] > 0, rows[:500])
custom = seq.Custom(gaussian, jnp.zeros(2), js.Quadrature.interval(-8, 8, 200), count=100)
alone("Flattened, Custom, 2 parameters, 200 nodes", seq.Flattened(custom), reals[:2000])
alone("SNML, Custom, 2 parameters, 200 nodes", seq.SNML(custom), reals[:2000])

switching = seq.Switching(seq.Bayes(seq.Poisson()), hazard=0.001, capacity=100)
rates = np.repeat(rng.gamma(4, size=1000), 1000)
alone("Switching, Poisson(), a million steps", switching, rng.poisson(rates))
print("  working bytes for 10³ and 10⁶ steps:", *(working_bytes(switching, 10**n) for n in (3, 6)))
for label, rule, model, size, data in [
    ("graphical", js.Hyvarinen(), graphical, 210, rng.normal(size=(5000, 20))),
    ("Ising", js.PseudoLikelihood((-1, 1)), ising, 45, rng.choice([-1, 1], (5000, 10))),
]:
    predictor = seq.MinimumScore(rule, model, jnp.zeros(size))
    for steps in 500, 5000:
        alone(f"MinimumScore, {label}, {steps} steps", predictor, data[:steps], rule=rule)
