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

# Short calls keep the progress bar and Ctrl-C responsive. They change no result.
_SECONDS_PER_CALL = 0.25


def _default_optimizer(max_steps: int) -> optax.GradientTransformation:
    """Adam, with a rate that rises to 0.01 over the first 5% of the steps and then falls to 0."""
    warmup = max_steps // 20
    return optax.adam(optax.warmup_cosine_decay_schedule(1e-3, 1e-2, warmup, max_steps + 1))


def _on_plain_parameters(
    optimizer: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """`optax.lookahead` alone wants fast and slow parameters. Keep the slow ones in its state."""
    inner: Callable[..., PyTree] = optimizer.update

    def init(params: PyTree) -> PyTree:
        state = optimizer.init(params)
        return state, params if isinstance(state, optax.LookaheadState) else None

    def update(grads: PyTree, both: PyTree, params: PyTree, **extra: object) -> PyTree:
        state, slow = both
        if slow is None:
            updates, state = inner(grads, state, params, **extra)
            return updates, (state, None)
        updates, state = inner(grads, state, optax.LookaheadParams(params, slow), **extra)
        return updates.fast, (state, optax.apply_updates(slow, updates.slow))

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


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
        optimizer = _default_optimizer(max_steps) if optimizer is None else optimizer
        self._optimizer = _on_plain_parameters(optax.with_extra_args_support(optimizer))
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
        return all(np.isfinite(f(self._start)) for f in (self._mean, self._held_out_mean) if f)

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
        held_out, start, devices = self._held_out_mean, self._start, self._problem.devices
        # A check passes over the held-out rows, so a short run makes a hundred at most.
        between_checks = int(np.clip(most // 100, 1, 50)) if held_out else most
        optimizer_state = compile_for(self._optimizer.init, start)(start)
        state = devices.copied(_State(start, start, optimizer_state, jnp.int32(0), jnp.bool_(True)))
        advance = self._compile_advance(state)

        def validate() -> bool:
            snapshot = functools.partial(ravel, state.floats)
            return bool(held_out and monitor.should_stop(float(held_out(state.floats)), snapshot))

        if saved := monitor.resume(_saved_parts(state), lambda: self._identity(state, advance)):
            if monitor.steps > most:
                raise ValueError(
                    f"The checkpoint is already at step {monitor.steps}, past `max_steps`. Raise "
                    "`max_steps`, or delete the file to start afresh."
                )
            state = devices.copied(state._replace(**saved[0], step=np.int32(monitor.steps)))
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
        problem, parameters, moved = self._problem, self._problem.parameters, fresh

        def objective(at: Vector) -> float:
            return self.mean_score(at) + float(problem.penalty_of(parameters.like_input(at)))

        for step in range(3):
            moved, _ = advance(moved, step, 1)
        moves = np.linalg.norm(parameters.ravel(moved.floats) - parameters.ravel(fresh.floats))
        dtypes = sorted({leaf.dtype.name for leaf in jax.tree.leaves(self._start)})
        settings = {"solver": "optimizer", "batch_size": self._batches.size, "dtypes": dtypes}
        return settings, objective, float(moves)

    def _outcome(self, state: _State) -> Outcome:
        monitor, ravel = self._monitor, self._problem.parameters.ravel
        name = "trained by the optimiser"
        status = Status.STOPPED if monitor.steps < self._max_steps else Status.MAX_STEPS
        if state.is_finite and self._held_out_mean:
            return monitor.best_outcome(name, status)
        if state.is_finite and np.isfinite(self._mean(state.floats)):
            return Outcome(ravel(state.floats), name, status)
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
        # Line searches and adaptive step sizes read the extra arguments; others ignore them.
        update = functools.partial(
            self._optimizer.update, grad, state.optimizer, state.floats, value=value, grad=grad
        )
        updates, optimizer_state = _under_either_name(update, objective)
        floats = self._problem.parameters.refreeze(optax.apply_updates(state.floats, updates))
        optimizer_state = jax.tree.map(_in_dtype_of, optimizer_state, state.optimizer)
        last_good = optax.tree.where(jnp.isfinite(value), state.floats, state.last_good)
        moved = (jnp.all(~jnp.isnan(leaf)) for leaf in jax.tree.leaves(floats))
        is_finite = jnp.all(jnp.stack([jnp.isfinite(value), *moved]))
        return _State(floats, last_good, optimizer_state, state.step + 1, is_finite)


def _under_either_name(
    update: Callable[..., PyTree], objective: Callable[[PyTree], Scalar]
) -> PyTree:
    """Line searches take `value_fn` and refuse `obj_fn`, which estimates of the Hessian need."""
    calls = []
    try:
        return update(value_fn=lambda floats: calls.append(None) or objective(floats))
    except (TypeError, ValueError) as error:
        if calls:
            raise
        try:
            return update(obj_fn=objective)
        except TypeError:
            raise error from None


def _saved_parts(state: _State) -> dict[str, PyTree]:
    return {"floats": state.floats, "last_good": state.last_good, "optimizer": state.optimizer}


def _in_dtype_of(new: Array, old: Array) -> Array:
    """Some optimisers start a float in one precision and go on in another; a loop allows one."""
    return jnp.asarray(new, old.dtype) if jnp.issubdtype(old.dtype, jnp.floating) else new
