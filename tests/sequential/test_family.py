"""Families written by a user, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.scipy import stats as densities
from scipy import stats

import jaxscore as js
import jaxscore.sequential as seq


class Geometric(seq.Family):
    support = js.Naturals()

    def log_density(self, p, x):
        return jnp.log(p) + x * jnp.log1p(-p)

    def statistic(self, x):
        return x

    def estimate(self, mean):
        return 1 / (1 + mean)

    def fisher(self, p):
        return 1 / (p**2 * (1 - p))


class LogRatePoisson(Geometric):
    def log_density(self, a, x):
        return densities.poisson.logpmf(x, jnp.exp(a))

    def estimate(self, mean):
        return jnp.log(mean)

    def fisher(self, a):
        return jnp.exp(a)


class Exponential(Geometric):
    support = js.Positive()

    def log_density(self, rate, x):
        return jnp.log(rate) - rate * x

    def estimate(self, mean):
        return 1 / mean

    def fisher(self, rate):
        return jnp.array([[rate**-2]])


class Coin(Geometric):
    support: js.Domain = js.Finite((0, 1))

    def log_density(self, p, x):
        return jnp.log(jnp.array([1 - p, p])[x])

    def estimate(self, mean):
        return mean

    def fisher(self, p):
        return 1 / (p * (1 - p))


class Normal(seq.Family):
    support = None

    def log_density(self, params, x):
        return densities.norm.logpdf(x, params["mean"], params["sd"])

    def statistic(self, x):
        return x, x**2

    def estimate(self, moments):
        return {"sd": jnp.sqrt(moments[1] - moments[0] ** 2), "mean": moments[0]}

    def fisher(self, params):
        return jnp.diag(jnp.array([1, 2]) / params["sd"] ** 2)


class Location(Geometric):
    support = None

    def log_density(self, mean, x):
        return densities.norm.logpdf(x, mean).sum()

    def estimate(self, mean):
        return mean

    def fisher(self, mean):
        return jnp.eye(2)


def predicted(predictors, data, points):
    """The probability of each point after the data, from each predictor."""

    @jax.jit
    def run(data, points):
        def step(state, x):
            return predictors[0].update(state, x), None

        state = jax.lax.scan(step, predictors[0].init(), data)[0]
        return [jax.vmap(p.log_prob, (None, 0))(state, points) for p in predictors]

    return np.exp(run(np.asarray(data), np.asarray(points)))


def geometric_joint(t, total, y, power=0):
    """β p(past, y) at the refit, for a prior of pᵖᵒʷᵉʳ times Jeffreys'."""
    p = (t + 1) / (t + 1 + total + y)
    log_weights = (t + 1 + power) * np.log(p) + (total + y) * np.log1p(-p)
    return scipy.special.softmax(log_weights)


@pytest.mark.slow
def test_the_geometric_family_has_its_closed_forms():
    data, y, family = [120, 7, 230], np.array([0, 3, 100, 5000]), Geometric()
    t, p, every = 3, 3 / 360, np.arange(3e6)

    def log_prior(p):
        return jnp.log(p) - jnp.log1p(-p) / 2

    kinds = seq.Flattened, seq.JointSNML
    predictors = [kind(family, log_prior=prior) for kind in kinds for prior in (None, log_prior)]
    plug_in, gap = stats.geom.pmf(y + 1, p), 1 - p - p * y
    bracket = 1 + (gap**2 / (1 - p) - 1) / (2 * t)
    expected = [plug_in, plug_in * bracket, plug_in * (bracket + 2 * gap / t)]
    expected += [geometric_joint(t, 357, every, power)[y] for power in (0, 2)]
    found = predicted([seq.PlugIn(family), *predictors], data, y)
    np.testing.assert_allclose(found, expected, 1e-8)


@pytest.mark.slow
def test_a_long_float32_stream_keeps_the_correction_to_the_plug_in(float32):
    data = np.random.default_rng(0).geometric(0.2, 200_000) - 1
    y = np.array([0, 4, 60])
    (found,) = predicted([seq.JointSNML(Geometric())], data, y)
    np.testing.assert_allclose(
        found, geometric_joint(len(data), data.sum(), np.arange(400))[y], 1e-5
    )


@pytest.mark.parametrize(
    ("family", "data"),
    [(Geometric(), [2, 0, 5]), pytest.param(Normal(), [1, 3, 0.5], marks=pytest.mark.slow)],
)
def test_an_infinite_normaliser_is_never_a_number(family, data):
    with pytest.warns(UserWarning, match="normaliser is infinite. Use `JointSNML`"):
        assert np.isnan(seq.prequential(seq.SNML(family), data * 30).losses).all()


