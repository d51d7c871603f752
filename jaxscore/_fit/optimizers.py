"""What particular optax transformations expect of the loop that runs them."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree
from optax import contrib

from .._core.types import Scalar

_Part = TypeVar("_Part")
_Plateau = contrib.ReduceLROnPlateauState
_INJECTED = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState


def default_optimizer(max_steps: int) -> optax.GradientTransformation:
    """Adam, with a rate that rises to 0.01 over the first 5% of the steps and then falls to 0."""
    warmup = max_steps // 20
    return optax.adam(optax.warmup_cosine_decay_schedule(1e-3, 1e-2, warmup, max_steps + 1))


class Optimizer:
    """Any supported transformation, behind one way of calling it.

    Its state is a pair: optax's own, and the slow parameters if it is `optax.lookahead`.
    """

    def __init__(self, optimizer: optax.GradientTransformation):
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
        return state, floats if is_lookahead else None

    def update(
        self,
        grad: PyTree,
        both: PyTree,
        floats: PyTree,
        value: Scalar,
        objective: Callable[[PyTree], Scalar],
    ) -> tuple[PyTree, PyTree]:
        (state, slow), calls = both, []
        params = floats if slow is None else optax.LookaheadParams(floats, slow)
        inner: Callable[..., PyTree] = self._inner.update
        guarded = _map_parts(lambda part: _guard_plateau(part, value), _Plateau, state)

        def noted(floats: PyTree) -> Scalar:
            calls.append(None)
            return objective(floats)

        # Line searches, estimates of the Hessian and `sam` each refuse the others' arguments.
        errors = []
        for extra in (
            {"value": value, "grad": grad, "value_fn": noted},
            {"value": value, "grad": grad, "obj_fn": noted},
            {"grad_fn": lambda floats, _: jax.grad(noted)(floats)},
        ):
            try:
                updates, new = inner(grad, guarded, params, **extra)
                break
            except (TypeError, ValueError) as error:
                if calls or (errors and isinstance(error, ValueError)):
                    raise
                errors.append(error)
        else:
            if _parts(state, contrib.SAMState):
                raise TypeError(
                    "`sam` cannot be combined with a transformation that reads the loss or "
                    f"evaluates the objective, such as a line search. Leave one out. ({errors[-1]})"
                )
            raise errors[0]
        new = _map_parts(_unguard_plateau, _Plateau, new, state)
        if slow is None:
            return updates, (new, None)
        return updates.fast, (new, optax.apply_updates(slow, updates.slow))

    def stops_at_zero(self, floats: PyTree) -> bool:
        """Whether it takes 0 for the least loss, as Polyak's step size does by default."""
        state, grad = self.init(floats), optax.tree.ones_like(floats)

        def descent(level: float) -> float:
            value = jnp.asarray(level)
            updates, _ = self.update(grad, state, floats, value, lambda _: value)
            # What moves the parameters without a gradient, such as weight decay, is no descent.
            drift, _ = self.update(
                optax.tree.zeros_like(grad), state, floats, value, lambda _: value
            )
            return -float(jnp.real(optax.tree.vdot(grad, optax.tree.sub(updates, drift))))

        return self._reads_level(floats) and descent(0.0) <= 1e-6 * descent(1.0) > 0

    def _reads_level(self, floats: PyTree) -> bool:
        """Whether it needs the value of the loss, and nothing else. This compiles nothing."""

        def runs(**extra: Scalar) -> bool:
            inner: Callable[..., PyTree] = self._inner.update
            try:
                jax.eval_shape(lambda p: inner(p, self._inner.init(p), p, **extra), floats)
            except (TypeError, ValueError, AttributeError):
                return False
            return True

        return not runs() and runs(value=jnp.zeros(()))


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


def _parts(state: PyTree, kind: type[_Part]) -> list[_Part]:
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
