"""The Fisher geometry of a family, and the posterior means that follow from it.

With C(θ, θ′) the mean of log p(x | θ′) under θ, the Fisher matrix is ∂ᵢ∂′ⱼC, the mixture and
exponential connections are ∂ᵢ∂ⱼ∂′ₖC and ∂′ᵢ∂′ⱼ∂ₖC, and the skewness is their difference.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._core.settings import check_memory, held, is_concrete
from .._core.types import Scalar
from .._quadrature.floats import nan_unless, real
from ._compiling import compiled_call
from ._factors import inverse_root
from ._families.base import Family
from ._families.custom import Custom
from ._families.derived import learner_of
from ._families.learner import FamilyLearner
from ._forecasts import Code, ErrorCode, Matrix, Vector, advice, first_error
from ._inputs import Reader, Steps, as_numbers
from ._predictors.of_family import LogPrior, flat_prior
from ._settings import positive_number


class _Member(NamedTuple):
    """A family at some parameters. Everything is a mean over the rows of `covariates`."""

    family: FamilyLearner
    params: Vector
    covariates: PyTree

    def over_rows(self, function: Callable[[PyTree], Array]) -> Array:
        if self.covariates is None:
            return function(None)[None]
        return jax.vmap(function)(self.covariates)

    def cross(self, truth: Vector, params: Vector) -> Scalar:
        return self.over_rows(lambda row: self.family._mean_log_density(truth, params, row)).mean()

    def fisher(self) -> Matrix:
        return self.over_rows(lambda row: self.family._fisher(self.params, row)).mean(0)

    def skewness(self) -> Float[Array, "d d d"]:
        def connection(once: int, twice: int) -> Array:
            third = jax.jacfwd(jax.jacfwd(jax.grad(self.cross, once), twice), twice)
            return third(self.params, self.params)

        return connection(1, 0) - connection(0, 1)

    def connections(self, root: Matrix) -> tuple[Vector, Vector]:
        """The traces Iⁱʲ Γᵢⱼₖ of the mixture and exponential connections, without a d³ tensor."""
        at = self.params
        mixture = jax.grad(lambda b: _trace(lambda a: self.cross(a, b), at, root))(at)
        exponential = jax.grad(lambda a: _trace(lambda b: self.cross(a, b), at, root))(at)
        return mixture, exponential


def _trace(function: Callable[[Vector], PyTree], at: Vector, root: Matrix) -> PyTree:
    """tr(I⁻¹∇²f), as second derivatives along the columns of a root of I⁻¹."""

    def along(u: Vector) -> PyTree:
        return jax.jvp(lambda p: jax.jvp(function, (p,), (u,))[1], (at,), (u,))[1]

    return jax.tree.map(lambda a: a.sum(0), jax.vmap(along, 1)(root))


def _evaluate(
    compute: Callable[..., PyTree],
    family: Family,
    params: PyTree,
    covariates: PyTree,
    *extra: PyTree,
    functions: tuple[Callable[..., PyTree] | None, ...] = (),
) -> PyTree:
    """`compute(member, *extra, *functions)` in the precision of `params`, if it is defined."""
    learner = learner_of(family)
    entries = learner._size ** (3 if compute is _Member.skewness else 2)
    check_memory(entries, f"The geometry of {learner._name}", "Use fewer parameters")
    reader, is_one = _reader(learner, params, covariates)
    rows = reader.covariates(reader.stacked(covariates) if is_one else covariates)
    vector = learner._flatten(params)
    owner = learner, functions
    result, trouble = compiled_call(_guarded, owner, vector, rows, *extra, static=(compute,))
    if is_concrete(trouble) and trouble:
        reason = advice(trouble)
        if trouble == ErrorCode.DOMAIN:
            reason = "`params` is not finite, or not in the interior of the model's domain"
        if trouble == ErrorCode.SINGULAR and rows is not None:
            reason += ". One row rarely does: stack them all in `covariates`"
        raise ValueError(f"The geometry of {learner._name} is undefined here, because {reason}.")
    given = [a.dtype for a in jax.tree.leaves(params) if eqx.is_inexact_array(a)]
    dtype = jnp.result_type(jnp.float32, *given) if given else vector.dtype
    return jax.tree.map(lambda a: a.astype(dtype), result)


def _guarded(
    compute: Callable[..., PyTree], owner: PyTree, params: Vector, rows: PyTree, *extra: PyTree
) -> tuple[PyTree, Code]:
    """The traced part of `_evaluate`: the result, NaN if it is undefined, and the reason."""
    family, functions = owner
    point = _Member(family, params, family._space.cast_covariates(rows))
    trouble = jnp.max(point.over_rows(lambda row: family._trouble_at(params, row)))
    trouble = ErrorCode.DOMAIN.unless(jnp.all(jnp.isfinite(params)), trouble)
    if compute not in (_Member.fisher, _Member.skewness):
        root, regular = inverse_root(point.fisher())
        trouble, extra = first_error(trouble, ErrorCode.SINGULAR.unless(regular)), (root, *extra)
    result = compute(point, *extra, *functions)
    return jax.tree.map(lambda a: nan_unless(trouble == 0, a), result), trouble


def _reader(family: FamilyLearner, params: PyTree, covariates: PyTree) -> tuple[Reader, bool]:
    """The family's reader, and whether `covariates` is one row rather than a stack."""
    reader = Reader(family._space, family._name, "In row {}".format)
    if covariates is None or (width := reader.space.width) == 0:
        return reader, True
    if not isinstance(family, Custom):
        rows = as_numbers(covariates)
        return reader, np.ndim(rows) < 2 and (width != 1 or np.size(rows) <= 1)
    # Only the model knows the shape of a row: it is one if the model takes it and gives a scalar.
    rows = reader.covariates(reader.stacked(covariates))
    try:
        at = family._flatten(params), family._edges.nodes[0]
        jax.eval_shape(lambda row: family._model(row)(*at), jax.tree.map(lambda a: a[0], rows))
    except (TypeError, ValueError):
        return reader, any(leaf.ndim == 1 for leaf in jax.tree.leaves(rows))
    return reader, True


