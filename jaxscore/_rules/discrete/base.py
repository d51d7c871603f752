"""What the discrete rules share: reading the point, and the checks around the score."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from ..._checking import is_concrete, scalar_valued
from ..._tracing.precision import full_precision
from ..._types import LogDensity, Point, Scalar
from ..guards import Guard, GuardedRule
from .ratios.density import DiscreteDensity, discrete_density


class DiscreteRule(GuardedRule):
    """A rule that compares the density at a point with that at its neighbours."""

    # The number of derivatives in x that the rule takes.
    _order: ClassVar[int] = 0

    def __call__(
        self, logdensity: LogDensity, x: ArrayLike, *, key: PRNGKeyArray | None = None
    ) -> Scalar:
        given: Any = np.asarray(x) if is_concrete(x) else jnp.asarray(x)
        if jnp.issubdtype(given.dtype, jnp.complexfloating):
            raise TypeError("`x` is complex. Number the states with real values.")
        if not (given.dtype == bool or jnp.issubdtype(given.dtype, jnp.number)):
            raise TypeError(f"`x` must hold numbers, got {x!r}. Number the states.")
        self._check_shape(given.shape)
        # As floats, since narrowing to 32-bit integers could turn a wrong value into a right one.
        x = jnp.asarray(given.astype(float))
        # Under a trace there is no message to choose, and `_admits` covers NaN.
        guard = Guard(x if is_concrete(x) else jnp.zeros(()))
        guard.require(self._admits(given), self._refusal())
        x, model = jax.lax.stop_gradient(x), scalar_valued(logdensity)
        with full_precision():
            whole, boolean = self._codings(given.dtype)
            density = discrete_density(model, given, whole=whole, boolean=boolean)
            # The model is traced by now; these settings cover only our own arithmetic.
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                score = self._score(density, x, guard)
        return guard.finish(score.astype(density.dtype))

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if 0 in shape:
            raise ValueError(f"The point `x` is empty (shape {shape}). Give it at least one site.")

    def _codings(self, dtype: Any) -> tuple[bool, bool]:
        """Whether the model may be given integers, and booleans, for data of this type."""
        return True, False

    @abc.abstractmethod
    def _admits(self, x: Any) -> Bool[Array, "..."]:
        """Which entries are valid states. For a NumPy array this uses NumPy alone."""

    @abc.abstractmethod
    def _refusal(self) -> str:
        """Why a point is not admitted, and the remedy."""

    @abc.abstractmethod
    def _score(self, density: DiscreteDensity, x: Point, guard: Guard) -> Scalar: ...


def log_ratios(
    density: DiscreteDensity,
    x: Point,
    alternatives: Float[Array, "alternatives sites"],
    guard: Guard,
) -> tuple[Scalar, Float[Array, "alternatives sites"]]:
    """ℓ(x), and its change when each of `alternatives` is put at its site."""
    changes = density.changes(x, alternatives)
    guard.require_density(changes.value)
    guard.require(
        jnp.asarray(changes.defined),
        "has a neighbouring state whose log-density is NaN or +inf. Return `-jnp.inf` for a state "
        "outside the model's support, and check that any table covers every state.",
    )
    return changes.value, changes.log_ratios


def is_whole_below(x: Any, stop: float) -> Bool[Array, "..."]:
    x = x.astype(float)  # In a small integer type, `stop` would wrap round.
    return (x >= 0) & (x < stop) & (x == x.round())
