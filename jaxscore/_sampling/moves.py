"""One step of sequential Monte Carlo: resample, move at one temperature, and weigh for the next."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._checks.modes.groups import spreads
from .._core.types import Numbers, Scalar
from .._domains.charts import Table, WalkChart
from .covariance import Factor, covariance_factor
from .joint import Slides
from .layout import ChartedPart, Particle
from .reference import Reference
from .sweeps import MOST_ACCEPTED, Colours, sweep_colours, sweep_sites, tempered
from .target import Target

METROPOLIS_STEPS, _LEAPFROG_STEPS = 16, 8
# The acceptance rates that tuning aims at.
_FOR_HMC, _FOR_WALKS = 0.8, 0.35

_LogDensity = Callable[[Particle], Scalar]


class Tuning(NamedTuple):
    """`axes` are a square root of HMC's inverse mass matrix. `strides` scale the moves of counts,
    and `scales` the random walks on a user's domains."""

    step_size: float
    axes: Factor
    strides: Float[np.ndarray, " columns"]
    scales: Float[np.ndarray, " walks"]


class Proposals(NamedTuple):
    """The moves that pass between modes, which are made only while some of them are accepted.

    A particle may jump to its one of the `draws` from the reference. And `num_reflections` of the
    `columns` are each reflected in their one of the `centres`. `slides` are any along a flow.
    """

    may_jump: Numbers
    draws: Numbers
    num_reflections: Numbers
    columns: Numbers
    centres: Numbers
    slides: Slides | None


class Acceptance(NamedTuple):
    """Each particle's acceptance rate for each kind of move."""

    hmc: Numbers
    jumps: Numbers
    reflections: Numbers
    walks: Numbers


class Particles(NamedTuple):
    """The state after a step. `log_ratios` are log p − log r, and `slopes` HMC's last gradients."""

    table: Numbers
    weights: Numbers
    log_ratios: Numbers
    log_increment: Numbers
    acceptance: Acceptance
    slopes: Numbers


def smc_step(
    target: Target,
    colours: Colours | None,
    exchanges: Sequence[ChartedPart],
    key_data: Array,
    table: Float[Array, "particles columns"],
    weights: Float[Array, " particles"],
    betas: Float[Array, " 2"],
    reference: Reference,
    tuning: Tuning,
    proposals: Proposals,
) -> Particles:
    """The particles follow r^(1 − β) p^β at the first of `betas`, and are weighed for the next."""
    from blackjax.smc import base, resampling

    beta = betas[0]

    def log_density(x: Particle) -> Scalar:
        return tempered(beta, target.log_density(x), reference.log_density(target, x))

    def log_ratio(x: Particle) -> Scalar:
        return target.log_density(x) - reference.log_density(target, x)

    def move(key: PRNGKeyArray, x: Particle, draw: Particle) -> PyTree:
        keys, walks = jr.split(key, 5 + len(target.walks) + len(exchanges)), []
        if proposals.slides:
            x = _slide(log_density, proposals.slides, keys[-1], x)
        for number, part in enumerate(exchanges):
            x = _exchange(log_density, part, keys[-2 - number], x)
        x, hmc, slopes = _hmc(target, log_density, tuning, keys[0], x)
        x, reflections = _reflect(log_density, proposals, keys[1], x)
        for number, (chart, columns) in enumerate(target.walks):
            x, rate = _walk(log_density, chart, columns, tuning.scales[number], keys[4 + number], x)
            walks.append(rate)
        if colours is not None:
            x = sweep_colours(target, colours, reference, beta, keys[2], x)
        elif target.sites:
            x = sweep_sites(target, reference, beta, jnp.asarray(tuning.strides), keys[2], x)
        here, there = jax.vmap(log_ratio)(jnp.stack([x, draw]))
        jumps = proposals.may_jump & (jnp.log(jr.uniform(keys[3])) < beta * (there - here))
        moved = jnp.where(jumps, draw, x), jnp.where(jumps, there, here)
        return moved, (Acceptance(hmc, jumps, reflections, jnp.array(walks, x.dtype)), slopes)

    def update(keys: PRNGKeyArray, particles: PyTree, _: None) -> PyTree:
        return target.for_each(move, keys, particles[0], jnp.asarray(proposals.draws), cost=4)

    def weigh(particles: PyTree) -> Array:
        return jnp.where(betas[1] > beta, (betas[1] - beta) * particles[1], 0)

    key = jr.wrap_key_data(key_data, impl="threefry2x32")
    start = base.SMCState((table, jnp.zeros_like(weights)), weights, None)  # pyright: ignore[reportArgumentType]
    state, info = base.step(key, start, update, weigh, resampling.systematic)
    moved: PyTree = state.particles
    increment = jnp.asarray(info.log_likelihood_increment)
    return Particles(moved[0], state.weights, moved[1], increment, *info.update_info)


