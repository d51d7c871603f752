"""A search for two members of a model that show a rule to be improper."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._checks.findings import report
from .._checks.unestimated import unestimated_leaves
from .._compiler.compile_cache import compile_for
from .._core.parameters import with_floats_in
from .._core.precision import full_precision, in_best_precision
from .._core.settings import check_memory, host_generator, is_concrete
from .._core.types import AnyRule, Key, LogDensity, Model, Numbers
from .._core.warnings import warn
from .._quadrature.nodes import Quadrature
from .coverage import VISIBLE_MASS, Coverage, MassSurvey
from .functionals import explained
from .law import as_vector, checked_rule, normalised

# Descents that run side by side, and their steps. More would find more, and take longer.
_PAIRS, _ROUNDS = 32, 30
# Pairs are examined together while they have this many points in all, which bounds the memory.
_POINTS_AT_ONCE = 2**16
# A descent's first step, and that at which it has stalled, in units of the parameters.
_FIRST_STEP, _LEAST_STEP = 0.1, 1e-3
# A second quadrature confirms a negative divergence if it finds this share of it.
_CONFIRMED = 0.9
# Closer laws than this, in squared Hellinger distance, differ by little more than rounding.
_LEAST_DISTANCE = 1e-6

Pairs = Float[np.ndarray, "pairs 2 size"]


@dataclasses.dataclass(frozen=True)
class ProprietyResult:
    """What `check_propriety` found. It is true if that is a counterexample.

    Attributes:
        found: whether d(`truth`, `forecast`) < 0.
        divergence: that divergence, or 0 if nothing was found.
        truth: the parameters of the pair's truth, or else the `params` given.
        forecast: the same for its forecast.
        num_pairs: the number of pairs compared.

    >>> coin, over = (lambda a, x: a * x), Quadrature.finite([0, 1])
    >>> result = check_propriety(log_score, coin, 0.0, over, key=jax.random.key(0))
    >>> bool(result), result.divergence
    (False, 0.0)
    """

    found: bool
    divergence: float
    truth: PyTree
    forecast: PyTree
    num_pairs: int

    def __bool__(self) -> bool:
        return self.found

    def __str__(self) -> str:
        if not self.found:
            return f"No negative divergence among {self.num_pairs} pairs. That is no proof."
        truth, forecast = jax.tree.map(_brief, (self.truth, self.forecast))
        return (
            f"The rule is improper: when the truth is {truth}, the forecast {forecast} has the "
            f"divergence {self.divergence:.3g}."
        )


def check_propriety(
    rule: AnyRule, logdensity: Model, params: PyTree, over: Quadrature, *, key: PRNGKeyArray
) -> ProprietyResult:
    """Look near `params` for two members P and Q of a model with d(P, Q) < 0.

    Such a pair shows that the rule is improper on the model, because its generator is not convex,
    say, or because it leaves a boundary term. Finding nothing is no proof of propriety.

    Random pairs are improved by gradient steps, in float64. A pair counts only if `over` holds the
    mass of both laws, and if a second quadrature confirms the sign. A bound of `over` at which the
    density of `params` has not died away is taken for the end of the support.

    This function cannot be traced.

    >>> exponential, over = (lambda rate, x: -rate * x), Quadrature.interval(0, 40, 100)
    >>> check_propriety(Hyvarinen(), exponential, 1.0, over, key=jax.random.key(0)).found
    True
    """
    rule = checked_rule(rule, over, key)
    if not is_concrete(rule, params, over, key):
        raise TypeError("`check_propriety` cannot run under `jit`, `vmap` or `grad`.")
    rng = host_generator(key)

    def search_in(dtype: type) -> tuple[_Search, float, np.ndarray]:
        with full_precision():
            start, points = with_floats_in(dtype, (params, over))
            search = _Search(rule, logdensity, start, points, key)
            return search, *search.run(rng)

    search, lowest, pair = in_best_precision(search_in)
    if search.warning:
        warn(search.warning)
    if not search.num_pairs:
        raise ValueError(
            "The quadrature could integrate no pair of members near `params`, so nothing was "
            "checked. Use more points or wider bounds, or parameters away from their limits."
        )
    report(unestimated_leaves(lambda p: logdensity(p, over.points[0]), params))
    as_params = as_vector(params)[1]
    truth, forecast = (as_params(jnp.asarray(vector)) for vector in pair)
    return ProprietyResult(lowest < 0, lowest, truth, forecast, search.num_pairs)


class _Comparison(NamedTuple):
    """The divergence of a pair of laws, with its error and their squared Hellinger distance."""

    divergence: Numbers
    margin: Numbers  # The error that the divergence must exceed to count.
    distance: Numbers
    halves: Numbers  # The divergence from the even points alone, and from the odd ones.


class _Search:
    """Gradient descent on the divergence of many random pairs at once."""

    def __init__(
        self, rule: AnyRule, model: Model, params: PyTree, over: Quadrature, key: PRNGKeyArray
    ):
        self._rule, self._model, self._over = rule, model, over
        self._key, self._second_key = jax.random.split(key)
        start, self._as_params = as_vector(params)
        self._start, self._survey = np.asarray(start), MassSurvey(rule, over)
        self.num_pairs = 0

        check_memory(2 * _PAIRS * start.size, "The search", "Pass fewer `params`")
        example = np.tile(self._start, (_PAIRS, 2, 1))
        self._examine = compile_for(self._examine_all, example, over, self._survey.points)
        comparison, _, _, heights = self._examine(example, over, self._survey.points)
        if np.isnan(comparison.divergence[0]):
            raise explained(rule, over, key, {"the model": self._member(start)})
        coverage = self._survey.coverage(heights[0, 0])
        self.warning = self._survey.warning(coverage, "the model")
        # Where the start has died away the support goes on, and so must every member's density.
        self._is_open = coverage.decays & (coverage.outside <= VISIBLE_MASS)
        self._improved = self._survey.improved(np.where(self._is_open, coverage.reach, 0))
        # With no better quadrature to ask, a singular density shows only by its height.
        self._is_unrefinable = self._improved is None and not self._survey.is_sum
        self._highest_peak = coverage.peak + np.log(8) if self._is_unrefinable else np.inf

    def run(self, rng: np.random.Generator) -> tuple[float, np.ndarray]:
        """The lowest divergence that is confirmed, and its pair of parameter vectors."""
        pairs, units = self._draw(rng)
        best, slopes = pairs, np.zeros_like(pairs)
        lowest, steps = np.full(_PAIRS, np.inf), np.full(_PAIRS, _FIRST_STEP)
        for _ in range(_ROUNDS):
            examined = self._examine(pairs, self._over, self._survey.points)
            comparison, values, grads, heights = jax.tree.map(np.asarray, examined)
            valid = np.isfinite(values) & (comparison.distance > _LEAST_DISTANCE)
            for index in np.flatnonzero(valid):
                valid[index] = all(self._holds(self._survey.coverage(h)) for h in heights[index])
            self.num_pairs += int(valid.sum())
            suspects = np.flatnonzero(valid & (values < 0))
            clarity = comparison.divergence[suspects] / comparison.margin[suspects]
            for index in suspects[np.argsort(clarity)]:
                divergence = float(comparison.divergence[index])
                if self._confirms(pairs[index], divergence, comparison.halves[index]):
                    return divergence, pairs[index]

            better = valid & (values < lowest) & np.isfinite(grads).all((1, 2))
            best, slopes = _chosen(better, pairs, best), _chosen(better, grads, slopes)
            lowest, steps = np.where(better, values, lowest), steps * np.where(better, 1.6, 0.4)
            directions = units * slopes
            directions /= np.linalg.norm(directions, axis=(1, 2), keepdims=True) + 1e-30
            pairs = best - np.minimum(steps, 1)[:, None, None] * units * directions
            # A descent starts afresh if it never began, has stalled, or chases a numerical error.
            spent = np.isinf(lowest) | (steps < _LEAST_STEP) | (lowest < 0)
            fresh, fresh_units = self._draw(rng)
            pairs, units = _chosen(spent, fresh, pairs), _chosen(spent, fresh_units, units)
            lowest[spent], steps[spent] = np.inf, _FIRST_STEP
            pairs = pairs.astype(self._start.dtype)
        return 0.0, np.tile(self._start, (2, 1))

    def _draw(self, rng: np.random.Generator) -> tuple[Pairs, Pairs]:
        """Pairs at many distances from the start and from each other, and a unit for each entry."""
        sizes = np.abs(self._start)
        # A small entry may be small in its own units, or merely near 0.
        is_relative = (rng.random((_PAIRS, 1, 1)) < 0.5) & (sizes > 0)
        units = np.where(is_relative, sizes, np.maximum(sizes, 1))
        scales = 10 ** rng.uniform(-2, 0.3, (_PAIRS, 2, 1))
        moves = units * scales * rng.normal(size=(_PAIRS, 2, len(sizes)))
        return (self._start + np.cumsum(moves, 1)).astype(sizes.dtype), units

    def _holds(self, coverage: Coverage) -> bool:
        is_inside = bool(coverage.outside[self._is_open].sum() <= VISIBLE_MASS)
        return is_inside and coverage.is_resolved and coverage.peak <= self._highest_peak

    def _confirms(self, pair: np.ndarray, divergence: float, halves: np.ndarray) -> bool:
        if self._is_unrefinable and not np.all(halves < 0):
            return False
        second = self._compare_again(pair, self._improved or self._over)
        return bool(second.divergence < min(_CONFIRMED * divergence, -second.margin))

    @functools.cached_property
    def _compare_again(self) -> Callable[..., _Comparison]:
        compare = functools.partial(self._compare, key=self._second_key)
        return compile_for(compare, np.tile(self._start, (2, 1)), self._improved or self._over)

    def _examine_all(
        self, pairs: Array, over: Quadrature, probes: Array
    ) -> tuple[_Comparison, Array, Array, Array]:
        def objective(pair: Array) -> tuple[Numbers, _Comparison]:
            # Dividing by the distance keeps the descent from merely bringing Q to P.
            comparison = self._compare(pair, over, self._key)
            return (comparison.divergence + comparison.margin) / comparison.distance, comparison

        def examine(pair: Array) -> tuple[_Comparison, Array, Array, Array]:
            (value, comparison), grad = jax.value_and_grad(objective, has_aux=True)(pair)
            heights = jax.vmap(lambda v: self._survey.heights(self._member(v), probes))(pair)
            return comparison, value, grad, heights

        together = _PAIRS * len(over.points) <= _POINTS_AT_ONCE
        return jax.lax.map(examine, pairs, batch_size=_PAIRS if together else None)

    def _compare(self, pair: Array, over: Quadrature, key: Key) -> _Comparison:
        truth = normalised(self._member(pair[0]), over)

        def scored(vector: Array) -> tuple[Array, Array]:
            law = normalised(self._member(vector), over)
            return truth.scores(self._rule, law.logdensity, key), law.log_probabilities

        scores, log_probabilities = jax.vmap(scored)(pair)
        gaps, roots = scores[1] - scores[0], jnp.exp(log_probabilities / 2)
        draws = truth.mean(gaps)
        # A false alarm is worse than a miss, so the allowances for rounding and noise are wide.
        rounding = 100 * jnp.finfo(gaps.dtype).eps * jnp.abs(scores[0])
        margin = jnp.mean(truth.mean(1e-4 * jnp.abs(gaps) + rounding))
        margin += 5 * jnp.std(jax.lax.stop_gradient(draws)) / len(draws) ** 0.5
        terms = roots[0] ** 2 * jnp.mean(gaps, 1)
        halves = jnp.stack([terms[::2].sum(), terms[1::2].sum()])
        return _Comparison(jnp.mean(draws), margin, jnp.sum((roots[0] - roots[1]) ** 2), halves)

    def _member(self, vector: Array) -> LogDensity:
        return functools.partial(self._model, self._as_params(vector))


def _chosen(flags: np.ndarray, where_true: Pairs, where_false: Pairs) -> Pairs:
    return np.where(flags[:, None, None], where_true, where_false)


def _brief(leaf: object) -> object:
    if not isinstance(leaf, jax.Array) or not jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
    return np.vectorize(lambda value: float(f"{value:.4g}"), [float])(np.asarray(leaf)).tolist()
