"""The two networks of `NeuralDensity`, each with the rule that trains it."""

import abc
import copy
import math
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from jaxtyping import Array, Float, PRNGKeyArray

from ... import FitResult, NoiseContrastive, Product, PseudoLikelihood, ReferenceMixture, Rule, fit
from .points import Coding, Points

Weights = dict[str, Array]
Scalar = Float[Array, ""]

_WIDTH, _WARM_UP = 128, 0.03
# Pseudo-likelihood evaluates every other label of every column.
_MOST_LEVELS, _MOST_NEIGHBOURS = 10, 2048
_ROWS_FOR_A_KNOT, _FEWEST_KNOTS, _MOST_KNOTS = 100, 4, 128
_MARGIN = 0.05


class Energy(abc.ABC):
    """A log-density ℓ = log r + f, for a reference r."""

    can_anneal: bool
    batch_size: int
    learning_rate: float
    # The weights decay by this over the number of rows, as under a fixed prior.
    decay: float
    # Training takes so many passes over the rows, within these numbers of steps.
    epochs, steps = 30, (600, 2000)

    def __init__(self, coding: Coding, reference: ReferenceMixture, rows: Points):
        self.reference, self._levels = reference, coding.levels
        self._size = len(next(iter(rows.values())))  # pyright: ignore[reportArgumentType]

    @abc.abstractmethod
    def start(self, rng: np.random.Generator) -> dict[str, np.ndarray]: ...

    @abc.abstractmethod
    def objective(self) -> tuple[Rule, Callable[[Weights, Points], Scalar]]:
        """The rule and the model to train."""

    def logdensity(self, weights: Weights, x: Points) -> Scalar:
        return self.reference.log_prob(x) + self.log_ratio(weights, x)

    @abc.abstractmethod
    def log_ratio(self, weights: Weights, x: Points) -> Scalar:
        """f."""

    def trained(
        self, rows: Points, held_out: Points, most: int | None, key: PRNGKeyArray
    ) -> FitResult:
        steps = most or int(np.clip(self.epochs * self._size / self.batch_size, *self.steps))
        start = self.start(np.random.default_rng(np.asarray(jax.random.key_data(key))))
        start = jax.tree.map(jnp.asarray, start)
        warm_up = int(_WARM_UP * steps)
        rate = optax.warmup_cosine_decay_schedule(0, self.learning_rate, warm_up, steps)
        mask = {name: weight.ndim > 1 for name, weight in start.items()}
        result = fit(
            *self.objective(),
            start,
            rows,
            key=key,
            optimizer=optax.adamw(rate, weight_decay=min(self.decay / self._size, 3), mask=mask),
            batch_size=min(self.batch_size, self._size),
            max_steps=steps,
            validation={"data": held_out},
            average=0.99,
            check=False,
        )
        # A copy holds no model, whose own draws and likelihoods would not be the table's.
        return copy.copy(result)


def chosen_energy(coding: Coding, reference: ReferenceMixture, rows: Points) -> Energy:
    """A machine for a table of few labels, where no reference is near enough to contrast with."""
    levels = coding.levels
    neighbours = sum((count - 1) * np.shape(rows[name])[1] for name, count in levels.items())
    has_few = max(levels.values(), default=0) <= _MOST_LEVELS and neighbours <= _MOST_NEIGHBOURS
    is_machine = has_few and len(levels) == len(rows)
    return (Machine if is_machine else Network)(coding, reference, rows)


