"""Densities whose normalisers are known, each with guide rows, for `sampling.py` and the tests."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.special

import jaxscore as js


class Law(NamedTuple):
    logdensity: Callable
    params: object
    guide: object
    domain: object
    log_z: float


def many_wells(rng, pairs=16):
    """The guide has each well equally often, where the model has 84% in the deeper one."""

    def logdensity(_, x):
        a, b = x[::2], x[1::2]
        return jnp.sum(-(a**4) + 6 * a**2 + a / 2 - b**2 / 2)

    guide = rng.normal(size=(1000, 2 * pairs))
    guide[:, ::2] = rng.choice([-1.7, 1.7], (1000, pairs)) + 0.2 * guide[:, ::2]
    well = scipy.integrate.quad(lambda a: math.exp(-(a**4) + 6 * a**2 + a / 2), -6, 6)[0]
    return Law(logdensity, None, guide, None, pairs * math.log(well * math.sqrt(2 * math.pi)))


def gaussian(rng, size=50):
    """Rotated, with a condition number of 10⁶."""
    axes, scales = np.linalg.qr(rng.normal(size=(size, size)))[0], np.geomspace(0.01, 10, size)
    guide = rng.normal(size=(500, size)) * scales @ axes.T
    log_z = np.log(scales).sum() + size / 2 * math.log(2 * math.pi)
    return Law(lambda root, x: -jnp.sum((x @ root) ** 2) / 2, axes / scales, guide, None, log_z)


def ising(rng, side=16, coupling=0.44):
    """Periodic, by Kaufman's formula. The guide is random spins."""

    def logdensity(coupling, x):
        return coupling * jnp.sum(x * (jnp.roll(x, 1, 0) + jnp.roll(x, 1, 1)))

    double = 2 * coupling
    cosines = np.cos(np.pi * np.arange(2 * side) / side)
    gammas = np.arccosh(np.cosh(double) / np.tanh(double) - cosines)
    gammas[0] = double + np.log(np.tanh(coupling))
    terms = [np.prod(2 * f(side * gammas[k::2] / 2)) for f in (np.cosh, np.sinh) for k in (0, 1)]
    log_z = math.log(sum(terms) / 2) + side**2 / 2 * math.log(2 * math.sinh(double))
    guide = rng.choice([-1, 1], (500, side, side))
    return Law(logdensity, coupling, guide, js.Finite((-1, 1)), log_z)


def boltzmann(rng, visible=100, hidden=20):
    """Restricted, with the hidden units summed out. log Z lists those instead."""
    weights = 0.5 * rng.normal(size=(visible, hidden))
    fields, biases = -weights.sum(1) / 2, 0.5 * rng.normal(size=hidden) - weights.sum(0) / 2
    logs = []
    for numbers in np.array_split(np.arange(2**hidden), 64):
        units = (numbers[:, None] >> np.arange(hidden)) & 1
        logs.append(units @ biases + np.logaddexp(0, fields + units @ weights.T).sum(1))
    guide = rng.integers(2, size=(1000, visible))
    for _ in range(100):
        units = rng.random((1000, hidden)) < scipy.special.expit(biases + guide @ weights)
        guide = 1 * (rng.random(guide.shape) < scipy.special.expit(fields + units @ weights.T))

    def logdensity(p, x):
        return x @ p[0] + jnp.sum(jax.nn.softplus(p[1] + x @ p[2]))

    log_z = scipy.special.logsumexp(np.concatenate(logs))
    return Law(logdensity, (fields, biases, weights), guide, js.Finite((0, 1)), log_z)


def sphere(rng, size=3, kappa=20.0):
    """Von Mises and Fisher's law."""
    guide = rng.normal(size=(300, size)) + math.sqrt(kappa) * np.eye(size)[0]
    guide /= np.linalg.norm(guide, axis=1, keepdims=True)
    order = size / 2 - 1
    log_z = math.log(scipy.special.ive(order, kappa) * (2 * math.pi) ** (size / 2) / kappa**order)
    return Law(lambda kappa, x: kappa * x[0], kappa, guide, js.Sphere(), log_z + kappa)


def simplex(rng, size=10):
    """Dirichlet's law, with a pole at some faces."""
    alphas = np.geomspace(0.3, 8, size)
    log_z = scipy.special.gammaln(alphas).sum() - math.lgamma(alphas.sum())
    guide = rng.dirichlet(alphas, 300)
    return Law(lambda alphas, x: (alphas - 1) @ jnp.log(x), alphas, guide, js.Simplex(), log_z)


def ball(rng, size=2):
    """A linear ℓ, whose mass piles up at the edge."""
    guide = rng.normal(size=(300, size))
    guide *= rng.random((300, 1)) ** (1 / size) / np.linalg.norm(guide, axis=1, keepdims=True)
    log_z = math.log(scipy.special.iv(size / 2, 3) * (2 * math.pi / 3) ** (size / 2))
    return Law(lambda slope, x: slope * x[0], 3.0, guide, js.Region(lambda x: 1 - x @ x), log_z)


MASSES, WIDTHS = np.array([0.1, 0.3, 0.6]), np.array([0.3, 1.0, 0.6])


def modes(rng, size=10):
    """Three, of unlike widths. The guide has them in the proportions 80 : 18 : 2."""
    centres = np.outer([-8.0, 0.0, 8.0], np.ones(size))

    def logdensity(centres, x):
        squares = jnp.sum((x - centres) ** 2, 1) / WIDTHS**2
        return jax.nn.logsumexp(np.log(MASSES / WIDTHS**size) - squares / 2)

    labels = np.repeat([0, 1, 2], [400, 90, 10])
    guide = centres[labels] + WIDTHS[labels, None] * rng.normal(size=(500, size))
    return Law(logdensity, centres, guide, None, size / 2 * math.log(2 * math.pi))


def mixed(rng, size=2):
    """Counts, rates, angles and a label that moves the counts' means."""

    def logdensity(_, x):
        counts = x["count"] * jnp.log(2.0 + 20 * x["label"]) - 20 * x["label"]
        counts -= jax.scipy.special.gammaln(x["count"] + 1.0)
        rest = 2 * jnp.log(x["rate"]) - x["rate"] + 2 * jnp.cos(x["angle"] - x["rate"])
        return jnp.sum(counts + rest) + x["label"]

    label, shape = rng.integers(2, size=400), (400, size)
    guide = {"label": label, "count": rng.poisson(2 + 20 * label[:, None], shape)}
    guide |= {"rate": rng.gamma(3, size=shape), "angle": rng.uniform(-np.pi, np.pi, shape)}
    domain = {"label": js.Finite((0, 1)), "count": js.Naturals()}
    domain |= {"rate": js.Positive(), "angle": js.Circle()}
    each = 2 + math.log(2 * 2 * math.pi * scipy.special.i0(2))
    return Law(logdensity, None, guide, domain, size * each + math.log(1 + math.e))
