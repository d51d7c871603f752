"""Any rule, applied after a change of variable."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from .._compiler.laplacian.derivatives import acts_on_each_entry
from .._core.precision import full_precision
from .._core.settings import as_point, held, scalar_valued
from .._core.types import AnyRule, Key, LogDensity, Point, Scalar
from .._domains.base import Domain
from .._domains.named import Domains, map_named, ravel_point
from .._domains.preimage import Preimage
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

        def carried(y: PyTree, **keywords: PyTree) -> Scalar:
            value = logdensity(self._inverse(y), **keywords)
            return value if inner.is_discrete else value + self._log_stretch(y).astype(value.dtype)

        with full_precision():
            guard, y = Guard(x), map_named(jnp.asarray, self.forward(x))
            for part in jax.tree.leaves(y):
                guard.require(
                    jnp.isfinite(part),
                    "is outside the domain of `forward`, which is not finite there. Drop or "
                    "correct it, or choose another transformation.",
                )
            guard.require(
                self._returns(*jax.lax.stop_gradient((x, y))),
                "is not recovered by `inverse(forward(x))`. Check that the two functions are "
                "inverses, and that `forward` is one-to-one on the data.",
            )
            try:
                return guard.finish(guarded(self.rule, carried, y, key))
            except BadPoint as error:
                raise BadPoint(f"has an image under `forward` that {error.reason}") from None

    def _declared(self) -> Declared:
        def carried(inner: Declared, domain: Domains) -> Declared:
            # The noise is added to y, and a part's own domain describes y too.
            parts = inner.parts and {k: carried(part, None) for k, part in inner.parts.items()}
            reach = math.inf if inner.reach else 0
            return inner._replace(domain=domain, noise_scale=0, reach=reach, parts=parts)

        inner = declared(self.rule)
        return carried(inner, Preimage(inner.domain, self.forward, self.inverse))

    def _without_noise(self) -> "Transformed":
        return Transformed(without_noise(self.rule), self.forward, self.inverse)

    def _inverse(self, y: PyTree) -> PyTree:
        return map_named(jnp.asarray, self.inverse(y))

    def _smooth_inverse(self, y: PyTree) -> tuple[Callable[[Array], Point], Point]:
        """`inverse` as a function of one array, the continuous entries of y, and that array."""
        inner = declared(self.rule)
        if not isinstance(y, dict) and not inner.is_discrete:
            return lambda y: _one_array(self._inverse(y)), as_point(y)
        is_smooth = [
            not p.is_discrete for _, p, part in inner.parts_of(y) for _ in jax.tree.leaves(part)
        ]
        smooth, fixed = eqx.partition(y, jax.tree.structure(y).unflatten(is_smooth))
        vector, unravel = ravel_pytree(jax.tree.map(as_point, smooth))
        return lambda v: _one_array(self._inverse(eqx.combine(unravel(v), fixed))), vector

    def _returns(self, x: PyTree, y: PyTree) -> Bool[Array, "..."]:
        """Whether `inverse` takes y back to x, but for rounding."""
        shapes = [jax.tree.map(jnp.shape, point) for point in (self._inverse(y), x)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                "`inverse(forward(x))` has shape {}, but x has shape {}.".format(*shapes)
            )
        (inverse, y), x = self._smooth_inverse(y), _one_array(x)
        back, spread = jax.jvp(inverse, (y,), (y,))
        # A relative error in y moves its preimage by that multiple of `spread`.
        sizes = jnp.abs(x) + _ERROR_IN_Y / _ERROR_IN_X * jnp.nan_to_num(jnp.abs(spread))
        if y.size and not acts_on_each_entry(inverse, y):
            sizes = jnp.max(sizes)
        rounding = 16 * float(jnp.finfo(x.dtype).eps) * (1 + sizes)
        return jnp.abs(back - x) <= _ERROR_IN_X * sizes + rounding

    def _log_stretch(self, y: PyTree) -> Scalar:
        """The logarithm of the volume around x for each unit of volume around y."""
        normals, (inverse, y) = self._normals(y), self._smooth_inverse(y)
        if acts_on_each_entry(inverse, y) and (normals is None or len(normals) == 1):
            slopes = jax.jvp(inverse, (y,), (jnp.ones_like(y),))[1].ravel()
            across = 0 if normals is None else jnp.log(jnp.sum((normals[0] / slopes) ** 2)) / 2
            return jnp.sum(jnp.log(jnp.abs(slopes))) + across
        jacobian = jax.jacfwd(inverse)(y).reshape(-1, y.size)
        if normals is not None:
            # Each normal direction is given length 1, at right angles to the tangent ones.
            return _log_volume(jnp.vstack([jacobian - jacobian @ normals.T @ normals, normals]))
        if len(jacobian) >= y.size:
            return _log_volume(jacobian)
        # y lies on a surface that only `forward` describes.
        forward = jax.jacfwd(lambda x: _one_array(self.forward(x)))
        return -_log_volume(forward(inverse(y)).reshape(y.size, -1))

    def _normals(self, y: PyTree) -> Float[Array, "normals size"] | None:
        """The normals of the surfaces that the parts of y lie on, or None if there are none."""
        normals = []
        for _, part, piece in declared(self.rule).parts_of(y):
            if not part.is_discrete:
                piece, domain = _one_array(piece), part.domain
                found = domain._normals(piece) if isinstance(domain, Domain) else None
                normals.append(jnp.zeros((0, piece.size), piece.dtype) if found is None else found)
        return jax.scipy.linalg.block_diag(*normals) if any(map(len, normals)) else None


def _one_array(x: PyTree) -> Point:
    return ravel_point(x)[0] if isinstance(x, dict) else as_point(x)


def _log_volume(columns: Array) -> Scalar:
    """The logarithm of the volume that the columns span."""
    # QR stays accurate where the columns differ widely in size, which their Gram matrix does not.
    return jnp.sum(jnp.log(jnp.abs(jnp.diagonal(jnp.linalg.qr(columns)[1]))))
