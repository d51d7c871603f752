import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.special
import scipy.stats
from matplotlib.figure import Figure
from sklearn.model_selection import GridSearchCV

import jaxscore as js
from jaxscore.models import Directional
from jaxscore.models._directional import _log_normalizer
from jaxscore.models._pictures import sphere
from tests.models.support import passes_sklearn_checks
from tests.support.optional import given, settings, st

LAW = scipy.stats.vonmises_fisher(np.array([2, -1, 2]) / 3, 5)
ROWS = LAW.rvs(300, random_state=0)


def grid(count=400):
    """Gauss's rule in the height, and even steps round it."""
    heights, weights = np.polynomial.legendre.leggauss(count)
    z, turn = np.meshgrid(heights, np.exp(2j * np.pi * np.arange(count) / count))
    around = np.sqrt(1 - z**2) * turn
    points = np.stack([around.real, around.imag, z], -1).reshape(-1, 3)
    return points, np.tile(weights, count) * 2 * np.pi / count


POINTS, WEIGHTS = grid()


def test_von_mises_fisher_has_its_closed_forms_in_the_user_s_names():
    lengths = np.random.default_rng(0).lognormal(0, 5, (300, 1))
    frame = pl.DataFrame(ROWS * lengths, ["east", "north", "up"])
    model = pickle.loads(pickle.dumps(Directional().fit(frame)))
    theta = 2 * np.linalg.solve(np.eye(3) - ROWS.T @ ROWS / 300, ROWS.mean(0))
    np.testing.assert_allclose(model.linear_, theta, 1e-9)
    assert model.result_.names == ["theta[east]", "theta[north]", "theta[up]"]
    law = scipy.stats.vonmises_fisher(theta / np.linalg.norm(theta), model.concentration_)
    np.testing.assert_allclose(model.score_samples(frame[:, ::-1]), law.logpdf(ROWS), atol=1e-8)
    draws = model.sample(4000, 0)
    assert draws.columns == frame.columns
    np.testing.assert_allclose(draws.to_numpy().mean(0), ROWS.mean(0), atol=0.04)
    assert {"+east", "+up"} <= {text.get_text() for text in model.plot().texts}


def test_rows_with_gaps_are_left_out_and_counted():
    rows = np.r_[[[np.nan, 1, 2], [np.nan, np.nan, 3]], ROWS]
    with pytest.warns(js.FitWarning, match="^2 of the 302 rows .* {0: 2, 1: 1}") as said:
        score = (model := Directional().fit(rows)).score(rows)
    theta = 2 * np.linalg.solve(np.eye(3) - ROWS.T @ ROWS / 300, ROWS.mean(0))
    law = scipy.stats.vonmises_fisher(theta / np.linalg.norm(theta), np.linalg.norm(theta))
    np.testing.assert_allclose(model.score_samples(rows), [np.nan, np.nan, *law.logpdf(ROWS)])
    assert len(said) == 2 and score == pytest.approx(law.logpdf(ROWS).mean())


@pytest.mark.parametrize("seed", range(4))
def test_a_sphere_is_seen_from_outside_and_alike_whatever_the_draws_and_order_of_columns(seed):
    rows = LAW.rvs(30, seed)
    axes = [
        sphere(rows[:, order], LAW.rvs(99, own)[:, order], names, False, Figure().subplots())
        for own, order, names in [(5, [0, 1, 2], "xyz"), (6, [1, 0, 2], "yxz")]
    ]
    first, second = (np.asarray(ax.collections[-1].get_offsets()) for ax in axes)
    np.testing.assert_allclose(first, second, atol=1e-9)
    near = np.argsort(-rows @ LAW.mu)[:3]  # They turn anticlockwise if their determinant is over 0.
    assert np.linalg.det(np.c_[first[near], np.ones(3)]) * np.linalg.det(rows[near]) > 0


def test_fisher_bingham_is_normalised_whatever_the_order_of_columns():
    model, other = (Directional("fisher_bingham").fit(rows) for rows in (ROWS, ROWS[:, ::-1]))
    assert np.exp(model.score_samples(POINTS)) @ WEIGHTS == pytest.approx(1)
    np.testing.assert_allclose(other.quadratic_[::-1, ::-1], model.quadratic_, atol=1e-9)
    np.testing.assert_allclose(other.linear_[::-1], model.linear_, atol=1e-9)


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_the_normaliser_is_the_integral(seed):
    rng = np.random.default_rng(seed)
    linear, matrix = (rng.normal(size=size) * 10 ** rng.uniform(-2, 2.5) for size in (3, (3, 3)))
    logs = np.sum(POINTS * (linear + POINTS @ (matrix + matrix.T)), 1)
    expected = scipy.special.logsumexp(logs, b=WEIGHTS)
    assert _log_normalizer(linear, matrix + matrix.T) == pytest.approx(expected, abs=1e-7)


