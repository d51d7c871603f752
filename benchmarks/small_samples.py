"""The size of Wald's test, and the coverage of 95% intervals from 30 rows, by simulation.

python benchmarks/small_samples.py [--fits 2000]
"""

import argparse

import numpy as np
from coverage_of_intervals import MODELS

import jaxscore as js


def fits(name, rows, count, **options):
    rule, logdensity, truth, draw = MODELS[name]
    rng, truth = np.random.default_rng(0), np.array(truth, float)
    for _ in range(count):
        data = draw(rng, truth, rows)
        yield truth, js.fit(rule, logdensity, np.ones_like(truth), data, check=False, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fits", type=int, default=2000)
    count = parser.parse_args().fits
    for covariance in True, "jackknife":
        held = []
        for truth, result in fits("gamma", 30, count, covariance=covariance):
            table = result.table()
            held.append((table["lower"] < truth) & (truth < table["upper"]))
        shares = ", ".join(f"{share:.1%}" for share in np.mean(held, 0))
        print(f"gamma, 30 rows, {covariance=}: intervals cover {shares}", flush=True)
    tests = (r.test(lambda p, truth=truth: p - truth) for truth, r in fits("gamma", 1000, count))
    size = np.mean([test.pvalue < 0.05 for test in tests])
    print(f"gamma, 1,000 rows: the test of the truth rejects {size:.1%}")


if __name__ == "__main__":
    main()
