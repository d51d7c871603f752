"""Any model that a quadrature can normalise, learned by natural-gradient steps."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from ..._checks.findings import report
from ..._checks.unestimated import unestimated_leaves
from ..._compiler.integers import without_wrapping
from ..._core.parameters import split_estimated
from ..._core.settings import held, is_concrete, scalar_valued
from ..._core.types import Model, Scalar, Shape
from ..._domains.base import Domain
from ..._domains.interval import Interval
from ..._quadrature.adaptive import MOST_DIMENSIONS, LogFunction
from ..._quadrature.floats import nan_unless, real, resolution
from ..._quadrature.nodes import Quadrature, check_quadrature
from ..._quadrature.over_domains import BoxSpace
from .._factors import Sum, inverse_root
from .._forecasts import (
    Code,
    ErrorCode,
    Expansion,
    Forecast,
    Matrix,
    Past,
    Prior,
    Vector,
    first_error,
)
from .._laws.base import NextLaw
from .._laws.closed import Atoms
from .._laws.numerical import Tabulated, Unlisted
from .._learner import Condition, SampleSpace, UserModel
from .._settings import (
    checked_start,
    entries_of,
    flattened,
    held_model,
    num_entries,
    positive_number,
    with_entries,
)
from .base import Family
from .custom_nodes import EDGE_LIMIT, PAIRS_AT_ONCE, Edges, NodeLaw
from .learner import FamilyLearner, not_exponential


class _Learned(NamedTuple):
    """The estimate, and the sums of Fisher matrices that set the length of its steps."""

    params: Sum
    information: Sum  # Σ Iₙ, which is kept only with covariates.
    slope: Sum | None  # Its derivative in the parameters, which only a prior needs.
    initial: Sum  # Σ Iₙ at the starting parameters.
    trouble: Code


class Custom(FamilyLearner, Family):
    """Your own model, `logdensity(params, x)` or `logdensity(params, x, covariates)`.

    It need not be normalised: the normaliser, the gradient s of the normalised log-density and
    the Fisher matrix I come from the quadrature `over`. The pytree `params` stands for `count`
    earlier observations, and each new one moves it by I⁻¹s/(count + t + 1). With covariates, the
    step is J⁻¹s, where J sums the Fisher matrices of all those rows. It works with `PlugIn`,
    `SNML`, `Averaged` and `Flattened`.

    >>> coin = lambda p, x: x * jnp.log(p) + (1 - x) * jnp.log(1 - p)
    >>> predictor = SNML(Custom(coin, 0.5, Quadrature.finite([0, 1]), count=2))
    >>> round(float(predictor.params(prequential(predictor, [1, 1]).state)), 4)  # (1 + 2)/(2 + 2)
    0.75
    """

    _needs: ClassVar[str] = "Between the nodes, the density must be wider than their spacing."

    logdensity: Model
    params: PyTree
    over: Quadrature
    count: Array | float
    _edges: Edges = eqx.field(repr=False)
    _counts: bool | None = eqx.field(static=True, repr=False)

    def __init__(self, logdensity: Model, params: PyTree, over: Quadrature, *, count: ArrayLike):
        check_quadrature(over)
        self.logdensity, self.params = held_model(logdensity), checked_start(params)
        self.over, self.count, self._edges = over, positive_number(count, "count"), Edges(over)
        is_sum, is_box, *_ = self._edges.extent
        is_known = is_concrete(is_sum, is_box) and not (is_sum and is_box)
        self._counts = bool(is_sum) if is_known else None

    statistic = estimate = not_exponential

    @property
    def support(self) -> Domain | None:
        raise AttributeError("`Custom` has no `support`. Its quadrature `over` stands for that.")

    @property
    def _point_shape(self) -> Shape:
        return self.over.points.shape[1:]

    @property
    def _space(self) -> SampleSpace:
        refusal = "is outside the quadrature `over`. Correct it, or extend the quadrature."
        inside = Condition(self._edges.holds, refusal)
        return SampleSpace(self._point_shape, None, self._counts, self._edges.cast, (inside,))

    @property
    def _size(self) -> int:
        return num_entries(self.params)

    @property
    def _name(self) -> str:
        return f"`Custom` with {self._size} parameter{'s' * (self._size > 1)}"

    def _flatten(self, params: PyTree) -> Vector:
        own = split_estimated(self.params)[0]
        given = real(params) if eqx.is_array(own) else split_estimated(params)[0]
        shapes = [jax.tree.map(np.shape, tree) for tree in (own, given)]
        if jax.tree.flatten(shapes[0]) != jax.tree.flatten(shapes[1]):
            raise ValueError(
                f"`params` must be shaped like those given to `Custom`, {shapes[0]}, but is "
                f"shaped {shapes[1]}."
            )
        return flattened(given)

    def _present(self, params: Vector) -> PyTree:
        return with_entries(self.params, params)

    def _models(self) -> list[UserModel]:
        return [UserModel(self.logdensity, self.params, None, self._space)]

    def _model(self, covariates: PyTree) -> Callable[[Vector, Array], Scalar]:
        """The unnormalised log-density at these covariates, as a function of flat parameters."""
        extra = () if covariates is None else (covariates,)
        names = ("params", "x", "covariates")[: 2 + len(extra)]
        logdensity = held(self.logdensity, "logdensity", *names)
        report(
            unestimated_leaves(lambda p: logdensity(p, self._edges.nodes[0], *extra), self.params)
        )

        def model(params: Vector, x: Array) -> Scalar:
            given = scalar_valued(lambda row: logdensity(self._present(params), row[0], *row[1]))
            return real(without_wrapping(given, (x, extra)))

        return model

    def _law(self, params: Vector, covariates: PyTree) -> NodeLaw:
        weights, start = real(self.over.weights), entries_of(self.params)
        return NodeLaw(self._model(covariates), self._edges, weights, params, start)

    def _start(self, has_prior: bool) -> _Learned:
        size = self._size
        slope = Sum.of(jnp.zeros((size, size, size))) if has_prior else None
        params, information = Sum.of(entries_of(self.params)), Sum.of(jnp.zeros((size, size)))
        return _Learned(params, information, slope, information, jnp.zeros((), jnp.int8))

    def _absorb(self, past: Past, x: Array) -> _Learned:
        params, information, slope, initial, earlier = past.stats
        step = _Step(self, past)
        law, (root, regular) = step.law, inverse_root(step.pooled)
        if past.covariates is not None:
            # Too few rows leave J singular, but s is in its range: a small ridge settles the step.
            diagonal = jnp.where(jnp.diag(step.pooled) > 0, jnp.diag(step.pooled), 1)
            ridge = jnp.where(regular, 0, resolution() ** 0.5) * jnp.diag(diagonal)
            root, regular = inverse_root(step.pooled + ridge)
            information, initial = information.plus(step.fisher), initial.plus(step.initial)
            slope = None if slope is None else slope.plus(jax.jacfwd(law.fisher)(params.value))
        moved = params.plus(step.towards(x, root))
        has_density = jnp.all(jnp.isfinite(law.model(params.value, x) + step.score(x)))
        trouble = first_error(
            earlier,
            law.trouble(params.value),
            ErrorCode.SINGULAR.unless(regular),
            ErrorCode.NO_DENSITY.unless(has_density),
            law.trouble(moved.value),
        )
        return _Learned(moved, information, slope, initial, trouble)

    def _trouble(self, past: Past, *, thorough: bool = False) -> Code:
        return past.stats.trouble

    def _estimate(self, past: Past) -> Vector:
        return nan_unless(past.stats.trouble == 0, past.stats.params.value)

    def _plug_in(self, past: Past) -> Forecast:
        law = self._law(past.stats.params.value, past.covariates)
        return law.forecast(law.density(law.params), past.stats.trouble)

    def _snml(self, past: Past, prior: Prior, *, joint: bool) -> Forecast:
        step = _Step(self, past)
        law, (root, regular) = step.law, inverse_root(step.pooled)

        def trial(x: Array) -> tuple[Scalar, Scalar, Bool[Array, ""]]:
            moved = law.params + step.towards(x, root)
            log_weight, shares = law.density(moved)(x), law.shares(moved)
            log_weight += 2 * self._log_beta(past, prior, moved)
            return log_weight, law.exposed @ shares, self._edges.too_coarse(shares)

        batch = max(PAIRS_AT_ONCE // (len(law.nodes) * (1 if prior is None else self._size)), 1)
        log_weights, edges, coarse = jax.lax.map(trial, law.nodes, batch_size=batch)
        log_normaliser = jax.nn.logsumexp(log_weights + law.log_weights)
        shares = jnp.exp(log_weights + law.log_weights - log_normaliser)
        return law.forecast(
            lambda x: trial(x)[0] - log_normaliser,
            past.stats.trouble,
            ErrorCode.SINGULAR.unless(regular & step.is_determined),
            ErrorCode.TRIAL_STEP.unless(jnp.isfinite(log_normaliser)),
            ErrorCode.TRIAL_EDGE.unless((law.exposed + edges) @ shares < EDGE_LIMIT),
            ErrorCode.COARSE.unless(shares @ coarse < EDGE_LIMIT),
        )

    def _expansion(self, past: Past) -> Expansion:
        step = _Step(self, past)
        law, (root, regular) = step.law, inverse_root(step.pooled - step.fisher)
        singular = ErrorCode.SINGULAR.unless(regular & step.is_determined)
        plug_in = law.forecast(law.density(law.params), past.stats.trouble, singular)
        return self._expanded(past, plug_in, law.params, root)

    def _tabulated(self, past: Past, log_prob: LogFunction) -> NextLaw:
        (is_sum, is_box, bounds, *_), shape = self._edges.extent, self._point_shape
        nodes, weights = self._edges.nodes, real(self.over.weights)
        if self._counts is not False:
            # Traced nodes that turn out not to be outcomes cannot stand for the law.
            return Atoms(log_prob, nodes, nan_unless(is_sum, weights))
        on_nodes = Atoms(log_prob, nodes, weights)
        if len(bounds[0]) > MOST_DIMENSIONS or (is_concrete(is_box) and not is_box):
            return Unlisted(
                "has only `log_prob`, `mean` and `variance`, since its quadrature is neither a "
                "list of outcomes nor a box of one or two dimensions",
                on_nodes,
            )
        mean, variance = on_nodes.moments(2)
        box = Interval(*(bound.reshape(shape) for bound in bounds))
        space = BoxSpace.around(box, shape).placed(
            stop_gradient(nan_unless(is_box, mean)), log_prob
        )
        return Tabulated(log_prob, space, (mean, variance))

    def _log_jeffreys(self, past: Past, params: Vector) -> Scalar:
        """½ log det J. Past rows are not kept, so their part is linear around the estimate."""
        estimate, information, slope, *_ = past.stats
        law = self._law(estimate.value, past.covariates)
        if past.covariates is None:
            return jnp.linalg.slogdet(law.fisher(params))[1] / 2
        if slope is None:
            raise ValueError(
                "This state was begun without `log_prior`, and lacks what a prior needs from the "
                "past covariates. Begin with this predictor's own `init()`."
            )
        slopes = slope.value + jax.jacfwd(law.fisher)(law.params)
        root, _ = inverse_root(information.value + law.fisher(law.params))
        return jnp.einsum("ij,ijk->k", root @ root.T, slopes) @ (params - law.params) / 2

    def _obstacle(self, predictor: str, has_prior: bool) -> str | None:
        if predictor == "SNML":
            return None
        return (
            "it needs the likelihood of the whole past, which natural-gradient steps do not keep. "
            "Use `Averaged` or `Flattened`."
        )

    def _trouble_at(self, params: Vector, covariates: PyTree) -> Int[Array, ""]:
        return self._law(params, covariates).trouble(params)

    def _log_density(self, params: Vector, x: Array, covariates: PyTree = None) -> Scalar:
        return self._law(params, covariates).density(params)(x)

    def _mean_log_density(self, truth: Vector, params: Vector, covariates: PyTree) -> Scalar:
        law = self._law(truth, covariates)
        return law.shares(truth) @ jax.vmap(law.density(params))(law.nodes)

    def _fisher(self, params: Vector, covariates: PyTree = None) -> Matrix:
        return self._law(params, covariates).fisher(params)


class _Step:
    """The natural-gradient step J⁻¹(s + pull) that the next point will cause, for any point.

    `pooled` is J after that point. With covariates, `pull` is the gradient that comes from
    revising the earlier rows' part of J, and takes back a step that was long only because the
    first covariates were small. `is_determined` says whether the rows alone fix every parameter.
    """

    def __init__(self, family: Custom, past: Past):
        params, information, _, initial, _ = past.stats
        self.law = family._law(params.value, past.covariates)
        self.score, self.fisher = self.law.scores(params.value)
        self.pooled = (family.count + past.t + 1) * self.fisher
        self.pull, self.is_determined = 0, True
        if past.covariates is not None:
            at_start = self.law.fisher(start := entries_of(family.params))
            self.initial = jnp.where(jnp.all(jnp.isfinite(at_start)), at_start, self.fisher)
            before = family.count * _typical(initial.value, past.t)
            after = family.count * _typical(initial.value + self.initial, past.t + 1)
            self.pooled = information.value + self.fisher + after
            self.pull = (after - before) @ (start - params.value)
            self.is_determined = inverse_root(information.value + self.fisher)[1]

    def towards(self, x: Array, root: Matrix) -> Vector:
        return root @ ((self.score(x) + self.pull) @ root)


def _typical(initial: Matrix, rows: Scalar) -> Matrix:
    """The information in each of the `count` earlier rows, which are taken to be like later ones.

    It is that at the starting parameters, since it must not vanish when the estimate strays.
    A few rows are often nearly collinear by chance, which would allow a huge step, so their
    correlations are believed only as their number passes that of the parameters.
    """
    mean = initial / jnp.maximum(rows, 1)
    doubt = jnp.minimum(jnp.exp(1 - rows / len(mean)), 1)
    return mean + doubt * (jnp.diag(jnp.diag(mean)) - mean)
