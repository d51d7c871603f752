"""Which solvers a full-batch fit runs, one after another, and for how long."""

from .._core.types import Iterate
from .blockwise import BlockDescent
from .curvature import FEW_PARAMETERS
from .function import SmoothFunction
from .lbfgs import LBFGS
from .smooth import LinearSolver, NewtonSolver
from .solver import Solver

# With few parameters Newton's steps are cheap and far surer, so L-BFGS hands over early. With
# many, each takes hundreds of products, so they only finish its work.
_LBFGS_STEPS_IF_FEW, _NEWTON_STEPS_IF_MANY = 100, 30
# A fit with more parameters is large. Many of them are hardly determined, and take hours to settle.
MANY_PARAMETERS = 2**15


def default_steps(size: int) -> int:
    """`max_steps` for so many parameters. A Newton step costs one product for each."""
    return _LBFGS_STEPS_IF_FEW + min(400, 20_000 // size) if size <= FEW_PARAMETERS else 1000


def default_tolerance(size: int, data_size: int) -> float:
    """0 for a small fit, and otherwise about 1% of what sampling error costs the objective.

    Each parameter costs the mean score about as much as half of one number in the data adds to it.
    """
    return 0 if size <= MANY_PARAMETERS else min(1e-4, 0.01 * size / 2 / data_size)


def default_solvers(
    objective: SmoothFunction, start: Iterate, max_steps: int, tolerance: float
) -> list[Solver]:
    """A linear solve if that is exact, and otherwise L-BFGS, finished by Newton's method."""
    if objective.is_quadratic:
        return [LinearSolver(objective, start, _NEWTON_STEPS_IF_MANY)]
    is_few, is_large = len(start.at) <= FEW_PARAMETERS, len(start.at) > MANY_PARAMETERS
    reserved = 0 if is_large and tolerance else min(_NEWTON_STEPS_IF_MANY, max_steps // 2)
    last = min(max_steps - reserved, _LBFGS_STEPS_IF_FEW if is_few else max_steps)
    newton = NewtonSolver(objective, start, max_steps if is_few else _NEWTON_STEPS_IF_MANY)
    # Exact sweeps would pass the best held-out score at once.
    sweeps = objective.is_quadratic_in_each_block and objective.held_out_score(start.at) is None
    return [*[BlockDescent(objective)] * sweeps, LBFGS(objective, last, is_large), newton]
