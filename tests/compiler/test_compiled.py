"""Jitted in float32 with XLA's default optimisations, each fast path equals its definition.

The rest of the suite runs in float64 without them, and XLA has miscompiled second derivatives.
The definition runs in float64 in NumPy, out of the compiler's reach.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest

from tests.support.definition import hessian_score
from tests.support.fast_paths import (
    CASES,
    COPIES,
    PATHS,
    RULES,
    as_users_run,
    definition_as_users_run,
    scores_as_users_run,
    shifted_as_users_run,
    shifted_draws_as_users_run,
    sliced_as_users_run,
    sliced_features,
)
from tests.support.interpreter import interpret

# Relative to the largest entry. Rounding stays well below it, and a wrong term well above.
TOLERANCE = 1e-4
# Each case takes seconds to compile, so the others wait for --slow.
QUICK = {"tables", "couplings", "random 0"}


@pytest.fixture(scope="module")
def users_process():
    """A fresh interpreter, since XLA reads its flags only once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name in ("XLA_FLAGS", "JAX_ENABLE_X64", "JAX_DISABLE_MOST_OPTIMIZATIONS"):
                patch.delenv(name, raising=False)
            pool.submit(int).result()
        yield pool


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_value_and_gradient(name, users_process):
    # The cases take turns at the two entry points.
    entry = ("score", "loss")[list(CASES).index(name) % 2]
    running, case = users_process.submit(as_users_run, name, entry), CASES[name]

    def mean(params, rows):
        definition = RULES[case.rule][1]
        scores = jax.vmap(lambda x: definition(lambda y: case.model(params, y), x))(rows)
        return scores.mean(), scores

    grad, scores = interpret(jax.grad(mean, has_aux=True), *map(np.float64, case.inputs()))
    value = np.tile(scores, COPIES) if entry == "score" else scores.mean()
    for got, wanted, scale in zip(running.result(), (value, grad), (scores, grad), strict=True):
        assert got.dtype == np.float32
        assert np.all(np.isfinite(wanted))
        np.testing.assert_allclose(got, wanted, 0, TOLERANCE * max(np.abs(scale).max(), 0.1))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "a product with ones" else pytest.mark.slow)
        for name, case in PATHS.items()
        if case.rule == "plain"
    ],
)
def test_scores_alone(name, users_process):
    running, case = users_process.submit(scores_as_users_run, name), CASES[name]

    def scores(params, rows):
        return jax.vmap(lambda x: hessian_score(lambda y: case.model(params, y), x))(rows)

    (wanted,) = interpret(scores, *map(np.float64, case.inputs()))
    scale = max(np.abs(wanted).max(), 0.1)
    np.testing.assert_allclose(running.result(), np.tile(wanted, COPIES), 0, TOLERANCE * scale)


def test_scores_escape_a_miscompiled_update(users_process):
    weights, rows, found = users_process.submit(shifted_as_users_run).result()
    for (step, count), scores in found.items():
        own, x = np.bincount(np.r_[:step, : 64 - step], weights, 64), rows[:count]
        terms = own + (own * x) ** 2 / 2, np.logaddexp(0, own) - own * x
        np.testing.assert_allclose(scores, np.sum(terms, 2).mean(1), TOLERANCE)


def test_draws_escape_a_miscompiled_update(users_process):
    weights, variances = users_process.submit(shifted_draws_as_users_run).result()
    np.testing.assert_allclose(1 / variances, 1 + np.bincount(np.r_[:8, :56], weights, 64), 0.25)


def test_a_table_of_couplings_escapes_a_miscompiled_sum(users_process):
    params, spins, found = users_process.submit(sliced_as_users_run).result()
    model, flips = jax.vmap(sliced_features, (None, 0)), 1 - 2 * np.eye(65, 64).reshape(-1, 8, 8)
    logs = np.array([model(params, x * flips) for x in spins])
    expected = np.logaddexp(0, logs[:, :-1] - logs[:, -1:]).sum(1).mean()
    assert found == pytest.approx(expected, TOLERANCE)


def test_the_hessian_method_escapes_a_miscompiled_sum(users_process):
    points, traces = users_process.submit(definition_as_users_run).result()
    squares = np.sum((points[:, :, None] - points[:, None]).astype(float) ** 2, -1)
    terms = (8 * squares - 12) * np.exp(-squares) * (1 - np.eye(32))
    np.testing.assert_allclose(traces, terms.sum((1, 2)), TOLERANCE)
