"""Tempered sequential Monte Carlo, from the reference law to the model.

Warm-up chains find the modes, and the reference is fitted to them. A pilot run then chooses the
temperatures and tunes the moves. The runs that count adapt nothing, so each is unbiased for Z.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.special
from tqdm import tqdm

from .._checks.modes.groups import bimodal_columns
from .._compiler.compile_cache import compile_for
from .._core.parameters import with_floats_in
from .._core.precision import full_precision, using_x64
from .._core.types import Numbers, Vector
from .._domains.charts import Table
from .diagnostics import NO_MASS, check_convergence, check_movement, check_reach
from .joint import Slides, find_slides, needs_exchanges
from .layout import ChartedPart
from .moves import METROPOLIS_STEPS, Particles, Proposals, Tuning, first_tuning, retuned, smc_step
from .reference import fitted_reference, groups_of, wide_reference
from .sweeps import find_colours
from .target import Target
from .weights import Answer, pooled, resample

_PARTICLES = 512
_EVEN = np.full(_PARTICLES, 1 / _PARTICLES)
_TRIAL_RUNS, _RUNS, _MOST_RUNS = 8, 16, 64
# The share of the effective particles that each of the pilot's steps keeps.
_KEPT = 0.9
_MOST_PILOT_STEPS = 200
# The default effort aims at this standard error, unless that takes more temperatures than this.
_AIM, _MOST_STEPS = 0.018, 144
_COOLING_STEPS, _SETTLING_STEPS, _LAST_MOVES = 24, 12, 10
_ROUNDS = 3
_WIDE_SHARE, _RARE = 0.03, 0.005


class Stage(NamedTuple):
    """An inverse temperature, and the moves that are made at it."""

    beta: float
    tuning: Tuning
    may_jump: bool = False
    may_reflect: bool = False


class Annealer:
    """Call `warm_up`, then `pilot`, and then `normalize` or `draw`.

    The first two return the rows of non-zero density that they ended at, for the checks.
    """

    def __init__(self, target: Target, rng: np.random.Generator, bar: tqdm):
        # It is slow to import, and under a trace the arrays that it makes would be tracers.
        importlib.import_module("blackjax")
        self._target, self._rng, self._bar = target, rng, bar
        self._compiled: dict[tuple[int, ...], Callable[..., Particles]] = {}
        self._chains, num_groups = self._balanced_guide()
        self._mover = target.in_float32(self._chains)
        with using_x64(self._mover.dtype == np.float64):
            self._colours = find_colours(self._mover)
        self._reference = wide_reference(target, target.guide, num_groups)
        self._bimodal = bimodal_columns(target.guide[:, : target.smooth * (not target.walks)])
        self._stages: list[Stage] = []
        self._walk_tuning: Tuning | None = None
        self._slides: Slides | None = None
        self._exchanges: list[ChartedPart] = []

    def warm_up(self) -> Table:
        """Run chains from the guide and from far around it, and fit the reference to them."""
        target, ones = self._target, np.ones(_SETTLING_STEPS)
        if target.walks:  # Only the guide is known to lie in a user's domain.
            self._walk_tuning = self._run_chains(self._chains, 0 * ones)[1]
            return self._chains
        values = target.values(wide := self._from_reference()).known
        values = values[values > -math.inf]
        spread = np.subtract(*np.quantile(values, [0.75, 0.25])) if len(values) else 0
        cooling = np.append(np.geomspace(0.5 / max(spread, 5), 1, _COOLING_STEPS), ones)
        starts = (self._chains, np.tile(ones, 2)), (wide, cooling)
        chains = np.concatenate([self._explore(*start) for start in starts])
        if not len(table := self._sound(chains)):
            return table
        self._exchanges = [part for part in target.sites if needs_exchanges(target, part, table)]
        # A flow is fitted anew to the rows that it has led to.
        for _ in range(_ROUNDS):
            if not (slides := find_slides(target, table)):
                break
            self._slides = slides
            chains = np.concatenate([self._explore(c[:, -1], ones) for c in np.split(chains, 2)])
            table = self._sound(chains)
        for attempt in range(_ROUNDS + 1):
            self._reference = fitted_reference(target, table, _WIDE_SHARE)
            if attempt == _ROUNDS or not len(missed := self._missed(table)):
                break
            more = self._explore(self._rng.choice(missed, _PARTICLES), np.tile(ones, 3))
            table = np.concatenate([table, *more[: _PARTICLES // 4]])
        self._chains, self._bimodal = table, bimodal_columns(table[:, : target.smooth])
        return table

    def pilot(self) -> Table:
        """Anneal once, choosing each temperature and its moves on the way."""
        states, tuning = self._run_chains(self._start(), np.zeros(3), self._walk_tuning)
        state, beta = states[-1], 0.0
        while True:
            left = _MOST_PILOT_STEPS - len(self._stages)
            to = _next_beta(state, beta) if beta < 1 else 1
            # A path that will not end is hurried, and the runs' errors then show it.
            to = max(to, beta ** (1 - 1 / max(left, 1)) if beta else 0)
            stage = Stage(beta, tuning, may_jump=not self._target.walks, may_reflect=True)
            state = self._step(stage, state.table, state.weights, to)
            if not state.log_increment > -math.inf:
                return self._chains[:0]
            tuning, rates = retuned(self._target, tuning, state), state.acceptance
            jumps, reflects = (bool(r.mean() > _RARE) for r in (rates.jumps, rates.reflections))
            self._stages.append(stage._replace(may_jump=jumps, may_reflect=reflects))
            if beta == 1:
                return np.asarray(state.table, float)
            beta = to

    def normalize(self, effort: float, runs: int = _RUNS, count: int = 1000) -> Answer:
        """Trial runs set the number of temperatures, and then show whether it was enough."""
        planned = len(self._stages) - 1
        trial_steps = max(1, round(planned * min(effort, 1)))
        self._expect(_TRIAL_RUNS * trial_steps)
        trial = pooled([self._run(trial_steps)[0] for _ in range(_TRIAL_RUNS)])
        # The variance falls as 1 over the number of temperatures.
        wanted = trial_steps * (trial.stderr / _AIM) ** 2 * _TRIAL_RUNS / _RUNS
        steps = math.ceil(effort * max(min(wanted, _MOST_STEPS), 3 * planned))
        self._expect(runs * steps)
        logs, tables, weights = zip(*(self._run(steps) for _ in range(runs)), strict=True)
        log_z, table = pooled(logs), np.concatenate(tables)
        if log_z.value == -math.inf:
            return Answer(table, log_z, [NO_MASS])
        findings = list(check_convergence(trial, log_z, trial_steps, steps))
        findings = list(check_movement(self._target, np.stack(tables))) or findings
        if not (findings or self._target.walks):
            findings += check_reach(self._target, self._reference, self._chains, table)
        shares = scipy.special.softmax(logs)[:, None] * np.array(weights)
        return Answer(table[resample(self._rng, shares.ravel(), count)], log_z, findings)

    def draw(self, count: int) -> Answer:
        batches = math.ceil(count / _PARTICLES)
        answer = self.normalize(0.5, int(np.clip(batches, _RUNS, _MOST_RUNS)), count)
        table = np.resize(answer.particles, (batches, _PARTICLES, self._target.size))
        self._expect(batches * _LAST_MOVES)
        for batch in table:
            # Resampling left copies, which these moves part.
            for _ in range(_LAST_MOVES):
                batch[:] = self._step(self._stages[-1], batch).table
        return answer._replace(particles=np.concatenate(table)[:count])

    def _expect(self, steps: int) -> None:
        self._bar.total = self._bar.n + steps

    def _step(
        self, stage: Stage, table: Numbers, weights: Numbers = _EVEN, to: float = 0
    ) -> Particles:
        """`smc_step`, whose weights are for the inverse temperature `to` if that is higher."""
        target, betas = self._mover, np.array([stage.beta, max(to, stage.beta)], float)
        draws, (columns, centres) = (
            self._from_reference() if stage.may_jump else table,
            self._bimodal,
        )
        count = np.array(stage.may_reflect * min(len(columns), METROPOLIS_STEPS), np.int32)
        proposals = Proposals(
            np.array(stage.may_jump), draws, count, columns, centres, self._slides
        )
        # Splitting a key in JAX would cost more than a small model's step.
        key_data = self._rng.integers(2**32, size=2, dtype=np.uint32)
        tuning = jax.tree.map(np.asarray, stage.tuning)
        with np.errstate(over="ignore"):
            given = key_data, table, weights, betas, self._reference, tuning, proposals
            given = with_floats_in(target.dtype, given)
        self._bar.update()
        with using_x64(target.dtype == np.float64):
            size = len(self._reference.means), len(columns), len(self._exchanges), not self._slides
            if size not in self._compiled:
                with full_precision():
                    step = functools.partial(smc_step, target, self._colours, self._exchanges)
                    self._compiled[size] = compile_for(step, *given)
            return jax.tree.map(np.asarray, self._compiled[size](*given))

    def _from_reference(self) -> Table:
        uniforms = self._rng.random((_PARTICLES, 2 + self._target.size))
        return self._reference.draw(self._target, uniforms)

    def _start(self) -> Table:
        """Draws from the reference. On a user's domain only a walk can make them."""
        if self._walk_tuning is None:
            return self._from_reference()
        table = self._chains
        for _ in range(_SETTLING_STEPS):
            table = np.asarray(self._step(Stage(0, self._walk_tuning), table).table)
        return table

    def _balanced_guide(self) -> tuple[Table, int]:
        """Guide rows of non-zero density, with as many from a rare group as from a common one."""
        guide = self._target.guide
        if (is_alive := self._target.values(guide).known > -math.inf).any():
            guide = guide[is_alive]
        groups = groups_of(self._target, guide)
        each = math.ceil(_PARTICLES / len(groups))
        rows = np.stack([np.resize(self._rng.permutation(group), each) for group in groups], 1)
        return guide[rows.ravel()[:_PARTICLES]], len(groups)

    def _explore(self, table: Table, betas: Vector) -> np.ndarray:
        """Three late rows of the chain from each row."""
        states, _ = self._run_chains(table, betas)
        return np.stack([state.table for state in states[-7::3]], 1).astype(float)

    def _sound(self, chains: np.ndarray) -> Table:
        """Some chains stick in pits of no mass. A wide mode may be lower than a narrow one."""
        # A chain's rows stay together, or they would predict each other when covariances shrink.
        values = self._target.values(table := np.concatenate(self._rng.permutation(chains))).known
        if not (is_alive := values > -math.inf).any():
            return table[:0]
        return table[values >= np.quantile(values[is_alive], 0.75) - 15 - 3 * self._target.size]

    def _missed(self, chains: Table) -> Table:
        """The guide rows where p/r is far above that of the chains, as in a mode that has none."""
        target, logs = self._target, functools.partial(self._reference.logs, self._target)
        gaps, own = (target.values(rows).known - logs(rows) for rows in (target.guide, chains))
        middle, high = np.quantile(own, [0.5, 0.99], method="lower")
        return target.guide[gaps > 2 * high - middle + 3]

    def _run_chains(
        self, table: Table, betas: Vector, tuning: Tuning | None = None
    ) -> tuple[list[Particles], Tuning]:
        """Adaptive moves with no resampling and no jumps, so that no mode is lost."""
        states, tuning = [], tuning or first_tuning(self._target, table)
        for beta in betas:
            states.append(self._step(Stage(beta, tuning), states[-1].table if states else table))
            tuning = retuned(self._target, tuning, states[-1])
        return states, tuning

    def _run(self, steps: int) -> tuple[float, Table, Vector]:
        """One estimate of log Z, and its weighted particles, along the pilot's path in `steps`."""
        stages, places = self._stages, np.linspace(0, len(self._stages) - 1, steps + 1)
        betas = np.interp(places, np.arange(len(stages)), [stage.beta for stage in stages])
        table, weights, total = self._start(), _EVEN, 0.0
        for place, beta, to in zip(places, betas, betas[1:], strict=False):
            state = self._step(stages[math.ceil(place)]._replace(beta=beta), table, weights, to)
            if not state.log_increment > -math.inf:
                return -math.inf, table, _EVEN
            table, weights = np.asarray(state.table), np.asarray(state.weights)
            total += float(state.log_increment)
        return total, table.astype(float), weights.astype(float)


def _next_beta(state: Particles, beta: float) -> float:
    """The furthest temperature whose weights keep the share `_KEPT` of the living particles."""
    alive = np.isfinite(state.log_ratios) & (state.weights > 0)
    if not alive.any():
        return min(1, 2 * beta + 1e-6)
    logs, weights = (np.asarray(each, float)[alive] for each in (state.log_ratios, state.weights))
    deltas = (1 - beta) * np.geomspace(1, 1e-15, 256)
    gains = np.exp(np.outer(deltas, logs - logs.max()))
    is_gentle = (gains @ weights) ** 2 >= _KEPT * (gains**2 @ weights) * weights.sum()
    place = np.argmax(is_gentle) if is_gentle.any() else -1
    return 1.0 if place == 0 else beta + float(deltas[place])
