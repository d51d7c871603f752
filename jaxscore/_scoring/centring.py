"""Coordinates in which a change of couplings leaves each site's mean field where it was.

A coupling acts on the average row as a field does, so the two nearly cancel along a narrow valley.
Centring the features removes that valley. It is only a change of variables: no minimum moves.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._compiler.compile_cache import compile_for
from .._core.precision import using_x64
from .._core.types import Preconditioner, Vector

OfVector = Callable[[Float[Array, " free"]], Array]


def centring(fields: OfVector, start: np.ndarray, blocks: Sequence[slice]) -> Preconditioner | None:
    """A linear N with N² = 0, such that θ + Nθ is centred. `fields` gives the mean fields.

    The arrays that are no larger than those take up the change. There is no N unless each of their
    entries has fields of its own.
    """
    if (found := jax.eval_shape(fields, start)) is None:
        return None
    count = found.size
    is_small = [int(block.stop - block.start) <= count for block in blocks]
    if all(is_small) or not any(is_small):
        return None

    def parts(vector: Array, small: bool) -> list[Array]:
        return [vector[b] for b, flag in zip(blocks, is_small, strict=True) if flag == small]

    def joined(small: Sequence[Array], large: Sequence[Array]) -> Array:
        sources = iter(large), iter(small)
        return jnp.concatenate([next(sources[flag]) for flag in is_small])

    def effect(move: Array, by_small: bool) -> list[Array]:
        """What the move of the small arrays, or the others, does to the fields of the former."""
        small, large = (parts(jnp.asarray(start), flag) for flag in (True, False))
        of_small, of_large = lambda a: fields(joined(a, large)), lambda a: fields(joined(small, a))
        moved = (of_small, (small,)) if by_small else (of_large, (large,))
        change = jax.jvp(*moved, (parts(move, by_small),))[1]
        return jax.vjp(of_small, small)[1](change)[0]

    own = compile_for(lambda move: effect(move, True), start)
    probe = np.random.default_rng(0).uniform(1, 2, len(start)).astype(start.dtype)
    sizes = [np.asarray(size) for size in own(np.ones_like(start))]
    triples = zip(sizes, own(probe), parts(probe, True), strict=True)  # pyright: ignore[reportArgumentType]
    if not all(np.allclose(size * given, found, 1e-3, 0) for size, found, given in triples):
        return None

    def centred(move: Array) -> Array:
        pairs = zip(effect(move, False), sizes, strict=True)
        small = [
            change / np.where(size > 0, size, np.inf).astype(size.dtype) for change, size in pairs
        ]
        return joined(small, list(map(jnp.zeros_like, parts(move, False))))

    def on_host(function: OfVector) -> Callable[[Vector], Vector]:
        run = using_x64(start.dtype == np.float64)(compile_for(function, start))
        return lambda vector: np.asarray(run(vector.astype(start.dtype)))

    return Preconditioner(
        on_host(centred), on_host(lambda slope: jax.vjp(centred, slope)[1](slope)[0])
    )
