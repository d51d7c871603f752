"""Concave, 1-homogeneous entropies, and the scores that they give, written out in NumPy."""

import itertools

import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax, softmax


def shannon(a):
    return -jnp.sum(a * jnp.log(a / a.sum()))


def brier(a):
    return a.sum() - a @ a / a.sum()


def spherical(a):
    return -jnp.linalg.norm(a)


# Each takes log-weights, and gives the score of every outcome.
def log_scores(logs):
    return -log_softmax(logs)


def brier_scores(logs):
    return np.sum((np.eye(len(logs)) - softmax(logs)) ** 2, 1)


def spherical_scores(logs):
    return -np.sqrt(softmax(2 * logs))


def half_brier_scores(logs):
    return brier_scores(logs) / 2


def space(states, sites):
    return np.array(list(itertools.product(states, repeat=sites)))


def sitewise_by_definition(scores, logdensity, states, x):
    """Set each site to each state in turn, and add up the sites' scores."""
    total, x = 0.0, np.asarray(x, float)
    for site in np.ndindex(x.shape):
        points = np.repeat(x[None], len(states), 0)
        points[(slice(None), *site)] = states
        logs = np.array([logdensity(point) for point in points], float)
        total += scores(logs)[list(states).index(x[site])]
    return total
