"""The size, power and cost of `goodness_of_fit`.

    taskset -c 0 python benchmarks/goodness.py [TABLE ...] [--tests 1000] [--rows 200 5000]

Prints Markdown tables. Tracing would take most of the time of so many small tests, so all but
`cost` call the private steps of `goodness_of_fit` with its programs compiled once.
"""

import argparse
import resource
import time

import jax
import jax.random as jr
import numpy as np
import scipy.special
import scipy.stats
from training import heading, row
from true_models import DEPENDENT, MODELS, gaussian, two_modes

import jaxscore as js
from jaxscore._core.parameters import Parameters
from jaxscore._data.rows import read_rows
from jaxscore._domains.named import as_table, chart_of
from jaxscore._inference.goodness.features import SOFTENING, draw_features
from jaxscore._inference.goodness.signs import sign_test
from jaxscore._inference.goodness.tilting import Tilting
from jaxscore._inference.goodness.weighing import weighing_for
from jaxscore._inference.sandwich import read_dependence
from jaxscore._scoring.density import Density, guide_from


def tester(model, example):
    """A function from data to the p-value of the model, fitted to them by Newton's method."""
    start, guide = np.array(model.params, float), guide_from(read_rows(model.rule, *example))
    density = Density(model.logdensity, Parameters(start), model.rule, guide, float)
    plain, weighed = Tilting(density, jr.key(0)), Tilting(density, jr.key(0))
    chart = chart_of(density.domain, guide.rows.data, SOFTENING)

    @jax.jit
    def newton(at, data, covariates, weights):
        def loss(at):
            options = {"covariates": covariates, "weights": weights}
            return js.loss(model.rule, model.logdensity, at, data, **options)

        return at - jax.numpy.linalg.solve(jax.hessian(loss)(at), jax.grad(loss)(at))

    def pvalue(given, rng, weights=None, clusters=None, lags=0):
        rows = read_rows(model.rule, *given, weights=weights)
        at, before = newton(start, *rows[:3]), start
        while np.abs(at - before).max() > 1e-5:
            at, before = newton(at, *rows[:3]), at
        fitted = density.at(np.asarray(at))
        fitted.guide = guide_from(rows)
        fitted.table = as_table(fitted.guide.rows.data)
        features = draw_features(chart, fitted.guide.rows, rng)
        with np.errstate(all="ignore"):
            key = jr.key(rng.integers(2**31))
            weighed.weighing = weighing_for(fitted, np.arange(rows.size), key, rng)
        tilting = weighed if weighed.weighing else plain
        dependence = read_dependence(clusters, lags, rows, None)
        return sign_test(tilting, fitted.vector, features, rows, dependence, rng).pvalue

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


def modes(options):
    """An even mixture of two modes, whose distance is fitted, on 500 rows."""
    shares, rng = (0.5, 0.4, 0.3), np.random.default_rng(0)
    heading("Columns", *(f"{share:.0%} of the rows in one mode" for share in shares))
    for width in 1, 20:
        found = []
        with jax.enable_x64(True):
            test = tester(two_modes(width), [np.ones((500, width))])
            for share in shares:
                draw, count = (
                    two_modes(width, share).draw,
                    options.tests // (1 if share == 0.5 else 10),
                )
                found.append(np.mean([test(draw(rng, 500), rng) <= 0.05 for _ in range(count)]))
        row(width, *(f"{p:.1%}" for p in found))


def dependence(options):
    """A fitted normal law on 600 rows, which are made skewed to measure the power."""
    heading("Rows", "True model, as if independent", "True model", "Gamma, shape 5")
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        test = tester(gaussian(1), [np.ones((600, 1))])
        for name, draw in DEPENDENT.items():
            found = []
            for _ in range(options.tests):
                x, keywords = draw(rng, 600)
                skewed = scipy.stats.gamma.ppf(scipy.special.ndtr(x), 5)
                cases = (x, {}), (x, keywords), (skewed, keywords)
                found.append([test([y[:, None]], rng, **each) for y, each in cases])
            row(name, *(f"{p:.1%}" for p in np.mean(np.less_equal(found, 0.05), 0)))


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
    tables = {table.__name__: table for table in (cost, size, power, modes, dependence)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}")
    parser.add_argument("--tests", type=int, default=1000)
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 5000])
    options = parser.parse_args()
    for name in options.tables or tables:
        tables[name](options)


if __name__ == "__main__":
    main()
