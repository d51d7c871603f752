"""The shapes that a user's four methods take and give, and the way to and from flat vectors."""

import contextlib
import math
import weakref
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..._core.settings import checked_count, scalar_valued
from ..._core.types import Shape
from ..._domains.base import Domain
from ..._quadrature.floats import real
from .._forecasts import Vector

if TYPE_CHECKING:
    from .base import Family

# The shapes tried for a point, each at the cost of a trace. Any other must be declared.
_LONGEST_GUESS = 16


class _Shapes(NamedTuple):
    point: Shape
    statistic: PyTree[jax.ShapeDtypeStruct]
    params: PyTree[jax.ShapeDtypeStruct]


# By the identity of a family, which is immutable but may hold arrays and so have no hash.
_known: dict[int, _Shapes] = {}


def shapes_of(family: "Family") -> _Shapes:
    if id(family) not in _known:
        _known[id(family)] = _sought(family)
        weakref.finalize(family, _known.pop, id(family))
    return _known[id(family)]


def flattened(tree: PyTree) -> Vector:
    return ravel_pytree(jax.tree.map(real, tree))[0]


def shaped_like(shapes: PyTree, vector: Vector) -> PyTree:
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, vector.dtype), shapes)
    return ravel_pytree(zeros)[1](vector)


def size_of(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def _sought(family: "Family") -> _Shapes:
    """A state is made before any data are seen, so the shape of a point comes from the methods."""
    support = getattr(family, "support", ...)
    if not (support is None or isinstance(support, Domain)):
        fault = "declares no `support`" if support is ... else f"has the `support` {support!r}"
        raise TypeError(
            f"{family._name} {fault}. Set it to an instance of a domain, as in `support = "
            "js.Naturals()`, `js.Positive()` or `js.Finite((0, 1))`, or to None for the real line."
        )
    shapes: list[Shape] = [(), *((n,) for n in range(1, _LONGEST_GUESS + 1))]
    if (declared := getattr(family, "point_shape", None)) is not None:
        shapes = [tuple(checked_count(n, "point_shape") for n in np.ravel(declared).tolist())]

    failures = []
    for shape in shapes:
        reached: list[str] = []
        try:
            return _traced(family, shape, reached)
        except (TypeError, ValueError, IndexError) as error:
            failures.append((reached, shape, error))
    # The shape that got furthest is the likeliest to be the one that was meant.
    reached, shape, error = max(failures, key=lambda failure: len(failure[0]))
    raise ValueError(
        f"`{reached[-1]}` of {family._name} fails for a point of shape {shape}: {error}\nWrite the "
        "methods in `jax.numpy`, for one point. If that has another shape, set `point_shape`."
    ) from error


def _traced(family: "Family", shape: Shape, reached: list[str]) -> _Shapes:
    """Call each method in turn, and note it in `reached`."""

    def call(x: Array) -> tuple[PyTree, PyTree]:
        reached.append("statistic")
        x = family._cast(x)
        statistic = jax.tree.map(real, family.statistic(x))
        # JAX clamps an index that is out of range, where NumPy shows that the point is too short.
        with contextlib.suppress(TypeError, AttributeError), np.errstate(all="ignore"):
            family.statistic(np.ones(shape, x.dtype))  # pyright: ignore[reportArgumentType]
        reached.append("estimate")
        params = jax.tree.map(real, family.estimate(statistic))
        if not (size := size_of(params)):
            raise ValueError(f"It must return the parameters, but returned {params!r}.")
        reached.append("log_density")
        scalar_valued(lambda x: family.log_density(params, x), "It")(x)
        reached.append("fisher")
        fisher = real(family.fisher(params))
        if fisher.size != size**2 or (size > 1 and fisher.ndim < 2):
            raise ValueError(
                f"It must return a {size} × {size} matrix, with a row for each number that "
                f"`estimate` returns, but returned shape {fisher.shape}."
            )
        return statistic, params

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return _Shapes(shape, *jax.eval_shape(call, real(np.zeros(shape))))
