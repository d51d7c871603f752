"""Any rule, applied after a change of variable."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from .._checking import as_point, held, scalar_valued
from .._domains.surfaces import Surface
from .._tracing.precision import full_precision
from .._types import LogDensity, Point, Rule, Scalar
from .discrete.base import DiscreteRule
from .functions import acts_on_each_entry
from .guards import BadPoint, Guard, GuardedRule, guarded
from .hyvarinen import Hyvarinen, hyvarinen_score
from .logarithmic import log_score


class Transformed(GuardedRule):
    """`rule`, applied to the law of y = `forward(x)`. The model and the data stay in terms of x.

    S(x, ℓ) = rule(y ↦ ℓ(inverse(y)) + log |det ∂inverse/∂y|, forward(x)). The two functions are a
    smooth bijection and its inverse, on whole points. They may change the number of entries, as
    from a composition to its log-ratios, and y may lie on the sphere or simplex of `rule`. The
    determinant is then the ratio of surface measures. A discrete rule gets no determinant.

    >>> in_logarithms = Transformed(Hyvarinen(), jnp.log, jnp.exp)
    >>> float(in_logarithms(lambda x: -3 * x, 1.0))  # ℓ(y) = y − 3eʸ at y = 0: −3 + 2²/2
    -1.0
    """

    rule: Rule
    forward: Callable[[Array], ArrayLike]
    inverse: Callable[[Array], ArrayLike]

    def __init__(
        self,
        rule: Rule,
        forward: Callable[[Array], ArrayLike],
        inverse: Callable[[Array], ArrayLike],
    ):
        self.rule = held_rule(rule)
        self.forward, self.inverse = held(forward, "forward", "x"), held(inverse, "inverse", "y")

    @property
    def _order(self) -> int | None:
        if getattr(self.rule, "function", None) is log_score:
            return 0
        return getattr(self.rule, "_order", None)

    def __call__(
        self, logdensity: LogDensity, x: ArrayLike, *, key: PRNGKeyArray | None = None
    ) -> Scalar:
        counts, logdensity = is_discrete(self.rule), scalar_valued(logdensity)
        x = jnp.asarray(x) if counts else as_point(x)

        def carried(y: Array) -> Scalar:
            value = logdensity(self._inverse(y))
            return value if counts else value + self._log_stretch(y).astype(value.dtype)

        with full_precision():
            guard, y = Guard(x), self._forward(x)
            guard.require(
                jnp.isfinite(y),
                "is outside the domain of `forward`, which is not finite there. Drop or correct "
                "it, or choose another transformation.",
            )
            guard.require(
                self._returns(*jax.lax.stop_gradient((as_point(x), y))),
                "is not recovered by `inverse(forward(x))`. Check that the two functions are "
                "inverses, and that `forward` is one-to-one on the data.",
            )
            try:
                return guard.finish(guarded(self.rule, carried, y, key))
            except BadPoint as error:
                raise BadPoint(f"has an image under `forward` that {error.reason}") from None

    def _forward(self, x: Array) -> Array:
        return jnp.asarray(self.forward(x))

    def _inverse(self, y: Array) -> Array:
        return jnp.asarray(self.inverse(y))

    def _returns(self, x: Point, y: Array) -> Bool[Array, "..."]:
        if is_discrete(self.rule):
            back, spread = as_point(self._inverse(y)), 0.0
        else:
            back, spread = jax.jvp(self._inverse, (y,), (y,))
        if back.shape != x.shape:
            raise ValueError(
                f"`inverse(forward(x))` has shape {back.shape}, but x has shape {x.shape}."
            )
        # A relative error in y moves its preimage by that multiple of `spread`.
        sizes = jnp.abs(x) + 1e-2 * jnp.nan_to_num(jnp.abs(spread))
        if not acts_on_each_entry(self._inverse, y):
            sizes = jnp.max(sizes)
        return jnp.abs(back - x) <= 1e-3 * sizes + 16 * float(jnp.finfo(x.dtype).eps) * (1 + sizes)

    def _log_stretch(self, y: Point) -> Scalar:
        """The logarithm of the volume around x for each unit of volume around y."""
        domain = getattr(self.rule, "domain", None)
        normal = domain._normal(y).ravel() if isinstance(domain, Surface) else None
        if acts_on_each_entry(self._inverse, y):
            slopes = jax.jvp(self._inverse, (y,), (jnp.ones_like(y),))[1].ravel()
            across = 0 if normal is None else jnp.log(jnp.sum((normal / slopes) ** 2)) / 2
            return jnp.sum(jnp.log(jnp.abs(slopes))) + across
        jacobian = jax.jacfwd(self._inverse)(y).reshape(-1, y.size)
        if normal is not None:
            # The normal direction is given length 1, at right angles to the tangent ones.
            tangent = jacobian - jnp.outer(jacobian @ normal, normal)
            return _log_volume(jnp.vstack([tangent, normal]))
        if len(jacobian) >= y.size:
            return _log_volume(jacobian)
        # y lies on a surface that only `forward` describes.
        return -_log_volume(jax.jacfwd(self._forward)(self._inverse(y)).reshape(y.size, -1))


def held_rule(rule: Any) -> Rule:
    """Any rule as a pytree, once it is known to be one."""
    if isinstance(rule, type):
        name = rule.__name__
        raise TypeError(f"`rule` is the class `{name}`. Pass an instance: `{name}(...)`.")
    if rule is hyvarinen_score:
        return Hyvarinen()
    return held(rule, "rule", "logdensity", "x", key=None)


def is_discrete(rule: Any) -> bool:
    if isinstance(rule, Transformed):
        return is_discrete(rule.rule)
    return isinstance(rule, DiscreteRule)


def _log_volume(columns: Array) -> Scalar:
    """The logarithm of the volume that the columns span."""
    # QR stays accurate where the columns differ widely in size, which their Gram matrix does not.
    return jnp.sum(jnp.log(jnp.abs(jnp.diagonal(jnp.linalg.qr(columns)[1]))))
