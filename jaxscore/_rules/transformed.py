"""Any rule, applied after a change of variable."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Bool, PyTree

from .._compiler.dtypes import widened
from .._compiler.laplacian.derivatives import acts_on_each_entry
from .._core.precision import full_precision
from .._core.settings import as_point, held, scalar_valued
from .._core.types import AnyRule, Key, LogDensity, Scalar
from .._domains.named import each_domain, map_named
from .._domains.preimage import Preimage, as_one_point
from .base import Declared, Wrapper, declared, held_rule, without_noise
from .guards import BadPoint, Guard, guarded

# Relative errors that a round trip may make: far above rounding, and far below a wrong inverse's.
_ERROR_IN_X, _ERROR_IN_Y = 1e-3, 1e-5


class Transformed(Wrapper):
    """`rule`, applied to the law of y = `forward(x)`. The model and the data stay in terms of x.

    S(x, ℓ) = rule(y ↦ ℓ(inverse(y)) + log |det ∂inverse/∂y|, forward(x)). The two functions are a
    smooth bijection and its inverse, on whole points. They may change the number of entries, as
    from a composition to its log-ratios, and y may lie on the sphere or simplex of `rule`. The
    determinant is then the ratio of surface measures. A discrete rule gets no determinant, nor
    does a discrete part. The declarations are those of `rule`, on the preimage of its domain.

    >>> in_logarithms = Transformed(Hyvarinen(), jnp.log, jnp.exp)
    >>> float(in_logarithms(lambda x: -3 * x, 1.0))  # ℓ(y) = y − 3eʸ at y = 0: −3 + 2²/2
    -1.0
    """

    rule: AnyRule
    forward: Callable[[PyTree], PyTree]
    inverse: Callable[[PyTree], PyTree]

    def __init__(
        self,
        rule: AnyRule,
        forward: Callable[[PyTree], PyTree],
        inverse: Callable[[PyTree], PyTree],
    ):
        self.rule = held_rule(rule)
        self.forward, self.inverse = held(forward, "forward", "x"), held(inverse, "inverse", "y")

    def __call__(self, logdensity: LogDensity, x: PyTree, *, key: Key = None) -> Scalar:
        inner, logdensity = declared(self.rule), scalar_valued(logdensity)
        x = map_named(jnp.asarray if inner.has_discrete_part else as_point, x)
        domain = Preimage(inner.domain, self.forward, self.inverse)
        # A surface allows for rounding by the type of y.
        if not any(part._is_surface for part in each_domain(inner.domain)):
            logdensity, x = widened(logdensity, x)

        def carried(y: PyTree, **keywords: PyTree) -> Scalar:
            value = logdensity(domain._inverse(y), **keywords)
            if inner.is_discrete:
                return value
            return value + domain._log_stretch(y)[0].astype(value.dtype)

        with full_precision():
            guard, y = Guard(x), map_named(jnp.asarray, self.forward(x))
            for part in jax.tree.leaves(y):
                guard.require(
                    jnp.isfinite(part),
                    "is outside the domain of `forward`, which is not finite there. Drop or "
                    "correct it, or choose another transformation.",
                )
            guard.require(
                _returns(domain, *jax.lax.stop_gradient((x, y))),
                "is not recovered by `inverse(forward(x))`. Check that the two functions are "
                "inverses, and that `forward` is one-to-one on the data.",
            )
            try:
                return guard.finish(guarded(self.rule, carried, y, key))
            except BadPoint as error:
                raise BadPoint(f"has an image under `forward` that {error.reason}") from None

    def _declared(self) -> Declared:
        inner = declared(self.rule)
        return inner.pulled_back(Preimage(inner.domain, self.forward, self.inverse))

    def _without_noise(self) -> "Transformed":
        return Transformed(without_noise(self.rule), self.forward, self.inverse)


def _returns(domain: Preimage, x: PyTree, y: PyTree) -> Bool[Array, "..."]:
    """Whether `inverse` takes y back to x, but for rounding."""
    shapes = [jax.tree.map(jnp.shape, point) for point in (domain._inverse(y), x)]
    if shapes[0] != shapes[1]:
        raise ValueError("`inverse(forward(x))` has shape {}, but x has shape {}.".format(*shapes))
    (inverse, y), x = domain._smooth_inverse(y), as_one_point(x)
    back, spread = jax.jvp(inverse, (y,), (y,))
    # A relative error in y moves its preimage by that multiple of `spread`.
    sizes = jnp.abs(x) + _ERROR_IN_Y / _ERROR_IN_X * jnp.nan_to_num(jnp.abs(spread))
    if y.size and not acts_on_each_entry(inverse, y):
        sizes = jnp.max(sizes)
    rounding = 16 * float(jnp.finfo(x.dtype).eps) * (1 + sizes)
    return jnp.abs(back - x) <= _ERROR_IN_X * sizes + rounding
