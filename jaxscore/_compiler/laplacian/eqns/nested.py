"""Equations that run other functions: each body is swept like a function of its own."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ...program import varying_like
from ...rewrites.loops import carried_inputs
from ..jacobians.factored import Dense, Directions, Term
from ..nodes import Plan
from .base import Answer, Linear, Request, Sides, is_one_sided, same

# A Jacobian as it crosses the edge of a body: one table, or one for each pass.
Tables = tuple[Array, ...]


class Nested(Linear):
    """A node with bodies. Jacobians leave a body as tables."""

    def _operands(self) -> list[Array]:
        return [jnp.asarray(self.values[var]) for var in self.node.eqn.inputs]

    def _by_output(self, items: Sequence, default: object) -> list:
        """One item for each of the equation's outputs, from one for each of the node's."""
        given = dict(zip(self.node.outputs, items, strict=True))
        return [given.get(var, default) for var in self.node.eqn.outputs]

    def _by_operand(self, request: Request) -> list[Sides]:
        given = dict(zip(self.node.inputs, request.sides, strict=True))
        return [given.get(var, same(())) for var in self.node.eqn.inputs]

    def _tables(self, request: Request, pair: Sides, like: Array, directions: Directions) -> Tables:
        passes = 1 if is_one_sided(request.sides) and not self.node.two_sided else 2
        return self._varying(tuple(directions.table(side, like) for side in pair[:passes]))

    def _varying(self, tree: PyTree) -> PyTree:
        """Cast results to vary alike inside `shard_map`, as all turns and branches must."""
        operands = self._operands()
        return jax.tree.map(lambda array: varying_like(array, *operands), tree)

    def _answer(self, share: Array, tables: Sequence[Tables]) -> Answer:
        positions = map(self.node.eqn.outputs.index, self.node.outputs)
        return [share], [_as_sides(tables[position]) for position in positions]


def _as_sides(tables: Tables, shared: bool = False) -> Sides:
    jacobians = [(Term(Dense(rows, shared)),) for rows in tables] or [()]
    return jacobians[0], jacobians[-1]


class Branches(Nested):
    """A `cond` or a `switch`. Factored Jacobians go into the branch, and tables come out."""

    def visit(self, request: Request) -> Answer:
        index, *operands = self._operands()
        wanted, adjoints = (
            self._by_output(request.wanted, False),
            self._by_output(self.adjoints, None),
        )
        sides = []
        for pair, operand in zip(self._by_operand(request)[1:], operands, strict=True):
            explicit = functools.cache(
                lambda j, shape=operand.shape: request.directions.explicit(j, shape)
            )
            sides.append((explicit(pair[0]), explicit(pair[1])))

        def branch(plan: Plan) -> tuple[Array, list[Tables]]:
            directions, sweep = request.directions.nested(), self.sweep.inside(plan, operands)
            sweep.settle(adjoints)
            share, outputs = sweep.through(sides, directions, request.counted, wanted)
            tables = [
                self._tables(request, pair, result, directions) if flag else ()
                for pair, result, flag in zip(outputs, sweep.results, wanted, strict=True)
            ]
            return self._varying(share.astype(jnp.real(self.primals[0]).dtype)), tables

        branches = [functools.partial(branch, plan) for plan in self.node.bodies]
        return self._answer(*jax.lax.switch(index, branches))


class Loop(Nested):
    """A `scan` with a true recurrence, which carries the Jacobians beside its own values."""

    def evaluate(self) -> None:
        eqn, (plan,) = self.node.eqn, self.node.bodies
        (body,) = eqn.subprograms()
        self._carried = carried = carried_inputs(self.sweep.plan.program, eqn, body)
        self._scan = functools.partial(
            jax.lax.scan, length=eqn.params["length"], reverse=eqn.params["reverse"]
        )

        # The gradient in a zero that is added to a carry is that carry's adjoint at each turn.
        def run(primals: list[Array], zeros: list[Array | None]) -> tuple[list[Array], list[Array]]:
            given = dict(zip(self.node.inputs, primals, strict=True))
            operands = list(map(given.get, eqn.inputs, self._operands()))

            def advance(carry: list[Array], sliced: PyTree) -> PyTree:
                results = body(*operands[: carried.start], *carry, *sliced[0])
                pairs = zip(results, sliced[1], strict=False)
                return self._varying([a if z is None else a + z for a, z in pairs]), (
                    results[len(carry) :],
                    carry,
                )

            start = self._varying(operands[carried])
            finals, (stacked, seen) = self._scan(advance, start, (operands[carried.stop :], zeros))
            outputs = dict(zip(eqn.outputs, [*finals, *stacked], strict=True))
            return [outputs[var] for var in self.node.outputs], seen

        zeros = [
            jnp.zeros((eqn.params["length"], *start.shape), start.dtype)
            if var in plan.sources
            else None
            for start, var in zip(
                self._operands()[carried], plan.program.inputs[carried], strict=True
            )
        ]
        self.results, self._pull_back, self._seen = jax.vjp(
            run, self.primals, self._varying(zeros), has_aux=True
        )

    def pull_back(self, adjoints: list[Array]) -> Sequence[Array]:
        return self._pull_back(adjoints)[0]

    def settle(self, adjoints: list[Array]) -> Sequence[Array]:
        self.adjoints, (cotangents, self._carry_adjoints) = adjoints, self._pull_back(adjoints)
        return cotangents

    def visit(self, request: Request) -> Answer:
        (plan,), carried, operands = self.node.bodies, self._carried, self._operands()
        outer, count = request.directions, carried.stop - carried.start
        wanted, needed = self._wanted(request)
        sides = self._by_operand(request)
        shared = [all(term.shared for term in (*pair[0], *pair[1])) for pair in sides]
        tables = [
            self._tables(request, pair, operand, outer) if var in needed else ()
            for pair, operand, var in zip(sides, operands, plan.program.inputs, strict=True)
        ]

        def advance(carry: list[Tables], sliced: PyTree) -> PyTree:
            values, adjoints, of_slices = sliced
            directions = outer.nested(self.node.eqn.params["length"])
            sweep = self.sweep.inside(plan, [*operands[: carried.start], *values])
            sweep.settle(adjoints)
            given = [
                *map(_as_sides, tables[: carried.start], shared),
                *map(_as_sides, carry),
                *map(_as_sides, of_slices, shared[carried.stop :]),
            ]
            share, outputs = sweep.through(given, directions, request.counted, wanted)
            results = [
                self._tables(request, pair, result, directions) if flag else ()
                for pair, result, flag in zip(outputs, sweep.results, wanted, strict=True)
            ]
            return results[:count], (share, results[count:])

        def turns_first(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda rows: jnp.swapaxes(rows, 0, 1), tree)

        values = [*self._seen, *operands[carried.stop :]]
        adjoints = [*self._carry_adjoints, *self._by_output(self.adjoints, None)[count:]]
        sliced = values, adjoints, turns_first(tables[carried.stop :])
        finals, (shares, stacked) = self._scan(advance, tables[carried], sliced)
        return self._answer(shares, [*finals, *turns_first(stacked)])

    def _wanted(self, request: Request) -> tuple[list[bool], set[int]]:
        """Which results need a Jacobian, and which inputs. A running total often needs none."""
        (plan,), wanted = self.node.bodies, self._by_output(request.wanted, False)
        carries, active = plan.program.inputs[self._carried], plan.active
        while True:
            variables = list(itertools.compress(plan.program.outputs, wanted))
            needed = (
                plan.needed(plan.nonlinear if request.counted else (), wanted=variables) & active
            )
            needed.update(itertools.compress(carries, wanted))
            grown = [var in needed for var in carries]
            if grown == wanted[: len(carries)]:
                return wanted, needed
            wanted[: len(carries)] = grown
