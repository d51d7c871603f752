"""The public interface of a family, and the shapes that a user's methods take and give."""

import abc
import contextlib
import math
import weakref
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from ..._core.settings import check_memory, checked_count, scalar_valued
from ..._core.types import Shape
from ..._domains.base import Domain
from ..._quadrature.floats import real
from .._settings import size_of
from .learner import FamilyLearner, cast_to, name_of

# The shapes tried for a point, each at the cost of a trace. Any other must be declared.
_LONGEST_GUESS = 16


class Family(eqx.Module):
    """An exponential family, p(x | θ) = h(x) exp(λ(θ)·T(x) − A(θ)). Subclass it for your own.

    Write the four methods for one point, in `jax.numpy`, and set `support`. `params` is θ in any
    form: a number, a vector, a tuple or a dict, with no redundant entry. If the methods take
    points of any length, set `point_shape` too.

    It then works with `PlugIn`, `Flattened`, `JointSNML` and the geometry, and with `SNML` and
    `Averaged` where their normaliser is finite. Methods that contradict each other give NaN, and
    `prequential` says why.

    Attributes:
        support: where a point lives: a `Domain`, or None for all real numbers.

    >>> class Geometric(Family):
    ...     support = Naturals()
    ...
    ...     def log_density(self, p, x):
    ...         return jnp.log(p) + x * jnp.log1p(-p)
    ...
    ...     def statistic(self, x):
    ...         return x
    ...
    ...     def estimate(self, mean):
    ...         return 1 / (1 + mean)
    ...
    ...     def fisher(self, p):
    ...         return 1 / (p**2 * (1 - p))
    >>> predictor = PlugIn(Geometric())
    >>> float(predictor.params(prequential(predictor, [2, 5, 2]).state))
    0.25
    """

    if TYPE_CHECKING:
        # Declared at run time, it would come first among the arguments of every subclass.
        @property
        def support(self) -> Domain | None: ...

    @abc.abstractmethod
    def log_density(self, params: PyTree, x: Array, /) -> ArrayLike:
        """log p(x | params), with its normaliser and every constant."""

    @abc.abstractmethod
    def statistic(self, x: Array, /) -> PyTree:
        """The sufficient statistic T(x): a number, an array or a tuple of them."""

    @abc.abstractmethod
    def estimate(self, mean_statistic: PyTree, /) -> PyTree:
        """The `params` under which T has this mean, which is the maximum-likelihood estimate."""

    @abc.abstractmethod
    def fisher(self, params: PyTree, /) -> ArrayLike:
        """The Fisher matrix of one point, or a number. A dict's keys are in sorted order."""

    def __check_init__(self) -> None:
        if not isinstance(self, FamilyLearner):
            shapes_of(self)
            return
        for name in Family.__abstractmethods__:
            if not getattr(type(self), name).__module__.startswith(f"{__package__}."):
                raise TypeError(
                    f"{self._name} overrides `{name}`, which the closed forms that it inherits "
                    "would ignore. Subclass `Family` itself."
                )


class _Shapes(NamedTuple):
    """The shapes of what a user's methods take and give."""

    point: Shape
    statistic: PyTree[jax.ShapeDtypeStruct]
    params: PyTree[jax.ShapeDtypeStruct]


# By the identity of a family, which is immutable but may hold arrays and so have no hash.
_known: dict[int, _Shapes] = {}


def shapes_of(family: Family) -> _Shapes:
    if id(family) not in _known:
        _known[id(family)] = _find_shapes(family)
        weakref.finalize(family, _known.pop, id(family))
    return _known[id(family)]


def _find_shapes(family: Family) -> _Shapes:
    """Find the shape of a point from the methods, since a state is made before any data come."""
    support = getattr(family, "support", ...)
    if not (support is None or isinstance(support, Domain)):
        fault = "declares no `support`" if support is ... else f"has the `support` {support!r}"
        raise TypeError(
            f"{name_of(family)} {fault}. Set it to an instance of a domain, as in `support = "
            "js.Naturals()`, `js.Positive()` or `js.Finite((0, 1))`, or to None for the real line."
        )
    shapes: list[Shape] = [(), *((n,) for n in range(1, _LONGEST_GUESS + 1))]
    if (declared := getattr(family, "point_shape", None)) is not None:
        shapes = [tuple(checked_count(n, "point_shape") for n in np.ravel(declared).tolist())]
        check_memory(math.prod(shapes[0]), "One point", "Lower `point_shape`")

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
        f"`{reached[-1]}` of {name_of(family)} fails for a point of shape {shape}: {error}\nWrite "
        "the methods in `jax.numpy`, for one point. If that has another shape, set `point_shape`."
    ) from error


def _traced(family: Family, shape: Shape, reached: list[str]) -> _Shapes:
    """Trace the methods at a point of this shape, and list in `reached` each that is begun."""

    def call(x: Array) -> tuple[PyTree, PyTree]:
        reached.append("statistic")
        x = cast_to(family.support, x)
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
