"""Find the products that make a row's score quadratic in the parameters θ.

The score is then affine in θ, plus Σₑ wₑ uₑ vₑ for factors u and v that are affine too. Its
Hessian is Σₑ wₑ (∇uₑ ∇vₑᵀ + ∇vₑ ∇uₑᵀ).
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..degree import polynomial_degree
from ..program import Equation, Program, Var

# Neither the terms' Hessians nor the table of what each involves may be larger (256 MB).
MOST_ENTRIES = 2**25
# So few terms are taken to involve every parameter, which is cheaper than finding out.
_FEW_TERMS = 4


@dataclasses.dataclass(frozen=True)
class SquaredTerms:
    """The `products` of u by v in a `program`, which maps θ and a row to the row's score.

    It `is_everywhere` quadratic if no θ can make the rule refuse the row.
    """

    program: Program
    products: tuple[Equation, ...]
    is_everywhere: bool

    @property
    def count(self) -> int:
        sizes = ((self.program.size(s) for s in (*p.inputs, *p.outputs)) for p in self.products)
        return sum(map(max, sizes))

    @property
    def size(self) -> int:
        return self.program.size(self.program.inputs[0])

    @property
    def are_few(self) -> bool:
        return self.count <= _FEW_TERMS

    def pattern(self, at: Array, row: Sequence[Array]) -> Bool[Array, "terms free"]:
        """The parameters that each term involves, in this row."""
        left, right = jax.jacrev(self._factors)(at, row)
        return (left != 0) | (right != 0)

    def hessians(
        self, at: Array, seeds: Float[Array, "colours free"], rows: Sequence[Array], shares: Array
    ) -> Float[Array, "terms colours colours"]:
        """Σ over `rows` of share × w ∇u ∇vᵀ, along the `seeds`."""

        def slopes(seed: Array, row: Sequence[Array]) -> tuple[Array, Array]:
            return jax.jvp(lambda at: self._factors(at, row), (at,), (seed,))[1]

        if self.are_few:  # Then each seed is one parameter.
            left, right = jax.vmap(jax.jacrev(self._factors), (None, 0), 2)(at, rows)
        else:
            left, right = jax.vmap(jax.vmap(slopes, (None, 0), 1), (0, None), 1)(seeds, rows)
        weights = jax.vmap(self._weights, (None, 0), 1)(at, rows) * shares
        return jnp.einsum("ecn,edn->ecd", left * weights[:, None], right)

    def _factors(self, at: Array, row: Sequence[Array]) -> tuple[Array, Array]:
        variables = [var for eqn in self.products for var in _operands(eqn)]
        values = self.program.yielding(variables)(at, *row)
        pairs = list(map(_aligned, self.products, values[::2], values[1::2]))
        left, right = (jnp.concatenate([pair[side].ravel() for pair in pairs]) for side in (0, 1))
        return left, right

    def _weights(self, at: Array, row: Sequence[Array]) -> Float[Array, " terms"]:
        program, variables = self.program, [eqn.outputs[0] for eqn in self.products]
        rest = program.split_at(variables)
        values = program.yielding(variables)(at, *row)
        slopes = jax.grad(lambda values: rest(*values, at, *row)[0])(values)
        repeats = (
            max(program.size(eqn.inputs[0]) // slope.size, 1)
            for eqn, slope in zip(self.products, slopes, strict=True)
        )
        return jnp.concatenate(list(map(jnp.repeat, slopes, repeats)))


def squared_terms(program: Program) -> SquaredTerms | None:
    """The terms of a quadratic, unless a product mixes entries or there are too many."""
    variables = [program.inputs[0], *(var for eqn in program.eqns for var in eqn.outputs)]
    given = [1] + [0] * (len(program.inputs) - 1)
    found = polynomial_degree(program.replace(outputs=variables), given)
    degrees = dict(zip(variables, found, strict=True))
    # What only a guard reads, such as the log-density itself, is not part of the sum.
    wanted, products = set(program.outputs), []
    for eqn in reversed(program.eqns):
        if not any(var in wanted and degrees[var] == 2 for var in eqn.outputs):
            continue
        wanted.update(eqn.inputs)
        if all(degrees.get(var, 0) < 2 for var in eqn.inputs):
            products.append(eqn)
    if not products or not all(_is_entrywise(program, eqn) for eqn in products):
        return None
    terms = SquaredTerms(program, tuple(products), max(degrees.values()) < math.inf)
    return terms if 0 < terms.count * terms.size <= MOST_ENTRIES else None


def _is_entrywise(program: Program, eqn: Equation) -> bool:
    if eqn.name != "dot_general":
        return eqn.name in ("mul", "square", "integer_pow", "pow")
    summed, batch = eqn.params["dimension_numbers"]
    return all(len(program.shape(eqn.inputs[i])) == len(summed[i] + batch[i]) for i in (0, 1))


def _operands(eqn: Equation) -> tuple[Var, ...]:
    return eqn.inputs if eqn.name in ("mul", "dot_general") else eqn.inputs[:1] * 2


def _aligned(eqn: Equation, *pair: Array) -> list[Array]:
    if eqn.name != "dot_general":
        return jnp.broadcast_arrays(*pair)
    summed, batch = eqn.params["dimension_numbers"]
    return [pair[side].transpose(batch[side] + summed[side]) for side in (0, 1)]
