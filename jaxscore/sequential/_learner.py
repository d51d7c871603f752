"""What reads a stream's points and keeps their statistics: a family, or a predictor's own rule."""

import os
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._core.types import Flags, Shape
from ._forecasts import Past


class Learner(eqx.Module):
    """The hooks trust their inputs."""

    # Whether it holds a user's functions, which may read values that change between calls.
    _is_opaque: ClassVar[bool] = True
    _is_normalised: ClassVar[bool] = True
    _shape_remedy: ClassVar[str] = "Correct its width"
    # A sentence on what the estimate needs, for warnings.
    _needs: ClassVar[str] = ""

    @property
    def _name(self) -> str:
        """A name, with the settings that fix the layout of the state."""
        raise NotImplementedError

    # What a point is.

    @property
    def _point_shape(self) -> Shape | None:
        """None if a point may have any shape, or be a dict."""
        raise NotImplementedError

    @property
    def _width(self) -> int | None:
        """The number of covariates, or None if it is not fixed."""
        return 0

    @property
    def _discrete(self) -> bool | None:
        """None if it cannot be told."""
        raise NotImplementedError

    def _named(self, data: PyTree) -> PyTree:
        """The user's stream, with a frame's columns taken by name if points have names."""
        return data

    def _admits(self, x: PyTree) -> Flags | bool:
        """Whether each finite point of a stack is in the support, in NumPy where possible."""
        raise NotImplementedError

    def _supports(self, x: PyTree) -> Flags | bool:
        """The same for a forecast, which in a mixture may reach points that cannot be learned."""
        return self._admits(x)

    def _refusal(self) -> str:
        """What is wrong with a point that is not admitted, and the remedy."""
        raise NotImplementedError

    def _cast(self, x: Array) -> Array:
        return x

    @property
    def _capacity(self) -> int:
        return jnp.iinfo(jnp.result_type(int)).max

    # Learning.

    def _start(self, has_prior: bool) -> PyTree:
        raise NotImplementedError

    def _absorb(self, past: Past, x: PyTree) -> PyTree:
        raise NotImplementedError

    def _absorb_unless(self, is_gap: Array | None, past: Past, x: PyTree) -> PyTree:
        """`is_gap` is None in a stream that can have no gaps."""
        if is_gap is None:
            return self._absorb(past, x)
        return jax.lax.cond(is_gap, lambda: past.stats, lambda: self._absorb(past, x))

    def _estimate(self, past: Past) -> PyTree:
        raise NotImplementedError

    def _present(self, params: PyTree) -> PyTree:
        """The estimate as users see it."""
        raise NotImplementedError

    def _failure(self, stats: PyTree) -> Int[Array, ""] | None:
        """The trouble that stopped the learning, if any can. `stats` may be a stack."""
        return None

    def _audit(self, past: Past) -> Int[Array, ""] | None:
        """The trouble found by a check that is too costly to make at each step."""
        return None


def most_entries() -> float:
    """The size of the largest state, in numbers of the working precision."""
    try:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        memory = 16 * 2**30  # Windows does not say.
    # A run holds up to three states: its input, its result, and one that it works on.
    return min(2**31 - 1, memory / (4 * jnp.result_type(int).itemsize))


def check_memory(entries: int, name: str, remedy: str) -> None:
    if entries > most_entries():
        raise ValueError(
            f"{name} needs {entries:.3g} numbers in memory, and the limit here is "
            f"{most_entries():.3g}. {remedy}."
        )
