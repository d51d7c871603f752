"""A user's four methods as functions of flat vectors, once their shapes are known to agree."""

import contextlib
import math
import weakref
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..._checking import checked_count, scalar_valued
from ..._domains.base import Domain
from ..._quadrature.floats import real
from ..._types import Scalar, Shape
from .._forecasts import Matrix, Vector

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


class Formulas:
    def __init__(self, family: "Family"):
        if id(family) not in _known:
            _known[id(family)] = _shapes_of(family)
            weakref.finalize(family, _known.pop, id(family))
        self.family, self.support = family, family.support
        self.point_shape, self._statistic, self._params = _known[id(family)]
        self.size, self.statistic_size = _size(self._params), _size(self._statistic)

    def statistic(self, x: Array) -> Vector:
        return _flat(self.family.statistic(self.family._cast(x)))

    def estimate(self, mean: Vector) -> Vector:
        return _flat(self.family.estimate(_like(self._statistic, mean)))

    def log_density(self, params: Vector, x: Array) -> Scalar:
        return real(self.family.log_density(self.present(params), self.family._cast(x)))

    def fisher(self, params: Vector) -> Matrix:
        return real(self.family.fisher(self.present(params))).reshape(self.size, self.size)

    def log_jeffreys(self, params: Vector) -> Scalar:
        fisher = self.fisher(params)
        return (jnp.log(fisher[0, 0]) if self.size == 1 else jnp.linalg.slogdet(fisher)[1]) / 2

    def present(self, params: Vector) -> PyTree:
        return _like(self._params, params)

    def flatten(self, params: PyTree) -> Vector:
        """A list, a tuple and a vector stand for each other. A dict must have the same keys."""
        keys = [set(tree) if isinstance(tree, dict) else None for tree in (params, self._params)]
        vector = _flat(params)
        if len(vector) != self.size or keys[0] != keys[1]:
            raise ValueError(
                f"`params` must be shaped like the estimate of {self.family._name}, "
                f"{jax.tree.map(np.shape, self._params)}, but is shaped "
                f"{jax.tree.map(np.shape, params)}."
            )
        return vector


def _flat(tree: PyTree) -> Vector:
    return ravel_pytree(jax.tree.map(real, tree))[0]


def _like(shapes: PyTree, vector: Vector) -> PyTree:
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, vector.dtype), shapes)
    return ravel_pytree(zeros)[1](vector)


def _size(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def _shapes_of(family: "Family") -> _Shapes:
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
        if not (size := _size(params)):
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
