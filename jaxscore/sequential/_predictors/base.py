"""A state, and the methods that all predictors share."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from ..._core.settings import is_concrete
from ..._core.types import Scalar
from ..._quadrature.floats import nan_unless
from .._compiling import compiled_call
from .._forecasts import Forecast, Past, Prior, advice
from .._inputs import Namer, Steps, read_covariates, read_step, stacked_row
from .._laws.base import NextLaw
from .._learner import Learner
from .prediction import Prediction


class State(eqx.Module):
    """What a predictor has learned from `count` observations. Its size is fixed."""

    count: Int[Array, ""]
    _stats: PyTree
    # False for good once a traced update has met bad input.
    _valid: Bool[Array, ""]
    _family: str = eqx.field(static=True)


class Predictor(eqx.Module):
    """The methods that all predictors share."""

    # A sentence on when this predictor is undefined although the estimate exists, for warnings.
    _caveat: ClassVar[str] = ""

    def init(self) -> State:
        """The state before any observation. It fits `jax.lax.scan` and `jax.vmap`."""
        stats = self._learner._start(self._prior() is not None)
        return State(jnp.zeros((), int), stats, jnp.array(True), self._learner._name)

    def log_prob(self, state: State, x: ArrayLike, *, covariates: PyTree = None) -> Scalar:
        """The log-density of `x` as the next point: NaN, derivatives too, where it is undefined."""
        self._check_state(state)
        step = read_step(self._learner, x, covariates, _step_of(state))
        return compiled_call(_log_prob, self, state, step, opaque=self._opaque)

    def forecast(self, state: State, *, covariates: PyTree = None) -> Prediction:
        """The law of the next point.

        It has `mean`, `variance`, `log_prob(x)`, `cdf(x)`, `quantile(p)`, `interval(level=0.95)`
        and `sample(key, shape=())`. Where it is undefined they are NaN, with a warning.

        >>> predictor = Bayes(Poisson())
        >>> law = predictor.forecast(prequential(predictor, [2, 5]).state)  # negative binomial
        >>> float(law.mean), float(law.variance)  # (Σx + ½)/t, and (1 + 1/t) times that
        (3.75, 5.625)
        """
        self._check_state(state)
        self._check_has_law()
        row = stacked_row(self._learner, covariates)
        return Prediction(self, state, read_covariates(self._learner, row, _step_of(state)))

    def update(self, state: State, x: ArrayLike, *, covariates: PyTree = None) -> State:
        """The state after observing `x`. Under a trace, bad input makes all later results NaN."""
        self._check_state(state)
        name = _step_of(state)
        step = read_step(self._learner, x, covariates, name)
        check_room(self._learner, state, 1, name)
        state = compiled_call(_update, self._learner, state, step, opaque=self._learner._is_opaque)
        if is_concrete(trouble := self._learner._failure(state._stats)) and trouble:
            raise ValueError(f"{name(0)}: the update failed, because {advice(trouble)}.")
        return state

    def params(self, state: State) -> PyTree:
        """The estimate, which ignores any prior. It is NaN if it does not exist.

        `Mixture` lists each member's, and `Switching` gives that of its likeliest segment.
        """
        self._check_state(state)
        learner = self._learner
        return learner._present(compiled_call(_estimate, learner, state, opaque=learner._is_opaque))

    @property
    def _learner(self) -> Learner:
        raise NotImplementedError

    def _forecast(self, past: Past) -> Forecast:
        raise NotImplementedError

    def _law(self, past: Past, forecast: Forecast) -> NextLaw:
        """All that `forecast` implies, beyond its density."""
        return forecast.law() if forecast.law else self._tabulated(past, forecast)

    def _tabulated(self, past: Past, forecast: Forecast) -> NextLaw:
        raise NotImplementedError

    @property
    def _label(self) -> str:
        return self._learner._name

    def _replayed(self, past: Past, points: PyTree, gaps: Array) -> tuple[Past, Past] | None:
        """The past after a stream, and enough of each step's for the log score, where quick."""
        return None

    def _prior(self) -> Prior:
        return None

    @property
    def _opaque(self) -> bool:
        return self._learner._is_opaque or self._prior() is not None

    def _check_has_law(self) -> None:
        if not self._learner._is_normalised:
            raise ValueError(
                f"{self._label} is unnormalised, so it has no law to forecast. Use its `log_prob` "
                "and `params`, or learn the model with `Custom`, which normalises it."
            )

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


def check_predictor(predictor: object, name: str = "`predictor`") -> None:
    if not isinstance(predictor, Predictor):
        raise TypeError(f"{name} must be a predictor such as `SNML(Poisson())`, got {predictor!r}.")


def _step_of(state: State) -> Namer:
    return lambda _: f"At step {int(state.count)}" if is_concrete(state.count) else "At this step"


def check_room(learner: Learner, state: State, steps: int, name: Namer) -> None:
    # A traced count is at least 0, which may be enough to tell.
    room = learner._capacity - (int(state.count) if is_concrete(state.count) else 0)
    if steps > room:
        is_chosen = learner._capacity < jnp.iinfo(jnp.result_type(int)).max
        remedy = "Raise `capacity`" if is_chosen else "Turn on `jax_enable_x64`"
        raise ValueError(
            f"{name(max(room, 0))}: the capacity of {learner._name}, {learner._capacity} "
            f"observations, is exceeded. {remedy}."
        )


def _log_prob(predictor: Predictor, state: State, step: Steps) -> Scalar:
    (x, covariates), ok = jax.tree.map(lambda a: a[0], step.checked(predictor._learner))
    value = predictor._forecast(Past(state._stats, state.count, covariates)).log_prob(x)
    ok &= state._valid & (value < jnp.inf)
    return step.spoiled_unless(ok[None], value[None])[0]


def _update(learner: Learner, state: State, step: Steps) -> State:
    (x, covariates), ok = jax.tree.map(lambda a: a[0], step.checked(learner))
    stats = learner._absorb(Past(state._stats, state.count, covariates), x)
    valid = state._valid & ok & (state.count < learner._capacity)
    return State(state.count + 1, stats, valid, state._family)


def _estimate(learner: Learner, state: State) -> PyTree:
    estimate = learner._estimate(Past(state._stats, state.count))
    return jax.tree.map(lambda leaf: nan_unless(state._valid, leaf), estimate)
