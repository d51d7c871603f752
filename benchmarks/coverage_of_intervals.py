"""How often `fit`'s 95% intervals hold the truth, on data simulated from four models.

    python benchmarks/coverage_of_intervals.py [MODEL ...] [--fits 1000] [--rows 2000]

Prints a Markdown table, with the number of programs compiled after each model's first fit.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats

import jaxscore as js

SPINS = np.array(list(itertools.product((-1, 1), repeat=3)))
BONDS = np.diag([1.0, 0], 1), np.diag([0, 1.0], 1)


def gaussian(p, x):
    return -p[1] * (x - p[0]) ** 2 / 2


def gamma(p, x):
    return (p[0] - 1) * jnp.log(x) - p[1] * x


def von_mises_fisher(p, x):
    return p @ x


def ising(p, x):
    return x @ (p[0] * BONDS[0] + p[1] * BONDS[1]) @ x + p[2] * x[0]


def draw_directions(rng, p, rows):
    length = np.linalg.norm(p)
    return scipy.stats.vonmises_fisher(p / length, length).rvs(rows, random_state=rng)


def draw_spins(rng, p, rows):
    return rng.choice(SPINS, rows, p=scipy.special.softmax([ising(p, x) for x in SPINS]))


MODELS = {
    "Gaussian": (js.Hyvarinen(), gaussian, [1, 4], lambda r, p, n: r.normal(p[0], p[1] ** -0.5, n)),
    "gamma": (
        js.Hyvarinen(js.Positive()),
        gamma,
        [3, 2],
        lambda r, p, n: r.gamma(p[0], 1 / p[1], n),
    ),
    "von Mises–Fisher": (js.Hyvarinen(js.Sphere()), von_mises_fisher, [1, 2, 2], draw_directions),
    "Ising": (js.PseudoLikelihood((-1, 1)), ising, [0.5, -0.3, 0.2], draw_spins),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--fits", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=2000)
    options, events = parser.parse_args(), []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))

    print("| model | coverage of each parameter | recompilations |\n" + "| --- " * 3 + "|")
    for name in options.models:
        rule, logdensity, truth, draw = MODELS[name]
        rng, truth, held = np.random.default_rng(0), np.array(truth, float), []
        for number in range(options.fits):
            result = js.fit(rule, logdensity, np.ones_like(truth), draw(rng, truth, options.rows))
            lower, upper = map(np.asarray, result.confidence_interval(0.95))
            held.append((lower < truth) & (truth < upper))
            if number == 0:
                events.clear()
        compiled = sum(event.endswith("backend_compile_duration") for event in events)
        shares = ", ".join(f"{share:.1%}" for share in np.mean(held, 0))
        print(f"| {name} | {shares} | {compiled} |", flush=True)


if __name__ == "__main__":
    main()
