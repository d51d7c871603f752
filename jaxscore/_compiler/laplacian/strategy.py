"""Choose the directions along which each nonlinear equation's share of the Laplacian is taken.

The shares are independent, so each may use any directions that give its own sum correctly:

- the coordinates of x, with factored Jacobians. This is tried first.
- colours. If no entry of an equation depends on two coordinates of one colour, they can all move
  at once. A stack of convolutions then needs as many rows as its receptive field.
- hubs. A few values that depend on much of x, such as a mean, would give every coordinate its own
  colour. They are held still for the colours, and make up the difference with one row each.
"""

import functools
import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._core.types import Point, Scalar
from ..blocks import for_each_block, map_in_blocks
from ..footprint import footprint, working_size
from ..program import Program, Var, varying_like
from .bottlenecks import find_bottlenecks
from .eqns.base import Sides, same
from .jacobians.factored import (
    Dense,
    Directions,
    Jacobian,
    Selection,
    Term,
    TooLarge,
    product,
    total,
)
from .nodes import Node, Plan
from .sparsity.colouring import Colouring, find_colouring
from .sweep import Sweep, add_up

# The Jacobians that start a sweep, for all its rows or for a block of combinations of them.
Seeding = Callable[[Array | None], dict[Var, Sides]]
BlockSum = Callable[[Float[Array, "block *shape"], Float[Array, " block"] | None], Scalar]


def structured_derivatives(
    plan: Plan, x: Point, weights: Point | None
) -> tuple[Scalar, Point, Scalar]:
    """The value, the gradient and Σᵢ wᵢ ∂ᵢ²f."""
    sweep = _AtPoint(plan, x)
    laplacian = _by_coordinates(sweep, plan.nonlinear, weights, may_colour=True)
    return sweep.results[0], sweep.grad, laplacian.astype(x.dtype)


def structured_jacobians(
    plan: Plan, *operands: Array
) -> list[Float[Array, "source result"] | None]:
    """Each result's Jacobian in the plan's one source, or None where that is zero.

    A matrix that multiplies the source is read as it stands, not multiplied by the identity.
    """
    sweep = Sweep(plan, operands)
    if plan.nonlinear:  # Only such nodes read their adjoints.
        sweep.settle([None] * len(sweep.results))
    x = sweep.values[plan.sources[0]]
    seeds = [_identity(x) if var in plan.sources else same(()) for var in plan.program.inputs]
    directions = Directions(x.size, None)
    _, found = sweep.through(seeds, directions, False, [True] * len(sweep.results))
    return [
        directions.table(jacobian, result).reshape(x.size, -1) if jacobian else None
        for (jacobian, _), result in zip(found, sweep.results, strict=True)
    ]


def _identity(x: Point) -> Sides:
    index = jnp.arange(x.size).reshape(x.shape)
    return same((Term(Selection(index, True, distinct=True, in_order=True)),))


class _AtPoint(Sweep):
    """The sweep of a scalar function of x."""

    def __init__(self, plan: Plan, x: Point):
        super().__init__(plan, [x])
        self.x, (self.point,) = x, plan.sources
        adjoints = self.settle([jnp.ones_like(self.results[0])])
        self.grad, self._adjoints = adjoints.get(self.point, jnp.zeros_like(x)), adjoints

    def take_gradient_from(self, jacobians: dict[Var, Sides]) -> None:
        """Read ∇f off the Jacobians of bottlenecks, where the Laplacian has written those out.

        The reverse pass through the products and solves before them is then never run.
        """
        x, parts, spared = self.x, [], set()
        for var, before in find_bottlenecks(self.plan):
            inner, outer = jacobians.get(var, ((), ()))
            if inner and inner is outer and all(map(_is_written_out, inner)):
                table = Directions(x.size, None).table(inner, self.values[var])
                part = jnp.sum(table * self._adjoints[var], range(1, table.ndim))
                parts.append(part.reshape(x.shape).astype(x.dtype))
                spared |= before
        if not parts:
            return
        for node, cotangents in self.settled.items():
            if self.point in node.inputs and node not in spared:
                parts.append(cotangents[node.inputs.index(self.point)])
        self.grad = total(parts)


def _is_written_out(term: Term) -> bool:
    return isinstance(term.basis, Dense) and term.basis.span is None


def _allowance() -> int:
    """How many entries one point's tables may have before directions are taken in blocks."""
    return 4 * working_size()


def _by_coordinates(
    sweep: _AtPoint, counted: set[Node], weights: Point | None, may_colour: bool
) -> Scalar:
    """The shares of the `counted` nodes along the coordinates, or by colours if that pays."""
    x, done = sweep.x, {}
    flat_weights = None if weights is None else weights.reshape(-1)

    @functools.cache
    def colouring() -> Colouring | None:
        return find_colouring(sweep.plan, counted.difference(done)) if may_colour else None

    def on_waste() -> None:
        if colouring() is not None:
            raise TooLarge  # The remaining equations are cheaper by colours.

    seeds = {sweep.point: _identity(x)}
    directions = Directions(x.size, flat_weights, _allowance(), on_waste, weights is None)
    try:
        for node, share in sweep.shares(counted, seeds, directions):
            done[node] = share
        sweep.take_gradient_from(seeds)
        return add_up(done.items())
    except TooLarge:
        found = colouring()

    if found is None:

        def of_block(rows: Array, block_weights: Array | None) -> Scalar:
            seeds = {sweep.point: same((Term(Dense(rows, shared=True)),))}
            return add_up(sweep.shares(counted, seeds, Directions(len(rows), block_weights)))

        entries = sweep.entries_per_direction(counted, ())
        return _sum_over_directions(of_block, sweep.grad, flat_weights, entries)

    laplacian = add_up(done.items()) + _by_colours(sweep, found, weights)
    if found.hubs:
        laplacian += _by_hubs(sweep, found, weights)
    rest = counted.difference(done, found.nodes)
    return laplacian + _by_coordinates(sweep, rest, weights, False) if rest else laplacian


