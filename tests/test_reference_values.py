"""Answers computed symbolically or by quadrature, without JAX."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscore as js

CASES = json.loads(Path(__file__).with_name("reference_values.json").read_text())["cases"]


def cases(kind):
    matching = [case for case in CASES if case["kind"] == kind]
    return pytest.mark.parametrize("case", matching, ids=[case["id"] for case in matching])


def evaluate(formula, inputs, x, params=None):
    point = dict(zip(inputs["variables"], x, strict=True)) if "variables" in inputs else {"x": x}
    return eval(formula, {"log": jnp.log, "exp": jnp.exp}, {**point, **(params or {})})


def model_of(inputs, names):
    """The case's density, with its parameters as a vector in the order of `names`."""
    return lambda p, x: evaluate(inputs["log_density"], inputs, x, dict(zip(names, p, strict=True)))


def rule_of(inputs, formulas):
    def weight(x):
        return jnp.array([evaluate(formula, inputs, x) for formula in formulas]).reshape(x.shape)

    return js.Hyvarinen(weight=weight if formulas else None)


def assert_close(got, expected, case):
    np.testing.assert_allclose(got, expected, rtol=case["rtol"], atol=case["atol"])


@cases("hyvarinen")
def test_scores_and_their_gradients(case):
    inputs = case["inputs"]
    rule, model = rule_of(inputs, inputs.get("weights")), model_of(inputs, inputs["params"])
    params = jnp.array(list(inputs["params"].values()), float)
    assert_close(js.score(rule, model, params, inputs["points"]), case["expected"]["score"], case)
    grads = jax.jit(jax.jacrev(lambda p: js.score(rule, model, p, inputs["points"])))(params)
    assert_close(grads, case["expected"]["param_gradient"], case)


@cases("transformed")
def test_the_positive_domain_is_the_plain_rule_in_logarithms(case):
    inputs = case["inputs"]
    model, params = model_of(inputs, inputs["params"]), list(inputs["params"].values())
    got = js.score(js.Hyvarinen(js.Positive()), model, params, inputs["points"])
    assert_close(got, case["expected"]["weighted_score"], case)


@cases("estimate")
def test_estimates_and_their_covariance(case):
    inputs, expected = case["inputs"], case["expected"]
    rule, model = rule_of(inputs, inputs.get("weights")), model_of(inputs, inputs["start"])
    result = js.fit(rule, model, list(inputs["start"].values()), inputs["data"])
    assert_close(result.estimate, expected["estimate"], case)
    assert_close(result.mean_score, expected["mean_score"], case)
    assert_close(result.covariance, expected["covariance"], case)
    optimism = np.trace(np.linalg.solve(expected["K"], expected["J"])) / len(inputs["data"])
    assert_close(result.criterion, expected["mean_score"] + optimism, case)


@cases("population_limit")
def test_only_a_weight_that_vanishes_at_the_boundary_finds_the_truth(case):
    inputs = case["inputs"]
    # Gauss-Laguerre nodes, as weighted rows, stand for an infinite exponential sample.
    nodes, weights = np.polynomial.laguerre.laggauss(8)
    for formula, limit in zip(inputs["weights"], case["expected"]["limit"], strict=True):
        rule, model = rule_of(inputs, [formula]), model_of(inputs, inputs["true"])
        result = js.fit(rule, model, [1.0], nodes / inputs["true"]["r"], weights=weights)
        assert_close(result.estimate, limit, case)
