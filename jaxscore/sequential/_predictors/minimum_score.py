"""Learn an unnormalised model online, by Newton steps on its summed score."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._checks.findings import report
from ..._checks.unestimated import unestimated_leaves
from ..._compiler.degree import polynomial_degree
from ..._compiler.program import trace
from ..._core.settings import check_call
from ..._core.types import AnyRule, Model, Scalar
from ..._domains.named import map_named
from ..._quadrature.floats import by_precision, nan_unless, real, resolution
from ..._rules.base import declared, held_rule, unheld
from ..._scoring.scoring import Scorer
from .._factors import Sum, inverse_root
from .._forecasts import Code, ErrorCode, Forecast, Matrix, Past, Vector, first_error
from .._learner import Learner, SampleSpace, UserModel
from .._settings import (
    checked_start,
    entries_of,
    held_model,
    num_entries,
    positive_number,
    with_entries,
)
from .base import Predictor

_Score = Callable[[Vector], Scalar]
# A step is early until this many points have followed those that determine the parameters.
_EARLY = 32
# Then, the penalty on leaving the origin is this share of the curvature.
_DAMPING = 0.25
# The fewest points that are remembered, beyond those that it takes to determine the parameters.
_MEMORY = 4
# The most of the summed curvature that one point may take away.
_MOST_FLATTENING = 0.25
# In standard errors. A settled estimate's pull is about standard normal in each entry.
_MOST_PULL = 8


class _Expansions(NamedTuple):
    """The sum of each score's expansion to second order, as a function of θ − `origin`."""

    origin: Vector
    slope: Sum
    curvature: Sum
    params: Vector
    waited: Int[Array, ""]  # The number of points that left the curvature singular.
    trouble: Int[Array, ""]
    # These stay 0 for a quadratic.
    sizes: Vector  # The diagonal of Σ|K|, which gives the damping its units.
    pulls: Float[Array, "2 d"]  # Σ tg and Σ (tg)², which weigh the later gradients.

    @classmethod
    def about(cls, origin: Vector) -> "_Expansions":
        zeros, square = jnp.zeros_like(origin), Sum.of(jnp.zeros((len(origin),) * 2))
        flags = jnp.zeros((), int), jnp.zeros((), jnp.int8)
        return cls(origin, Sum.of(zeros), square, origin, *flags, zeros, jnp.stack([zeros, zeros]))

    def is_determined(self, count: Array) -> Bool[Array, ""]:
        return self.waited < count

    def is_lagging(self) -> Bool[Array, ""]:
        return jnp.any(jnp.abs(self.pulls[0]) > _MOST_PULL * jnp.sqrt(self.pulls[1]))

    def plus(
        self, score: _Score, count: Array, ridge: Scalar, *, is_quadratic: bool
    ) -> "_Expansions":
        """With one more score, after `count` of them."""
        # A quadratic is its own expansion about any point, and the origin has no early errors.
        at = self.origin if is_quadratic else self.params
        hessian, gradient = jax.jacfwd(lambda p: (jax.grad(score)(p),) * 2, has_aux=True)(at)
        if is_quadratic:
            new = self._added(gradient, hessian)
        else:
            new = self._damped(score, gradient, hessian, count, ridge)
        is_regular = jax.lax.cond(
            self.is_determined(count), lambda _: True, _Expansions._is_regular, stop_gradient(new)
        )
        if is_quadratic:
            small = jnp.where(is_regular | (ridge > 0), 0, by_precision(1e-5, 1e-10))
            new = new._replace(params=new._minimum(ridge + small * jnp.diag(new.curvature.value)))
        has_score = jnp.all(jnp.isfinite(gradient)) & jnp.all(jnp.isfinite(hessian))
        trouble = first_error(self.trouble, ErrorCode.NO_SCORE.unless(has_score))
        return new._replace(waited=self.waited + ~is_regular, trouble=trouble)

    def _is_regular(self) -> Bool[Array, ""]:
        """Whether the least eigenvalue of the curvature is beyond rounding, in any units."""
        matrix = self.curvature.value
        root, is_regular = inverse_root(matrix)
        # Taking out a negative part adds errors. And float32 has few digits to spare.
        noise = by_precision(10, 1e4) * resolution() * (jnp.diag(matrix) + 4 * self.sizes)
        return is_regular & (noise @ jnp.sum(root**2, 1) < 1)

    def _added(self, slope: Vector, curvature: Matrix) -> "_Expansions":
        return self._replace(slope=self.slope.plus(slope), curvature=self.curvature.plus(curvature))

    def _minimum(self, ridge: Array) -> Vector:
        """Solved afresh from the sums, since a recursion would add up its rounding errors."""
        matrix = self.curvature.value + jnp.eye(len(self.origin)) * ridge
        is_free = jnp.diag(matrix) > 0  # A parameter with no curvature yet stays at the origin.
        matrix += jnp.diag(jnp.where(is_free, 0, 1))
        # A ridge may be lost in rounding. The NaN from that must not spoil later derivatives.
        ok = jnp.all(jnp.isfinite(jnp.linalg.cholesky(stop_gradient(matrix))))
        lower = jnp.linalg.cholesky(jnp.where(ok, matrix, jnp.eye(len(matrix))))
        step = jax.scipy.linalg.cho_solve((lower, True), self.slope.value * is_free)
        return jnp.where(ok, self.origin - step, jnp.nan)

    def _damped(
        self, score: _Score, gradient: Vector, hessian: Matrix, count: Array, ridge: Scalar
    ) -> "_Expansions":
        """An early step is held back, and an early expansion, made far from the minimum, fades.

        Both effects fall like 1/t², so that the steps tend to θ − A⁻¹g and leave no bias.
        """
        t = (count + 1).astype(ridge.dtype)
        youth = ((self.waited + _EARLY) / t) ** 2
        faded = self.is_determined(count) * jnp.minimum(youth, 1) / (self.waited + _MEMORY)
        hessian, sizes = _convexified(hessian, self.curvature.value)
        slope = gradient - hessian @ (self.params - self.origin)
        new = self._added(slope - faded * self.slope.value, hessian - faded * self.curvature.value)
        sizes, pull = (1 - faded) * self.sizes + sizes, stop_gradient(t * gradient)
        step = new._minimum(ridge + _DAMPING * youth * sizes) - self.params
        step = jnp.where(jnp.isnan(step), 0, step)
        # A step may leave the model's domain, as by making a variance negative.
        start, whole = stop_gradient((self.params, step))
        length = jax.lax.while_loop(
            lambda length: (length > resolution()) & ~jnp.isfinite(score(start + length * whole)),
            lambda length: length / 2,
            jnp.ones_like(ridge),
        )
        pulls = self.pulls + jnp.stack([pull, pull**2])
        return new._replace(params=self.params + length * step, sizes=sizes, pulls=pulls)


