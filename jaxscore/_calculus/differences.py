"""A log-density on a discrete space, and how it changes when one site of the point does."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Bool, Float

from .._types import Point, Scalar
from .blocks import even_split
from .degree import polynomial_degree
from .footprint import footprint, working_size
from .laplacian import derivatives
from .program import Program, execute, trace

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Changes(NamedTuple):
    """ℓ(x), and each neighbour's ℓ − ℓ(x). `defined` is false if one of them is NaN or +inf."""

    value: Scalar
    log_ratios: Float[Array, "alternatives sites"]
    defined: Bool[Array, ""] | bool


@dataclasses.dataclass(frozen=True)
class DiscreteDensity:
    """A log-density that is given floats, and passes them on in the type that its model takes.

    `entries` estimates the working memory of one evaluation. It is None for a model that cannot
    be traced, which is then called point by point.
    """

    _function: Callable[[Array], Scalar]
    _coding: Any
    dtype: Any
    entries: float | None
    is_quadratic: bool = False

    def __call__(self, x: Point) -> Scalar:
        return self._function(x.astype(self._coding)).astype(self.dtype)

    @property
    def largest_whole(self) -> float:
        """Up to here, neighbouring whole numbers stay apart on their way through the model."""
        kinds = (self.dtype, self._coding)
        return min(
            2 / float(jnp.finfo(kind).eps) for kind in kinds if jnp.issubdtype(kind, jnp.floating)
        )

    def changes(self, x: Point, alternatives: Float[Array, "alternatives sites"]) -> Changes:
        """The effect of putting each of `alternatives` at its site, the others held still."""
        if self.is_quadratic:
            return self._quadratic_changes(x, alternatives)

        def neighbour(number: Array) -> Point:
            here = jnp.arange(x.size) == number % x.size
            return jnp.where(here, alternatives.ravel()[number], x.ravel()).reshape(x.shape)

        value = self(x)
        values = self.evaluate(neighbour, alternatives.size, x, value).reshape(alternatives.shape)
        return Changes(value, values - value, jnp.all(values < jnp.inf))

    def _quadratic_changes(self, x: Point, alternatives: Array) -> Changes:
        """ℓ(x + δeᵢ) − ℓ(x) = δ ∂ᵢℓ + ½ δ² ∂ᵢ²ℓ, exactly."""
        x, ones = x.astype(self._coding), jnp.ones(x.shape, self._coding)
        value, grad = jax.value_and_grad(self)(x)
        # The diagonal is the gradient of Σ wᵢ∂ᵢ²ℓ in w, which keeps the Laplacian's use of
        # structure. It is the same at every point, so a batch needs it only once.
        diagonal = jax.grad(lambda weights: derivatives(self, ones, weights).laplacian)(ones)
        steps = alternatives.astype(x.dtype) - x.ravel()
        log_ratios = steps * (grad.ravel() + steps * (diagonal.ravel() / 2))
        return Changes(value, log_ratios.astype(self.dtype), True)

    def evaluate(
        self,
        point: Callable[[Array], Point],
        count: int,
        valid: Point | None = None,
        like: Any = None,
    ) -> Float[Array, " count"]:
        """ℓ at `point(0)`, `point(1)` and so on, a block at a time.

        Derivatives need `valid`, a point where ℓ is finite. `like` is any value that depends on
        all that the result does.
        """

        def at(number: Array) -> Scalar:
            candidate = point(number)
            found = jax.lax.stop_gradient(self(candidate))
            if valid is None:
                return found
            # The derivatives of a log-density of −inf may be NaN, and masking its value would
            # not remove them. So such points are found first, and never differentiated.
            vanishes = found == -jnp.inf
            return jnp.where(vanishes, -jnp.inf, self(jnp.where(vanishes, valid, candidate)))

        if self.entries is None:
            return jnp.array([at(number) for number in jnp.arange(count)], self.dtype)
        pieces, size = even_split(count, working_size() / self.entries)

        def piece(start: Array | int) -> Array:
            return jax.vmap(at)(jnp.minimum(start + jnp.arange(size), count - 1))

        if pieces <= 1:
            return piece(0)
        # Untied, the masks of every block could be hoisted out of an enclosing loop and stored.
        starts, _ = jax.lax.optimization_barrier(
            (size * jnp.arange(pieces), jax.lax.stop_gradient(like))
        )
        # Without the checkpoint, a reverse pass would store every block.
        return jax.lax.map(jax.checkpoint(piece), starts).ravel()[:count]  # pyright: ignore[reportPrivateImportUsage]


