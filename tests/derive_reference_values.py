"""Derive every expected value in `reference_values.json` from its inputs, and print the file.

    python tests/derive_reference_values.py

It uses neither JAX nor jaxscore. SymPy takes the derivatives, and mpmath evaluates, sums and
integrates with 30 digits. The one exception is Bayes for a logistic regression, which is a sum
over a grid in float64. Of a case's `expected`, only the names are read.
"""

import functools
import itertools
import json
import sys
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np
import sympy as sp

DIGITS = mp.mp.dps = 30
X, Y = sp.symbols("x y")


def formula(text):
    return sp.sympify(text, {"lgamma": sp.loggamma}, rational=True)


def exact(number):
    """The decimal that the file shows, and not the float nearest to it."""
    return sp.Rational(str(number))


def settings(named):
    return {sp.Symbol(name): exact(value) for name, value in named.items()}


def variables(inputs):
    return [sp.Symbol(name) for name in inputs.get("variables", ["x"])]


def gradient(f, symbols):
    return sp.Matrix([sp.diff(f, symbol) for symbol in symbols])


def divergence(field, symbols):
    return sum(sp.diff(entry, symbol) for entry, symbol in zip(field, symbols, strict=True))


def at_points(f, inputs):
    symbols, params = variables(inputs), settings(inputs["params"])
    points = np.reshape(inputs["points"], (-1, len(symbols)))
    return [f.subs(params | dict(zip(symbols, map(exact, x), strict=True))) for x in points]


# Continuous rules, each as a formula in x and the parameters.


def hyvarinen(ell, symbols, weights=None):
    slope = gradient(ell, symbols)
    flux = sp.diag(*map(formula, weights or ["1"] * len(symbols))) * slope
    return divergence(flux, symbols) + flux.dot(slope) / 2


def laplace_beltrami(f, metric, symbols):
    # div F + F·∇log √det g, for F = g⁻¹∇f.
    flux = metric.inv() * gradient(f, symbols)
    return divergence(flux, symbols) + flux.dot(gradient(sp.log(metric.det()), symbols)) / 2


def generated(phi, ell):
    """Σₖ (−1)ᵏ⁺¹ (d/dx)ᵏ ∂φ/∂qₖ."""
    jet = {sp.Symbol(f"q{k}"): sp.diff(sp.exp(ell), X, k) for k in range(4)}
    partials = [sp.cancel(sp.diff(phi, q).subs(jet)) for q in jet]
    return sum((-1) ** (k + 1) * sp.diff(partial, X, k) for k, partial in enumerate(partials))


def with_gradient(score, inputs):
    slopes = gradient(score, settings(inputs["params"]))
    return {"score": at_points(score, inputs), "param_gradient": at_points(slopes, inputs)}


def weighted_scores(inputs):
    ell = formula(inputs["log_density"])
    return with_gradient(hyvarinen(ell, variables(inputs), inputs.get("weights")), inputs)


def transformed_scores(inputs):
    ell, forward = formula(inputs["log_density"]), formula(inputs["transform"])
    (inverse,) = sp.solve(forward - Y, X)
    carried = ell.subs(X, inverse) + sp.log(sp.diff(inverse, Y))
    score, weight = hyvarinen(carried, [Y]).subs(Y, forward), 1 / sp.diff(forward, X) ** 2
    weighted = hyvarinen(ell, [X], [str(weight)])
    return {
        "weight": str(weight),
        "score": at_points(score, inputs),
        "weighted_score": at_points(weighted, inputs),
        "offset": at_points(score - weighted, inputs),
    }


def chart_scores(inputs):
    ell, symbols = formula(inputs["log_density"]), variables(inputs)
    metric = sp.Matrix([[formula(entry) for entry in row] for row in inputs["metric"]])
    if inputs["relative_to"] == "lebesgue":
        ell -= sp.log(metric.det()) / 2
    slope = gradient(ell, symbols)
    score = laplace_beltrami(ell, metric, symbols) + slope.dot(metric.inv() * slope) / 2
    return with_gradient(score, inputs)


