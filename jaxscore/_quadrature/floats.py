"""The working precision, and NaN that stays visible in derivatives."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool


def real(value: object) -> Array:
    """`value` in the working precision, which is JAX's default."""
    return jnp.asarray(value, jnp.result_type(float))


def resolution() -> float:
    return float(jnp.finfo(jnp.result_type(float)).eps)


def by_precision(single: float, double: float) -> float:
    return double if resolution() < 1e-10 else single


def log_range() -> float:
    """A bound on |log v| within which v² is neither 0 nor infinite."""
    return by_precision(40.0, 320.0)


def nan_unless(ok: Bool[ArrayLike, "..."], value: Array) -> Array:
    # A product, because selecting NaN would leave the derivatives looking valid.
    return value * jnp.where(ok, 1, jnp.nan).astype(value.dtype)


def derivatives_of(value: Array) -> Array:
    """Zero, with every derivative of `value`, which is computed only when they are needed."""
    # Differentiating a scan strips custom rules from its body, except inside a checkpoint. And an
    # enclosing custom rule, as in `prequential`, strips one checkpoint.
    shield = functools.partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    return shield(shield(_zero))(value)


@jax.custom_jvp
def _zero(value: Array) -> Array:
    return jnp.zeros_like(value)


@_zero.defjvp
def _zero_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (value,) = primals
    return jnp.where(jnp.isfinite(value), value - jax.lax.stop_gradient(value), 0), tangents[0]