def _hmc(
    target: Target, log_density: _LogDensity, tuning: Tuning, key: PRNGKeyArray, x: Particle
) -> tuple[Particle, Scalar, Array]:
    """Hamiltonian Monte Carlo, in coordinates where the law is about round."""
    from blackjax.mcmc import hmc

    size, axes = target.smooth, jnp.asarray(tuning.axes)
    is_moved = target.columns_of(lambda chart: not isinstance(chart, WalkChart))[:size]
    if not is_moved.any():
        return x, jnp.ones(()), x[:0]

    def place(z: Array) -> Particle:
        shift = jnp.where(is_moved, axes @ z if axes.ndim == 2 else axes * z, 0)
        return jnp.concatenate([x[:size] + shift, x[size:]])

    def whitened(z: Array) -> Scalar:
        return log_density(place(z))

    # Random lengths avoid resonance, and a few short ones let a particle out of a stiff corner.
    key, own = jr.split(key)
    uniform = jr.uniform(own, dtype=x.dtype)
    jitter = jnp.where(uniform < 0.1, 30 * uniform**2, 0.3 + 0.7 * uniform)
    step_size: PyTree = tuning.step_size * jitter
    state, masses = hmc.init(jnp.zeros(size, x.dtype), whitened), jnp.ones(size, x.dtype)
    state, info = hmc.build_kernel()(key, state, whitened, step_size, masses, _LEAPFROG_STEPS)
    return place(state.position), info.acceptance_rate, state.logdensity_grad  # pyright: ignore[reportReturnType, reportArgumentType]


def _slide(log_density: _LogDensity, slides: Slides, key: PRNGKeyArray, x: Particle) -> Particle:
    key, own = jr.split(key)
    maps, log_volumes = map(jnp.asarray, slides)
    choices, size = jr.choice(own, len(maps), (METROPOLIS_STEPS,)), maps.shape[1]

    def propose(turn: Array, x: Particle) -> tuple[Particle, Scalar]:
        # Applying every map is one product for all the particles, and quicker than picking one.
        moved = (maps @ jnp.append(x[:size], 1))[choices[turn]]
        return x.at[:size].set(moved), log_volumes[choices[turn]]

    return _metropolis(log_density, propose, METROPOLIS_STEPS, key, x)[0]


def _exchange(
    log_density: _LogDensity, part: ChartedPart, key: PRNGKeyArray, x: Particle
) -> Particle:
    """Keep the sum of the sites: swap two, or pass a unit from one to the other."""
    (key, own), size, unit = jr.split(key), part.chart.size, np.array([1, -1])
    uniforms = jr.uniform(own, (size, 3), jnp.float32)

    def propose(turn: Array, x: Particle) -> tuple[Particle, float]:
        columns = part.columns.start + (uniforms[turn, :2] * size).astype(int)
        pair = x[columns]
        if part.chart.states is None:
            passed, is_valid = pair + unit, pair[1] > 0
        else:
            states = jnp.asarray(part.chart.states, x.dtype)
            places = jnp.argmax(pair[:, None] == states, 1) + unit
            passed, is_valid = states[places], (places[0] < len(states)) & (places[1] >= 0)
        passed = jnp.where(is_valid & (columns[0] != columns[1]), passed, pair)
        return x.at[columns].set(jnp.where(uniforms[turn, 2] < 0.5, pair[::-1], passed)), 0

    return _metropolis(log_density, propose, size, key, x)[0]


def _reflect(
    log_density: _LogDensity, proposals: Proposals, key: PRNGKeyArray, x: Particle
) -> tuple[Particle, Scalar]:
    """Reflect one column at a time. Modes that multiply are too many for the reference to list."""
    if not (count := len(proposals.columns)):
        return x, jnp.zeros((), x.dtype)
    key, own = jr.split(key)
    first = (jr.uniform(own, dtype=jnp.float32) * count).astype(int)

    def propose(turn: Array, x: Particle) -> tuple[Particle, float]:
        place = (first + turn) % count
        is_chosen = jnp.arange(len(x)) == proposals.columns[place]
        return jnp.where(is_chosen, 2 * proposals.centres[place] - x, x), 0

    return _metropolis(log_density, propose, proposals.num_reflections, key, x)


