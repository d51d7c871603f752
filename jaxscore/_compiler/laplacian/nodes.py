"""A plan: the steps that derivatives in x pass through, and what is known about each."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Sequence

from jaxtyping import Array

from ..program import Program, Slot, Step, Values


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    LINEAR = enum.auto()
    BILINEAR = enum.auto()
    DISTANCE = enum.auto()
    DETERMINANT = enum.auto()
    LOG_DETERMINANT = enum.auto()
    CHOLESKY = enum.auto()
    SOLVE = enum.auto()
    LOOP = enum.auto()
    BRANCHES = enum.auto()
    OPAQUE = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A step that derivatives in x pass through. `inputs` and `outputs` are those that carry them.

    `curved`: it has second derivatives. `fixed`: its first derivatives do not depend on x.
    `two_sided`: it has a custom derivative that may differ from the derivative of its value.
    `reverse_only`: that is a `custom_vjp`.
    `selects`: it chooses between branches, of which the unused one may hold anything.
    `added`: the inputs in which its slope is exactly 1. `bodies`: the plans of what it runs.
    """

    step: Step
    kind: Kind
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    curved: bool = True
    fixed: bool = False
    two_sided: bool = False
    reverse_only: bool = False
    selects: bool = False
    added: tuple[Slot, ...] = ()
    bodies: tuple["Plan", ...] = ()

    def replace(self, **changes: object) -> "Node":
        return dataclasses.replace(self, **changes)

    def function(self, values: Values) -> Callable[..., list[Array]]:
        return self.step.as_function(self.inputs, self.outputs, values)

    def linear_in(self, positions: Sequence[int], values: Values) -> tuple["Node", Values]:
        """The step as a map of the operands at `positions`, even if others are the same values."""
        step = self.step.replace(inputs=tuple(-1 - i for i in range(len(self.step.inputs))))
        own = dict(zip(step.inputs, map(values.__getitem__, self.step.inputs), strict=True))
        node = Node(step, Kind.LINEAR, tuple(-1 - i for i in positions), self.outputs, False)
        return node, own | {slot: values[slot] for slot in self.outputs if slot in values}


@dataclasses.dataclass(frozen=True)
class Plan:
    """`sources` are the inputs that carry derivatives, and `gaps` holds the values that may have
    entries which do not depend on x at all."""

    program: Program
    sources: tuple[Slot, ...]
    nodes: tuple[Node, ...]
    gaps: frozenset[Slot]

    @property
    def curved(self) -> set[Node]:
        return {node for node in self.nodes if node.curved}

    @property
    def active(self) -> set[Slot]:
        return {*self.sources}.union(*(node.outputs for node in self.nodes))

    def needed(
        self, counted: Collection[Node], given: Collection[Slot] = (), wanted: Collection[Slot] = ()
    ) -> set[Slot]:
        """The values whose Jacobians reach the nodes `counted` or the values `wanted`, back as far
        as those `given`."""
        needed = set(wanted)
        for node in reversed(self.nodes):
            if node in counted or any(s in needed and s not in given for s in node.outputs):
                needed.update(node.inputs)
        return needed

    def is_aligned(self, node: Node) -> bool:
        """Whether a node is a sum of products of corresponding entries of two arrays."""
        if node.kind is not Kind.BILINEAR:
            return False
        contracting, batch = node.step.params["dimension_numbers"]
        left, right = map(self.program.shape, node.step.inputs)
        orders = {(*batch[side], *contracting[side]) for side in (0, 1)}
        return left == right and orders == {tuple(range(len(left)))}
