"""Training with an optax optimiser, in the parameters' own dtype, many steps to a compiled call."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._data.batches import Batches
from .._data.pieces import Piece, Pieces
from .._data.rows import Rows
from .._scoring.objective import Problem
from .._solvers.monitor import Identity, Monitor
from .._solvers.outcome import Cause, Outcome, Status
from .._tracing.compile_cache import compile_for
from .._types import Scalar, Vector
from .optimizers import Optimizer, default_optimizer, evaluation_point, with_settings_of

# Short calls keep the progress bar and Ctrl-C responsive. They change no result.
_SECONDS_PER_CALL = 0.25
# An optimiser started at the minimum jitters about it. So a rise counts only if it is above this
# share of the objective, and above the noise of one step's objective, as so many steps show it.
_HARMLESS_RISE, _NOISE_DRAWS = 1e-3, 16
# An optimiser that takes 0 for the least loss comes this near to it, or passes it.
_NEAR_ZERO = 1e-3


class _State(NamedTuple):
    floats: PyTree
    last_good: PyTree
    optimizer: optax.OptState
    step: Int[Array, ""]
    is_finite: Bool[Array, ""]


# The function of a state, its step and a count that takes up to that many steps.
_Advance = Callable[[_State, int, int], tuple[_State, Float[Array, " steps"]]]


class Trainer:
    """One run of `max_steps` steps."""

    def __init__(
        self,
        problem: Problem,
        monitor: Monitor,
        optimizer: optax.GradientTransformation | None,
        batch_size: int | None,
        max_steps: int,
    ):
        self._problem, self._monitor, self._max_steps = problem, monitor, max_steps
        self._optimizer = Optimizer(
            default_optimizer(max_steps) if optimizer is None else optimizer
        )
        self._start = problem.devices.copied(jax.tree.map(jnp.asarray, problem.parameters.floats))
        self._pieces = Pieces(problem.rows, problem.devices)
        self._batches = Batches(
            problem.rows, problem.key, problem.devices, self._pieces, batch_size
        )
        self._mean, self._held_out_mean = self._compile_mean(self._pieces), None
        if problem.held_out is not None:
            self._held_out_mean = self._compile_mean(Pieces(problem.held_out, problem.devices))
        self.is_full_batch = self._batches.size is None
        self.rows_seen = max_steps * (self._batches.size or problem.rows.size)

    def starts_finite(self) -> bool:
        held_out = self._held_out_mean(self._start) if self._held_out_mean else 0
        return bool(np.isfinite(self._first_mean) and np.isfinite(held_out))

    @functools.cached_property
    def _first_mean(self) -> float:
        return float(self._mean(self._start))

    def doubt(self, outcome: Outcome, mean_score: float) -> str | None:
        """Why a run that did not fail may have gone wrong all the same."""
        if outcome.failure:
            return None
        problem, history = self._problem, self._monitor.history
        start = problem.parameters.start
        if min(history, default=1) < _NEAR_ZERO and self._optimizer.stops_at_zero(
            problem.parameters.floats_at(start)
        ):
            return (
                "The optimiser takes the least possible loss to be 0, but a score can be negative, "
                "so it stopped short of the minimum. Give it a bound below the least mean score "
                "(`f_min` or `lower_bound`), or use another optimiser."
            )
        # Validation keeps the best step, and a single step is taken to be looked at, not to train.
        if outcome.stopped_early or len(history) == 1:
            return None
        first, last = (
            self._first_mean + self._penalty(start),
            mean_score + self._penalty(outcome.at),
        )
        if last - first <= _HARMLESS_RISE * abs(first) or last - first <= self._noise():
            return None
        return (
            f"Training ended worse than it began: the objective rose from {first:.6g} to "
            f"{last:.6g}. Lower the learning rate, and check that the optimiser descends: a chain "
            "of `scale_by_...` steps must end with `optax.scale_by_learning_rate`."
        )

    def _penalty(self, at: Vector) -> float:
        problem = self._problem
        return (
            float(problem.penalty_of(problem.parameters.like_input(at))) if problem.penalty else 0
        )

    def _noise(self) -> float:
        """The spread of the objective at the start, over some steps' batches and noise."""
        fresh, advance = self._begin()
        states = (fresh._replace(step=fresh.step + step) for step in range(_NOISE_DRAWS))
        values = [np.asarray(advance(state, step, 1)[1])[0] for step, state in enumerate(states)]
        return float(np.std(np.array(values, float)))

    def _begin(self) -> tuple[_State, _Advance]:
        start, devices = self._start, self._problem.devices
        optimizer_state = compile_for(self._optimizer.init, start)(start)
        state = devices.copied(_State(start, start, optimizer_state, jnp.int32(0), jnp.bool_(True)))
        return state, self._compile_advance(state)

    def _estimate(self, state: _State) -> PyTree:
        point = evaluation_point(state.optimizer, state.floats)
        return point if point is state.floats else self._problem.parameters.refreeze(point)

    def mean_score(self, at: Vector, rows: Rows | None = None) -> float:
        """The mean score of the training rows or of others, with the noise of `loss`."""
        devices = self._problem.devices
        mean = self._mean if rows is None else self._compile_mean(Pieces(rows, devices))
        return float(mean(devices.copied(self._problem.parameters.floats_at(at))))

    def _compile_mean(self, pieces: Pieces) -> Callable[[PyTree], Scalar]:
        scorer, parameters, key = self._problem.scorer, self._problem.parameters, self._problem.key
        return pieces.compile_sum(
            lambda piece, floats: scorer.share_of(parameters.combine(floats), piece, key),
            self._start,
        )

    def run(self) -> Outcome:
        monitor, most, ravel = self._monitor, self._max_steps, self._problem.parameters.ravel
        held_out, devices = self._held_out_mean, self._problem.devices
        # A check passes over the held-out rows, so a short run makes a hundred at most.
        between_checks = int(np.clip(most // 100, 1, 50)) if held_out else most
        state, advance = self._begin()
        self._estimate(state)  # An optimiser that has none is refused now, and not at the end.

        def validate() -> bool:
            if held_out is None:
                return False
            point = self._estimate(state)
            return monitor.should_stop(float(held_out(point)), functools.partial(ravel, point))

        if saved := monitor.resume(_saved_parts(state), lambda: self._identity(state, advance)):
            if monitor.steps > most:
                raise ValueError(
                    f"The checkpoint is already at step {monitor.steps}, past `max_steps`. Raise "
                    "`max_steps`, or delete the file to start afresh."
                )
            parts = saved[0] | {
                "optimizer": with_settings_of(state.optimizer, saved[0]["optimizer"])
            }
            state = devices.copied(state._replace(**parts, step=np.int32(monitor.steps)))
        stopped = saved[1]["stopped"] if saved else validate()

        count = 1
        while state.is_finite:
            monitor.offer((_saved_parts(state), {"stopped": stopped}))
            if stopped or monitor.steps == most:
                break
            # No call runs past a check.
            check = min(most, (monitor.steps // between_checks + 1) * between_checks)
            taken, began = min(count, check - monitor.steps), time.perf_counter()
            state, values = advance(state, monitor.steps, taken)
            monitor.record(np.asarray(values)[: int(state.step) - monitor.steps].tolist())
            count = taken / (time.perf_counter() - began) * _SECONDS_PER_CALL
            # Processes must make the same calls, so their clocks cannot decide.
            count = int(np.clip(25 if devices.spans_processes else count, 1, self._batches.most))
            stopped = bool(state.is_finite) and monitor.steps == check and validate()
        return self._outcome(state)

    def _identity(self, fresh: _State, advance: _Advance) -> Identity:
        parameters, moved = self._problem.parameters, fresh
        for step in range(3):
            moved, _ = advance(moved, step, 1)
        moves = np.linalg.norm(parameters.ravel(moved.floats) - parameters.ravel(fresh.floats))
        dtypes = sorted({leaf.dtype.name for leaf in jax.tree.leaves(self._start)})
        settings = {"solver": "optimizer", "batch_size": self._batches.size, "dtypes": dtypes}
        return settings, lambda at: self.mean_score(at) + self._penalty(at), float(moves), None

    def _outcome(self, state: _State) -> Outcome:
        monitor, ravel = self._monitor, self._problem.parameters.ravel
        name = "trained by the optimiser"
        status = Status.STOPPED if monitor.steps < self._max_steps else Status.MAX_STEPS
        if state.is_finite and self._held_out_mean:
            return monitor.best_outcome(name, status)
        if state.is_finite and np.isfinite(self._mean(point := self._estimate(state))):
            return Outcome(ravel(point), name, status)
        return Outcome(
            ravel(state.last_good) if monitor.best is None else monitor.best,
            f"the score or its gradient stopped being finite at step {monitor.steps}. The result "
            "holds the last good parameters. Lower the learning rate, clip the gradients, or "
            "keep the parameters valid by construction, with `exp` for a positive one",
            Status.FAILED,
            Cause.NOT_FINITE,
        )

    def _compile_advance(self, state: _State) -> _Advance:
        if self.is_full_batch and self._pieces.count > 1:
            return self._compile_streamed_step(state)
        supply, devices = self._batches.supply, self._problem.devices
        compiled = devices.compile(self._advance, state, supply(0, 1), np.int32(0))
        return lambda state, step, count: compiled(state, supply(step, count), np.int32(count))

    def _compile_streamed_step(self, state: _State) -> _Advance:
        def derivatives(piece: Piece, floats: PyTree, step: Array) -> PyTree:
            return jax.value_and_grad(self._objective)(floats, piece, step, self._pieces.count)

        def refuse(*_: object, **__: object) -> Scalar:
            raise ValueError(
                "This optimiser evaluates the objective itself, which needs all of a step's rows "
                "on the device. Pass `batch_size`, or leave `optimizer` out to use L-BFGS."
            )

        def update(state: _State, value: Array, grad: PyTree) -> PyTree:
            grad = optax.tree.cast_like(grad, state.floats)
            return self._update(state, value, grad, refuse), value[None]

        total = self._pieces.compile_sum(derivatives, state.floats, state.step)
        compiled = self._problem.devices.compile(update, state, *total(state.floats, state.step))
        return lambda state, *_: compiled(state, *total(state.floats, state.step))

    def _advance(
        self, state: _State, supply: PyTree, count: Int[Array, ""]
    ) -> tuple[_State, Float[Array, " steps"]]:
        first = state.step

        def proceed(carry: tuple[_State, Array]) -> Array:
            return carry[0].is_finite & (carry[0].step < first + count)

        def take_step(carry: tuple[_State, Array]) -> tuple[_State, Array]:
            (state, values), position = carry, carry[0].step - first
            batch = self._batches.pick(supply, position)

            def objective(floats: PyTree) -> Scalar:
                return self._objective(floats, batch, state.step)

            value, grad = jax.value_and_grad(objective)(state.floats)
            values = values.at[position].set(value.astype(values.dtype))
            return self._update(state, value, grad, objective), values

        return jax.lax.while_loop(proceed, take_step, (state, jnp.zeros(self._batches.most)))

    def _objective(self, floats: PyTree, piece: Piece, step: Array, pieces: int = 1) -> Scalar:
        problem, parameters = self._problem, self._problem.parameters
        key = None if problem.key is None else jax.random.fold_in(problem.key, step)
        params = parameters.combine(parameters.refreeze(floats))
        return problem.scorer.share_of(params, piece, key) + problem.penalty_of(params) / pieces

    def _update(
        self, state: _State, value: Scalar, grad: PyTree, objective: Callable[[PyTree], Scalar]
    ) -> _State:
        updates, optimizer_state = self._optimizer.update(
            grad, state.optimizer, state.floats, value, objective
        )
        floats = self._problem.parameters.refreeze(optax.apply_updates(state.floats, updates))
        optimizer_state = jax.tree.map(_in_dtype_of, optimizer_state, state.optimizer)
        last_good = optax.tree.where(jnp.isfinite(value), state.floats, state.last_good)
        moved = (jnp.all(~jnp.isnan(leaf)) for leaf in jax.tree.leaves(floats))
        is_finite = jnp.all(jnp.stack([jnp.isfinite(value), *moved]))
        return _State(floats, last_good, optimizer_state, state.step + 1, is_finite)


def _saved_parts(state: _State) -> dict[str, PyTree]:
    return {"floats": state.floats, "last_good": state.last_good, "optimizer": state.optimizer}


def _in_dtype_of(new: Array, old: Array) -> Array:
    """Some optimisers start a float in one precision and go on in another; a loop allows one."""
    return jnp.asarray(new, old.dtype) if jnp.issubdtype(old.dtype, jnp.floating) else new
