"""What the checks look at: a sample of the rows, and the model apart from its rule."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._checking import scalar_valued
from .._data.pieces import cast_floats
from .._parameters import Vector
from .._rules.generated import Generated, SecondOrder
from .._rules.hyvarinen import Hyvarinen, hyvarinen_score
from .._rules.logarithmic import log_score
from .._rules.stochastic import Sliced
from .._scoring.problem import Problem
from .._tracing.compile_cache import compile_for
from .._tracing.degree import polynomial_degree
from .._tracing.inspection import curved_units
from .._tracing.precision import full_precision
from .._tracing.program import trace

_MOST_ROWS, _MOST_ENTRIES, _POINTS_PER_CALL = 5000, 2**20, 32
_PERIODS = (2 * math.pi, math.pi, 1, 2, 7, 12, 24, 52, 60, 168, 180, 360, 365.25, 1440, 86400)


class Subject:
    """`table` has a row for each sampled point. Use it in the precision in which it was made."""

    def __init__(self, problem: Problem, column_names: Any):
        self.problem, self._names = problem, column_names
        self.rule: Any = problem.scorer.rule
        self.rule = Hyvarinen() if self.rule is hyvarinen_score else self.rule
        self.domain = self.rule.domain if isinstance(self.rule, Hyvarinen) else None
        self.dtype = jax.dtypes.canonicalize_dtype(float)
        self.shape = problem.rows.data.shape[1:]
        self.sample = problem.rows.take(self._sampled_rows())
        self.table = np.asarray(self.sample.data, float).reshape(self.sample.size, -1)

    def _sampled_rows(self) -> np.ndarray:
        rows, rng = self.problem.rows, np.random.default_rng(0)
        most = int(np.clip(_MOST_ENTRIES // math.prod(self.shape), 32, _MOST_ROWS))
        if rows.weights is None:
            return np.sort(rng.choice(rows.size, min(rows.size, most), replace=False))
        # Keeping each row in proportion to its weight gives a sample of the weighted law.
        # The cap stops a few heavy rows from leaving no sample at all.
        cap = np.quantile(rows.weights[rows.weights > 0], 0.8)
        kept = np.flatnonzero(rng.uniform(size=rows.size) * cap < rows.weights)
        return np.sort(rng.choice(kept, min(len(kept), most), replace=False))

    @property
    def has_no_boundary(self) -> bool:
        """Whether the rule takes the data to range over the whole space."""
        if isinstance(self.rule, Hyvarinen):
            return self.rule.domain is None and self.rule.weight is None
        return isinstance(self.rule, Sliced)

    @property
    def may_have_no_boundary(self) -> bool:
        """A generator can weight the boundary away, so less is known of such rules."""
        return self.has_no_boundary or isinstance(self.rule, SecondOrder | Generated)

    @functools.cached_property
    def order(self) -> int:
        """The highest derivative in x that the rule takes."""
        known = 0 if self.rule is log_score else getattr(self.rule, "_order", None)
        if known is not None:
            return known

        def marked(x: Array) -> Array:
            return self.rule(lambda x: jnp.sum(jax.lax.lgamma(x * 1.0)), x, key=self.problem.key)

        try:
            names = {step.name for step in trace(marked, self.sample.data[0]).all_steps()}
        except (TypeError, ValueError):
            return 0  # The rule needs more of a density than the marker has.
        return 2 if "polygamma" in names else int("digamma" in names)

    def logdensity(self, floats: PyTree, x: Array, covariates: PyTree) -> Array:
        params, extra = self.problem.parameters.combine(floats), [covariates]
        model = self.problem.scorer.logdensity
        with full_precision():
            return scalar_valued(lambda x: model(params, x, *extra[: covariates is not None]))(x)

    def row(self, index: Any, dtype: Any, as_floats: bool = False) -> tuple[Any, PyTree]:
        """Sampled points, as the rule gives them to the model, and their covariates."""
        x, covariates, _ = cast_floats(self.sample.take(index), dtype)
        return np.asarray(x, dtype if self.order or as_floats else None), covariates

    def of_arrays(self, arrays: list[Array], x: Array, covariates: PyTree) -> Array:
        return self.logdensity(
            self.problem.parameters.from_arrays(arrays, self.dtype), x, covariates
        )

    @functools.cached_property
    def program(self) -> Any:
        """The model, whose inputs are `estimated`, then `x`, then any covariates."""
        arrays = self.problem.parameters.free_arrays()
        types = [jax.ShapeDtypeStruct(shape, self.dtype) for _, shape, _ in arrays]
        return trace(self.of_arrays, types, *self.row(0, self.dtype))

    @property
    def estimated(self) -> Any:
        return self.program.inputs[: len(self.problem.parameters.free_arrays())]

    @property
    def x(self) -> Any:
        return self.program.inputs[len(self.estimated)]

    @functools.cached_property
    def degree(self) -> float:
        return polynomial_degree(self.program, [slot == self.x for slot in self.program.inputs])[0]

    @functools.cached_property
    def is_flexible(self) -> bool:
        """Whether the model can put a spike on a single point, as a network can."""
        size, width = self.problem.parameters.size, self.table.shape[1]
        units = curved_units(self.program, [self.x], self.estimated)
        # One unit for each coordinate is a product of marginals, or of independent components.
        if units >= 8 and size >= 24 and (units != width or size > 2 * width * (width + 1)):
            return True
        # A fixed basis must be far larger than the functions of pairs of coordinates would be.
        return min(curved_units(self.program, [self.x]), size) >= max(24, 4 * width**2)

    @functools.cached_property
    def is_linear_in_parameters(self) -> bool:
        degrees = [slot in self.estimated for slot in self.program.inputs]
        return polynomial_degree(self.program, degrees)[0] <= 1

    def evaluate(
        self, at: Vector, points: Float[np.ndarray, "points columns"], rows: Any = None
    ) -> tuple[Float[np.ndarray, " points"], Float[np.ndarray, "points columns"]]:
        """ℓ and ∇ℓ, with the covariates of the sampled `rows`, or else of the first."""
        rows, found = np.zeros(len(points), int) if rows is None else rows, []
        for start in range(0, len(points), _POINTS_PER_CALL):
            index = np.minimum(np.arange(start, start + _POINTS_PER_CALL), len(points) - 1)
            x = cast_floats(points[index].reshape(-1, *self.shape), self.dtype)
            covariates = self.row(rows[index], self.dtype)[1]
            found.append(self._compiled(at.astype(self.dtype), x, covariates))
        values, grads = (np.concatenate(part)[: len(points)] for part in zip(*found, strict=True))
        return values.astype(float), grads.reshape(len(points), -1).astype(float)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        def of_points(vector: Array, x: Array, covariates: PyTree) -> Any:
            of_point = functools.partial(self.logdensity, self.problem.parameters.unravel(vector))
            return jax.vmap(jax.value_and_grad(of_point))(x, covariates)

        example = self.row(np.zeros(_POINTS_PER_CALL, int), self.dtype, as_floats=True)
        return compile_for(of_points, self.problem.parameters.start.astype(self.dtype), *example)

    def is_periodic(self, column: int) -> bool:
        """Whether the column is an angle or a time of day, which has no edge and no tail."""
        span = np.ptp(self.table[:, column])
        periods = [period for period in (*_PERIODS, math.ceil(span)) if period >= 0.999 * span > 0]
        shifts = np.array([0, 0.382 * span, *periods])
        rows = np.tile(np.arange(4) % len(self.table), len(shifts))
        points = self.table[rows]
        points[:, column] += np.repeat(shifts, 4)
        grads = self.evaluate(self.problem.parameters.nudged(), points, rows)[1][:, column]
        changes = np.abs(grads.reshape(-1, 4)[1:] - grads[:4]).max(1)
        return bool(np.any(changes[1:] < 1e-3 * changes[0]))

    def describe(self, columns: Any) -> str:
        """Some columns by name, to follow "in"."""
        if self.table.shape[1] == 1 and self._names is None:
            return "`data`"
        names = [
            str(c) if self._names is None else repr(self._names[c]) for c in map(int, columns[:6])
        ]
        more = f" and {len(columns) - 6} more" if len(columns) > 6 else ""
        return f"column{'s' * (len(columns) > 1)} {', '.join(names)}{more} of `data`"