@pytest.mark.slow
def test_poisson_in_its_natural_parameter():
    data, y = [9_900, 10_150, 10_010], np.array([9_800, 10_000, 10_300])
    expected = stats.poisson.pmf(y, (sum(data) + y) / 4) / (1 + 1 / 3)
    np.testing.assert_allclose(predicted([seq.SNML(LogRatePoisson())], data, y)[0], expected, 1e-8)


@pytest.mark.slow
def test_bernoulli_from_the_first_step_and_on_the_boundary():
    run = seq.prequential(seq.SNML(Coin()), [1, 1, 0, 1])
    np.testing.assert_allclose(np.exp(-run.losses), [1 / 2, 2 / 3, 1 / 4, 3 / 5])
    run = seq.prequential(seq.JointSNML(Coin()), [1, 1, 0, 1])
    np.testing.assert_allclose(np.exp(-run.losses), [1 / 2, 4 / 5, 4 / 31, 27 / 43])


@pytest.mark.slow
def test_joint_snml_is_bayes_for_the_exponential_family():
    y = np.array([0, 1e-4, 0.3])
    (found,) = predicted([seq.JointSNML(Exponential())], [2e-4], y)
    np.testing.assert_allclose(found, stats.lomax.pdf(y, 1, scale=2e-4), 1e-7)


@pytest.mark.slow
def test_joint_snml_is_bayes_for_the_normal_family():
    (found,) = predicted([seq.JointSNML(Normal())], [100.0, 500.0], y := np.array([-900, 1e4]))
    np.testing.assert_allclose(found, stats.t.pdf(y, 2, 300, 200 * 1.5**0.5), 1e-7)


@pytest.mark.slow
def test_points_that_are_vectors():
    y = np.array([[0.0, 1], [4, -2]])
    (found,) = predicted([seq.SNML(Location())], [[1.0, 0], [3, 2]], y)
    np.testing.assert_allclose(found, stats.norm.pdf(y, [2, 1], 1.5).prod(1), 1e-6)


@pytest.mark.slow
def test_a_total_can_be_differentiated_through_the_normaliser():
    def total(power):
        def log_prior(p):
            return (power - 1) * jnp.log(p) - jnp.log1p(-p) / 2

        predictor = seq.JointSNML(Geometric(), log_prior=log_prior)
        return seq.prequential(predictor, np.array([2, 0, 5, 1]), start=3).total

    above, below = (geometric_joint(3, 7, np.arange(1e5), 1 + h)[1] for h in (1e-5, -1e-5))
    assert jax.jit(jax.grad(total))(1.0) == pytest.approx(np.log(below / above) / 2e-5, rel=1e-6)


@pytest.mark.slow
def test_the_geometry():
    p, family = 0.2, Geometric()

    @jax.jit
    def geometry(p, params):
        return (
            seq.skewness(family, p)[0, 0, 0],
            seq.natural_gradient(family, p, 7),
            seq.posterior_mean(family, p, lambda p: p, 50),
            seq.shift(Normal(), params)["sd"],
        )

    # The posterior is Beta(t, Σx + ½), and the normal family has V = (0, 3σ/4).
    expected = -(2 - p) / (p**3 * (1 - p) ** 2), p * (1 - p - 7 * p), p - p**2 / 100, 3 * 2 / 4
    np.testing.assert_allclose(geometry(p, {"mean": 30.0, "sd": 2.0}), expected, 1e-8)
    with pytest.raises(ValueError, match="interior"):
        seq.fisher(family, 1.5)


def variant(base, **members):
    return type("Mine", (base,), members)()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"fisher": lambda self, p: 1 / p**2}, "methods disagree"),
        pytest.param({"estimate": lambda self, m: 1 / (2 + m)}, "disagree", marks=pytest.mark.slow),
        pytest.param(
            {"support": js.Finite(range(9))}, "does not add up to 1", marks=pytest.mark.slow
        ),
    ],
)
def test_a_wrong_formula_is_reported(members, message):
    with pytest.warns(UserWarning, match=message):
        seq.prequential(seq.Flattened(variant(Geometric, **members)), [2, 0, 5, 1])


@pytest.mark.slow
def test_a_variance_lost_in_rounding_is_reported(float32):
    with pytest.warns(UserWarning, match="Centre the data"):
        seq.prequential(seq.PlugIn(Normal()), [2000.0, 2002.0, 1999.0], start=2)


