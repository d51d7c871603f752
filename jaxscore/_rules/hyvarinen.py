"""The Hyvärinen rule, plain and weighted."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._calculus import (
    as_point,
    check_method,
    derivatives,
    full_precision,
    scalar_valued,
    weight_drift,
)
from .._types import LogDensity, Method, Point, Scalar
from .domains import Domain
from .guards import Guard, GuardedRule, outside_domain


class Hyvarinen(GuardedRule):
    """The exact Hyvärinen score, which needs no normalising constant.

    S = Σᵢ [wᵢ (∂ᵢ²ℓ + ½ (∂ᵢℓ)²) + ∂ᵢwᵢ ∂ᵢℓ] for the log-density ℓ. With no `domain` and no
    `weight`, w = 1 and S = Δℓ + ½ |∇ℓ|² (Hyvärinen 2005).

    Args:
        domain: `Positive()` or `Interval(lower, upper)`, for data with a boundary. Without one
            such data give a biased fit.
        weight: replaces the domain's default w. `weight(x)` is non-negative, scalar or shaped
            like x, and should vanish on the boundary. It may depend on every coordinate.
        method: how to take the Laplacian; see `laplacian`.

    >>> float(Hyvarinen()(lambda x: -x @ x / 2, jnp.array([1.0, 2.0])))  # −2 + 5/2
    0.5
    """

    domain: Domain | None
    weight: Callable[[Array], ArrayLike] | None
    method: Method = eqx.field(static=True)

    def __init__(
        self,
        domain: Domain | None = None,
        *,
        weight: Callable[[Array], ArrayLike] | None = None,
        method: Method = "auto",
    ):
        if not isinstance(domain, Domain | None):
            raise TypeError(
                f"`domain` must be `Positive()`, `Interval(lower, upper)` or None, got {domain!r}."
            )
        if weight is not None and not callable(weight):
            raise TypeError(f"`weight` must be a function of the point, got {weight!r}.")
        check_method(method)
        if weight is not None and jax.tree_util.all_leaves([weight]):
            weight = _Function(weight)
        self.domain, self.weight, self.method = domain, weight, method

    def __call__(
        self, logdensity: LogDensity, x: ArrayLike, *, key: PRNGKeyArray | None = None
    ) -> Scalar:
        with full_precision():
            x = as_point(x)
            guard, weights = Guard(x), None
            if self.domain is not None:
                guard.require(self.domain._contains(x, x.shape), outside_domain(self.domain))
            if self.domain is not None or self.weight is not None:
                weights = self._weights(x)
                guard.require(
                    (weights >= 0) & jnp.isfinite(weights),
                    "has a weight that is negative or not finite, which makes the rule improper. "
                    "Correct `weight`, or declare the domain on which it is valid.",
                )

            each = weights if weights is not None and weights.ndim else None
            value, grad, laplacian = derivatives(
                scalar_valued(logdensity), x, each, method=self.method
            )
            guard.require_density(value)
            score = laplacian + jnp.sum(grad**2 if each is None else each * grad**2) / 2
            if weights is not None:
                score = score if weights.ndim else weights * score
                score = score + weight_drift(self._weights, x, grad)
            return guard.finish(score)

    def _weights(self, x: Point) -> Array:
        if self.weight is None:
            assert self.domain is not None
            return self.domain._weight(x)
        weights = jnp.asarray(self.weight(x)).astype(x.dtype)
        if weights.shape not in ((), x.shape):
            raise ValueError(
                f"`weight` must return a scalar or an array shaped like the point, {x.shape}, "
                f"but returned shape {weights.shape}."
            )
        return weights


class _Function(eqx.Module):
    """A plain function as a pytree with no leaves, so that a rule can be passed into `jax.jit`."""

    function: Callable[[Array], ArrayLike] = eqx.field(static=True)

    def __call__(self, x: Array) -> ArrayLike:
        return self.function(x)


def hyvarinen_score(
    logdensity: LogDensity, x: ArrayLike, *, key: PRNGKeyArray | None = None
) -> Scalar:
    """S = Δℓ + ½ |∇ℓ|² for the log-density ℓ: the same as `Hyvarinen()`.

    >>> float(hyvarinen_score(lambda x: -(x**2) / 2, 3.0))  # −1 + 9/2
    3.5
    """
    return Hyvarinen()(logdensity, x)
