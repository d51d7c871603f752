"""Colour the coordinates of x, so that no nonlinear entry depends on two of one colour."""

import dataclasses
import hashlib
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ...compile_cache import remembered
from ...program import Var
from ..nodes import Node, Plan
from .patterns import Pattern, Patterns, Unknown

# With fewer coordinates than this, full tables cost less than the analysis.
_FEWEST_COORDINATES = 16
# Colours and hubs are used if their rows number at most this share of the coordinates.
_LARGEST_SHARE = 0.75
# A value is a hub if one entry depends on this many times as many coordinates as it has entries.
_HUB_RATIO = 2
# The row of a hub that meets x again carries three tables where a colour's carries one.
_MIXED_HUB_COST = 3


@dataclasses.dataclass(frozen=True)
class Colouring:
    """`count` colours that serve the nonlinear `nodes`, while the values `hubs` are held still.

    `after_hubs` are those of the nodes that a hub reaches. `mixed` says that x reaches one of
    these by another way too.
    """

    colours: np.ndarray
    count: int
    nodes: frozenset[Node]
    hubs: tuple[Var, ...]
    after_hubs: frozenset[Node]
    mixed: bool


def find_colouring(plan: Plan, counted: Collection[Node]) -> Colouring | None:
    """A colouring for as many of the nodes as are sparse, or None if it would not pay."""
    (point,) = plan.program.inputs
    size = plan.program.size(point)
    if size < _FEWEST_COORDINATES:
        return None
    most_rows = _LARGEST_SHARE * size
    interactions, hubs = _find_interactions(plan, counted, most_rows)

    # A node costs little more by coordinates if others need its inputs' full tables anyway.
    tabled = plan.needed([node for node in counted if node not in interactions]) - {point}
    nodes = frozenset(node for node in interactions if not tabled.issuperset(node.inputs))
    needed = plan.needed(nodes, hubs)
    hubs = tuple(var for var in hubs if var in needed)
    reached = set(hubs)
    for node in plan.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    after_hubs = frozenset(node for node in nodes if not reached.isdisjoint(node.inputs))
    mixed = any(interactions[node].width for node in after_hubs)

    most_rows -= (_MIXED_HUB_COST if mixed else 1) * sum(map(plan.program.size, hubs))
    patterns = list(dict.fromkeys(interactions[node] for node in plan.nodes if node in nodes))
    if not nodes or max(1, *(pattern.width for pattern in patterns)) > most_rows:
        return None
    sets = scipy.sparse.csc_array(scipy.sparse.vstack([p.used_sets() for p in patterns]))
    colours = colour_greedily(sets, int(most_rows))
    if colours is None:
        return None
    shaped = colours.reshape(plan.program.shape(point))
    return Colouring(shaped, int(colours.max()) + 1, nodes, hubs, after_hubs, mixed)


def _find_interactions(
    plan: Plan, counted: Collection[Node], widest: float
) -> tuple[dict[Node, Pattern], list[Var]]:
    """For each sparse node, the sets of coordinates that its second derivatives may couple."""
    program, patterns = plan.program, Patterns(plan.program)
    needed, known = plan.needed(counted), {program.inputs[0]: patterns.of_point()}
    # A custom rule that disagrees with its function gives a hub two different gradients.
    allow_hubs = not any(node.two_sided for node in plan.nodes)
    interactions, hubs = {}, []
    for node in plan.nodes:
        wanted = not needed.isdisjoint(node.outputs)
        if not (wanted or node in counted) or not known.keys() >= set(node.inputs):
            continue
        given, aligned = [known[var] for var in node.inputs], plan.is_aligned(node)
        try:
            outputs = patterns.after(node, given) if wanted or not aligned else []
            # Each entry of the result has its own Hessian, within the coordinates it depends on.
            coupled = [patterns.unite(given)] if aligned else outputs
        except Unknown:
            continue
        if node in counted and max(pattern.width for pattern in coupled) <= widest:
            interactions[node] = coupled[0] if len(coupled) == 1 else patterns.listed(coupled)
        for var, pattern in zip(node.outputs, outputs, strict=False):
            narrow = 0 < _HUB_RATIO * program.size(var) <= pattern.width
            if allow_hubs and narrow and program.has_kind(var, jnp.floating):
                hubs.append(var)
                known[var] = patterns.empty(var)
            elif pattern.width <= widest:
                known[var] = pattern
    return interactions, hubs


def colour_greedily(sets: scipy.sparse.csc_array, most: int) -> np.ndarray | None:
    """Give each column of a CSC matrix in turn the first colour that none of its rows has yet.

    In this order a box stencil on a grid gets exactly as many colours as the box has entries. The
    result is cached, because a large image takes a second to colour.
    """
    digest = hashlib.sha256(repr((sets.shape, most)).encode())
    digest.update(sets.indptr.tobytes())
    digest.update(sets.indices.tobytes())
    return remembered(digest.digest(), lambda: _colours(sets, most))


def _colours(sets: scipy.sparse.csc_array, most: int) -> np.ndarray | None:
    rows, columns = int(sets.indices.max(initial=0)) + 1, len(sets.indptr) - 1
    taken = np.zeros((rows, 1), "<u8")  # One bit for each colour.
    colours, starts = np.zeros(columns, np.int32), list(map(int, sets.indptr))
    for column in range(columns):
        members = sets.indices[starts[column] : starts[column + 1]]
        used = int.from_bytes(np.bitwise_or.reduce(taken[members]).tobytes(), "little")
        colours[column] = colour = (~used & (used + 1)).bit_length() - 1
        if colour >= most:
            return None
        word, bit = divmod(colour, 64)
        if word == taken.shape[1]:
            taken = np.hstack([taken, np.zeros_like(taken)])
        taken[members, word] |= np.uint64(1 << bit)
    return colours
