"""A start far from the data is overcome or named, and a failure names its real cause."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.scipy.stats import norm

import jaxscore as js
from jaxscore._fit.homotopy import _extrapolated

RULE, START = js.Hyvarinen(), {"df": 1.0, "mu": 0.0, "sigma": 1.0}
T5 = np.random.default_rng(0).standard_t(5, 400)


def student(p, x):
    return -(p["df"] + 1) / 2 * jnp.log1p(((x - p["mu"]) / p["sigma"]) ** 2 / p["df"])


def assert_is_students_estimate(result, location, scale):
    def mean_score(p):
        square, spread = (T5 - p[1]) ** 2, p[0] * p[2] ** 2
        return (p[0] + 1) * np.mean(((p[0] + 3) * square / 2 - spread) / (spread + square) ** 2)

    best = scipy.optimize.minimize(mean_score, [5, 0, 1], method="Nelder-Mead", tol=1e-11).x
    df, mu, sigma = result.estimate
    np.testing.assert_allclose([df, (mu - location) / scale, abs(sigma) / scale], best, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("location", "scale"), [(170, 10), (5e6, 1e5), (1, 1e-4)])
def test_a_student_law_is_found_in_any_units(location, scale):
    result = js.fit(RULE, student, START, location + scale * T5)
    assert_is_students_estimate(result, location, scale)


@pytest.mark.slow
def test_a_checkpoint_of_a_fit_that_started_again_resumes(tmp_path):
    first, second = (
        js.fit(RULE, student, START, 2 * T5 - 3e4, checkpoint=tmp_path / "fit") for _ in range(2)
    )
    assert "second start" in first.summary()
    assert first.history.tolist() == second.history.tolist()
    assert_is_students_estimate(second, -3e4, 2)


@pytest.mark.slow
def test_a_density_that_overflows_at_the_start_is_fitted():
    def gumbel(p, x):
        return -(z := (x - p[0]) / p[1]) - jnp.exp(-z)

    result = js.fit(RULE, gumbel, [0, 1], np.random.default_rng(0).gumbel(-2000, 3, 400))
    assert np.all(np.abs(result.estimate - [-2000, 3]) < 3 * np.array(result.stderr))


@pytest.mark.slow
@pytest.mark.parametrize("power", [1, -1], ids=["covariance", "precision"])
def test_a_cholesky_factor_is_found_for_columns_of_unlike_scales(power):
    rng, lower = np.random.default_rng(0), np.tril_indices(4)
    data = rng.normal(size=(200, 4)) @ (np.eye(4) + 0.4) * [30, 1, 0.1, 1e-3] + [46, 10, 3.3, 1]

    def model(p, x):
        factor, centred = jnp.zeros((4, 4)).at[lower].set(p["factor"]), x - p["mean"]
        z = jnp.linalg.solve(factor, centred) if power == 1 else centred @ factor
        return -z @ z / 2

    result = js.fit(RULE, model, {"factor": np.eye(4)[lower], "mean": np.zeros(4)}, data)
    factor = np.zeros((4, 4))
    factor[lower] = result.estimate[:-4]
    expected = np.linalg.matrix_power(np.cov(data.T, ddof=0), power)
    np.testing.assert_allclose(factor @ factor.T, expected, 1e-5)
    np.testing.assert_allclose(result.estimate[-4:], data.mean(0), 1e-7)


@pytest.mark.slow
def test_a_start_that_cannot_be_mended_is_told_where_the_data_are():
    def mixture(p, x):
        return jnp.log(jnp.array([p["w"], 1 - p["w"]]) @ norm.pdf(x, p["mu"], p["sigma"]))

    rng = np.random.default_rng(0)
    data = np.where(rng.uniform(size=2000) < 0.35, rng.normal(55, 6, 2000), rng.normal(80, 6, 2000))
    words = rf"start is far from the data.*{data.mean():.6g}.*{data.std():.6g}"
    start = {"mu": np.array([0.0, 1.0]), "sigma": np.ones(2), "w": 0.5}
    with pytest.raises(ValueError, match=words):
        js.fit(RULE, mixture, start, data)


@pytest.mark.filterwarnings("ignore::jaxscore.FitWarning")
@pytest.mark.parametrize("value", [0.0, 3.7])
def test_a_constant_column_is_named_with_its_own_scale(value):
    def model(p, x):
        return -jnp.exp(p["log_precision"]) @ (x - p["mu"]) ** 2 / 2

    data = np.column_stack([T5, np.full(400, value), 50 + T5[::-1]])
    with pytest.raises(js.FitError, match=r"column 1 .* constant.*along `log_precision\[1\]`\."):
        js.fit(RULE, model, {"log_precision": np.zeros(3), "mu": np.zeros(3)}, data)


def test_lines_and_powers_are_extended_exactly():
    def point(time):
        return np.array([3 - 2 * time, -(5.0**time), 0])

    path = [(time, point(time)) for time in (0, 0.1, 0.3)]
    np.testing.assert_allclose(_extrapolated(path, 2), point(2))
