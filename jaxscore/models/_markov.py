"""The two laws of `Field`. Each works on the list of edges, and never on a dense matrix."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import Array, Float, PyTree
from scipy.sparse import coo_array, csc_array, csgraph, eye_array, triu
from scipy.sparse.linalg import splu

from .. import Finite, FitResult, fit, log_score
from ._columns import Values
from ._formulas import Design, Matrix

# A `coo_array`, whose shape SciPy declares may be None.
Edges = Any
Maps = Float[np.ndarray, "maps sites"]
# The sweeps for a draw and for log Z, and the edges and sites of the chains that run together.
_TO_DRAW, _TO_NORMALISE, _AT_ONCE = 200, 1000, 2**17


class Autonormal(NamedTuple):
    """y ~ N(μ, σ²(I − ρA)⁻¹)."""

    graph: Edges

    def fit(self, y: Values, matrix: Matrix, design: Design) -> FitResult:
        """By maximum likelihood, since score matching often gives a ρ that has no law."""
        graph, terms, free = self.graph, matrix @ design.basis, len(y) - matrix.shape[1]
        shift = terms.T @ y / len(y)
        columns = np.c_[terms, y - terms @ shift]
        if np.abs(columns[:, -1]).max() <= 1e-12 * np.abs(y).max():
            raise ValueError("The formula gives the response exactly. Leave out what implies it.")
        plain, lagged, total = columns.T @ columns, columns.T @ (graph @ columns), abs(graph).sum()

        def regression(coupling: float) -> tuple[Values, float]:
            products = plain - coupling * lagged
            slopes = np.linalg.solve(products[:-1, :-1], products[:-1, -1])
            return slopes, products[-1, -1] - products[-1, :-1] @ slopes

        def deviance(move: float, origin: float) -> float:
            pivots = self._factors(coupling := origin + move).U.diagonal()
            if pivots.min() <= 0:  # It slopes back to where there is a law.
                return len(y) * (100 + abs(coupling) / limit)
            return len(y) * np.log(regression(coupling)[1] / plain[-1, -1]) - np.log(pivots).sum()

        # The smoother the map, the less is left of its squares and the nearer ρ is to its limit.
        near, left, width = 0.0, 1.0, (limit := 1 / abs(graph).max())
        for _ in range(2):
            search = {"bounds": (-width, width), "options": {"xatol": 1e-4 * left / total}}
            near += scipy.optimize.minimize_scalar(deviance, args=(near,), **search).x  # pyright: ignore[reportAttributeAccessIssue]
            left, width = regression(near)[1] / plain[-1, -1], 1e-4 / total + 1e-7 * abs(near)
        # `fit` needs log det(I − ρA) only near there. A complex step gives both its derivatives.
        step = 0.03 * left / total
        at, off = (np.log(self._factors(near + h).U.diagonal()) for h in (0, 1j * step))
        series = np.array([np.sum(at - off.real) / step**2, off.imag.sum() / step, at.sum()])

        def logdensity(params: PyTree, y: Array, given: PyTree) -> Array:
            *slopes, coupling, log_sd = params.values()
            rest = (y - given["terms"] @ jnp.stack(slopes)) * jnp.exp(-log_sd)
            log_det = jnp.polyval(given["series"], coupling - given["near"])
            # Counting only the free sites corrects σ and the errors, and moves neither μ nor ρ.
            constant = free * (log_det / len(y) / 2 - log_sd)
            return constant - rest @ rest / 2 + coupling * _pairs(graph, rest)

        slopes, squares = regression(near)
        start = OrderedDict(zip(design.names, design.basis @ (shift + slopes), strict=True))
        start.update(coupling=near, log_sd=np.log(squares / free) / 2)
        given = {"terms": matrix[None], "series": series[None], "near": np.array([near])}
        return fit(log_score, logdensity, start, y[None], covariates=given, covariance=True)

    def log_prob(self, y: Values, means: Values, coupling: float, log_sd: float) -> float:
        rest, pivots = (y - means) / np.exp(log_sd), self._factors(coupling).U.diagonal()
        squares = rest @ (rest - coupling * (self.graph @ rest))
        return (np.log(pivots / 2 / np.pi).sum() - squares) / 2 - len(y) * log_sd

    def draw(
        self, count: int, rng: np.random.Generator, means: Values, coupling: float, log_sd: float
    ) -> Maps:
        factors, noise = self._factors(coupling), rng.normal(size=(len(means), count))
        # L√D z has the covariance I − ρA, so solving with that leaves its inverse.
        noise = (factors.L @ (np.sqrt(factors.U.diagonal())[:, None] * noise))[factors.perm_r]
        return means + np.exp(log_sd) * factors.solve(noise).T

    def _factors(self, coupling: complex) -> Any:
        """I − ρA = LDLᵀ, in an order that keeps L sparse. D is the diagonal of `U`."""
        matrix = csc_array(eye_array(self.graph.shape[0]) - coupling * self.graph)
        return splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})


class Autologistic(NamedTuple):
    """p(y) ∝ exp(μ·y + ρ yᵀAy/2), for y of 0 and 1."""

    graph: Edges

    def fit(self, y: Values, matrix: Matrix, design: Design) -> FitResult:
        def logdensity(params: PyTree, y: Array, terms: Array) -> Array:
            *slopes, coupling = params.values()
            return y @ (terms @ jnp.stack(slopes)) + coupling * _pairs(self.graph, y)

        def rule(logdensity: Callable, x: Array, *, key: Array | None = None) -> Array:
            """`PseudoLikelihood`, whose standard errors would score the map once for each site.

            They need the score's change as each site flips. This one is linear in each site, so
            that its gradient holds them all, as that of ℓ holds the log odds.
            """
            (first, second), y = self.graph.coords, 1.0 * x
            (value, odds), pairs = jax.value_and_grad(logdensity)(y), _pairs(self.graph, y)
            pulls = self.graph.data * (y @ odds - value) / jnp.where(pairs, pairs, 1)  # ρAᵢⱼ
            without = odds[second] - pulls * y[first]
            chords = jax.nn.softplus(without + pulls) - jax.nn.softplus(without)
            bends = chords - pulls * jax.nn.sigmoid(odds[second])
            moves = y - jax.lax.stop_gradient(y)
            return jax.nn.softplus(odds).sum() - y @ odds + moves[first] @ bends

        vars(rule).update(domain=Finite((0, 1)), order=0, is_stochastic=False, is_homogeneous=True)
        start = OrderedDict.fromkeys([*design.names, "coupling"], 0.0)
        # The search is in orthogonal terms, since the user's may be nearly collinear.
        terms = (matrix @ design.basis)[None]
        options: dict[str, Any] = {"covariance": False, "check": False, "throw": False}
        found = fit(rule, logdensity, start, y[None], covariates=terms, **options)
        *slopes, coupling = found.estimate
        start.update(zip(start, [*design.basis @ slopes, coupling], strict=True))
        return fit(rule, logdensity, start, y[None], covariates=matrix[None], covariance=True)

    def log_prob(self, y: Values, means: Values, coupling: float) -> float:
        """log Z is by annealed importance sampling, from fair coins."""

        def logs(maps: Maps) -> Values:
            return np.sum(maps * (means + coupling * (maps @ self.graph) / 2), 1)

        heats, rng = np.arange(_TO_NORMALISE) / _TO_NORMALISE, np.random.default_rng(0)
        weights = sum(map(logs, self._sweeps(_AT_ONCE, heats, rng, means, coupling))) * heats[1]
        log_z = len(y) * np.log(2) + np.logaddexp.reduce(weights) - np.log(len(weights))
        return logs(y[None])[0] - log_z

    def draw(self, count: int, rng: np.random.Generator, means: Values, coupling: float) -> Maps:
        heats, blocks = np.minimum(np.linspace(0, 2, _TO_DRAW), 1), []
        while left := count - sum(map(len, blocks)):
            blocks += deque(self._sweeps(left, heats, rng, means, coupling), 1)
        return np.concatenate(blocks)

    def _sweeps(
        self, most: int, heats: Values, rng: np.random.Generator, means: Values, coupling: float
    ) -> Iterator[Maps]:
        """Chains of Swendsen and Wang's sweeps, which cross between phases, under powers of p."""
        edges = triu(self.graph)
        count = min(most, 2 + _AT_ONCE // (edges.nnz + len(means)))
        bonds, y = coupling * edges.data / 2, np.zeros(size := count * len(means), bool)
        first, second = (np.arange(0, size, len(means))[:, None] + end for end in edges.coords)
        fields = np.tile(means + coupling * self.graph.sum(1) / 2, count)
        for heat in heats:
            holds = rng.random(first.shape) < -np.expm1(-heat * np.abs(bonds))
            holds &= (y[first] == y[second]) == (bonds > 0)
            joined = coo_array((holds[holds], (first[holds], second[holds])), (size, size))
            clusters = csgraph.connected_components(joined, directed=False)[1]
            gains = heat * np.bincount(clusters, np.where(y, -fields, fields))
            y = y ^ (rng.logistic(size=len(gains)) < gains)[clusters]
            yield y.reshape(count, -1)


def _pairs(graph: Edges, y: Array) -> Array:
    """yᵀAy/2."""
    return graph.data @ (y[graph.row] * y[graph.col]) / 2
