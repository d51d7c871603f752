"""What particular optax transformations expect of the loop that runs them."""

import inspect
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree
from optax import contrib

from .._compiler.compile_cache import compile_for, with_literals_as_constants
from .._compiler.rewrites.kernels import run_rewritten
from .._core.types import Scalar

_Part = TypeVar("_Part")
_Plateau = contrib.ReduceLROnPlateauState
_INJECTED = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState
_READ_THE_LOSS = (
    _Plateau,
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
    contrib.HutchinsonState,
    contrib.MomoState,
    contrib.MomoAdamState,
)


def default_optimizer(max_steps: int) -> optax.GradientTransformation:
    """Adam, with a rate that rises to 0.01 over the first 5% of the steps and then falls to 0."""
    warmup = max_steps // 20
    return optax.adam(optax.warmup_cosine_decay_schedule(1e-3, 1e-2, warmup, max_steps + 1))


class Optimizer:
    """Any supported transformation, behind one way of calling it.

    Its state is a pair: optax's own, and the slow parameters if it is `optax.lookahead`.
    """

    def __init__(self, optimizer: optax.GradientTransformation):
        # `MultiSteps` passes extra arguments on, but is not of the class that says so.
        if inspect.getfullargspec(optimizer.update).varkw:
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        self._inner = optax.with_extra_args_support(optimizer)

    def init(self, floats: PyTree) -> PyTree:
        state = self._inner.init(floats)
        is_lookahead = isinstance(state, optax.LookaheadState)
        if _parts(state.fast_state if is_lookahead else state, optax.LookaheadState):
            raise ValueError(
                "`optax.lookahead` works only as the outermost transformation. Move the others "
                "inside it, as in `optax.lookahead(optax.chain(...), ...)`."
            )
        if _parts(state, contrib.DifferentiallyPrivateAggregateState):
            raise ValueError(
                "A differentially private optimiser needs each row's gradient, and `fit` has only "
                "their mean. Write a training loop with `jax.vmap(jax.grad(...))` of `loss`."
            )
        if _parts(state, contrib.SAMState) and _parts(state, _READ_THE_LOSS):
            raise ValueError(
                "`sam` cannot be combined with a transformation that reads the loss or evaluates "
                "the objective, such as a line search. Leave one out."
            )
        return state, floats if is_lookahead else None

    def update(
        self,
        grad: PyTree,
        both: PyTree,
        floats: PyTree,
        value: Scalar,
        objective: Callable[[PyTree], Scalar],
    ) -> tuple[PyTree, PyTree]:
        """The updates and the next state. It passes the extra arguments that optax defines."""
        state, slow = both
        params = floats if slow is None else optax.LookaheadParams(floats, slow)
        inner: Callable[..., PyTree] = self._inner.update
        # A line search would pass another's argument on to the objective, so each gets its own.
        if _parts(state, contrib.SAMState):
            extra = {"grad_fn": lambda floats, _: jax.grad(objective)(floats)}
        else:
            name = "obj_fn" if _parts(state, contrib.HutchinsonState) else "value_fn"
            extra = {"value": value, "grad": grad, name: objective}
        guarded = _map_parts(lambda part: _guard_plateau(part, value), _Plateau, state)
        updates, new = inner(grad, guarded, params, **extra)
        new = _map_parts(_unguard_plateau, _Plateau, new, state)
        if slow is None:
            return updates, (new, None)
        return updates.fast, (new, optax.apply_updates(slow, updates.slow))

    def first_moves(self, like: PyTree, level: float = 1.0) -> float:
        """How far a few steps go from 0 towards the floor of a bowl, where the loss is `level`."""

        def bowl(floats: PyTree, level: Scalar) -> Scalar:
            return level + sum(jnp.sum(a * (a / 2 - 1)) for a in jax.tree.leaves(floats))

        def update(floats: PyTree, state: PyTree, level: Scalar) -> PyTree:
            value, grad = jax.value_and_grad(bowl)(floats, level)
            updates, new = self.update(grad, state, floats, value, lambda a: bowl(a, level))
            return optax.apply_updates(floats, updates), jax.tree.map(in_dtype_of, new, state)

        floats = jax.tree.map(np.zeros_like, like)
        given = floats, compile_for(self.init, floats)(floats), np.float32(level)
        compiled = compile_for(
            lambda *a: run_rewritten(with_literals_as_constants, update, *a), *given
        )
        for _ in range(3):
            given = *compiled(*given), given[2]
        return float(sum(np.asarray(leaf, float).sum() for leaf in jax.tree.leaves(given[0])))

    def stops_at_zero(self, like: PyTree) -> bool:
        """Whether it takes 0 for the least loss, as Polyak's step size does by default."""
        inner: Callable[..., PyTree] = self._inner.update

        def runs(**extra: Scalar) -> bool:
            try:
                return bool(jax.eval_shape(lambda p: inner(p, self.init(p)[0], p, **extra), like))
            except (TypeError, ValueError, AttributeError):
                return False

        reads_loss = not runs() and runs(value=jnp.zeros(()))
        return reads_loss and self.first_moves(like, 0.0) <= 1e-6 * self.first_moves(like, 1.0) > 0


