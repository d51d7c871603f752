"""The log score."""

from jaxtyping import PyTree

from .._compiler.dtypes import widened
from .._compiler.integers import without_wrapping
from .._compiler.rewrites.singular_points import with_ties_broken
from .._core.precision import full_precision
from .._core.settings import as_one_array, scalar_valued
from .._core.types import Key, LogDensity, Scalar
from .._domains.named import map_named
from .guards import Guard


def log_score(logdensity: LogDensity, x: PyTree, *, key: Key = None) -> Scalar:
    """S = −ℓ(x), for a log-density ℓ that is already normalised. Zero density scores +inf.

    Minimising it is maximum likelihood. Integer points can index, and do not wrap round.

    >>> float(log_score(lambda x: -x, 2.5))  # the exponential density of rate 1
    2.5
    """
    logdensity, x = widened(scalar_valued(logdensity), map_named(as_one_array, x))
    guard = Guard(x)
    with full_precision():
        value = without_wrapping(with_ties_broken(logdensity, in_x=False), x)
    guard.require_density(value, may_vanish=True)
    return guard.finish(-value)


vars(log_score).update(order=0, is_stochastic=False, is_homogeneous=False, _guards_its_point=True)