def sphere_scores(inputs):
    symbols = variables(inputs)
    length = sp.sqrt(sum(x**2 for x in symbols))
    ell = formula(inputs["log_density"]).xreplace({x: x / length for x in symbols})
    return with_gradient(hyvarinen(ell, symbols), inputs)


def generator_scores(inputs):
    return with_gradient(generated(formula(inputs["phi"]), formula(inputs["log_density"])), inputs)


def second_order_scores(inputs):
    symbols, generator = variables(inputs), formula(inputs["F"])
    slope = gradient(formula(inputs["log_density"]), symbols)
    u = {sp.Symbol(f"u{i + 1}"): entry for i, entry in enumerate(slope)}
    flux = gradient(generator, u).subs(u)
    return with_gradient(divergence(flux, symbols) + slope.dot(flux) - generator.subs(u), inputs)


def geometry(inputs):
    ell, p, q = formula(inputs["log_density"]), settings(inputs["p"]), settings(inputs["q"])

    def integral(f):
        return sp.Float(mp.quad(sp.lambdify(X, f, "mpmath"), inputs["breakpoints"]), DIGITS)

    mass, other_mass = (integral(sp.exp(ell.subs(params))) for params in (p, q))

    def mean(f):
        return integral((f * sp.exp(ell)).subs(p)) / mass

    if inputs["rule"] == "log":
        entropy, expected = sp.log(mass) - mean(ell), sp.log(other_mass) - mean(ell.subs(q))
        # The Hessian of log Z − E ℓ is the covariance of ℓ's gradient.
        centred = gradient(ell, p) - gradient(ell, p).applyfunc(mean)
        curvature = centred * centred.T
    else:
        score = generated(formula(inputs["rule"]), ell)
        entropy, expected, curvature = mean(score), mean(score.subs(q)), sp.hessian(score, list(p))
    return {
        "entropy": entropy,
        "expected_score": expected,
        "divergence": expected - entropy,
        "metric": curvature.applyfunc(mean).tolist(),
    }


def estimate(inputs):
    start, data = settings(inputs["start"]), [exact(x) for x in inputs["data"]]
    score = hyvarinen(formula(inputs["log_density"]), [X], inputs.get("weights"))
    slope = gradient(score, start)

    def mean(f):
        return sum((f.subs(X, x) for x in data), 0 * f) / len(data)

    root = sp.nsolve(mean(slope), list(start), list(start.values()), prec=DIGITS)
    best = dict(zip(start, root, strict=True))
    k, j = (mean(f).subs(best) for f in (sp.hessian(score, list(start)), slope * slope.T))
    return {
        "estimate": root,
        "mean_score": mean(score).subs(best),
        "K": k.tolist(),
        "J": j.tolist(),
        "covariance": (k.inv() * j * k.inv() / len(data)).tolist(),
    }


def population_limits(inputs):
    ell, truth = formula(inputs["log_density"]), settings(inputs["true"])
    support = X, *(formula(end.replace("inf", "oo")) for end in inputs["support"])
    limits = []
    for weight in inputs["weights"]:
        expected = sp.integrate(hyvarinen(ell, [X], [weight]) * sp.exp(ell.subs(truth)), support)
        (root,) = sp.solve(list(gradient(expected, truth)), list(truth), dict=True)
        limits.append([root[name] for name in truth])
    return {"limit": limits}


# Discrete rules.


def entropy_gradient(inputs):
    a = sp.symbols(f"a:{len(inputs['p'])}")
    logs = sp.Matrix([sp.log(weight / sum(a)) for weight in a])
    scores = gradient(formula(inputs["entropy"]), a) - exact(inputs.get("log_weight", 0)) * logs
    p, weights = (sp.Matrix([exact(x) for x in inputs[name]]) for name in ("p", "weights"))
    truth, forecast = (scores.subs(dict(zip(a, at, strict=True))) for at in (p, weights))
    return {"score": forecast, "entropy": p.dot(truth), "divergence": p.dot(forecast - truth)}


