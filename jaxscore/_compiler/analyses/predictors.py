"""Find a score's linear predictors: values u, affine in the parameters θ, that hold its curvature.

A row's score is then φ(u) plus an affine function of θ, as in a generalised linear model. Its
Hessian is ∇uᵀ φ″ ∇u, of which only φ″ depends on θ. A quadratic's predictors are its factors.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..degree import polynomial_degree
from ..primitives import CONSTANT_IN_PIECES, MOVES, is_affine
from ..program import Equation, Program, Var

# No table of which predictor involves what may be larger, nor may their Hessians (256 MB).
MOST_ENTRIES = 2**25
# So few predictors are taken to involve everything, which is cheaper than finding out.
_FEW = 4


@dataclasses.dataclass(frozen=True)
class Predictors:
    """Some `variables` of a `program`, which maps θ and a row to the row's score.

    It `is_everywhere` a polynomial if no θ can make the rule refuse the row. They `hold_gradient`
    too if the score is φ(u) alone.
    """

    program: Program
    variables: tuple[Var, ...]
    is_everywhere: bool
    hold_gradient: bool

    @property
    def count(self) -> int:
        return sum(map(self.program.size, self.variables))

    @property
    def are_few(self) -> bool:
        return self.count <= _FEW

    def derivatives(
        self, at: Array, row: Sequence[Array]
    ) -> tuple[Float[Array, "count free"], Float[Array, "count count"] | None]:
        """∇u and, unless it is too large, φ″."""
        slopes = jax.jacrev(self._values)(at, row)
        if self.count**2 > MOST_ENTRIES:
            return slopes, None
        return slopes, self.outer(at, jnp.eye(self.count, dtype=at.dtype), row)[1]

    def slopes(self, at: Array, seeds: Array, row: Sequence[Array]) -> Float[Array, "seeds count"]:
        """∇u times each of the `seeds`, which for few predictors are all the unit vectors."""
        if self.are_few:
            return jax.jacrev(self._values)(at, row).T
        along = lambda seed: jax.jvp(lambda at: self._values(at, row), (at,), (seed,))[1]  # noqa: E731
        return jax.vmap(along)(seeds)

    def outer(
        self, at: Array, seeds: Array, row: Sequence[Array]
    ) -> tuple[Float[Array, " count"], Float[Array, "count seeds"]]:
        """φ′, and φ″ times each of the `seeds`."""
        rest, types = self.program.split_at(self.variables), self.program.types_of(self.variables)

        def score(values: Array) -> Array:
            pieces = jnp.split(values, np.cumsum([each.size for each in types])[:-1])
            given = (a.reshape(t.shape).astype(t.dtype) for a, t in zip(pieces, types, strict=True))
            return rest(*given, at, *row)[0]

        values = self._values(at, row)
        along = lambda seed: jax.jvp(jax.grad(score), (values,), (seed,))  # noqa: E731
        return jax.vmap(along, out_axes=(None, 1))(seeds)

    def _values(self, at: Array, row: Sequence[Array]) -> Float[Array, " count"]:
        values = self.program.yielding(self.variables)(at, *row)
        return jnp.concatenate([value.ravel() for value in values], dtype=at.dtype)


def find_predictors(program: Program) -> Predictors | None:
    """The last affine values before each nonlinear equation, unless they are of no use."""

    def has_slope(eqn: Equation) -> bool:
        is_real = any(program.has_kind(var, jnp.inexact) for var in eqn.outputs)
        return is_real and eqn.name not in CONSTANT_IN_PIECES

    def source(var: Var) -> Var:
        """Copies of a value would each count as predictors."""
        eqn = program.makers.get(var)
        is_copy = eqn and eqn.name in {*MOVES, "neg"} and len(eqn.inputs) == 1
        is_whole = eqn and is_copy and program.size(eqn.inputs[0]) <= program.size(var)
        return source(eqn.inputs[0]) if eqn and is_whole else var

    degrees = _degrees(program)
    # The degrees that derivatives see. What only a guard reads, such as ℓ itself, is left out.
    smooth = program.replace(eqns=tuple(filter(has_slope, program.eqns))).pruned()
    local, curved = _degrees(smooth), {}
    for eqn in reversed(smooth.eqns):
        moving = [bool(local.get(var)) for var in eqn.inputs]
        bends = max(local[var] for var in eqn.outputs) > 1 and not is_affine(eqn.name, moving)
        is_curved = bends or not curved.keys().isdisjoint(eqn.outputs)
        if is_curved and any(degrees[var] > 1 and local[var] for var in eqn.outputs):
            curved.update(dict.fromkeys(var for var in eqn.inputs if local.get(var)))
    variables = tuple(dict.fromkeys(source(var) for var in curved if degrees[var] == 1))
    is_direct = smooth.outputs[0] in smooth.without(variables).descendants(smooth.inputs[:1])
    found = Predictors(program, variables, max(degrees.values()) < math.inf, not is_direct)
    # Weights that meet a nonlinear equation as they are, as a network's do, are no predictors.
    shared = set(variables) - program.descendants(program.inputs[1:])
    if degrees.get(program.outputs[0], 0) > 2 and sum(map(program.size, shared)) > _FEW:
        return None
    is_real = all(program.has_kind(var, jnp.floating) for var in variables)
    is_small = 0 < found.count * program.size(program.inputs[0]) <= MOST_ENTRIES
    return found if is_real and is_small else None


def _degrees(program: Program) -> dict[Var, float]:
    variables = [program.inputs[0], *(var for eqn in program.eqns for var in eqn.outputs)]
    given = [1] + [0] * (len(program.inputs) - 1)
    found = polynomial_degree(program.replace(outputs=variables), given)
    return dict(zip(variables, found, strict=True))
