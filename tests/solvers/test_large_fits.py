"""What large or repeated fits do to save time, each against a closed form or `jax.hessian`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxscore as js
from jaxscore._core.parameters import Parameters
from jaxscore._core.threads import blas_threads, one_blas_thread
from jaxscore._core.types import Iterate
from jaxscore._data.rows import read_rows
from jaxscore._inference.rows import Dependence, RowDerivatives
from jaxscore._scoring import objective as module
from jaxscore._scoring import scoring
from jaxscore._scoring.objective import Objective
from jaxscore._scoring.problem import Problem
from jaxscore._solvers import default
from jaxscore._solvers.lbfgs import LBFGS

RULE, RNG = js.Hyvarinen(), np.random.default_rng(0)
DATA, WEIGHTS = RNG.gamma(3, size=(41, 6)), RNG.uniform(size=41) * (np.arange(41) % 5 > 0)
DESIGN, LABELS = RNG.normal(size=(41, 12)), np.arange(41) % 4
CAPPED = js.Hyvarinen(js.Positive(), weight=lambda x: jnp.minimum(x, 3))


@pytest.fixture
def large(monkeypatch):
    """Every pass over the rows counts as long, and takes several blocks."""
    monkeypatch.setattr(module, "_WORTH_COMPILING", 0)
    monkeypatch.setattr("jaxscore._scoring.design.working_size", lambda: 1)


def diagonal(p, x):
    return p[:6] @ x - p[6:] @ x**2 / 2


def graphical(p, x):
    return -x @ js.symmetric(p) @ x / 2


def regression(p, x, row):
    return -((x[0] - p @ row) ** 2) / 2


def by_label(p, x, label):
    return -jnp.sum((x - p.reshape(4, 6)[label]) ** 2) / 2


# The rule, the model, its size, its covariates.
CASES = {
    "diagonal": (RULE, diagonal, 12, None),
    "graphical": (CAPPED, graphical, 21, None),
    "noisy": (js.Denoising(0.5), diagonal, 12, None),
    "few terms": (js.log_score, regression, 12, DESIGN),
    "each row its own parameters": (RULE, by_label, 24, LABELS),
    "not quadratic": (RULE, lambda p, x: diagonal(jnp.sin(p), x), 12, None),
}


@pytest.mark.slow(keep_every=3)
@pytest.mark.parametrize("case", CASES)
def test_the_hessian_of_many_rows_is_that_of_the_loss(case, large):
    rule, model, size, covariates = CASES[case]
    at, key, penalty = np.linspace(0.5, 1, size), jax.random.key(1), lambda p: (p[0] - p[-1]) ** 2
    rows = read_rows(rule, DATA, covariates, WEIGHTS)
    problem = Problem(scoring.Scorer(rule, model), Parameters(at), rows, None, key, penalty)
    objective = Objective(problem, np.float64)

    def value(p):
        return js.loss(
            rule, model, p, DATA, covariates=covariates, weights=WEIGHTS, key=key
        ) + penalty(p)

    expected = jax.jit(jax.hessian(value))(at)
    np.testing.assert_allclose(objective.hessian(at, slice(None)), expected, atol=1e-12)
    np.testing.assert_allclose(objective.hessian(at, slice(2, 7)), expected[2:7, 2:7], atol=1e-12)


def mixed(p, x):
    label, pairs = jax.nn.one_hot(x["label"], 4), js.symmetric(p[:3], diagonal=0)
    spins = x["spins"] @ pairs @ x["spins"] + x["real"] * (p[3:6] @ x["spins"])
    return spins + label @ (p[6:10] + x["real"] * p[10:14]) - p[14] * x["real"] ** 2


MIXED = {"label": LABELS, "spins": np.sign(DESIGN[:, :3]), "real": DESIGN[:, 3]}


def mixed_rule(kind):
    return js.Product({"label": kind(range(4)), "spins": kind((-1, 1)), "real": RULE})


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [js.PseudoLikelihood, pytest.param(js.RatioMatching, marks=pytest.mark.slow)]
)
def test_the_hessian_from_predictors_follows_the_parameters(kind, large):
    rule, points = mixed_rule(kind), np.random.default_rng(1).normal(size=(2, 15))
    rows, scorer = read_rows(rule, MIXED, None, WEIGHTS), scoring.Scorer(rule, mixed)
    objective = Objective(Problem(scorer, Parameters(np.zeros(15)), rows, None, None, None), float)
    hessian = jax.jit(jax.hessian(lambda p: js.loss(rule, mixed, p, MIXED, weights=WEIGHTS)))
    for at in points:
        np.testing.assert_allclose(objective.hessian(at, slice(None)), hessian(at), atol=1e-12)
    assert (objective.convex_hessian(at) is not None) == (kind is js.PseudoLikelihood)


@pytest.mark.slow
def test_a_path_on_earlier_hessians_meets_the_conditions_for_a_minimum(large):
    def model(p, x):
        return x @ js.symmetric(p, diagonal=0) @ x / 2

    spins, first = np.sign(DESIGN[:, :5] + DESIGN[:, 5:6]), np.triu_indices(5, 1)
    path = js.fit_path(js.PseudoLikelihood((-1, 1)), model, np.zeros(10), spins, penalized=1)
    for strength, at in zip(path.strengths, np.asarray(path.params), strict=True):
        misses = spins - np.tanh(spins @ np.asarray(js.symmetric(at, diagonal=0)))
        pulls = (misses.T @ spins + spins.T @ misses)[first] / len(spins) / strength
        np.testing.assert_allclose(pulls[at != 0], np.sign(at[at != 0]), atol=1e-7)
        assert np.all(np.abs(pulls) <= 1 + 1e-7)


@pytest.mark.slow
def test_a_formed_hessian_allows_for_parameters_that_cancel_out(large):
    rule, spins = js.PseudoLikelihood((-1, 1)), np.sign(DESIGN[:, :5])
    scorer, rows = scoring.Scorer(rule, lambda p, x: x @ p @ x), read_rows(rule, spins, None, None)
    objective = Objective(Problem(scorer, Parameters(np.eye(5)), rows, None, None, None), float)
    hessian = jax.jit(jax.hessian(lambda p: js.loss(rule, scorer.logdensity, p, spins)))
    at, direction = DESIGN[:5, :5] / 9, DESIGN[:25, 0]
    expected = hessian(at).reshape(25, 25) @ direction
    np.testing.assert_allclose(
        objective.convex_hessian(at.ravel())(direction), expected, atol=1e-12
    )


def logistic(p, x, row):
    return x * (row @ p)


def with_spread(p, x, row):
    """The last parameter is a part of its own, and enters the score linearly."""
    return -((x - row @ p[0]) ** 2) * jnp.exp(-2 * p[1]) / 2 - p[1] - p[2] * x


def huber(p, x, row):
    return -optax.huber_loss(row @ p, x)


def spins(p, x, _):
    return p[:5] @ x + x @ js.symmetric(p[5:], diagonal=0) @ x / 2


# The rule, the model, its parameters, the rows, and whether the predictors hold the gradient.
BY_ROWS = {
    "logistic": (js.PseudoLikelihood((0, 1)), logistic, np.zeros(12), LABELS % 2, True),
    "spins": (js.PseudoLikelihood((-1, 1)), spins, np.zeros(15), np.sign(DESIGN[:, :5]), True),
    "rows that do not curve": (js.log_score, huber, np.zeros(12), DATA[:, 0] - 3, True),
    "a linear part": (js.log_score, with_spread, (np.zeros(12), 0.0, 0.0), DATA[:, 0], False),
}


@pytest.mark.parametrize("case", BY_ROWS)
def test_each_row_has_its_own_gradient_and_hessian(case, large):
    rule, model, start, data, is_expanded = BY_ROWS[case]
    rows, parameters = read_rows(rule, data, DESIGN, WEIGHTS), Parameters(start)
    problem = Problem(scoring.Scorer(rule, model), parameters, rows, None, None, lambda p: 0.0)
    objective, rng = Objective(problem, np.float64), np.random.default_rng(3)
    at, steps = np.split(rng.normal(size=(42, len(objective.start))) / 5, [1])
    objective.hessian(at := at[0], slice(None))
    assert bool(objective.by_rows(at)) == is_expanded

    def scores(vector):
        return js.score(rule, model, objective.params(vector), data, covariates=DESIGN)

    gradients, hessians = jax.jit(lambda p: (jax.jacrev(scores)(p), jax.hessian(scores)(p)))(at)
    centred, seen = np.asarray(gradients) - np.average(gradients, 0, WEIGHTS), []
    for block in RowDerivatives(objective, at, Dependence()):
        own, used = np.asarray(hessians)[block.numbers], WEIGHTS[block.numbers] > 0
        for found, expected in (
            (block.gradients(), centred[block.numbers]),
            (block.products(steps[block.numbers]), np.vecdot(own, steps[block.numbers, None])),
            (block.products(steps[0]), own @ steps[0]),
        ):
            np.testing.assert_allclose(found[used], expected[used], atol=1e-12)
        seen += [*block.numbers]
    assert seen == [*range(41)]


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_share_the_jackknife_of_a_logistic_regression(threads, large, monkeypatch):
    monkeypatch.setattr(module, "blas_threads", lambda: threads)
    rng, rule = np.random.default_rng(4), js.PseudoLikelihood((0, 1))
    design, labels = rng.normal(size=(200, 12)), rng.integers(2, size=200)
    result = js.fit(rule, logistic, np.zeros(12), labels, covariates=design)
    chances = 1 / (1 + np.exp(-design @ result.estimate))
    hessians = (chances * (1 - chances))[:, None, None] * design[:, None] * design[..., None]
    gradients = (chances - labels)[:, None] * design
    steps = np.linalg.solve(hessians.sum(0) - hessians, gradients[..., None])[..., 0]
    np.testing.assert_allclose(result.covariance, steps.T @ steps, atol=1e-8)


def test_a_model_is_fitted_again_in_blocks_of_another_size():
    rule, key = js.Denoising(0.5), jax.random.key(0)
    for count in 1500, 9000:
        data = np.random.default_rng(0).normal(size=(count, 30))
        result = js.fit(rule, graphical, np.zeros(465), data, key=key, covariance=False)
        expected = np.linalg.inv(data.T @ data / count + np.eye(30) / 4)
        np.testing.assert_allclose(js.symmetric(result.params), expected, atol=6 / count**0.5)


def test_limits_on_blas_that_overlap_are_lifted_by_the_last():
    before, first, second = blas_threads(), one_blas_thread(), one_blas_thread()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert blas_threads() == 1
    second.__exit__(None, None, None)
    assert blas_threads() == before


def test_the_sandwich_of_many_rows_is_that_of_least_squares():
    rng = np.random.default_rng(2)
    design, response = rng.normal(size=(11_000, 3)) * [1e-3, 1, 1e3], rng.normal(size=(11_000, 1))
    options = {"covariates": design, "covariance": "sandwich", "check": False}
    result = js.fit(RULE, regression, np.zeros(3), response, **options)
    influences = np.linalg.pinv(design) * (response[:, 0] - design @ result.estimate)
    np.testing.assert_allclose(result.covariance, influences @ influences.T, rtol=1e-6)


def test_a_path_from_sufficient_statistics_has_the_scores_of_the_rows(large):
    strengths, model = np.array([3.0, 2.5, 2.0, 1.0, 0.5]), lambda p, x: p @ x - x @ x / 2
    path = js.fit_path(
        RULE, model, np.zeros(6), DATA, penalized=1, strengths=strengths, check=False
    )
    shrunk = np.maximum(DATA.mean(0) - strengths[:, None], 0)
    np.testing.assert_allclose(path.params, shrunk, atol=1e-9)
    scores = np.sum((DATA - shrunk[:, None]) ** 2, 2) / 2 - 6
    np.testing.assert_allclose(path.mean_score, scores.mean(1))


def test_a_formed_hessian_keeps_both_triangles_of_a_precision_equal(large):
    data, model = np.random.default_rng(1).normal(size=(200, 24)), lambda p, x: -x @ p @ x / 2
    path = js.fit_path(
        RULE, model, np.eye(24), data, penalized=1 - np.eye(24), strengths=[0.1, 0], check=False
    )
    np.testing.assert_array_equal(path.params, path.params.swapaxes(1, 2))
    np.testing.assert_allclose(path.params[1] @ data.T @ data / 200, np.eye(24), atol=1e-8)


def test_statistics_do_not_stand_for_rows_far_from_zero(large):
    far, model = DATA + 1e7, lambda p, x: -(x - p) @ (x - p) / 2
    path = js.fit_path(RULE, model, np.zeros(6), far, penalized=1, strengths=[0.0], check=False)
    np.testing.assert_allclose(path.mean_score, DATA.var(0).sum() / 2 - 6, rtol=1e-7)


def test_a_loss_outside_jit_is_compiled_once_and_is_never_stale(compilations):
    def loss(rule=RULE):
        return js.loss(rule, lambda p, x: -state["link"](state["scale"] @ (p * x**2)), 1.0, DATA)

    def link(slope):
        function = jax.custom_jvp(lambda z: z / 2)
        function.defjvps(lambda dz, *_: slope * dz)
        return function

    def expected(scale, weight=1):
        return np.mean(np.sum(weight * ((scale * DATA) ** 2 / 2 - scale), 1))

    state = {"scale": np.ones(6), "link": link(0.5)}
    assert loss() == pytest.approx(expected(1))
    compilations.clear()
    assert loss() == pytest.approx(expected(1))
    assert not compilations
    state["scale"][:] = 2
    assert loss() == pytest.approx(expected(2))
    state["link"] = link(1.5)
    assert loss() == pytest.approx(expected(6))
    weighted = js.Hyvarinen(weight=lambda x: state["weight"])
    for state["weight"] in 2.0, 3.0:
        assert loss(weighted) == pytest.approx(expected(6, state["weight"]))


def test_a_remembered_loss_outlives_its_trace_and_the_arrays_it_saw():
    def loss(centre):
        return js.loss(RULE, lambda _, x: -(x - centre) @ (x - centre) / 2, None, DATA)

    first = jnp.arange(6.0)
    inside = jax.jit(lambda: loss(first))()
    first.delete()
    expected = np.sum((DATA - np.arange(6)) ** 2, 1).mean() / 2 - 6
    np.testing.assert_allclose([inside, loss(jnp.arange(6.0))], expected)


@pytest.mark.slow
def test_a_new_rate_or_length_compiles_nothing_and_is_obeyed(compilations):
    def train(rate, steps, scale=1.0):
        optimizer = optax.sgd(optax.linear_schedule(rate, 0.0, steps))
        model = lambda p, x: -scale * (x - p) ** 2 / 2  # noqa: E731
        result = js.fit(
            RULE, model, 0.0, DATA[:, 0], optimizer=optimizer, max_steps=steps, check=False
        )
        left = np.prod(1 - scale**2 * rate * (1 - np.arange(steps) / steps))
        assert result.params == pytest.approx(DATA[:, 0].mean() * (1 - left))

    train(0.3, 4)
    compilations.clear()
    train(0.2, 7)
    assert not compilations
    train(0.2, 7, scale=2.0)


@pytest.fixture
def many_parameters(monkeypatch, large):
    monkeypatch.setattr(default, "MANY_PARAMETERS", 5)


def test_scaled_lbfgs_is_well_ahead_of_scipy_s_on_badly_scaled_parameters():
    class Bowl:
        eps, curvatures = 2.0**-52, np.geomspace(1e-3, 1e3, 2000)

        def evaluate(self, at):
            return Iterate(at, at @ (self.curvatures * at) / 2, self.curvatures * at)

    solver = LBFGS(bowl := Bowl(), 100, is_large=False)
    state = solver.init(np.ones(2000))
    for taken in range(100):
        state = solver.step(state, taken, 1).state
    peer = scipy.optimize.fmin_l_bfgs_b(
        lambda at: bowl.evaluate(at)[1:], np.ones(2000), maxiter=100
    )
    assert 0 <= bowl.evaluate(state.at).value < peer[1] / 4


@pytest.mark.slow
def test_very_many_parameters_give_all_their_steps_to_lbfgs(many_parameters, tmp_path):
    def fit(steps, **options):
        model = lambda p, x: -(x - jnp.sinh(p)) @ (x - jnp.sinh(p)) / 2  # noqa: E731
        return js.fit(RULE, model, np.zeros(6), DATA, max_steps=steps, check=False, **options)

    with pytest.raises(js.FitError, match="moving after 3 steps"):
        fit(3, checkpoint=tmp_path / "fit")
    resumed, whole = fit(50, checkpoint=tmp_path / "fit", tolerance=0), fit(50, tolerance=0)
    np.testing.assert_array_equal(resumed.history, whole.history)
    np.testing.assert_allclose(whole.estimate, np.arcsinh(DATA.mean(0)), rtol=1e-10)


FIRST, SECOND = np.triu_indices(5, 1)


def potts_by_product(p, x):
    letters, couplings = jax.nn.one_hot(x, 3), jnp.zeros((5, 5, 3, 3)).at[FIRST, SECOND].set(p[1])
    return jnp.sum(p[0] * letters) + jnp.einsum("ia,ijab,jb", letters, couplings, letters)


def potts_by_index(p, x):
    return p[0][np.arange(5), x].sum() + p[1][np.arange(10), x[FIRST], x[SECOND]].sum()


POTTS, FLAT = js.PseudoLikelihood(range(3)), (np.zeros((5, 3)), np.zeros((10, 3, 3)))
LETTERS = RNG.choice(3, (200, 5), p=[0.8, 0.15, 0.05])


@pytest.mark.slow(keep_every=2)
@pytest.mark.parametrize("model", [potts_by_product, potts_by_index])
def test_centring_adds_to_each_field_the_mean_pull_of_its_couplings(model, large):
    rows, move = read_rows(POTTS, LETTERS), np.random.default_rng(1).normal(size=105)
    problem = Problem(scoring.Scorer(POTTS, model), Parameters(FLAT), rows, None, None, None)
    shares, pairs, pulls = np.eye(3)[LETTERS].mean(0), move[15:].reshape(10, 3, 3), np.zeros((5, 3))
    np.add.at(pulls, FIRST, np.einsum("eab,eb->ea", pairs, shares[SECOND]))
    np.add.at(pulls, SECOND, np.einsum("eab,ea->eb", pairs, shares[FIRST]))
    centring, slope = Objective(problem, np.float64).preconditioner(), move[::-1]
    np.testing.assert_allclose(centring.times(move), np.append(pulls, np.zeros(90)))
    assert centring.transposed(slope) @ move == pytest.approx(slope[:15] @ pulls.ravel())


@pytest.mark.slow
def test_a_large_potts_model_stops_near_the_minimum_unless_every_digit_is_wanted(request):
    def fit(**options):
        penalty = lambda p: 1e-4 * jnp.sum(p[0] ** 2) + 0.05 * jnp.sum(p[1] ** 2)  # noqa: E731
        return js.fit(POTTS, potts_by_product, FLAT, LETTERS, penalty=penalty, **options)

    plain = fit()
    request.getfixturevalue("many_parameters")
    centred = fit(tolerance=0)
    np.testing.assert_allclose(centred.estimate, plain.estimate, atol=1e-8)
    assert centred.history[15] - plain.history[-1] < (plain.history[15] - plain.history[-1]) / 2
    near = fit()
    assert (near.status, near.num_steps < centred.num_steps) == (js.Status.CONVERGED, True)
    assert near.history[-1] == pytest.approx(plain.history[-1], rel=2e-4)