def _by_colours(sweep: _AtPoint, found: Colouring, weights: Point | None) -> Scalar:
    colours = jnp.asarray(found.colours)

    def seeds(block: Array | None) -> dict[Var, Sides]:
        basis = Selection(colours, True) if block is None else Dense(block[:, colours], True)
        plain = (Term(basis),)
        # Coordinates of one colour differ in weight, so one of the two sides carries it.
        weighted = plain if weights is None else (Term(basis, weights, fixed=False),)
        return {**dict.fromkeys(found.hubs, same(())), sweep.point: (weighted, plain)}

    return _sum_over_rows(sweep, found.nodes, seeds, found.count)


def _by_hubs(sweep: _AtPoint, found: Colouring, weights: Point | None) -> Scalar:
    """The part of the Laplacian that the colours miss, because they hold the hubs still.

    Let L be a Jacobian with the hubs held still, U its Jacobian in the hubs, and G the hubs'
    gradients. The whole Jacobian is L + GᵀU. For a symmetric form H and Γ = GWGᵀ, the sum over
    coordinates exceeds the colours' by Σₖ H[Uₖ, 2 (GWL)ₖ + (ΓU)ₖ].
    """
    likes = [sweep.values[var] for var in found.hubs]
    ends = np.cumsum([like.size for like in likes])
    count, dtype = int(ends[-1]), sweep.x.dtype

    def each_hub(array: Float[Array, "*rows hubs"]) -> dict[Var, Array]:
        parts = zip(found.hubs, jnp.split(array, ends[:-1], -1), likes, strict=True)
        return {s: a.reshape(*a.shape[:-1], *like.shape).astype(like.dtype) for s, a, like in parts}

    def gradient(number: Array) -> Point:
        return sweep.pull_back(each_hub(jax.nn.one_hot(number, count, dtype=dtype)))[sweep.point]

    entries = sweep.entries_per_direction(
        {node for node in sweep.plan.nodes if not set(found.hubs).isdisjoint(node.outputs)}, ()
    )
    grads = map_in_blocks(gradient, count, entries, sweep.grad)
    weighted = product(grads, weights)
    gram = weighted.reshape(count, -1) @ grads.reshape(count, -1).T

    def seeds(block: Array | None) -> dict[Var, Sides]:
        def pick(rows: Array) -> Array:
            return rows if block is None else jnp.tensordot(block, rows, 1)

        def table(rows: Array, shared: bool) -> Jacobian:
            return (Term(Dense(rows, shared)),)

        units = each_hub(jnp.eye(count, dtype=dtype) if block is None else block)
        grams = each_hub(pick(gram))
        of_hubs = {s: (table(units[s], True), table(grams[s], False)) for s in found.hubs}
        of_point = table(2 * pick(weighted), False) if found.mixed else ()
        return {**of_hubs, sweep.point: ((), of_point)}

    return _sum_over_rows(sweep, found.after_hubs, seeds, count)


def _sum_over_rows(
    sweep: _AtPoint, counted: Collection[Node], seeds: Seeding, count: int
) -> Scalar:
    """The shares along `count` rows: all at once, `seeds(None)`, or in blocks of unit vectors."""

    def of_rows(block: Array | None, allowance: float) -> Scalar:
        directions = Directions(count if block is None else len(block), None, allowance)
        return add_up(sweep.shares(counted, seeds(block), directions))

    try:
        return of_rows(None, _allowance())
    except TooLarge:
        like = jnp.broadcast_to(jax.lax.stop_gradient(jnp.sum(sweep.grad)), (count,))
        entries = sweep.entries_per_direction(counted, seeds(None))
        return _sum_over_directions(lambda block, _: of_rows(block, math.inf), like, None, entries)


def _sum_over_directions(
    of_block: BlockSum, like: Point, weights: Float[Array, " size"] | None, entries_each: float
) -> Scalar:
    """Add up `of_block(unit vectors, their weights)`, which must vanish for zero vectors.

    `like` is shaped like x, and depends on all that the sum does: the gradient, say.
    """

    def of_numbers(index: Array) -> Scalar:
        rows = jax.nn.one_hot(index, like.size, dtype=like.dtype).reshape(-1, *like.shape)
        return of_block(rows, None if weights is None else weights.at[index].get(mode="clip"))

    return jnp.sum(for_each_block(of_numbers, like.size, max(entries_each, like.size), like))


def weighted_trace(
    linear: Callable[[Point], Point], like: Point, weights: Point | None, source: Program
) -> Scalar:
    """Σᵢ wᵢ Mᵢᵢ for a linear map M that costs about as much as the program `source`."""

    def of_block(rows: Array, block_weights: Array | None) -> Scalar:
        images = jax.vmap(linear)(varying_like(rows, like))
        # Selecting, where a product would let an infinite entry off the diagonal spoil the sum.
        diagonal = jnp.where(rows != 0, images, 0).reshape(len(rows), -1).sum(1)
        return jnp.sum(diagonal if block_weights is None else diagonal * block_weights)

    entries = 2 * footprint(source, source.varying)
    return _sum_over_directions(
        of_block, like, None if weights is None else weights.ravel(), entries
    )