METHODS = {name: vars(Geometric)[name] for name in seq.Family.__abstractmethods__}


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: variant(seq.Family, support=None), TypeError, "estimate.*fisher"),
        (lambda: variant(seq.Family, **METHODS), TypeError, "declares no `support`"),
        (lambda: variant(Geometric, support=js.Naturals), TypeError, "an instance"),
        (lambda: variant(Geometric, statistic=lambda x: x), ValueError, "`statistic`.*argument"),
        (lambda: variant(Normal, fisher=lambda *_: jnp.ones(2)), ValueError, "`fisher`.*2 × 2"),
        (lambda: variant(seq.Poisson, **METHODS), TypeError, "Subclass `Family` itself"),
        (lambda: seq.Bayes(Geometric()), ValueError, "`JointSNML` and `Flattened`"),
        (lambda: seq.JointSNML(variant(Location, support=js.Sphere())), ValueError, "not a box"),
        (lambda: seq.prequential(seq.PlugIn(Geometric()), [1, 0.5]), ValueError, "1.*`support`"),
        (lambda: seq.prequential(seq.PlugIn(Geometric()), [[1, 2]]), ValueError, "`point_shape`"),
        (lambda: seq.fisher(Normal(), {"mean": 0, "s": 1}), ValueError, "shaped like"),
    ],
)
def test_a_wrong_declaration_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize(
    ("family", "data", "law"),
    [
        (seq.Bernoulli(), [1, 0, 0], stats.bernoulli(1 / 3).logpmf),
        (seq.Categorical(3), [2, 0, 1, 2], lambda x: np.log(0.5)),
        (seq.Poisson(), [3, 0, 1], stats.poisson(4 / 3).logpmf),
        (seq.Exponential(), [3.0, 1.0], stats.expon(scale=2).logpdf),
        (seq.Normal(), [4.0, 0.0], stats.norm(2, 2).logpdf),
        (
            seq.MultivariateNormal(2),
            [[0, 0], [2, 4], [2, 0], [0, 4]],
            stats.multivariate_normal([1, 2], [1, 4]).logpdf,
        ),
    ],
)
def test_the_built_in_families_have_the_same_methods(family, data, law):
    @jax.jit
    def at_the_estimate(data):
        params = family.estimate(jax.vmap(family.statistic)(data).mean(0))
        return family.log_density(params, data[0]), family.fisher(params)

    value, fisher = at_the_estimate(np.array(data))
    assert value == pytest.approx(law(data[0]))
    assert np.linalg.eigvalsh(fisher).min() > 0
    assert family.support is None or family.support.contains(data[0])


def test_the_poisson_density_keeps_its_digits_and_refuses_a_negative_rate(float32):
    log_density = jax.jit(seq.Poisson().log_density)
    assert log_density(1e7, 10_003_000) == pytest.approx(stats.poisson.logpmf(10_003_000, 1e7))
    assert np.isnan(log_density(-1.0, 0))


def test_the_regressions_take_one_row_of_covariates_in_the_same_methods():
    rows, data = np.array([[1.0, 0], [1, 1], [1, 2], [1, 4]]), np.array([1.0, 2, 6, 8])
    linear, logistic = seq.LinearRegression(2), seq.LogisticRegression(2, capacity=1)
    beta, (squares,), *_ = np.linalg.lstsq(rows, data)
    z, variance, chance = rows[2], squares / 4, scipy.special.expit(rows[2] @ beta)

    @jax.jit
    def at_the_estimate(data):
        each = jax.vmap(lambda x, z: linear.statistic(x, covariates=z))(data, rows)
        params = linear.estimate(each.mean(0))
        return (
            params,
            linear.log_density(params, 6.0, covariates=z),
            logistic.log_density(beta, 1, covariates=z),
            logistic.fisher(beta, covariates=z),
        )

    expected = (
        [*beta, variance],
        stats.norm.logpdf(6, z @ beta, variance**0.5),
        np.log(chance),
        chance * (1 - chance) * np.outer(z, z),
    )
    for found, wanted in zip(at_the_estimate(data), expected, strict=True):
        np.testing.assert_allclose(found, wanted)
    with pytest.raises(ValueError, match="needs `covariates`"):
        linear.statistic(1.0)
    with pytest.raises(TypeError, match="no sufficient statistic"):
        logistic.statistic(1)
