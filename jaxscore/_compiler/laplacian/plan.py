"""Decide, before any arithmetic, how the Laplacian will treat each equation of a function."""

import itertools
from collections.abc import Collection, Sequence

import jax.numpy as jnp

from .. import primitives
from ..analyses.custom_rules import calls_itself, trace_rule, without_normaliser_rule
from ..analyses.linear_algebra import determinant_by_logarithm, is_determinant, matrix_operands
from ..primitives import CUSTOM_JVP, CUSTOM_VJP, INLINED
from ..program import NO_DERIVATIVE, Equation, Program, Var
from ..rewrites.arithmetic import modulus_of_parts, product_by_parts
from ..rewrites.convolutions import convolution_as_product
from ..rewrites.loops import carried_inputs, unrolled_if_short, vectorised_if_parallel
from ..rewrites.repeats import without_repeats
from .eqns.base import Linear, Opaque, Solve
from .eqns.bilinear import Bilinear
from .eqns.elementwise import Elementwise
from .eqns.matrices import Cholesky, LogDeterminant
from .eqns.nested import Branches, Loop
from .fusion import fuse_distances, fuse_elementwise
from .nodes import Node, Plan


class Unsupported(Exception):
    """The function has no plan, and must be differentiated twice as a whole."""


def make_plan(program: Program, moving: Sequence[bool] = (True,), gaps: bool = False) -> Plan:
    """Plan for the inputs marked as `moving`. With `gaps`, some of their entries may not move."""
    program = _simplified(program).rewritten(convolution_as_product)
    if not all(program.is_array(var) for eqn in program.eqns for var in eqn.inputs):
        raise Unsupported  # Mutable references carry derivatives out of sight.
    sources = tuple(itertools.compress(program.inputs, moving))
    nodes = _find_nodes(program, sources)
    if len(sources) == 1 and not gaps:  # Then the source is x, and not the operand of a body.
        nodes = fuse_distances(program, nodes, sources[0])
    nodes = fuse_elementwise(program, nodes)
    eqns = tuple(nodes[eqn].eqn if eqn in nodes else eqn for eqn in program.eqns)

    reaching, kept = set(program.outputs), []
    for node in reversed(nodes.values()):
        if outputs := tuple(var for var in node.outputs if var in reaching):
            kept.append(node.replace(outputs=outputs))
            reaching.update(node.inputs)
    kept.reverse()
    program = program.replace(eqns=eqns).pruned()
    return Plan(program, sources, tuple(kept), _gaps(kept, sources if gaps else ()))


def _simplified(program: Program) -> Program:
    """The same function, with the calls, loops and the like that hide its structure opened up."""
    if any(eqn.name in INLINED for eqn in program.eqns):
        program = program.retraced(INLINED)
    rewrites = without_normaliser_rule, vectorised_if_parallel, unrolled_if_short, modulus_of_parts
    while (
        plainer := program.rewritten(*rewrites, determinant_by_logarithm, product_by_parts)
    ) is not program:
        program = plainer.retraced(INLINED)
    return without_repeats(program)


def _find_nodes(program: Program, sources: Sequence[Var]) -> dict[Equation, Node]:
    active, nodes = set(sources), {}
    for eqn in program.eqns:
        inputs = tuple(dict.fromkeys(var for var in eqn.inputs if var in active))
        filled = filter(program.size, eqn.outputs)
        outputs = tuple(var for var in filled if program.has_kind(var, jnp.inexact))
        if inputs and outputs and eqn.name not in primitives.CONSTANT_IN_PIECES:
            nodes[eqn] = _classify(program, Node(eqn, inputs, outputs, Opaque))
            active.update(nodes[eqn].outputs)
    return nodes


def _classify(program: Program, node: Node) -> Node:
    """Give a node its kind, and say what is known of its derivatives."""
    eqn, name = node.eqn, node.eqn.name
    inside = list(eqn.all_eqns())
    if any(inner.opaque for inner in inside):
        raise Unsupported
    moving = [var in node.inputs for var in eqn.inputs]
    held_still = program.varying.isdisjoint(var for var in eqn.inputs if var not in node.inputs)
    if name in ("scan", "cond") and not eqn.has_effects:
        return _classify_nested(program, node, moving, held_still)
    if any(inner.has_custom_derivative for inner in inside):
        return _classify_custom(program, node)
    if (matrix := matrix_operands(eqn)) is not None:
        if any(moving[i] for i in matrix):
            return node.replace(kind=Solve)
        return node.replace(kind=Linear, nonlinear=False, fixed=held_still)

    affine, real = primitives.is_affine(name, moving), _has_kind(program, node, jnp.floating)
    # JAX's elementwise functions from complex values to complex values are all holomorphic.
    plain = real or _has_kind(program, node, jnp.complexfloating)
    fixed = affine and (name in primitives.SUMS or held_still)
    if plain and name in primitives.ELEMENTWISE:
        kind, affine = Elementwise, affine or name in primitives.PIECEWISE_LINEAR
        addends = eqn.inputs[: {"add": 2, "add_any": 2, "sub": 1, "copy": 1}.get(name, 0)]
        node = node.replace(added=tuple(s for s in addends if eqn.inputs.count(s) == 1))
    elif affine or (real and name in primitives.EXTREMES):
        kind, affine = Linear, True
    elif plain and name == "dot_general":
        kind = Bilinear
    else:
        kind = Cholesky if real and name == "cholesky" else Opaque
    return node.replace(kind=kind, nonlinear=not affine, fixed=fixed, selects=name == "select_n")


