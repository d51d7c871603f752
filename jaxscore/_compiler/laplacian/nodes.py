"""A plan: the equations that derivatives in x pass through, and what is known about each."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from jaxtyping import Array

from ..program import Equation, Program, Values, Var

if TYPE_CHECKING:
    from .eqns.base import Linear


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An equation that derivatives in x pass through, by way of these `inputs` and `outputs`.

    `kind`: the class that evaluates it in a sweep.
    `nonlinear`: it has second derivatives. `fixed`: its first derivatives do not depend on x.
    `two_sided`: it has a custom derivative that may differ from the derivative of its value.
    `reverse_only`: that is a `custom_vjp`.
    `selects`: it chooses between branches, of which the unused one may hold anything.
    `added`: the inputs in which its slope is exactly 1. `bodies`: the plans of what it runs.
    """

    eqn: Equation
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    kind: "type[Linear] | None" = None
    nonlinear: bool = True
    fixed: bool = False
    two_sided: bool = False
    reverse_only: bool = False
    selects: bool = False
    added: tuple[Var, ...] = ()
    bodies: tuple["Plan", ...] = ()

    def replace(self, **changes: object) -> "Node":
        return dataclasses.replace(self, **changes)

    def function(self, values: Values) -> Callable[..., list[Array]]:
        return self.eqn.as_function(self.inputs, self.outputs, values)

    def linear_in(self, positions: Sequence[int], values: Values) -> tuple["Node", Values]:
        """The equation as a map of the operands at `positions`, even if others equal them."""
        eqn = self.eqn.replace(inputs=tuple(-1 - i for i in range(len(self.eqn.inputs))))
        own = dict(zip(eqn.inputs, map(values.__getitem__, self.eqn.inputs), strict=True))
        node = Node(eqn, tuple(-1 - i for i in positions), self.outputs, nonlinear=False)
        return node, own | {var: values[var] for var in self.outputs if var in values}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A program, with its nodes in order. `sources` are the inputs that carry derivatives.

    `gaps` holds the values that may have entries which do not depend on x at all.
    """

    program: Program
    sources: tuple[Var, ...]
    nodes: tuple[Node, ...]
    gaps: frozenset[Var]

    @property
    def nonlinear(self) -> set[Node]:
        return {node for node in self.nodes if node.nonlinear}

    @property
    def active(self) -> set[Var]:
        return {*self.sources}.union(*(node.outputs for node in self.nodes))

    def needed(
        self, counted: Collection[Node], given: Collection[Var] = (), wanted: Collection[Var] = ()
    ) -> set[Var]:
        """The values whose Jacobians reach the nodes `counted` or the values `wanted`, back as far
        as those `given`."""
        needed = set(wanted)
        for node in reversed(self.nodes):
            if node in counted or any(s in needed and s not in given for s in node.outputs):
                needed.update(node.inputs)
        return needed

    def is_aligned(self, node: Node) -> bool:
        """Whether a node is a sum of products of corresponding entries of two arrays."""
        if node.eqn.name != "dot_general" or not node.nonlinear:
            return False
        contracting, batch = node.eqn.params["dimension_numbers"]
        left, right = map(self.program.shape, node.eqn.inputs)
        orders = {(*batch[side], *contracting[side]) for side in (0, 1)}
        return left == right and orders == {tuple(range(len(left)))}
