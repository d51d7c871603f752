"""`Mixture` and `Switching`, against sums over models and over segmentations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from scipy.special import logsumexp, softmax

import jaxscore as js
import jaxscore.sequential as seq

slow = pytest.mark.slow
REALS = np.array([0.3, -0.4, 0.1, 0.5, 4.2, 5.1, 4.4, 4.9, 0.2])
COUNTS = np.array([2, 0, 3, 9, 12, 8, 1, 2])
BITS = np.array([0, 0, 1, 0, 1, 1, 1, 1])
ROWS = np.array([1.0, -2, 0.5, 1.5, 1, -1, 2, 1, 3])


# Each gives the log-density of the last point of a segment, or NaN.
def student(x):
    t = len(x) - 1
    scale = np.std(x[:-1]) * (1 + 1 / t) ** 0.5 if t > 1 else np.nan
    return scipy.stats.t.logpdf(x[-1], t, np.mean(x[:-1]), scale) if t > 1 else np.nan


def negative_binomial(x):
    t = len(x) - 1
    return scipy.stats.nbinom.logpmf(x[-1], x[:-1].sum() + 0.5, t / (t + 1)) if t else np.nan


def laplace(x):
    return np.log(np.sum(x == x[-1]) / (len(x) + 1))


def through_origin(rows):
    (x, z), (y, w) = rows[:-1].T, rows[-1]
    if not len(x):
        return np.nan
    return scipy.stats.norm.logpdf(y, w * (x @ z) / (z @ z), (1 + w**2 / (z @ z)) ** 0.5)


# Each gives the score of a whole segment, or NaN.
def chained(log_prob, x, first=0):
    return sum(log_prob(x[: t + 1]) for t in range(first, len(x)))


def normal_evidence(x):
    if (n := len(x)) < 2:
        return np.nan
    return (
        n * scipy.stats.norm.logpdf(1) - n * np.log(x.std(ddof=1)) - np.log1p(n / 8) - 12 / (n - 1)
    )


def poisson_evidence(x):
    return scipy.stats.poisson.logpmf(x[0], x[0]) - 1 + chained(negative_binomial, x, 1)


def slope_evidence(rows):
    x, z = rows.T
    return scipy.stats.norm.logpdf(x, z * (x @ z) / (z @ z)).sum() - (np.log1p(len(x) / 8) + 1) / 2


def segmentations(evidence, data, hazard):
    """The log weight of each set of starts, given as a tuple. A lone normal point borrows."""

    @functools.cache
    def score(start, end):
        return student(data[:end]) if np.isnan(own := evidence(data[start:end])) else own

    free, result = range(2 if evidence is normal_evidence else 1, len(data)), {}
    for flags in itertools.product([False, True], repeat=len(free)):
        starts = tuple(itertools.compress(free, flags))
        logs = itertools.starmap(score, itertools.pairwise([0, *starts, len(data)]))
        result[starts] = sum(logs) + np.log(np.where(flags, hazard, 1 - hazard)).sum()
    return result


coin_evidence = functools.partial(chained, laplace)


@pytest.mark.parametrize(
    ("predictor", "evidence", "data", "rows"),
    [
        (seq.Bayes(seq.Normal()), normal_evidence, REALS, None),
        pytest.param(seq.Bayes(seq.Poisson()), poisson_evidence, COUNTS, None, marks=slow),
        pytest.param(seq.SNML(seq.Bernoulli()), coin_evidence, BITS, None, marks=slow),
        pytest.param(
            seq.Bayes(seq.LinearRegression(1, variance=1.0)),
            slope_evidence,
            REALS,
            ROWS,
            marks=slow,
        ),
    ],
    ids=["normal", "counts", "bits", "slope"],
)
def test_switching_weighs_every_segmentation(predictor, evidence, data, rows):
    weights = segmentations(evidence, data if rows is None else np.stack([data, rows], 1), 0.3)
    switching = seq.Switching(predictor, hazard=0.3, capacity=len(data))
    run, total = seq.prequential(switching, data, covariates=rows), logsumexp([*weights.values()])
    if evidence is coin_evidence:  # It predicts from the first point, so nothing is rescored.
        assert run.total == pytest.approx(-total, rel=1e-12)
    expected = np.zeros(len(data))
    for starts, weight in weights.items():
        expected[max(starts, default=0)] += np.exp(weight - total)
    starts, chances = map(np.asarray, switching.segments(run.state))
    np.testing.assert_allclose(chances, np.where(starts < 0, 0, expected[starts]))
    assert chances.sum() == pytest.approx(1) and np.all(np.diff(chances) <= 0)
    found = seq.change_points(switching, data, covariates=rows)
    assert tuple(found) == max(weights, key=weights.get)


@slow
@pytest.mark.parametrize("family", [seq.Normal(), seq.LinearRegression(2)], ids=["mean", "line"])
def test_the_total_has_its_derivatives_in_the_hazard_and_the_data(family):
    @jax.jit
    @jax.value_and_grad
    def total(v):
        predictor = seq.Switching(seq.Bayes(family), hazard=v[0], capacity=6)
        rows = None if isinstance(family, seq.Normal) else np.c_[np.ones(9), ROWS]
        return seq.prequential(predictor, v[1:], covariates=rows).total

    at, step = np.append(0.3, REALS), 1e-6 * np.cos(np.arange(10))
    change = float(total(at + step)[0] - total(at - step)[0]) / 2
    assert total(at)[1] @ step == pytest.approx(change, rel=1e-6)


@slow
@pytest.mark.parametrize("capacity", [1, 30])
def test_rescoring_keeps_the_bound_at_every_step(capacity):
    steady, data = seq.Bayes(seq.Normal()), np.random.default_rng(0).standard_t(5, (50, 60))
    own, plain = (
        jax.vmap(lambda x, p=p: seq.prequential(p, x).losses[2:].cumsum())(data)
        for p in (seq.Switching(steady, hazard=0.02, capacity=capacity), steady)
    )
    assert np.all(own - plain <= -np.arange(1, 59) * np.log1p(-0.02) + 1e-9)


@slow
def test_pruning_keeps_the_bound_and_still_finds_changes(float32):
    rng, steady = np.random.default_rng(0), seq.Bayes(seq.Poisson())
    switching = seq.Switching(steady, hazard=0.001, capacity=20)
    streams = rng.poisson(3, (4, 3000))
    totals = [
        jax.vmap(lambda x, p=p: seq.prequential(p, x).total)(streams) for p in (steady, switching)
    ]
    assert np.all(totals[1] - totals[0] <= -3000 * np.log1p(-0.001))
    counts = rng.poisson(np.repeat([3, 50, 100, 20], 750))
    np.testing.assert_allclose(seq.change_points(switching, counts), [750, 1500, 2250], atol=2)


def test_a_mixture_averages_models_from_the_first_step_that_all_predict():
    # The first ignores the covariates, and is defined a step later than the second.
    known = [np.nan, *(through_origin(np.stack([REALS, ROWS], 1)[: t + 1]) for t in range(1, 9))]
    logs = np.array([[student(REALS[: t + 1]) for t in range(9)], known])[:, 2:].sum(1)
    families = seq.Normal(), seq.LinearRegression(1, variance=1.0)
    mixture = seq.Mixture(map(seq.Bayes, families))
    run = seq.prequential(mixture, REALS, covariates=ROWS)
    assert run.start == 2 and run.total == pytest.approx(np.log(2) - logsumexp(logs))
    np.testing.assert_allclose(mixture.weights(run.state), softmax(logs))


@slow
def test_a_mixture_weighs_by_any_rule_at_any_rate_and_skips_gaps():
    variances = np.array([[1.0], [9.0]])
    members = [seq.PlugIn(seq.Normal(variance=v)) for v in variances[:, 0]]
    mixture = seq.Mixture(members, rule=js.Hyvarinen(), rate=0.1)
    errors = REALS[1:] - np.cumsum(REALS)[:-1] / np.arange(1, 9)
    totals = np.sum(errors**2 / variances**2 / 2 - 1 / variances, 1)
    state = seq.prequential(mixture, np.insert(REALS, 4, np.nan), missing="skip").state
    np.testing.assert_allclose(mixture.weights(state), softmax(-0.1 * totals))
    np.testing.assert_allclose(mixture.params(state), REALS.mean())


def test_a_member_that_gave_no_chance_is_out_for_good():
    mixture = seq.Mixture([seq.PlugIn(seq.Bernoulli()), seq.SNML(seq.Bernoulli())])
    run = seq.prequential(mixture, [1, 1, 0, 1])
    np.testing.assert_allclose(np.exp(-run.losses), [np.nan, 5 / 6, 2 / 5 / 4, 3 / 5])
    assert mixture.weights(run.state).tolist() == [0, 1]


@slow
def test_a_mixture_forecasts_beyond_what_all_its_members_can_learn():
    mixture = seq.Mixture([seq.PlugIn(seq.Exponential()), seq.PlugIn(seq.Normal(variance=1.0))])
    state = mixture.update(mixture.init(), 1.0)
    assert mixture.forecast(state).log_prob(-1) == pytest.approx(
        np.log(scipy.stats.norm.pdf(2) / 2)
    )
    with pytest.raises(ValueError, match="is negative"):
        mixture.update(state, -1.0)


@slow
def test_a_member_without_mass_at_a_point_spoils_no_derivative():
    mixture = seq.Mixture([seq.Bayes(seq.Exponential()), seq.PlugIn(seq.Normal(variance=1.0))])

    def log_prob(first, x):
        return mixture.forecast(mixture.update(mixture.init(), first)).log_prob(x)

    # Only the normal law has mass at a negative x, so this is −(x − first)²/2 and a constant.
    for x in -0.5, -3.0:
        np.testing.assert_allclose(jax.grad(log_prob, (0, 1))(1.0, x), [x - 1, 1 - x])


def test_one_inside_the_other_is_saved_and_goes_on(tmp_path):
    def nested(hazard):
        inner = seq.Mixture([seq.SNML(seq.Bernoulli())] * 2)
        return seq.Mixture([seq.Switching(inner, hazard=hazard, capacity=8)])

    predictor, path = nested(0.3), tmp_path / "state.npz"
    first = seq.prequential(predictor, BITS[:4])
    seq.save(path, predictor, first.state)
    second = seq.prequential(predictor, BITS[4:], state=seq.load(path, nested(0.3)))
    expected = -logsumexp([*segmentations(coin_evidence, BITS, 0.3).values()])
    assert first.total + second.total == pytest.approx(expected)
    with pytest.raises(ValueError, match="hazard"):
        seq.load(path, nested(0.2))


@slow
def test_a_failure_is_reported_from_inside():
    def coin(p, x):
        return x * jnp.log(p**3) + (1 - x) * jnp.log(1 - p**3)

    # A 1 moves p by (1 − p³)/3p² over the count, which is far beyond 1.
    failing = seq.PlugIn(seq.Custom(coin, 0.1, js.Quadrature.finite([0, 1]), count=1))
    predictor = seq.Switching(seq.Mixture([seq.SNML(seq.Bernoulli()), failing]), hazard=0.1)
    with pytest.raises(ValueError, match="outside the model's domain"):
        predictor.update(predictor.init(), 1)


def test_bad_settings_are_refused():
    normal, counts = seq.Bayes(seq.Normal()), seq.Bayes(seq.Poisson())
    lines = [seq.Bayes(seq.LinearRegression(n)) for n in (1, 2)]
    unnormalised = seq.MinimumScore(js.Hyvarinen(), jnp.multiply, 0.0)
    for action, error, message in [
        (lambda: seq.Mixture([]), ValueError, "empty"),
        (lambda: seq.Mixture(normal), TypeError, "list of predictors"),
        (lambda: seq.Mixture([normal, seq.Normal()]), TypeError, r"predictors\[1\]"),
        (lambda: seq.Mixture([normal, counts]), ValueError, "discrete"),
        (lambda: seq.Mixture(lines), ValueError, "covariates"),
        (lambda: seq.Mixture([normal], rate=0), ValueError, "rate"),
        (lambda: seq.Mixture([counts], rule=js.Hyvarinen()), ValueError, "discrete"),
        (lambda: seq.Mixture([unnormalised]), ValueError, "homogeneous"),
        (lambda: seq.Switching(unnormalised, hazard=0.1), ValueError, "unnormalised"),
        (lambda: seq.Switching(normal, hazard=100), ValueError, "between 0 and 1"),
        (lambda: seq.Switching(normal, hazard=0.1, capacity=0), ValueError, "capacity"),
        (lambda: seq.Switching(normal, hazard=0.1, capacity=10**9), ValueError, "memory"),
        (lambda: seq.change_points(normal, REALS), TypeError, "`Switching`"),
    ]:
        with pytest.raises(error, match=message):
            action()
