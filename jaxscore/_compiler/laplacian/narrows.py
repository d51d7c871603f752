"""Narrow values, such as quadratic forms, whose Jacobians can stand in for a reverse pass."""

import collections
from collections.abc import Iterator

import jax.numpy as jnp

from ..program import Slot
from .nodes import Node, Plan

_COSTLY = frozenset({"custom_linear_solve", "dot_general", "triangular_solve"})


def find_narrows(plan: Plan) -> Iterator[tuple[Slot, set[Node]]]:
    """Each first narrow value after a product or a solve, with the steps that lead to it.

    Those steps serve nothing else. A value is narrow if it is a scalar, or if its Jacobian is no
    larger than that product's result.
    """
    (x,), program = plan.sources, plan.program
    users = collections.defaultdict(set)
    for node in plan.nodes:
        for slot in node.inputs:
            users[slot].add(node)
    makers = {slot: node for node in plan.nodes for slot in node.outputs}
    bent = program.descendants(slot for node in plan.curved for slot in node.outputs)

    # For each value, the largest result of a product before it. It ends at a narrow value.
    widest: dict[Slot, int] = {x: 0}
    for node in plan.nodes:
        # A reverse rule, here or in a body, need not be the transpose of any Jacobian.
        if node.reverse_only or node.bodies or not all(slot in widest for slot in node.inputs):
            continue
        width = max(widest[slot] for slot in node.inputs)
        for slot in node.outputs:
            size = program.size(slot)
            if slot not in bent:
                widest[slot] = max(width, size * (node.step.name in _COSTLY))
            elif size >= width or (size > 1 and size * program.size(x) > width):
                widest[slot] = width
            elif program.has_kind(slot, jnp.floating):
                before = _leading_to(node, makers)
                inner = (s for each in before for s in each.outputs if s != slot)
                if all(users[s] <= before and s not in program.outputs for s in inner):
                    yield slot, before


def _leading_to(last: Node, makers: dict[Slot, Node]) -> set[Node]:
    found, pending = set(), [last]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [makers[slot] for slot in node.inputs if slot in makers]
    return found
