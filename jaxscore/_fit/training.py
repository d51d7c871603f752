"""Training with an optax optimiser, in the parameters' own dtype, many steps to a compiled call."""

import functools
import math
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._compiler.blocks import even_split
from .._compiler.compile_cache import compile_for, with_literals_as_constants
from .._compiler.footprint import accelerator_memory
from .._compiler.program import trace
from .._compiler.rewrites.kernels import run_restated
from .._core.types import Key, Scalar, Vector
from .._core.warnings import warn
from .._data.batches import Batches
from .._data.pieces import Piece, Pieces
from .._data.rows import Rows
from .._data.streams import Stream
from .._scoring.problem import Problem
from .._solvers.monitor import Identity, Monitor, Snapshot
from .._solvers.outcome import Cause, Outcome, Status
from .optimizers import Optimizer, default_optimizer, evaluation_point, idle_steps, with_settings_of

# Short calls keep the progress bar and Ctrl-C responsive. They change no result.
_SECONDS_PER_CALL = 0.25
# An optimiser started at the minimum jitters about it. So a rise counts only if it is above this
# share of the objective, and above the noise of one step's objective, as so many steps show it.
_HARMLESS_RISE, _NOISE_DRAWS = 1e-3, 16
# An optimiser that takes 0 for the least loss comes this near to it, or passes it.
_NEAR_ZERO = 1e-3
# A callback is called this many times in a run. A check passes over the held-out rows, so a short
# run makes no more of those either, but a long one has no more than so many steps between two.
_PAUSES, _MOST_STEPS_BETWEEN_CHECKS = 100, 50
# A loop of fixed length throws away the turns that are not wanted, so it is short.
_MOST_TURNS = 16


class _State(NamedTuple):
    floats: PyTree
    last_good: PyTree
    optimizer: optax.OptState
    step: Int[Array, ""]
    is_finite: Bool[Array, ""]
    average: PyTree


# The function of a state, its step and a count that takes up to that many steps.
_Advance = Callable[[_State, int, int], tuple[_State, Float[np.ndarray, " steps"]]]


