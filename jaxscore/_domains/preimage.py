"""The points that a change of variable takes into another domain."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .._core.settings import as_point
from .._core.types import Flags, Numbers, Point, Shape
from .base import Domain
from .circle import Circle
from .named import Domains, alias, contains, each_domain, map_named, map_parts, ravel_point
from .tangents import ranked_basis


class Preimage(Domain):
    """The x for which y = `forward(x)` is finite and in `image`. W and the moves are those of y."""

    image: Domains
    forward: Callable[[PyTree], PyTree]
    inverse: Callable[[PyTree], PyTree]

    @property
    def _is_discrete(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return is_discrete(self.image)

    @property
    def _is_periodic(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return any(domain._is_periodic for domain in each_domain(self.image))

    def contains(self, x: PyTree) -> Bool[Array, ""]:
        y = self._forward(x)
        return jnp.all(jnp.isfinite(ravel_point(y)[0])) & contains(self.image, y)

    def weight_matrix(self, x: PyTree, v: PyTree) -> PyTree:
        """JWJᵀv, where J is the Jacobian of `inverse`."""
        y = map_named(as_point, self._forward(x))
        inverse = lambda y: map_named(as_point, self.inverse(y))  # noqa: E731
        (covector,) = jax.vjp(inverse, y)[1](map_named(as_point, v))
        return jax.jvp(inverse, (y,), (_weighted(self.image, y, covector),))[1]

    def perturb(self, key: PRNGKeyArray, x: PyTree, scale: ArrayLike) -> PyTree:
        """The image's move, which is symmetric for densities of y."""
        keys = (jax.random.fold_in(key, number) for number in itertools.count())
        # A circle's move is plain normal noise, which is the whole space's too.
        image = jax.tree.map(lambda d: d or Circle(), self.image, is_leaf=_is_part)
        move = lambda domain, y: domain.perturb(next(keys), y, scale)  # noqa: E731
        return self.inverse(map_parts(move, image, self._forward(x)))

    def _inside(self, points: Numbers, point_shape: Shape) -> Flags:
        # The rule's own guards are left to say whether `forward` or the image is at fault.
        return np.ones(len(points), bool)

    def _normals(self, x: Point) -> Float[Array, "normals size"] | None:
        y = self._forward(x)
        if not isinstance(self.image, Domain) or (normals := self.image._normals(y)) is None:
            return None
        carried = normals @ jax.jacfwd(self._forward)(x).reshape(y.size, x.size)
        is_normal = jnp.arange(x.size) < jnp.round(jnp.sum(normals**2))
        return jnp.where(is_normal[:, None], ranked_basis(carried.T @ carried)[0], 0)

    def _alias(self, x: Array, turns: Float[Array, " entries"]) -> Array:
        return self.inverse(alias(self.image, self._forward(x), turns))

    def _for_vector(self, unravel: Callable[[Array], PyTree]) -> "Preimage":
        return Preimage(
            self.image,
            lambda v: self.forward(unravel(v)),
            lambda y: ravel_point(self.inverse(y))[0],
        )

    def _forward(self, x: PyTree) -> PyTree:
        x = map_named(jnp.asarray if self._is_discrete else as_point, x)
        return map_named(jnp.asarray, self.forward(x))


def is_discrete(domain: Domains) -> bool:
    """Whether every part is."""
    parts = jax.tree.leaves(domain, is_leaf=_is_part)
    return all(part is not None and part._is_discrete for part in parts)


def _is_part(node: Domains) -> bool:
    return not isinstance(node, dict)


def _weighted(domain: Domains, y: PyTree, v: PyTree) -> PyTree:
    if isinstance(domain, dict):
        return {name: _weighted(part, y[name], v[name]) for name, part in domain.items()}
    if domain is None:
        return v
    flat = ravel_point(v)[0] if isinstance(v, dict) else v
    return map_parts(lambda domain, y: domain.weight_matrix(y, flat), domain, y)
