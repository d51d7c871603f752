"""A frequency table gives the results of its repeated rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxscore as js

RULE, RNG = js.Hyvarinen(), np.random.default_rng(0)
DESIGN = np.column_stack([np.ones(24), RNG.normal(size=(24, 2))])
RESPONSE = DESIGN @ [1.0, 0.5, 0.0] + RNG.normal(size=24)
COUNTS, WEIGHTS, LABELS = RNG.integers(0, 9, 24), RNG.uniform(1, 2, 24), np.arange(24) % 12
INDEX = np.repeat(np.arange(24), COUNTS)


def regression(slopes, y, z):
    return -((y - z @ slopes) ** 2) / 2


def both(function, rule=RULE, **options):
    """The results for the table, and for its rows one by one."""
    options, given = options | {"covariates": DESIGN}, (rule, regression, np.zeros(3))
    repeated = {k: v[INDEX] if np.shape(v)[:1] == (24,) else v for k, v in options.items()}
    table = function(*given, RESPONSE, counts=COUNTS, **options)
    return table, function(*given, RESPONSE[INDEX], **repeated)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariance": "sandwich"},
        {"weights": WEIGHTS},
        {"clusters": LABELS, "check": False},
        {"lags": 2},
        {"validation": 0.25, "covariance": True},
        {"rule": js.Denoising(1.0), "key": jax.random.key(0)},
    ],
    ids=["jackknife", "sandwich", "weights", "clusters", "lags", "validation", "noise"],
)
def test_a_fit_equals_that_of_the_repeated_rows(options):
    table, rows = both(js.fit, **options)
    np.testing.assert_allclose(table.covariance, rows.covariance, rtol=1e-7)
    np.testing.assert_allclose(table.validation_history, rows.validation_history)
    assert table.summary() == rows.summary()
    assert repr(table.test(lambda p: p[1:])) == repr(rows.test(lambda p: p[1:]))


def test_minibatches_and_draws_are_those_of_the_repeated_rows():
    options = {"optimizer": optax.sgd(0.1), "batch_size": 30, "max_steps": 9, "check": False}
    table, rows = both(js.fit, **options)
    np.testing.assert_allclose(table.history, rows.history)
    table, rows = both(js.fit, check=False)
    np.testing.assert_array_equal(table._density.table, rows._density.table)


@pytest.mark.parametrize("folds", [30, LABELS % 3], ids=["more than the table's rows", "labels"])
def test_a_path_equals_that_of_the_repeated_rows(folds):
    table, rows = both(js.fit_path, penalized=1, strengths=[2, 0.3, 0.1, 0.01], folds=folds)
    for name in "params", "held_out", "held_out_stderr":
        np.testing.assert_allclose(getattr(table, name), getattr(rows, name), atol=1e-10)
    assert table.select("bic").index == rows.select("bic").index
    np.testing.assert_allclose(table._refitter._criteria, rows._refitter._criteria)


def test_counts_too_large_to_repeat(float32):
    """The log odds of a coin have the variance 1/heads + 1/tails."""
    given = js.PseudoLikelihood((0, 1)), lambda odds, x: odds * x, 0.0, [0, 1]
    options = {"counts": [10**10, 3 * 10**10], "covariance": True}
    result = js.fit(*given, **options)
    assert result.stderr == pytest.approx((4 / 3 / 10**10) ** 0.5, 1e-5)
    assert result.test(jnp.exp).denominator_df == 4 * 10**10 - 1
    half = js.fit(*given, validation=0.5, **options)
    np.testing.assert_allclose(half.stderr, result.stderr * 2**0.5, rtol=1e-3)
    path = js.fit_path(*given, counts=options["counts"], penalized=1, strengths=0, folds=3)
    np.testing.assert_allclose(path.held_out, result.mean_score)
    with pytest.raises(ValueError, match="limit is 4,194,304 rows"):
        js.fit(*given, lags=1, **options)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([1, 0.5], "Row 1 of `counts`.*whole"),
        ([-1, 2], "Row 0 of `counts`"),
        ([1, np.nan], "Row 1 of `counts`"),
        ([0, 0], "sum from 1"),
        ([1, np.inf], "sum from 1"),
        ([1], "`counts` has 1 rows"),
    ],
)
def test_bad_counts_are_named(counts, message):
    with pytest.raises(ValueError, match=message):
        js.fit(RULE, lambda mean, x: -((x - mean) ** 2), 0.0, [1.0, 2.0], counts=counts)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_weights_are_summed_in_a_wide_type(dtype, float32):
    data, weights = np.arange(10**5) % 2 * 2.0, jnp.ones(10**5, dtype)

    def loss(weights):
        return js.loss(RULE, lambda mean, x: -((x - mean) ** 2), 0.0, data, weights=weights)

    np.testing.assert_allclose([loss(weights), jax.jit(loss)(weights)], -2 + 4, rtol=1e-4)