def test_one_column_is_an_angle_and_is_drawn_as_a_rose():
    angles = pd.Series(np.random.default_rng(0).vonmises(3, 2, 500), name="wind")
    model = Directional().fit(angles)
    mean = np.arctan2(*model.linear_[::-1])
    expected = scipy.stats.vonmises.logpdf(angles, model.concentration_, mean)
    np.testing.assert_allclose(model.score_samples(angles), expected, atol=1e-9)
    assert np.cos(model.sample(999, 0)["wind"] - 3).mean() == pytest.approx(0.7, abs=0.06)
    x, y = model.plot().lines[0].get_data()
    assert np.trapezoid(x, y) == pytest.approx(1 / 2, abs=1e-3)  # ∫ r²/2


@pytest.mark.slow
def test_axes_recorded_by_one_end_are_drawn_at_both_and_lose_a_search():
    rows = ROWS + 3 * LAW.mu
    model = Directional("bingham").fit(rows)
    draws, chances = model.sample(4000, 0), np.exp(model.score_samples(POINTS)) * WEIGHTS
    np.testing.assert_allclose(draws.mean(0), 0, atol=0.05)
    np.testing.assert_allclose(draws.T @ draws / 4000, POINTS.T * chances @ POINTS, atol=0.02)
    search = GridSearchCV(Directional(), {"family": ["bingham", "von_mises_fisher"]}, cv=2)
    assert search.fit(rows).best_params_ == {"family": "von_mises_fisher"}


@pytest.mark.parametrize(
    ("family", "rows", "message"),
    [
        ("kent", ROWS, "`family` must be one of"),
        ("bingham", ROWS * [1, 1, 0], "vary in 2 dimensions"),
        ("bingham", np.eye(31), "at most 30 columns"),
        ("von_mises_fisher", [[1, 2], [2, 4]], "vary in 1 dimensions"),
        ("von_mises_fisher", [[np.nan, 1], [1, 2], [0, 0]], "Row 2 is all 0"),
        ("von_mises_fisher", [[1, np.nan], [np.nan, 0]], "Every row has a gap"),
        ("von_mises_fisher", [[10], [350]], "Convert degrees"),
    ],
)
def test_bad_requests_name_their_cause(family, rows, message):
    with pytest.raises(ValueError, match=message):
        Directional(family).fit(rows)


def test_latitudes_and_longitudes_are_not_taken_for_vectors():
    with pytest.raises(ValueError, match=r"sin\(lat\)"):
        Directional().fit(pd.DataFrame({"Longitude": [10, 20], "Latitude": [5, -5]}))


@pytest.mark.slow
def test_scikit_learn_s_checks():
    passes_sklearn_checks(Directional(), {"check_estimators_dtypes": "it has a row of zeros"})


def both_ends(concentration, share):
    rows = scipy.stats.vonmises_fisher(LAW.mu, concentration).rvs(300, random_state=0)
    return np.where(np.arange(300)[:, None] < 300 * share, rows, -rows)


@pytest.mark.parametrize(("concentration", "share"), [(200, 0.5), (20, 0.8), (2000, 0.8)])
def test_clusters_at_both_ends_of_an_axis_get_the_moments_of_the_rows(concentration, share):
    """Score matching cannot weigh the two, and gives one of them nearly all the mass."""
    rows = both_ends(concentration, share)
    with pytest.warns(js.FitWarning, match="maximum likelihood") as said:
        model = Directional("fisher_bingham").fit(rows)
    chances = np.exp(model.score_samples(POINTS)) * WEIGHTS
    np.testing.assert_allclose(chances @ POINTS, rows.mean(0), atol=1e-5)
    np.testing.assert_allclose(POINTS.T * chances @ POINTS, rows.T @ rows / 300, atol=1e-5)
    assert len(said) == 1 and said[0].filename == __file__


def test_reversed_rows_widen_von_mises_fisher():
    """By score matching their mean log-density is −47."""
    with pytest.warns(js.FitWarning, match="maximum likelihood"):
        model = Directional().fit(rows := both_ends(200, 0.8))
    direction, concentration = scipy.stats.vonmises_fisher.fit(rows)
    np.testing.assert_allclose(model.linear_, concentration * direction, 1e-6)


@pytest.mark.slow
def test_crossed_axes_get_the_bingham_law_with_their_moments():
    angles = np.random.default_rng(0).normal(np.repeat([0, np.pi / 2], [240, 60]), 0.05)
    with pytest.warns(js.FitWarning, match="maximum likelihood"):
        model = Directional("bingham").fit(angles[:, None])
    concentration, mean, _ = scipy.stats.vonmises.fit(2 * angles, fscale=1)
    expected = scipy.stats.vonmises.logpdf(2 * angles, concentration, mean)
    np.testing.assert_allclose(model.score_samples(angles[:, None]), expected, atol=1e-6)


def test_one_tight_cluster_keeps_its_mass_under_fisher_bingham():
    """With θ and A both free, these rows' mean log-density is −367."""
    law = scipy.stats.vonmises_fisher([0, 0, 1], 100)
    with pytest.warns(js.FitWarning, match="Kent's law"):
        model = Directional("fisher_bingham").fit(rows := law.rvs(200, random_state=1))
    assert model.score(rows) == pytest.approx(law.logpdf(rows).mean(), abs=0.05)
    assert model.concentration_ == pytest.approx(100, rel=0.25)
