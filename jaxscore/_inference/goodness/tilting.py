"""Derivatives of the score of the tilted model ℓ + ε·φ at ε = 0, in its parameters and in ε."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Int, PRNGKeyArray, PyTree

from ..._compiler.blocks import even_split
from ..._compiler.compile_cache import compile_for
from ..._core.parameters import Parameters, with_floats_in, with_jax_arrays
from ..._core.precision import full_precision
from ..._core.types import Scalar, Vector
from ..._data.rows import Rows
from ..._rules.base import declared
from ..._scoring.chunks import average_rows, map_rows
from ..._scoring.scoring import Scorer, row_key
from .features import Features, coordinates, draw_features

Index = Int[np.ndarray, " rows"]
_BLOCK_ROWS = 2048
_ROWS_FOR_SCALES = 5000


@dataclasses.dataclass(frozen=True)
class _TiltedScorer(Scorer):
    """Its parameters are the model's, the features, their coefficients and a constant."""

    def model(self, params: PyTree, x: PyTree, covariates: PyTree, **keywords: PyTree) -> Scalar:
        own, features, tilt, constant = params
        value = super().model(own, x, covariates, **keywords)
        angles = features.angles(declared(self.rule).domain, x, covariates)
        added = jnp.sum(tilt[0] * jnp.cos(angles) + tilt[1] * jnp.sin(angles)) + constant
        return value + added.astype(value.dtype)


class Tilting:
    """A vector holds the free parameters, then ε, and last a constant that is added to ℓ.

    `parameters` is None if nothing was fitted. The programs serve any rows of the same shapes.
    """

    def __init__(
        self,
        scorer: Scorer,
        params: PyTree,
        parameters: Parameters | None,
        rows: Rows,
        key: PRNGKeyArray,
        dtype: DTypeLike,
    ):
        self.scorer, self.dtype = scorer, np.dtype(dtype)
        self.domain = declared(scorer.rule).domain
        self.num_free, self._parameters = parameters.size if parameters else 0, parameters
        self._params = None if parameters else with_jax_arrays(with_floats_in(dtype, params))
        self._tilted = _TiltedScorer(scorer.rule, scorer.logdensity)
        self._size = even_split(rows.size, _BLOCK_ROWS)[1]
        block = self._block(rows, np.zeros(1, int))
        first = jax.tree.map(lambda array: jnp.asarray(array[0]), block[:2])
        self._is_distance = coordinates(self.domain, first[0], first[1], self.dtype)[1]
        self._num_own = len(coordinates(self.domain, first[0], None, self.dtype)[1])
        self._coordinates = compile_for(self._coordinates_of, block)
        features = self.features(rows, np.random.default_rng(0))
        self._example = self._at(np.zeros(self.num_free), features), features, block, key
        self._terms = compile_for(self._terms_of, *self._example)

    def features(self, rows: Rows, rng: np.random.Generator) -> Features:
        chosen = np.sort(rng.choice(rows.size, min(rows.size, _ROWS_FOR_SCALES), replace=False))
        blocks = (
            np.asarray(self._coordinates(self._block(rows, index)), float)[: len(index)]
            for index in self._split(chosen)
        )
        found = draw_features(np.concatenate([*blocks]), self._is_distance, self._num_own, rng)
        return with_floats_in(self.dtype, found)

    def terms(
        self, estimate: Vector, features: Features, rows: Rows, key: PRNGKeyArray
    ) -> Iterator[Float[np.ndarray, "block vector"]]:
        """Each row's gradient, a block at a time."""
        at = self._at(estimate, features)
        for index in self._split(np.arange(rows.size)):
            found = self._terms(at, features, self._block(rows, index), key)
            yield np.asarray(found, float)[: len(index)]

    def curvature(
        self, estimate: Vector, features: Features, rows: Rows, key: PRNGKeyArray, chosen: Index
    ) -> Float[np.ndarray, "vector free"]:
        """The columns of the Hessian that go with the parameters, as a mean over some rows."""
        at = self._at(estimate, features)
        total, units = 0, np.eye(self.num_free, len(at), dtype=self.dtype)
        for index in self._split(chosen):
            shares = ((np.arange(self._size) < len(index)) / len(chosen)).astype(self.dtype)
            given = jax.device_put((at, features, self._block(rows, index), key, shares))
            total += np.array([self._product(*given, unit) for unit in units], float)
        return np.transpose(total)

    @functools.cached_property
    def _product(self) -> Callable[..., Array]:
        def product(
            at: Array,
            features: Features,
            block: PyTree,
            key: PRNGKeyArray,
            shares: Array,
            unit: Array,
        ) -> Array:
            def mean(free: Array, rest: Array) -> Scalar:
                of_row = functools.partial(self._score, free, rest, features, key)
                return average_rows(lambda row, _: of_row(row), block, shares, None)

            # Leaving ε without a tangent spares the features their second derivatives.
            free, rest = at[: self.num_free], at[self.num_free :]
            with full_precision():
                grads = lambda free: jnp.concatenate(jax.grad(mean, (0, 1))(free, rest))  # noqa: E731
                return jax.jvp(grads, (free,), (unit[: self.num_free],))[1]

        shares = np.zeros(self._size, self.dtype)
        return compile_for(product, *self._example, shares, self._example[0])

    def _score(
        self, free: Array, rest: Array, features: Features, key: PRNGKeyArray, row: PyTree
    ) -> Scalar:
        own = self._params
        if self._parameters:
            own = self._parameters.combine(self._parameters.unravel(free))
        params = own, features, rest[:-1].reshape(2, -1), rest[-1]
        return self._tilted.of_row(params, row[0], row[1], row_key(key, row[2]))

    def _terms_of(self, at: Array, features: Features, block: PyTree, key: PRNGKeyArray) -> Array:
        def of_row(row: PyTree, _: Array) -> Array:
            parts = at[: self.num_free], at[self.num_free :]
            value, grads = jax.value_and_grad(self._score, (0, 1))(*parts, features, key, row)
            return jnp.concatenate(grads) * jnp.where(jnp.isfinite(value), 1, jnp.nan)

        with full_precision():
            return map_rows(of_row, block)

    def _coordinates_of(self, block: PyTree) -> Array:
        return jax.vmap(lambda x, z: coordinates(self.domain, x, z, self.dtype)[0])(*block[:2])

    def _at(self, estimate: Vector, features: Features) -> Vector:
        zeros = np.zeros(2 * features.frequencies.shape[1] + 1)
        return np.append(estimate, zeros).astype(self.dtype)

    def _split(self, index: Index) -> list[Index]:
        return np.split(index, range(self._size, len(index), self._size))

    def _block(self, rows: Rows, index: Index) -> PyTree:
        index = np.resize(index, self._size)
        return *with_floats_in(self.dtype, rows.take(index)[:2]), index.astype(np.int32)
