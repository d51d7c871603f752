"""Indices that JAX would clamp or wrap in silence, and those that are masked or meant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxscore as js

pytestmark = pytest.mark.usefixtures("float32")
RULE, KEY, RNG = js.Hyvarinen(), jax.random.key(0), np.random.default_rng(0)
GROUPS = np.arange(300) % 3
Y = RNG.normal(GROUPS)
SLOW = pytest.mark.slow
MEANS = [Y[k == GROUPS].mean() for k in range(3)]
LOGS, PAIRS = np.log([0.2, 0.3, 0.5]), RNG.normal(size=(3, 3))


def by_group(means, y, group):
    return -((y - means[group]) ** 2) / 2


def by_scan(pairs, x):
    step = lambda last, state: (state, pairs[last, state])  # noqa: E731
    return jax.lax.scan(step, x[0], x[1:])[1].sum()


@pytest.mark.parametrize(
    ("model", "params", "guide"),
    [
        (lambda logs, x: logs[x], LOGS, [1, 2, 3]),
        (lambda logs, x: logs[x], 0 * LOGS, [1, 2]),
        (lambda pairs, x: pairs[x[:-1], x[1:]].sum(), PAIRS, np.ones((2, 4), int)),
        (by_scan, PAIRS, np.ones((2, 50), int)),
    ],
    ids=["one label", "the last state is in no row", "a chain", "a scan"],
)
def test_labels_from_one_are_refused(model, params, guide):
    for call in js.sample, js.log_normalizer:
        with pytest.raises(ValueError, match=r"index 3 of an axis of length 3.*count from 0"):
            call(model, params, guide, key=KEY, domain=js.Finite((1, 2, 3)))


@pytest.mark.slow
def test_labels_from_one_are_refused_by_fits_and_tests():
    rule, model = js.PseudoLikelihood((1, 2, 3)), lambda logs, x: logs[x]
    calls = [
        lambda: js.fit_path(RULE, by_group, np.zeros(3), Y, covariates=GROUPS + 1, penalized=1),
        lambda: js.goodness_of_fit(rule, model, LOGS, GROUPS + 1, key=KEY, fitted=False),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="index 3 of an axis of length 3"):
            call()
    with pytest.raises(ValueError, match=r"Row 0 .* beyond a table's end.* counted from 0"):
        js.fit(rule, model, np.zeros(3), GROUPS % 2 + 1)


def test_one_bad_label_among_many_rows_is_found():
    groups = np.arange(60_000) % 3
    groups[12_345] = 3
    with pytest.raises(ValueError, match="index 3 of"):
        js.fit(RULE, by_group, np.zeros(3), np.resize(Y, 60_000), covariates=groups)


def test_counts_read_one_past_the_greatest():
    with pytest.raises(ValueError, match=r"Row 2 .* beyond a table's end"):
        js.fit(js.Counts(), lambda logs, x: logs[x], np.zeros(3), GROUPS)


@pytest.mark.parametrize("read", [lambda means, k: means[k], jnp.take], ids=["brackets", "take"])
def test_the_code_of_a_missing_category_is_not_the_last_one(read):
    codes = np.where(np.arange(300) % 7 == 0, -1, GROUPS).astype(np.int8)
    with pytest.raises(ValueError, match="labels -1 and 2 share an entry"):
        js.fit(RULE, lambda p, y, k: -((y - read(p, k)) ** 2), np.zeros(3), Y, covariates=codes)


def test_spins_do_not_index_a_table_of_two():
    with pytest.raises(ValueError, match="labels -1 and 1 share an entry"):
        js.sample(lambda logs, x: logs[x], LOGS[:2], [-1, 1], key=KEY, domain=js.Finite((-1, 1)))


@pytest.mark.slow(keep_every=2)
@pytest.mark.parametrize("code", [-1, 2])
@pytest.mark.parametrize("mask", [lambda keep, a: jnp.where(keep, a, 0), jnp.multiply])
def test_an_index_that_is_masked_is_harmless(code, mask):
    def model(means, y, k):
        return mask(k != code, by_group(means, y, k)) - (k == code) * y**2

    result = js.fit(RULE, model, np.zeros(2), Y, covariates=np.where(GROUPS == 2, code, GROUPS))
    np.testing.assert_allclose(result.estimate, MEANS[:2])


def test_a_negative_label_may_have_an_entry_of_its_own():
    result = js.fit(RULE, by_group, np.zeros(3), Y, covariates=np.where(GROUPS == 2, -1, GROUPS))
    np.testing.assert_allclose(result.estimate, MEANS)


def test_a_window_stays_inside_its_array():
    def model(means, y, k):
        return -((y - jax.lax.dynamic_slice(means, [k], [2]) @ np.array([0, 1])) ** 2) / 2

    frozen = np.array([True, False, False])
    result = js.fit(RULE, model, np.zeros(3), Y, covariates=GROUPS, frozen=frozen)
    np.testing.assert_allclose(result.estimate, [MEANS[0], np.mean(MEANS[1:])])


def test_a_difference_of_states_may_wrap_round():
    model, domain = lambda logs, x: logs[x[0] - x[1]], js.Finite(range(3))
    found = js.log_normalizer(model, 2 * LOGS, [[0, 2], [2, 0]], key=KEY, domain=domain)
    assert found.value == pytest.approx(np.log(3) + logsumexp(2 * LOGS), abs=1e-6)


@pytest.mark.parametrize(
    ("rule", "model", "params", "data", "covariates"),
    [
        (RULE, by_group, LOGS, [0.5, 0.5], np.array([2, 3])),
        pytest.param(js.Counts(), lambda logs, x: logs[x], LOGS, [1, 2], None, marks=SLOW),
        pytest.param(
            js.RatioMatching(range(4)), lambda p, x: p[*x], PAIRS, [[0, 1]], None, marks=SLOW
        ),
        (RULE, lambda p, y, k: y @ p[k, ::-1], PAIRS, np.ones((2, 3)), np.array([2, 3])),
    ],
    ids=["a covariate", "a neighbour", "a table of pairs", "a reversed row"],
)
def test_scores_refuse_what_would_be_clamped(rule, model, params, data, covariates):
    def scores(params):
        return js.score(rule, model, params, np.array(data), covariates=covariates)

    with pytest.raises(ValueError, match=f"(?i)row {len(data) - 1} .*beyond"):
        scores(params)
    assert np.isnan(jax.jit(scores)(params)).tolist() == [False, True][-len(data) :]


@pytest.mark.parametrize(
    "model",
    [
        lambda logs, x: (x < 3) * logs[x] + (x == 3) * logs[2],
        lambda logs, x: jnp.take(logs, x, mode="clip"),
        lambda logs, x: jax.lax.dynamic_slice(logs, [x], [1]).sum(),
    ],
    ids=["masked", "clipped", "a window"],
)
def test_scores_allow_an_index_that_is_meant(model):
    def loss(logs):
        return js.loss(js.PseudoLikelihood(range(4)), model, logs, np.arange(4))

    value, grad = jax.jit(jax.value_and_grad(loss))(LOGS)
    assert value == pytest.approx(-np.log(np.array([2, 3, 5, 5]) / 15).mean())
    np.testing.assert_allclose(grad, np.array([2, 3, 10]) / 15 - [0.25, 0.25, 0.5], atol=1e-6)


HIDDEN = {
    "gradient": js.from_gradient(lambda means, y, k: means[k] - y),
    "checkpoint": jax.checkpoint(lambda means, y, k: -jnp.sum((y - means[k]) ** 2) / 2),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_an_index_is_seen_in_a_gradient_model_and_in_a_checkpoint(name):
    means, y, labels = jnp.arange(3.0), np.ones((3, 2)), np.repeat([[0], [1], [2]], 2, 1)
    with jax.numpy_rank_promotion("raise"):
        found = js.score(js.Hyvarinen(), HIDDEN[name], means, y, covariates=labels)
    np.testing.assert_allclose(found, [-1, -2, -1])
    for call in js.loss, js.fit:
        with pytest.raises(ValueError, match="clamps"):
            call(js.Hyvarinen(), HIDDEN[name], means, y, covariates=labels + 1)
