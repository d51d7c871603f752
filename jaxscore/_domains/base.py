"""What a domain is, and all that follows from its three public methods."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .._compiler.laplacian.derivatives import (
    acts_on_each_entry,
    derivatives,
    divergence,
    weight_drift,
)
from .._core.precision import full_precision
from .._core.settings import as_one_array, as_point, at_least_single
from .._core.types import Flags, Method, Numbers, Point, Scalar, Shape
from .charts import Chart, WalkChart
from .tangents import is_a_weight, normal_projection


class Terms(NamedTuple):
    """ℓ, the score div(W∇ℓ) + ½ ∇ℓᵀW∇ℓ, the flux W∇ℓ, and whether W is fit to be a weight."""

    value: Scalar
    score: Scalar
    flux: Point
    is_valid: Bool[Array, "..."] | bool = True


class Domain(eqx.Module):
    """Where a point lives. Subclass it, and `Hyvarinen` and the checks work on your own space.

    The score is S = div(W∇ℓ) + ½ ∇ℓᵀW∇ℓ. W is symmetric, positive semi-definite and smooth in x,
    and Wn = 0 for each normal n to a boundary or a surface. On a surface, densities are relative
    to surface measure, the divergence is the surface's own, and neither W nor ℓ matters off it.
    Each method takes one point, and must work under `jit`.

    >>> class Negative(Domain):
    ...     def contains(self, x):
    ...         return jnp.all(x <= 0)
    ...
    ...     def weight_matrix(self, x, v):
    ...         return x**2 * v
    ...
    ...     def perturb(self, key, x, scale):
    ...         return -jnp.abs(x + scale * jax.random.normal(key, x.shape))
    >>> float(Hyvarinen(Negative())(lambda x: 3 * x, -2.0))  # x² 3²/2 + 2x·3
    6.0
    """

    _is_discrete: ClassVar[bool] = False
    _is_whole: ClassVar[bool] = False
    _is_periodic: ClassVar[bool] = False
    # Whether it is all of the box that `_bounds` gives, and whether it has no volume.
    _is_box: ClassVar[bool] = False
    _is_surface: ClassVar[bool] = False
    # Whether `_chart` takes named points as they are, and not as vectors.
    _takes_names: ClassVar[bool] = False
    # Whether its W and its moves are those of another domain, `image`, pulled back.
    _is_pulled_back: ClassVar[bool] = False
    # What to say of a point with an entry of 0 and no density, if the domain knows more than that.
    _zero_refusal: ClassVar[str | None] = None
    _remedy: ClassVar[str] = "Drop or correct it, or choose a domain that holds it."

    @abc.abstractmethod
    def contains(self, x: Array) -> Bool[Array, ""]:
        """Whether `x` lies in the domain. On a surface, allow for rounding."""

    @abc.abstractmethod
    def weight_matrix(self, x: Point, v: Point) -> Point:
        """The product W(x)v, for a `v` shaped like `x`."""

    @abc.abstractmethod
    def perturb(self, key: PRNGKeyArray, x: Array, scale: ArrayLike) -> Array:
        """A random move of about the size `scale`, as likely from x to y as from y to x."""

    @property
    def _refusal(self) -> str:
        """What to say of a point that is not contained, which is the sentence's subject."""
        return f"is outside the domain {self!r}. {self._remedy}"

    def _inside(self, points: Numbers, point_shape: Shape) -> Flags:
        """For a stack of points: flags that are all true for those in the domain."""
        with jax.ensure_compile_time_eval(), full_precision():
            return jax.vmap(self.contains)(as_point(points))

    def _bounds(self, shape: Shape) -> tuple[ArrayLike, ArrayLike]:
        """A box around the domain, whose bounds broadcast to a point."""
        return -np.inf, np.inf

    @property
    def _states(self) -> np.ndarray | None:
        """The values that an entry can take, in order, if there are finitely many."""
        return None

    def _takes_booleans(self, dtype: np.dtype) -> bool:
        """Whether a model may be given booleans, for data of this type."""
        return False

    def _nearest(self, x: Point) -> Point:
        """A point on a chord of the domain, brought back into it where that is known how."""
        return x

    def _for_moves(self, value: Scalar, x: Point) -> Scalar:
        """The log-density `value` at x, relative to the measure that makes `perturb` symmetric."""
        return value

    def _alias(self, x: Array, turns: Float[Array, " entries"]) -> Array:
        """The same point, written with its angles moved by whole `turns`."""
        return x

    def _for_vector(self, unravel: Callable[[Array], PyTree]) -> "Domain":
        """The domain of the vector that holds all the leaves of a named point."""
        return self

    def _chart(self, points: Any, softening: float) -> Chart:
        """Unconstrained coordinates that suit this stack of points. See `chart_of`."""
        return WalkChart(self, points.shape[1:])

    @property
    def _default_weight(self) -> Callable[[Point], Array] | None:
        """w, if W = diag w and a rule's `weight` replaces it. Otherwise `weight` multiplies W."""
        return None

    def _check_default_weight(self) -> None:
        """Raise an error if W leaves a boundary term unless a rule gives it a `weight`."""

    def _normals(self, x: Point) -> Float[Array, "normals size"] | None:
        """A matrix N for which NᵀN projects onto the directions that leave a surface."""
        if acts_on_each_entry(functools.partial(self._product, x), x):
            return None
        return normal_projection(self._product, self.contains, x)

    def _terms(self, logdensity: Callable[[Array], Scalar], x: Point, method: Method) -> Terms:
        product = functools.partial(self._product, x)
        if acts_on_each_entry(product, x):
            # W is diagonal, which keeps the fast Laplacian.
            weights = product(ones := jnp.ones_like(x))
            value, grad, laplacian = derivatives(logdensity, x, weights, method=method)
            spread = laplacian + weight_drift(lambda y: self._product(y, ones), x, grad)
            is_valid = weights >= 0
        else:
            is_valid = is_a_weight(self._product, x)
            normals = normal_projection(self._product, self.contains, x)

            def tangential(y: Point) -> Point:
                # Without this, the result would depend on how W extends off the surface.
                flux = self._product(y, jax.grad(logdensity)(y))
                return flux - (normals @ flux.ravel()).reshape(x.shape)

            (value, grad), spread = jax.value_and_grad(logdensity)(x), divergence(tangential, x)
        flux = product(grad)
        return Terms(value, spread + jnp.sum(grad * flux) / 2, flux, is_valid)

    def _product(self, x: Point, v: Point) -> Point:
        result = jnp.asarray(self.weight_matrix(x, v))
        if result.shape != x.shape:
            raise ValueError(
                f"`weight_matrix(x, v)` of {self!r} must return the product Wv, shaped like the "
                f"point, {x.shape}, but returned shape {result.shape}."
            )
        return result.astype(x.dtype)


