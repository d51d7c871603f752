"""The size, power and cost of `goodness_of_fit`.

    taskset -c 0 python benchmarks/goodness.py [TABLE ...] [--tests 1000] [--rows 200 5000]

Prints Markdown tables. Tracing would take most of the time of so many small tests, so `size` and
`power` call the private steps of `goodness_of_fit` with its programs compiled once.
"""

import argparse
import resource
import time

import jax
import jax.random as jr
import numpy as np
import scipy.stats
from training import heading, row
from true_models import MODELS, gaussian

import jaxscore as js
from jaxscore._core.parameters import Parameters
from jaxscore._data.rows import read_rows
from jaxscore._inference.goodness.signs import judge
from jaxscore._inference.goodness.tilting import Tilting
from jaxscore._scoring.scoring import Scorer


def tester(model, example):
    """A function from data to the p-value of the model, fitted to them by Newton's method."""
    start, key = np.array(model.params, float), jr.key(0)
    scorer, rows = Scorer(model.rule, model.logdensity), read_rows(model.rule, *example)
    tilting = Tilting(scorer, start, Parameters(start), rows, key, float)

    @jax.jit
    def newton(at, data, covariates=None):
        def loss(at):
            return js.loss(model.rule, model.logdensity, at, data, covariates=covariates)

        return at - jax.numpy.linalg.solve(jax.hessian(loss)(at), jax.grad(loss)(at))

    def pvalue(given, rng):
        at, before = newton(start, *given), start
        while np.abs(at - before).max() > 1e-5:
            at, before = newton(at, *given), at
        return judge(tilting, np.asarray(at), read_rows(model.rule, *given), key, rng).pvalue

    return pvalue


def size(options):
    heading("Model", *(f"{rows:,} rows" for rows in options.rows))
    for name, model in MODELS.items():
        rng, shares = np.random.default_rng(0), []
        for rows in options.rows:
            with jax.enable_x64(True):
                test = tester(model, model.draw(rng, rows))
                pvalues = [test(model.draw(rng, rows), rng) for _ in range(options.tests)]
            shares.append(f"{np.mean(np.less_equal(pvalues, 0.05)):.1%}")
        row(name, *shares)


def power(options):
    rng = np.random.default_rng(0)
    laws = {
        "Student, 5 d.f.": lambda shape: rng.standard_t(5, shape),
        "gamma, shape 10": lambda shape: rng.gamma(10, size=shape),
        "two modes at ±1.2": lambda shape: rng.normal(size=shape) + rng.choice([-1.2, 1.2], shape),
    }
    heading("Rows × columns", *laws)
    for shape, count in ((200, 1), options.tests), ((500, 5), options.tests // 5):
        with jax.enable_x64(True):
            test = tester(gaussian(shape[1]), [np.ones(shape)])
            found = [[test([law(shape)], rng) for _ in range(count)] for law in laws.values()]
        row("{} × {}".format(*shape), *(f"{p:.0%}" for p in np.mean(np.less_equal(found, 0.05), 1)))
    found = [scipy.stats.shapiro(law((options.tests, 200)), axis=1).pvalue for law in laws.values()]
    row("200 × 1, Shapiro and Wilk", *(f"{p:.0%}" for p in np.mean(np.less(found, 0.05), 1)))


def cost(_):
    """A Gaussian of 10 columns, which has 65 parameters. Compiling is included."""
    heading("Rows", "CPU seconds", "Peak memory of the process, MB")
    model = gaussian(10)
    for rows in 10_000, 100_000, 400_000:
        (data,) = model.draw(np.random.default_rng(0), rows)
        precision = np.linalg.inv(np.cov(data.T, bias=True))
        params = np.append(precision @ data.mean(0), precision[np.triu_indices(10)])
        jax.clear_caches()
        began = time.process_time()
        js.goodness_of_fit(model.rule, model.logdensity, params, data, key=jr.key(0))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        row(f"{rows:,}", f"{time.process_time() - began:.1f}", peak)


def main() -> None:
    tables = {table.__name__: table for table in (cost, size, power)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}")
    parser.add_argument("--tests", type=int, default=1000)
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 5000])
    options = parser.parse_args()
    for name in options.tables or tables:
        tables[name](options)


if __name__ == "__main__":
    main()
