"""The structured Laplacian of a planned function.

    Δf = Σ over equations g of  ⟨∂f/∂g, Σᵢ wᵢ D²g[Jᵢ, Jᵢ]⟩,

where Jᵢ is the derivative of the equation's inputs along direction i. This is the forward Laplacian
recursion with its linear part transposed: the reverse pass for ∇f already yields every ∂f/∂g, so
only Jacobians travel forward, and only as far as the last nonlinear equation.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from ..._core.types import Scalar
from ..footprint import interior
from ..program import Var, execute
from .eqns.base import Linear, Request, Sides, same
from .jacobians.factored import Directions, total
from .nodes import Node, Plan


class Sweep:
    """One forward and one reverse pass at a point, and then the Laplacian along any directions."""

    def __init__(self, plan: Plan, operands: Sequence[Array]):
        self.plan = plan
        self.values = values = plan.program.initial_values(*operands)
        self._rules: dict[Node, Linear] = {}
        # What each equation gives its inputs in the reverse pass for the function's own gradient.
        self.settled: dict[Node, Sequence[Array]] = {}
        nodes = {node.eqn: node for node in plan.nodes}
        for eqn in plan.program.eqns:
            node = nodes.get(eqn)
            if node is None or node.outputs != eqn.outputs:
                execute(eqn, values)
            if node is not None:
                assert node.kind is not None
                rule = self._rules[node] = node.kind(node, self)
                values.update(zip(node.outputs, rule.results, strict=True))
        self.results = [jnp.asarray(values[var]) for var in plan.program.outputs]

    def inside(self, body: Plan, operands: Sequence[Array]) -> "Sweep":
        """The sweep of a function that one of the equations runs."""
        return Sweep(body, operands)

    def settle(self, adjoints: Sequence[Array | None]) -> dict[Var, Array]:
        """Pull back the adjoints of the results, to which all later shares refer."""
        cotangents, active = {}, self.plan.active
        for var, adjoint in zip(self.plan.program.outputs, adjoints, strict=True):
            if var in active:
                given = jnp.zeros_like(self.values[var]) if adjoint is None else adjoint
                _accumulate(cotangents, var, given)
        return self.pull_back(cotangents, settle=True)

    def pull_back(self, cotangents: Mapping[Var, Array], settle: bool = False) -> dict[Var, Array]:
        """The gradient of Σ ⟨cotangent, its value⟩ in every value that it depends on."""
        adjoints = dict(cotangents)
        for node, rule in reversed(self._rules.items()):
            if adjoints.keys().isdisjoint(node.outputs):
                continue
            given = [
                adjoints[s] if s in adjoints else jnp.zeros_like(self.values[s])
                for s in node.outputs
            ]
            if settle:
                pulled = self.settled[node] = rule.settle(given)
            else:
                pulled = rule.pull_back(given)
            for var, cotangent in zip(node.inputs, pulled, strict=True):
                _accumulate(adjoints, var, cotangent)
        return adjoints

    def entries_per_direction(self, counted: Collection[Node], given: Collection[Var]) -> float:
        program, needed = self.plan.program, self.plan.needed(counted, given)
        visited = [node for node in self.plan.nodes if needed.issuperset(node.inputs)]
        inside = sum(interior(program, node.eqn, node.inputs) for node in visited)
        return inside + sum(map(program.size, needed))

    def shares(
        self,
        counted: Collection[Node],
        jacobians: dict[Var, Sides],
        directions: Directions,
        wanted: Collection[Var] = (),
    ) -> Iterator[tuple[Node, list[Array]]]:
        """Each counted node, with arrays that sum to its share of the Laplacian.

        `jacobians` gives that of x, and of any value that is to be treated as an input too. It
        gains those that are worked out, which include the `wanted`.
        """
        needed = self.plan.needed(counted, jacobians, wanted).difference(jacobians)
        carried = [node for node in self._rules if not needed.isdisjoint(node.outputs)]
        products_left = sum(map(_is_matrix_product, carried))
        for node, rule in self._rules.items():
            flags = [var in needed for var in node.outputs]
            if node not in counted and not any(flags):
                continue
            sides = [jacobians[var] for var in node.inputs]
            share, outputs = [], [same(())] * len(node.outputs)
            if any(map(any, sides)):
                left = max(products_left, 1)
                share, outputs = rule.visit(
                    Request(sides, directions, node in counted, flags, left)
                )
            products_left -= any(flags) and _is_matrix_product(node)
            for var, pair in zip(node.outputs, outputs, strict=False):
                jacobians.setdefault(var, pair)
            if node in counted:
                yield node, share

    def through(
        self, sides: Sequence[Sides], directions: Directions, counted: bool, wanted: Sequence[bool]
    ) -> tuple[Scalar, list[Sides]]:
        """From the Jacobians of all the inputs, the whole share and those of the results."""
        program = self.plan.program
        jacobians = dict(zip(program.inputs, sides, strict=True))
        variables = list(itertools.compress(program.outputs, wanted))
        share = add_up(
            self.shares(self.plan.nonlinear if counted else (), jacobians, directions, variables)
        )
        return share, [jacobians.get(var, same(())) for var in program.outputs]


def add_up(shares: Iterable[tuple[Node, list[Array]]]) -> Scalar:
    arrays = [jnp.real(array) for _, share in shares for array in share]
    # Arrays of one shape are added before they are summed, which compiles to fewer kernels.
    shapes = dict.fromkeys(array.shape for array in arrays)
    sums = (jnp.sum(total(a for a in arrays if a.shape == shape)) for shape in shapes)
    return total(sums) if arrays else jnp.asarray(0.0)


def _accumulate(sums: dict[Var, Array], var: Var, array: Array) -> None:
    sums[var] = sums[var] + array if var in sums else array


def _is_matrix_product(node: Node) -> bool:
    return node.kind is Linear and node.eqn.name in ("dot_general", "conv_general_dilated")
