import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import jaxscore as js
from jaxscore._compiler.degree import polynomial_degree
from jaxscore._compiler.program import trace
from tests.support.optional import given, settings, st

KEY = jr.key(0)
PRECISION = np.array([[2.0, 0.6], [0.6, 1.0]])
X = np.array([0.3, 0.8])
RULES = {
    "function": js.hyvarinen_score,
    "hessian": js.Hyvarinen(method="hessian"),
    "positive": js.Hyvarinen(js.Positive()),
    "interval": js.Hyvarinen(js.Interval(0, [1, np.inf])),
    "weight": js.Hyvarinen(weight=lambda x: 1 + x @ x),
    "sliced": js.Sliced(num_slices=2),
    "denoising": js.Denoising(0.1),
    "contrastive": js.Contrastive([0.1, 0.2], num_draws=2),
    "riemannian": js.Riemannian(lambda x: 1 + x**2),
    "second-order": js.SecondOrder(lambda x, u: jnp.sum(jnp.cosh(u))),
    "transformed": js.Transformed(js.Hyvarinen(), jnp.log, jnp.exp),
}
# Each with a point that it can score. All are quadratic in the parameters of a linear model.
QUADRATIC = {
    "sphere": (js.Hyvarinen(js.Sphere()), [0.6, 0.8]),
    "aitchison": (js.Hyvarinen(js.Simplex()), [0.3, 0.7]),
    "fisher": (js.Hyvarinen(js.Simplex(metric="fisher"), weight=jnp.min), [0.3, 0.7]),
    "diagonal-metric": (RULES["riemannian"], X),
    "full-metric": (js.Riemannian(lambda x: jnp.outer(x, x) + jnp.eye(2, dtype=x.dtype)), X),
    "separable": (js.SecondOrder(lambda x, u: jnp.sum(x * u**2)), X),
    "coupled": (js.SecondOrder(lambda x, u: u @ u + (x @ u) ** 2), X),
    "generated": (js.Generated(lambda x, q0, q1: q1**2 / (2 * q0), order=2), 0.3),
    "elementwise": (RULES["transformed"], X),
    "triangular": (js.Transformed(js.Hyvarinen(), jnp.cumsum, lambda y: y.at[1].add(-y[0])), X),
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def gaussian(x):
    return -x @ PRECISION @ x / 2


def gaussian_score(weights, weight_slopes):
    grad = -PRECISION @ X
    return np.sum(weights * (grad**2 / 2 - np.diag(PRECISION)) + weight_slopes * grad)


@pytest.mark.parametrize(
    ("rule", "weights", "slopes"),
    [
        (js.Hyvarinen(), 1, 0),
        (js.Hyvarinen(js.Positive()), X**2, 2 * X),
        (js.Hyvarinen(js.Interval(-1, 1)), (1 - X**2) ** 2 / 4, -X * (1 - X**2)),
        (js.Hyvarinen(js.Interval([-1, -np.inf], [np.inf, 2])), [1.69, 1.44], [2.6, -2.4]),
        (js.Hyvarinen(js.Interval(-np.inf, np.inf)), 1, 0),
        (js.Hyvarinen(js.Positive(), weight=lambda x: jnp.minimum(x, 0.5)), [0.3, 0.5], [1, 0]),
        (js.Hyvarinen(weight=lambda x: 2), 2, 0),
        (js.Hyvarinen(weight=lambda x: x @ x), X @ X, 2 * X),
        (js.Hyvarinen(weight=lambda x: x * x[::-1] ** 2), X * X[::-1] ** 2, X[::-1] ** 2),
        (js.Hyvarinen(weight=jnp.cumsum, method="hessian"), np.cumsum(X), 1),
    ],
)
def test_weighted_scores_have_their_closed_form(rule, weights, slopes):
    got = jax.jit(lambda rule, x: rule(gaussian, x))(rule, X)
    assert got == pytest.approx(gaussian_score(np.array(weights), np.array(slopes)))


@every_rule
def test_a_bad_point_raises_or_has_nan_score_and_derivatives(rule):
    def score(rate, x):
        return rule(lambda x: jnp.log(2 - x[0]) - rate * jnp.sum(x), x, key=KEY)

    points = np.array([[0.5, 0.5], [0.5, np.nan], [0.5, np.inf], [3.0, 0.5]])
    for result in jax.jit(jax.vmap(jax.value_and_grad(score), (None, 0)))(1.0, points):
        assert np.isnan(result).tolist() == [False, True, True, True]
    with pytest.raises(ValueError, match="not finite"):
        score(1.0, points[1])
    with pytest.raises(ValueError, match=r"log-density that is not finite|outside the domain"):
        score(1.0, points[3])


@every_rule
def test_rules_keep_float32_under_strict_promotion(rule):
    def score(x):
        return rule(lambda x: -jnp.sum(jnp.tanh(x) * x[::-1]), x, key=KEY)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(score, X.astype(np.float32)).dtype == np.float32


@pytest.mark.parametrize(("rule", "x"), QUADRATIC.values(), ids=QUADRATIC)
def test_quadratic_objectives_are_provable_in_float32_with_the_rule_as_an_argument(rule, x):
    def score(theta, rule):
        model = lambda x: jnp.sum(theta[0] * x**2 + theta[1] * jnp.log(x))  # noqa: E731
        return jax.jit(lambda rule: rule(model, np.float32(x)))(rule)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        program = trace(lambda theta: score(theta, rule), np.ones(2, np.float32))
    assert program.types[program.outputs[0]].dtype == np.float32
    assert polynomial_degree(program, [1]) == [2]


@settings(max_examples=25)
@given(st.floats(0.5, 6), st.floats(0.2, 4), st.floats(0.5, 6), st.floats(0.2, 4))
def test_the_divergence_between_gamma_laws_is_its_closed_form(shape, rate, other_shape, other_rate):
    # The score of a gamma density is quadratic in x, so two points with the right mean and
    # variance give its expectation. Taking one of them near 0 keeps both positive.
    mean, variance = shape / rate, shape / rate**2
    points = np.array([mean / 2, mean + 2 * variance / mean])
    weights = np.array([2 * variance / mean, mean / 2])

    def expected_score(*params):
        model = lambda p, x: (p[0] - 1) * jnp.log(x) - p[1] * x  # noqa: E731
        return js.loss(js.Hyvarinen(js.Positive()), model, params, points, weights=weights)

    gap = (shape - other_shape) - (rate - other_rate) * mean
    divergence = (gap**2 + (rate - other_rate) ** 2 * variance) / 2
    got = expected_score(other_shape, other_rate) - expected_score(shape, rate)
    assert got == pytest.approx(divergence, abs=1e-9)


def test_derivatives_are_finite_where_the_weight_vanishes():
    # S = w (k²x²/2 − k) − w′kx is 0 at x = 0, with slope 0 in k, for any k.
    score = lambda k: js.Hyvarinen(js.Positive())(lambda x: -k * x**2 / 2, 0.0)  # noqa: E731
    assert jax.value_and_grad(score)(2.0) == (0, 0)


@pytest.mark.parametrize(
    ("rule", "offset"),
    [(js.Sliced(num_slices=3), 0), (js.Denoising(0.5), 0.5**2 * np.sum(PRECISION**2) / 2)],
)
def test_stochastic_rules_have_the_right_expectation(rule, offset):
    scores = js.score(rule, lambda _, x: gaussian(x), None, np.tile(X, (20_000, 1)), key=KEY)
    assert abs(scores.mean() - gaussian_score(1, 0) - offset) < 4 * scores.std() / 20_000**0.5


def test_denoising_keeps_a_bounded_variance_as_the_noise_vanishes():
    # In the limit the score is −εᵀPε plus a constant, whose variance is 2 tr P².
    data = np.tile(X, (20_000, 1))
    scores = js.score(js.Denoising(1e-6), lambda _, x: gaussian(x), None, data, key=KEY)
    assert scores.var() == pytest.approx(2 * np.sum(PRECISION**2), rel=0.1)


def test_denoising_refuses_noise_that_rounding_would_remove(float32):
    with pytest.raises(ValueError, match="rounds its noise away"):
        js.Denoising(0.01)(lambda x: -((x - 1e6) ** 2), 1e6, key=KEY)


def test_the_log_score():
    table = jnp.log(jnp.array([0.25, 0.75, 0.0]))
    scores = js.score(js.log_score, lambda table, x: table[x], table, [1, 0, 2])
    np.testing.assert_allclose(scores, [-np.log(0.75), np.log(4), np.inf])
    assert np.isnan(jax.jit(lambda x: js.log_score(jnp.log, x))(-1.0))
    assert np.isnan(jax.jit(lambda x: js.log_score(lambda x: 1 / x, x))(0.0))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: js.Hyvarinen(js.Positive), TypeError, r"`Positive\(\)`"),
        (lambda: js.Hyvarinen(weight=2.0), TypeError, "function of the point"),
        (lambda: js.Hyvarinen(method="fast"), ValueError, "'fast'"),
        (lambda: js.Interval(1, 0), ValueError, "below `upper`"),
        (lambda: js.Interval(0, np.nan), ValueError, "below `upper`"),
        (lambda: js.Interval(0, None), TypeError, "inf"),
        (lambda: js.Interval([0, 0], [1, 1, 1]), ValueError, "broadcast"),
        (lambda: js.Sliced(num_slices=0), ValueError, "at least 1"),
        (lambda: js.Sliced(num_slices=1.5), TypeError, "integer"),
        (lambda: js.Denoising(0.0), ValueError, "positive"),
        (lambda: js.Denoising(np.ones(2)), ValueError, "one number"),
        (lambda: js.Sliced()(gaussian, X), ValueError, r"key=jax\.random\.key"),
        (lambda: js.Denoising(1.0)(gaussian, X), ValueError, r"key=jax\.random\.key"),
        (lambda: js.Hyvarinen(js.Interval(0, [1, 1, 1]))(gaussian, X), ValueError, "do not fit"),
        (lambda: js.Hyvarinen(js.Interval(0, 0.5))(gaussian, X), ValueError, "outside the domain"),
        (lambda: js.Hyvarinen(weight=lambda x: x[:1])(gaussian, X), ValueError, "shaped like"),
        (lambda: js.Hyvarinen(weight=lambda x: -x)(gaussian, X), ValueError, "negative"),
        (lambda: js.hyvarinen_score(jnp.linalg.norm, np.zeros(2)), ValueError, r"sum\(x \* x\)"),
    ],
)
def test_bad_settings_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