class PlainDomain(Domain):
    """One whose test is plain arithmetic, so that NumPy can check rows at their own precision."""

    def contains(self, x: ArrayLike) -> Bool[Array, ""]:
        x = as_one_array(x)
        return jnp.all(self._inside(x, x.shape))

    @abc.abstractmethod
    def _inside(self, points: Numbers, point_shape: Shape) -> Flags:
        """It takes one point too. For NumPy arrays it uses NumPy alone."""


class SolidDomain(Domain):
    """A part of the whole space with a volume of its own, on which W = diag w."""

    def weight_matrix(self, x: ArrayLike, v: ArrayLike) -> Point:
        return self._weight(as_point(x)) * jnp.asarray(v)

    def perturb(self, key: PRNGKeyArray, x: ArrayLike, scale: ArrayLike) -> Point:
        """Add normal noise. What would leave the domain stays put, which keeps the symmetry."""
        x = at_least_single(as_point(x))
        moved = x + jnp.asarray(scale, x.dtype) * jax.random.normal(key, x.shape, x.dtype)
        return jnp.where(self._inside(moved[None], x.shape)[0], moved, x)

    @abc.abstractmethod
    def _weight(self, x: Point) -> Array:
        """w, as a scalar or shaped like x."""

    @property
    def _default_weight(self) -> Callable[[Point], Array]:
        return self._weight

    def _normals(self, x: Point) -> None:
        return None
