"""Any solver gets validation, callbacks and checkpoints from the loop, and a `tolerance`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import jaxscore as js
from jaxscore._solvers.solver import DescentSolver, Step

DATA = np.random.default_rng(0).normal(1.0, 1.0, (200, 6))


def curved(p, x):
    return -(x - jnp.sinh(p)) @ (x - jnp.sinh(p)) / 2


class State(NamedTuple):
    at: np.ndarray


class GradientDescent(DescentSolver):
    name = "gradient descent"

    def init(self, at):
        return State(at)

    def step(self, state, taken, most):
        if not most:
            return Step(state, hands_over=True)
        at = state.at - 0.1 * self._objective.evaluate(state.at).grad
        return Step(State(at), [self._objective.evaluate(at).value])


def test_a_new_solver_is_validated_called_back_and_resumed(monkeypatch, tmp_path):
    solvers = lambda objective, *_: [GradientDescent(objective)]  # noqa: E731
    monkeypatch.setattr("jaxscore._fit.solving.default_solvers", solvers)
    arguments = js.Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0, [2.0, 4.0]
    options = {"max_steps": 20, "validation": [1.0, 1.0], "checkpoint": tmp_path / "fit"}
    assert js.fit(*arguments, **options, callback=lambda now: now.step == 2).num_steps == 2
    result = js.fit(*arguments, **options)
    # The iterates are 3 (1 − 0.9ⁿ), of which the fourth is nearest to the held-out mean.
    assert (result.best_step, result.num_steps) == (4, 14)
    assert result.params == pytest.approx(3 * (1 - 0.9**4))


def test_a_tolerance_ends_a_fit_sooner_and_it_has_converged():
    def fit(**options):
        model = lambda p, x: jnp.geomspace(0.1, 3, 6) @ -((x - jnp.sinh(p)) ** 2) / 2  # noqa: E731
        return js.fit(js.Hyvarinen(), model, np.zeros(6), DATA, covariance=False, **options)

    exact, near = fit(), fit(tolerance=1e-3)
    np.testing.assert_allclose(exact.estimate, np.arcsinh(DATA.mean(0)), 1e-9)
    assert (near.status, near.findings) == (js.Status.CONVERGED, ())
    gains = (near.history[:-3] - near.history[3:]) / np.abs(near.history[3:])
    assert gains[-1] <= 1e-3 < gains[:-1].min()


@pytest.mark.slow
def test_a_large_fit_of_any_model_stops_well_within_its_sampling_error():
    data = np.random.default_rng(0).normal(1.0, 1.0, (50, 2**15 + 1))
    result = js.fit(js.Hyvarinen(), curved, np.zeros(data.shape[1]), data)
    assert (result.status, result.findings) == (js.Status.CONVERGED, ())
    assert "tolerance" in result.summary()
    assert np.std(np.sinh(result.estimate) - data.mean(0)) < 0.1 / 50**0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": -1}, "non-negative"),
        ({"tolerance": 0.1, "batch_size": 5, "max_steps": 2}, "training runs for `max_steps`"),
    ],
    ids=["negative", "training"],
)
def test_a_tolerance_that_means_nothing_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        js.fit(js.Hyvarinen(), curved, np.zeros(6), DATA, **options)
