"""How often `fit`'s 95% intervals hold the truth, and how often its 5% tests reject it.

    python benchmarks/coverage_of_intervals.py [CASE ...] [--fits 1000] [--covariance auto]

Prints a Markdown table. It fails if a parameter's coverage is below 92%, or a test's size above 8%.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats

import jaxscore as js

SPINS = np.array(list(itertools.product((-1, 1), repeat=3)))
BONDS = np.diag([1.0, 0], 1), np.diag([0, 1.0], 1)
BLACK = np.add.outer(range(12), range(12)) % 2 == 0
SHIFT = np.roll(np.eye(100), 1, 0)


class Case(NamedTuple):
    """`draw(rng, truth)` gives the arguments of `fit`. The test is of the `tested` true values."""

    rule: Callable
    logdensity: Callable
    truth: list[float]
    draw: Callable
    tested: slice = slice(None)


def regression(rows, clusters=None):
    """With clusters, a shared part has a fifth of the variance of the noise and of each column."""

    def draw(rng, truth):
        table, labels = rng.normal(size=(rows, 21)), clusters and np.arange(rows) % clusters
        if clusters:
            table += rng.normal(size=(clusters, 21))[labels] / 2
        design, noise = table[:, :20], table[:, 20]
        return {"data": design @ truth + noise, "covariates": design, "clusters": labels}

    return Case(js.Hyvarinen(), lambda p, y, z: -((y - z @ p) ** 2) / 2, [1] * 20, draw)


def graph(p, x):
    return -x @ js.symmetric(p[10:], diagonal=p[:10]) @ x / 2


def gamma(rows, tested):
    return Case(
        js.Hyvarinen(js.Positive()),
        lambda p, x: (p[0] - 1) * jnp.log(x) - p[1] * x,
        [3, 2],
        lambda rng, p: {"data": rng.gamma(p[0], 1 / p[1], rows)},
        tested,
    )


def autologistic(p, x):
    return p[0] * x.sum() + p[1] * jnp.sum(x * (jnp.roll(x, 1, 0) + jnp.roll(x, 1, 1)))


def draw_lattice(rng, p):
    x = rng.choice([-1, 1], BLACK.shape)
    for colour in [BLACK, ~BLACK] * 100:
        pull = p[0] + p[1] * sum(np.roll(x, step, axis) for step in (1, -1) for axis in (0, 1))
        x = np.where(colour, np.where(rng.logistic(size=x.shape) < 2 * pull, 1, -1), x)
    return {"data": x[None]}


def ring(p, x):
    return p[1] * x @ jnp.roll(x, 1) - p[0] * x @ x / 2


def draw_ring(rng, p):
    factor = np.linalg.cholesky(p[0] * np.eye(100) - p[1] * (SHIFT + SHIFT.T))
    return {"data": np.linalg.solve(factor.T, rng.normal(size=100))[None]}


def draw_directions(rng, p):
    length = np.linalg.norm(p)
    return {"data": scipy.stats.vonmises_fisher(p / length, length).rvs(2000, random_state=rng)}


def ising(p, x):
    return x @ (p[0] * BONDS[0] + p[1] * BONDS[1]) @ x + p[2] * x[0]


def draw_spins(rng, p):
    return {"data": rng.choice(SPINS, 2000, p=scipy.special.softmax([ising(p, x) for x in SPINS]))}


CASES = {
    "regression, 100 rows": regression(100),
    "regression, 1,000 rows": regression(1000),
    "regression, 40 clusters of 30 rows": regression(1200, 40),
    "no edges among 10 variables, 200 rows": Case(
        js.Hyvarinen(),
        graph,
        [1] * 10 + [0] * 45,
        lambda rng, _: {"data": rng.normal(size=(200, 10))},
        slice(10, None),
    ),
    "a gamma's rate, 30 rows": gamma(30, slice(1, None)),
    "one autologistic lattice, 12 × 12": Case(
        js.PseudoLikelihood((-1, 1)), autologistic, [0.1, 0.2], draw_lattice
    ),
    "one Gaussian ring, 100 sites": Case(js.Hyvarinen(), ring, [1, 0.3], draw_ring),
    "gamma, 2,000 rows": gamma(2000, slice(None)),
    "von Mises–Fisher, 2,000 rows": Case(
        js.Hyvarinen(js.Sphere()), lambda p, x: p @ x, [1, 2, 2], draw_directions
    ),
    "Ising, 2,000 rows": Case(js.PseudoLikelihood((-1, 1)), ising, [0.5, -0.3, 0.2], draw_spins),
}


def trial(case, rng, covariance):
    """Whether each interval holds the truth, and the test of it."""
    truth = np.array(case.truth, float)
    options = case.draw(rng, truth) | {"covariance": covariance, "check": False}
    result = js.fit(case.rule, case.logdensity, np.zeros_like(truth), **options)
    table, test = result.table(), result.test(lambda p: (p - truth)[case.tested])
    return (table["lower"] < truth) & (truth < table["upper"]), test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=[""], help="parts of their names")
    parser.add_argument("--fits", type=int, default=1000)
    parser.add_argument("--covariance", default="auto")
    options, holds = parser.parse_args(), True
    print("| case | restrictions | rejected | mean coverage | least |\n" + "| --- " * 5 + "|")
    for name in (name for name in CASES if any(part in name for part in options.cases)):
        rng = np.random.default_rng(0)
        trials = [trial(CASES[name], rng, options.covariance) for _ in range(options.fits)]
        coverage = np.mean([held for held, _ in trials], 0)
        size = np.mean([test.pvalue < 0.05 for _, test in trials])
        shares = " | ".join(f"{share:.1%}" for share in (size, coverage.mean(), coverage.min()))
        print(f"| {name} | {trials[0][1].df} | {shares} |", flush=True)
        holds &= size <= 0.08 and coverage.min() >= 0.92
    sys.exit(0 if holds else "Some coverage is below 92%, or some size above 8%.")


if __name__ == "__main__":
    main()
