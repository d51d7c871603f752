"""Bad points: an error where values are concrete, and NaN with NaN derivatives under a trace."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from .._checking import is_concrete, scalar_valued
from .._types import LogDensity, Rule, Scalar


class BadPoint(ValueError):
    """A point that cannot be scored. `reason` continues a sentence whose subject is the point."""

    def __init__(self, reason: str):
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The point `x` {self.reason}"


class GuardedRule(eqx.Module):
    """A rule that checks its own point, so that `score` need not do it again."""


def outside_domain(domain: Any) -> str:
    remedy = getattr(domain, "_remedy", "Drop or correct it, or choose a domain that holds it.")
    return f"is outside the domain {domain!r}. {remedy}"


class Guard:
    """Collects the conditions that a point must meet to be scored."""

    def __init__(self, x: Array):
        self._ok: Any = True
        self.require(jnp.isfinite(x), "is not finite: it holds NaN or infinity. Drop or impute it.")

    def require(self, condition: Bool[Array, "..."], reason: str) -> None:
        if is_concrete(condition) and not np.all(condition):
            raise BadPoint(reason)
        self._ok = self._ok & jnp.all(condition)

    def require_density(self, value: Scalar, may_vanish: Any = False) -> None:
        self.require(
            jnp.isfinite(value) | (may_vanish & (value == -jnp.inf)),
            "has a log-density that is not finite. Check that it lies in the model's support, "
            "and that the parameters are valid.",
        )

    def finish(self, score: Scalar) -> Scalar:
        if is_concrete(score) and np.isnan(score):
            raise BadPoint(
                "has a finite log-density but a NaN score, so a derivative is undefined or "
                "overflows there. Write `sum(x * x)` for a squared norm, and `softplus` or "
                "`logaddexp` for the logarithm of a sum of exponentials."
            )
        # A product, because selecting NaN would leave the derivatives looking valid.
        return score * jnp.where(self._ok, 1, jnp.nan).astype(score.dtype)


def guarded(rule: Rule, logdensity: LogDensity, x: Array, key: PRNGKeyArray | None) -> Scalar:
    """Apply any rule, a user's own included, with the checks that the built-in ones make."""
    if isinstance(rule, GuardedRule):
        return rule(logdensity, x, key=key)
    guard, logdensity = Guard(x), scalar_valued(logdensity)
    score = scalar_valued(lambda x: rule(logdensity, x, key=key), "The rule")(x)
    guard.require_density(logdensity(x), may_vanish=score == jnp.inf)
    return guard.finish(score)
