"""Reasons not to trust a normaliser or draws. Each check is pure, and yields findings."""

import math
from collections.abc import Iterator

import numpy as np
import scipy.spatial.distance

from .._checks.findings import Finding, Severity
from .._checks.modes.groups import spreads
from .._checks.tails import Space, find_infinite_tail
from .._domains.charts import Table
from .reference import Reference
from .target import Target
from .weights import Estimate

# In nats. A smaller error changes no comparison of models.
_LARGE_ERROR = 0.2
_MOST_ROWS_COMPARED = 500
# The share of the draws that may lie beyond the data, as those of a mode that they missed would.
_STRAYS = 0.25
_RARE, _UNREACHED = 0.005, 0.02

NO_MASS = Finding(
    "The log-density is −inf or NaN at nearly every point that was tried. Check `params`, and "
    "pass the model's support as `domain`, with rows of `data` that lie in it.",
    Severity.ERROR,
)


def infinite_mass(evidence: str) -> Finding:
    return Finding(
        f"The density cannot be normalised or sampled: {evidence}, so Z is infinite. Pass the "
        "model's support as `domain` (angles need `Circle`), constrain the sign of its leading "
        "term, or add a confining term such as `-x @ x / 2`.",
        Severity.ERROR,
    )


def check_guide(target: Target) -> Iterator[Finding]:
    """The model must make sense at the guide rows, and have finite mass around them."""
    found = target.values(target.guide)
    if (is_bad := found.is_resolved & ~(found.logs < math.inf)).any():
        yield Finding(
            f"The log-density is {found.logs[is_bad][0]} at the row "
            f"{target.density.table[is_bad][0]} of `data`. Check `params`, and that the rows lie "
            "in the model's support.",
            Severity.ERROR,
        )
    elif (is_alive := found.known > -math.inf).any():
        yield from check_mass(target, target.guide[is_alive])


def check_mass(target: Target, table: Table) -> Iterator[Finding]:
    """Z must be neither 0 nor infinite. `table` has any rows found to have density."""
    if not len(table):
        yield NO_MASS
        return
    is_open = target.columns_of(lambda chart: chart.has_tails)
    is_count = is_open & target.columns_of(lambda chart: chart.is_discrete)
    space = Space(
        values=lambda points: target.values(points)[:2],
        gradients=target.gradients,
        widths=np.maximum(spreads(table), spreads(target.guide)) * is_open,
        sides=np.array([is_open & ~is_count, is_open]),
        is_count=is_count,
        is_solid=not target.walks,
    )
    if tail := find_infinite_tail(space, table, target.dtype):
        yield infinite_mass(
            f"it {tail.trend} far from the data, along {target.describe(tail.along)}"
        )


def check_convergence(
    trial: Estimate, final: Estimate, trial_steps: int, steps: int
) -> Iterator[Finding]:
    """The annealing's runs must agree with each other, and with the shorter trial runs."""
    remedy = "Raise the `effort` of `log_normalizer` until it settles."
    change = abs(final.value - trial.value)
    if change > max(4 * math.hypot(trial.stderr, final.stderr), _LARGE_ERROR):
        yield Finding(
            f"Annealing has not converged: log Z still moves with the effort, from "
            f"{trial.value:.2f} with {trial_steps} temperatures to {final.value:.2f} with {steps}. "
            f"It probably errs low, by more than its standard error, and draws may miss mass. "
            f"{remedy}"
        )
    elif final.stderr > _LARGE_ERROR:
        yield Finding(
            f"Few particles survive the annealing: a few runs outweigh the rest, and log Z is "
            f"{final.value:.2f} ± {final.stderr:.2g}. It probably errs low, and draws may give "
            f"the modes wrong weights. {remedy}"
        )


def check_reach(
    target: Target, reference: Reference, chains: Table, particles: Table
) -> Iterator[Finding]:
    """The particles must go where the warm-up chains did. Runs that all miss a place agree.

    Were the chains draws, about one in all would have a larger p/r than every particle. One that
    is stuck where p is low has a large p/r only because the reference r left it out too.
    """
    levels, reached = (target.values(table).known for table in (chains, particles))
    furthest = np.max(reached - reference.logs(target, particles))
    is_high = levels >= np.quantile(reached, 0.05, method="lower")
    is_beyond = levels - reference.logs(target, chains) > furthest + 1
    if (share := np.mean(is_high & is_beyond)) > _UNREACHED:
        yield Finding(
            f"The annealing never reached where {share:.0%} of the chains from `data` and around "
            "it ended, though the density is high there. That may be a narrow mode, or the neck "
            "of a funnel. log Z may err low by more than its standard error, and draws may miss "
            "that mass. Raise `effort`, or write the model in variables whose scales vary less."
        )


def check_draws(target: Target, table: Table) -> Iterator[Finding]:
    """The draws must not lie at the limit of floats, beside NaN, or far from the guide."""
    if not len(some := table[: 4 * _MOST_ROWS_COMPARED]):
        return
    is_open = target.columns_of(lambda chart: chart.has_tails and not chart.is_discrete)
    for _, columns in target.walks:
        is_open[columns] = False
    further = some + np.minimum(spreads(some), 3) * np.sign(some) * is_open
    if np.mean(~target.values(further).is_resolved) > _RARE:
        yield Finding(
            "Part of the mass lies nearer to the domain's boundary than floats can tell, and is "
            "left out. Write the model in terms of the logarithm or logit of x."
        )
    centre = target.guide.mean(0)
    found = target.values(np.where(is_open, centre + 1.5 * (some - centre), some))
    if np.mean(np.isnan(found.logs) & found.is_resolved) > _RARE:
        yield Finding(
            "The log-density is NaN close to the draws, and was taken as −inf there. If that is "
            "the edge of the model's support, pass it as `domain`, or return `-jnp.inf` beyond it."
        )
    yield from check_strays(target.guide, some)


def check_strays(guide: Table, draws: Table, blur: float = 0) -> Iterator[Finding]:
    """Few draws may lie far outside a column's range, or far from every row.

    `blur` is the scale of any noise that the draws have and the rows lack.
    """
    varies, allowance = np.ptp(guide, axis=0) > 0, 1 + 10 / len(guide)
    if not varies.any():
        return
    scales = np.hypot(spreads(guide), blur)[varies]
    guide, draws = guide[:, varies] / scales, draws[:_MOST_ROWS_COMPARED, varies] / scales
    beyond = np.maximum(guide.min(0) - draws, draws - guide.max(0)).max(1)
    stride = math.ceil(len(guide) / _MOST_ROWS_COMPARED)
    own = np.partition(scipy.spatial.distance.cdist(guide[::stride], guide), 1, 1)[:, 1]
    nearest = scipy.spatial.distance.cdist(draws, guide).min(1)
    # Rows that repeat, or lack the noise, say nothing of how far apart draws should be.
    is_sparse = np.median(own) == 0 or blur > 0
    usual = max(1.5 * np.quantile(own, 0.95), 2 * math.sqrt(guide.shape[1]) * is_sparse)
    share = np.mean((beyond > 3 * allowance) | (nearest > (usual + 3) * allowance))
    if share > _STRAYS:
        yield Finding(
            f"The draws leave the data behind: {share:.0%} of them lie far from every row of "
            "`data`. The answer is the model's, but a score sees a model only near the data, so "
            "that mass was never fitted, and there may be more further out. Add a confining term, "
            "or fit with `Contrastive` at a larger scale."
        )
