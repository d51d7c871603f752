"""Which checks run when. Each is a pure function that yields findings."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from .._core.precision import using_x64
from .._scoring.density import Density
from .boundaries.sign import check_sign
from .boundaries.support import check_support
from .boundaries.surfaces import check_surfaces
from .findings import Finding, Fit, Severity
from .flatness import check_flatness
from .indices import check_indices, check_width
from .modes.blindness import check_modes
from .periodicity import check_periodicity, check_turns
from .smoothness import check_breakpoints, check_kinks
from .spikes import check_collapse, check_overfitting
from .tails import check_tails
from .ties import check_labels, check_ties
from .unestimated import check_unestimated

_Subject = TypeVar("_Subject", Density, Fit)

# Of the model as it is written, at every entry point.
MODEL_CHECKS = (
    check_indices,
    check_unestimated,
    check_periodicity,
    check_turns,
    check_kinks,
    check_width,
)
# Of exact properties of the rows, beside what the rule assumes.
ROW_CHECKS = check_surfaces, check_labels
# Of the density at parameters that are meant to describe the rows.
DENSITY_CHECKS = check_kinks, check_support, check_breakpoints, check_ties
# Of how a solver ended.
FIT_CHECKS = check_collapse, check_flatness, check_modes, check_overfitting
# Of the density at a minimum, or after a long run of training.
MINIMUM_CHECKS = check_sign, check_tails


def check_model(density: Density) -> list[Finding]:
    """What is wrong with the model whatever its parameters."""
    return _run(MODEL_CHECKS, density, density)


def check_start(density: Density) -> list[Finding]:
    """What can be known of a fit before its first step."""
    return _run((*MODEL_CHECKS, *ROW_CHECKS), density.nudged(), density)


def check_density(density: Density) -> list[Finding]:
    """What biases the rule's score at these parameters."""
    return _run(DENSITY_CHECKS, density, density)


def check_fit(fit: Fit) -> list[Finding]:
    """All that is wrong with a fit's result."""
    density = fit.density
    found = [*check_density(density), *_run(FIT_CHECKS, fit, density)]
    has_failed = fit.has_failed or any(finding.severity is Severity.ERROR for finding in found)
    later = MINIMUM_CHECKS if fit.is_settled and not has_failed else ()
    return found + _run(later, density, density)


def check_path(density: Density) -> list[Finding]:
    """What is wrong at a path's least strength. The others are meant to be simpler."""
    return _run((*DENSITY_CHECKS, check_flatness, *MINIMUM_CHECKS), density, density)


def _run(
    checks: Iterable[Callable[[_Subject], Iterator[Finding]]], subject: _Subject, density: Density
) -> list[Finding]:
    """The findings up to the first error, after which the later checks could mislead."""
    if not _is_traceable(density):
        return []
    found = []
    # A check follows the model to where it overflows, and looks at every NaN itself.
    with np.errstate(all="ignore"), using_x64(density.dtype == np.float64):
        for finding in (finding for check in checks for finding in check(subject)):
            found.append(finding)
            if finding.severity is Severity.ERROR:
                break
    return found


def _is_traceable(density: Density) -> bool:
    """A user's own discrete rule may give the model its points in another type than the data's."""
    try:
        return bool(density.program)
    except (TypeError, IndexError):
        if density.is_continuous.any():
            raise
        return False
