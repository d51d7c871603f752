"""Sound and faulty fits for `checks.py`. Each case fits a fresh sample from a random generator."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxscore as js

PLAIN, POSITIVE = js.Hyvarinen(), js.Hyvarinen(js.Positive())
SPINS, DISC = js.PseudoLikelihood((-1, 1)), js.Region(lambda x: 1 - x @ x)


def normal(p, x):
    return jnp.sum(p[0] * x - p[1] * x**2 / 2)


def gamma(p, x):
    return (p[0] - 1) * jnp.log(x) - p[1] * x


def lognormal(p, x):
    return (p[0] - 1) * jnp.log(x) - p[1] * jnp.log(x) ** 2 / 2


def student(p, x):
    return -2 * jnp.log1p(((x - p[0]) / jnp.exp(p[1])) ** 2 / 3)


def linear(p, y, z):
    return -((y - z @ p) ** 2) / 2


def von_mises(p, x):
    return p[0] * jnp.cos(x) + p[1] * jnp.sin(x)


def within(test):
    return lambda p, x: jnp.where(test(x), normal(p, x), -jnp.inf)


def fit(model, data, rule=PLAIN, start=(1.0, 1.0), **options):
    return js.fit(rule, model, np.array(start), data, **options)


def fit_columns(data, rule=PLAIN):
    return fit(normal, data, rule, np.ones((2, data.shape[1])))


def train(rng, data, activation=jax.nn.silu, steps=3):
    key = jax.random.key(rng.integers(2**31))
    network = eqx.nn.MLP(data.shape[1], "scalar", 16, 2, activation, key=key)
    options = {"optimizer": optax.adam(1e-2), "max_steps": steps}
    return js.fit(PLAIN, lambda network, x: network(x) - x @ x / 2, network, data, **options)


def with_zeros(rng):
    return rng.normal(size=(500, 1)) * (rng.random((500, 1)) > 0.2)


def kept(rng, test, rows):
    """Normal points in the plane that pass a test."""
    cloud = rng.normal([0.5, 0.3], 0.7, (40 * rows, 2))
    return cloud[test(cloud.T)][:rows]


def disc(rng, rows):
    return kept(rng, lambda x: (x**2).sum(0) < 1, rows)


def directions(rng, rows=300):
    cloud = rng.normal([1.0, 0, 0], 1, (rows, 3))
    return cloud / np.linalg.norm(cloud, axis=1, keepdims=True)


def skewed(rng, rows=1000):
    """Five correlated columns with no edge."""
    return (rng.gamma(4, size=(rows, 5)) + rng.normal(size=(rows, 5)) / 3) @ rng.normal(size=(5, 5))


def ring(rng, rows):
    angles = rng.uniform(0, 2 * np.pi, rows)
    return 2 * np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.1, (rows, 2))


def regression(rng, rows, column=None, **options):
    column = rng.normal(size=rows) if column is None else column
    return fit(linear, rng.normal(size=rows), covariates=np.c_[np.ones(rows), column], **options)


def complex_mean(p, x):
    return normal([p[1].imag, p[0]], x)


def sinc(p, x):
    return normal(p, x) + jnp.where(x == 0, 1, jnp.sin(x) / jnp.where(x == 0, 1, x))


def constant_column(rng):
    def model(p, x):
        return -jnp.exp(p[1]) @ (x - p[0]) ** 2 / 2

    return fit(model, np.c_[rng.normal(size=99), np.ones(99)], start=np.zeros((2, 2)))


def far_student(rng):
    options = {"optimizer": optax.adam(0.03), "max_steps": 1000}
    return fit(student, rng.standard_t(3, 500) + 100, start=(0.0, 0.0), **options)


def descend(rng, optimizer, **options):
    return fit(normal, rng.normal(size=200), optimizer=optimizer, max_steps=90, **options)


def with_weights(rng, reorder):
    frame = pd.DataFrame(rng.random((99, 2)), rng.permutation(99), ["x", "w"])
    return fit(normal, np.log(frame.x / (1 - frame.x)), weights=reorder(frame.w))


def pair(coupling, x):
    return coupling[0] * x[0] * x[1] + coupling[1] * x[0]


SOUND = {
    "normal, 30 rows": lambda r: fit(normal, r.normal(size=30)),
    "normal, 5,000 rows": lambda r: fit(normal, r.normal(3, 2, 5000)),
    "rounded normal": lambda r: fit(normal, r.normal(0, 3, 500).round()),
    "rounded Student": lambda r: fit(student, r.standard_t(3, 500).round(), start=(0.0, 0.0)),
    "ratings from 0 to 4": lambda r: fit_columns(r.binomial(4, 0.3, (500, 3))),
    "network, one decimal": lambda r: train(r, r.normal(size=(2000, 2)).round(1), steps=100),
    "skewed columns": lambda r: fit_columns(skewed(r)),
    "noisy ring": lambda r: fit_columns(ring(r, 1000)),
    "lognormal": lambda r: fit(lognormal, r.lognormal(size=300)),
    "gamma, shape 5": lambda r: fit(gamma, r.gamma(5, size=500)),
    "positive exponential": lambda r: fit(gamma, r.exponential(size=500), POSITIVE),
    "positive lognormals": lambda r: fit_columns(r.lognormal(0, 0.5, (1000, 2)), POSITIVE),
    "Student": lambda r: fit(student, r.standard_t(3, 500), start=(0.0, 0.0)),
    "distant truncation": lambda r: fit(within(lambda x: x > -5), r.normal(size=500)),
    "disc in its region": lambda r: fit_columns(disc(r, 1000), js.Hyvarinen(DISC)),
    "angles": lambda r: fit(von_mises, r.vonmises(1, 0.5, 500), js.Hyvarinen(js.Circle())),
    "directions": lambda r: fit(jnp.dot, directions(r), js.Hyvarinen(js.Sphere()), np.ones(3)),
    "spins": lambda r: fit(pair, r.choice([-1, 1], (200, 2)), SPINS),
    "regression": lambda r: regression(r, 50),
    "30 clusters": lambda r: regression(r, 300, clusters=np.arange(300) // 10),
    "10 lags": lambda r: regression(r, 300, lags=10),
    "uneven weights": lambda r: regression(r, 300, weights=r.exponential(size=300)),
    "a shuffled frame": lambda r: with_weights(r, lambda column: column),
    "a tuple of rows": lambda r: fit(normal, tuple(r.normal(size=(99, 2)))),
    "Adam on minibatches": lambda r: descend(
        r, optax.adam(0.02), batch_size=20, key=jax.random.key(r.integers(99)), covariance=False
    ),
    "smooth network": lambda r: train(r, r.normal(size=(500, 2)), jax.nn.softplus, 100),
}

# The words by which a check's message is known, and its faulty cases.
CHECKS = {
    "kinks": (
        "not smooth enough",
        {
            "ELU network": lambda r: train(r, r.normal(size=(200, 2)), jax.nn.elu),
            "Huber": lambda r: fit(lambda p, x: -optax.huber_loss(x - p).sum(), r.normal(size=200)),
        },
    ),
    "indices": (
        "reads index|broadcasts it",
        {"x[2] of 2": lambda r: fit(lambda p, x: normal(p, x[2]), r.normal(size=(99, 2)))},
    ),
    "periodicity": (
        "not periodic",
        {"degrees": lambda r: fit(von_mises, r.vonmises(1, 2, 99), js.Hyvarinen(js.Circle(360)))},
    ),
    "stated edges": (
        "support has an edge",
        {
            "gamma of shape 1.5, 1,000 rows": lambda r: fit(gamma, r.gamma(1.5, size=1000)),
            "normal within ±1, 60 rows": lambda r: fit(
                within(lambda x: abs(x) < 1), (x := r.normal(size=200))[abs(x) < 1][:60]
            ),
            "half-plane, 60 rows": lambda r: fit(
                within(lambda x: x.sum() > 0.5), kept(r, lambda x: x.sum(0) > 0.5, 60)
            ),
        },
    ),
    "one sign": (
        "pile up at an edge",
        {
            "half-normal, 200 rows": lambda r: fit(normal, abs(r.normal(size=200))),
            "exponential, 100 rows": lambda r: fit(normal, r.exponential(size=100)),
        },
    ),
    "labels": (
        "are discrete",
        {"a binary column": lambda r: fit_columns(np.c_[r.normal(size=99), r.random(99) < 0.3])},
    ),
    "surfaces": ("All the points", {"unit vectors": lambda r: fit_columns(directions(r).round(2))}),
    "ties": (
        "many ties",
        {
            "whole numbers": lambda r: train(r, r.normal(size=(500, 2)).round(), steps=500),
            "a fifth zeros": lambda r: train(r, with_zeros(r), steps=500),
        },
    ),
    "overfitting": (
        "running away",
        {"a network on 30 rows": lambda r: train(r, r.normal(size=(30, 1)), steps=1500)},
    ),
    "flatness": (
        "flat density|far from the data",
        {"Student by Adam, start 100 away": far_student},
    ),
    "collapse": (
        "collapsed to a spike",
        {
            "Student, start on two outliers": lambda r: fit(
                student, np.append(r.standard_t(3, 498), [20, 20.01]), start=(20, -4.0)
            )
        },
    ),
    "tails": (
        "grows in its tails",
        {
            "quartic, logistic data": lambda r: fit(
                lambda p, x: p[0] * x**2 + p[1] * x**4, r.logistic(size=1000)
            )
        },
    ),
    "undetermined": (
        "do not determine",
        {"a constant covariate": lambda r: regression(r, 50, np.ones(50))},
    ),
    "infinite": (
        "no finite estimate",
        {"spins that agree": lambda r: fit(pair, r.choice([-1, 1], (200, 1)).repeat(2, 1), SPINS)},
    ),
    "unestimated": (
        "is not estimated|are not estimated",
        {"a complex mean": lambda r: js.fit(PLAIN, complex_mean, (1.0, 1j), r.normal(size=50))},
    ),
    "indexes": (
        "different pandas indexes",
        {"sorted weights": lambda r: with_weights(r, pd.Series.sort_values)},
    ),
    "tuples": (
        "long arrays",
        {"two columns": lambda r: fit(normal, tuple(r.normal(size=(2, 99))))},
    ),
    "groups": (
        "fall into groups",
        {
            "a network on two modes": lambda r: train(
                r, r.normal(size=(500, 1)) + r.choice([-5, 5], (500, 1)), steps=100
            )
        },
    ),
    "single points": (
        "derivatives are wrong at",
        {"sin(x)/x at 0": lambda r: fit(sinc, np.append(r.normal(size=99), 0.0))},
    ),
    "few terms": (
        "too few independent",
        {
            "a dummy of 3 rows": lambda r: regression(r, 300, np.arange(300) < 3),
            "4 clusters": lambda r: regression(r, 300, clusters=np.arange(300) % 4),
        },
    ),
    "constant columns": ("are constant", {"one of two": constant_column}),
    "bad runs": (
        "worse than it began|least possible loss",
        {
            "ascent": lambda r: descend(r, optax.scale_by_adam()),
            "Polyak steps": lambda r: descend(r, optax.polyak_sgd()),
        },
    ),
    "rounding": (
        "float32",
        {"10⁶ ± 1": lambda r: fit(normal, np.float32(r.normal(1e6, 1, 500)), throw=False)},
    ),
}
