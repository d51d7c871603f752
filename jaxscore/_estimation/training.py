"""Training with an optax optimiser, in the parameters' own dtype, many steps to a compiled call."""

import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._calculus import compile_for
from .._types import Scalar
from .monitor import Monitor, Outcome
from .objective import Problem
from .rows import Rows

_MOST_STEPS_PER_CALL = 200
_SECONDS_PER_CALL = 0.25


def default_optimizer(max_steps: int) -> optax.GradientTransformation:
    """Adam, with a rate that rises to 0.01 over the first 5% of the steps and then falls to 0."""
    warmup = max_steps // 20
    return optax.adam(optax.warmup_cosine_decay_schedule(1e-3, 1e-2, warmup, max_steps + 1))


def shuffler(key: Any, purpose: int) -> np.random.Generator:
    """Random numbers for choosing rows, from `key` or else from a fixed seed."""
    words = [] if key is None else np.asarray(jax.random.key_data(key)).ravel().tolist()
    return np.random.default_rng([purpose, *words])


class _State(NamedTuple):
    floats: PyTree
    last_good: PyTree
    optimizer: Any
    step: Int[Array, ""]
    is_finite: Bool[Array, ""]


class Trainer:
    """One run of `max_steps` steps."""

    def __init__(self, problem: Problem, optimizer: Any, batch_size: int | None, max_steps: int):
        self._problem, self._max_steps = problem, max_steps
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._rows, held_out, self._start = jax.tree.map(
            jnp.asarray, (problem.rows, problem.held_out, problem.parameters.floats)
        )
        self._used = problem.rows.used()
        self._batch_size = batch_size if batch_size and batch_size < len(self._used) else None
        self._mean = self._compile_mean(self._rows)
        self._held_out_mean = None if held_out is None else self._compile_mean(held_out)

    def starts_finite(self) -> bool:
        return all(np.isfinite(f(self._start)) for f in (self._mean, self._held_out_mean) if f)

    @property
    def is_full_batch(self) -> bool:
        return self._batch_size is None

    def mean_score(self, at: np.ndarray) -> float:
        """The mean score of all the training rows, with the noise that `loss` would draw."""
        floats = self._problem.parameters.unravel(jnp.asarray(at))
        return float(self._mean(optax.tree.cast_like(floats, self._start)))

    def _compile_mean(self, rows: Rows) -> Any:
        scorer, parameters, key = self._problem.scorer, self._problem.parameters, self._problem.key
        return compile_for(lambda f: scorer.mean(parameters.combine(f), rows, key), self._start)

    def run(self, monitor: Monitor) -> Outcome:
        ravel, name = self._problem.parameters.ravel, "trained by the optimiser"
        held_out, start = self._held_out_mean, self._start
        between_checks = (
            int(np.clip(self._max_steps // 100, 1, 50)) if held_out else self._max_steps
        )
        optimizer_state = compile_for(self._optimizer.init, start)(start)
        first = state = _State(start, start, optimizer_state, jnp.int32(0), jnp.bool_(True))
        for state in self._states(first, monitor, between_checks):
            if not state.is_finite:
                return self._diverged(monitor, state)
            due = monitor.steps % between_checks == 0 or monitor.steps == self._max_steps
            snapshot = functools.partial(ravel, state.floats)
            if held_out and due and monitor.should_stop(float(held_out(state.floats)), snapshot):
                break
        if held_out:
            return monitor.best_outcome(name)
        if not np.isfinite(self._mean(state.floats)):
            return self._diverged(monitor, state)
        return Outcome(ravel(state.floats), name)

    def _diverged(self, monitor: Monitor, state: _State) -> Outcome:
        last_good = self._problem.parameters.ravel(state.last_good)
        return Outcome(
            last_good if monitor.best is None else monitor.best,
            f"the score or its gradient stopped being finite at step {monitor.steps}. The result "
            "holds the last good parameters. Lower the learning rate, clip the gradients, or "
            "keep the parameters valid by construction, with `exp` for a positive one",
            failure=True,
        )

    def _states(self, state: _State, monitor: Monitor, between_checks: int) -> Iterator[_State]:
        """The start, and the state after each compiled call. No call runs past a check."""
        yield state
        width = self._batch_size or 0
        most = int(np.clip(2**22 // max(width, 1), 1, _MOST_STEPS_PER_CALL))
        batches, stream = np.zeros((most, width), np.int32), self._batches()
        advance, count = compile_for(self._advance, state, batches, np.int32(0)), 1
        while monitor.steps < self._max_steps:
            until_check = between_checks - monitor.steps % between_checks
            taken = min(count, until_check, self._max_steps - monitor.steps)
            batches = np.zeros_like(batches)
            if width:
                batches[:taken] = [next(stream) for _ in range(taken)]
            began = time.perf_counter()
            state, values = advance(state, batches, np.int32(taken))
            monitor.record(np.asarray(values)[: int(state.step) - monitor.steps].tolist())
            yield state
            # Short calls keep the progress bar and Ctrl-C responsive. They change no result.
            rate = taken / (time.perf_counter() - began)
            count = int(np.clip(rate * _SECONDS_PER_CALL, 1, most))

    def _batches(self) -> Iterator[np.ndarray]:
        """Batches of one size from a run of shuffled epochs, so that every row counts equally."""
        rng, size, waiting = shuffler(self._problem.key, 0), self._batch_size or 0, self._used[:0]
        while True:
            if len(waiting) < size:
                waiting = np.concatenate([waiting, rng.permutation(self._used)])
            yield waiting[:size]
            waiting = waiting[size:]

    def _advance(
        self, state: _State, batches: Int[Array, "steps rows"], count: Int[Array, ""]
    ) -> tuple[_State, Float[Array, " steps"]]:
        first = state.step

        def proceed(carry: tuple[_State, Array]) -> Array:
            return carry[0].is_finite & (carry[0].step < first + count)

        def take_step(carry: tuple[_State, Array]) -> tuple[_State, Array]:
            position = carry[0].step - first
            state, value = self._step(carry[0], batches[position])
            return state, carry[1].at[position].set(value.astype(carry[1].dtype))

        return jax.lax.while_loop(proceed, take_step, (state, jnp.zeros(len(batches))))

    def _step(self, state: _State, batch: Int[Array, " rows"]) -> tuple[_State, Scalar]:
        problem, parameters = self._problem, self._problem.parameters
        key = None if problem.key is None else jax.random.fold_in(problem.key, state.step)

        def objective(floats: PyTree) -> Scalar:
            params = parameters.combine(parameters.refreeze(floats))
            return self._batch_mean(params, batch, key) + problem.penalty_of(params)

        value, grad = jax.value_and_grad(objective)(state.floats)
        # Line searches and adaptive step sizes read the extra arguments; others ignore them.
        updates, optimizer_state = self._optimizer.update(
            grad, state.optimizer, state.floats, value=value, grad=grad, value_fn=objective
        )
        floats = parameters.refreeze(optax.apply_updates(state.floats, updates))
        optimizer_state = jax.tree.map(_in_dtype_of, optimizer_state, state.optimizer)
        last_good = optax.tree.where(jnp.isfinite(value), state.floats, state.last_good)
        moved = (jnp.all(~jnp.isnan(leaf)) for leaf in jax.tree.leaves(floats))
        is_finite = jnp.all(jnp.stack([jnp.isfinite(value), *moved]))
        return _State(floats, last_good, optimizer_state, state.step + 1, is_finite), value

    def _batch_mean(self, params: PyTree, batch: Int[Array, " rows"], key: Any) -> Scalar:
        scorer, rows = self._problem.scorer, self._rows
        if self._batch_size is None or rows.weights is None:
            return scorer.mean(params, rows if self._batch_size is None else rows.take(batch), key)
        # Dividing by the batch's own total weight would bias the gradient.
        total = float(np.sum(self._problem.rows.weights, dtype=float))  # pyright: ignore
        shares = rows.weights[batch] * (len(self._used) / total / len(batch))
        return scorer.weighted_sum(params, rows.take(batch), key, shares)


def _in_dtype_of(new: Any, old: Any) -> Any:
    """Some optimisers start a float in one precision and go on in another; a loop allows one."""
    return jnp.asarray(new, old.dtype) if jnp.issubdtype(old.dtype, jnp.floating) else new
