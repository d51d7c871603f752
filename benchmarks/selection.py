"""How often `select` finds a chain of 10 variables exactly, and what five folds cost.

python benchmarks/selection.py [--samples 100]
"""

import argparse
import time

import numpy as np

import jaxscore as js

SIZE, ROWS = 10, 1000
IS_EDGE = np.diff(np.triu_indices(SIZE, 1), axis=0)[0] == 1
START = {"edges": np.zeros(len(IS_EDGE)), "nodes": np.ones(SIZE)}


def gaussian(params, x):
    return -x @ js.symmetric(params["edges"], diagonal=params["nodes"]) @ x / 2


def ising(params, x):
    return params["nodes"] @ x + x @ js.symmetric(params["edges"], diagonal=0) @ x / 2


def draw_gaussian(rng):
    precision = np.eye(SIZE) + 0.4 * (np.eye(SIZE, k=1) + np.eye(SIZE, k=-1))
    return rng.multivariate_normal(np.zeros(SIZE), np.linalg.inv(precision), ROWS)


def draw_spins(rng):
    """With couplings of 0.4 and no fields, neighbours agree independently."""
    chances = np.r_[0.5, np.full(SIZE - 1, (1 + np.tanh(0.4)) / 2)]
    return np.where(rng.random((ROWS, SIZE)) < chances, 1, -1).cumprod(1)


CASES = {
    "Gaussian": (js.Hyvarinen(), gaussian, draw_gaussian),
    "Gaussian × 1000": (js.Hyvarinen(), gaussian, lambda rng: 1000 * draw_gaussian(rng)),
    "Gaussian / 1000": (js.Hyvarinen(), gaussian, lambda rng: draw_gaussian(rng) / 1000),
    "Ising": (js.PseudoLikelihood((-1, 1)), ising, draw_spins),
}


def path(name, rng, **options):
    rule, model, draw = CASES[name]
    penalized = {"edges": True, "nodes": False}
    return js.fit_path(rule, model, START, draw(rng), penalized=penalized, check=False, **options)


def seconds(name, **options):
    began = time.process_time()
    path(name, np.random.default_rng(0), **options)
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=100)
    count = parser.parse_args().samples
    for name in CASES:
        rng = np.random.default_rng(0)
        graphs = (path(name, rng).select("bic").params["edges"] != 0 for _ in range(count))
        share = np.mean([np.array_equal(graph, IS_EDGE) for graph in graphs])
        one, six = np.min([[seconds(name), seconds(name, folds=5)] for _ in range(4)], 0)
        print(
            f"{name}: BIC is exact in {share:.0%}. A warm path takes {one:.2f} s, and five folds "
            f"add {six / one - 1:.1f} times that.",
            flush=True,
        )


if __name__ == "__main__":
    main()