def fisher(family: Family, params: PyTree, *, covariates: PyTree = None) -> Matrix:
    """The Fisher matrix of one observation, I = E[ssᵀ], where s = ∇ log p(x | params).

    `covariates` is one row, or many, over which the geometry is averaged. The order of the
    entries is that of the family's parameters, or of `ravel_pytree` if they are a tree.

    >>> fisher(Normal(), [0.0, 2.0]).tolist()  # 1/v and 1/2v²
    [[0.5, 0.0], [0.0, 0.125]]
    """
    return _evaluate(_Member.fisher, family, params, covariates)


def skewness(family: Family, params: PyTree, *, covariates: PyTree = None) -> Float[Array, "d d d"]:
    """The skewness tensor of one observation, Tᵢⱼₖ = E[sᵢsⱼsₖ], as for `fisher`.

    >>> skewness(Poisson(), 2.0).tolist()  # 1/rate²
    [[[0.25]]]
    """
    return _evaluate(_Member.skewness, family, params, covariates)


def shift(family: Family, params: PyTree, *, covariates: PyTree = None) -> PyTree:
    """The vector field Vⁱ = ¼ Iⁱʲ Tⱼₖₗ Iᵏˡ, shaped like `params`.

    Under Jeffreys' prior the posterior mean of a mean parameter is the estimate plus 2V/t.

    >>> round(float(shift(Bernoulli(), 0.3)), 4)  # (1 − 2p)/4
    0.1
    """
    return learner_of(family)._present(_evaluate(_shift, family, params, covariates))


def _shift(point: _Member, root: Array) -> Vector:
    mixture, exponential = point.connections(root)
    return root @ ((mixture - exponential) @ root) / 4


def natural_gradient(
    family: Family, params: PyTree, x: ArrayLike, *, covariates: PyTree = None
) -> PyTree:
    """I⁻¹s for the point `x`, shaped like `params`. After t observations, step by this/(t + 1).

    With many rows of `covariates`, `x` has a point for each, and s is their mean.

    >>> round(float(natural_gradient(Poisson(), 2.0, 5)), 4)  # x − rate
    3.0
    """
    reader, is_one = _reader(learner := learner_of(family), params, covariates)
    steps = reader.step(x, covariates) if is_one else reader.steps(x, covariates)
    return learner._present(_evaluate(_natural_gradient, family, params, covariates, steps))


def _natural_gradient(point: _Member, root: Array, steps: Steps) -> Vector:
    rows, ok = steps.checked(point.family._space)
    scores = jax.vmap(jax.grad(point.family._log_density), (None, 0, 0))(point.params, *rows)
    return nan_unless(jnp.all(ok), root @ (scores.mean(0) @ root))


def posterior_mean(
    family: Family,
    params: PyTree,
    f: Callable[[PyTree], PyTree],
    count: ArrayLike,
    *,
    log_prior: LogPrior | None = None,
    covariates: PyTree = None,
) -> PyTree:
    """E[f(θ) | data] to O(1/t²), from the estimate `params` and the number t = `count` alone.

    It is f + (V·∇f + ½ Δf + ∇fᵀI⁻¹∇log β)/t, where V is `shift`, Δ is the Laplacian of the Fisher
    metric, and β is the ratio of `log_prior` to Jeffreys' prior. f may return any pytree of
    arrays. The order of the error holds for exponential families.

    >>> round(float(posterior_mean(Bernoulli(), 0.3, lambda p: p, 100)), 4)  # p + (½ − p)/t
    0.302
    """
    count = positive_number(count, "count")
    log_prior = None if log_prior is None else held(log_prior, "log_prior", "params")
    functions = held(f, "f", "params"), log_prior
    return _evaluate(_posterior_mean, family, params, covariates, count, functions=functions)


def _posterior_mean(
    point: _Member,
    root: Array,
    count: Scalar,
    f: Callable[[PyTree], PyTree],
    log_prior: LogPrior | None,
) -> PyTree:
    def function(params: Vector) -> PyTree:
        return jax.tree.map(real, f(point.family._present(params)))

    _, exponential = point.connections(root)
    # V and the Laplacian's first-order part add up to this.
    drift, allowed = -exponential / 2, True
    if (prior := flat_prior(point.family, log_prior)) is not None:

        def log_beta(params: Vector) -> Scalar:
            information = point._replace(params=params).fisher()
            return prior(params) - jnp.linalg.slogdet(information)[1] / 2

        value, pull = jax.value_and_grad(log_beta)(point.params)
        drift, allowed = drift + pull, jnp.isfinite(value)
    value, slope = jax.jvp(function, (point.params,), (root @ (drift @ root),))
    return jax.tree.map(
        lambda value, slope, curve: nan_unless(allowed, value + (slope + curve / 2) / count),
        value,
        slope,
        _trace(function, point.params, root),
    )