class Trainer:
    """One run of `max_steps` steps. With a `stream`, the problem has only its first rows."""

    def __init__(
        self,
        problem: Problem,
        monitor: Monitor,
        optimizer: optax.GradientTransformation | None,
        batch_size: int | None,
        max_steps: int,
        average: float | None = None,
        stream: Stream | None = None,
    ):
        self._decay, self._stream, self.has_all_rows = average, stream, stream is None
        self._problem, self._monitor, self._max_steps = problem, monitor, max_steps
        self._optimizer = Optimizer(
            default_optimizer(max_steps) if optimizer is None else optimizer
        )
        self._start = problem.devices.copied(jax.tree.map(jnp.asarray, problem.parameters.floats))
        self._pieces = Pieces(problem.rows, problem.devices)
        self._batches = Batches(
            problem.rows,
            problem.key,
            problem.devices,
            self._pieces,
            stream.width if stream else batch_size,
            max(max_steps, _NOISE_DRAWS),
        )
        self._between = max(max_steps // _PAUSES, 1) if monitor.stopping.callback else max_steps
        if problem.held_out is not None:
            self._between = int(np.clip(max_steps // _PAUSES, 1, _MOST_STEPS_BETWEEN_CHECKS))
        # An accelerator waits for the host at each turn of a loop whose length is not fixed.
        self._turns = None
        if accelerator_memory() is not None:
            self._turns = even_split(self._between, min(_MOST_TURNS, self._batches.most))[1]
        self._known_as = self._trace_identity()
        self._mean, self._held_out_mean = self._compile_mean(self._pieces), None
        if problem.held_out is not None:
            self._held_out_mean = self._compile_mean(Pieces(problem.held_out, problem.devices))
        self.is_full_batch = self._batches.size is None and stream is None
        self.rows_seen = max_steps * (self._batches.size or problem.rows.size)

    def _trace_identity(self) -> Hashable | None:
        problem, parameters = self._problem, self._problem.parameters

        def of_row(floats: PyTree, row: PyTree, key: Key) -> PyTree:
            params = parameters.combine(floats)
            return problem.scorer.of_row(params, *row, key=key), jnp.asarray(
                problem.penalty_of(params)
            )

        program = trace(of_row, self._start, self._pieces.read(0)[:2], problem.key)
        return problem.identity(program, program.inputs[: len(jax.tree.leaves(self._start))])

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
        fresh = self._begin()
        advance = self._compile_advance(fresh)
        states = (fresh._replace(step=fresh.step + step) for step in range(_NOISE_DRAWS))
        values = [advance(state, step, 1)[1][0] for step, state in enumerate(states)]
        return float(np.std(np.array(values, float)))

    def _begin(self) -> _State:
        start, devices = self._start, self._problem.devices
        optimizer_state = compile_for(self._optimizer.init, start)(start)
        # Half precision would lose the small changes of an average.
        average = None if self._decay is None else jax.tree.map(_in_full_precision, start)
        state = _State(start, start, optimizer_state, jnp.int32(0), jnp.bool_(True), average)
        return devices.copied(state)

    def _estimate(self, state: _State) -> PyTree:
        if state.average is not None:
            return optax.tree.cast_like(state.average, state.floats)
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
            identity=self._known_as and (self._known_as, "mean"),
        )

    def run(self) -> Outcome:
        monitor, most, devices = self._monitor, self._max_steps, self._problem.devices
        state, between, block = self._begin(), self._between, self._batches.most
        advance = self._feeding(self._stream) if self._stream else self._compile_advance(state)
        # An optimiser that has no estimate is refused now, and not at the end.
        evaluation_point(state.optimizer, state.floats)
        if saved := monitor.resume(_saved_parts(state), lambda: self._identity(state, advance)):
            state = self._resumed(state, saved)
        # A run that ran out of patience goes on if it is given more.
        stopped = (
            saved[1]["stopped"] and monitor.is_out_of_patience if saved else self._check(state)
        )

        count, stream = 1, self._stream
        while state.is_finite:
            notes = {"stopped": stopped} | ({"weight": stream.usual_weight} if stream else {})
            monitor.offer((_saved_parts(state), notes))
            if stopped or monitor.was_interrupted or monitor.steps == most:
                break
            # No call runs past a pause.
            pause = min(most, (monitor.steps // between + 1) * between)
            taken, began = min(count, pause - monitor.steps), time.perf_counter()
            taken = taken if stream else min(taken, block - monitor.steps % block)
            if stream and not (taken := stream.fetch(taken)):
                if monitor.held_out_history and monitor.held_out_history[-1][0] < monitor.steps:
                    self._check(state)
                break
            state, values = advance(state, monitor.steps, taken)
            monitor.record(values[: int(state.step) - monitor.steps].tolist())
            count = taken / (time.perf_counter() - began) * _SECONDS_PER_CALL
            # Processes must make the same calls, so their clocks cannot decide.
            count = int(np.clip(25 if devices.spans_processes else count, 1, block))
            count += -count % (self._turns or 1)
            if state.is_finite and monitor.steps == pause:
                stopped = self._check(state)
                monitor.call_back(functools.partial(self._vector, state))
        return self._outcome(state)

    def _vector(self, state: _State) -> Vector:
        return self._problem.parameters.ravel(self._estimate(state))

    def _check(self, state: _State) -> bool:
        """Score any held-out rows. True if it is time to stop."""
        if self._held_out_mean is None:
            return False
        score, idle = float(self._held_out_mean(self._estimate(state))), idle_steps(state.optimizer)
        return self._monitor.should_stop(score, functools.partial(self._vector, state), idle)

    def _resumed(self, fresh: _State, saved: Snapshot) -> _State:
        (parts, notes), step = saved, self._monitor.steps
        if step > self._max_steps:
            raise ValueError(
                f"The checkpoint is already at step {step}, past `max_steps`. Raise "
                "`max_steps`, or delete the file to start afresh."
            )
        if self._stream:
            self._stream.usual_weight = notes["weight"]
        if self._stream and 0 < step < self._max_steps:
            warn(
                f"The fit resumes at step {step}, but a checkpoint does not hold the position of "
                "the data, which is the caller's to restore. It goes on with the first batch that "
                f"`data` gives: to repeat an unbroken run, skip {step} batches."
            )
        parts = parts | {"optimizer": with_settings_of(fresh.optimizer, parts["optimizer"])}
        return self._problem.devices.copied(fresh._replace(**parts, step=np.int32(step)))

    def _identity(self, fresh: _State, advance: _Advance) -> Identity:
        parameters, moved = self._problem.parameters, fresh
        dtypes = sorted({leaf.dtype.name for leaf in jax.tree.leaves(self._start)})
        settings = {"solver": "optimizer", "batch_size": self._batches.size, "dtypes": dtypes}
        settings |= {} if self._decay is None else {"average": self._decay}
        if self._stream:  # Its first rows are others each time, so nothing may depend on them.
            settings["batch_size"], advance = "the loader's", self._compile_on_bowl(fresh)
        for step in range(3):
            moved, _ = advance(moved, step, 1)
        moves = np.linalg.norm(parameters.ravel(moved.floats) - parameters.ravel(fresh.floats))
        if self._stream:
            return settings, self._penalty, float(moves), None
        return settings, lambda at: self.mean_score(at) + self._penalty(at), float(moves), None

    def _compile_on_bowl(self, state: _State) -> _Advance:
        """Steps on an objective without rows, which show how far the optimiser moves."""

        def bowl(floats: PyTree) -> Scalar:
            return jnp.asarray(sum(jnp.sum((a - 1) ** 2) for a in jax.tree.leaves(floats)))

        def update(state: _State) -> tuple[_State, Array]:
            value, grad = jax.value_and_grad(bowl)(state.floats)
            return self._update(state, value, grad, bowl), value[None]

        compiled = self._problem.devices.compile(update, state)
        return lambda state, *_: _on_host(*compiled(state))

    def _outcome(self, state: _State) -> Outcome:
        monitor, ravel = self._monitor, self._problem.parameters.ravel
        name = "trained by the optimiser"
        if self._stream:
            name += " on a stream of batches, of which these rows are the first"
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
        if self._batches.size is None and self._pieces.count > 1:
            return self._compile_streamed_step(state)
        batches, steps = self._batches, functools.partial(self._advance, self._batches.pick)
        span = np.zeros(2, np.int32)
        compiled = self._problem.devices.compile(steps, state, batches.supply(0), span)

        def advance(state: _State, step: int, count: int) -> tuple[_State, np.ndarray]:
            running = self._start_calls(
                compiled, state, batches.supply(step), step % batches.most, count
            )
            if step + count < self._max_steps:
                batches.supply(step + count)  # Any new block is read while the devices work.
            return _on_host(*running)

        return advance

    def _feeding(self, stream: Stream) -> _Advance:
        """Steps on the batches that the stream has fetched. Wider ones are compiled for anew."""
        compiled, steps = {}, functools.partial(self._advance, stream.pick)

        def advance(state: _State, _: int, count: int) -> tuple[_State, np.ndarray]:
            supply, span = stream.supply(), np.zeros(2, np.int32)
            if (kind := tuple(map(jax.typeof, jax.tree.leaves(supply)))) not in compiled:
                compiled[kind] = self._problem.devices.compile(steps, state, supply, span)
            return _on_host(*self._start_calls(compiled[kind], state, supply, 0, count))

        return advance

    def _start_calls(
        self, compiled: Callable[..., PyTree], state: _State, supply: PyTree, first: int, count: int
    ) -> tuple[_State, *tuple[Array, ...]]:
        """Queue `count` steps from place `first` in `supply`, without waiting for any of them."""
        values, each = [], self._turns or count
        for start in range(first, first + count, each):
            span = np.array([start, min(each, first + count - start)], np.int32)
            state, found = compiled(state, supply, span)
            values.append(found)
        return state, *values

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
        return lambda state, *_: _on_host(*compiled(state, *total(state.floats, state.step)))

    def _advance(
        self,
        pick: Callable[[PyTree, Array], Piece],
        state: _State,
        supply: PyTree,
        span: Int[Array, "2"],
    ) -> tuple[_State, Float[Array, " steps"]]:
        """`span` is the place in `supply` of the first step, and the number of steps."""
        first = state.step

        def proceed(carry: tuple[_State, Array]) -> Array:
            return carry[0].is_finite & (carry[0].step < first + span[1])

        def take_step(carry: tuple[_State, Array]) -> tuple[_State, Array]:
            (state, values), position = carry, carry[0].step - first
            batch = pick(supply, span[0] + position)

            def objective(floats: PyTree) -> Scalar:
                return self._objective(floats, batch, state.step)

            # A fit with another optimiser need not differentiate the same objective again.
            given, known = (state.floats, batch, state.step), self._known_as
            derivatives = jax.value_and_grad(self._objective)
            if known:
                derivatives = self._problem.devices.compile(
                    derivatives, *given, identity=(known, "step")
                )
            value, grad = derivatives(*given)
            values = values.at[position].set(value.astype(values.dtype))
            return self._update(state, value, grad, objective), values

        def turn(_: Array, carry: tuple[_State, Array]) -> tuple[_State, Array]:
            return optax.tree.where(proceed(carry), take_step(carry), carry)

        start = state, jnp.zeros(self._turns or self._batches.most)
        if self._turns is None:
            return jax.lax.while_loop(proceed, take_step, start)
        return jax.lax.fori_loop(0, self._turns, turn, start)

    def _objective(self, floats: PyTree, piece: Piece, step: Array, pieces: int = 1) -> Scalar:
        problem, parameters = self._problem, self._problem.parameters
        key = None if problem.key is None else jax.random.fold_in(problem.key, step)
        params = parameters.combine(parameters.refreeze(floats))
        return problem.scorer.share_of(params, piece, key) + problem.penalty_of(params) / pieces

    def _update(
        self, state: _State, value: Scalar, grad: PyTree, objective: Callable[[PyTree], Scalar]
    ) -> _State:
        # Its rates and schedules become arguments, so that new ones compile nothing.
        update = functools.partial(self._optimizer.update, objective=objective)
        updates, optimizer_state = run_restated(
            with_literals_as_constants, update, grad, state.optimizer, state.floats, value
        )
        floats = self._problem.parameters.refreeze(optax.apply_updates(state.floats, updates))
        optimizer_state = jax.tree.map(_in_dtype_of, optimizer_state, state.optimizer)
        last_good = optax.tree.where(jnp.isfinite(value), state.floats, state.last_good)
        moved = (jnp.all(~jnp.isnan(leaf)) for leaf in jax.tree.leaves(floats))
        is_finite = jnp.all(jnp.stack([jnp.isfinite(value), *moved]))
        step, average = state.step + 1, state.average
        if self._decay is not None:
            point = self._problem.parameters.refreeze(evaluation_point(optimizer_state, floats))
            average = jax.tree.map(functools.partial(_averaged, self._decay, step), average, point)
        return _State(floats, last_good, optimizer_state, step, is_finite, average)


def _on_host(state: _State, *values: Array) -> tuple[_State, Float[np.ndarray, " steps"]]:
    return state, np.concatenate(jax.device_get(values))


def _averaged(decay: float, step: Array, average: Array, new: Array) -> Array:
    """Σₛ dᵗ⁻ˢ θₛ / Σₛ dᵗ⁻ˢ over the steps s = 1 … t, from the same for t − 1."""
    log_decay = math.log(decay) if decay else -math.inf
    share = (1 - decay) / -jnp.expm1(step.astype(average.dtype) * log_decay)
    return average + share * (new.astype(average.dtype) - average)


def _in_full_precision(array: Array) -> Array:
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def _saved_parts(state: _State) -> dict[str, PyTree]:
    parts = {"floats": state.floats, "last_good": state.last_good, "optimizer": state.optimizer}
    return parts if state.average is None else parts | {"average": state.average}


def _in_dtype_of(new: Array, old: Array) -> Array:
    """Some optimisers start a float in one precision and go on in another; a loop allows one."""
    return jnp.asarray(new, old.dtype) if jnp.issubdtype(old.dtype, jnp.floating) else new