def in_dtype_of(new: Array, old: Array) -> Array:
    """Some optimisers start a float in one precision and go on in another; a loop allows one."""
    return jnp.asarray(new, old.dtype) if jnp.issubdtype(old.dtype, jnp.floating) else new


def evaluation_point(state: PyTree, floats: PyTree) -> PyTree:
    """The estimate, for optimisers that take their gradients somewhere else."""
    for part in _parts(state, contrib.SAMState):
        if part.cache is not None:  # Within a cycle, the parameters have been pushed uphill.
            floats = _where_held(
                lambda kept, now, n=part.steps_since_sync: jnp.where(n == 0, now, kept),
                part.cache,
                floats,
            )
    for part in _parts(state, contrib.ScheduleFreeState):
        floats = _where_held(
            lambda z, y, b1=part.b1: (y + (1 - b1) / b1 * (y - z)).astype(y.dtype), part.z, floats
        )
    return floats


def has_schedule(state: PyTree) -> bool:
    injected = _parts(state, optax.InjectStatefulHyperparamsState)
    return bool(_parts(state, optax.ScaleByScheduleState)) or any(
        "learning_rate" in part.hyperparams_states for part in injected
    )


def skips_bad_steps(state: PyTree) -> bool:
    """Whether it may leave out a gradient that is not finite."""
    tests = [part.skip_state for part in _parts(state, optax.MultiStepsState)]
    return bool(_parts(state, optax.ApplyIfFiniteState) or jax.tree.leaves(tests))


def idle_steps(state: PyTree) -> int:
    """For how many steps the optimiser has only gathered gradients, and made no update."""
    counts = [part.mini_step for part in _parts(state, optax.MultiStepsState)]
    counts += [part.count for part in _parts(state, optax.ApplyEvery)]
    return int(min(map(jnp.asarray, counts), default=0))


def with_settings_of(fresh: PyTree, saved: PyTree) -> PyTree:
    """`saved`, but for the settings that optax keeps in a state, which are this call's."""

    def renew(old: PyTree, new: PyTree) -> PyTree:
        if isinstance(old, contrib.ScheduleFreeState):
            inner = with_settings_of(new.base_optimizer_state, old.base_optimizer_state)
            return old._replace(b1=new.b1, base_optimizer_state=inner)
        inner = with_settings_of(new.inner_state, old.inner_state)
        return old._replace(hyperparams=new.hyperparams, inner_state=inner)

    return _map_parts(renew, (*_INJECTED, contrib.ScheduleFreeState), saved, fresh)


def _guard_plateau(state: _Plateau, value: Scalar) -> _Plateau:
    """optax counts anything below (1 − rtol) best as progress: if best < 0, even a rise."""
    mean = (state.count * state.avg_value + value) / (state.count + 1)
    is_no_better = jnp.less(state.best_value, 0) & jnp.greater_equal(mean, state.best_value)
    return state._replace(best_value=jnp.where(is_no_better, -jnp.inf, state.best_value))


def _unguard_plateau(new: _Plateau, old: _Plateau) -> _Plateau:
    best = jnp.where(new.best_value == -jnp.inf, old.best_value, new.best_value)
    return new._replace(best_value=best)


def _map_parts(
    fn: Callable[..., PyTree], kind: type | tuple[type, ...], state: PyTree, *others: PyTree
) -> PyTree:
    """`state`, with `fn` applied to its outermost parts of this `kind`."""
    return jax.tree.map(
        lambda part, *more: fn(part, *more) if isinstance(part, kind) else part,
        state,
        *others,
        is_leaf=lambda part: isinstance(part, kind),
    )


def _parts(state: PyTree, kind: type[_Part] | tuple[type[_Part], ...]) -> list[_Part]:
    leaves = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return [part for part in leaves if isinstance(part, kind)]


def _where_held(fn: Callable[..., PyTree], held: PyTree, floats: PyTree) -> PyTree:
    """`fn` of each pair of leaves, but for those that `optax.masked` left to another optimiser."""
    try:
        return jax.tree.map(
            lambda a, b: b if isinstance(a, optax.MaskedNode) else fn(a, b),
            held,
            floats,
            is_leaf=lambda a: isinstance(a, optax.MaskedNode),
        )
    except ValueError as error:
        raise ValueError(
            "`sam` and schedule-free optimisers must see the parameters in their own structure. "
            "Put `optax.flatten` and the like inside them, not around them."
        ) from error
