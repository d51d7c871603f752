"""Densities that are quadratic in features of single sites, though not in x itself.

A Potts model is quadratic in `one_hot(x)`, and a Poisson graphical model is quadratic in x plus a
sum of log-factorials. Changing site i moves only its own features, by δ, and ℓ by gᵢ·δ + ½ δᵀHᵢᵢδ.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from ..._core.types import Point, Scalar
from ..blocks import map_in_blocks
from ..degree import polynomial_degree
from ..footprint import footprint
from ..primitives import ELEMENTWISE
from ..program import Equation, Program, Var, trace
from .couplings import read_jacobians
from .tables import Tables

# A product with a matrix is so quick that it may be this many times the size of the model.
_MOST_PADDING = 8


@dataclasses.dataclass(frozen=True)
class FeatureForm:
    """ℓ = `outer`(`features`(x)). The first `num_coupled` features are finite, and may be
    multiplied together. The others may be infinite, and enter linearly."""

    features: Program
    outer: Program
    num_coupled: int

    def changes(
        self, x: Point, alternatives: Float[Array, "alternatives sites"]
    ) -> tuple[Scalar, Float[Array, "alternatives sites"]]:
        """ℓ(x), and its change when each of `alternatives` is put at its site."""
        here = self.features(x)
        value, grads = jax.value_and_grad(lambda features: self.outer(*features)[0])(here)
        grad, start = _by_site(grads, x.size), _by_site(here, x.size)

        def change(states: Float[Array, " sites"]) -> Float[Array, " sites"]:
            # Every site takes its alternative at once, since the features do not mix them.
            deltas = _by_site(self.features(states.reshape(x.shape)), x.size) - start
            result = jnp.sum(grad * deltas, 1)
            if blocks is not None:
                coupled = deltas[:, : blocks.shape[1]]
                result += jnp.sum(coupled * jnp.einsum("if,ifg->ig", coupled, blocks), 1) / 2
            return result

        def guarded_change(states: Array) -> Array:
            # A neighbour of zero density may have NaN derivatives, so it is never differentiated.
            rough = jax.lax.stop_gradient(change(states))
            finite = jnp.isfinite(rough)
            return jnp.where(finite, change(jnp.where(finite, states, x.ravel())), rough)

        blocks = self._diagonal_blocks(x.size) if self.num_coupled else None
        return value, jax.vmap(change if self.num_coupled == len(here) else guarded_change)(
            alternatives
        )

    def tables(self, states: Shaped[Array, " states"]) -> Tables | None:
        """None if a feature may be infinite, or the couplings would far outgrow the model."""
        outer, shape = self.outer, self.features.shape(self.features.inputs[0])
        count, sites = len(states), math.prod(shape)
        if self.num_coupled < len(outer.inputs) or (count * sites) ** 2 > _MOST_PADDING * footprint(
            outer
        ):
            return None
        codes, of_indicators = self.by_indicators(states)
        zeros = jnp.zeros((count, sites), jnp.result_type(jnp.float32, *codes))
        constant, fields = jax.value_and_grad(of_indicators)(zeros)
        if (couplings := self._read_couplings(codes)) is None:
            _, product = jax.linearize(jax.grad(of_indicators), zeros)

            def row(number: Array) -> Array:
                return product(
                    jax.nn.one_hot(number, zeros.size, dtype=zeros.dtype).reshape(zeros.shape)
                )

            entries = zeros.size + 2 * footprint(outer, outer.descendants(outer.inputs))
            couplings = map_in_blocks(row, zeros.size, entries, fields).reshape(2 * zeros.shape)
        return Tables(constant, fields, couplings, are_finite=True)

    def by_indicators(
        self, states: Shaped[Array, " states"]
    ) -> tuple[list[Float[Array, "states sites features"]], Callable[[Array], Scalar]]:
        """The features of each state at each site, and ℓ for any blend of the states."""
        shape = self.features.shape(self.features.inputs[0])
        by_state = jax.vmap(lambda state: self.features(jnp.full(shape, state)))(states)
        codes = [feature.reshape(len(states), math.prod(shape), -1) for feature in by_state]

        def of_indicators(indicators: Float[Array, "states sites"]) -> Scalar:
            features = (jnp.sum(indicators[..., None] * code, 0) for code in codes)
            pairs = zip(features, by_state, strict=True)
            return self.outer(*(f.reshape(a.shape[1:]).astype(a.dtype) for f, a in pairs))[0]

        return codes, of_indicators

    def _read_couplings(self, codes: list[Float[Array, "states sites features"]]) -> Array | None:
        """From the model's own matrices, if it is written with some."""
        outer, blocks = self.outer, []
        zeros = [jnp.zeros(outer.shape(var), outer.types[var].dtype) for var in outer.inputs]
        gradient = jax.grad(lambda features: outer(*features)[0])
        for place, code in enumerate(codes):
            program = trace(
                lambda f, i=place: gradient([*zeros[:i], f, *zeros[i + 1 :]]), zeros[place]
            )
            if (slopes := read_jacobians(program, zeros[place])) is None:
                return None
            for slope, other in zip(slopes, codes, strict=True):
                if slope is not None:
                    half = _recoded(code, slope).reshape(-1, other[0].size)
                    blocks.append(_recoded(other, half.T).reshape(2 * code.shape[:2]))
        return functools.reduce(jnp.add, blocks)

    def _diagonal_blocks(self, sites: int) -> Float[Array, "sites coupled coupled"]:
        """Hᵢᵢ for every site. It is taken at a fixed point, so a batch needs it only once."""
        outer, count = self.outer, self.num_coupled
        ones = [jnp.ones(outer.shape(var), outer.types[var].dtype) for var in outer.inputs]
        widths = [feature.size // sites for feature in ones[:count]]

        def of_coupled(table: Float[Array, "sites coupled"]) -> Scalar:
            parts = jnp.split(table, np.cumsum(widths[:-1], dtype=int), 1)
            coupled = (
                p.reshape(f.shape).astype(f.dtype) for p, f in zip(parts, ones, strict=False)
            )
            return outer(*coupled, *ones[count:])[0]

        grad, hessian_product = jax.linearize(jax.grad(of_coupled), _by_site(ones[:count], sites))

        def row(number: Array) -> Array:
            unit = jax.nn.one_hot(number, grad.size, dtype=grad.dtype).reshape(grad.shape)
            return hessian_product(unit)[number // sum(widths)]

        entries = grad.size + 2 * footprint(outer, outer.descendants(outer.inputs))
        return map_in_blocks(row, grad.size, entries, grad).reshape(*grad.shape, -1)


def _by_site(features: list[Array], sites: int) -> Float[Array, "sites features"]:
    return jnp.concatenate([feature.reshape(sites, -1) for feature in features], 1)


def _recoded(code: Float[Array, "states sites features"], matrix: Array) -> Array:
    """From a row for each site and feature to one for each state and site.

    The long axis stays last, where XLA's products and copies are quickest.
    """
    return (code.swapaxes(0, 1) @ matrix.reshape(*code.shape[1:], -1)).swapaxes(0, 1)


def feature_form(program: Program) -> FeatureForm | None:
    """Split `program` after its non-polynomial sitewise equations, if the rest is quadratic."""
    (point,), varying = program.inputs, program.descendants(program.inputs)
    sitewise, linear = {point}, []
    coupled = [point] if program.has_kind(point, jnp.floating) else []
    for eqn in program.eqns:
        moving = [var for var in eqn.inputs if var in varying]
        if not (moving and sitewise.issuperset(moving) and _keeps_sites(program, eqn, point)):
            continue
        sitewise.add(output := eqn.outputs[0])
        if not program.has_kind(output, jnp.floating):
            continue
        if not all(program.has_kind(var, jnp.floating) for var in moving):
            (coupled if eqn.name == "convert_element_type" else linear).append(output)
        elif _degree(program.replace(eqns=(eqn,), outputs=eqn.outputs), moving, []) == math.inf:
            linear.append(output)

    outer = program.without(coupled + linear).pruned()
    used = set(outer.used())
    if not all(program.has_kind(var, jnp.floating) for var in used & varying):
        return None
    coupled, linear = ([var for var in variables if var in used] for variables in (coupled, linear))
    if not (inputs := (*coupled, *linear)) or _degree(outer, coupled, linear) > 2:
        return None
    if _degree(outer, coupled, []) < 2:
        coupled = []
    return FeatureForm(program.yielding(inputs), outer.replace(inputs=inputs), len(coupled))


def _degree(program: Program, once: list[Var], twice: list[Var]) -> float:
    degrees = [1] * len(once) + [2] * len(twice)
    return polynomial_degree(program.replace(inputs=(*once, *twice)), degrees, strict=True)[0]


def _keeps_sites(program: Program, eqn: Equation, point: Var) -> bool:
    """Whether the result's leading axes are those of x, each site depending on itself alone."""
    shape = program.shape(point)
    if len(eqn.outputs) != 1 or program.shape(eqn.outputs[0])[: len(shape)] != shape:
        return False
    if eqn.name == "broadcast_in_dim":
        return tuple(eqn.params["broadcast_dimensions"][: len(shape)]) == (*range(len(shape)),)
    return eqn.name in ELEMENTWISE or eqn.only_reshapes
