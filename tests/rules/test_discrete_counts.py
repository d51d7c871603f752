"""The neighbour rule for counts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy.special import softmax

import jaxscore as js
from tests.support.optional import given, settings, st
from tests.test_reference_values import assert_close, cases


def poisson(log_mean, x):
    return jnp.sum(x * log_mean - gammaln(x + 1))


@cases("counts")
def test_reference_values(case):
    inputs, expected = case["inputs"], case["expected"]

    def model(params, x):
        return eval(inputs["log_density"], {"log": jnp.log, "lgamma": gammaln}, {"x": x, **params})

    rule, points = js.Counts(a=inputs["a"], m=inputs["m"]), inputs["points"]
    assert_close(js.score(rule, model, inputs["params"], points), expected["score"], case)
    estimate = np.exp(js.fit(rule, poisson, 0.0, points, covariance=False).estimate)
    assert_close(estimate, expected["poisson_estimate"], case)


@functools.cache
def table_scores(a, m):
    """The scores of 0 to 3, for a table of ℓ on a support that ends there."""

    def model(table, x):
        return jnp.where(x < 0, jnp.nan, jnp.append(table, -jnp.inf)[x])

    return jax.jit(lambda table: js.score(js.Counts(a=a, m=m), model, table, np.arange(4)))


tables = st.lists(st.floats(-2, 2), min_size=4, max_size=4).map(np.array)


@pytest.mark.parametrize(("a", "m"), [(2, 2), (0, 3), (-1, 0.5)])
@settings(max_examples=25)
@given(p=tables, q=tables, constant=st.floats(-1e3, 1e3))
def test_by_enumeration_it_is_proper_local_and_homogeneous(a, m, p, q, constant):
    def scores(table):
        return np.asarray(table_scores(a, m)(table))

    ratios, weights = np.exp(np.diff(q)), np.arange(1.0, 4) ** a
    expected = np.r_[weights * ratios**m / m, 0] - np.r_[0, weights * ratios ** (m - 1) / (m - 1)]
    np.testing.assert_allclose(scores(q + constant), expected, rtol=1e-9, atol=1e-9)
    assert softmax(p) @ (scores(q) - scores(p)) >= -1e-9
    assert scores(np.r_[q[:3], np.nan])[1] == scores(q)[1]


def test_the_entries_of_a_point_add_up_and_small_integers_do_not_wrap():
    x, means = np.uint8([[0, 255], [3, 1]]), np.array([[2.0, 250.0], [1.0, 4.0]])
    found = jax.jit(lambda x: js.Counts()(lambda x: poisson(np.log(means), x), x))(x)
    assert found == pytest.approx(2 * np.sum(means**0.5 + x / means**0.5))


def test_a_quadratic_density_takes_the_same_scores():
    x, precision = np.array([0, 2, 1]), np.array([[0.5, 0.2, 0], [0, 0.3, -0.1], [0.1, 0, 0.4]])

    def logdensity(x):
        return -x @ precision @ x

    ups, downs = (
        np.exp([logdensity(x + sign * unit) - logdensity(x) for unit in np.eye(3)])
        for sign in (1, -1)
    )
    expected = np.sum((x + 1) ** 2 * ups**2 / 2 - x**2 / downs)
    assert jax.jit(lambda x: js.Counts(a=2, m=2)(logdensity, x))(x) == pytest.approx(expected)


def test_a_truncated_support_gives_an_unbiased_equation():
    """A binomial without its zero: the population score is flat at the true log-odds."""

    def model(log_odds, x):
        return jnp.log((x > 0) * jnp.exp(x * log_odds - gammaln(x + 1) - gammaln(5 - x)))

    weights = np.array([4, 6, 4, 1]) * 2.0 ** np.arange(1, 5)
    loss = functools.partial(
        js.loss, js.Counts(a=2, m=2), model, data=[1, 2, 3, 4], weights=weights
    )
    slopes = jax.jit(jax.vmap(jax.grad(loss)))(np.log([1.9, 2, 2.1]))
    assert slopes[0] < -0.1 and abs(slopes[1]) < 1e-10 and slopes[2] > 0.1


def test_the_default_is_close_to_maximum_likelihood_on_a_skewed_regression():
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(300), rng.lognormal(size=300)]
    counts = rng.poisson(np.exp(design @ [0.5, 0.15]))
    beta = np.array([0.5, 0.15])
    for _ in range(10):
        means = np.exp(design @ beta)
        information = design.T * means @ design
        beta += np.linalg.solve(information, design.T @ (counts - means))
    model = lambda beta, y, z: poisson(z @ beta, y)  # noqa: E731
    result = js.fit(js.Counts(), model, np.zeros(2), counts, covariates=design, check=False)
    assert np.all(np.abs(result.params - beta) < np.diag(np.linalg.inv(information)) ** 0.5)


def test_a_model_that_indexes_does_not_overflow(float32):
    def model(table, x):
        return table[x] - 1e-10 * x**3

    counts = np.array([5.0, 1290, 3000])
    up, down = (-1e-10 * ((counts + step) ** 3 - counts**3) for step in (1, -1))
    expected = 2 * (counts + 1) ** 0.5 * np.exp(up / 2) + 2 * counts**0.5 * np.exp(down / 2)
    found = js.score(js.Counts(), model, np.zeros(3002), counts.astype(int))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_log_ratios_of_a_thousand():
    def scored(rule, slope, x):
        return jax.value_and_grad(lambda t: rule(lambda y: t * y, x))(slope)

    scores = jax.jit(jax.vmap(scored, (None, 0, 0)))
    slopes, points = np.array([-1000.0, -1000, 1000, 1000]), np.array([0, 3, 0, 3])
    np.testing.assert_array_equal(
        scores(js.Counts(a=2, m=2), slopes, points)[0], [0, 0, np.inf, np.inf]
    )
    large = 2 * np.exp(500)
    np.testing.assert_allclose(
        scores(js.Counts(a=0, m=0.5), slopes, points),
        [[2 * np.exp(-500), large, large, large], [np.exp(-500), -large / 2, large / 2, large / 2]],
    )


@pytest.mark.parametrize("bad", [-1, 2.5])
def test_what_is_not_a_count_is_refused_by_row(bad):
    with pytest.raises(ValueError, match=r"Row 2 .* negative or fractional"):
        js.score(js.Counts(), poisson, 0.0, [0, 1, bad])


def test_a_count_with_no_distinct_neighbour_is_refused(float32):
    with pytest.raises(ValueError, match="too large"):
        js.Counts()(lambda x: -x, np.int64(2**32 + 3))


@pytest.mark.parametrize("setting", [{"m": 1}, {"m": 0}, {"a": np.nan}, {"a": [1, 2]}])
def test_bad_settings_are_refused(setting):
    with pytest.raises((TypeError, ValueError), match=r"`[am]` must be"):
        js.Counts(**setting)
