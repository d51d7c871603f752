"""Compositions."""

import math
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._compiler.laplacian.derivatives import derivatives
from .._core.settings import as_point, at_least_single, check_choice
from .._core.types import Flags, Method, Numbers, Point, Scalar, Shape
from .base import Terms
from .charts import Chart, Charted, Coordinates, Table, array_module, log_offsets
from .surface import Surface, hessian_form


class Simplex(Surface):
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
    _zero_refusal = (
        "has a part of 0, where the log-density is not finite. Leave such rows out with `weights`, "
        "or use a model that allows zeros."
    )
    _too_short = "Pass all the parts, or use `Interval(0, 1)`."

    def __check_init__(self) -> None:
        check_choice(self.metric, "metric", ("aitchison", "fisher"))

    def _check_default_weight(self) -> None:
        if self.metric == "fisher":
            raise ValueError(
                "The Fisher metric leaves a boundary term, which biases the fit. Pass a `weight` "
                "that vanishes where a part is 0, such as `jnp.prod` or `jnp.min`."
            )

    def weight_matrix(self, x: ArrayLike, v: ArrayLike) -> Point:
        x, product = as_point(x), jnp.asarray(v)
        for _ in range(1 if self.metric == "fisher" else 2):
            product = x * (product - jnp.sum(x * product) / jnp.sum(x))
        return product

    def perturb(self, key: PRNGKeyArray, x: ArrayLike, scale: ArrayLike) -> Point:
        """Add normal noise to the log-ratios. It is symmetric for their density, ℓ + Σ log xᵢ."""
        x = at_least_single(as_point(x))
        noise = jnp.asarray(scale, x.dtype) * jax.random.normal(key, x.shape, x.dtype)
        return jax.nn.softmax(jnp.log(jnp.maximum(x, 0)) + noise, axis=None)

    def _for_moves(self, value: Scalar, x: Point) -> Scalar:
        # A part of 0 stays 0 in every move, so any finite number will do for its logarithm.
        return value + jnp.sum(jnp.log(jnp.maximum(x, jnp.finfo(x.dtype).tiny))).astype(value.dtype)

    def _holds(self, vectors: Numbers, tolerance: float) -> Flags:
        return (abs(vectors.sum(-1) - 1) <= tolerance) & (vectors.min(-1) >= -tolerance)

    def _bounds(self, shape: Shape) -> tuple[float, float]:
        return 0, 1

    def _nearest(self, x: Point) -> Point:
        return x / jnp.sum(x)

    def _normals(self, x: Point) -> Float[Array, "1 size"]:
        return jnp.full((1, x.size), x.size**-0.5, x.dtype)

    def _chart(self, points: np.ndarray, softening: float) -> Chart:
        return _SimplexChart(points.reshape(len(points), -1), softening)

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
        curvature = laplacian + hessian_form(logdensity, x, shares, partner)
        return Terms(value, curvature + drift + energy / 2, flux)


class _SimplexChart(Chart):
    """The logarithms of each part over the last."""

    has_bounds = True

    def __init__(self, table: Table, softening: float):
        super().__init__(table.shape[1], table.shape[1] - 1)
        self._offsets = log_offsets(table, softening)

    def point(self, u: Coordinates) -> Charted:
        logs, limits = jax.nn.log_softmax(jnp.append(u, 0)), jnp.finfo(u.dtype)
        return Charted(jnp.exp(logs), logs.sum(), logs.min() > math.log(limits.tiny / limits.eps))

    def coordinates(self, x: Numbers) -> Numbers:
        logs = array_module(x).log(x + self._offsets)
        return logs[..., :-1] - logs[..., -1:]
