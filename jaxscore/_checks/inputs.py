"""Checks that the data suit the rule and the model, made before any step is taken."""

import jax
import numpy as np

from .._domains.boxes import Interval, Positive
from .._rules.hyvarinen import Hyvarinen
from .._tracing.compile_cache import compile_for
from .._tracing.inspection import overshoot, unchecked_lookups, width_broadcast_to
from .._warnings import warn
from . import shapes
from .probe import Subject


def check_indices(subject: Subject) -> None:
    program, parameters = subject.program, subject.problem.parameters
    if not (lookups := unchecked_lookups(program)):
        return
    from_rows = program.descendants(program.inputs[len(subject.estimated) :])
    varies = [not from_rows.isdisjoint(step.inputs[1:]) for step in lookups]
    rows = subject.row(slice(None if any(varies) else 1), subject.dtype)
    floats = [np.asarray(leaf, subject.dtype) for leaf in parameters.free_leaves()]

    def of_rows(floats: list[jax.Array], rows: tuple) -> jax.Array:
        return jax.lax.map(
            lambda r: overshoot(program, lookups, *floats, *jax.tree.leaves(r)), rows
        )

    found = np.asarray(compile_for(of_rows, floats, rows)(floats, rows))
    for step, is_varying, table in zip(lookups, varies, found.swapaxes(0, 1), strict=True):
        excess, index, length = table[np.argmax(table[:, 0])]
        if excess > 0:
            message = (
                f"The model reads index {index if index >= 0 else index - length} of an axis of "
                f"length {length}, which JAX clamps without an error. A point has shape "
                f"{subject.shape}: check the width of the data, the parameters' shapes, and that "
                "labels count from 0."
            )
            # An array of indices, or one that varies, may be masked afterwards.
            if step.name == "dynamic_slice" and not is_varying:
                raise ValueError(message)
            warn(message)
            return


def check_width(subject: Subject) -> None:
    if subject.table.shape[1] > 1 or subject.degree > 2:
        return
    if (width := width_broadcast_to(subject.program, subject.x, subject.estimated)) > 1:
        warn(
            f"A point has shape {subject.shape}, but the model broadcasts it against {width} "
            "parameters. Check the width of the data: points are stacked along axis 0."
        )


def check_support(subject: Subject) -> None:
    rule, table = subject.rule, subject.table
    has_box = isinstance(subject.domain, Positive | Interval)
    if not (subject.has_no_boundary or has_box):
        return
    for holds, what, remedy in (
        (shapes.lies_on_sphere, "have the same length, so they lie on a sphere", "Sphere"),
        (shapes.lies_on_simplex, "have the same sum, so they are compositions", "Simplex"),
    ):
        if holds(table):
            warn(
                f"All the points {what}. They have no density in the surrounding space, which "
                f"this rule assumes. Scale them to 1 and use `Hyvarinen({remedy}())`."
            )
            return
    if not (isinstance(rule, Hyvarinen) and rule.weight is not None):
        _check_edges(subject)


def _check_edges(subject: Subject) -> None:
    table, size = subject.table, subject.table.shape[1]
    lower, upper = np.full(size, -np.inf), np.full(size, np.inf)
    if isinstance(subject.domain, Interval):
        lower, upper = (b.ravel() for b in subject.domain._bounds(table, subject.shape))
    elif isinstance(subject.domain, Positive):
        lower = np.zeros(size)
    for sign, bound in ((1, lower), (-1, -upper)):
        turned = sign * table
        found = shapes.piles_up_at_zero(turned)
        # With covariates, an edge elsewhere may be theirs and not the conditional density's.
        if subject.problem.rows.covariates is None:
            found |= shapes.piles_up_at_least(turned)
        elif found.any():
            found &= turned.min(0) < _residual_spread(subject) / 2
        least = turned.min(0)
        # Near a declared bound the weight is small, and so is the bias.
        found &= least - bound > np.median(turned, 0) - least
        columns = [c for c in np.flatnonzero(found)[:64] if not subject.is_periodic(c)]
        if columns:
            warn(
                f"The values in {subject.describe(columns)} pile up at an edge, near "
                f"{sign * least[columns[0]]:.4g}. The rule needs the density to fade out before "
                "any boundary that it has not been told of, and is biased otherwise. Use "
                "`Hyvarinen(Positive())` or `Hyvarinen(Interval(lower, upper))` with the true "
                "bounds, or transform the data."
            )
            return


def _residual_spread(subject: Subject) -> np.ndarray:
    """Each column's spread about its linear regression on the covariates."""
    table, leaves = subject.table, jax.tree.leaves(subject.sample.covariates)
    design = np.hstack([np.asarray(leaf, float).reshape(len(table), -1) for leaf in leaves])
    design = (design - design.mean(0))[:, : min(100, len(table) // 10)]
    return np.std(table - design @ np.linalg.lstsq(design, table)[0], 0)


def check_ties(subject: Subject) -> None:
    if subject.order < 2 or not subject.is_flexible:
        return
    if len(columns := np.flatnonzero(shapes.is_tied(subject.table))):
        warn(
            f"There are many ties in {subject.describe(columns)}, as from rounding or exact zeros. "
            "A flexible model puts a spike on each tied value, and held-out data do not reveal it. "
            "Add Gaussian noise, or use `Denoising` or a discrete rule."
        )
    elif len(columns := np.flatnonzero(shapes.has_steps(subject.table))):
        warn(
            f"The density of {subject.describe(columns)} has steps one unit apart, as when ties "
            "are broken by uniform noise. A flexible model chases the steps. Add Gaussian noise "
            "instead, or use `Denoising` or a discrete rule."
        )