def lattice_scores(inputs):
    density, levels = sp.exp(formula(inputs["log_density"])), inputs["levels"]
    scores = dict.fromkeys(["pseudo_likelihood", "brier", "ratio_matching"], 0)
    for site in variables(inputs):
        total = sum(density.subs(site, level) for level in levels)
        scores["pseudo_likelihood"] -= sp.log(density / total)
        scores["ratio_matching"] += (1 - density / total) ** 2
        for level in levels:
            scores["brier"] += (
                sp.KroneckerDelta(site, level) - density.subs(site, level) / total
            ) ** 2
    return {name: at_points(score, inputs) for name, score in scores.items()}


def count_scores(inputs):
    a, m = exact(inputs["a"]), exact(inputs["m"])
    q = sp.symbols(f"q:{max(inputs['points']) + 2}")
    entropy = -sum(
        q[x] * (x + 1) ** a * (q[x + 1] / q[x]) ** m / (m * (m - 1)) for x in range(len(q) - 1)
    )

    def scores(density):
        weights = {weight: density.subs(X, x) for x, weight in enumerate(q)}
        return [sp.diff(entropy, q[x]).subs(weights) for x in inputs["points"]]

    rate = sp.Symbol("rate", positive=True)
    (best,) = sp.solve(sp.diff(sum(scores(rate**X / sp.factorial(X))), rate), rate)
    density = sp.exp(formula(inputs["log_density"]).subs(settings(inputs["params"])))
    return {"score": scores(density), "poisson_estimate": best}


# Prediction. A family has a log-density in `Y` and the covariates, an estimate and exact Bayes.


class Row(NamedTuple):
    y: mp.mpf
    covariates: tuple = ()
    copies: int = 1


class Family:
    """With no `outcomes`, y is real and at least `lower`."""

    outcomes, lower, log_beta = None, -mp.inf, sp.Integer(0)

    def __init__(self, ell, params, covariates=()):
        def compiled(f):
            return sp.lambdify([params, Y, covariates], f, "mpmath")

        self.density, self.slope = compiled(sp.exp(ell)), compiled(gradient(ell, params))
        self.beta = compiled(sp.exp(self.log_beta))
        self.prior_slope = compiled(gradient(self.log_beta, params))

    def is_interior(self, params):
        return True

    def total(self, f, rows):
        """The sum or the integral of f over y, which is split where the data lie."""
        if self.outcomes:
            return mp.fsum(f(mp.mpf(y)) for y in self.outcomes)
        least, most = min(row.y for row in rows), max(row.y for row in rows)
        return mp.quad(f, [self.lower, *mp.linspace(least, 2 * most, 5), mp.inf])

    def fisher(self, params, covariates, rows):
        @functools.cache
        def terms(y):
            slope = self.slope(params, y, covariates)
            return self.density(params, y, covariates) * slope * slope.T

        size = range(len(params))
        return mp.matrix(
            [[self.total(lambda y, i=i, j=j: terms(y)[i, j], rows) for j in size] for i in size]
        )


def count_of(rows):
    return sum(row.copies for row in rows)


def sum_of(rows):
    return mp.fsum(row.copies * row.y for row in rows)


class Categorical(Family):
    def __init__(self, size, dirichlet=None):
        params = sp.symbols(f"p:{size - 1}")
        chances = [*params, 1 - sum(params)]
        self.outcomes, self.dirichlet = range(size), dirichlet or [0.5] * size
        self.log_beta = sum(
            (exact(a) - exact(0.5)) * sp.log(p)
            for a, p in zip(self.dirichlet, chances, strict=True)
        )
        chance = sp.Piecewise(
            *((p, y >= Y) for y, p in enumerate(chances[:-1])), (chances[-1], True)
        )
        super().__init__(sp.log(chance), params)

    def counts(self, rows):
        return [mp.mpf(count_of(row for row in rows if row.y == y)) for y in self.outcomes]

    def estimate(self, rows):
        return [count / count_of(rows) for count in self.counts(rows)[:-1]]

    def is_interior(self, params):
        return min(*params, 1 - sum(params)) > 1e-20

    def bayes(self, rows, new):
        posterior = [count + a for count, a in zip(self.counts(rows), self.dirichlet, strict=True)]
        return posterior[int(new.y)] / sum(posterior)


