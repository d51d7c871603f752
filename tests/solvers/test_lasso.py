"""The solver beneath `fit_path`, on quadratics given as matrices, so that nothing is compiled."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

from jaxscore._solvers.l1.groups import Groups
from jaxscore._solvers.l1.lasso import Lasso, Position
from jaxscore._solvers.l1.preconditioners import DensePreconditioner, LowRankPreconditioner
from jaxscore._solvers.newton import NoConvergence
from tests.support.optional import given, settings, st

EPS = np.finfo(float).eps
KINDS = pytest.mark.parametrize("kind", [DensePreconditioner, LowRankPreconditioner])


def solve(kind, hessian, linear, thresholds):
    """The minimum of θᵀ·hessian·θ/2 − linear·θ + thresholds·|θ|, and the products it took."""
    known = kind(hessian.dot, len(linear), EPS)
    scale = known.scale
    goal = np.full(len(linear), 1e-11 * np.linalg.norm(linear / scale))
    product, groups = lambda v: hessian @ (v / scale) / scale, Groups(np.arange(len(linear)))
    lasso = Lasso(product, known, groups, thresholds / scale, goal, 0, EPS)
    end = lasso.minimise(Position(np.zeros(len(linear)), -linear / scale), 5000)
    return end.at / scale, lasso.products


@KINDS
@settings(max_examples=30)
@given(seed=st.integers(0, 2**30), decades=st.sampled_from([0, 4]), offset=st.floats(0, 30))
def test_it_finds_the_one_pattern_of_signs_that_is_consistent(kind, seed, decades, offset):
    rng = np.random.default_rng(seed)
    design, linear = rng.normal(size=(8, 4)) + offset, rng.normal(size=4)
    hessian, thresholds = design.T @ design, rng.uniform(0, 1, 4) * [0, 1, 1, 1]
    consistent = []
    for signs in map(np.array, itertools.product([1], *[[-1, 0, 1]] * 3)):
        at, active = np.zeros(4), signs != 0
        at[active] = np.linalg.solve(
            hessian[active][:, active], (linear - thresholds * signs)[active]
        )
        within = np.all((np.abs(hessian @ at - linear) <= thresholds)[~active])
        consistent += [at] * bool(within and np.all(np.sign(at)[1:] == signs[1:]))
    (expected,) = consistent
    units = 10 ** rng.uniform(-decades, decades, 4)
    found, _ = solve(kind, hessian * units * units[:, None], linear * units, thresholds * units)
    np.testing.assert_allclose(found * units, expected, rtol=1e-5)


@KINDS
@settings(max_examples=5)
@given(seed=st.integers(0, 2**30))
def test_a_singular_problem_has_a_minimum_exactly_when_a_linear_program_says(kind, seed):
    rng = np.random.default_rng(seed)
    design, linear = rng.normal(size=(15, 40)), rng.normal(size=40)
    hessian, ones = design.T @ design, np.ones((40, 1))
    # The least strength at which some gradient in the Hessian's range is within the thresholds.
    least = scipy.optimize.linprog(
        np.eye(16)[-1],
        np.block([[design.T, -ones], [-design.T, -ones]]),
        np.r_[linear, -linear],
        bounds=(None, None),
    ).fun
    with pytest.raises(NoConvergence):
        solve(kind, hessian, linear, np.full(40, 0.95 * least))
    at, _ = solve(kind, hessian, linear, np.full(40, 1.05 * least))
    grad = (linear - hessian @ at) / (1.05 * least)
    assert np.abs(grad).max() < 1 + 1e-8
    np.testing.assert_allclose(grad[at != 0], np.sign(at[at != 0]), atol=1e-8)


@KINDS
@pytest.mark.parametrize("size", [1, 3], ids=["single entries", "groups of three"])
def test_a_preconditioner_inverts_its_own_blocks(kind, size):
    rng = np.random.default_rng(0)
    design, at = rng.normal(size=(300, 60)) + 2, rng.normal(size=60)
    known, labels = kind((design.T @ design).dot, 60, EPS), np.arange(60) // size
    # The Hessian of a norm projects out its argument, and divides by its length.
    of_norms = [
        (np.eye(size) - np.outer(u, u) / (u @ u)) / (u @ u) ** 0.5 for u in at.reshape(-1, size)
    ]
    matrix = np.stack([known.times(unit) for unit in np.eye(60)]) + scipy.linalg.block_diag(
        *of_norms
    )
    added = Groups(labels).hessian(at, np.ones(60))
    for share, damping in [(0.5, 0), (0.3, 0), (0, 0), (1, 0), (1, 2.0)]:
        active, target = rng.uniform(size=60)[labels] < share, rng.normal(size=60)
        block, expected = (matrix + damping * np.eye(60))[active][:, active], np.zeros(60)
        expected[active] = np.linalg.solve(block, target[active])
        found = known.inverse(active, damping, added)(target)
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_a_few_large_eigenvalues_are_taken_out_of_the_iterations():
    rng = np.random.default_rng(0)
    vectors = scipy.linalg.orth(rng.normal(size=(400, 30)))
    hessian = np.eye(400) + vectors * np.geomspace(1e2, 1e4, 30) @ vectors.T
    linear = rng.normal(size=400)
    found, products = solve(LowRankPreconditioner, hessian, linear, np.zeros(400))
    np.testing.assert_allclose(found, np.linalg.solve(hessian, linear), atol=1e-8)
    assert products < 30  # Plain conjugate gradients need at least one for each eigenvalue.
