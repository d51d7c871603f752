"""A user's entropy: the checks that make its rule proper, and its slope at any log ratios."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..._compiler.compile_cache import compile_for
from ..._compiler.extended_range import slopes_at_exponentials
from ..._core.precision import full_precision
from ..._core.settings import is_concrete, scalar_valued

Entropy = Callable[[Array], ArrayLike]

# Pairs of weights, and factors, at which an entropy is tested. More would slow each construction.
_PROBES = 16
_FACTORS = (1 / 7, 13.0)
# Wide enough for an entropy that computes in float32.
_TOLERANCE = 1e-4


def checked_entropy(entropy: Entropy, size: int, name: str = "`entropy`") -> Entropy:
    """`entropy` as a pytree, once it has passed for 1-homogeneous and concave on `size` weights."""
    rng = np.random.default_rng(0)
    spreads = np.geomspace(0.1, 2, _PROBES)[:, None]
    first, second = np.exp(spreads * rng.normal(size=(2, _PROBES, size)))
    probes = np.concatenate([first, second, first + second, *(c * first for c in _FACTORS)])
    # Evaluated now even under `jit`, unless the entropy itself holds traced values.
    with jax.ensure_compile_time_eval(), full_precision():
        values = jax.vmap(scalar_valued(entropy, name))(jnp.asarray(probes))
    if is_concrete(values):
        _judge(np.asarray(values, float).reshape(-1, _PROBES), first, second, name)
    # A plain function is a leaf, which `jit` would refuse in a rule that is an argument.
    return jax.tree_util.Partial(entropy) if jax.tree_util.all_leaves([entropy]) else entropy


def _judge(values: np.ndarray, first: np.ndarray, second: np.ndarray, name: str) -> None:
    """Raise an error unless an entropy's `values` at the probes are homogeneous and concave."""
    if not np.isfinite(values).all():
        raise ValueError(
            f"{name} is not finite at some positive weights. It is given the {first.shape[1]} "
            "weights of a clique, which are neither logarithms nor normalised."
        )
    of_first, of_second, of_sum, *of_multiples = values
    # Near a zero of the entropy its rounding is set by its terms, which the other probes show.
    slack = _TOLERANCE * (np.abs(values[:3]).sum(0) + np.median(np.abs(of_first)))
    for factor, found in zip(_FACTORS, of_multiples, strict=True):
        errors = np.abs(found / factor - of_first) - slack
        if errors.max() > 0:
            worst = errors.argmax()
            raise ValueError(
                f"{name} is not 1-homogeneous: multiplying the weights by {factor:.3g} takes it "
                f"from {of_first[worst]:.4g} to {found[worst]:.4g}, so the score would depend on "
                "the normalising constant. Extend an entropy H of probabilities as "
                "`a.sum() * H(a / a.sum())`."
            )
    if np.any(of_sum < of_first + of_second - slack):
        raise ValueError(
            f"{name} is not concave, so the rule would be improper. Scores are losses: check its "
            "sign."
        )


def entropy_slopes(
    entropies: Sequence[Entropy],
    choices: Int[Array, " cliques"],
    log_weights: Float[Array, "cliques size"],
    observed: Bool[Array, "cliques size"],
) -> Float[Array, " cliques"]:
    """∂H/∂aₓ in each clique, for its choice of entropy. `observed` marks x."""
    functions = [scalar_valued(entropy, "`entropy`") for entropy in entropies]
    slopes = functools.partial(slopes_at_exponentials, functions)
    arguments = choices, log_weights, observed.astype(log_weights.dtype)
    # Outside `jit`, its hundreds of small operations would each be compiled alone.
    return (compile_for(slopes, *arguments) if is_concrete(arguments) else slopes)(*arguments)
