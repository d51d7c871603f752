"""True models on each kind of domain, and dependent rows, for the size of `goodness_of_fit`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
import scipy.special
import scipy.stats

import jaxscore as js


class Model(NamedTuple):
    """`draw(rng, rows)` gives the data, and then any covariates."""

    rule: object
    logdensity: Callable
    params: list
    draw: Callable


def gaussian(size):
    def logdensity(p, x):
        return p[:size] @ x - x @ js.symmetric(p[size:]) @ x / 2

    truth = [*np.zeros(size), *np.eye(size)[np.triu_indices(size)]]
    return Model(js.Hyvarinen(), logdensity, truth, lambda rng, n: [rng.normal(size=(n, size))])


def two_modes(size, share=0.5):
    """The model gives them equal weights, and the rows give the first this `share`."""

    def draw(rng, rows):
        sides = np.where(rng.random(rows) < share, -5, 5)
        return [rng.normal(size=(rows, size)) + np.outer(sides, np.eye(size)[0])]

    def logdensity(p, x):
        return jnp.logaddexp(p[0] * x[0], -p[0] * x[0]) - x @ x / 2

    return Model(js.Hyvarinen(), logdensity, [5], draw)


def on_a_disc(rng, rows):
    points = rng.normal([0.3, 0], 0.5, (3 * rows, 2))
    return [points[np.sum(points**2, 1) < 1][:rows]]


def on_a_sphere(rng, rows):
    return [scipy.stats.vonmises_fisher([0, 0, 1], 4).rvs(rows, random_state=rng)]


def chain_of_spins(rng, rows):
    keeps = rng.random((rows, 8)) < np.append(0.5, np.full(7, scipy.special.expit(0.8)))
    return [np.cumprod(np.where(keeps, 1, -1), 1)]


def label_and_size(rng, rows):
    label = rng.integers(2, size=rows)
    return [{"label": label, "size": rng.normal(size=rows) + label}]


def regression(rng, rows):
    z = rng.normal(size=rows)
    return [z + rng.normal(size=rows), z]


MODELS = {
    "normal, 1 column": gaussian(1),
    "normal, 5 columns": gaussian(5),
    "gamma, `Positive`": Model(
        js.Hyvarinen(js.Positive()),
        lambda p, x: p[0] * jnp.log(x) - p[1] * x,
        [2, 1],
        lambda rng, n: [rng.gamma(3, size=n)],
    ),
    "beta, `Interval`": Model(
        js.Hyvarinen(js.Interval(0, 1)),
        lambda p, x: p[0] * jnp.log(x) + p[1] * jnp.log1p(-x),
        [1, 2],
        lambda rng, n: [rng.beta(2, 3, n)],
    ),
    "normal on a disc, `Region`": Model(
        js.Hyvarinen(js.Region(lambda x: 1 - x @ x)),
        lambda p, x: p[:2] @ x - p[2] * x @ x,
        [1.2, 0, 2],
        on_a_disc,
    ),
    "von Mises, `Circle`": Model(
        js.Hyvarinen(js.Circle()),
        lambda p, x: p[0] * jnp.cos(x) + p[1] * jnp.sin(x),
        [2, 0],
        lambda rng, n: [rng.vonmises(0, 2, n)],
    ),
    "von Mises–Fisher, `Sphere`": Model(
        js.Hyvarinen(js.Sphere()), lambda p, x: p @ x, [0, 0, 4], on_a_sphere
    ),
    "Dirichlet, `Simplex`": Model(
        js.Hyvarinen(js.Simplex()),
        lambda p, x: p @ jnp.log(x),
        [1, 2, 3],
        lambda rng, n: [rng.dirichlet([2, 3, 4], n)],
    ),
    "8 spins, `PseudoLikelihood`": Model(
        js.PseudoLikelihood((-1, 1)),
        lambda p, x: p[0] * x[1:] @ x[:-1] + p[1] * x.sum(),
        [0.4, 0],
        chain_of_spins,
    ),
    "Poisson, `Counts`": Model(
        js.Counts(a=2, m=2),
        lambda p, x: p[0] * x - jax.scipy.special.gammaln(x + 1),
        [1.4],
        lambda rng, n: [rng.poisson(np.exp(1.4), n)],
    ),
    "a label and a size, `Product`": Model(
        js.Product({"label": js.PseudoLikelihood((0, 1)), "size": js.Hyvarinen()}),
        lambda p, x: x["label"] * (p[0] + p[1] * x["size"]) - p[2] * x["size"] ** 2,
        [-0.5, 1, 0.5],
        label_and_size,
    ),
    "regression, with covariates": Model(
        js.Hyvarinen(), lambda p, x, z: (p[0] + p[1] * z) * x - p[2] * x**2, [0, 1, 0.5], regression
    ),
}


# Each of these gives rows for a standard normal model, and the keywords that describe them.
def in_clusters(rng, rows):
    labels = rng.permutation(np.arange(rows) // 6)
    shared = rng.normal(size=rows)[labels]
    return 0.9 * shared + 0.19**0.5 * rng.normal(size=rows), {"clusters": labels}


def autoregressive(rng, rows):
    series = scipy.signal.lfilter([0.19**0.5], [1, -0.9], rng.normal(size=rows + 100))
    return series[100:], {"lags": 15}


def oversampled(rng, rows):
    """A positive row is kept three times as often as a negative one."""
    x = np.abs(rng.normal(size=rows)) * np.where(rng.random(rows) < 0.75, 1, -1)
    return x, {"weights": np.where(x > 0, 1, 3)}


DEPENDENT = {
    "clusters of 6, correlation 0.81": in_clusters,
    "a series with autocorrelation 0.9, `lags=15`": autoregressive,
    "one half oversampled threefold, with `weights`": oversampled,
}