def discrete_density(
    f: Callable[[Array], Scalar], x: Array, *, whole: bool, boolean: bool
) -> DiscreteDensity:
    """Trace `f` for the first type of point that it accepts: floats, booleans, then integers.

    Floats go first because their arithmetic neither wraps round, as that of small integers does,
    nor turns sums into "or". A model that indexes or shifts bits refuses them. `whole` and
    `boolean` say whether the states can be integers and booleans.
    """
    if not whole:
        return _from_program(_trace_for_floats(f, x))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*integer")  # `one_hot` only warns of floats.
            return _from_program(_trace_for_floats(f, x))
    except Exception as error:
        refusal = f"Given a point of floats, the model raised {error!r:.300}"
    if boolean:
        try:
            return _from_program(trace(f, jax.ShapeDtypeStruct(x.shape, bool)))
        except Exception:
            pass  # Whatever is wrong with the model itself comes up again below.
    integer = jnp.result_type(int)
    try:
        program = trace(f, jax.ShapeDtypeStruct(x.shape, integer))
    except Exception as error:
        if isinstance(error, _NEEDS_VALUES) and not isinstance(x, Tracer):
            # Python control flow and NumPy tables work at a concrete point.
            return DiscreteDensity(f, integer, jnp.result_type(float), None)
        error.add_note(refusal)
        raise
    if boolean and _inverts_integers(program):
        raise TypeError(
            "The model needs its boolean point as integers, but also inverts it with `~`, which "
            "turns an integer 0 into −1. Write `1 - x`, or index with `x.astype(int)`."
        )
    return _from_program(program)


def _trace_for_floats(f: Callable[[Array], Scalar], x: Array) -> Program:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return trace(f, jax.ShapeDtypeStruct(x.shape, _at_least_single(x.dtype)))
    # Integers have no precision of their own. A weak type finds that of the parameters.
    default = jnp.result_type(float)
    program = trace(f, jax.ShapeDtypeStruct(x.shape, default, weak_type=True))
    dtype = program.types[program.outputs[0]].dtype
    if dtype == default:
        return program
    return trace(f, jax.ShapeDtypeStruct(x.shape, _at_least_single(dtype)))


def _at_least_single(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype if dtype.itemsize >= 4 else jnp.float32)


def _inverts_integers(program: Program) -> bool:
    varying = program.descendants(program.inputs)
    return any(
        step.name == "not"
        and step.inputs[0] in varying
        and program.has_kind(step.inputs[0], jnp.integer)
        for step in program.steps
    )


def _from_program(program: Program) -> DiscreteDensity:
    (point,), (result,) = program.inputs, program.outputs
    varying = program.descendants(program.inputs)
    # What does not depend on the point, such as a matrix built from its triangle, is done once.
    fixed, steps = {**program.literals, **program.constants}, []
    for step in program.steps:
        if step.has_effects or not varying.isdisjoint(step.outputs):
            steps.append(step)
        else:
            execute(step, fixed)
    rest = program.replace(steps=tuple(steps), constants=fixed)
    return DiscreteDensity(
        lambda x: jnp.asarray(rest(x)[0]),
        program.types[point].dtype,
        _at_least_single(program.types[result].dtype),
        footprint(program, varying) + max(program.size(point), 1),
        program.has_kind(point, jnp.floating) and polynomial_degree(program, [1])[0] <= 2,
    )
