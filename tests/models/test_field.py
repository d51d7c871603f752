import itertools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import scipy.spatial
import scipy.special
import scipy.stats
from sklearn.utils import estimator_checks

import jaxscore as js
from jaxscore.models import Field
from jaxscore.models._markov import Autologistic


def nearby(count, radius):
    """Sites at random, with weights that fall with distance. Some have no neighbour."""
    places = np.random.default_rng(0).random((count, 2))
    distances = scipy.spatial.distance.cdist(places, places)
    return np.where((distances < radius) & (distances > 0), 1.5 - distances / radius, 0)


A, RNG = nearby(80, 0.15), np.random.default_rng(1)
FRAME = pd.DataFrame({"height": RNG.normal(900, 200, 80), "soil": RNG.choice(["a", "b"], 80)})
TERMS = np.c_[np.ones(80), FRAME["height"], FRAME["soil"] == "b"]
Y = TERMS @ [1, 0.004, -1] + np.linalg.solve(np.eye(80) - 0.1 * A, RNG.normal(size=80))


def test_a_real_map_has_the_estimates_density_and_draws_of_its_normal_law():
    model = Field(scipy.sparse.csr_matrix(A), formula="crop ~ height + soil")
    model = pickle.loads(pickle.dumps(model.fit(frame := FRAME.assign(crop=Y))))
    assert model.result_.names == ["Intercept", "height", "soil[T.b]", "coupling", "log_sd"]

    def law(p):
        precision = (np.eye(80) - p[3] * A) * np.exp(-2 * p[4])
        return scipy.stats.multivariate_normal(TERMS @ p[:3], np.linalg.inv(precision))

    fitted, errors = model.result_.estimate, model.result_.table()["stderr"]
    assert model.score(frame) == pytest.approx(law(fitted).logpdf(Y))
    # Maximum likelihood has a σ² and a covariance that are smaller by 77/80.
    best, steps = fitted + np.eye(5)[4] * np.log(77 / 80) / 2, np.diag(errors) / 1000
    logs = np.array([[law(best + a + b).logpdf(Y) for a in (*steps, *-steps)] for b in steps])
    back = np.array([[law(best + a - b).logpdf(Y) for a in (*steps, *-steps)] for b in steps])
    np.testing.assert_allclose(logs.diagonal(), back.diagonal(5), atol=1e-7, rtol=0)
    curvature = (logs[:, 5:] + back[:, :5] - logs[:, :5] - back[:, 5:]) * 1e6 / 4
    np.testing.assert_allclose(np.linalg.inv(curvature).diagonal(), 77 / 80, 2e-3)
    draws = model.sample(20_000, 0)
    np.testing.assert_allclose(draws.mean(0), law(fitted).mean, atol=0.08)
    np.testing.assert_allclose(np.cov(draws.T), law(fitted).cov, atol=0.15)
    raised = model.sample(1, 0, X=frame.assign(height=frame["height"] + 100)) - model.sample(1, 0)
    np.testing.assert_allclose(raised, 100 * model.coef_[1])
    ax = model.plot()
    np.testing.assert_allclose(ax.collections[0].get_array(), Y)


@pytest.mark.slow
def test_a_map_so_smooth_that_score_matching_has_no_law_gets_one():
    y = np.linalg.solve(np.diag(A.sum(1) + 0.01) - A, Y - Y.mean())
    limit, rest = 1 / np.linalg.eigvalsh(A)[-1], y - y.mean()
    model = Field(A).fit(None, y)
    assert 0 < model.coupling_ < limit < rest @ A @ rest / np.sum((A @ rest) ** 2)
    assert np.isfinite(model.score(None, y))


