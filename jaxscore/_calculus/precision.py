"""Full-precision matrix products, which GPUs do not give by default."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Trace products at full precision, unless the user has chosen one. Also a decorator."""
    chosen = jax.default_matmul_precision.value
    with jax.default_matmul_precision(chosen or "highest"):
        yield
