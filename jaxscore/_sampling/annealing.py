"""Tempered sequential Monte Carlo, from the reference law to the model.

Scouts find the modes, and the reference is fitted to them. A pilot run then chooses the
temperatures and tunes the moves. The runs that count adapt nothing, so each is unbiased for Z.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.special
from jaxtyping import Array, PyTree
from tqdm import tqdm

from .._compiler.compile_cache import compile_for
from .._core.parameters import with_floats_in
from .._core.precision import full_precision, using_x64
from .._core.types import Vector
from .._domains.charts import Table
from .doubts import Estimate, no_mass, pooled, warn_if_moving, warn_if_unreached
from .groups import mirrors_of
from .moves import MOST_FLIPS, Leeway, Swarm, Tuning, first_tuning, retuned, smc_step
from .reference import Reference, fitted_reference, groups_of, wide_reference
from .small import pick
from .sweeps import Blocks, find_blocks
from .tails import check_tails
from .target import Target

PARTICLES = 512
_TRIAL_RUNS, _RUNS, _MOST_RUNS = 8, 16, 64
# The share of the effective particles that each of the pilot's steps keeps.
_KEPT = 0.9
_MOST_PILOT_STEPS = 200
# The default effort aims at this standard error, unless that takes more temperatures than this.
_AIM, _MOST_STEPS = 0.018, 144
_COOLING_STEPS, _SETTLING_STEPS, _LAST_MOVES = 24, 12, 10
_WIDE_SHARE, _RARE = 0.03, 0.005


class Stage(NamedTuple):
    beta: float
    tuning: Tuning
    may_jump: bool = False
    may_flip: bool = False


class Annealer:
    """Making one runs the scouts and the pilot."""

    def __init__(self, target: Target, rng: np.random.Generator, bar: tqdm):
        self._target, self._rng, self._bar = target, rng, bar
        self._compiled: dict[tuple[int, int], Callable[..., Swarm]] = {}
        self._weights = np.full(PARTICLES, 1 / PARTICLES)
        self._starts, num_groups = self._balanced_guide()
        self._mover = target.narrowed(self._starts)
        with using_x64(self._mover.dtype == np.float64):
            self._blocks = find_blocks(self._mover)
        self._reference: Reference = wide_reference(target, target.guide, num_groups)
        self._mirrors = mirrors_of(target.guide[:, : target.smooth * (not target.own)])
        self._scouts = None
        if target.own:
            self._warm_up = self._tuned_for_the_reference()
        else:
            self._scouts = scouts = self._scout()
            self._reference = fitted_reference(target, scouts, _WIDE_SHARE)
            self._mirrors = mirrors_of(scouts[:, : target.smooth])
        self._stages = self._pilot()

    def estimate(self, effort: float, runs: int = _RUNS) -> tuple[Estimate, Table, Vector]:
        """log Z, and weighted particles. Trial runs set the work, and show if it was enough."""
        planned = len(self._stages) - 1
        trial_steps = max(1, round(planned * min(effort, 1)))
        self._expect(_TRIAL_RUNS * trial_steps)
        trial = pooled([self._run(trial_steps)[0] for _ in range(_TRIAL_RUNS)])
        # The variance falls as 1 over the number of temperatures.
        wanted = trial_steps * (trial.stderr / _AIM) ** 2 * _TRIAL_RUNS / _RUNS
        steps = math.ceil(effort * max(min(wanted, _MOST_STEPS), 3 * planned))
        self._expect(runs * steps)
        logs, tables, weights = zip(*(self._run(steps) for _ in range(runs)), strict=True)
        found = pooled(logs)
        if found.value == -math.inf:
            raise no_mass()
        table = np.concatenate(tables)
        if not warn_if_moving(trial, found, trial_steps, steps) and self._scouts is not None:
            warn_if_unreached(self._target, self._reference, self._scouts, table)
        shares = scipy.special.softmax(logs)[:, None] * np.array(weights)
        return found, table, shares.ravel()

    def draws(self, count: int) -> Table:
        runs = int(np.clip(math.ceil(count / PARTICLES), _RUNS, _MOST_RUNS))
        _, table, weights = self.estimate(0.5, runs)
        batches = math.ceil(count / PARTICLES)
        table = np.resize(
            table[pick(self._rng, weights, count)], (batches, PARTICLES, table.shape[1])
        )
        self._expect(batches * _LAST_MOVES)
        for batch in table:
            # Resampling left copies, which these moves part.
            for _ in range(_LAST_MOVES):
                batch[:] = self._step(batch, self._weights, self._stages[-1]).table
        return table.reshape(-1, table.shape[-1])[:count]

    def _expect(self, steps: int) -> None:
        self._bar.total = self._bar.n + steps

    def _step(self, table: Table, weights: Vector, stage: Stage, to: float = 0) -> Swarm:
        target, betas = self._mover, np.array([stage.beta, max(to, stage.beta)], float)
        proposals = self._from_reference() if stage.may_jump else table
        columns, mirrors = self._mirrors
        flips = np.array(stage.may_flip * min(len(columns), MOST_FLIPS), np.int32)
        leeway = Leeway(np.array(stage.may_jump), proposals, flips, columns, mirrors)
        tuning = jax.tree.map(np.asarray, stage.tuning)
        given = table, weights, betas, self._reference, tuning, leeway
        with np.errstate(over="ignore"):
            arguments = random_key(self._rng), *with_floats_in(target.dtype, given)
        self._bar.update()
        with using_x64(target.dtype == np.float64):
            if (size := (len(self._reference.means), len(columns))) not in self._compiled:
                with full_precision():
                    step = functools.partial(_step_from_bits, target, self._blocks)
                    self._compiled[size] = compile_for(step, *arguments)
            return Swarm(*map(np.asarray, self._compiled[size](*arguments)))

    def _from_reference(self) -> Table:
        uniforms = self._rng.random((PARTICLES, 2 + self._target.size))
        return self._reference.draw(self._target, uniforms)

    def _start(self) -> Table:
        """Draws from the reference. On a user's domain only a walk can make them."""
        if not self._target.own:
            return self._from_reference()
        table = self._starts
        for _ in range(_SETTLING_STEPS):
            table = np.asarray(self._step(table, self._weights, self._warm_up).table)
        return table

    def _balanced_guide(self) -> tuple[Table, int]:
        """Guide rows of non-zero density, with as many from a rare group as from a common one."""
        guide = self._target.guide
        if (is_alive := self._target.values(guide).known > -math.inf).any():
            guide = guide[is_alive]
        groups = groups_of(self._target, guide)
        each = math.ceil(PARTICLES / len(groups))
        rows = np.stack([np.resize(self._rng.permutation(group), each) for group in groups], 1)
        return guide[rows.ravel()[:PARTICLES]], len(groups)

    def _chains(self, table: Table, tuning: Tuning, betas: Vector) -> tuple[list[Swarm], Tuning]:
        """Moves with no resampling and no jumps, so that no mode is lost."""
        swarms = []
        for beta in betas:
            swarms.append(self._step(table, self._weights, Stage(beta, tuning)))
            table, tuning = np.asarray(swarms[-1].table), retuned(self._target, tuning, swarms[-1])
        return swarms, tuning

    def _tuned_for_the_reference(self) -> Stage:
        tuning = first_tuning(self._target, self._starts)
        return Stage(0, self._chains(self._starts, tuning, np.zeros(_SETTLING_STEPS))[1])

    def _scout(self) -> Table:
        """Rows from each mode that is reached from the guide, or by cooling from far around it."""
        target, wide, ones = self._target, self._from_reference(), np.ones(_SETTLING_STEPS)
        values = target.values(wide).known
        values = values[values > -math.inf]
        spread = np.subtract(*np.quantile(values, [0.75, 0.25])) if len(values) else 0
        betas = np.append(np.geomspace(0.5 / max(spread, 5), 1, _COOLING_STEPS), ones)
        found = []
        for table, path in (self._starts, np.tile(ones, 2)), (wide, betas):
            swarms, _ = self._chains(table, first_tuning(target, table), path)
            found.append(np.stack([swarm.table for swarm in swarms[-7::3]], 1))
        # A chain's rows stay together, or they would predict each other when covariances shrink.
        table = self._rng.permutation(np.concatenate(found)).reshape(-1, target.size).astype(float)
        values = target.values(table).known
        if not (is_alive := values > -math.inf).any():
            raise no_mass()
        # Some scouts stick in pits of no mass. A wide mode may be lower than a narrow one.
        table = table[values >= np.quantile(values[is_alive], 0.75) - 15 - 3 * target.size]
        check_tails(target, table)
        return table

    def _pilot(self) -> list[Stage]:
        table, may_jump = self._start(), not self._target.own
        tuning = first_tuning(self._target, table) if may_jump else self._warm_up.tuning
        swarms, tuning = self._chains(table, tuning, np.zeros(3))
        swarm, stages, beta = swarms[-1], [], 0.0
        while True:
            left = _MOST_PILOT_STEPS - len(stages)
            to = _next_beta(swarm, beta) if beta < 1 else 1
            # A path that will not end is hurried, and the runs' errors then show it.
            to = max(to, beta ** (1 - 1 / max(left, 1)) if beta else 0)
            stage = Stage(beta, tuning, may_jump, may_flip=True)
            swarm = self._step(np.asarray(swarm.table), np.asarray(swarm.weights), stage, to)
            if not swarm.log_increment > -math.inf:
                raise no_mass()
            tuning = retuned(self._target, tuning, swarm)
            jumps, flips = (bool(rate.mean() > _RARE) for rate in (swarm.jumped, swarm.flipped))
            stages.append(stage._replace(may_jump=jumps, may_flip=flips))
            if beta == 1:
                check_tails(self._target, np.asarray(swarm.table, float))
                return stages
            beta = to

    def _run(self, steps: int) -> tuple[float, Table, Vector]:
        """One estimate of log Z, along the pilot's path cut into `steps`."""
        stages, places = self._stages, np.linspace(0, len(self._stages) - 1, steps + 1)
        betas = np.interp(places, np.arange(len(stages)), [stage.beta for stage in stages])
        table, weights, total = self._start(), self._weights, 0.0
        for place, beta, to in zip(places, betas, betas[1:], strict=False):
            swarm = self._step(table, weights, stages[math.ceil(place)]._replace(beta=beta), to)
            if not swarm.log_increment > -math.inf:
                return -math.inf, table, self._weights
            table, weights = np.asarray(swarm.table), np.asarray(swarm.weights)
            total += float(swarm.log_increment)
        return total, table.astype(float), weights.astype(float)


def _next_beta(swarm: Swarm, beta: float) -> float:
    """The furthest temperature whose weights keep the share `_KEPT` of the living particles."""
    alive = np.isfinite(swarm.gaps) & (swarm.weights > 0)
    if not alive.any():
        return min(1, 2 * beta + 1e-6)
    gaps, weights = np.asarray(swarm.gaps, float)[alive], np.asarray(swarm.weights, float)[alive]
    deltas = (1 - beta) * np.geomspace(1, 1e-15, 256)
    gains = np.exp(np.outer(deltas, gaps - gaps.max()))
    is_gentle = (gains @ weights) ** 2 >= _KEPT * (gains**2 @ weights) * weights.sum()
    place = np.argmax(is_gentle) if is_gentle.any() else -1
    return 1.0 if place == 0 else beta + float(deltas[place])


def random_key(rng: np.random.Generator) -> np.ndarray:
    """The bits of a key. Splitting one in JAX would cost more than a small model's step."""
    return rng.integers(2**32, size=2, dtype=np.uint32)


def _step_from_bits(target: Target, blocks: Blocks | None, bits: Array, *rest: PyTree) -> Swarm:
    return smc_step(target, blocks, jax.random.wrap_key_data(bits, impl="threefry2x32"), *rest)
