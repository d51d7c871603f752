"""Derivatives of the score of the tilted model ℓ + ε·φ at ε = 0, in its parameters and in ε."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._compiler.blocks import even_split
from ..._core.precision import full_precision
from ..._core.types import Scalar, Vector
from ..._data.rows import Rows
from ..._scoring.batched import Batched
from ..._scoring.chunks import average_rows, map_rows
from ..._scoring.density import Density, RowNumbers
from ..._scoring.scoring import Scorer, row_key
from .features import Features
from .weighing import Weighing, mean_change

_BLOCK_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class _TiltedScorer(Scorer):
    """Its parameters are the model's, the features, and ε followed by a constant to add to ℓ."""

    def model(self, params: PyTree, x: PyTree, covariates: PyTree, **keywords: PyTree) -> Scalar:
        own, features, tilt = params
        value = super().model(own, x, covariates, **keywords)
        added = features.combine(tilt[:-1].reshape(2, -1), x, covariates) + tilt[-1]
        return value + added.astype(value.dtype)


class Tilting:
    """A gradient holds the free parameters, then ε, then any `weighing`'s ε, and last the constant.

    The programs serve any estimate, features and rows of the same shapes, `size` rows at a time.
    """

    def __init__(self, density: Density, key: PRNGKeyArray, weighing: Weighing | None = None):
        assert density.rule is not None
        self.density, self.size = density, even_split(density.guide.total, _BLOCK_ROWS)[1]
        self.weighing = weighing
        self._scorer, self._key = _TiltedScorer(density.rule, density.logdensity), key
        self._terms = Batched(self._terms_of, self.size, density.dtype)
        self._product = Batched(self._product_of, 1, density.dtype)

    def terms(
        self, estimate: Vector, features: Features, rows: Rows, index: RowNumbers
    ) -> Float[np.ndarray, "rows gradient"]:
        """The gradient at each of these rows. It is NaN where the score is not finite."""
        return self._terms((estimate, features), self._numbered(rows, index))

    def curvature(
        self, estimate: Vector, features: Features, rows: Rows, index: RowNumbers
    ) -> Float[np.ndarray, "free gradient"]:
        """The Hessian's rows that go with the parameters, as a weighted mean over some rows."""
        shares = np.ones(len(index)) if rows.weights is None else rows.weights[index]
        shares, total = np.append(shares / shares.sum(), np.zeros(self.size)), 0
        for start in range(0, len(index), self.size):
            block = self._numbered(rows, np.resize(index[start : start + self.size], self.size))
            shared = estimate, features, block, shares[start : start + self.size]
            total += self._product(shared, np.eye(len(estimate)))
        return np.asarray(total)

    def _score(self, free: Array, tilt: Array, features: Features, row: PyTree) -> Scalar:
        x, covariates, number, candidates = row
        params, key = self.density.params(free), row_key(self._key, number)
        own, other = jnp.split(tilt[:-1], [2 * features.frequencies.shape[1]])
        score = self._scorer.of_row(
            (params, features, jnp.append(own, tilt[-1])), x, covariates, key
        )
        if candidates is None:
            return score
        # This is linear in its own ε, so it adds nothing to the slope in the parameters.
        tilted = functools.partial(features.combine, other.reshape(2, -1), covariates=covariates)
        return score + mean_change(self.density, params, tilted, candidates, covariates)

    def _terms_of(self, shared: tuple[Array, Features], block: PyTree) -> Array:
        free, features = shared

        def of_row(row: PyTree, _: Array) -> Array:
            given = free, self._no_tilt(features), features, row
            value, grads = jax.value_and_grad(self._score, (0, 1))(*given)
            return jnp.concatenate(grads) * jnp.where(jnp.isfinite(value), 1, jnp.nan)

        with full_precision():
            return map_rows(of_row, block)

    def _product_of(self, shared: tuple[Array, Features, PyTree, Array], units: Array) -> Array:
        free, features, block, shares = shared

        def mean(free: Array, tilt: Array) -> Scalar:
            of_row = functools.partial(self._score, free, tilt, features)
            return average_rows(lambda row, _: of_row(row), block, shares, None)

        # Leaving ε without a tangent spares the features their second derivatives.
        def gradient(free: Array) -> Array:
            return jnp.concatenate(jax.grad(mean, (0, 1))(free, self._no_tilt(features)))

        with full_precision():
            return jax.jvp(gradient, (free,), (units[0],))[1][None]

    def _no_tilt(self, features: Features) -> Array:
        size = 2 * features.frequencies.shape[1] * (2 if self.weighing else 1)
        return jnp.zeros(size + 1, features.centre.dtype)

    def _numbered(self, rows: Rows, index: RowNumbers) -> PyTree:
        data, covariates = rows.take(index)[:2]
        return (
            data,
            covariates,
            index.astype(np.int32),
            self.weighing and self.weighing(data, index),
        )