def _has_kind(program: Program, node: Node, kind: type) -> bool:
    return all(program.has_kind(var, kind) for var in (*node.inputs, *node.outputs))


def _classify_nested(program: Program, node: Node, moving: list[bool], held_still: bool) -> Node:
    """Classify a `scan` or a `cond`, with a plan for each of its bodies."""
    eqn, bodies = node.eqn, list(node.eqn.subprograms())
    if eqn.name == "cond":
        kind, plans = Branches, [make_plan(body, moving[1:], gaps=True) for body in bodies]
    else:
        carried, flags = carried_inputs(program, eqn, bodies[0]), list(moving)
        body = _simplified(bodies[0])
        # A carry that starts as a constant moves once anything that moves has been put into it.
        while True:
            reached = body.descendants(itertools.compress(body.inputs, flags))
            grown = [
                flag or (result in reached and body.has_kind(result, jnp.inexact))
                for flag, result in zip(flags[carried], body.outputs, strict=False)
            ]
            if grown == flags[carried]:
                break
            flags[carried] = grown
        kind, plans = Loop, [make_plan(body, flags, gaps=True)]
    inner = [each for plan in plans for each in plan.nodes]
    if not any(each.nonlinear for each in inner):
        return node.replace(kind=Linear, nonlinear=False, fixed=held_still)
    two_sided = any(each.two_sided for each in inner)
    return node.replace(kind=kind, bodies=tuple(plans), two_sided=two_sided)


def _classify_custom(program: Program, node: Node) -> Node:
    """Read a custom derivative by tracing it. The call stays whole, to keep its stable form."""
    eqn = node.eqn
    if is_determinant(program, eqn, jnp.linalg.slogdet):
        return node.replace(kind=LogDeterminant, outputs=eqn.outputs[1:])
    types = program.types_of(eqn.inputs)
    positions = [i for i, var in enumerate(eqn.inputs) if var in node.inputs]
    if any(inner.name == CUSTOM_VJP for inner in eqn.all_eqns()):
        node = node.replace(reverse_only=True)
        try:
            rule = trace_rule(eqn.run, types, positions, reverse_only=True)
            trace_rule(rule, rule.types_of(rule.inputs), positions, reverse_only=True)
        except NO_DERIVATIVE as error:
            raise Unsupported from error  # A backward rule may loop, and have only forward mode.
    elif (rule := trace_rule(eqn.run, types, positions)).may_lack_forward_mode():
        raise Unsupported

    # A rule that gets its value by calling the function again applies to that value too.
    node = node.replace(two_sided=not calls_itself(rule, positions, node.reverse_only))
    moving = [*(rule.inputs[i] for i in positions), *rule.inputs[len(types) :]]
    # A function may return more than its value, for its own rule to use.
    read = node.replace(outputs=tuple(filter(set(program.used()).__contains__, node.outputs)))
    single = len(read.outputs) == 1 and _has_kind(program, read, jnp.floating)
    return read.replace(kind=Elementwise) if single and is_elementwise(rule, moving) else node


def is_elementwise(program: Program, sources: Sequence[Var]) -> bool:
    """Whether each entry of each output depends on `sources` only through the same entry."""
    reached = program.descendants(sources)
    shapes = {program.shape(var) for var in (*reached, *program.outputs)}
    for eqn in program.eqns:
        if reached.isdisjoint(eqn.outputs) or eqn.name in primitives.ELEMENTWISE:
            continue
        if eqn.name not in (CUSTOM_JVP, CUSTOM_VJP):
            return False
        (body,) = eqn.subprograms()
        pairs = zip(body.inputs, eqn.inputs, strict=True)
        if not is_elementwise(body, [inner for inner, outer in pairs if outer in reached]):
            return False
    return len(shapes) == 1


def _gaps(nodes: Sequence[Node], given: Collection[Var]) -> frozenset[Var]:
    gaps = set(given)
    for node in nodes:
        if node.eqn.name in ("dot_general", "conv_general_dilated"):
            continue
        fills = node.kind is Linear and not set(node.eqn.inputs) <= set(node.inputs)
        if fills or node.selects or node.bodies or not gaps.isdisjoint(node.inputs):
            gaps.update(node.outputs)
    return frozenset(gaps)