def _convexified(hessian: Matrix, total: Matrix) -> tuple[Matrix, Vector]:
    """K, with its negative eigenvalues set to 0 unless the total can bear them, and diag |K|.

    Always setting them to 0 would overstate the mean curvature, and so shorten every step.
    """
    lower = jnp.linalg.cholesky(stop_gradient(hessian + _MOST_FLATTENING * total))
    # Eigenvalues would otherwise depend on each parameter's units.
    sizes = jnp.abs(jnp.diag(hessian)) + jnp.diag(total)
    roots = jnp.sqrt(jnp.where(sizes > 0, sizes, 1))
    units, is_borne = jnp.outer(roots, roots), jnp.all(jnp.isfinite(lower))
    negative = units * jax.lax.cond(is_borne, jnp.zeros_like, _negative_part, hessian / units)
    return hessian - negative, jnp.abs(jnp.diag(hessian) - 2 * jnp.diag(negative))


def _negative_part(matrix: Matrix) -> Matrix:
    """Its first derivative is spelled out, since that of `eigh` is NaN at equal eigenvalues."""
    values, vectors = jnp.linalg.eigh(stop_gradient(matrix))
    below, sizes = jnp.minimum(values, 0), jnp.abs(values) + jnp.abs(values[:, None])
    slopes = -(below + below[:, None]) / jnp.where(sizes > 0, sizes, 1)
    return vectors @ (slopes * (vectors.T @ matrix @ vectors)) @ vectors.T


