"""`callback`, `average`, `patience`, the held-out record, and batches from a loader."""

import itertools

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import jaxscore as js
from tests.support.optional import given, settings, st

RULE = js.Hyvarinen()
SAMPLE = np.random.default_rng(3).normal(2.0, 1.0, 60)


def location(mean, x):
    return -((x - mean) ** 2) / 2


def fit(data=SAMPLE, rate=0.01, model=location, rule=RULE, **options):
    options = {"optimizer": optax.sgd(rate), "covariance": False, "check": False} | options
    return js.fit(rule, model, 0.0, data, **options)


def descent(steps, rate=0.01):
    """The mean after so many steps of gradient descent."""
    return SAMPLE.mean() * (1 - (1 - rate) ** np.asarray(steps))


def test_a_callback_sees_every_hundredth_and_can_stop_the_fit():
    seen = []
    result = fit(max_steps=300, callback=lambda now: seen.append(now) or now.step >= 20)
    steps, params, scores, held_out = zip(*seen, strict=True)
    assert steps == tuple(range(3, 22, 3))
    np.testing.assert_allclose(params, descent(steps))
    np.testing.assert_array_equal(scores, result.history[2::3])
    assert set(held_out) == {None}
    assert (result.status, result.converged, result.num_steps) == (js.Status.STOPPED, True, 21)
    assert result.params == params[-1]
    assert (result.best_step, result.validation_history.shape) == (None, (0, 2))


def test_a_callback_stops_a_default_solver_and_runs_in_the_user_s_precision(float32):
    seen = []

    def note(now):
        seen.append((now.step, now.params.dtype, jnp.ones(1).dtype))
        return True

    result = js.fit(RULE, lambda p, x: location(jnp.exp(p), x), -2.0, SAMPLE, callback=note)
    assert seen == [(1, np.float32, np.float32)]
    assert (result.status, result.num_steps, result.stderr) == (js.Status.STOPPED, 1, None)


@pytest.mark.parametrize("decay", [0.0, 0.9])
def test_validation_scores_the_debiased_average_and_the_result_holds_it(decay, tmp_path):
    path = descent(np.arange(1, 101), 0.02)
    averages = [np.average(path[:t], weights=decay ** np.arange(t)[::-1]) for t in range(1, 101)]
    scores = (np.array([0, *averages]) - 1) ** 2 / 2 - 1
    result = fit(rate=0.02, max_steps=100, average=decay, validation=[1.0], patience=None)
    np.testing.assert_allclose(result.validation_history, np.c_[np.arange(101), scores])
    assert (result.best_step, result.status) == (np.argmin(scores), js.Status.MAX_STEPS)
    assert result.params == pytest.approx(averages[result.best_step - 1])
    result.save(tmp_path / "result")
    loaded = js.FitResult.load(tmp_path / "result", like=0.0)
    np.testing.assert_array_equal(loaded.validation_history, result.validation_history)
    assert loaded.best_step == result.best_step


@settings(max_examples=8)
@given(patience=st.integers(1, 60), held_out=st.floats(0.1, 1.2))
@pytest.mark.slow
def test_patience_counts_checks_past_the_best_step(patience, held_out):
    best = int(np.argmin(np.abs(descent(np.arange(100), 0.05) - held_out)))
    result = fit(rate=0.05, max_steps=100, validation=[held_out], patience=patience)
    assert (result.best_step, result.num_steps) == (
        best,
        max(best + patience, np.ceil(1.25 * best)),
    )


@pytest.mark.parametrize(
    "optimizer",
    [optax.MultiSteps(optax.sgd(0.5), 30), optax.chain(optax.sgd(0.5 / 30), optax.apply_every(30))],
    ids=["MultiSteps", "apply_every"],
)
def test_steps_that_only_gather_gradients_cost_no_patience(optimizer):
    result = fit(optimizer=optimizer, max_steps=100, validation=SAMPLE)
    assert result.params == pytest.approx(descent(3, 0.5))
    assert (result.best_step, result.num_steps) == (90, 100)


def test_a_stopped_fit_resumes_with_its_average_and_record_and_with_more_patience(tmp_path):
    options = {"max_steps": 100, "rate": 0.05, "average": 0.8, "validation": [1.0]}
    whole = fit(**options, patience=None)
    options["checkpoint"] = tmp_path / "fit"
    assert fit(**options, callback=lambda now: now.step == 7).num_steps == 7
    assert fit(**options).num_steps == whole.best_step + 10
    resumed = fit(**options, patience=None)
    np.testing.assert_array_equal(resumed.validation_history, whole.validation_history)
    assert (resumed.params, resumed.best_step) == (whole.params, whole.best_step)
    with pytest.raises(ValueError, match="other settings"):
        fit(**options | {"average": 0.9})


class Loader:
    """It fills one buffer again and again, and its last batch is short."""

    def __iter__(self):
        buffer = np.empty(25)
        for batch in np.split(SAMPLE, [25, 50]):
            buffer[: len(batch)] = batch
            yield buffer[: len(batch)]


def halfway(batches):
    """Gradient descent at a rate of a half, where a batch counts for its share of the largest."""
    mean = largest = 0
    for batch in batches:
        largest = max(largest, len(batch))
        mean += np.sum(batch - mean) / largest / 2
    return mean


