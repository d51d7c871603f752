"""A BIC for any rule: n × mean score + ½ log n × tr(K⁻¹J), after a refit on each support.

Both terms change by one factor when the data change their unit, so the choice does not.
"""

import functools

import numpy as np
from jaxtyping import Bool, Float

from .._core.types import Vector
from .._scoring.objective import Objective
from .._solvers.curvature import FEW_PARAMETERS, DenseCurvature
from .._solvers.l1.groups import Groups
from .._solvers.l1.proximal import PROHIBITIVE, ProximalNewton
from .._solvers.products import Mask
from .rows import row_terms

# A large support's trace is dear. So among those, the search ends after this many in a row that
# are no better than the best.
_PATIENCE = 3


def bic_of_supports(
    objective: Objective,
    estimates: Float[np.ndarray, "fits free"],
    supports: Bool[np.ndarray, "fits free"],
    max_steps: int | None,
) -> Float[np.ndarray, " fits"]:
    """The criterion of each support, which should grow. It is +inf where there is no refit."""
    size, num_rows = estimates.shape[1], objective.problem.rows.num_used()
    solver = ProximalNewton(objective, Groups(np.arange(size)), max_steps)

    def column(at: Vector, place: int) -> Vector:
        return objective.hessian_product(at, 1.0 * (np.arange(size) == place))

    fixed_column = functools.cache(functools.partial(column, estimates[0]))

    def criterion(start: Vector, support: Mask) -> float:
        refit = solver.solve(objective.evaluate(start), PROHIBITIVE * ~support)
        if refit.cause:
            return np.inf
        at, value, _ = refit.iterate
        if not support.any():
            return num_rows * value
        each = fixed_column if objective.is_quadratic else functools.partial(column, at)
        hessian = np.stack([each(place)[support] for place in np.flatnonzero(support).tolist()])
        inverse = DenseCurvature(hessian, objective.eps, not objective.is_quadratic).inverse()
        blocks = (terms[:, support] for _, terms in row_terms(objective, at, None))
        optimism = sum(np.sum(terms @ inverse * terms) for terms in blocks)
        return float(num_rows * (value + np.log(num_rows) / 2 * optimism))

    known: dict[bytes, float] = {}
    misses = 0
    for start, support in zip(estimates, supports, strict=True):
        if support.tobytes() not in known and misses < _PATIENCE:
            best = min(known.values(), default=np.inf)
            known[support.tobytes()] = found = criterion(start, support)
            misses = misses + 1 if found >= best and support.sum() > FEW_PARAMETERS else 0
    return np.array([known.get(support.tobytes(), np.inf) for support in supports])
