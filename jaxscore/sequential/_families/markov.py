"""Markov chains, as a table of counts."""

import math
import os
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._checking import checked_count
from ..._quadrature.floats import nan_unless, real
from ..._types import Scalar
from .._forecasts import Past, Vector
from .categorical import Tallied, entry_at


class _Chain(NamedTuple):
    """The current row is kept apart: reading the table before writing it would force a copy."""

    table: Int[Array, "contexts k"]
    context: Int[Array, ""]
    row: Int[Array, " k"]


class Markov(Tallied):
    """A chain on 0, …, k − 1, with one categorical law for each context of `order` outcomes.

    Each context counts its own t, and the first `order` outcomes have no prediction. The
    parameters are the first k − 1 probabilities of each context in turn, where contexts are
    numbered in base k with the oldest outcome first. `log_prior` and the geometry take the
    parameters of one context, and the prior is the same for each, independently.

    >>> run = prequential(Additive(Markov(2), 1), [0, 1, 0, 1])
    >>> np.exp(-run.losses).round(3)
    array([  nan, 0.5  , 0.5  , 0.667], dtype=float32)
    """

    _needs: ClassVar[str] = (
        "Each context needs one observation for its own estimate, which is on the boundary until "
        "every outcome has followed that context."
    )

    k: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    def __init__(self, k: int, *, order: int = 1):
        self.k, self.order = checked_count(k, "k", 2), checked_count(order, "order", 0)
        digits = (self.order + 1) * math.log10(self.k)
        width = jnp.result_type(int).itemsize
        # A run holds up to three tables: its input, its result, and one that it works on.
        most = min(2**31 - 1, _physical_memory() / (4 * width))
        if digits > math.log10(most):
            cells = float(self.k) ** (self.order + 1) if digits < 300 else math.inf
            raise ValueError(
                f"{self._name} needs a table of {self.k}^{self.order + 1} = {cells:.3g} counts, "
                f"which is {cells * width / 2**30:.4g} GiB. The limit here is "
                f"{most * width / 2**30:.3g} GiB. Lower `order`, or merge outcomes to lower `k`."
            )

    @property
    def _outcomes(self) -> int:
        return self.k

    def _start(self, has_prior: bool) -> _Chain:
        table = jnp.zeros((self.k**self.order, self.k), int)
        return _Chain(table, jnp.zeros((), int), jnp.zeros(self.k, int))

    def _absorb(self, past: Past, x: Array) -> _Chain:
        table, context, row = past.stats
        row += (jnp.arange(self.k) == x) & (past.count >= self.order)
        table = jax.lax.dynamic_update_index_in_dim(table, row, context, 0)
        context = (context * self.k + x) % len(table)
        return _Chain(table, context, entry_at(table, context))

    def _tally(self, past: Past) -> tuple[Array, Scalar]:
        row = past.stats.row
        return row, nan_unless(past.count >= self.order, real(jnp.sum(row)))

    def _estimate(self, past: Past) -> Vector:
        table = past.stats.table
        return (self._free(real(table)) / real(jnp.sum(table, 1, keepdims=True))).ravel()


def _physical_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 16 * 2**30  # Windows does not say.
