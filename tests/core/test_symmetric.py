"""`symmetric`, against indexing in NumPy and the Gaussian's closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscore as js


@pytest.mark.parametrize("diagonal", [None, 7.0, np.arange(4.0), np.arange(8.0).reshape(2, 4)])
def test_entries_go_by_rows_and_leading_axes_stack(diagonal):
    rows, columns = np.triu_indices(4, diagonal is not None)
    triangle, expected = np.random.default_rng(0).normal(size=(2, len(rows))), np.zeros((2, 4, 4))
    triangle[0, 1] = -np.inf
    expected[:, range(4), range(4)] = diagonal
    expected[:, rows, columns] = expected[:, columns, rows] = triangle
    np.testing.assert_array_equal(jax.jit(js.symmetric)(triangle, diagonal=diagonal), expected)


def test_types_and_the_smallest_sizes():
    assert js.symmetric(np.ones(3, np.float32), diagonal=0.0).dtype == jnp.float32
    assert js.symmetric([1], diagonal=0.5).tolist() == [[0.5, 1], [1, 0.5]]
    assert js.symmetric([], diagonal=2).tolist() == js.symmetric([2]).tolist() == [[2]]


@pytest.mark.parametrize(
    ("triangle", "diagonal", "message"),
    [
        (1.0, None, "one number"),
        (np.ones(4), None, "2 rows needs 3 and one of 3 needs 6"),
        (np.ones(4), 0, "3 rows needs 3 and one of 4 needs 6"),
        (np.ones(6), np.ones(3), "makes 4 rows"),
    ],
)
def test_wrong_sizes(triangle, diagonal, message):
    with pytest.raises(ValueError, match=message):
        js.symmetric(triangle, diagonal=diagonal)


def test_a_precision_is_one_linear_solve_and_every_entry_has_an_error():
    def gaussian(p, x):
        return -x @ js.symmetric(p["edges"], diagonal=p["diagonal"]) @ x / 2

    data = np.random.default_rng(0).normal(size=(300, 4)).cumsum(1)
    result = js.fit(js.Hyvarinen(), gaussian, {"edges": np.zeros(6), "diagonal": np.ones(4)}, data)
    assert "by a linear solve" in result.summary()
    precision = np.linalg.inv(data.T @ data / len(data))
    np.testing.assert_allclose(result.params["edges"], precision[np.triu_indices(4, 1)])
    assert np.isfinite(result.covariance).all()