class Machine(Energy):
    """A Boltzmann machine, ℓ = h·u + uᵀJu/2 + Σₖ softplus(wₖ·u + bₖ), by pseudo-likelihood.

    u holds the labels' centred indicators.
    """

    can_anneal = True
    batch_size, learning_rate, decay = 128, 2e-2, 3000

    def __init__(self, coding: Coding, reference: ReferenceMixture, rows: Points):
        super().__init__(coding, reference, rows)
        shares = [
            (np.sum(rows[name] == np.arange(count)[:, None, None], 1) + 0.5)
            / (self._size + count / 2)
            for name, count in self._levels.items()
        ]
        self._means = np.concatenate([each[1:].ravel() for each in shares])
        self._odds = np.concatenate([np.log(each[1:] / each[0]).ravel() for each in shares])

    def start(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        size = len(self._means)
        hidden = rng.normal(size=(size, _WIDTH)) / math.sqrt(size)
        zeros = {"bias": _WIDTH, "field": size, "pairs": (size, size)}
        return {"hidden": hidden, **{name: np.zeros(shape) for name, shape in zeros.items()}}

    def objective(self) -> tuple[Rule, Callable[[Weights, Points], Scalar]]:
        rules = {name: PseudoLikelihood(range(count)) for name, count in self._levels.items()}
        return Product(rules), self.logdensity

    def logdensity(self, weights: Weights, x: Points) -> Scalar:
        # Written without a comparison, so that the rule updates a layer for each change of label.
        indicators = [
            x[name] if count == 2 else jnp.maximum(1 - jnp.abs(jnp.subtract(x[name], level)), 0)
            for name, count in self._levels.items()
            for level in range(1, count)
        ]
        ends = np.cumsum([jnp.size(each) for each in indicators])[:-1]

        def layer(matrix: Array) -> Array:
            terms = map(jnp.dot, indicators, jnp.split(matrix, ends))
            return sum(terms, -jnp.dot(self._means, matrix))

        hidden, bias = weights["hidden"], weights["bias"]
        # At u = 0 the units add no slope, so the start has about the right frequencies.
        field = weights["field"] + self._odds - hidden @ jax.nn.sigmoid(bias)
        pairs = layer(layer(weights["pairs"] / 2))
        return layer(field) + pairs + jnp.sum(jax.nn.softplus(layer(hidden) + bias))

    def log_ratio(self, weights: Weights, x: Points) -> Scalar:
        return self.logdensity(weights, x) - self.reference.log_prob(x)


class Network(Energy):
    """f is a spline in each column plus a network of two layers, by noise contrast.

    Both see a number only through its rank, so f is bounded and exp(ℓ) has the reference's tails.
    """

    can_anneal = False  # The gradient of a large reference makes it take minutes.
    batch_size, learning_rate, decay = 256, 5e-3, 3000

    def __init__(self, coding: Coding, reference: ReferenceMixture, rows: Points):
        super().__init__(coding, reference, rows)
        self._periods = {
            name: getattr(domain, "period", None)
            for name, domain in coding.domain.items()
            if name not in self._levels
        }
        count = int(np.clip(self._size // _ROWS_FOR_A_KNOT, _FEWEST_KNOTS, _MOST_KNOTS))
        shares = (np.arange(count) + 0.5) / count
        knots = np.quantile(np.asarray(jax.vmap(self._numbers)(rows)), [0, *shares, 1], 0)
        # A knot beyond each end lets f take away the reference's mass outside the rows' range.
        margin = _MARGIN * (knots[-2] - knots[1])
        self._knots = np.vstack([knots[0] - margin, knots, knots[-1] + margin]).T
        scores = scipy.special.ndtri(shares)
        beyond = np.array([0.5, 1])
        self._scores = np.r_[scores[0] - beyond[::-1], scores, scores[-1] + beyond]
        indicators = sum(n * np.shape(rows[k])[1] for k, n in self._levels.items())
        self._width = len(self._knots) + indicators

    def start(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {
            "splines": np.zeros(self._knots.shape),
            "first": rng.normal(size=(self._width, _WIDTH)) * math.sqrt(2 / self._width),
            "first bias": rng.normal(size=_WIDTH),
            "second": rng.normal(size=(_WIDTH, _WIDTH)) / math.sqrt(_WIDTH),
            "second bias": np.zeros(_WIDTH),
            "last": np.zeros((_WIDTH, 1)),
        }

    def objective(self) -> tuple[Rule, Callable[[Weights, Points], Scalar]]:
        # The score needs only ℓ − log r. Relative to r itself, that spares most of the work.
        law: Any = types.SimpleNamespace(log_prob=lambda _: 0.0, sample=self.reference.sample)
        return NoiseContrastive(law, num_draws=512, domain=self.reference.domain), self.log_ratio

    def log_ratio(self, weights: Weights, x: Points) -> Scalar:
        widths = np.maximum(np.diff(self._knots), 1e-12)
        ramps = jnp.clip((self._numbers(x)[:, None] - self._knots[:, :-1]) / widths, 0, 1)
        labels = (
            jax.nn.one_hot(jnp.asarray(x[k], int), n).ravel() for k, n in self._levels.items()
        )
        inputs = jnp.concatenate([self._scores[0] + ramps @ np.diff(self._scores), *labels])
        hidden = jax.nn.silu(inputs @ weights["first"] + weights["first bias"])
        hidden = jax.nn.silu(hidden @ weights["second"] + weights["second bias"])
        return (hidden @ weights["last"])[0] + jnp.sum(ramps * jnp.diff(weights["splines"]))

    def _numbers(self, x: Points) -> Float[Array, " columns"]:
        parts = (jnp.mod(x[k], period) if period else x[k] for k, period in self._periods.items())
        return jnp.concatenate([jnp.zeros(0), *parts])
