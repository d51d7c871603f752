"""The sphere and the simplex: domains on which the Hyvärinen rule takes tangential derivatives.

Each has a matrix W whose range is the tangent space. W is a diagonal matrix plus one of low rank,
so tr(W ∇²ℓ) is a weighted Laplacian plus one Hessian-vector product.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._checking import check_choice
from .._laplacian.derivatives import derivatives
from .._types import Method, Point, Scalar

_TOLERANCE = 1e-4


class Terms(NamedTuple):
    """ℓ, the score div(W∇ℓ) + ½ ∇ℓᵀW∇ℓ for w = 1, and the flux W∇ℓ."""

    value: Scalar
    score: Scalar
    flux: Point


class Sphere(eqx.Module):
    """Unit vectors, with densities relative to surface measure.

    W = w(x)(I − xxᵀ/|x|²), for a scalar w that is 1 by default. The log-density may extend off the
    sphere in any smooth way. A point's length may differ from 1 by at most 10⁻⁴. Angles need no
    domain, only a periodic density.

    >>> von_mises_fisher = lambda x: 3 * x[2]
    >>> float(Hyvarinen(Sphere())(von_mises_fisher, jnp.array([0.0, 0.0, 1.0])))  # −2κ at the mode
    -6.0
    """

    _remedy = "Divide each point by its length. Angles need no domain, only a periodic density."

    def _contains(self, x: Any, point_shape: tuple[int, ...]) -> Bool[Array, "..."]:
        x = _as_vectors(x, point_shape, self, "Pass unit vectors; angles need no domain.")
        return abs((x * x).sum(-1) ** 0.5 - 1) <= _tolerance(x)

    def _normal(self, x: Point) -> Point:
        return x * jax.lax.rsqrt(jnp.sum(x * x))

    def _terms(self, logdensity: Callable[[Array], Scalar], x: Point, method: Method) -> Terms:
        value, grad, laplacian = derivatives(logdensity, x, method=method)
        inward = x / jnp.sum(x * x)
        radial = jnp.sum(inward * grad)
        # Projecting before squaring keeps the digits of a concentrated density.
        tangential = grad - radial * x
        curvature = laplacian - _hessian_form(logdensity, x, x, inward)
        return Terms(
            value, curvature - (x.size - 1) * radial + jnp.sum(tangential**2) / 2, tangential
        )


class Simplex(eqx.Module):
    """Compositions: all K parts, none negative, that add up to 1 to within 10⁻⁴.

    With M = diag x − xxᵀ/Σx and a scalar weight w, `"aitchison"` gives W = wM², with w = 1 by
    default. `"fisher"` gives W = wM, which is the rule for √x on the sphere; it needs a `weight`
    that vanishes where a part does, such as `jnp.prod`. Densities are relative to Lebesgue measure
    on any K − 1 parts, and may extend off the simplex in any smooth way.

    >>> dirichlet = lambda x: jnp.sum(jnp.log(x))
    >>> float(Hyvarinen(Simplex())(dirichlet, jnp.array([0.5, 0.5])))
    -1.0
    """

    metric: Literal["aitchison", "fisher"] = eqx.field(
        default="aitchison", static=True, kw_only=True
    )
    _remedy = "Give all its parts, none negative, and divide them by their sum."

    def __check_init__(self) -> None:
        check_choice(self.metric, "metric", ("aitchison", "fisher"))

    def _contains(self, x: Any, point_shape: tuple[int, ...]) -> Bool[Array, "..."]:
        x = _as_vectors(x, point_shape, self, "Pass all the parts, or use `Interval(0, 1)`.")
        return (abs(x.sum(-1) - 1) <= _tolerance(x)) & (x.min(-1) >= -_tolerance(x))

    def _normal(self, x: Point) -> Point:
        return jnp.full_like(x, x.size**-0.5)

    def _terms(self, logdensity: Callable[[Array], Scalar], x: Point, method: Method) -> Terms:
        is_fisher, shares = self.metric == "fisher", x / jnp.sum(x)
        value, grad, laplacian = derivatives(logdensity, x, x if is_fisher else x**2, method=method)
        centred = grad - jnp.sum(shares * grad)
        flux = x * centred
        if is_fisher:
            # div M = 1 − K·shares, which is orthogonal to constants.
            partner, drift, energy = -x, jnp.sum(centred), jnp.sum(flux * centred)
        else:
            # M² = diag x² + sym(partner sharesᵀ), and div M² = −(K + 2) M·shares.
            partner = jnp.sum(x**2) * shares - 2 * x**2
            drift, energy = -(x.size + 2) * jnp.sum(shares * flux), jnp.sum(flux**2)
            flux = x * (flux - jnp.sum(shares * flux))
        curvature = laplacian + _hessian_form(logdensity, x, shares, partner)
        return Terms(value, curvature + drift + energy / 2, flux)


Surface = Sphere | Simplex


def _hessian_form(f: Callable[[Array], Scalar], x: Point, left: Point, right: Point) -> Scalar:
    # Reverse mode, because a `custom_vjp` has no other.
    return jnp.sum(jax.vjp(jax.grad(f), x)[1](left)[0] * right)


def _as_vectors(x: Any, point_shape: tuple[int, ...], domain: Surface, remedy: str) -> Any:
    """A point, or a stack of them, with each as one vector that can be summed accurately."""
    x = x.reshape(*x.shape[: x.ndim - len(point_shape)], -1)
    if x.shape[-1] < 2:
        raise ValueError(
            f"A point of `{type(domain).__name__}` has at least 2 entries, got shape "
            f"{point_shape}. {remedy}"
        )
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def _tolerance(x: Any) -> float:
    return max(_TOLERANCE, 4 * float(jnp.finfo(x.dtype).eps))
