"""Narrow types, data far from 0, and sizes past the limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscore as js
import jaxscore.sequential as seq

NOISE, KEY = np.random.default_rng(0).normal(size=300), jax.random.key(0)
NORMAL = seq.Bayes(seq.Normal())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_narrow_type_gives_what_its_values_give_in_float32(dtype, float32):
    rule, rows = js.Hyvarinen(), np.c_[np.ones(300), NOISE[::-1]]
    online = seq.MinimumScore(rule, lambda b, y, z: -((y - z @ b) ** 2) / 2, np.zeros(2, dtype))
    for predictor, data, options in [
        (seq.Bayes(seq.LinearRegression(2)), 1000 + 300 * NOISE, {"covariates": rows}),
        (online, 1000 + 300 * NOISE, {"covariates": rows, "rule": rule}),
        (seq.Bayes(seq.Poisson()), np.round(1000 + 30 * NOISE), {}),
        (seq.SNML(seq.Categorical(70_000)), np.round(1000 + 30 * NOISE), {}),
    ]:
        narrow = {"data": data} | options
        narrow = {k: v.astype(dtype) if k != "rule" else v for k, v in narrow.items()}
        wide = {k: v.astype(np.float32) if k != "rule" else v for k, v in narrow.items()}
        found, expected = (seq.prequential(predictor, **each) for each in (narrow, wide))
        np.testing.assert_allclose(found.losses, expected.losses, 1e-6)
        assert found.total.dtype == predictor.params(found.state).dtype == np.float32


@pytest.mark.parametrize(
    "data",
    [1.7e9 + 10 * NOISE, 1.7e9 + 1e6 * (np.arange(300) > 99) + 50 * NOISE, [2**40, 2**40 + 3]],
    ids=["steady", "step", "integers"],
)
def test_data_whose_spread_float32_would_lose_are_refused(data, float32):
    for call in seq.prequential, seq.change_points:
        with pytest.raises(ValueError, match=r"float32.*Centre the data"):
            call(seq.Switching(NORMAL, hazard=0.01), data)


def test_a_forecast_too_narrow_for_float32_is_refused(float32):
    predictor = seq.Bayes(seq.Normal(variance=100.0))
    with pytest.raises(ValueError, match="Centre the data"):
        predictor.forecast(predictor.update(predictor.init(), 1.7e9)).sample(KEY, 100)


@pytest.mark.parametrize(("x64", "centre"), [(False, 1e6), (True, 1.7e9)])
def test_draws_far_from_0_keep_their_spread(x64, centre):
    with jax.enable_x64(x64):
        draws = NORMAL.forecast(seq.prequential(NORMAL, centre + NOISE).state).sample(KEY, 10_000)
    assert np.asarray(draws, float).std() == pytest.approx(NOISE.std(), rel=0.03)


@pytest.mark.parametrize(
    "request_",
    [
        lambda: NORMAL.forecast(NORMAL.init()).sample(KEY, 10**11),
        lambda: NORMAL.forecast(NORMAL.init()).sample(KEY, (10**5, 10**5)),
        lambda: seq.PlugIn(seq.MultivariateNormal(10**6)),
        lambda: seq.Bayes(seq.MultivariateNormal(2**31 - 1)),
        lambda: seq.Bayes(seq.LinearRegression(10**8), log_prior=lambda p: 0.0),
        lambda: seq.SNML(seq.LogisticRegression(2**31 - 1, capacity=2**31 - 1)),
        lambda: seq.Switching(NORMAL, hazard=0.1, capacity=2**31 - 1),
        lambda: seq.Markov(2, order=10**9),
        lambda: seq.fisher(seq.Categorical(10**5), np.full(10**5 - 1, 1e-5)),
        lambda: seq.Categorical(10**5).fisher(np.full(10**5 - 1, 1e-5)),
        lambda: seq.skewness(seq.Categorical(2000), np.full(1999, 1 / 2000)),
    ],
)
def test_an_absurd_size_is_refused_in_words(request_):
    with pytest.raises(ValueError, match=r"at most|limit is 4 GiB"):
        request_()
