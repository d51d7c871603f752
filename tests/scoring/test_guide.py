"""The bounded sample of the rows, by which the checks and the sampler know where to look."""

import numpy as np
import pytest

from jaxscore._data.rows import Rows
from jaxscore._scoring.density import guide_from

FEW = [7, 20_000, 40_001, 77_777, 99_999]


def cloud(width):
    return np.random.default_rng(0).normal(size=(100_000, width))


@pytest.mark.parametrize(
    ("rows", "shift"),
    [
        (cloud(2), 100),
        (cloud(20), 12 * np.eye(20)[3]),
        (cloud(1) + 50 * (-1) ** np.arange(100_000)[:, None], [[50], [-50], [50], [50], [50]]),
        (cloud(2) @ [[1, 1], [0, 0.05]], [2, -2]),
    ],
    ids=["far out", "in one column of many", "between two modes", "off a ridge"],
)
def test_a_small_far_group_is_kept(rows, shift):
    moved = rows.copy()
    moved[FEW] += shift
    guide = guide_from(Rows(moved, None, None))
    assert set(FEW) <= set(guide.numbers) and len(guide.numbers) <= 5000


@pytest.mark.parametrize("width", [1, 2, 20])
def test_the_guide_of_normal_rows_is_still_a_fair_sample(width):
    assert guide_from(Rows(cloud(width), None, None)).rows.data.var() == pytest.approx(1, abs=0.05)
