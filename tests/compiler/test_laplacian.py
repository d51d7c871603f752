"""The fast Laplacian equals the trace of `jax.hessian`, to second order in the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import jaxscore as js
from jaxscore._compiler import blocks
from jaxscore._compiler.laplacian import strategy
from jaxscore._compiler.laplacian.sparsity import colouring
from jaxscore._compiler.rewrites import loops
from tests.support.definition import assert_matches_definition, hessian_score, uneven_weight
from tests.support.densities import (
    BOTTLENECKS,
    COMPOUND,
    DENSITIES,
    LAYERS,
    LOOPS,
    NO_BOTTLENECK,
    bend,
    self_calling_reverse,
    sine_and_cosine,
    true_rule,
)
from tests.support.optional import given, settings, st

RNG = np.random.default_rng(0)
PARAMS = RNG.normal(size=(6, 6)) * 0.4
X = np.array([0.4, -0.7, 0.9, 0.25, -0.35, 0.6])


# A density of each kind, for the paths that only a shortage of memory would take.
IN_BLOCKS = [
    "quadratic form",
    "narrow, zero",
    "joined with a constant",
    "batched product",
    "gather into a product",
    "roll",
    "self-convolution",
    "special functions",
    "scan over the point",
    "custom_jvp into a product",
    "solve",
    "complex arithmetic",
    "determinant",
    "solve for itself",
    "modulus",
    "distances to centres",
    "a quadratic form for each component",
]
BY_COLOURS = [
    *IN_BLOCKS,
    "particles",
    "matrix on the right",
    "scalar broadcast",
    "sum over nothing",
    "table lookup",
    "scatter max",
    "transpose",
    "split",
    "reductions",
    "binary functions",
    "masked logits",
    "jit",
    "cond",
    "custom_jvp",
    "polynomial",
    "custom_vjp",
    "cholesky",
    "singular values",
    "random numbers",
    "custom_vjp that mixes entries",
    "determinant of columns",
    "determinants of a batch",
    "moving triangle, left",
    "normal with a moving covariance",
    "spectra of rows",
    "filter of a transform",
    "distances between pairs",
    "distances down columns",
    "two forms of one product",
]


def cases(names, slow):
    return [pytest.param(name, marks=pytest.mark.slow if name in slow else ()) for name in names]


@pytest.mark.slow(keep_every=8)
@pytest.mark.parametrize("name", cases(DENSITIES, slow=COMPOUND | BOTTLENECKS | NO_BOTTLENECK))
def test_score_and_two_parameter_derivatives(name):
    assert_matches_definition(DENSITIES[name], jnp.array(PARAMS), jnp.array(X))


@pytest.mark.slow(keep_every=2)
@pytest.mark.parametrize(
    "name", cases(LOOPS, slow={*LOOPS} - {"recurrence, last state", "recurrence, total"})
)
def test_loops_that_carry_their_jacobians(name, monkeypatch):
    monkeypatch.setattr(loops, "_MOST_UNROLLED_EQNS", 0)
    assert_matches_definition(LOOPS[name], jnp.array(PARAMS), jnp.array(X), uneven_weight)


@pytest.mark.slow(keep_every=3)
@pytest.mark.parametrize("name", LOOPS)
def test_loops_that_are_unrolled(name, monkeypatch):
    monkeypatch.setattr(loops, "_MOST_UNROLLED_EQNS", 200)
    assert_matches_definition(LOOPS[name], jnp.array(PARAMS), jnp.array(X), order=0)


@pytest.mark.slow(keep_every=2)
@pytest.mark.parametrize("name", [*LAYERS, *COMPOUND, "scan", "custom_vjp", "fft"])
def test_weighted_score(name):
    assert_matches_definition(DENSITIES[name], jnp.array(PARAMS), jnp.array(X), uneven_weight, 0)


@pytest.mark.parametrize("name", BOTTLENECKS | NO_BOTTLENECK)
def test_gradients_read_off_bottlenecks(name):
    assert_matches_definition(DENSITIES[name], jnp.array(PARAMS), jnp.array(X), order=0)


def test_a_function_of_a_quadratic_form_takes_two_products_for_each_row():
    def flops(rows):
        model = lambda matrix, x: jnp.log1p(jnp.sum((matrix @ x) ** 2))  # noqa: E731
        scores = jax.jit(lambda matrix, data: js.score(js.Hyvarinen(), model, matrix, data))
        return scores.lower(np.eye(200), np.ones((rows, 200))).cost_analysis()["flops"]

    # A reverse pass through the matrix would be a third.
    assert (flops(20) - flops(10)) / 10 < 2.5 * 2 * 200**2


@pytest.mark.slow(keep_every=5)
@pytest.mark.parametrize("name", IN_BLOCKS)
def test_directions_taken_in_blocks(name, monkeypatch):
    monkeypatch.setattr(strategy, "working_size", lambda: 0)
    # Two blocks of 3 would divide evenly; one of 4 leaves a remainder.
    monkeypatch.setattr(blocks, "even_split", lambda count, largest: (2, 4))
    assert_matches_definition(DENSITIES[name], jnp.array(PARAMS), jnp.array(X), uneven_weight, 1)


@pytest.mark.slow(keep_every=2)
@pytest.mark.parametrize("name", BY_COLOURS)
def test_colours_and_hubs_where_they_do_not_pay(name, monkeypatch):
    monkeypatch.setattr(strategy, "_allowance", lambda: -1)
    monkeypatch.setattr(colouring, "_FEWEST_COORDINATES", 0)
    monkeypatch.setattr(colouring, "_LARGEST_SHARE", 100)
    assert_matches_definition(DENSITIES[name], jnp.array(PARAMS), jnp.array(X), order=0)


def test_an_elementwise_chain_too_long_to_fuse():
    def unrolled(p, x):
        for _ in range(12):
            x = x + 0.1 * jnp.sin(x * p[0])
        return bend(x)

    assert_matches_definition(unrolled, jnp.array(PARAMS), jnp.array(X), order=0)


def resized(a, size):
    return jnp.resize(a, (size,))


UNARY = [
    lambda p, a: jnp.tanh(a),
    lambda p, a: jax.nn.softplus(a),
    lambda p, a: jax.nn.gelu(a * resized(p, a.size)),
    lambda p, a: resized(p, 2 * a.size).reshape(2, -1) @ a,
    lambda p, a: a @ resized(p.T, 7 * a.size).reshape(-1, 7),
    lambda p, a: a[np.array([0, -1, 0, 1 % a.size])],
    lambda p, a: jnp.roll(a, 1)[::-1],
    lambda p, a: jnp.pad(a, 1, constant_values=0.5),
    lambda p, a: a - jnp.mean(a**2),
    lambda p, a: jnp.cumsum(a),
    lambda p, a: jnp.sin(a[:, None] * p[0, :3]).sum(0),
    lambda p, a: jnp.sin(a[:, None] - a).sum(1),
    lambda p, a: jnp.where(a > 0.1, a**2, jnp.sin(a)),
    lambda p, a: jnp.real(jnp.fft.fft(a) ** 2) / 10,
    lambda p, a: jax.lax.scan(lambda h, b: (jnp.sin(h + b),) * 2, p[0, 0], a)[1],
]
BINARY = [
    lambda a, b: a + resized(b, a.size),
    lambda a, b: a * resized(b, a.size),
    lambda a, b: a / (1 + resized(b, a.size) ** 2),
    lambda a, b: jnp.append(a, b)[:12],
    lambda a, b: a * jnp.tanh(a @ resized(b, a.size)),
]


def random_density(seed, length):
    def model(p, x):
        rng, values = np.random.default_rng(seed), [x]
        for _ in range(length):
            if rng.random() < 0.35:
                other = values[rng.integers(len(values))]
                values.append(BINARY[rng.integers(len(BINARY))](values[-1], other))
            else:
                values.append(UNARY[rng.integers(len(UNARY))](p, values[-1]))
        return bend(values[-1]) + p[0, 0] * jnp.sum(values[rng.integers(len(values))] ** 3) / 10

    return model


# Second derivatives of a Hessian take long to trace, so the longer functions check the value.
@pytest.mark.slow(keep_every=2)
@pytest.mark.parametrize(("length", "order"), [(3, 2), (9, 0)])
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), weight=st.sampled_from([None, uneven_weight]))
def test_randomly_composed_functions(length, order, seed, weight):
    model = random_density(seed, length)
    assert_matches_definition(model, jnp.array(PARAMS), jnp.array(X), weight, order)


@pytest.mark.parametrize(
    "constant_in_places",
    [
        lambda x: jnp.where(x > 0, x, 0),
        lambda x: jnp.pad(2 + x[:4], 1),
        lambda x: jnp.triu(jnp.exp(x + PARAMS), 1).sum(1),
    ],
)
def test_an_infinite_slope_at_an_entry_that_x_cannot_move(constant_in_places):
    def model(p, x):
        return p[0] @ jnp.sqrt(constant_in_places(x))

    assert_matches_definition(model, jnp.array(PARAMS), jnp.array(X), order=0)


@pytest.mark.slow(keep_every=3)
@pytest.mark.parametrize("method", ["auto", "hessian"])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 3), (2, 1, 2)])
def test_points_of_any_shape(shape, method):
    x = RNG.normal(size=shape)
    got = js.laplacian(lambda x: jnp.sum(x**4) + jnp.sum(x) ** 2, x, method=method)
    assert got == pytest.approx(12 * np.sum(x**2) + 2 * x.size)


def test_the_laplacian_of_a_laplacian():
    # Δ|x|⁴ = 4(d + 2)|x|², so Δ²|x|⁴ = 8d(d + 2).
    quartic = lambda x: jnp.sum(x**2) ** 2  # noqa: E731
    assert js.laplacian(lambda x: js.laplacian(quartic, x), X) == pytest.approx(8 * 6 * 8)


def test_derivatives_in_the_point():
    f = lambda x: DENSITIES["narrow residual"](PARAMS, x)  # noqa: E731
    got = jax.jit(jax.grad(lambda x: js.hyvarinen_score(f, x)))(X)
    np.testing.assert_allclose(got, jax.jit(jax.grad(lambda x: hessian_score(f, x)))(X), rtol=1e-9)


def test_python_control_flow_at_a_concrete_point():
    assert js.laplacian(lambda x: x**3 if x > 0 else -(x**2), 2.0) == 12


def test_a_custom_vjp_without_forward_mode():
    # `jax.hessian` itself refuses this one, because the forward rule calls the function.
    def f(sine, scale, x):
        return jnp.sum(jax.lax.scan(lambda h, _: (sine(scale * h) + x, None), x, length=30)[0] ** 2)

    got = jax.value_and_grad(lambda s: js.laplacian(lambda x: f(self_calling_reverse, s, x), X))
    expected = jax.value_and_grad(lambda s: jnp.trace(jax.hessian(f, 2)(jnp.sin, s, X)))
    np.testing.assert_allclose(got(0.7), expected(0.7), rtol=1e-9)


def test_a_squared_modulus_has_its_curvature_at_zero():
    # By Parseval's theorem the function is 6|x|².
    got = js.laplacian(lambda x: jnp.sum(jnp.abs(jnp.fft.fft(x)) ** 2), jnp.zeros(6))
    assert got == pytest.approx(72)


def test_mutable_references():
    def f(x):
        cell = jax.new_ref(jnp.zeros(6))
        cell[...] = x**2
        return jnp.sum(cell[...] ** 2)

    assert js.laplacian(f, X) == pytest.approx(12 * np.sum(X**2))


def test_a_loop_of_unknown_length_says_what_to_change():
    def f(x):
        return jax.lax.while_loop(lambda a: a < 10, lambda a: a * 2, x)

    with pytest.raises(ValueError, match=r"lax\.scan"):
        js.laplacian(f, 1.0)


@pytest.mark.parametrize("x", [-100.0, 100.0])
def test_stable_custom_derivatives_survive_in_the_tails(x, float32):
    got = js.laplacian(lambda x: jax.nn.softplus(x) - x**2, x)
    assert got == pytest.approx(-2, abs=1e-4)


def test_mixed_precision_inside_the_function():
    def f(x):
        return jnp.sum(jnp.tanh(PARAMS @ jnp.sin(x.astype(jnp.float32))).astype(jnp.float32) ** 2)

    assert js.laplacian(f, X) == pytest.approx(np.trace(jax.hessian(f)(X)), rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((lambda x: x, X), ValueError, r"scalar.*shape \(6,\)"),
        ((lambda x: (x[0], x[1]), X), TypeError, "returned tuple"),
        ((lambda x: x[0] * 1j, X), TypeError, "complex"),
        ((jnp.sum, X * 1j), TypeError, "real and imaginary"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        js.laplacian(*arguments)


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="'forward'"):
        js.laplacian(jnp.sum, X, method="forward")


def first_of_two(a):
    return sine_and_cosine(a)[0]


BUILT_IN = [jnp.tanh, nn.silu, nn.gelu, nn.mish, nn.softplus, nn.squareplus, nn.soft_sign]


@pytest.mark.parametrize("activation", [*BUILT_IN, true_rule, first_of_two])
def test_one_hidden_layer_costs_a_few_gradients_with_any_activation(activation):
    # Counted operations, not time. A Jacobian for each row would take a hundred times as many.
    def model(weight, x):
        return jnp.sum(activation(weight @ x))

    def operations(score):
        scores = jax.vmap(lambda weight, x: score(lambda x: model(weight, x), x), (None, 0))
        lowered = jax.jit(scores).lower(np.zeros((300, 200)), np.zeros((50, 200)))
        return lowered.cost_analysis()["flops"]

    assert operations(js.hyvarinen_score) < 2 * operations(lambda f, x: jax.grad(f)(x))


@pytest.mark.parametrize("looped", [False, True])
def test_a_layer_of_no_width_adds_nothing(looped):
    def logdensity(weights, x):
        def step(carry, row):
            hidden, total = carry
            hidden = jax.lax.cond(row[0] > 0, jnp.sin, jnp.cos, hidden + row[0])
            return (hidden, total + jnp.sum(hidden) + jnp.sum(row**4)), None

        hidden = jnp.tanh(x @ weights)
        quartic = jax.lax.scan(step, (hidden, 0.0), x)[0][1] if looped else jnp.sum(x**4)
        return jnp.sum(jnp.sin(hidden @ hidden.T)) - quartic

    rows = np.random.default_rng(0).normal(size=(3, 40, 5))
    found = js.score(js.Hyvarinen(), logdensity, np.ones((5, 0)), rows)
    np.testing.assert_allclose(found, np.sum(8 * rows**6 - 12 * rows**2, (1, 2)))
