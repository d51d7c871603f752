"""Folds and the BIC, against closed forms worked out in NumPy."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import jaxscore as js
from jaxscore._inference import information

RULE = js.Hyvarinen()
POINTS = np.random.default_rng(0).normal([1, 0.5, 0.1, 0, 0], size=(61, 5))
STRENGTHS = np.random.default_rng(0).permutation(np.geomspace(2, 0.002, 25))
IS_EDGE = np.diff(np.triu_indices(10, 1), axis=0)[0] == 1


def location(mean, x):
    return -jnp.sum((x - mean) ** 2) / 2


def of_location(points=POINTS, **options):
    options = {"penalized": 1, "strengths": STRENGTHS, "check": False, **options}
    return js.fit_path(RULE, location, np.zeros(5), points, **options)


def shrunk(means):
    return np.sign(means) * np.maximum(np.abs(means) - STRENGTHS[:, None], 0)


def scores(means):
    return np.sum((POINTS - means[:, None]) ** 2, 2) / 2 - 5


def test_held_out_scores_and_the_choices_that_they_make():
    folds, weights = np.array(list("abbcccd"))[np.arange(61) % 7], np.arange(61) % 5 / 2
    path = of_location(folds=folds, weights=weights)
    each, shares = [], []
    for label in "abcd":
        inside = weights * (folds == label)
        means = shrunk(np.average(POINTS, 0, weights - inside))
        each.append(np.average(scores(means), 1, inside))
        shares.append(inside.sum() / weights.sum())
    mean = np.array(shares) @ each
    stderr = np.sqrt(shares @ (each - mean) ** 2 / 3)
    np.testing.assert_allclose([path.held_out, path.held_out_stderr], [mean, stderr], rtol=1e-7)
    whole = shrunk(np.average(POINTS, 0, weights))
    np.testing.assert_allclose(path.mean_score, np.average(scores(whole), 1, weights))
    np.testing.assert_array_equal(path.num_nonzero, np.count_nonzero(whole, axis=1))

    best, simple = path.select("best"), path.select("one_stderr")
    assert best.index == mean.argmin()
    assert (
        simple.strength == STRENGTHS[mean <= mean.min() + stderr[best.index]].max() > best.strength
    )
    np.testing.assert_array_equal(simple.params, path.params[simple.index])


def test_folds_follow_the_key_and_compile_nothing_more(compilations):
    key = jax.random.key(1)
    fixed = of_location(folds=2).held_out
    compilations.clear()
    np.testing.assert_array_equal(of_location(folds=2).held_out, fixed)
    singly = of_location(folds=61, strengths=np.zeros(25)).held_out[0]
    assert not compilations
    assert singly == pytest.approx((61 / 60) ** 2 * POINTS.var(0).sum() / 2 - 5)
    assert not np.allclose(of_location(folds=2, key=key).held_out, fixed)


@pytest.mark.parametrize(
    ("folds", "error", "message"),
    [
        (1, ValueError, "at least 2"),
        (62, ValueError, "at most the 61 rows"),
        (0.2, TypeError, "integer"),
        ([0, 1], ValueError, "one label for each"),
        (np.zeros(61), ValueError, "in one fold"),
        (np.r_[np.nan, np.arange(60)], ValueError, "Row 0 of `folds` is missing"),
    ],
)
def test_bad_folds(folds, error, message):
    with pytest.raises(error, match=message):
        of_location(folds=folds)


def test_a_fold_with_no_minimum_is_reported_and_never_chosen():
    def normal(precision, x):
        return -precision * x**2 / 2

    options = {"penalized": 1, "strengths": [2, 0.5], "folds": [0, 0, 1, 1], "check": False}
    with pytest.warns(js.FitWarning, match="NaN at 1 of 2 strengths.*without limit"):
        path = js.fit_path(RULE, normal, 1.0, [0.0, 0.0, 1.0, -1.0], **options)
    assert np.isnan(path.held_out[1])
    assert path.select("best").index == 0


def test_the_bic_of_means_and_what_a_path_keeps():
    path, kept = of_location(), shrunk(POINTS.mean(0)) != 0
    criteria = 61 * scores(kept * POINTS.mean(0)).mean(1) + np.log(61) / 2 * kept @ POINTS.var(0)
    with pytest.raises(ValueError, match="before pickling"):
        pickle.loads(pickle.dumps(path)).select("bic")
    chosen = copy.deepcopy(path).select("bic")
    assert chosen.strength == STRENGTHS[criteria == criteria.min()].min()
    np.testing.assert_allclose(path._refitter._criteria, criteria[np.argsort(-STRENGTHS)])
    assert pickle.loads(pickle.dumps(path)).select("bic").index == chosen.index
    with pytest.raises(ValueError, match="Pass `folds=5`"):
        path.select("best")
    with pytest.raises(ValueError, match="`by` must be"):
        path.select("aic")


def test_the_search_among_large_supports_ends_early(monkeypatch):
    monkeypatch.setattr(information, "FEW_PARAMETERS", 0)
    monkeypatch.setattr(information, "_PATIENCE", 1)
    path = of_location()
    is_worthwhile = 61 * POINTS.mean(0) ** 2 > np.log(61) * POINTS.var(0)
    np.testing.assert_array_equal(path.select("bic").params != 0, is_worthwhile)
    assert np.isinf(path._refitter._criteria[-1])


def test_data_changed_in_place_are_not_refitted():
    path = of_location(points := POINTS.copy())
    points += 1
    with pytest.raises(ValueError, match="changed in place"):
        path.select("bic")


def test_the_bic_of_a_logistic_regression(float32):
    y = 1.0 * (POINTS[:, 0] + POINTS[:, 1] > 1.5)
    z, rule = POINTS[:, 1:3], js.PseudoLikelihood((0, 1))
    options = {"penalized": [0, 1], "strengths": [5, 1e-4], "covariates": z, "check": False}
    path = js.fit_path(rule, lambda b, y, z: y * (z @ b), np.zeros(2), y, **options)
    path.select("bic")
    for found, z in zip(path._refitter._criteria, (POINTS[:, 1:2], POINTS[:, 1:3]), strict=True):
        slope = lambda b, z=z: (scipy.special.expit(z @ b) - y) @ z  # noqa: E731
        logits = z @ scipy.optimize.fsolve(slope, np.zeros(z.shape[1]))
        p = scipy.special.expit(logits)
        trace = np.trace(np.linalg.solve(z.T * p * (1 - p) @ z, z.T * (p - y) ** 2 @ z))
        assert found == pytest.approx(
            np.sum(np.logaddexp(0, logits) - y * logits) + np.log(61) / 2 * trace
        )


def test_check_false_silences_the_checks():
    def padded(p, x):
        return location(p[:5], x) + p[5]

    options = {"penalized": np.arange(6) < 5, "strengths": [0.1]}
    with pytest.warns(js.FitWarning, match="do not determine"):
        js.fit_path(RULE, padded, np.zeros(6), POINTS, **options)
    assert js.fit_path(RULE, padded, np.zeros(6), POINTS, check=False, **options).converged.all()


def is_chain(rule, model, data, **options):
    start, penalized = (np.zeros(45), np.ones(10)), (True, False)
    path = js.fit_path(rule, model, start, data, penalized=penalized, check=False, **options)
    return np.array_equal(path.select("bic").params[0] != 0, IS_EDGE)


@pytest.mark.slow
def test_bic_finds_a_gaussian_chain_in_any_unit():
    def gaussian(p, x):
        return -x @ js.symmetric(p[0], diagonal=p[1]) @ x / 2

    covariance = np.linalg.inv(np.eye(10) + 0.4 * (np.eye(10, k=1) + np.eye(10, k=-1)))
    samples = np.random.default_rng(0).multivariate_normal(np.zeros(10), covariance, (30, 1000))
    small, large = ([is_chain(RULE, gaussian, x * unit) for x in samples] for unit in (1e-3, 1e3))
    assert small == large
    assert np.mean(small) >= 0.75


@pytest.mark.slow
def test_bic_finds_an_ising_chain():
    def ising(p, x):
        return p[1] @ x + x @ js.symmetric(p[0], diagonal=0) @ x / 2

    chances = np.r_[0.5, np.full(9, (1 + np.tanh(0.4)) / 2)]
    samples = np.where(np.random.default_rng(0).random((20, 1000, 10)) < chances, 1, -1).cumprod(2)
    # The default spacing, without the weak strengths, whose dense refits take most of the time.
    rule, strengths = js.PseudoLikelihood((-1, 1)), np.geomspace(0.8, 0.08, 17)
    assert np.mean([is_chain(rule, ising, x, strengths=strengths) for x in samples]) >= 0.75