def test_a_loader_starts_again_and_an_iterator_ends_the_fit():
    batches = np.split(SAMPLE, [25, 50])
    result = fit(Loader(), 0.5, max_steps=8, check=True)
    assert result.params == pytest.approx(halfway((batches * 3)[:8]))
    assert result.mean_score == pytest.approx(np.mean((SAMPLE - result.params) ** 2) / 2 - 1)
    assert result.status is js.Status.MAX_STEPS
    assert "not a stream of batches" in fit(Loader(), max_steps=1, covariance="auto").summary()
    result = fit(iter(Loader()), 0.5, max_steps=1000, validation=SAMPLE)
    assert result.params == pytest.approx(halfway(batches))
    assert (result.status, result.num_steps, result.best_step) == (js.Status.STOPPED, 3, 3)


def test_no_batch_is_read_beyond_the_last_step_and_a_later_one_may_be_wider():
    batches = [np.full(5000, 1.0), np.full(3, 2.0), np.arange(6000.0), np.zeros(1)]
    source = iter(batches)
    assert fit(source, 0.5, max_steps=3).params == pytest.approx(halfway(batches[:3]))
    assert next(source) is batches[3]


def test_batches_bring_names_covariates_and_weights_on_one_scale():
    # The gradient is minus the batch's share of the weighted mean, so an epoch adds up to that.
    weights, sizes = np.arange(60.0), np.linspace(1, 2, 60)
    parts = (np.split(array, 4) for array in (SAMPLE, sizes, weights))
    batches = (
        {"data": {"y": y}, "covariates": c, "weights": w} for y, c, w in zip(*parts, strict=True)
    )
    result = fit(batches, 1 / 4, lambda t, x, c: t * x["y"] * c, js.log_score, max_steps=4)
    assert result.params == pytest.approx(np.average(SAMPLE * sizes, weights=weights))


@pytest.mark.slow
def test_a_fit_on_an_iterator_resumes_from_where_the_caller_puts_it(tmp_path):
    def noisy(mean, x, *, key):
        return location(mean + jr.normal(key), x)

    def batches(first):
        return ({"data": SAMPLE[i : i + 5], "weights": np.arange(5) + i} for i in range(first, 9))

    options = {"model": noisy, "rule": js.Denoising(0.5), "key": jr.key(0), "max_steps": 9}
    whole = fit(batches(0), **options)
    options["checkpoint"] = tmp_path / "fit"
    fit(batches(0), **options, callback=lambda now: now.step == 4)
    with pytest.raises(ValueError, match="another model"):
        fit(batches(4), **options | {"model": lambda mean, x: 2 * location(mean, x)})
    with pytest.warns(js.FitWarning, match="caller's to restore.*skip 4 batches"):
        resumed = fit(batches(4), **options)
    np.testing.assert_allclose(resumed.history, whole.history, rtol=1e-13)


@pytest.mark.slow
def test_a_resumed_loader_is_told_of_another_learning_rate(tmp_path):
    fit(Loader(), max_steps=3, checkpoint=tmp_path / "fit")
    with pytest.warns(js.FitWarning, match="another optimiser or learning rate"):
        fit(Loader(), 0.02, max_steps=3, checkpoint=tmp_path / "fit")


def test_the_checks_see_the_first_batches():
    with pytest.raises(ValueError, match="not smooth enough"):
        fit(Loader(), model=lambda m, x: -jax.nn.relu(x - m - 2), max_steps=5, check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average": 1.0}, "decay below 1"),
        ({"average": 0.9, "optimizer": None}, "pass `optimizer` or `batch_size`"),
        ({"patience": 0}, "at least 1"),
        ({"callback": lambda: None}, r"callback\(progress\)"),
        ({"data": Loader(), "max_steps": None}, "pass `max_steps`"),
        ({"data": Loader(), "batch_size": 5}, "leave `batch_size` out"),
        ({"data": Loader(), "weights": SAMPLE}, "leave `weights` out"),
        ({"data": Loader(), "validation": 0.2}, "other rows"),
        ({"data": Loader(), "covariance": True}, "need all the rows"),
        ({"data": iter([])}, "no batch"),
        ({"data": iter([[SAMPLE]])}, "TensorDataset"),
        ({"data": iter([{"data": SAMPLE, "labels": SAMPLE}])}, "may have 'covariates'"),
        ({"data": iter([SAMPLE, SAMPLE[:, None]])}, "batch 1.*Only the number of rows"),
        ({"data": itertools.chain([np.ones(5000)], [[1, np.nan]])}, "batch 1.*Row 1 of `data`"),
    ],
)
def test_bad_settings_and_batches_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**{"max_steps": 3} | options)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(optax.cosine_decay_schedule(0.5, 1500))])
def test_a_noisy_plateau_does_not_cut_a_schedule_short(optimizer):
    result = fit(optimizer=optimizer, batch_size=2, max_steps=1500, validation=SAMPLE, patience=2)
    assert result.status is js.Status.MAX_STEPS
    assert result.params == pytest.approx(SAMPLE.mean(), abs=0.01)


def test_overfitting_stops_a_schedule():
    result = fit(optimizer=None, batch_size=30, max_steps=5000, validation=[0.5])
    assert (result.status, result.num_steps < 1500) == (js.Status.STOPPED, True)
    assert result.params == pytest.approx(0.5, abs=0.15)
