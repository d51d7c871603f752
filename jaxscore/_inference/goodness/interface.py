"""`goodness_of_fit`, and its result."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from ..._checks.boundaries.support import check_support
from ..._checks.findings import report
from ..._checks.review import check_model
from ..._checks.smoothness import check_breakpoints
from ..._core.parameters import Parameters, refuse_result, with_floats_in
from ..._core.precision import full_precision, in_best_precision, using_x64
from ..._core.settings import check_flag, host_generator, is_concrete
from ..._core.types import AnyRule, Model
from ..._core.warnings import warn
from ..._data.frames import column_names
from ..._data.rows import Inputs, Rows, read_rows, repeated
from ..._data.sharding import to_host
from ..._domains.named import chart_of
from ..._rules.base import declared
from ..._scoring.batched import Batched
from ..._scoring.density import Density, RowNumbers, guide_from
from ..._scoring.scoring import Scorer
from ..sandwich import Dependence, read_dependence
from ..wald import Test
from .features import SOFTENING, Features, draw_features
from .signs import NotFinite, not_homogeneous, num_independent, sign_test
from .tilting import Tilting
from .weighing import weighing_for

# The correction for fitting takes a pass over the rows for each parameter.
_MOST_PARAMETERS = 2000
# With fewer, no pattern of signs is rare enough to reject.
_FEWEST_ROWS = 10
_ROWS_FOR_EACH_PARAMETER = 8
_WITNESS_ROWS = 2048
# Of the copies that `counts` stands for, about so many at most get a row of their own.
_MOST_COPIES = 2**15


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class WitnessedTest(Test):
    """The `Test` that `goodness_of_fit` returns, whose `witness` says where the model fails.

    It keeps no rows.

    >>> normal, data = lambda mean, x: -((x - mean) ** 2) / 2, np.linspace(-1, 1, 300)
    >>> test = goodness_of_fit(Hyvarinen(), normal, 0.0, data, key=jax.random.key(0))
    >>> test.pvalue, bool(test.witness([0.0])[0] > 0)  # The data are narrower than the model.
    (0.001, True)
    """

    _rule: AnyRule
    _features: Features
    _coefficients: Float[np.ndarray, "2 frequencies"]
    _shapes: PyTree

    def witness(self, data: PyTree, *, covariates: PyTree = None) -> Float[Array, " rows"]:
        """−φ(x)·mean ũ at each row: positive where the data are denser than the model says.

        It compares each place with its surroundings, smoothly and in no particular units, so it
        says little where rows are few. The rows may be any points of the domain, such as a grid.
        """
        dtype = self._features.centre.dtype
        with using_x64(dtype == np.float64), full_precision():
            rows = read_rows(self._rule, *to_host((data, covariates)))
            if (shapes := _shapes_of(rows)) != self._shapes:
                raise ValueError(
                    "A row of `data` and of `covariates` must have the shapes that were tested, "
                    f"{self._shapes}, but has {shapes}."
                )
            combine = jax.vmap(self._features.combine, (None, 0, 0))
            run = Batched(combine, min(rows.size, _WITNESS_ROWS), dtype)
            found = run(self._coefficients, rows.data, rows.covariates)
        return jnp.asarray(found)


def goodness_of_fit(
    rule: AnyRule,
    logdensity: Model,
    params: PyTree,
    data: PyTree,
    *,
    key: PRNGKeyArray,
    fitted: bool = True,
    covariates: PyTree = None,
    weights: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    lags: int = 0,
    frozen: PyTree = None,
) -> WitnessedTest:
    """Test whether the rows come from the model, with no normaliser and no draws.

    The model is tilted to ℓ + ε·φ by bounded random features φ. If it is right, no tilt improves
    the expected score, so uᵢ = ∇_ε S(xᵢ) has mean 0. After a fit, ũᵢ = uᵢ − K_εθ K_θθ⁻¹ ∇_θS(xᵢ)
    takes its place, where K is the mean Hessian. |Σ ũᵢ|² is compared with |Σ ±ũᵢ|² under random
    signs, for several families of features. If the rows or the model have several modes, the same
    tilts are scored as by `NoiseContrastive` too, which sees their weights. The time is linear in
    the rows.

    Args:
        rule: any homogeneous rule.
        logdensity, params, data, covariates: as for `score`.
        key: for the features, the signs and any noise of the rule.
        fitted: whether `params` minimise this rule's mean score on these rows. It raises
            `ValueError` if they plainly do not. Pass False for held-out rows or known parameters.
        weights: sampling weights, as for `fit`. A row of weight 0 is left out.
        clusters: a label for each row. Rows with one label share a sign, so they may be dependent.
        counts: how often each row occurred, as for `fit`.
        lags: for a series, how many neighbours of a row it may depend on.
        frozen: the parameters that the fit held fixed, as for `fit`.

    Returns:
        A `Test`, whose `pvalue` is at least 1/1000 and whose `statistic` is the largest family's
        |Σ ũᵢ|²/Σ |ũᵢ|², less an allowance for the fit. Its `witness(data, covariates=None)` is
        positive where the data are denser than the model says.

    >>> normal, key = lambda mean, x: -((x - mean) ** 2) / 2, jax.random.key(0)
    >>> data = np.random.default_rng(0).normal(size=300) + np.repeat([-2, 2], 150)
    >>> test = goodness_of_fit(Hyvarinen(), normal, data.mean(), data, key=key)
    >>> test.pvalue, np.sign(test.witness([-3.0, 0.0, 3.0])).tolist()
    (0.001, [1.0, -1.0, 1.0])
    """
    inputs = Inputs(data, covariates, weights, clusters, counts)
    return tested(rule, logdensity, params, inputs, key, fitted, lags, frozen)


def tested(
    rule: AnyRule,
    logdensity: Model,
    params: PyTree,
    inputs: Inputs,
    key: PRNGKeyArray,
    fitted: bool,
    lags: int,
    frozen: PyTree,
    precision: type | None = None,
) -> WitnessedTest:
    """`goodness_of_fit`, in no more than a fit's `precision`."""
    scorer, rng = Scorer(rule, logdensity), host_generator(key)
    check_flag(fitted, "fitted")
    refuse_result(params)
    if not is_concrete(params, *inputs[:2]):
        raise TypeError("`goodness_of_fit` cannot be traced. Call it outside `jit` and `vmap`.")
    if declared(rule).is_homogeneous is False:
        raise not_homogeneous()
    if frozen is not None and not fitted:
        raise ValueError("`frozen` says what a fit held fixed. With `fitted=False`, leave it out.")
    params, inputs = to_host((params, inputs))
    parameters = _fitted_parameters(params, frozen) if fitted else None
    free = parameters.size if parameters else 0

    def prepare(dtype: type) -> tuple[Tilting, Features, Rows, Dependence, RowNumbers]:
        rows, dependence, units = _read(rule, inputs, lags, rng)
        _check_sizes(rows, dependence, free)
        guide = guide_from(rows, column_names(inputs.data))
        density = Density(logdensity, parameters or params, rule, guide, dtype)
        chart = chart_of(density.domain, guide.rows.data, SOFTENING)
        features = with_floats_in(dtype, draw_features(chart, guide.rows, rng))
        tilting = Tilting(density, key)
        tilting.terms(density.vector, features, rows, guide.numbers[:1])  # It may refuse `dtype`.
        return tilting, features, rows, dependence, units

    tilting, features, rows, dependence, units = in_best_precision(prepare, precision)
    density = tilting.density
    with using_x64(density.dtype == np.float64):
        report(check_model(density))
        with np.errstate(all="ignore"):
            if weighing := weighing_for(density, units, key, rng):
                tilting = Tilting(density, key, weighing)
        try:
            verdict = sign_test(tilting, density.vector, features, rows, dependence, rng)
        except NotFinite:
            scorer.explain(with_floats_in(density.dtype, params), rows, key, finite=True)
            raise
        # Each of these would have a true model rejected.
        with np.errstate(all="ignore"):
            report([*check_support(density), *check_breakpoints(density)])
    if num_independent(rows, dependence) < _ROWS_FOR_EACH_PARAMETER * free:
        warn(
            f"With {free} fitted parameters and only {_describe(rows, dependence)}, the test may "
            "reject a true model too often. Test on held-out rows, with `fitted=False`."
        )
    statistic, pvalue, coefficients = verdict
    return WitnessedTest(statistic, pvalue, None, rule, features, coefficients, _shapes_of(rows))


