"""An estimate from independent runs, and the reasons not to trust it or the draws."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import scipy.spatial.distance

from .._compiler.compile_cache import compile_for
from .._core.warnings import warn
from .._domains.charts import Table
from .._domains.circle import Circle
from .groups import spreads
from .reference import Reference
from .target import Target

# In nats. A smaller error changes no comparison of models.
_NEGLIGIBLE = 0.1
_LARGE_ERROR = 0.2
_MOST_ROWS_COMPARED = 500
# The share of the draws that may lie beyond the data, as those of a mode that they missed would.
_STRAYS = 0.25
_RARE, _UNREACHED = 0.005, 0.02


class Estimate(NamedTuple):
    """log Z, and its standard error."""

    value: float
    stderr: float


def pooled(logs: Sequence[float]) -> Estimate:
    """The logarithm of the mean of unbiased estimates of Z, with its jackknife error."""
    count = len(logs)
    if np.sum(np.array(logs) > -math.inf) < 2:
        return Estimate(max(logs) - math.log(count), math.inf)
    value = np.logaddexp.reduce(logs) - math.log(count)
    # Unlike the delta method's, this error is not bounded by 1 when one run outweighs the rest.
    without = [np.logaddexp.reduce(np.delete(logs, run)) for run in range(count)]
    return Estimate(float(value), float(np.std(without) * math.sqrt(count - 1)))


def no_mass() -> ValueError:
    return ValueError(
        "The log-density is −inf or NaN at nearly every point that was tried. Check `params`, and "
        "pass the model's support as `domain`, with rows of `data` that lie in it."
    )


def warn_if_moving(trial: Estimate, final: Estimate, trial_steps: int, steps: int) -> bool:
    """Whether it did warn."""
    remedy = "Raise the `effort` of `log_normalizer` until it settles."
    change = abs(final.value - trial.value)
    if change > max(4 * math.hypot(trial.stderr, final.stderr), 2 * _NEGLIGIBLE):
        warn(
            f"Annealing has not converged: log Z still moves with the effort, from "
            f"{trial.value:.2f} with {trial_steps} temperatures to {final.value:.2f} with {steps}. "
            f"It probably errs low, by more than its standard error, and draws may miss mass. "
            f"{remedy}"
        )
    elif final.stderr > _LARGE_ERROR:
        warn(
            f"Few particles survive the annealing: a few runs outweigh the rest, and log Z is "
            f"{final.value:.2f} ± {final.stderr:.2g}. It probably errs low, and draws may give "
            f"the modes wrong weights. {remedy}"
        )
    else:
        return False
    return True


def warn_if_unreached(
    target: Target, reference: Reference, scouts: Table, particles: Table
) -> None:
    """Runs that all miss the same place agree, so they cannot show this.

    Were the scouts draws, about one in all would have a larger p/r than every particle. One that
    is stuck where p is low has a large p/r only because the reference r left it out too.
    """
    levels, reached = (target.values(table).known for table in (scouts, particles))
    furthest = np.max(reached - reference.logs(target, particles))
    is_high = levels >= np.quantile(reached, 0.05, method="lower")
    is_beyond = levels - reference.logs(target, scouts) > furthest + 1
    if (share := np.mean(is_high & is_beyond)) > _UNREACHED:
        warn(
            f"The annealing never reached where {share:.0%} of the chains from `data` and around "
            "it ended, though the density is high there. That may be a narrow mode, or the neck "
            "of a funnel. log Z may err low by more than its standard error, and draws may miss "
            "that mass. Raise `effort`, or write the model in variables whose scales vary less."
        )


def check_guide(target: Target) -> Table:
    """The guide rows of non-zero density, once the model is known to make sense there."""
    found, rows = target.values(target.guide), target.rows
    if (is_bad := found.is_resolved & ~(found.logs < math.inf)).any():
        raise ValueError(
            f"The log-density is {found.logs[is_bad][0]} at the row {rows[is_bad][0]} of `data`. "
            "Check `params`, and that the rows lie in the model's support."
        )
    _check_periods(target)
    return target.guide[found.known > -math.inf]


def _check_periods(target: Target) -> None:
    circles = [(p.entries, p.domain.period) for p in target.parts if isinstance(p.domain, Circle)]
    if not circles:
        return
    rows, rng = np.resize(target.rows, (32, target.rows.shape[1])), np.random.default_rng(0)
    turned = rows.copy()
    for entries, period in circles:
        # Each angle turns on its own, or a density of their differences would pass.
        turned[:, entries] += period * rng.integers(-1, 2, rows[:, entries].shape)
    both = np.concatenate([rows, turned]).astype(target.dtype)
    here, there = np.split(np.asarray(compile_for(jax.vmap(target.of_entries), both)(both)), 2)
    if not np.allclose(here, there, 1e-4, 1e-3, equal_nan=True):
        raise ValueError(
            "The log-density is not periodic, so it is no density on the `Circle`. Write it in "
            "sines and cosines of the angle and check `period`, or use `Interval` for one turn."
        )


def review_draws(target: Target, table: Table) -> None:
    some = table[: 4 * _MOST_ROWS_COMPARED]
    is_boxed = target.columns_of(lambda part: part.chart is not None and part.chart.has_tails)
    if np.mean(~target.values(some + 3 * np.sign(some) * is_boxed).is_resolved) > _RARE:
        warn(
            "Part of the mass lies nearer to the domain's boundary than floats can tell, and is "
            "left out. Write the model in terms of the logarithm or logit of x."
        )
    guide = target.guide
    pushed = guide.mean(0) + 1.5 * (some - guide.mean(0))
    found = target.values(np.where(is_boxed, pushed, some))
    if np.mean(np.isnan(found.logs) & found.is_resolved) > _RARE:
        warn(
            "The log-density is NaN close to the draws, and was taken as −inf there. If that is "
            "the edge of the model's support, pass it as `domain`, or return `-jnp.inf` beyond it."
        )
    warn_if_astray(guide, some)


def warn_if_astray(guide: Table, draws: Table, blur: float = 0) -> None:
    """A draw is astray far outside a column's range, or far further from the rows than they are
    from each other. `blur` is the scale of any noise that the draws have and the rows lack."""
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
        warn(
            f"The draws leave the data behind: {share:.0%} of them lie far from every row of "
            "`data`. The answer is the model's, but a score sees a model only near the data, so "
            "that mass was never fitted, and there may be more further out. Add a confining term, "
            "or fit with `Contrastive` at a larger scale."
        )
