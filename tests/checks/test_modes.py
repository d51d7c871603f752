"""The weights of separated modes: `fit` says when a rule cannot see them, and which rules can."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import jaxscore as js
from jaxscore._checks.modes.groups import separations
from tests.support.optional import given, settings, st

RNG, KEY = np.random.default_rng(0), jr.key(0)
IS_LEFT = RNG.random(1000) < 0.2
APART = RNG.normal(size=1000) + np.where(IS_LEFT, -5, 5)
BLIND = "fall into groups.*`NoiseContrastive"


def mixture(weight, x):
    left, right = jnp.log(weight) - (x + 5) ** 2 / 2, jnp.log1p(-weight) - (x - 5) ** 2 / 2
    return jnp.logaddexp(left, right)


def step_once(rule, data, **options):
    network = eqx.nn.MLP("scalar", "scalar", 16, 1, jnp.tanh, key=KEY)
    model = lambda network, x, *_: network(x)  # noqa: E731
    return js.fit(rule, model, network, data, batch_size=8, max_steps=1, key=KEY, **options)


@pytest.mark.slow
def test_a_mixture_is_told_of_a_rule_that_finds_its_weight():
    with pytest.warns(
        js.FitWarning, match=BLIND + r"\(reference_mixture\(data, key=key\)\)"
    ) as caught:
        js.fit(js.Hyvarinen(), mixture, 0.5, np.append(APART, [-0.5, 0.5]))
    assert [warning.filename for warning in caught] == [__file__]
    advised = js.NoiseContrastive(js.reference_mixture(APART, key=KEY))
    for rule in advised, js.Contrastive(5.0, num_repeats=4):
        result = js.fit(rule, mixture, 0.5, APART, key=KEY)
        assert result.params == pytest.approx(IS_LEFT.mean(), abs=0.02)
        assert 0.9 < result.stderr / (0.2 * 0.8 / 1000) ** 0.5 < 1.5


@pytest.mark.slow
def test_a_mixture_whose_weight_leaves_its_range_fails_for_that_reason():
    # Only the right group reaches into the gap, so the score falls all the way to a weight of 0.
    data = np.append(APART - 10 * IS_LEFT, [0.5, 1.0])
    with pytest.raises(js.FitError, match=BLIND) as caught:
        js.fit(js.Hyvarinen(), mixture, 0.5, data)
    assert "valid" not in str(caught.value)


@pytest.mark.slow
def test_a_network_is_warned_unless_the_noise_spans_the_gap_or_covariates_explain_it():
    with pytest.warns(js.FitWarning, match=BLIND):
        step_once(js.Denoising(0.3), APART)
    step_once(js.Denoising(4.0), APART)
    step_once(js.Denoising(0.3), APART, check=False)
    step_once(js.Denoising(0.3), APART, covariates=1.0 * IS_LEFT)
    with pytest.warns(js.FitWarning, match=BLIND):
        step_once(js.Denoising(0.3), APART, covariates=RNG.normal(size=1000))


@pytest.mark.slow
def test_contrastive_is_not_trusted_where_no_move_lands_in_the_other_group():
    def mixture(log_odds, x):
        return jnp.logaddexp(log_odds + 5 * x[0], -5 * x[0]) - x @ x / 2

    wide = np.c_[APART, RNG.normal(size=(1000, 3))]
    result = js.fit(js.Contrastive(3.5, num_repeats=4), mixture, 0.0, wide, key=KEY)
    assert abs(result.params - np.log(4)) < 3 * result.stderr < 1
    network = eqx.nn.MLP(20, "scalar", 16, 1, jnp.tanh, key=KEY)
    wider = np.c_[APART, RNG.normal(size=(1000, 19))]
    arguments = js.Contrastive(5.0), lambda network, x: network(x), network, wider
    with pytest.warns(js.FitWarning, match=BLIND):
        js.fit(*arguments, batch_size=8, max_steps=1, key=KEY)


@pytest.mark.slow
def test_rounded_data_are_not_called_groups():
    # These are the first draws of the seed 0, which must not be those of the check's own blur.
    data = np.random.default_rng(0).normal(size=2000).round()
    assert step_once(js.Contrastive(0.5, num_draws=1), data).findings == ()


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(lambda m, x: mixture(0.2, x - m), id="known weights"),
        pytest.param(lambda m, x: -3 * jnp.log1p((x - 5 - m) ** 2 / 5), id="one robust mode"),
        pytest.param(lambda m, x: m * x - (x**2 - 25) ** 2 / 200, id="polynomial"),
    ],
)
@pytest.mark.slow
def test_a_model_that_cannot_weigh_the_groups_is_left_in_peace(model):
    with warnings.catch_warnings(action="error"):
        assert js.fit(js.Hyvarinen(), model, 0.1, APART, covariance=False).converged


LAWS = "normal", "exponential", "standard_cauchy", "uniform", "lognormal"


@settings(max_examples=40)
@given(st.sampled_from(LAWS), st.integers(20, 1500), st.integers(1, 12), st.integers(0, 10**6))
def test_a_law_with_one_mode_has_no_groups(law, rows, width, seed):
    table = getattr(np.random.default_rng(seed), law)(size=(rows, width))
    assert not list(separations(table, 1))


@settings(max_examples=20)
@given(st.integers(1, 40), st.floats(0.1, 0.5), st.integers(0, 10**6))
def test_two_groups_are_found_in_any_direction_and_units(width, share, seed):
    rng = np.random.default_rng(seed)
    direction, side = rng.normal(size=width), np.arange(600) < 600 * share
    table = rng.normal(size=(600, width)) + 14 * np.outer(
        side, direction / np.linalg.norm(direction)
    )
    found = next(separations(table * rng.lognormal(0, 3, width), 1))
    assert min(np.mean(found != side), np.mean(found == side)) < 0.02


def test_one_ring_within_another_is_found():
    angles, radii = RNG.uniform(0, 2 * np.pi, 1000), 10 + APART / 4 + 4 * ~IS_LEFT - 4 * IS_LEFT
    found = next(separations(radii[:, None] * np.c_[np.cos(angles), np.sin(angles)], 1))
    np.testing.assert_array_equal(found, ~IS_LEFT)


@pytest.mark.slow
@pytest.mark.parametrize("activation", [jax.nn.silu, jax.nn.relu], ids=["silu", "relu"])
def test_a_network_learns_the_masses_of_a_ring_of_modes(activation, float32):
    rng, weights = np.random.default_rng(0), np.arange(1, 9) / 36
    centres = 4 * np.exp(2j * np.pi * np.arange(8) / 8)
    data = centres[rng.choice(8, 10_000, p=weights)].view(float).reshape(-1, 2)
    data += 0.3 * rng.normal(size=data.shape)
    network = eqx.nn.MLP(2, "scalar", 64, 3, activation, key=KEY)
    model = lambda network, x: network(x) - x @ x / 50  # noqa: E731
    rule = js.Contrastive([0.2, 0.8, 3.0])
    result = js.fit(rule, model, network, data, batch_size=128, max_steps=2000, key=KEY)
    grid = np.mgrid[-7:7:200j, -7:7:200j].reshape(2, -1).T
    masses = jax.nn.softmax(jax.vmap(model, (None, 0))(result.params, grid))
    nearest = np.argmin(np.abs(grid @ [1, 1j] - centres[:, None]), 0)
    assert np.abs(np.bincount(nearest, masses) - weights).sum() / 2 < 0.05