def _walk(
    log_density: _LogDensity,
    chart: WalkChart,
    columns: slice,
    scale: Scalar,
    key: PRNGKeyArray,
    x: Particle,
) -> tuple[Particle, Scalar]:
    """A random walk by the `perturb` of a user's domain."""
    key, own = jr.split(key)

    def propose(turn: Array, x: Particle) -> tuple[Particle, float]:
        first, second = jr.split(jr.fold_in(own, turn + 1))
        length = scale * jnp.exp(jr.normal(second, dtype=x.dtype))
        moved = chart.domain.perturb(first, x[columns].reshape(chart.shape), length)
        # The reference has mass outside the domain, so it would not refuse such a move.
        is_inside = jnp.all(chart.domain.contains(moved))
        return jnp.where(is_inside, x.at[columns].set(jnp.ravel(moved).astype(x.dtype)), x), 0

    return _metropolis(log_density, propose, METROPOLIS_STEPS, key, x)


def _metropolis(
    log_density: _LogDensity,
    propose: Callable[[Array, Particle], tuple[Particle, Scalar | float]],
    count: Numbers | int,
    key: PRNGKeyArray,
    x: Particle,
) -> tuple[Particle, Scalar]:
    """`count` steps, and the share of them that moved.

    `propose(turn, x)` is symmetric, and gives a point and the logarithm of its Jacobian.
    """
    most = count if isinstance(count, int) else METROPOLIS_STEPS
    thresholds = jnp.log(jr.uniform(key, (most,), jnp.float32) / MOST_ACCEPTED)

    def step(
        turn: Array, state: tuple[Particle, Scalar, Scalar]
    ) -> tuple[Particle, Scalar, Scalar]:
        # The turn −1 only finds the value at x, which spares compiling the model twice.
        x, value, total = state
        moved, log_volume = propose(turn, x)
        found = log_density(moved := jnp.where(turn < 0, x, moved))
        accepts = (turn < 0) | (thresholds[turn] < jnp.minimum(found - value + log_volume, 0))
        total += accepts & jnp.any(moved != x)
        return jnp.where(accepts, moved, x), jnp.where(accepts, found, value), total

    zero = jnp.zeros((), x.dtype)
    x, _, total = jax.lax.fori_loop(jnp.where(count > 0, -1, 0), count, step, (x, zero, zero))
    return x, total / jnp.maximum(count, 1)


def first_tuning(target: Target, table: Table) -> Tuning:
    smooth, widths = table[:, : target.smooth], spreads(table)
    scales = np.array([widths[columns].mean() for _, columns in target.walks])
    return Tuning(0.3, _factor(smooth), widths, scales)


def retuned(target: Target, tuning: Tuning, particles: Particles) -> Tuning:
    """The settings that suit these particles, for the next temperature."""
    table, alive = np.asarray(particles.table, float), np.isfinite(particles.log_ratios)
    if alive.sum() < 8:
        return tuning
    table, axes = table[alive], tuning.axes
    if particles.slopes.size:
        slopes = np.nan_to_num(np.asarray(particles.slopes, float)[alive], posinf=0, neginf=0)
        slopes = np.linalg.solve(axes.T, slopes.T).T if axes.ndim == 2 else slopes / axes
        axes = _axes(table[:, : target.smooth], slopes)
    hmc, _, _, walks = (np.nan_to_num(rates[alive]).mean(0) for rates in particles.acceptance)
    step_size = min(tuning.step_size * np.exp(1.5 * (hmc - _FOR_HMC)), 1.5)
    # On a compact domain a flat law accepts every move, however long.
    longest = [10 * max(spreads(table)[columns].max(), 1) for _, columns in target.walks]
    scales = np.minimum(tuning.scales * np.exp(2 * (walks - _FOR_WALKS)), longest)
    strides = np.subtract(*np.quantile(table, [0.84, 0.16], 0)) / 2 + 0.3 if target.sites else 0
    return Tuning(float(step_size), axes, strides + np.zeros(target.size), scales)


def _factor(table: Table) -> Factor:
    """Copies of one row have a spread of exactly 0, and not one of rounding."""
    return covariance_factor(table - table[0] - np.mean(table - table[0], 0))


def _axes(table: Table, slopes: Table) -> Factor:
    """The mean of ggᵀ is the mean curvature, which a gap between modes does not inflate.

    The particles' own precision is added, since a flat density on a region has no gradient.
    """
    factor = _factor(table)
    slopes = np.clip(slopes @ factor if factor.ndim == 2 else slopes * factor, -1e100, 1e100)
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True)
    slopes = slopes / np.maximum(lengths / (2 * np.quantile(lengths, 0.9) + 1), 1)
    if factor.ndim == 1:
        return factor / np.sqrt((np.mean(slopes**2, 0) + 1) / 2)
    values, vectors = np.linalg.eigh(slopes.T @ slopes / len(slopes))
    return factor @ vectors / np.sqrt((np.maximum(values, 1e-12 * values.max()) + 1) / 2)
