"""`Custom`'s model on its quadrature, and the signs that the nodes do not hold its density."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from ..._core.settings import is_concrete
from ..._core.types import Flags, Numbers, Scalar
from ..._quadrature.adaptive import LogFunction
from ..._quadrature.floats import nan_unless, real, resolution
from ..._quadrature.nodes import NEAR, Extent, Quadrature, extent_of
from .._forecasts import Code, ErrorCode, Forecast, Matrix, Vector, first_error
from .._log_densities import Likelihood

# The most that the density on an open face may be, relative to its mean over the box.
EDGE_LIMIT = 1e-3
# Fewer consecutive integers than this are taken to be a whole sample space.
_SHORTEST_TRUNCATION = 8
# Σ shares² along one axis. A normal law stays below it if σ exceeds 0.8 of the nodes' spacing.
_MOST_CONCENTRATION = 0.35
# A density is periodic if a shift changes its logarithm by less than this share of its range.
_PERIOD_TOLERANCE = 1e-3
# In units of the last place: the spread that rounding alone gives a constant gradient.
_ROUNDING = 32
# Pairs of points that are compared at once, which bounds the memory.
PAIRS_AT_ONCE = 2**20


class Edges(eqx.Module):
    """A quadrature's nodes, and the faces at which it may cut off the density.

    A face is one end of one coordinate, and the lower ends come first. It is open if the support
    may go on past it.
    """

    points: Numbers
    extent: Extent
    may_be_open: Flags
    exposure: Numbers | None  # For each face and node in it, 1/(the face's share of the weight).

    def __init__(self, over: Quadrature):
        xp = np if is_concrete(over) else jnp
        self.points, self.extent = xp.asarray(over.points), extent_of(over)
        is_sum, is_box, (lower, upper), _, ends = self.extent
        flat, weights = self.points.reshape(len(over.points), -1), xp.asarray(over.weights)
        near = xp.where(is_sum, 0, NEAR * (upper - lower))
        from_zero = (lower >= 0) & (lower <= near)
        closed_above = (upper <= 0) & (upper >= -near) | from_zero & (abs(upper - 1) <= near)
        long = xp.all(flat.astype(float) % 1 == 0, 0) & (upper - lower + 1 >= _SHORTEST_TRUNCATION)
        watched = xp.tile(xp.where(is_sum, long, is_box), 2)
        self.may_be_open = watched & ~xp.concatenate([from_zero, closed_above])
        faces = ends.reshape(-1, len(flat))
        all_closed = xp is np and not self.may_be_open.any()
        self.exposure = None if all_closed else faces / (faces @ weights / weights.sum())[:, None]

    @property
    def nodes(self) -> Array:
        return self.cast(jnp.asarray(self.points))

    def cast(self, x: Array) -> Array:
        """`x` in the type of the points, so that a model may index with integers."""
        kind = self.points.dtype.kind
        return x.astype(bool if kind == "b" else int if kind in "iu" else float)

    def holds(self, x: Numbers) -> Flags:
        """Whether each point is inside the box, or is one of the outcomes."""
        xp = np if isinstance(x, np.ndarray) and is_concrete(self) else jnp
        is_sum, is_box, (lower, upper), (below, above), _ = self.extent
        flat, elsewhere = x.reshape(-1, len(lower)), True
        if not is_concrete(is_sum) or is_sum:
            with jax.ensure_compile_time_eval():
                listed = _is_listed(flat, self.points.reshape(len(self.points), -1))
            elsewhere = xp.where(is_sum, listed, True)
        inside = xp.all((flat >= lower - below) & (flat <= upper + above), 1)
        return xp.where(is_box, inside, elsewhere).reshape(x.shape[: x.ndim - self.points.ndim + 1])

    def exposed(
        self,
        logdensity: Callable[[Array], Scalar],
        shares: Float[Array, " nodes"],
        first_shares: Callable[[], Array],
    ) -> Float[Array, " nodes"]:
        """Weights whose product with a law's shares is its relative density on the open faces.

        The support ends at a face if the density is not finite beyond it, or is periodic. A list
        of integers is open only where it held nothing at first, as when a tail has been cut off.
        """
        if self.exposure is None:
            return jnp.zeros_like(shares)
        exposure, nodes, bounds = real(self.exposure), self.nodes, real(self.extent.bounds)
        flat, is_sum = nodes.reshape(len(nodes), -1), jnp.asarray(self.extent.is_sum)
        axes, length = np.eye(flat.shape[1], dtype=bool), bounds[1] - bounds[0]

        def at(points: Array) -> Array:
            values = jax.vmap(logdensity)(self.cast(points).reshape(-1, *nodes.shape[1:]))
            return values.reshape(points.shape[:-1])

        beyond = bounds + np.array([[-1], [1]]) * jnp.where(is_sum, 1, NEAR * length)
        heaviest = flat[jnp.argmax(exposure * shares, 1)]
        outside = at(jnp.where(np.tile(axes, (2, 1)), beyond.reshape(-1, 1), heaviest))
        probes = flat[np.linspace(0, len(flat) - 1, 7).astype(int)]
        here, shifted = at(probes), at(probes + (axes * length)[:, None])
        tolerance = _PERIOD_TOLERANCE * jnp.ptp(here) + 16 * resolution() * jnp.max(jnp.abs(here))
        repeats = jnp.all(jnp.abs(shifted - here) <= tolerance, 1) & jnp.isfinite(tolerance)
        is_open = self.may_be_open & jnp.isfinite(outside) & ~jnp.tile(repeats & ~is_sum, 2)
        # JAX clamps an index past the end of a table, which repeats the last entry.
        cut_off = (exposure @ first_shares() < EDGE_LIMIT) & (outside != at(heaviest))
        return jnp.where(is_open & (cut_off | ~is_sum), 1, 0) @ exposure

    def too_coarse(self, shares: Array, x: Array | None = None) -> Bool[Array, ""]:
        """Whether a few nodes hold the mass. A sum is exact, unless `x` is between its outcomes."""
        is_sum, is_box, (lower, _), *_ = self.extent
        is_between = x is not None and jnp.any(real(x) % 1 != 0)
        is_integral = is_box & (jnp.logical_not(is_sum) | is_between)
        return (shares @ shares > _MOST_CONCENTRATION ** len(lower)) & is_integral


class NodeLaw:
    """The model at one value of the covariates, on the nodes where its density is positive.

    Those nodes and the open faces are found at `params`, and serve for parameters near them.
    `start` is where the learning began.
    """

    def __init__(
        self, model: Likelihood, edges: Edges, weights: Array, params: Vector, start: Vector
    ):
        self.model, self.params, self._edges = model, params, edges
        self.nodes, self.log_weights = edges.nodes, jnp.log(weights)
        fixed = stop_gradient(params)
        terms = stop_gradient(self.values(fixed) + self.log_weights)
        exposed = edges.exposed(
            lambda x: model(fixed, x), jax.nn.softmax(terms), lambda: self.shares(start)
        )
        self.exposed = stop_gradient(exposed)
        # A node of zero density may have NaN gradients, so a live one stands in, with no weight.
        dead = terms == -jnp.inf
        self.nodes = self.nodes[jnp.where(dead, jnp.argmax(terms), jnp.arange(len(terms)))]
        self.log_weights = jnp.where(dead, -jnp.inf, self.log_weights)

    def values(self, params: Vector) -> Array:
        return jax.vmap(self.model, (None, 0))(params, self.nodes)

    def shares(self, params: Vector) -> Array:
        return jax.nn.softmax(self.values(params) + self.log_weights)

    def density(self, params: Vector) -> Callable[[Array], Scalar]:
        log_normaliser = jax.nn.logsumexp(self.values(params) + self.log_weights)
        return lambda x: self.model(params, x) - log_normaliser

    def scores(self, params: Vector) -> tuple[Callable[[Array], Vector], Matrix]:
        """x ↦ s(x), and the Fisher matrix."""
        shares, gradient = self.shares(params), jax.grad(self.model)
        gradients = jax.vmap(gradient, (None, 0))(params, self.nodes)
        mean = shares @ gradients
        centred = gradients - mean
        # A parameter that only scales the density leaves rounding errors, which must count as 0.
        centred *= shares @ centred**2 > (_ROUNDING * resolution() * mean) ** 2
        return lambda x: gradient(params, x) - mean, centred.T * shares @ centred

    def fisher(self, params: Vector) -> Matrix:
        return self.scores(params)[1]

    def trouble(self, params: Vector) -> Int[Array, ""]:
        shares = self.shares(params)
        trouble = ErrorCode.COARSE.unless(~self._edges.too_coarse(shares))
        trouble = ErrorCode.EDGE.unless(self.exposed @ shares < EDGE_LIMIT, trouble)
        return ErrorCode.DOMAIN.unless(jnp.all(jnp.isfinite(shares)), trouble)

    def forecast(self, log_prob: LogFunction, earlier: Code, *later: Code) -> Forecast:
        """`log_prob`, or NaN if the nodes do not hold the density or there is other trouble."""
        trouble = first_error(earlier, self.trouble(self.params), *later)
        shares = self.shares(self.params)
        return Forecast(
            lambda x: nan_unless((trouble == 0) & ~self._edges.too_coarse(shares, x), log_prob(x)),
            trouble,
        )


@jax.jit
def _is_listed(points: Array, outcomes: Array) -> Array:
    def listed(point: Array) -> Array:
        return jnp.any(jnp.all(real(point) == real(outcomes), 1))

    return jax.lax.map(listed, points, batch_size=max(PAIRS_AT_ONCE // outcomes.size, 1))