def test_a_hill_whose_coupling_is_all_but_at_its_limit_has_the_likeliest_law():
    chain, side = np.eye(20, k=1) + np.eye(20, k=-1), np.sin(np.linspace(0.1, 3, 20))
    lattice = np.kron(chain, np.eye(20)) + np.kron(np.eye(20), chain)
    y = np.outer(side, side).ravel() + np.random.default_rng(0).normal(0, 0.01, 400)
    values, vectors = np.linalg.eigh(lattice)
    gaps = np.geomspace(1e-10, 1e-2, 10_000)
    precisions, z, ones = 1 - np.outer(1 - gaps, values / values[-1]), y @ vectors, vectors.sum(0)
    squares = precisions @ z**2 - (precisions @ (z * ones)) ** 2 / (precisions @ ones**2)
    best = gaps[np.argmax(np.log(precisions).mean(1) - np.log(squares))]
    assert 1 - Field(lattice).fit(None, y).coupling_ * values[-1] == pytest.approx(best, rel=0.01)


@pytest.mark.slow
def test_a_binary_map_has_the_estimates_and_errors_of_the_general_pseudo_likelihood():
    y, labels = 1.0 * (np.median(Y) < Y), np.where(np.median(Y) < Y, "sick", "healthy")
    model = Field(A, formula="height + soil").fit(pl.DataFrame(FRAME.to_dict("list")), labels)

    def logdensity(p, y):
        return y @ (TERMS @ p[:3]) + p[3] * y @ A @ y / 2

    expected = js.fit(js.PseudoLikelihood((0, 1)), logdensity, np.zeros(4), y[None])
    np.testing.assert_allclose(model.result_.estimate, expected.estimate, 1e-6)
    np.testing.assert_allclose(model.result_.covariance, expected.covariance, 1e-6)
    assert {*model.sample(2, 0).ravel()} == {"healthy", "sick"}
    with pytest.raises(ValueError, match="'dead', which `fit` did not see"):
        model.score(FRAME, ["dead"] * 80)


@pytest.mark.slow(keep_every=2)
@pytest.mark.parametrize("coupling", [-1, 2.5], ids=["frustrated", "two phases"])
def test_binary_draws_and_densities_are_those_of_every_map_listed(coupling, monkeypatch):
    monkeypatch.setattr("jaxscore.models._markov._AT_ONCE", 2**13)
    graph, maps = nearby(10, 0.6), np.array([*itertools.product((0, 1), repeat=10)])
    law, means = Autologistic(scipy.sparse.coo_array(graph)), 0.1 - coupling * graph.sum(1) / 2
    logs = scipy.special.log_softmax(np.sum(maps * (means + coupling * maps @ graph / 2), 1))
    assert law.log_prob(maps[77], means, coupling) == pytest.approx(logs[77], abs=0.05)
    draws = 1.0 * law.draw(1500, np.random.default_rng(0), means, coupling)
    np.testing.assert_allclose(draws.T @ draws / 1500, maps.T * np.exp(logs) @ maps, atol=0.04)


@pytest.mark.parametrize(
    ("neighbours", "y", "message"),
    [
        (A[:5], Y, "square matrix"),
        (0 * A, Y, "0 entries"),
        (A + np.eye(80), Y, "its own neighbour"),
        (np.triu(A), Y, "must be symmetric"),
        (A[:70, :70], Y, "80 samples, but `neighbours` has 70"),
        (A, 0 * Y, "1 distinct values"),
        (A, Y.astype(str), "80 distinct values"),
        (
            A,
            np.where(np.arange(80) == 7, np.nan, Y),
            "Row 7 of column 'y' is missing. A site cannot",
        ),
        (A, FRAME["height"] / 3, "gives the response exactly"),
    ],
)
def test_bad_requests_name_their_cause(neighbours, y, message):
    with pytest.raises(ValueError, match=message):
        Field(neighbours, formula="height").fit(FRAME, y)


@pytest.mark.parametrize(
    "check",
    [
        "estimator_cloneable",
        "estimator_repr",
        "no_attributes_set_in_init",
        "get_params_invariance",
        "set_params",
        "estimators_unfitted",
        "valid_tag_types",
    ],
)
def test_scikit_learn_s_checks_that_need_no_rows_of_their_own(check):
    """The others fit and split tables of their own lengths, where a map has one."""
    getattr(estimator_checks, f"check_{check}")("Field", Field(A))
