"""Proper local rules from their generators (Parry, Dawid and Lauritzen 2012)."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from .._compiler.dtypes import widened
from .._compiler.laplacian.derivatives import acts_on_each_entry, derivatives, divergence
from .._compiler.rewrites.singular_points import with_ties_broken
from .._core.precision import full_precision
from .._core.settings import as_point, check_number, checked_count, held, is_concrete, scalar_valued
from .._core.types import Key, LogDensity, Point, Scalar
from .base import GuardedRule
from .gradient_models import derivatives_only
from .guards import Guard
from .jets import Jet, alternating_sum, density_ratios, jet_of

# Wide enough for a φ that computes in float32.
_TOLERANCE = 1e-4
# Each further derivative multiplies the length of the program.
_MOST_ORDER = 12
_NOT_HOMOGENEOUS = (
    "`phi` is not 1-homogeneous: multiplying every q by c must multiply it by c, or the score "
    "depends on the normalising constant. Write it as q0 * f(x, q1/q0, …), and use "
    "`log_score_weight` for a term q0 * log(q0)."
)


class SecondOrder(GuardedRule):
    """The second-order rule of a generator F(x, u), in any dimension.

    S = div F_u + u·F_u − F, where u = ∇ℓ and F_u = ∂F/∂u. It is proper if F is convex in u and no
    boundary term arises, which `theory.check_propriety` can put to the test. F = |u|²/2 gives the
    Hyvärinen rule, and an F that grows only like |u| resists outliers.

    Args:
        generator: `generator(x, u)` is F, a scalar. Both arguments are shaped like a point.

    >>> robust = SecondOrder(lambda x, u: jnp.sqrt(1 + jnp.sum(u**2)))
    >>> float(robust(lambda x: -(x**2) / 2, 0.0))  # ℓ″ − 1
    -2.0
    """

    generator: Callable[[Array, Array], ArrayLike]
    order = 2

    def __init__(self, generator: Callable[[Array, Array], ArrayLike]):
        self.generator = held(generator, "generator", "x", "u")

    @derivatives_only()
    def __call__(self, logdensity: LogDensity, x: ArrayLike, *, key: Key = None) -> Scalar:
        with full_precision():
            logdensity, x = widened(scalar_valued(logdensity), as_point(x))
            logdensity, guard = with_ties_broken(logdensity), Guard(x)
            slope = jax.grad(self._generator, 1)
            value, grad = jax.value_and_grad(logdensity)(x)
            guard.require_density(value)
            level, flux = jax.value_and_grad(self._generator, 1)(x, grad)
            if acts_on_each_entry(lambda u: slope(x, u), grad):
                # F_uu is diagonal, so its product with the Hessian is a weighted Laplacian.
                (weights,) = jax.vjp(lambda u: slope(x, u), grad)[1](jnp.ones_like(grad))
                spread = derivatives(logdensity, x, weights).laplacian
                spread += divergence(lambda y: slope(y, grad), x)
            else:
                spread = divergence(lambda y: slope(y, jax.grad(logdensity)(y)), x)
            return guard.finish(spread + jnp.sum(grad * flux) - level)

    def _generator(self, x: Point, u: Point) -> Scalar:
        return scalar_valued(lambda u: self.generator(x, u), "`generator`")(u).astype(x.dtype)


class Generated(GuardedRule):
    """The local rule of any even order on the line, from its generator φ.

    S = −λℓ + Λφ, with Λφ = Σₖ (−1)ᵏ⁺¹ (d/dx)ᵏ ∂φ/∂qₖ, where qₖ is the k-th derivative of the
    density. It is proper if φ is convex in the qₖ and no boundary term arises. Only the ratios
    qₖ/q₀ are computed, so the size of exp(ℓ) does not matter.

    Args:
        phi: `phi(x, q0, …, qₘ)` with m = `order`/2. It must be 1-homogeneous in the qₖ.
        order: the highest derivative in the score, up to 12.
        log_score_weight: λ ≥ 0. If it is positive, the density must be normalised.

    >>> hyvarinen = Generated(lambda x, q0, q1: q1**2 / (2 * q0), order=2)
    >>> float(hyvarinen(lambda x: 1000 - x**2 / 2, 3.0))  # −1 + 9/2
    3.5
    """

    phi: Callable[..., ArrayLike]
    order: int = eqx.field(static=True)
    log_score_weight: ArrayLike

    def __init__(
        self, phi: Callable[..., ArrayLike], *, order: int, log_score_weight: ArrayLike = 0
    ):
        if checked_count(order, "order", least=0, most=_MOST_ORDER) % 2:
            raise ValueError(
                f"`order` must be even, got {order}: no proper local rule has an "
                "odd order. It is twice the highest derivative that `phi` takes."
            )
        check_number(log_score_weight, "log_score_weight", "non-negative")
        self.phi = held(phi, "phi", "x", *(f"q{k}" for k in range(order // 2 + 1)))
        self.order, self.log_score_weight = int(order), log_score_weight

    def __check_init__(self) -> None:
        # A first look, at arbitrary points. Each point that is scored is checked too.
        with jax.ensure_compile_time_eval():
            holds = jax.vmap(self._phi_is_homogeneous)(jnp.array([-1.3, 0.4, 2.7]))
        if is_concrete(holds) and not np.asarray(holds).all():
            raise ValueError(_NOT_HOMOGENEOUS)

    @property
    def is_homogeneous(self) -> bool | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        weight = self.log_score_weight
        return not np.asarray(weight) if is_concrete(weight) else None

    def __call__(self, logdensity: LogDensity, x: ArrayLike, *, key: Key = None) -> Scalar:
        x = as_point(x)
        if x.size != 1:
            raise ValueError(
                f"`Generated` scores points on the line, got shape {x.shape}. Use `SecondOrder` "
                "in more dimensions."
            )

        def partials(x: Scalar, jet: Jet) -> list[Scalar]:
            # They are 0-homogeneous, so the ratios can stand in for the derivatives.
            return jax.grad(self._phi, 1)(x, density_ratios(jet))

        with full_precision(), derivatives_only(bool(self.order and self.is_homogeneous)):
            logdensity, x = widened(scalar_valued(logdensity), x)
            logdensity, guard, at = with_ties_broken(logdensity), Guard(x), x.reshape(())
            guard.require(self._phi_is_homogeneous(at), f"is one where {_NOT_HOMOGENEOUS}")
            jet = jet_of(lambda t: logdensity(t.reshape(x.shape)), at, self.order)
            guard.require_density(value := jet[0])
            score = alternating_sum(partials, at, [entry.astype(x.dtype) for entry in jet])
        # Leaving the term out keeps the objective quadratic whatever constant the model adds.
        if not self.is_homogeneous:
            score = score - jnp.asarray(self.log_score_weight, value.dtype) * value
        return guard.finish(score)

    def _phi(self, x: Scalar, q: Jet) -> Scalar:
        return scalar_valued(lambda x: self.phi(x, *q), "`phi`")(x).astype(x.dtype)

    def _phi_is_homogeneous(self, x: Scalar) -> Bool[Array, "..."]:
        """Whether φ is 1-homogeneous at x, for fixed q. The model's q would hide a quadratic."""
        probes = np.random.default_rng(0).uniform(0.2, 2, (4, self.order // 2 + 1))
        probes[1::2, 1::2] *= -1
        probes[2:, 2::2] *= -1
        scales = np.array([[1], [1 / 32], [8]])
        q = jnp.asarray(scales[..., None] * probes, x.dtype)
        phi = jax.vmap(jax.vmap(lambda q: self._phi(jax.lax.stop_gradient(x), list(q))))
        values = jax.lax.stop_gradient(phi(q)) / jnp.asarray(scales, x.dtype)
        size = jnp.max(jnp.where(jnp.isfinite(values), jnp.abs(values), 0))
        tolerance = max(_TOLERANCE, 16 * float(jnp.finfo(x.dtype).eps))
        # NaN passes: a probe may lie outside the domain of φ.
        return ~(jnp.abs(values - values[:1]) > tolerance * size)
