"""The Hyvärinen rule, plain and weighted."""

from collections.abc import Callable
from typing import get_args

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._checking import as_point, check_choice, held, scalar_valued
from .._domains.boxes import Domain
from .._domains.surfaces import Simplex, Surface
from .._laplacian.derivatives import derivatives, weight_drift
from .._tracing.precision import full_precision
from .._types import LogDensity, Method, Point, Scalar
from .guards import Guard, GuardedRule, outside_domain


class Hyvarinen(GuardedRule):
    """The exact Hyvärinen score, which needs no normalising constant.

    S = div(W∇ℓ) + ½ ∇ℓᵀW∇ℓ for the log-density ℓ, where W = diag w unless the domain is a sphere
    or a simplex. With no `domain` and no `weight`, w = 1 and S = Δℓ + ½ |∇ℓ|² (Hyvärinen 2005).

    Args:
        domain: `Positive()`, `Interval(lower, upper)`, `Sphere()` or `Simplex()`, for data that
            do not fill the whole space. Without one such data give a biased fit.
        weight: replaces the domain's default w. `weight(x)` is non-negative, scalar or shaped
            like x, and should vanish on the boundary. It may depend on every coordinate. On a
            sphere or a simplex it is scalar.
        method: how to take the Laplacian; see `laplacian`.

    >>> float(Hyvarinen()(lambda x: -x @ x / 2, jnp.array([1.0, 2.0])))  # −2 + 5/2
    0.5
    """

    domain: Domain | None
    weight: Callable[[Array], ArrayLike] | None
    method: Method = eqx.field(static=True)
    _order = 2

    def __init__(
        self,
        domain: Domain | None = None,
        *,
        weight: Callable[[Array], ArrayLike] | None = None,
        method: Method = "auto",
    ):
        if not isinstance(domain, Domain | None):
            raise TypeError(
                "`domain` must be `Positive()`, `Interval(lower, upper)`, `Sphere()`, `Simplex()` "
                f"or None, got {domain!r}."
            )
        if weight is not None and not callable(weight):
            raise TypeError(f"`weight` must be a function of the point, got {weight!r}.")
        if weight is None and isinstance(domain, Simplex) and domain.metric == "fisher":
            raise ValueError(
                "The Fisher metric leaves a boundary term, which biases the fit. Pass a `weight` "
                "that vanishes where a part is 0, such as `jnp.prod` or `jnp.min`."
            )
        check_choice(method, "method", get_args(Method))
        self.domain, self.method = domain, method
        self.weight = None if weight is None else held(weight, "weight", "x")

    def __call__(
        self, logdensity: LogDensity, x: ArrayLike, *, key: PRNGKeyArray | None = None
    ) -> Scalar:
        with full_precision():
            x = as_point(x)
            guard, weights = Guard(x), None
            if self.domain is not None:
                guard.require(self.domain._contains(x, x.shape), outside_domain(self.domain))
            if self.weight is not None or not isinstance(self.domain, Surface | None):
                weights = self._weights(x)
                guard.require(
                    (weights >= 0) & jnp.isfinite(weights),
                    "has a weight that is negative or not finite, which makes the rule improper. "
                    "Correct `weight`, or declare the domain on which it is valid.",
                )

            logdensity = scalar_valued(logdensity)
            if isinstance(self.domain, Surface):
                value, score, flux = self.domain._terms(logdensity, x, self.method)
            else:
                each = weights if weights is not None and weights.ndim else None
                value, flux, laplacian = derivatives(logdensity, x, each, method=self.method)
                score = laplacian + jnp.sum(flux**2 if each is None else each * flux**2) / 2
            if isinstance(self.domain, Simplex):
                guard.require(
                    jnp.isfinite(value) | (x > 0),
                    "has a part of 0, where the log-density is not finite. Leave such rows out "
                    "with `weights`, or use a model that allows zeros.",
                )
            guard.require_density(value)
            if weights is not None:
                score = score if weights.ndim else weights * score
                score = score + weight_drift(self._weights, x, flux)
            return guard.finish(score)

    def _weights(self, x: Point) -> Array:
        if self.weight is None:
            assert not isinstance(self.domain, Surface | None)
            return self.domain._weight(x)
        weights = jnp.asarray(self.weight(x)).astype(x.dtype)
        if weights.ndim and isinstance(self.domain, Surface):
            raise ValueError(
                f"On {self.domain!r}, `weight` must return a scalar, but returned shape "
                f"{weights.shape}. Reduce it with `jnp.prod` or `jnp.min`."
            )
        if weights.shape not in ((), x.shape):
            raise ValueError(
                f"`weight` must return a scalar or an array shaped like the point, {x.shape}, "
                f"but returned shape {weights.shape}."
            )
        return weights


def hyvarinen_score(
    logdensity: LogDensity, x: ArrayLike, *, key: PRNGKeyArray | None = None
) -> Scalar:
    """S = Δℓ + ½ |∇ℓ|² for the log-density ℓ: the same as `Hyvarinen()`.

    >>> float(hyvarinen_score(lambda x: -(x**2) / 2, 3.0))  # −1 + 9/2
    3.5
    """
    return Hyvarinen()(logdensity, x)
