"""Decide, before any arithmetic, how the Laplacian will treat each step of a function."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from .._tracing import primitives
from .._tracing.custom_rules import calls_itself, trace_rule
from .._tracing.primitives import CUSTOM_JVP
from .._tracing.program import Program, Slot, Step, Values

# Every value restates its chain, so an unrolled loop would cost its length squared to trace.
_LONGEST_CHAIN = 32


class Unsupported(Exception):
    """Only differentiating the whole function twice is sure to agree with `jax.hessian`."""


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    LINEAR = enum.auto()
    BILINEAR = enum.auto()
    OPAQUE = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A step that derivatives in x pass through. `inputs` and `outputs` are those that carry them.

    `curved`: it has second derivatives. `fixed`: its first derivatives do not depend on x.
    `two_sided`: it has a custom derivative that may differ from the derivative of its value.
    `selects`: it chooses between branches, of which the unused one may hold anything.
    """

    step: Step
    kind: Kind
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    curved: bool
    fixed: bool
    two_sided: bool = False
    selects: bool = False

    def function(self, values: Values) -> Callable[..., list[Array]]:
        return self.step.as_function(self.inputs, self.outputs, values)


@dataclasses.dataclass(frozen=True)
class Plan:
    """`gaps` holds the values that may have entries which do not depend on x at all."""

    program: Program
    nodes: tuple[Node, ...]
    gaps: frozenset[Slot]

    def needed(self, counted: Collection[Node], given: Collection[Slot] = ()) -> set[Slot]:
        """The values whose Jacobians reach the nodes `counted`, back as far as those `given`."""
        needed: set[Slot] = set()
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


def make_plan(program: Program) -> Plan:
    """Plan the Laplacian of a program with one input and one scalar output."""
    if not all(program.is_array(slot) for step in program.steps for slot in step.inputs):
        raise Unsupported  # Mutable references carry derivatives out of sight.
    split = (part for step in program.steps for part in _split_outputs(program, step))
    program = program.replace(steps=tuple(split))
    nodes = _fuse_elementwise(program, _find_nodes(program))
    steps = tuple(nodes[step].step if step in nodes else step for step in program.steps)

    reaching, kept = set(program.outputs), []
    for node in reversed(nodes.values()):
        if outputs := tuple(slot for slot in node.outputs if slot in reaching):
            kept.append(dataclasses.replace(node, outputs=outputs))
            reaching.update(node.inputs)
    kept.reverse()
    return Plan(program.replace(steps=steps).pruned(), tuple(kept), _gaps(kept))


def _split_outputs(program: Program, step: Step) -> list[Step]:
    """An elementwise `custom_jvp` with several results, as one step for each."""
    if step.name != CUSTOM_JVP or len(step.outputs) < 2:
        return [step]
    (body,), shape = step.subprograms(), program.shape(step.outputs[0])
    if not is_elementwise(body, [slot for slot in body.inputs if body.shape(slot) == shape]):
        return [step]
    return [
        step.replace(outputs=(slot,), run=lambda *args, i=i: [step.run(*args)[i]])
        for i, slot in enumerate(step.outputs)
    ]


def _find_nodes(program: Program) -> dict[Step, Node]:
    varying = program.descendants(program.inputs)
    active, nodes = set(program.inputs), {}
    for step in program.steps:
        inputs = tuple(dict.fromkeys(slot for slot in step.inputs if slot in active))
        outputs = tuple(slot for slot in step.outputs if program.has_kind(slot, jnp.inexact))
        if inputs and outputs and step.name not in primitives.CONSTANT_IN_PIECES:
            node = Node(step, Kind.OPAQUE, inputs, outputs, curved=True, fixed=False)
            nodes[step] = _classify(program, node, varying)
            active.update(outputs)
    return nodes


def _classify(program: Program, node: Node, varying: set[Slot]) -> Node:
    step, name = node.step, node.step.name
    if name == CUSTOM_JVP:
        return _classify_custom(program, node)
    if any(inner.has_custom_derivative for inner in program.replace(steps=(step,)).all_steps()):
        raise Unsupported

    affine = primitives.is_affine(name, [slot in node.inputs for slot in step.inputs])
    held = [slot for slot in step.inputs if slot not in node.inputs]
    fixed = affine and (name in primitives.SUMS or varying.isdisjoint(held))
    real = _is_real(program, node)
    if real and name in primitives.ELEMENTWISE:
        kind, affine = Kind.ELEMENTWISE, affine or name in primitives.PIECEWISE_LINEAR
    elif affine or (real and name in primitives.EXTREMES):
        kind, affine = Kind.LINEAR, True
    else:
        kind = Kind.BILINEAR if real and name == "dot_general" else Kind.OPAQUE
    return dataclasses.replace(
        node, kind=kind, curved=not affine, fixed=fixed, selects=name == "select_n"
    )


def _is_real(program: Program, node: Node) -> bool:
    return all(program.has_kind(slot, jnp.floating) for slot in (*node.inputs, *node.outputs))


def _classify_custom(program: Program, node: Node) -> Node:
    """Read a `custom_jvp` rule by tracing it. The call stays whole, to keep its stable form."""
    step = node.step
    types = [program.types[slot] for slot in step.inputs]
    positions = [i for i, slot in enumerate(step.inputs) if slot in node.inputs]
    rule = trace_rule(step.run, types, positions)
    if rule.may_lack_forward_mode():
        raise Unsupported

    # A rule that gets its value by calling the function again applies to that value too.
    one_sided = calls_itself(rule, positions)
    moving = [*(rule.inputs[i] for i in positions), *rule.inputs[len(types) :]]
    if len(step.outputs) == 1 and _is_real(program, node) and is_elementwise(rule, moving):
        return dataclasses.replace(node, kind=Kind.ELEMENTWISE, two_sided=not one_sided)
    if not one_sided:
        raise Unsupported
    return node


def is_elementwise(program: Program, sources: Sequence[Slot]) -> bool:
    """Whether each entry of each output depends on `sources` only through the same entry."""
    reached = program.descendants(sources)
    shapes = {program.shape(slot) for slot in (*reached, *program.outputs)}
    for step in program.steps:
        if reached.isdisjoint(step.outputs) or step.name in primitives.ELEMENTWISE:
            continue
        if step.name != CUSTOM_JVP:
            return False
        (body,) = step.subprograms()
        pairs = zip(body.inputs, step.inputs, strict=True)
        if not is_elementwise(body, [inner for inner, outer in pairs if outer in reached]):
            return False
    return len(shapes) == 1


def _fuse_elementwise(program: Program, nodes: dict[Step, Node]) -> dict[Step, Node]:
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
        selects=any(node.selects for node in chain),
    )


def _gaps(nodes: Sequence[Node]) -> frozenset[Slot]:
    gaps: set[Slot] = set()
    for node in nodes:
        if node.step.name in ("dot_general", "conv_general_dilated"):
            continue
        fills = node.kind is Kind.LINEAR and not set(node.step.inputs) <= set(node.inputs)
        if fills or node.selects or not gaps.isdisjoint(node.inputs):
            gaps.update(node.outputs)
    return frozenset(gaps)
