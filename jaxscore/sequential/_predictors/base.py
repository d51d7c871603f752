"""A state, and the methods that all predictors share."""

import abc
from typing import ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from ..._core.settings import check_memory, is_concrete
from ..._core.types import Scalar
from ..._quadrature.floats import nan_unless
from .._compiling import compiled_call
from .._forecasts import Code, Forecast, Past, advice
from .._inputs import Reader, Steps
from .._learner import Learner
from .._settings import size_of
from .prediction import Prediction


class State(eqx.Module):
    """What a predictor has learned: a pytree of fixed size.

    Attributes:
        count: the number of observations behind it.

    >>> predictor = Bayes(Poisson())
    >>> int(predictor.update(predictor.init(), 3).count)
    1
    """

    count: Int[Array, ""]
    _stats: PyTree
    # False for good once a traced update has met bad input.
    _valid: Bool[Array, ""]
    _family: str = eqx.field(static=True)

    def _past(self, covariates: PyTree = None) -> Past:
        return Past(self._stats, self.count, covariates)


class Predictor(eqx.Module):
    """The base class of the predictors, which give p(xₜ₊₁ | x₁, …, xₜ) from a `State`.

    >>> predictor = Additive(Bernoulli(), 1)
    >>> state = predictor.update(predictor.init(), 1)
    >>> isinstance(predictor, Predictor), round(float(jnp.exp(predictor.log_prob(state, 1))), 3)
    (True, 0.667)
    """

    # A sentence on when this predictor is undefined although the estimate exists, for warnings.
    _caveat: ClassVar[str] = ""
    _normalises: ClassVar[bool] = True

    def __check_init__(self) -> None:
        entries, name = size_of(jax.eval_shape(lambda: self.init())), f"The state of {self._label}"
        check_memory(entries, name, "Lower any `capacity`, or use fewer parameters")

    def init(self) -> State:
        """The state before any observation. It fits `jax.lax.scan` and `jax.vmap`."""
        stats = self._learner._start(self._has_prior)
        return State(jnp.zeros((), int), stats, jnp.array(True), self._learner._name)

    def log_prob(self, state: State, x: ArrayLike, *, covariates: PyTree = None) -> Scalar:
        """The log-density of `x` as the next point: NaN, derivatives too, where it is undefined."""
        return compiled_call(_log_prob, self, state, self._reader(state).step(x, covariates))

    def forecast(self, state: State, *, covariates: PyTree = None) -> Prediction:
        """The law of the next point.

        It has `mean`, `variance`, `log_prob(x)`, `cdf(x)`, `quantile(p)`, `interval(level=0.95)`
        and `sample(key, shape=())`. Where it is undefined they are NaN, with a warning.

        >>> predictor = Bayes(Poisson())
        >>> law = predictor.forecast(prequential(predictor, [2, 5]).state)  # negative binomial
        >>> float(law.mean), float(law.variance)  # (Σx + ½)/t, and (1 + 1/t) times that
        (3.75, 5.625)
        """
        reader = self._reader(state)
        if not self._is_normalised:
            raise ValueError(
                f"{self._label} is unnormalised, so it has no law to forecast. Use its `log_prob` "
                "and `params`, or learn the model with `Custom`, which normalises it."
            )
        return Prediction(self, state, reader.covariates(reader.stacked(covariates)))

    def update(self, state: State, x: ArrayLike, *, covariates: PyTree = None) -> State:
        """The state after observing `x`. Under a trace, bad input makes all later results NaN."""
        reader = self._reader(state)
        step = reader.step(x, covariates)
        reader.check_room(state.count, 1)
        state, trouble = compiled_call(_update, self._learner, state, step)
        if is_concrete(trouble) and trouble:
            raise ValueError(f"{reader.at(0)}: the update failed, because {advice(trouble)}.")
        return state

    def params(self, state: State) -> PyTree:
        """The estimate, which ignores any prior. It is NaN if it does not exist.

        `Mixture` lists each member's, and `Switching` gives that of its likeliest segment.
        """
        self._check_state(state)
        return self._learner._present(compiled_call(_estimate, self._learner, state))

    @abc.abstractmethod
    def _forecast(self, past: Past) -> Forecast: ...

    @property
    def _learner(self) -> Learner:
        """What keeps the statistics. A predictor that has no family is a learner itself."""
        return cast(Learner, self)

    @property
    def _label(self) -> str:
        return self._learner._name

    @property
    def _innermost(self) -> list["Predictor"]:
        """This predictor or, if it is made of others, those that are not."""
        return [self]

    @property
    def _is_normalised(self) -> bool:
        return all(part._normalises for part in self._innermost)

    @property
    def _has_prior(self) -> bool:
        return False

    def _why_undefined(self, state: State, trouble: Code = None, more: str = "") -> str:
        """The cause of an undefined answer if `trouble` names it, and otherwise the likely ones."""
        if not state._valid:
            return "The state has met bad input under a trace, and cannot be used again."
        if trouble:
            return f"The cause is that {advice(trouble)}."
        notes = [note for part in self._innermost for note in (part._learner._needs, part._caveat)]
        return " ".join(filter(None, dict.fromkeys([*notes, more])))

    def _replayed(self, past: Past, points: PyTree, gaps: Array) -> tuple[Past, Past] | None:
        """The past after a stream, and enough of each step's for the log score, where quick."""
        return None

    def _check_state(self, state: object, *, batch: bool = False) -> None:
        if not isinstance(state, State):
            raise TypeError(
                "`state` must come from `init`, from `update` or from a run's `.state`, got "
                f"{type(state).__name__}."
            )
        if state._family != self._learner._name:
            raise ValueError(f"`state` belongs to {state._family}, not to {self._learner._name}.")
        if jnp.shape(state.count) and not batch:
            raise ValueError(
                f"`state` holds a batch of shape {jnp.shape(state.count)}. Use it under `jax.vmap`."
            )

    def _reader(self, state: State) -> Reader:
        """For the step that follows `state`, which is checked."""
        self._check_state(state)
        is_known = is_concrete(state.count)
        return Reader(
            self._learner._space,
            state._family,
            lambda _: f"At step {int(state.count)}" if is_known else "At this step",
        )


def check_predictor(predictor: object, name: str = "`predictor`") -> None:
    if not isinstance(predictor, Predictor):
        raise TypeError(f"{name} must be a predictor such as `SNML(Poisson())`, got {predictor!r}.")


def _log_prob(predictor: Predictor, state: State, step: Steps) -> Scalar:
    (x, covariates), ok = jax.tree.map(lambda a: a[0], step.checked(predictor._learner._space))
    value = predictor._forecast(state._past(covariates)).log_prob(x)
    ok &= state._valid & (value < jnp.inf)
    return step.spoiled_unless(ok[None], value[None])[0]


def _update(learner: Learner, state: State, step: Steps) -> tuple[State, Code]:
    (x, covariates), ok = jax.tree.map(lambda a: a[0], step.checked(learner._space))
    valid = state._valid & ok & (state.count < learner._space.most_steps)
    state = State(
        state.count + 1, learner._update(state._past(covariates), x), valid, state._family
    )
    return state, learner._trouble(state._past())


def _estimate(learner: Learner, state: State) -> PyTree:
    return jax.tree.map(lambda a: nan_unless(state._valid, a), learner._estimate(state._past()))
