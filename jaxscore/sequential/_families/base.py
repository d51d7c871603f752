"""What a family is, and what it supplies to the predictors and to the geometry."""

import abc
import dataclasses
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree

from ..._core.types import Flags, Numbers, Scalar, Shape
from ..._domains.base import Domain
from ..._domains.circle import Circle
from ..._domains.discrete import Finite
from ..._domains.interval import Interval
from ..._quadrature.floats import nan_unless, real
from ..._quadrature.over_domains import OfPoint, Space, outcomes_of, why_not_integrable
from .._compiling import compiled_call
from .._forecasts import Expansion, Forecast, Matrix, Past, Prior, Vector
from .._laws.base import NextLaw
from .._laws.closed import Atoms
from .._laws.numerical import Tabulated, Unlisted
from .._learner import Learner
from . import derived
from .shapes import flattened, shaped_like, shapes_of, size_of


class Family(Learner):
    """An exponential family, p(x | θ) = h(x) exp(λ(θ)·T(x) − A(θ)). Subclass it for your own.

    Write the four methods for one point, in `jax.numpy`, and set `support`. `params` is θ in any
    form: a number, a vector, a tuple or a dict, with no redundant entry. If the methods take
    points of any length, set `point_shape` too.

    It then works with `PlugIn`, `Flattened`, `JointSNML` and the geometry, and with `SNML` and
    `Averaged` where their normaliser is finite. Methods that contradict each other give NaN, and
    `prequential` says why.

    Attributes:
        support: where a point lives: a `Domain`, or None for all real numbers.

    >>> class Geometric(Family):
    ...     support = Naturals()
    ...
    ...     def log_density(self, p, x):
    ...         return jnp.log(p) + x * jnp.log1p(-p)
    ...
    ...     def statistic(self, x):
    ...         return x
    ...
    ...     def estimate(self, mean):
    ...         return 1 / (1 + mean)
    ...
    ...     def fisher(self, p):
    ...         return 1 / (p**2 * (1 - p))
    >>> predictor = PlugIn(Geometric())
    >>> float(predictor.params(prequential(predictor, [2, 5, 2]).state))
    0.25
    """

    if TYPE_CHECKING:
        # Declared at run time, it would come first among the arguments of every subclass.
        @property
        def support(self) -> Domain | None: ...

    _shape_remedy: ClassVar[str] = "Set the family's `point_shape`"
    _needs: ClassVar[str] = (
        "The estimate needs enough observations for `log_density` to be a number there, and for "
        "`fisher` to be finite and positive definite."
    )

    @abc.abstractmethod
    def log_density(self, params: PyTree, x: Array, /) -> ArrayLike:
        """log p(x | params), with its normaliser and every constant."""

    @abc.abstractmethod
    def statistic(self, x: Array, /) -> PyTree:
        """The sufficient statistic T(x): a number, an array or a tuple of them."""

    @abc.abstractmethod
    def estimate(self, mean_statistic: PyTree, /) -> PyTree:
        """The `params` under which T has this mean, which is the maximum-likelihood estimate."""

    @abc.abstractmethod
    def fisher(self, params: PyTree, /) -> ArrayLike:
        """The Fisher matrix of one point, or a number. A dict's keys are in sorted order."""

    def __check_init__(self) -> None:
        self._check_declarations()

    def _check_declarations(self) -> None:
        shapes_of(self)

    @property
    def _name(self) -> str:
        fixed = [field.name for field in dataclasses.fields(self) if field.metadata.get("static")]
        shown = ", ".join(f"{name}={getattr(self, name)}" for name in fixed).partition("=")[2]
        return f"`{type(self).__name__}({shown})`" if fixed else f"`{type(self).__name__}`"

    # The hooks below trust their inputs, and take flat parameter vectors. First, what a point is.

    @property
    def _point_shape(self) -> Shape:
        return shapes_of(self).point

    @property
    def _discrete(self) -> bool | None:
        return self.support is not None and self.support._is_discrete

    def _admits(self, x: Numbers) -> Flags | bool:
        return self.support is None or self.support._inside(x, self._point_shape)

    def _refusal(self) -> str:
        return f"is outside {self.support!r}, the `support` of {self._name}. Drop or correct it."

    def _cast(self, x: Array) -> Array:
        """Labels are integers, so that they can index. Counts are floats, which do not overflow."""
        is_label = isinstance(self.support, Finite) and self.support._is_whole
        return x.astype(int) if is_label else real(x)

    # Learning.

    def _start(self, has_prior: bool) -> PyTree:
        return derived.Totals.empty(self)

    def _absorb(self, past: Past, x: Array) -> PyTree:
        return past.stats.plus(self, x, past.t)

    def _statistic(self, x: Array) -> Vector:
        return flattened(self.statistic(self._cast(x)))

    def _params_for(self, mean: Vector) -> Vector:
        return flattened(self.estimate(shaped_like(shapes_of(self).statistic, mean)))

    def _estimate(self, past: Past) -> Vector:
        mean = past.stats.statistic.value / jnp.maximum(past.t, 1)
        return nan_unless(past.count > 0, self._params_for(mean))

    def _audit(self, past: Past) -> Int[Array, ""] | None:
        return compiled_call(lambda *at: derived.Fitted(*at).audit(), self, past, opaque=True)

    def _present(self, params: Vector) -> PyTree:
        return shaped_like(shapes_of(self).params, params)

    # Predicting.

    def _plug_in(self, past: Past) -> Forecast:
        return derived.Fitted(self, past).plug_in()

    def _expansion(self, past: Past) -> Expansion:
        return derived.Fitted(self, past).expansion()

    def _snml(self, past: Past, prior: Prior, *, joint: bool) -> Forecast:
        """With `joint`, the weights hold the past's likelihood, and β in place of β²."""
        fitted = derived.Fitted(self, past)
        return fitted.joint_snml(prior) if joint else fitted.snml(prior)

    def _bayes(self, past: Past, prior: Prior) -> Forecast:
        raise ValueError(self._obstacle("Bayes", prior is not None))

    def _tabulated(self, past: Past, log_prob: OfPoint) -> NextLaw:
        """The law with this density, by sums or integrals over the support."""
        support, shape = self.support, self._point_shape
        if reason := why_not_integrable(support, shape):
            return Unlisted(f"has only `log_prob`, since all else {reason}")
        if isinstance(support, Finite):
            return Atoms(log_prob, self._cast(outcomes_of(support, shape)))
        centre, largest = self._landmarks(past)
        if isinstance(support, Circle):
            support, centre = Interval(0, support.period), centre % support.period
        return Tabulated(log_prob, Space(support, (centre, centre, largest), log_prob), shape)

    def _landmarks(self, past: Past) -> tuple[Array, Array]:
        """A point in the bulk of the forecast, and one that a sum over counts must pass."""
        totals = past.stats
        mean = totals.points.value / jnp.maximum(past.t, 1)
        return totals.witnesses[0] if isinstance(self.support, Circle) else mean, totals.largest

    def _flattened(self, past: Past, log_prob: OfPoint, excess: OfPoint) -> NextLaw:
        """The law whose density is the plug-in's, times 1 + `excess`."""
        return self._tabulated(past, log_prob)

    def _log_jeffreys(self, past: Past, params: Vector) -> Scalar:
        """½ log det J, up to a constant."""
        fisher = self._fisher(params)
        return (jnp.log(fisher[0, 0]) if self._size == 1 else jnp.linalg.slogdet(fisher)[1]) / 2

    def _log_beta(self, past: Past, prior: Prior, params: Vector) -> Scalar:
        return real(0) if prior is None else prior(params) - self._log_jeffreys(past, params)

    def _obstacle(self, predictor: str, has_prior: bool) -> str | None:
        """Why "SNML", "JointSNML" or "Bayes" cannot be computed, if that is so."""
        if predictor == "Bayes":
            return (
                "its methods do not say over which parameters to integrate. `JointSNML` and "
                "`Flattened` agree with it to O(1/t²)."
            )
        reason = why_not_integrable(self.support, self._point_shape)
        return reason and f"its normaliser {reason}. `Flattened` needs none."

    # Geometry.

    @property
    def _size(self) -> int:
        """The number of parameters."""
        return size_of(shapes_of(self).params)

    def _flatten(self, params: PyTree) -> Vector:
        """A list, a tuple and a vector stand for each other. A dict must have the same keys."""
        own, vector = shapes_of(self).params, flattened(params)
        keys = [set(tree) if isinstance(tree, dict) else None for tree in (params, own)]
        if len(vector) != self._size or keys[0] != keys[1]:
            raise ValueError(
                f"`params` must be shaped like the estimate of {self._name}, "
                f"{jax.tree.map(np.shape, own)}, but is shaped {jax.tree.map(np.shape, params)}."
            )
        return vector

    def _trouble_at(self, params: Vector, covariates: PyTree) -> Int[Array, ""]:
        return derived.trouble_at(self, params)

    def _log_density(self, params: Vector, x: Array, covariates: PyTree = None) -> Scalar:
        """log p(x), up to terms that are free of the parameters."""
        return real(self.log_density(self._present(params), self._cast(x)))

    def _mean_log_density(self, truth: Vector, params: Vector, covariates: PyTree) -> Scalar:
        """The mean of `_log_density` when x follows `truth`. All the geometry comes from it."""
        return derived.mean_log_density(self, truth, params)

    def _fisher(self, params: Vector, covariates: PyTree = None) -> Matrix:
        return real(self.fisher(self._present(params))).reshape(self._size, self._size)


def check_family(family: object) -> None:
    if isinstance(family, type) and issubclass(family, Family):
        name = family.__name__
        raise TypeError(f"`family` is the class `{name}`. Pass an instance: `{name}(...)`.")
    if not isinstance(family, Family):
        raise TypeError(
            f"`family` must be a family such as `Poisson()`, got {type(family).__name__}. "
            "Subclass `Family`, or wrap your own log-density in `Custom`."
        )