class Poisson(Family):
    outcomes = range(150)  # Every term beyond is below 10⁻⁴⁰.

    def __init__(self):
        rate = sp.Symbol("rate")
        super().__init__(Y * sp.log(rate) - rate - sp.loggamma(Y + 1), [rate])

    def estimate(self, rows):
        return [sum_of(rows) / count_of(rows)]

    def bayes(self, rows, new):
        shape, t = sum_of(rows) + 0.5, mp.mpf(count_of(rows))
        return mp.binomial(shape + new.y - 1, new.y) * t**shape / (t + 1) ** (shape + new.y)


class Exponential(Family):
    lower = 0

    def __init__(self):
        rate = sp.Symbol("rate")
        super().__init__(sp.log(rate) - rate * Y, [rate])

    def estimate(self, rows):
        return [count_of(rows) / sum_of(rows)]

    def bayes(self, rows, new):
        t, total = count_of(rows), sum_of(rows)
        return t * total**t / (total + new.y) ** (t + 1)


def gram(rows):
    columns = [mp.matrix(row.covariates) for row in rows]
    return sum(row.copies * z * z.T for row, z in zip(rows, columns, strict=True))


def leverage(rows, covariates):
    return mp.fdot(covariates, mp.lu_solve(gram(rows), covariates))


class Linear(Family):
    """A normal law is the regression on a constant."""

    def __init__(self, width, variance):
        params, covariates = sp.symbols(f"b:{width}"), sp.symbols(f"z:{width}")
        self.variance, spread = variance, exact(variance) if variance else sp.Symbol("v")
        residual = Y - sp.Matrix(params).dot(covariates)
        ell = -(residual**2) / (2 * spread) - sp.log(2 * sp.pi * spread) / 2
        super().__init__(ell, params if variance else (*params, spread), covariates)

    def estimate(self, rows):
        pull = sum(row.copies * row.y * mp.matrix(row.covariates) for row in rows)
        best = list(mp.lu_solve(gram(rows), pull))
        squares = mp.fsum(row.copies * (row.y - mp.fdot(best, row.covariates)) ** 2 for row in rows)
        return best if self.variance else [*best, squares / count_of(rows)]

    def bayes(self, rows, new):
        params, t = self.estimate(rows), mp.mpf(count_of(rows))
        centre = mp.fdot(params[: len(new.covariates)], new.covariates)
        scale = mp.sqrt((self.variance or params[-1]) * (1 + leverage(rows, new.covariates)))
        if self.variance:
            return mp.npdf(new.y, centre, scale)
        kernel = (1 + ((new.y - centre) / scale) ** 2 / t) ** (-(t + 1) / 2)
        return kernel / (scale * mp.sqrt(t) * mp.beta(0.5, t / 2))


class Logistic(Family):
    outcomes = range(2)

    def __init__(self):
        params, covariates = sp.symbols("b:2"), sp.symbols("z:2")
        odds = sp.Matrix(params).dot(covariates)
        super().__init__(Y * odds - sp.log(1 + sp.exp(odds)), params, covariates)

    def estimate(self, rows):
        def slope(*params):
            return list(sum(row.copies * self.slope(params, *row[:2]) for row in rows))

        return list(mp.findroot(slope, (0, 0)))

    def bayes(self, rows, new):
        """The trapezoid rule out to 60 standard errors, under the prior √det J."""
        y, z, copies = (np.array(column, float) for column in zip(*rows, strict=True))
        best = np.array(self.estimate(rows), float)

        def information(params):
            return np.einsum("...n,ni,nj", copies / (2 + 2 * np.cosh(params @ z.T)), z, z)

        def log_chance(y, odds):
            return -np.logaddexp(0, (1 - 2 * y) * odds)

        axis = np.linspace(-60, 60, 961)
        root = np.linalg.cholesky(np.linalg.inv(information(best)))
        grid = best + np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2) @ root.T
        logs = (log_chance(y, grid @ z.T) - log_chance(y, z @ best)) @ copies
        weights = np.exp(logs) * np.sqrt(np.abs(np.linalg.det(information(grid))))
        chances = np.exp(log_chance(float(new.y), grid @ np.array(new.covariates, float)))
        return mp.mpf(np.sum(weights * chances) / np.sum(weights))


