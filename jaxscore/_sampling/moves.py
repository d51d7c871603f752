"""One step of sequential Monte Carlo: resample, move at one temperature, and weigh for the next."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._core.types import Numbers, Scalar
from .._domains.charts import Table
from .groups import Factor, covariance_factor, spreads
from .reference import Reference
from .sweeps import KEENNESS, Blocks, sweep_blocks, sweep_sites, tempered
from .target import Particle, Target

MOST_FLIPS, _LEAPS, _WALKS = 16, 8, 16
_WANTED_FOR_LEAPS, _WANTED_FOR_WALKS = 0.8, 0.35


class Tuning(NamedTuple):
    """`axes` scale the gradient moves, `strides` those of counts, and `scales` the walks."""

    step_size: float
    axes: Factor
    strides: Float[np.ndarray, " columns"]
    scales: Float[np.ndarray, " own"]


class Leeway(NamedTuple):
    """The moves that pass between modes, which are made only while some of them succeed.

    A particle may jump to its one of the `proposals`, which are draws from the reference. And
    `flips` of the `columns` are each reflected in their one of the `mirrors`.
    """

    may_jump: Numbers
    proposals: Numbers
    flips: Numbers
    columns: Numbers
    mirrors: Numbers


class Swarm(NamedTuple):
    """Particles after a step, with log p − log r for each, and how their moves fared."""

    table: Numbers
    weights: Numbers
    gaps: Numbers
    log_increment: Numbers
    leapt: Numbers
    jumped: Numbers
    flipped: Numbers
    walked: Numbers
    slopes: Numbers


def smc_step(
    target: Target,
    blocks: Blocks | None,
    key: PRNGKeyArray,
    table: Float[Array, "particles columns"],
    weights: Float[Array, " particles"],
    betas: Float[Array, " 2"],
    reference: Reference,
    tuning: Tuning,
    leeway: Leeway,
) -> Swarm:
    """The particles follow r^(1 − β) p^β at the first of `betas`, and are weighed for the next."""
    from blackjax.smc import base, resampling

    beta = betas[0]

    def move(key: PRNGKeyArray, x: Particle, proposal: Particle) -> PyTree:
        keys, leapt, slopes = jr.split(key, 5), jnp.ones(()), x[:0]
        if any(part.chart for part in target.parts):
            x, leapt, slopes = _leap(target, reference, beta, tuning, keys[0], x)
        x, flipped = _flip(target, reference, beta, leeway, keys[4], x)
        x, walked = _walk(target, reference, beta, tuning, keys[1], x)
        if blocks is not None:
            x = sweep_blocks(target, blocks, reference, beta, keys[2], x)
        elif target.sites:
            x = sweep_sites(target, reference, beta, jnp.asarray(tuning.strides), keys[2], x)
        gaps = jax.vmap(lambda y: target.log_density(y) - reference.log_density(target, y))(
            jnp.stack([x, proposal])
        )
        jumps = leeway.may_jump & (jnp.log(jr.uniform(keys[3])) < beta * (gaps[1] - gaps[0]))
        moved = jnp.where(jumps, proposal, x), jnp.where(jumps, gaps[1], gaps[0])
        return moved, (leapt, jumps, flipped, walked, slopes)

    def update(keys: PRNGKeyArray, particles: PyTree, _: None) -> PyTree:
        return target.for_each(move, keys, particles[0], leeway.proposals, cost=4)

    def weigh(particles: PyTree) -> Array:
        return jnp.where(betas[1] > beta, (betas[1] - beta) * particles[1], 0)

    start = base.SMCState((table, jnp.zeros_like(weights)), weights, None)  # pyright: ignore[reportArgumentType]
    state, info = base.step(key, start, update, weigh, resampling.systematic)
    moved: PyTree = state.particles
    increment = jnp.asarray(info.log_likelihood_increment)
    return Swarm(moved[0], state.weights, moved[1], increment, *info.update_info)


def _log_tempered(target: Target, reference: Reference, beta: Scalar, x: Particle) -> Scalar:
    return tempered(beta, target.log_density(x), reference.log_density(target, x))


def _leap(
    target: Target,
    reference: Reference,
    beta: Scalar,
    tuning: Tuning,
    key: PRNGKeyArray,
    x: Particle,
) -> tuple[Particle, Scalar, Array]:
    """Hamiltonian Monte Carlo, in coordinates where the law is about round."""
    from blackjax.mcmc import hmc

    size, axes = target.smooth, jnp.asarray(tuning.axes)
    is_charted = target.columns_of(lambda part: part.chart is not None)[:size]

    def place(z: Array) -> Particle:
        shift = jnp.where(is_charted, axes @ z if axes.ndim == 2 else axes * z, 0)
        return jnp.concatenate([x[:size] + shift, x[size:]])

    def log_density(z: Array) -> Scalar:
        return _log_tempered(target, reference, beta, place(z))

    # Random lengths avoid resonance, and a few short ones let a particle out of a stiff corner.
    key, own = jr.split(key)
    uniform = jr.uniform(own, dtype=x.dtype)
    step_size: PyTree = tuning.step_size * jnp.where(
        uniform < 0.1, 30 * uniform**2, 0.3 + 0.7 * uniform
    )
    state = hmc.init(jnp.zeros(size, x.dtype), log_density)
    state, info = hmc.build_kernel()(
        key, state, log_density, step_size, jnp.ones(size, x.dtype), _LEAPS
    )
    return place(state.position), info.acceptance_rate, state.logdensity_grad  # pyright: ignore[reportReturnType, reportArgumentType]


def _flip(
    target: Target,
    reference: Reference,
    beta: Scalar,
    leeway: Leeway,
    key: PRNGKeyArray,
    x: Particle,
) -> tuple[Particle, Scalar]:
    """Reflect one column at a time. Modes that multiply are too many for the reference to list."""
    if not (count := len(leeway.columns)):
        return x, jnp.zeros((), x.dtype)
    uniforms = jr.uniform(key, (MOST_FLIPS + 1,), jnp.float32)
    first, columns, mirrors = (uniforms[-1] * count).astype(int), leeway.columns, leeway.mirrors

    def step(
        turn: Array, state: tuple[Particle, Scalar, Scalar]
    ) -> tuple[Particle, Scalar, Scalar]:
        # The first turn reflects nothing and finds the value, which spares compiling the model.
        (x, value, total), place = state, (first + turn) % count
        is_chosen = (jnp.arange(len(x)) == columns[place]) & (turn >= 0)
        moved = jnp.where(is_chosen, 2 * mirrors[place] - x, x)
        found = _log_tempered(target, reference, beta, moved)
        accepts = jnp.log(uniforms[turn] / KEENNESS) < jnp.minimum(found - value, 0)
        keeps = ~accepts & (turn >= 0)
        return jnp.where(keeps, x, moved), jnp.where(keeps, value, found), total + ~keeps

    start = x, jnp.zeros((), x.dtype), -jnp.ones((), x.dtype)
    x, _, total = jax.lax.fori_loop(jnp.where(leeway.flips > 0, -1, 0), leeway.flips, step, start)
    return x, total / jnp.maximum(leeway.flips, 1)


def _walk(
    target: Target,
    reference: Reference,
    beta: Scalar,
    tuning: Tuning,
    key: PRNGKeyArray,
    x: Particle,
) -> tuple[Particle, Float[Array, " own"]]:
    """Metropolis steps by the `perturb` of each domain that has no chart."""
    rates = []

    def log_density(x: Particle, number: int) -> Scalar:
        part = target.own[number]
        assert part.domain is not None
        inside = jnp.all(part.domain.contains(x[part.columns].reshape(part.shape)))
        return jnp.where(inside, _log_tempered(target, reference, beta, x), -jnp.inf)

    def step(number: int, state: tuple[Particle, Scalar], key: PRNGKeyArray) -> PyTree:
        (x, value), part, keys = state, target.own[number], jr.split(key, 3)
        assert part.domain is not None
        scale = tuning.scales[number] * jnp.exp(jr.normal(keys[0], dtype=x.dtype))
        moved = part.domain.perturb(keys[1], x[part.columns].reshape(part.shape), scale)
        moved = x.at[part.columns].set(jnp.ravel(moved).astype(x.dtype))
        found = log_density(moved, number)
        accepts = (jnp.log(jr.uniform(keys[2])) < found - value) & jnp.any(moved != x)
        return (jnp.where(accepts, moved, x), jnp.where(accepts, found, value)), accepts

    for number in range(len(target.own)):
        keys = jr.split(jr.fold_in(key, number), _WALKS)
        start = x, log_density(x, number)
        (x, _), accepted = jax.lax.scan(functools.partial(step, number), start, keys)
        rates.append(accepted.mean())
    return x, jnp.array(rates, x.dtype)


def first_tuning(target: Target, table: Table) -> Tuning:
    smooth, widths = table[:, : target.smooth], spreads(table)
    scales = np.array([widths[part.columns].mean() for part in target.own])
    return Tuning(0.3, covariance_factor(smooth - smooth.mean(0)), widths, scales)


def retuned(target: Target, tuning: Tuning, swarm: Swarm) -> Tuning:
    """The settings that suit these particles, for the next temperature."""
    table, alive = np.asarray(swarm.table, float), np.isfinite(swarm.gaps)
    if alive.sum() < 8:
        return tuning
    table, axes = table[alive], tuning.axes
    if swarm.slopes.size:
        slopes = np.nan_to_num(np.asarray(swarm.slopes, float)[alive], posinf=0, neginf=0)
        slopes = np.linalg.solve(axes.T, slopes.T).T if axes.ndim == 2 else slopes / axes
        axes = _axes(table[:, : target.smooth], slopes)
    leapt = np.nan_to_num(np.asarray(swarm.leapt)[alive]).mean()
    step_size = min(tuning.step_size * np.exp(1.5 * (leapt - _WANTED_FOR_LEAPS)), 1.5)
    walked = np.asarray(swarm.walked)[alive].mean(0)
    # On a compact domain a flat law accepts every move, however long.
    longest = [10 * max(spreads(table)[part.columns].max(), 1) for part in target.own]
    scales = np.minimum(tuning.scales * np.exp(2 * (walked - _WANTED_FOR_WALKS)), longest)
    strides = np.subtract(*np.quantile(table, [0.84, 0.16], 0)) / 2 + 0.3 if target.sites else 0
    return Tuning(float(step_size), axes, strides + np.zeros(target.size), scales)


def _axes(table: Table, slopes: Table) -> Factor:
    """The mean of ggᵀ is the mean curvature, which a gap between modes does not inflate.

    The particles' own precision is added, since a flat density on a region has no gradient.
    """
    factor = covariance_factor(table - table.mean(0))
    slopes = np.clip(slopes @ factor if factor.ndim == 2 else slopes * factor, -1e100, 1e100)
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True)
    slopes = slopes / np.maximum(lengths / (2 * np.quantile(lengths, 0.9) + 1), 1)
    if factor.ndim == 1:
        return factor / np.sqrt((np.mean(slopes**2, 0) + 1) / 2)
    values, vectors = np.linalg.eigh(slopes.T @ slopes / len(slopes))
    return factor @ vectors / np.sqrt((np.maximum(values, 1e-12 * values.max()) + 1) / 2)
