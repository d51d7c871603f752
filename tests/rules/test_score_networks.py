"""Unpaired and noise-conditional denoising, models given by their gradient, and dropout."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import jaxscore as js

KEY = jr.key(0)
DATA = np.random.default_rng(0).normal(1.0, 2.0, (5, 2))


def test_the_unpaired_score_is_its_formula():
    noise = np.array([jr.normal(jr.fold_in(KEY, row), (2,)) for row in range(5)])
    slopes = -3 * (DATA + 0.5 * noise)
    rule = js.Denoising(0.5, paired=False)
    scores = js.score(rule, lambda k, x: -k * x @ x / 2, 3.0, DATA, key=KEY)
    np.testing.assert_allclose(scores, np.sum(noise * slopes / 0.5 + slopes**2 / 2, 1))


@pytest.mark.parametrize("paired", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_noise_scale_learns_its_own_smoothed_law(paired):
    # With covariates c, x − c is standard normal, so at the scale σ its precision is 1/(1 + σ²).
    def model(precisions, x, centre, *, noise_scale):
        return -jnp.where(noise_scale < 1, precisions[0], precisions[1]) * (x - centre) ** 2 / 2

    centre, noise = np.random.default_rng(1).normal(size=(2, 4000))
    rule = js.NoiseConditional([0.5, 2.0], paired=paired)
    result = js.fit(rule, model, np.ones(2), centre + noise, covariates=centre, key=KEY)
    assert np.all(np.abs(result.estimate - [1 / 1.25, 1 / 5]) < 3 * result.stderr)
    assert np.all(result.stderr < 0.06)


def test_noise_scales_are_equally_likely_and_weight_the_score():
    # The slope is 1, so the paired score is σ²/2. A change of variable passes the scale on.
    rule = js.Transformed(js.NoiseConditional([1.0, 2.0, 4.0]), lambda x: x + 1, lambda y: y - 1)
    scores = js.score(rule, lambda _, x, *, noise_scale: x, 0.0, np.zeros(3000), key=KEY)
    values, counts = np.unique(scores, return_counts=True)
    np.testing.assert_allclose(values, [0.5, 2, 8])
    np.testing.assert_allclose(counts, 1000, atol=4 * (3000 * 2 / 9) ** 0.5)


def energy(t, x):
    return -t * jnp.sum(x**4) / 4 + jnp.sin(t * x[0] * x[1]) - x @ x


def slope(t, x):
    return -t * x**3 + t * jnp.cos(t * x[0] * x[1]) * x[::-1]


FROM_SLOPE = js.from_gradient(slope)


@pytest.mark.parametrize(
    "rule",
    [
        js.Hyvarinen(),
        js.Denoising(0.3, paired=False),
        pytest.param(js.Transformed(js.Sliced(), jnp.arcsinh, jnp.sinh), marks=pytest.mark.slow),
        pytest.param(js.Denoising(0.3), marks=pytest.mark.slow),
        pytest.param(js.Hyvarinen(js.Interval(-9, 9)), marks=pytest.mark.slow),
        pytest.param(js.SecondOrder(lambda x, u: jnp.sqrt(1 + u @ u)), marks=pytest.mark.slow),
        pytest.param(js.Riemannian(lambda x: 1 + x**2), marks=pytest.mark.slow),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_a_gradient_scores_as_its_energy_does(rule):
    def both(model):
        return jax.jit(jax.value_and_grad(lambda t: js.loss(rule, model, t, DATA, key=KEY)))(0.7)

    np.testing.assert_allclose(both(lambda t, x: FROM_SLOPE(t, x) - x @ x), both(energy))


def test_a_field_that_is_no_gradient_is_fitted_by_a_linear_solve():
    # The score is tr A + |Ax|²/2, which is least at A = −(E xxᵀ)⁻¹.
    result = js.fit(js.Hyvarinen(), js.from_gradient(jnp.dot), np.zeros((2, 2)), DATA, check=False)
    np.testing.assert_allclose(result.params, -np.linalg.inv(DATA.T @ DATA / 5))
    assert result.num_steps == 1


@pytest.mark.slow
def test_a_field_that_does_not_depend_on_x():
    # Von Mises-Fisher: the score is |m|²/2 − (m·x)²/2 − m·x, which is least at (I − E xxᵀ)⁻¹ E x.
    unit, constant = DATA / np.linalg.norm(DATA, axis=1)[:, None], js.from_gradient(lambda m, _: m)
    result = js.fit(js.Hyvarinen(js.Sphere()), constant, np.zeros(2), unit, check=False)
    expected = np.linalg.solve(np.eye(2) - unit.T @ unit / 5, unit.mean(0))
    np.testing.assert_allclose(result.params, expected)


@pytest.mark.slow
def test_a_gradient_model_outside_fit():
    model = js.from_gradient(lambda k, x: {"a": -k * x["a"], "b": x["a"]})
    assert js.Hyvarinen()(lambda x: model(2.0, x), {"a": 3.0, "b": 0.0}) == -2 + (36 + 9) / 2
    np.testing.assert_allclose(jax.jit(jax.grad(FROM_SLOPE, 1))(0.7, DATA[0]), slope(0.7, DATA[0]))
    assert np.isnan(jax.value_and_grad(FROM_SLOPE, 1)(0.7, DATA[0])[0])


def test_the_checks_see_into_a_field():
    kinked = js.from_gradient(lambda t, x: -jax.nn.relu(x - t) - x)
    with pytest.raises(ValueError, match="not smooth enough"):
        js.fit(js.Hyvarinen(), kinked, 0.5, DATA[:, 0], batch_size=1, max_steps=1)
    with pytest.raises(ValueError, match="not periodic"):
        js.fit(js.Hyvarinen(js.Circle()), FROM_SLOPE, 0.5, DATA, batch_size=1, max_steps=1)


def scored(rule, model):
    return lambda: js.score(rule, model, 0.7, DATA, key=KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FROM_SLOPE(0.7, DATA[0]), "only its gradient"),
        (lambda: jax.jit(jax.vmap(FROM_SLOPE, (None, 0)))(0.7, DATA), "only its gradient"),
        (scored(js.log_score, FROM_SLOPE), "only its gradient"),
        (scored(js.Contrastive(1.0), FROM_SLOPE), "only its gradient"),
        (scored(lambda f, x, key=None: -f(x), FROM_SLOPE), "only its gradient"),
        (scored(js.Sliced(), lambda t, x: x[0] * FROM_SLOPE(t, x)), "only its gradient"),
        (scored(js.Sliced(), lambda t, x: jnp.logaddexp(0, FROM_SLOPE(t, x))), "HasNoValue"),
        (scored(js.Sliced(), js.from_gradient(energy)), "shaped like the point"),
        (scored(js.NoiseConditional([1.0]), energy), "takes `noise_scale` exactly when"),
        (scored(js.Sliced(), lambda t, x, *, noise_scale: t), "takes `noise_scale` exactly when"),
        (lambda: js.Product({"a": js.NoiseConditional([1.0])}), "cannot be a part"),
        (lambda: js.NoiseConditional([1.0, -1.0]), "positive"),
        (lambda: js.Denoising(1.0, paired="no"), "True or False"),
        (lambda: js.score(js.Hyvarinen(), lambda t, x, *, key: t, 1.0, DATA), "needs a key"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_model_s_key_is_fresh_for_each_row_and_step_but_fixed_within_a_score():
    def shifted(t, x, *, key):  # Homogeneous rules cannot see a constant, unless it changes.
        return 0 * t + 100 * jr.normal(key)

    assert not js.score(js.Contrastive(1.0), shifted, 0.0, DATA, key=KEY).any()
    draws = js.score(js.log_score, shifted, 0.0, np.zeros(500), key=KEY, chunk_size=64)
    assert np.std(draws) == pytest.approx(100, rel=0.15)
    options = {"optimizer": optax.sgd(0.0), "max_steps": 4, "covariance": False}
    assert len({*js.fit(js.log_score, shifted, 0.0, [0.0], key=KEY, **options).history}) == 4


@pytest.mark.slow
def test_a_model_s_key_is_not_the_rule_s():
    # The score is ε·g/σ + g²/2. If g were drawn as ε is, its mean would be 3/2.
    model = js.from_gradient(lambda _, x, *, key: jr.normal(key))
    scores = js.score(js.Denoising(1.0, paired=False), model, 0.0, np.zeros(2000), key=KEY)
    assert scores.mean() == pytest.approx(0.5, abs=0.15)