def family_and_rows(inputs, copies):
    name, data = inputs["family"], inputs.get("data", inputs.get("y"))
    if name == "markov":  # Only the transitions from the current state bear on the next one.
        data = [y for before, y in itertools.pairwise(data) if before == data[-1]]
    if name in ("bernoulli", "categorical", "markov"):
        family = Categorical(inputs.get("categories", 2), inputs.get("prior", {}).get("dirichlet"))
    elif name in ("gaussian", "gaussian_known_variance", "linear_regression"):
        family = Linear(len(inputs.get("x_new", [1])), inputs.get("variance"))
    else:
        kinds = {"poisson": Poisson, "exponential": Exponential, "logistic_regression": Logistic}
        family = kinds[name]()
    constant = [1] * isinstance(family, Linear)
    covariates = inputs.get("X", [constant] * len(data))
    rows = [Row(mp.mpf(str(y)), tuple(z), copies) for y, z in zip(data, covariates, strict=True)]
    return family, rows, tuple(inputs.get("x_new", constant))


def predictions(inputs, copies=1):
    family, rows, z = family_and_rows(inputs, copies)
    best, t, queries = family.estimate(rows), count_of(rows), mp.matrix(inputs["queries"])

    def refitted(y):
        return family.estimate([*rows, Row(y, z)])

    def weight(y):
        params = refitted(y)
        return family.beta(params, y, z) ** 2 * family.density(params, y, z)

    def joint_weight(y):
        params = refitted(y)
        past = mp.fprod(
            (family.density(params, *row[:2]) / family.density(best, *row[:2])) ** row.copies
            for row in rows
        )
        return family.beta(params, y, z) * past * family.density(params, y, z)

    ml = queries.apply(lambda y: family.density(best, y, z))
    found = dict.fromkeys(["snml", "snml_normaliser", "average", "flattened"]) | {
        "ml": ml,
        "average_asymptotic": (ml + queries.apply(weight) / (1 + mp.mpf(len(best)) / t)) / 2,
        "joint_snml": queries.apply(joint_weight) / family.total(joint_weight, rows),
        "bayes": queries.apply(lambda y: family.bayes(rows, Row(y, z))),
        "coefficients": best[: len(z)],
        "leverage": leverage(rows, z) if z else None,
    }
    # Weights that fall like 1/y have no normaliser, although quadrature would return one.
    if family.outcomes or weight(mp.mpf(1e9)) < weight(mp.mpf(1e8)) / 20:
        found["snml_normaliser"] = family.total(weight, rows)
        found["snml"] = queries.apply(weight) / found["snml_normaliser"]
        found["average"] = (ml + found["snml"]) / 2
    if family.is_interior(best):
        fisher = functools.cache(lambda z: family.fisher(best, z, rows))
        inverse = sum(row.copies * fisher(row.covariates) for row in rows) ** -1
        trace = mp.fsum((inverse * fisher(z))[i, i] for i in range(len(best)))

        def flattened(y):
            slope = family.slope(best, y, z)
            excess = mp.fdot(inverse * slope, slope / 2 + family.prior_slope(best, y, z))
            return family.density(best, y, z) * (1 + excess - trace / 2)

        found["flattened"] = queries.apply(flattened)
    return found


def code_lengths(inputs):
    data, size = inputs["data"], inputs["categories"]
    totals = [
        -sum(sp.log((data[:t].count(y) + a) / (t + size * a)) for t, y in enumerate(data))
        for a in map(exact, inputs["pseudocounts"])
    ]
    return {"total": totals}


def rates(inputs):
    runs = [predictions(inputs, copies) for copies in inputs["repeats"]]
    sizes = [copies * len(inputs.get("data", inputs.get("y"))) for copies in inputs["repeats"]]
    names = "ml", "snml", "average", "average_asymptotic", "flattened", "joint_snml"
    errors = {
        name: [run[name][0] / run["bayes"][0] - 1 for run in runs]
        for name in names
        if runs[0][name] is not None
    }
    slopes = {
        name: np.polyfit(np.log(sizes), np.log(np.abs(np.array(error, float))), 1)[0]
        for name, error in errors.items()
        if all(error)
    }
    return {"t": sizes, "slope": slopes, "relative_error": errors}


