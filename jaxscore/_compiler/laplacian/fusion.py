"""Join runs of steps whose derivatives are cheaper taken together."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from ..program import Program, Slot, Step
from .nodes import Kind, Node

# Every value restates its chain, so an unrolled loop would cost its length squared to trace.
_LONGEST_CHAIN = 32
_SCALINGS = frozenset(
    {"add", "add_any", "convert_element_type", "copy", "div", "mul", "neg", "sub"}
)


def fuse_elementwise(program: Program, nodes: dict[Step, Node]) -> dict[Step, Node]:
    """Restate each elementwise value as one function of the array that it grew from.

    A composite activation such as GELU then costs one slope and one curvature, like a primitive.
    """
    order = {node: position for position, node in enumerate(nodes.values())}
    roots: dict[Slot, Slot] = {}
    chains: dict[Slot, set[Node]] = {}
    fused = dict(nodes)
    for step, node in nodes.items():
        sources = {roots.get(slot, slot) for slot in node.inputs}
        if node.kind is not Kind.ELEMENTWISE or len(sources) > 1:
            continue
        (root,), (output,) = sources, node.outputs
        chain = {node}.union(*(chains.get(slot, ()) for slot in node.inputs))
        if len(chain) <= _LONGEST_CHAIN and program.shape(root) == program.shape(output):
            roots[output], chains[output] = root, chain
            fused[step] = _compose(program, sorted(chain, key=order.__getitem__), root)
    return fused


def _compose(program: Program, chain: Sequence[Node], root: Slot) -> Node:
    if len(chain) == 1:
        return chain[0]
    made = {slot for node in chain for slot in node.outputs}
    inputs = tuple(dict.fromkeys(s for node in chain for s in node.step.inputs if s not in made))
    outputs = chain[-1].outputs
    body = Program(tuple(node.step for node in chain), inputs, outputs, {}, {}, program.types)
    return Node(
        Step("fused", {}, inputs, outputs, body),
        Kind.ELEMENTWISE,
        (root,),
        outputs,
        curved=any(node.curved for node in chain),
        fixed=all(node.fixed for node in chain),
        two_sided=any(node.two_sided for node in chain),
        reverse_only=any(node.reverse_only for node in chain),
        selects=any(node.selects for node in chain),
    )


def fuse_distances(program: Program, nodes: dict[Step, Node], x: Slot) -> dict[Step, Node]:
    """Restate each squared distance between points, taken over the last axes, as one step."""
    makers = {slot: node for node in nodes.values() for slot in node.outputs}

    @functools.cache
    def is_rigid(slot: Slot, width: int) -> bool:
        """Whether each run of `width` entries moves as one combination of such runs of x."""
        node = makers.get(slot)
        if node is None or program.size(slot) % width:
            return slot == x and program.size(slot) % width == 0
        return _keeps_runs(program, node, width) and all(is_rigid(s, width) for s in node.inputs)

    fused = dict(nodes)
    for step, node in nodes.items():
        if found := _sum_of_squares(program, node, makers):
            root, axes = found
            shape = program.shape(root)
            width = math.prod(shape[-len(axes) :])
            last = axes == tuple(range(len(shape) - len(axes), len(shape)))
            if last and 1 < width < program.size(root) and is_rigid(root, width):
                run = lambda u, axes=axes: [jnp.sum(u**2, axes)]  # noqa: E731
                joined = Step("reduce_sum", {"axes": axes}, (root,), step.outputs, run)
                fused[step] = Node(joined, Kind.DISTANCE, (root,), step.outputs)
    return fused


def _sum_of_squares(
    program: Program, node: Node, makers: Mapping[Slot, Node]
) -> tuple[Slot, tuple[int, ...]] | None:
    """The real value that a node squares and sums, and the axes."""
    step, axes = node.step, ()
    if step.name == "reduce_sum" and (square := makers.get(step.inputs[0])):
        name, power = square.step.name, square.step.params.get("y")
        twice = name == "mul" and len(set(square.step.inputs)) == 1
        if twice or name == "square" or (name, power) == ("integer_pow", 2):
            step, axes = square.step, step.params["axes"]
    elif step.name == "dot_general" and len(set(step.inputs)) == 1:
        (summed, other), batch = step.params["dimension_numbers"]
        kept = tuple(range(len(program.shape(step.inputs[0])) - len(summed)))
        axes = summed if summed == other and tuple(map(tuple, batch)) == (kept, kept) else ()
    root, (result, *_) = step.inputs[0], node.outputs
    if not axes or not program.has_kind(root, jnp.floating):
        return None
    same_type = program.types[root].dtype == program.types[result].dtype
    return (root, tuple(sorted(axes))) if same_type else None


def _keeps_runs(program: Program, node: Node, width: int) -> bool:
    """Whether a step treats all the entries of each run of `width` alike, and keeps their order."""
    step, params, shape = node.step, node.step.params, program.shape(node.outputs[0])
    if step.only_reshapes:
        return True
    count = next((n for n in range(len(shape) + 1) if math.prod(shape[-n - 1 :]) == width), -1) + 1
    tail, first = shape[-count:], len(shape) - count
    operands = [program.shape(slot) for slot in node.inputs]
    if not count or node.curved or any(operand[-count:] != tail for operand in operands):
        return False
    if step.name in _SCALINGS:
        factors = step.inputs if step.name in ("mul", "div") else ()
        return all(slot in node.inputs or program.size(slot) == 1 for slot in factors)
    if step.name == "broadcast_in_dim":
        return tuple(params["broadcast_dimensions"][-count:]) == tuple(range(first, len(shape)))
    if step.name == "concatenate":
        return params["dimension"] < first
    if step.name == "rev":
        return all(axis < first for axis in params["dimensions"])
    if step.name == "gather":
        numbers, ndim = params["dimension_numbers"], len(operands[0])
        indexed = *numbers.start_index_map, *numbers.collapsed_slice_dims
        whole = all(axis < ndim - count for axis in (*indexed, *numbers.operand_batching_dims))
        return whole and tuple(numbers.offset_dims[-count:]) == tuple(range(first, len(shape)))
    return step.name in ("slice", "split", "dynamic_slice") and len(node.outputs) == 1