class MinimumScore(Predictor, Learner):
    """Any unnormalised model, learned online: A ← A + K, θ ← θ − A⁻¹g, from A = 0.

    g and K are the gradient and the Hessian in θ of the new point's score under `rule`, which must
    be deterministic. `logdensity` and `params` are as for `fit`. If the score is quadratic in θ,
    the estimate exactly minimises ΣS, plus ridge × |θ − `params`|²/2 if there is a `ridge`.
    Otherwise early steps are damped, and it tends to the minimum. A step costs O(d³) for d
    parameters, however long the stream.

    `log_prob` is the model at the estimate, so it is unnormalised, and is NaN until ΣK is
    nonsingular. `prequential` needs a homogeneous `rule`, and there is no `forecast`.

    Attributes:
        initial: the `params` that it was given, from which the estimate starts.

    >>> predictor = MinimumScore(Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0)
    >>> run = prequential(predictor, [1.0, 3.0, 5.0], rule=Hyvarinen())
    >>> print(f"{run.total:.3f} {predictor.params(run.state):.3f}")  # Σ (x − past mean)²/2 − 1
    4.500 3.000
    """

    _normalises: ClassVar[bool] = False
    _needs: ClassVar[str] = (
        "The estimate needs enough points to determine every parameter. Remove any that is "
        "redundant, or that only scales the density. In float32, centre the data too."
    )

    rule: AnyRule
    logdensity: Model
    ridge: Array | float | None
    # It is not private, so that a saved state is refused for another start.
    initial: PyTree

    def __init__(
        self, rule: AnyRule, logdensity: Model, params: PyTree, *, ridge: ArrayLike | None = None
    ):
        self.rule = held_rule(rule)
        self.ridge = None if ridge is None else positive_number(ridge, "ridge")
        if declared(rule).is_stochastic:
            raise ValueError(
                "`MinimumScore` needs a deterministic `rule`, but this one draws random numbers. "
                "Use `Hyvarinen`, or a discrete rule."
            )
        self.logdensity, self.initial = held_model(logdensity), checked_start(params)

    @property
    def _name(self) -> str:
        size = num_entries(self.initial)
        return f"`MinimumScore` with {size} parameter{'s' * (size > 1)}"

    @property
    def _space(self) -> SampleSpace:
        def cast(x: PyTree) -> PyTree:
            return map_named(lambda a: real(a) if jnp.issubdtype(a.dtype, jnp.floating) else a, x)

        rule = declared(self.rule)
        kind = rule.is_discrete or (False if rule.order and not rule.has_discrete_part else None)
        return SampleSpace(None, None, kind, cast).scored_by(self.rule)

    def _models(self) -> list[UserModel]:
        return [UserModel(self.logdensity, self.initial, self.rule, self._space)]

    def _present(self, params: Vector) -> PyTree:
        return with_entries(self.initial, params)

    @property
    def _scorer(self) -> Scorer:
        return Scorer(unheld(self.rule), self.logdensity)

    def _start(self, has_prior: bool) -> _Expansions:
        return _Expansions.about(entries_of(self.initial))

    def _absorb(self, past: Past, x: PyTree) -> _Expansions:
        def score(params: Vector) -> Scalar:
            return real(self._scorer.of_row(self._present(params), x, past.covariates, None))

        is_quadratic = polynomial_degree(trace(score, past.stats.origin), [1])[0] <= 2
        report(
            unestimated_leaves(lambda p: self._scorer.model(p, x, past.covariates), self.initial)
        )
        ridge = real(0 if self.ridge is None else self.ridge)
        return past.stats.plus(score, past.count, ridge, is_quadratic=is_quadratic)

    def _estimate(self, past: Past) -> Vector:
        return nan_unless(past.stats.trouble == 0, past.stats.params)

    def _trouble(self, past: Past, *, thorough: bool = False) -> Code:
        lagging = ErrorCode.LAGGING.unless(~past.stats.is_lagging()) if thorough else None
        return first_error(past.stats.trouble, lagging)

    def _forecast(self, past: Past) -> Forecast:
        params, ok = self._estimate(past), past.stats.is_determined(past.count)
        # The factor is outside the model, in case that ignores a NaN parameter at some points.
        ok &= jnp.all(jnp.isfinite(params))

        names = ("params", "x", "covariates")[: 2 + (past.covariates is not None)]
        check_call(self.logdensity, "logdensity", *names)

        def log_prob(x: PyTree) -> Scalar:
            return nan_unless(ok, self._scorer.model(self._present(params), x, past.covariates))

        return Forecast(log_prob, past.stats.trouble)