# The geometry of an exponential family, from its natural parameters and log-partition function.


def cumulants(inputs):
    """The parameters, the Jacobian of the natural ones, and the first three cumulants of T."""
    params = settings(inputs["ml"])
    natural = {sp.Symbol(f"e{i + 1}"): formula(e) for i, e in enumerate(inputs["natural"])}
    found = [formula(inputs["log_partition"])]
    for _ in range(3):
        found.append(sp.derive_by_array(found[-1], list(natural)))
    jacobian = sp.Matrix(list(natural.values())).jacobian(list(params))
    mean, variance, third = (cumulant.subs(natural) for cumulant in found[1:])
    return params, jacobian, sp.Matrix(mean), sp.Matrix(variance), np.array(third.tolist())


def natural_gradient(inputs):
    params, jacobian, mean, variance, _ = cumulants(inputs)
    surprise = (sp.Matrix(inputs["statistic"]) - mean).subs(params)
    direction = (jacobian.T * variance * jacobian).solve(jacobian.T * surprise).subs(params)
    start, step = sp.Matrix(list(params.values())), sp.Rational(1, inputs["t"] + 1)
    moved = mean.subs(params) + step * surprise
    return {
        "direction": direction,
        "updated": start + step * direction,
        "refitted": sp.nsolve(mean - moved, list(params), list(start), prec=DIGITS),
    }


def posterior_shift(inputs):
    params, jacobian, _, variance, skewness = cumulants(inputs)
    metric = sp.simplify(jacobian.T * variance * jacobian)
    for _ in range(3):
        skewness = np.tensordot(skewness, np.array(jacobian), (0, 0))
    inverse = metric.inv()
    field = inverse * sp.Matrix(np.tensordot(skewness, np.array(inverse))) / 4
    pull = inverse * gradient(formula(inputs.get("log_beta", "0")), params)
    functions = sp.Matrix([formula(f) for f in inputs["functions"]])
    means = sp.Matrix([formula(f) for f in inputs["posterior_means"]])
    slopes = functions.jacobian(list(params))
    bends = functions.applyfunc(lambda f: laplace_beltrami(f, metric, params) / 2)
    return {
        "fisher": metric.subs(params).tolist(),
        "skewness": sp.Array(skewness).subs(params).tolist(),
        "V": field.subs(params),
        "V_dot_df": (slopes * field).subs(params),
        "half_laplacian": bends.subs(params),
        "shift": (slopes * (field + pull) + bends).subs(params),
        "exact_mean": means.subs(params | settings({"t": inputs["t"]})),
    }


KINDS = {
    "hyvarinen": weighted_scores,
    "transformed": transformed_scores,
    "chart": chart_scores,
    "sphere": sphere_scores,
    "generator": generator_scores,
    "second_order": second_order_scores,
    "divergence": geometry,
    "estimate": estimate,
    "population_limit": population_limits,
    "entropy_gradient": entropy_gradient,
    "lattice": lattice_scores,
    "counts": count_scores,
    "predict": predictions,
    "predict_conditional": predictions,
    "log_loss": code_lengths,
    "slopes": rates,
    "natural_gradient": natural_gradient,
    "posterior_shift": posterior_shift,
}


def plain(value, wanted=None):
    """For JSON, with 15 digits. Of a dict it keeps the names that are in `wanted`."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {name: plain(value[name], wanted[name]) for name in wanted}
    if isinstance(value, list | sp.MatrixBase | mp.matrix):
        return [plain(entry) for entry in value]
    return float(f"{float(sp.N(value, DIGITS, chop=True)):.15g}")


if __name__ == "__main__":
    file = json.loads(Path(__file__).with_name("reference_values.json").read_text())
    for case in file["cases"]:
        case["expected"] = plain(KINDS[case["kind"]](case["inputs"]), case["expected"])
    json.dump(file, sys.stdout, indent=1)
    print()
