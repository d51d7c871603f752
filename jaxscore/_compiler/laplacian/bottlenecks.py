"""Bottlenecks: small values, such as quadratic forms, whose Jacobians replace a reverse pass."""

import collections
from collections.abc import Iterator

import jax.numpy as jnp

from ..program import Var
from .nodes import Node, Plan

_COSTLY = frozenset({"custom_linear_solve", "dot_general", "triangular_solve"})


def find_bottlenecks(plan: Plan) -> Iterator[tuple[Var, set[Node]]]:
    """Each first bottleneck after a product or a solve, with the nodes that lead only to it.

    A value is a bottleneck if it is a scalar, or if its Jacobian is no larger than that product's
    result.
    """
    (x,), program = plan.sources, plan.program
    users = collections.defaultdict(set)
    for node in plan.nodes:
        for var in node.inputs:
            users[var].add(node)
    makers = {var: node for node in plan.nodes for var in node.outputs}
    nonlinear = program.descendants(var for node in plan.nonlinear for var in node.outputs)

    # For each value, the largest result of a product before it. It ends at a bottleneck.
    widest: dict[Var, int] = {x: 0}
    for node in plan.nodes:
        # A reverse rule, here or in a body, need not be the transpose of any Jacobian.
        if node.reverse_only or node.bodies or not all(var in widest for var in node.inputs):
            continue
        width = max(widest[var] for var in node.inputs)
        for var in node.outputs:
            size = program.size(var)
            if var not in nonlinear:
                widest[var] = max(width, size * (node.eqn.name in _COSTLY))
            elif size >= width or (size > 1 and size * program.size(x) > width):
                widest[var] = width
            elif program.has_kind(var, jnp.floating):
                before = _leading_to(node, makers)
                inner = (s for each in before for s in each.outputs if s != var)
                if all(users[s] <= before and s not in program.outputs for s in inner):
                    yield var, before


def _leading_to(last: Node, makers: dict[Var, Node]) -> set[Node]:
    found, pending = set(), [last]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [makers[var] for var in node.inputs if var in makers]
    return found
