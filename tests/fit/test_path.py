"""`fit_path` against closed forms, and against conditions for a minimum worked out in NumPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxscore as js

RULE = js.Hyvarinen()
POINTS = np.array([[3.0, 0.5, -2.0], [3.0, 1.5, -2.0], [3.0, 1.0, -5.0], [3.0, 1.0, 1.0]])
MEANS = POINTS.mean(0)


def location(mean, x):
    return -jnp.sum((x - mean) ** 2) / 2


def gaussian(precision, x):
    return -x @ precision @ x / 2


def shrunk(values, thresholds):
    return np.sign(values) * np.maximum(np.abs(values) - thresholds, 0)


def of_location(**options):
    return js.fit_path(RULE, location, np.zeros(3), POINTS, **{"penalized": 1, **options})


def of_gaussian(data, **options):
    identity = np.eye(data.shape[1])
    return js.fit_path(RULE, gaussian, identity, data, penalized=1 - identity, **options)


def chain(rows, size):
    return np.random.default_rng(0).normal(size=(rows, size)).cumsum(1) / np.arange(1, size + 1)


def assert_minimum(at, grad, thresholds, atol):
    np.testing.assert_array_less(np.abs(grad), thresholds + atol)
    np.testing.assert_allclose((grad + thresholds * np.sign(at))[at != 0], 0, atol=atol)


def test_a_location_is_soft_thresholded_at_strengths_in_any_order():
    strengths, multipliers = np.array([0.5, 0, 3, 1, 0.5, 100]), np.array([1, 1, 0.5])
    path = of_location(strengths=strengths, penalized=multipliers.tolist())
    expected = shrunk(MEANS, strengths[:, None] * multipliers)
    np.testing.assert_allclose(path.params, expected, rtol=1e-9)  # The zeros are exact.
    scores = -3 + ((POINTS - expected[:, None]) ** 2).sum(2).mean(1) / 2
    np.testing.assert_allclose(path.objective, scores + strengths * (abs(expected) @ multipliers))
    np.testing.assert_array_equal(path.strengths, strengths)
    assert path.converged.all()


def test_its_own_strengths_begin_at_the_least_that_removes_everything(capsys):
    path = of_location(penalized=np.array([0, 1, 4]), progress=True)
    np.testing.assert_allclose(path.strengths, np.geomspace(1, 1e-3, 50))
    expected = shrunk(MEANS, path.strengths[:, None] * [0, 1, 4])
    np.testing.assert_allclose(path.params[1:], expected[1:], rtol=1e-7)
    assert np.asarray(path.params)[0, 1:].tolist() == [0, 0]
    assert "50/50" in capsys.readouterr().err
    assert "0 to 2 of 2 penalised" in repr(path)


def test_a_start_at_which_the_score_is_exactly_zero():
    x, powers = np.random.default_rng(0).logistic(size=(1000, 1)), np.array([2, 4])
    model = lambda p, x: p @ x**powers  # noqa: E731
    path = js.fit_path(
        RULE, model, np.zeros(2), x[:, 0], penalized=[0, 1], strengths=1e-6, check=False
    )
    slopes, at = powers * x ** (powers - 1), np.asarray(path.params[0])
    grad = slopes.T @ slopes @ at / 1000 + np.mean(powers * (powers - 1) * x ** (powers - 2), 0)
    assert_minimum(at, grad, np.array([0, 1e-6]), 1e-10)


def test_a_frozen_value_may_be_infinite_as_it_may_for_fit():
    def logdensity(params, x):
        return (1 + 1 / params[1]) * location(params[0], x)

    options = {"penalized": (1, 0), "frozen": (False, True), "strengths": 0.5}
    path = js.fit_path(RULE, logdensity, (np.zeros(3), np.inf), POINTS, **options)
    mean = shrunk(MEANS, 0.5)
    np.testing.assert_allclose(path.params[0], [mean])
    score = np.sum((POINTS - mean) ** 2, 1).mean() / 2 - 3
    np.testing.assert_allclose(path.objective, [score + 0.5 * np.abs(mean).sum()])


def test_modules_weights_covariates_and_frozen_entries_in_float32(float32):
    class Model(eqx.Module):
        mean: jax.Array
        link: object

    def logdensity(model, x, offset):
        return location(model.mean, model.link(x) - offset)

    weights, offsets = np.array([2, 0, 1, 1]), np.arange(4.0)
    path = js.fit_path(
        RULE,
        logdensity,
        Model(jnp.array([-7.0, 0, 0]), jnp.asarray),
        POINTS + 1e-9,
        penalized=True,
        strengths=0.1,
        covariates=offsets,
        weights=weights,
        frozen=Model(np.array([True, False, False]), False),
    )
    centred = POINTS + 1e-9 - offsets[:, None]
    expected = np.r_[-7, shrunk(np.average(centred, 0, weights), 0.1)[1:]]
    np.testing.assert_allclose(path.params.mean, [expected], rtol=1e-6)
    assert path.params.mean.dtype == np.float32
    assert path.params.link is jnp.asarray
    score = -3 + np.average(((centred - expected) ** 2).sum(1), weights=weights) / 2
    assert path.objective[0] == pytest.approx(score + 0.1 * abs(expected).sum(), rel=1e-12)


@pytest.mark.parametrize("size", [5, 24], ids=["dense", "iterative"])
def test_both_triangles_of_a_precision_stay_equal(size):
    data = chain(200, size)
    path = of_gaussian(data, strengths=[0.1, 0.01, 0])
    moments, identity = data.T @ data / len(data), np.eye(size)
    precisions = np.asarray(path.params)
    for precision, strength in zip(precisions, path.strengths, strict=True):
        grad = (moments @ precision + precision @ moments) / 2 - identity
        assert_minimum(precision, grad, strength * (1 - identity), 1e-6)
        np.testing.assert_allclose(precision, precision.T, rtol=1e-6)
    np.testing.assert_allclose(precisions[-1] @ moments, identity, atol=1e-8)
    assert 0 < np.count_nonzero(precisions[0]) - size < size * (size - 1)


def test_a_normaliser_that_is_not_finite_everywhere_changes_nothing():
    def normalised(precision, x):
        return gaussian(precision, x) + jnp.log(jnp.diag(precision)).sum()

    data, identity = chain(200, 11), np.eye(11)
    path = js.fit_path(RULE, normalised, identity, data, penalized=1, strengths=0.05)
    precision, moments = np.asarray(path.params)[0], data.T @ data / len(data)
    grad = (moments @ precision + precision @ moments) / 2 - identity
    assert_minimum(precision, grad, 0.05, 1e-7)
    with pytest.raises(ValueError, match="not finite when every penalised parameter is 0"):
        js.fit_path(RULE, normalised, identity, data, penalized=1)


def test_too_few_rows_leave_no_minimum_under_a_weak_penalty():
    # With one row (1, 1), K = t(1, −1)(1, −1)ᵀ costs 2λt and gains 2t. So λ must reach 1.
    data = np.ones((1, 2))
    with pytest.raises(js.FitError, match=r"2 of 3 .* 0\.9, .*falls without limit") as caught:
        of_gaussian(data, strengths=[0.5, 1.1, 0.9])
    for path in caught.value.result, of_gaussian(data, strengths=[0.5, 1.1, 0.9], throw=False):
        assert path.converged.tolist() == [False, True, False]
        np.testing.assert_allclose(path.params[1], np.eye(2), rtol=1e-9)
    with pytest.warns(UserWarning, match="path ends at strength 1. Below it"):
        assert of_gaussian(data).converged.all()


@pytest.mark.slow
def test_a_sparse_ising_model_by_pseudo_likelihood():
    rng, upper = np.random.default_rng(0), np.triu_indices(4, 1)
    spins = rng.choice([-1, 1], (300, 4), p=[0.25, 0.75]).cumprod(1)

    def ising(params, x):
        return params["field"] @ x + params["coupling"] @ (x[upper[0]] * x[upper[1]])

    def fitted(spins, **options):
        start = {"field": np.zeros(4), "coupling": np.zeros(6)}
        penalized, rule = {"field": None, "coupling": 1}, js.PseudoLikelihood((-1, 1))
        return js.fit_path(rule, ising, start, spins, penalized=penalized, **options)

    path = fitted(spins)
    fields, couplings = np.asarray(path.params["field"]), np.asarray(path.params["coupling"])
    for field, coupling, strength in zip(fields, couplings, path.strengths, strict=True):
        matrix = np.zeros((4, 4))
        matrix[upper] = coupling
        slopes = (
            -2 * spins * scipy.special.expit(-2 * spins * (field + spins @ (matrix + matrix.T)))
        )
        grad = (slopes.T @ spins + spins.T @ slopes)[upper] / len(spins)
        assert_minimum(coupling, grad, strength, 1e-8)
        np.testing.assert_allclose(slopes.mean(0), 0, atol=1e-8)
    assert not couplings[0].any()
    assert np.flatnonzero(couplings[10]).tolist() == [0, 3, 5]  # The chain's own links.

    with pytest.raises(js.FitError, match="still moving after 1 step"):
        fitted(spins, strengths=0.01, max_steps=1)
    spins[:, 1] = spins[:, 0]
    with pytest.raises(js.FitError, match=r"1 of 2 .*`coupling\[0\]`.*infinite"):
        fitted(spins, strengths=[0.1, 0])


def test_a_student_t_started_far_away_is_never_said_to_have_converged_there():
    def student(params, x):
        return -2 * jnp.log1p(((x - params[0]) / jnp.exp(params[1])) ** 2 / 3)

    data = 10 + np.random.default_rng(0).standard_t(3, 500)
    options = {"penalized": [0, 1], "strengths": [1, 1e-3], "throw": False}
    near = js.fit_path(RULE, student, np.array([9.0, 0.5]), data, **options)
    np.testing.assert_allclose(near.params, [[10, 0], [10, 0]], atol=0.2)
    assert near.converged.all()
    assert not js.fit_path(RULE, student, np.zeros(2), data, **options).converged.any()


def test_a_parameter_that_enters_squared_is_not_left_at_its_stationary_point():
    def squared(root, x):
        return -((x - root**2) ** 2) / 2

    # (4 − r²)²/2 + λ|r| has a local minimum at 0 for every λ, and the best at r = 1.9 for this one.
    strength = 2 * 1.9 * (4 - 1.9**2)
    path = js.fit_path(RULE, squared, 1.0, [4.0], penalized=1, strengths=[50, strength])
    np.testing.assert_allclose(path.params, [0, 1.9], rtol=1e-8)
    # Unpenalised, 0 is a maximum.
    path = js.fit_path(RULE, squared, 0.0, [4.0], penalized=1, strengths=0)
    np.testing.assert_allclose(np.abs(path.params), 2, rtol=1e-8)
    with pytest.raises(ValueError, match="no slope"):
        js.fit_path(RULE, squared, 1.0, [4.0], penalized=1)


def test_an_unpenalised_constant_is_named():
    def with_constant(params, x):
        return location(params["mean"], x) + params["constant"]

    start, penalized = {"mean": 0, "constant": 5}, {"mean": 1, "constant": 0}
    with pytest.warns(UserWarning, match="do not determine `constant`"):
        path = js.fit_path(RULE, with_constant, start, [2.0], penalized=penalized, strengths=0.5)
    np.testing.assert_allclose([path.params["mean"], path.params["constant"]], [[1.5], [5]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strengths": []}, "one or more"),
        ({"strengths": [1, -1]}, "non-negative"),
        ({"strengths": [np.inf]}, "finite"),
        ({"strengths": [[1.0]]}, "one or more"),
        ({"penalized": -1}, "non-negative"),
        ({"penalized": np.nan}, "finite"),
        ({"penalized": np.ones(2)}, r"shape \(3,\)"),
        ({"penalized": "all"}, "must be a number"),
        ({"penalized": {"mean": 1}}, "structure of `params`"),
        ({"penalized": False}, "0 for every free parameter"),
        ({"max_steps": 0}, "at least 1"),
        ({"weights": [1, 1, -1, 1]}, "Row 2"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        of_location(**options)


def test_stochastic_rules_traces_and_bad_rows_are_refused():
    with pytest.raises(ValueError, match="deterministic rule"):
        js.fit_path(js.Sliced(), location, np.zeros(3), POINTS, penalized=1)
    with pytest.raises(TypeError, match="cannot run under"):
        jax.jit(lambda strength: of_location(strengths=strength))(1.0)
    with pytest.raises(ValueError, match="Row 1"):
        js.fit_path(RULE, lambda a, x: a * jnp.log(x), 1.0, [1.0, -1.0], penalized=1)


def test_it_runs_the_checks_of_fit():
    with pytest.raises(ValueError, match="smooth"):
        js.fit_path(RULE, lambda a, x: -a * jnp.abs(x), 1.0, [-2.0, -1.0, 0.5, 3.0], penalized=1)