def _read(
    rule: AnyRule, inputs: Inputs, lags: int, rng: np.random.Generator
) -> tuple[Rows, Dependence, RowNumbers]:
    """With a label that dependent rows share, which is −1 for a row that stands for many."""
    rows, clusters = read_rows(rule, *inputs), inputs.clusters
    is_stochastic = declared(rule).is_stochastic is not False
    if rows.counts is None or lags or is_stochastic or rows.counts.sum() <= _MOST_COPIES:
        rows, clusters = repeated(rows, clusters)
    dependence = read_dependence(clusters, lags, rows, None)
    units = dependence.clusters
    units = np.arange(rows.size) // (1 + 8 * dependence.lags) if units is None else units
    if rows.counts is None:
        return rows, dependence, units
    # Copies share their noise, so the weights of modes are tested on some that stand alone.
    taken = rng.binomial(rows.counts, _MOST_COPIES / rows.counts.sum())
    alone, rest = np.repeat(np.arange(rows.size), taken), np.flatnonzero(rows.counts > taken)
    index, counts = (
        np.append(alone, rest),
        np.append(np.ones_like(alone), (rows.counts - taken)[rest]),
    )
    if dependence.clusters is not None:
        return (
            rows.recounted(index, counts),
            dependence._replace(clusters=units[index]),
            units[index],
        )
    return rows.recounted(index, counts), dependence, np.append(np.arange(len(alone)), 0 * rest - 1)


def _fitted_parameters(params: PyTree, frozen: PyTree) -> Parameters:
    try:
        return Parameters(params, frozen)
    except ValueError as error:
        error.add_note("If nothing was fitted to these rows, pass `fitted=False`.")
        raise


def _check_sizes(rows: Rows, dependence: Dependence, free: int) -> None:
    count, words = num_independent(rows, dependence), _describe(rows, dependence)
    if round(count) < _FEWEST_ROWS:
        raise ValueError(
            f"The test needs at least {_FEWEST_ROWS} rows that are independent, but has {words}."
        )
    if free > min(_MOST_PARAMETERS, count - 1):
        raise ValueError(
            f"The test can allow for at most {_MOST_PARAMETERS:,} fitted parameters, and for fewer "
            f"than the {words}, but there are {free:,}. Test on held-out rows, with `fitted=False`."
        )


def _describe(rows: Rows, dependence: Dependence) -> str:
    """The number of independent terms, in words."""
    kind = "rows" if dependence.clusters is None else "clusters"
    kind = "stretches of the series" if dependence.lags else kind
    allowance = "" if rows.own_weights is None else " (in effect, given `weights`)"
    return f"{num_independent(rows, dependence):,.0f} {kind}{allowance}"


def _shapes_of(rows: Rows) -> PyTree:
    return jax.tree.map(lambda array: array.shape[1:], rows[:2])
