"""Each predictor from its definition, in NumPy: refit on every outcome, and integrate on grids."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats

import jaxscore.sequential as seq


def unit_grid(num):
    nodes, weights = scipy.special.roots_legendre(num)
    return (nodes + 1) / 2, weights / 2


def line(centre, scale, num=160):
    u, weights = unit_grid(num)
    angle = np.pi * (u - 0.5)
    return centre + scale * np.tan(angle), weights * np.pi * scale / np.cos(angle) ** 2


def half_line(scale, num=160):
    u, weights = unit_grid(num)
    return scale * (u / (1 - u)) ** 2, weights * 2 * scale * u / (1 - u) ** 3


def plane(first, second):
    points = np.stack(np.meshgrid(first[0], second[0], indexing="ij"), -1).reshape(-1, 2)
    return points, np.outer(first[1], second[1]).ravel()


def outcomes(num):
    return np.arange(num), np.ones(num)


def triangle():
    (u, v), weights = (lambda points, weights: (points.T, weights))(*plane(*[unit_grid(20)] * 2))
    return np.stack([u, (1 - u) * v], 1), weights * (1 - u)


@dataclasses.dataclass
class Model:
    """`logp(θ, y, z)` and `prior(θ, xp)` take the parameters along axis 0, and broadcast."""

    family: object
    logp: Callable
    fit: Callable
    fisher: Callable
    prior: Callable
    data: np.ndarray
    queries: np.ndarray
    space: tuple
    thetas: tuple | None = None
    rows: np.ndarray | None = None  # The last is that of the point to predict.

    def __post_init__(self):
        self.data, self.queries = np.array(self.data), np.array(self.queries)
        self.z = np.ones((len(self.data) + 1, 1)) if self.rows is None else np.array(self.rows)
        self.estimate = np.atleast_1d(self.fit(self.data, self.z[:-1]))

    def log_prior(self, params):
        return self.prior(jnp.atleast_1d(params), jnp)

    def information(self, theta):
        return sum(np.atleast_2d(self.fisher(theta, z)) for z in self.z[:-1])

    def log_beta(self, theta, with_prior):
        if not with_prior:
            return 0.0
        return self.prior(theta, np) - np.linalg.slogdet(self.information(theta))[1] / 2

    def likelihood(self, theta):
        return sum(self.logp(theta, y, z) for y, z in zip(self.data, self.z, strict=False))

    def plug_in(self, with_prior=False):
        return np.exp([self.logp(self.estimate, y, self.z[-1]) for y in self.queries])

    def refitted(self, with_prior, joint):
        def weight(y):
            theta = np.atleast_1d(self.fit(np.concatenate([self.data, [y]]), self.z))
            own, log_beta = self.logp(theta, y, self.z[-1]), self.log_beta(theta, with_prior)
            return np.exp(own + log_beta + (self.likelihood(theta) if joint else log_beta))

        normaliser = np.dot([weight(y) for y in self.space[0]], self.space[1])
        return np.array([weight(y) for y in self.queries]) / normaliser

    def flattened(self, with_prior):
        def gradient(f):
            steps = 1e-5 * np.eye(len(self.estimate))
            return np.array([f(self.estimate + h) - f(self.estimate - h) for h in steps]) / 2e-5

        inverse = np.linalg.inv(self.information(self.estimate))
        trace = np.trace(inverse @ np.atleast_2d(self.fisher(self.estimate, self.z[-1])))
        pull = gradient(lambda theta: self.log_beta(theta, with_prior))
        scores = [
            gradient(lambda theta, y=y: self.logp(theta, y, self.z[-1])) for y in self.queries
        ]
        factors = [1 + (s @ inverse @ s - trace) / 2 + s @ inverse @ pull for s in scores]
        return self.plug_in() * factors

    def bayes(self, with_prior):
        thetas, weights = self.thetas
        thetas = thetas.reshape(len(thetas), -1).T
        log_weights = self.likelihood(thetas) + self.prior(thetas, np)
        weights = weights * np.exp(log_weights - log_weights.max())
        densities = np.exp([self.logp(thetas, y, self.z[-1]) for y in self.queries])
        return densities @ weights / weights.sum()

    def expected(self, name, with_prior):
        if name == "Averaged":
            return (self.plug_in() + self.refitted(with_prior, False)) / 2
        if name.endswith("SNML"):
            return self.refitted(with_prior, name == "JointSNML")
        return {"Flattened": self.flattened, "Bayes": self.bayes}[name](with_prior)


def normal(y, mean, variance):
    return -((y - mean) ** 2) / (2 * variance) - np.log(2 * np.pi * variance) / 2


def least_squares(y, z):
    coefficients = np.linalg.lstsq(z, y)[0]
    return np.append(coefficients, np.mean((y - z @ coefficients) ** 2))


def regression_fisher(theta, z):
    return scipy.linalg.block_diag(np.outer(z, z) / theta[-1], 1 / (2 * theta[-1] ** 2))


def logistic_fit(y, z):
    theta = np.zeros(z.shape[1])
    for _ in range(12):
        p = scipy.special.expit(z @ theta)
        theta += np.linalg.solve(z.T * (p * (1 - p)) @ z, (y - p) @ z)
    return theta


def bivariate(theta, y, z):
    (a, b), det = y - theta[:2], theta[2] * theta[4] - theta[3] ** 2
    distance = (theta[4] * a * a - 2 * theta[3] * a * b + theta[2] * b * b) / det
    return -distance / 2 - np.log(2 * np.pi) - np.log(det) / 2


def bivariate_fisher(theta, z):
    precision = np.linalg.inv(theta[[[2, 3], [3, 4]]])
    units = precision @ np.array([[[1, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]]])
    return scipy.linalg.block_diag(precision, np.einsum("aij,bji->ab", units, units) / 2)


def location_scale_prior(theta, xp):
    return -((theta[0] - 1) ** 2) / 8 - 2 * xp.log(theta[-1]) - 1 / theta[-1]


def correlated_prior(theta, xp):
    return -(theta[0] ** 2 + theta[0] * theta[1] + theta[1] ** 2) / 20


RNG = np.random.default_rng(0)
REALS = [0.3, -1.2, 2.1, 0.8, 1.5, 0.1, 0.9, 1.7]
ROWS = np.stack([np.ones(9), [-2, -1.5, -1, 0, 0.5, 1, 1.5, 2, 0.7]], 1)
NORMAL = {
    "logp": lambda theta, y, z: normal(y, z[0] * theta[0], theta[1]),
    "fit": least_squares,
    "fisher": regression_fisher,
    "prior": location_scale_prior,
    "data": REALS,
    "queries": [-2.0, 0.5, 3.0],
    "space": line(0.8, 2),
    "thetas": plane(line(0.5, 1), half_line(1)),
}
MODELS = {
    "bernoulli": Model(
        seq.Bernoulli(),
        lambda theta, y, z: np.log(theta[0] if y else 1 - theta[0]),
        lambda y, z: y.mean(),
        lambda theta, z: 1 / (theta[0] * (1 - theta[0])),
        lambda theta, xp: xp.sin(3 * theta[0]) + xp.log(theta[0]),
        [1, 0, 0, 1, 0, 0, 0, 1],
        [0, 1],
        outcomes(2),
        unit_grid(40),
    ),
    "categorical": Model(
        seq.Categorical(3),
        lambda theta, y, z: np.log([*theta, 1 - theta.sum(0)][y]),
        lambda y, z: np.bincount(y)[:2] / len(y),
        lambda theta, z: np.diag(1 / theta) + 1 / (1 - theta.sum()),
        lambda theta, xp: theta[0] * theta[1] + xp.log(1 - theta[0] - theta[1]),
        [0, 2, 1, 2, 2, 0, 1, 2],
        [0, 1, 2],
        outcomes(3),
        triangle(),
    ),
    "poisson": Model(
        seq.Poisson(),
        lambda theta, y, z: y * np.log(theta[0]) - theta[0] - scipy.special.gammaln(y + 1),
        lambda y, z: y.mean(),
        lambda theta, z: 1 / theta[0],
        lambda theta, xp: -(xp.log(theta[0] / 3) ** 2),
        [2, 0, 3, 1, 4, 2, 2, 5],
        [0, 2, 9],
        outcomes(80),
        half_line(2),
    ),
    "exponential": Model(
        seq.Exponential(),
        lambda theta, y, z: np.log(theta[0]) - theta[0] * y,
        lambda y, z: 1 / y.mean(),
        lambda theta, z: 1 / theta[0] ** 2,
        lambda theta, xp: -xp.log1p(theta[0] ** 2),
        np.abs(REALS),
        [0.0, 1.0, 5.0],
        half_line(1),
        half_line(1),
    ),
    "normal": Model(seq.Normal(), **NORMAL),
    "normal mean": Model(
        seq.Normal(variance=2.0),
        lambda theta, y, z: normal(y, theta[0], 2.0),
        lambda y, z: y.mean(),
        lambda theta, z: 0.5,
        lambda theta, xp: -xp.log1p(theta[0] ** 2),
        REALS,
        [-2.0, 0.5, 3.0],
        line(0.8, 2),
        line(0.8, 1),
    ),
    "regression": Model(seq.LinearRegression(1), **NORMAL, rows=ROWS[:, 1:]),
    "regression mean": Model(
        seq.LinearRegression(2, variance=0.5),
        lambda theta, y, z: normal(y, z @ theta, 0.5),
        lambda y, z: least_squares(y, z)[:-1],
        lambda theta, z: np.outer(z, z) / 0.5,
        correlated_prior,
        REALS,
        [-1.0, 0.5, 3.0],
        line(0.8, 2),
        plane(line(0.8, 0.5), line(0.3, 0.5)),
        ROWS,
    ),
    "logistic": Model(
        seq.LogisticRegression(2, capacity=10),
        lambda theta, y, z: scipy.special.log_expit((2 * y - 1) * (z @ theta)),
        logistic_fit,
        lambda theta, z: np.outer(z, z) * scipy.stats.logistic.pdf(z @ theta),
        correlated_prior,
        [0, 1, 0, 0, 1, 0, 1, 1],
        [0, 1],
        outcomes(2),
        plane(line(0, 2), line(0.5, 2)),
        ROWS,
    ),
    "bivariate": Model(
        seq.MultivariateNormal(2),
        bivariate,
        lambda y, z: np.append(y.mean(0), np.cov(y.T, ddof=0)[np.tril_indices(2)]),
        bivariate_fisher,
        lambda theta, xp: theta[0] / 4 / xp.hypot(1, theta[0]) - 2 * xp.log(theta[2] * theta[4]),
        RNG.normal(size=(12, 2)) @ [[1, 0.5], [0, 1]],
        [[0.0, 0.0], [1.0, -1.5]],
        plane(line(0, 2.5, 30), line(0, 2.5, 30)),
    ),
}
