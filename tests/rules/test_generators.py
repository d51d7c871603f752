"""Rules from generators, and the operators that make them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import Polynomial

import jaxscore as js
from jaxscore.theory import D, L, Lambda
from tests.support.optional import given, settings, st

JETS = np.random.default_rng(0).uniform(-1, 1, (10, 5))
POINTS = np.array([-1.2, 0.3, 0.9])


def at_jets(*functions):
    return jax.device_get(jax.jit(lambda jets: [f(*jets) for f in functions])(JETS))


def quartic(theta, x):
    return theta[0] * x + theta[1] * x**2 - x**4 / 4


def density_ratios(theta, order):
    """qₖ/q₀ for `quartic`, as exact polynomials."""
    slope, ratios = Polynomial([theta[0], 2 * theta[1], 0, -1]), [Polynomial([1])]
    for _ in range(order):
        ratios.append(ratios[-1].deriv() + slope * ratios[-1])
    return ratios


@functools.cache
def square_rule(order):
    rule = js.Generated(lambda x, *q: q[-1] ** 2 / (2 * q[0]), order=order)
    return jax.jit(lambda theta, c: js.score(rule, lambda t, x: quartic(t, x) + c, theta, POINTS))


@pytest.mark.parametrize("order", [2, 4, 6])
@settings(max_examples=10)
@given(st.floats(-2, 2), st.floats(-2, 2), st.sampled_from([-1e6, 0.0, 1e6]))
def test_the_square_generator_has_its_closed_form(order, a, b, constant):
    # φ = qₘ²/2q₀ gives rₘ²/2 − (−1)ᵐ Dᵐrₘ, which for m = 1 is Hyvärinen's rule.
    top = density_ratios((a, b), order // 2)[-1]
    expected = top**2 / 2 - (-1) ** (order // 2) * top.deriv(order // 2)
    got = square_rule(order)(np.array([a, b]), constant)
    np.testing.assert_allclose(got, expected(POINTS), rtol=1e-10, atol=1e-9)


def test_a_steep_density_keeps_its_digits_in_float32(float32):
    # At ℓ₁ = 10⁴ the score is ℓ₂, which q₂/q₀ − (q₁/q₀)² would round away.
    rule = js.Generated(lambda x, q0, q1: (q1 - 1e4 * q0) ** 2 / (2 * q0), order=2)
    got = jax.jit(lambda x: rule(lambda x: -x @ x / 2, x))(np.float32([-1e4]))
    assert got == pytest.approx(-1, rel=1e-6)


def test_a_rule_can_be_made_under_a_trace():
    def score(c, phi):
        return js.Generated(phi, order=2, log_score_weight=c)(lambda x: -(x**2), 1.0)

    assert jax.jit(lambda c: score(c, square))(3.0) == 3
    assert jax.jit(jax.grad(lambda c: score(0, lambda *q: c * square(*q) + c * q[1])))(2.0) == -1
    with pytest.raises(ValueError, match="1-homogeneous"):
        jax.jit(lambda c: score(c, lambda x, q0, q1: q1**2))(3.0)


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * jnp.cos(x),))


def test_a_density_with_only_a_reverse_derivative():
    rules = js.Generated(square, order=2), js.SecondOrder(lambda x, u: u @ u)
    got = jax.jit(lambda x: [rules[0](sine, x), rules[1](lambda x: sine(x[0]), x[None])])(0.3)
    np.testing.assert_allclose(got, np.cos(0.3) ** 2 - 2 * np.sin(0.3))


def test_order_zero_leaves_the_log_score_and_a_function_of_x():
    rule = js.Generated(lambda x, q0: x * q0, order=0, log_score_weight=2)
    assert rule(lambda x: -3 * x, 5) == 2 * 15 - 5


@pytest.mark.parametrize(
    "generator",
    [
        lambda x, u: jnp.sum((1 + x * x[::-1]) * jnp.cosh(u)),
        lambda x, u: jnp.sqrt(1 + jnp.sum((u + x) ** 2)),
    ],
    ids=["separable", "coupled"],
)
def test_second_order_rules_match_their_definition(generator):
    layer, x = JETS[:3, :4], jnp.asarray(JETS[4, :4].reshape(2, 2))

    def both(scale):
        logdensity = lambda x: jnp.sum(jnp.tanh(scale * layer @ x.ravel()))  # noqa: E731
        grad = jax.grad(logdensity)
        flux = lambda x: jax.grad(generator, 1)(x, grad(x))  # noqa: E731
        expected = jnp.trace(jax.jacfwd(flux)(x).reshape(4, 4)) + jnp.sum(grad(x) * flux(x))
        return js.SecondOrder(generator)(logdensity, x), expected - generator(x, grad(x))

    for got, expected in jax.jit(lambda scale: jax.jvp(both, (scale,), (1.0,)))(0.7):
        np.testing.assert_allclose(got, expected, rtol=1e-10)


def general(x, l0, l1):
    return jnp.sin(x * l0) * l1**2


def homogeneous(x, l0, l1, l2):
    return x * l1 * l2**2 + l1**4


def test_the_total_derivative_follows_a_curve():
    x, l0, l1, l2 = JETS[:4]
    (got,) = at_jets(D(D(lambda x, l0: x * l0**2)))
    np.testing.assert_allclose(got, 4 * l0 * l1 + 2 * x * (l1**2 + l0 * l2))


def test_the_key_identity():
    rest = general - L(general)

    def slope(x, l0, *higher):
        return jax.jvp(lambda l0: rest(x, l0, *higher), (l0,), (jnp.ones_like(l0),))[1]

    applied, derivative = at_jets(L(rest), slope)
    assert np.abs(applied).min() > 1e-3
    np.testing.assert_allclose(applied + derivative, 0, atol=1e-10)


@pytest.mark.slow
def test_l_is_a_projection_on_homogeneous_functions():
    once, twice = at_jets(L(homogeneous), L(L(homogeneous)))
    assert np.abs(once).min() > 1e-3
    np.testing.assert_allclose(twice, once, atol=1e-10)


def test_lambda_is_l_minus_one_and_ignores_a_total_derivative():
    phi = lambda x, l0, l1, l2: jnp.exp(l0) * homogeneous(x, l0, l1, l2)  # noqa: E731
    gauge = D(lambda x, l0, l1: jnp.exp(l0) * jnp.sin(x * l1))
    got, expected = at_jets(Lambda(phi + gauge), L(homogeneous) - homogeneous)
    np.testing.assert_allclose(got, expected, atol=1e-10)


def test_l_of_a_generated_rule_is_its_log_score_weight():
    rule = js.Generated(lambda x, q0, q1: x * jnp.hypot(q0, q1), order=2, log_score_weight=0.7)

    def score(x, l0, l1, l2):
        return rule(lambda y: l0 + l1 * (y - x) + l2 * (y - x) ** 2 / 2, x)

    np.testing.assert_allclose(at_jets(L(score))[0], 0.7, atol=1e-10)


def test_a_generator_carried_through_a_change_of_variable_gives_the_same_rule():
    def phi(y, p0, p1, p2):
        return (1 + y**2) * p2**2 / p0

    def carried(x, q0, q1, q2):
        # With y = log x the density is xq, d/dy is x d/dx, and φ dy is a scalar.
        p0, p1, p2 = x * q0, x * q0 + x**2 * q1, x * q0 + 3 * x**2 * q1 + x**3 * q2
        return phi(jnp.log(x), p0, p1, p2) / x

    rules = (
        js.Transformed(js.Generated(phi, order=4), jnp.log, jnp.exp),
        js.Generated(carried, order=4),
    )
    first, second = (js.score(rule, quartic, [0.5, 0.2], np.exp(POINTS)) for rule in rules)
    np.testing.assert_allclose(first, second, rtol=1e-10)


def test_the_entropy_divergence_and_metric_are_those_of_the_generator():
    def phi(x, q0, q1):
        return (1 + x**2) * jnp.sqrt(q0**2 + q1**2)

    over, truth, other = js.Quadrature.interval(-4, 4, 400), np.array([0.5, -0.5]), np.zeros(2)
    rule, x, dx = js.Generated(phi, order=2, log_score_weight=0.3), over.points, over.weights
    p, q = (functools.partial(quartic, theta) for theta in (truth, other))
    got = jax.jit(
        lambda: [
            js.theory.entropy(rule, p, over),
            js.theory.divergence(rule, p, q, over),
            js.theory.decision_metric(rule, quartic, truth, over),
        ]
    )()

    def jet(theta):
        density = np.exp(quartic(theta, x))
        return np.array([r(x) for r in density_ratios(theta, 1)]) * density / (dx @ density)

    p, q, weight = jet(truth), jet(other), (1 + x**2) * dx
    p_norm, q_norm = np.hypot(*p), np.hypot(*q)
    moves = np.array([jet(truth + 1e-30j * step).imag / 1e-30 for step in np.eye(2)])
    across = (moves[:, 0] * p[1] - moves[:, 1] * p[0]) / p_norm**1.5
    expected = [
        -weight @ p_norm - 0.3 * dx @ (p[0] * np.log(p[0])),
        weight @ (p_norm - np.sum(p * q, 0) / q_norm) + 0.3 * dx @ (p[0] * np.log(p[0] / q[0])),
        weight * across @ across.T + 0.3 * (dx / p[0] * moves[:, 0]) @ moves[:, 0].T,
    ]
    for value, formula in zip(got, expected, strict=True):
        np.testing.assert_allclose(value, formula, rtol=1e-8)


def test_a_generator_that_fails_only_at_some_points_is_caught_there():
    rule = js.Generated(lambda x, q0, q1: q1**2 / jnp.where(x > 10, 1, q0), order=2)
    with pytest.raises(ValueError, match=r"Row 1.*not 1-homogeneous"):
        js.score(rule, quartic, [0.0, 0.0], [1.0, 11.0])


def square(x, q0, q1):
    return q1**2 / q0


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: js.Generated(square, order=3), ValueError, "odd order"),
        (lambda: js.Generated(square, order=2.0), TypeError, "integer"),
        (lambda: js.Generated(square, order=4), TypeError, r"phi\(x, q0, q1, q2\)"),
        (lambda: js.Generated(square, order=2, log_score_weight=-1), ValueError, "negative"),
        (lambda: js.Generated(lambda x, q0, q1: q1**2, order=2), ValueError, "1-homogeneous"),
        (lambda: js.Generated(lambda x, q: q * jnp.log(q), order=0), ValueError, "log_score_w"),
        (lambda: js.Generated(square, order=2)(jnp.sum, POINTS), ValueError, "`SecondOrder`"),
        (lambda: js.SecondOrder(lambda u: u), TypeError, r"generator\(x, u\)"),
        (lambda: js.SecondOrder(lambda x, u: u)(jnp.sum, POINTS), ValueError, "`generator` must"),
        (lambda: L(lambda *jet: jet[1]), TypeError, "`order`"),
        (lambda: L(lambda x: x), ValueError, "x and l0"),
        (lambda: L(general)(0.0, 1.0, 2.0), TypeError, "l0 … l2"),
    ],
)
def test_bad_generators_are_refused_with_the_reason(action, error, message):
    with pytest.raises(error, match=message):
        action()
