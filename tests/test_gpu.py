"""What can be known of a GPU without one: the code that the main functions lower to for CUDA."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import jaxscore as js
from jaxscore import sequential as seq
from jaxscore._data import pieces

pytestmark = pytest.mark.usefixtures("float32")
UNIT = np.array([[0.6, 0.8], [0.8, 0.6]] * 4)
SPINS = np.array([[1, -1], [1, 1]] * 4)


def network(weight, x):
    return jnp.sum(jax.nn.softplus(weight @ jnp.tanh(weight @ x)))


def lowered(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()
    assert not re.findall("callback|infeed|outfeed", text)
    return text


def precisions(text):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return {" ".join(re.findall("HIGHEST|HIGH|DEFAULT", product)) for product in products}


def step(rule, model):
    return jax.value_and_grad(partial(js.loss, rule, model, key=jr.key(0), chunk_size=3))


def filtered(kernel, x):
    return jnp.sum(jnp.tanh(jnp.convolve(jnp.tanh(jnp.convolve(x, kernel[0])), kernel[1])))


CASES = {
    "plain": (js.Hyvarinen(), network, UNIT),
    "convolution": (js.Hyvarinen(), filtered, UNIT),
    "sphere": (js.Hyvarinen(js.Sphere()), network, UNIT),
    "simplex": (js.Hyvarinen(js.Simplex()), network, UNIT / 1.4),
    "sliced": (js.Sliced(), network, UNIT),
    "denoising": (js.Denoising(0.1), network, UNIT),
    "contrastive": (js.Contrastive(0.1), network, UNIT),
    "log": (js.log_score, network, UNIT),
    "riemannian": (js.Riemannian(lambda x: jnp.eye(2) + jnp.outer(x, x)), network, UNIT),
    "generator": (js.SecondOrder(lambda x, u: jnp.sqrt(1 + u @ u)), network, UNIT),
    "transformed": (js.Transformed(js.Hyvarinen(), jnp.log, jnp.exp), network, UNIT),
    "spins": (js.PseudoLikelihood((-1, 1)), lambda j, x: x @ j @ x, SPINS),
    "any spins": (js.RatioMatching((-1, 1)), network, SPINS),
    "counts": (js.Counts(), network, SPINS + 1),
}


@pytest.mark.parametrize("case", CASES)
def test_every_product_of_a_step_is_at_full_precision(case):
    rule, model, data = CASES[case]
    assert precisions(lowered(step(rule, model), np.eye(2), data)) == {"HIGHEST HIGHEST"}


def test_scores_and_predictions_are_at_full_precision():
    def predict(responses, design):
        predictor = seq.Flattened(seq.LinearRegression(2))
        return seq.prequential(predictor, responses, covariates=design).losses

    scores = lowered(partial(js.score, js.Hyvarinen(), network), np.eye(2), UNIT)
    assert precisions(scores + lowered(predict, UNIT[:, 0], UNIT)) == {"HIGHEST HIGHEST"}


def test_all_that_a_fit_compiles_is_at_full_precision_and_stays_on_the_device(monkeypatch):
    def compile_for(function, *examples):
        texts.append(lowered(function, *examples))
        return original(function, *examples)

    texts, original = [], pieces.compile_for
    monkeypatch.setattr(pieces, "compile_for", compile_for)
    data = np.random.default_rng(0).normal(size=(8, 2))
    arguments = js.Hyvarinen(), lambda mean, x: -(x - mean) @ (x - mean), np.zeros(2), data
    js.fit(*arguments, check=False)
    js.fit(*arguments, optimizer=optax.adam(0.1), batch_size=4, max_steps=2, check=False)
    assert "stablehlo.while" in texts[-1]
    assert precisions("".join(texts)) == {"HIGHEST HIGHEST"}


def test_a_precision_that_the_user_chose_is_kept():
    with jax.default_matmul_precision("high"):
        text = lowered(step(js.Hyvarinen(), network), np.eye(2), UNIT)
    assert precisions(text) == {"HIGH HIGH"}
