"""A learner keeps the statistics of a stream, whose steps come from its sample space."""

import abc
import functools
import operator
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from .._core.types import AnyRule, Flags, Model, Numbers, Scalar, Shape
from .._domains.base import Domain
from .._domains.named import Domains, contains, each_domain
from .._quadrature.floats import real
from .._rules.base import declared
from ._forecasts import Code, Past


class Condition(NamedTuple):
    """A test of a stack of points, in NumPy where possible, and what to say of one that fails."""

    holds: Callable[[PyTree], Flags]
    refusal: str


class SampleSpace(NamedTuple):
    """What a learner takes at each step. None means any shape or width, or an unknown kind."""

    shape: Shape | None
    width: int | None  # The number of covariates.
    is_discrete: bool | None
    cast: Callable[[PyTree], PyTree]  # To the type that the learner computes with.
    conditions: tuple[Condition, ...] = ()
    capacity: int | None = None  # The most points that can be learned, if there is a limit.
    rules: tuple[AnyRule, ...] = ()  # Those that score the points, and may name their parts.
    members: tuple["SampleSpace", ...] = ()  # Those of a mixture.

    def scored_by(self, rule: AnyRule) -> "SampleSpace":
        """The part of this space that `rule` can score."""
        if (domain := declared(rule).domain) is None:
            return self._replace(rules=(*self.rules, rule))
        refusal = " Or it ".join(dict.fromkeys(part._refusal for part in each_domain(domain)))
        inside = Condition(functools.partial(_in_domain, domain), refusal)
        return self._replace(conditions=(*self.conditions, inside), rules=(*self.rules, rule))

    def supports(self, x: Array) -> Bool[Array, ""]:
        """Whether a forecast may have mass at x. In a mixture, one member is enough for that."""
        if self.members:
            return jnp.any(jnp.stack([member.supports(x) for member in self.members]))
        return jnp.all(jnp.array([jnp.all(holds(x[None])) for holds, _ in self.conditions], bool))

    def cast_covariates(self, covariates: PyTree) -> PyTree:
        """A member of a mixture that takes no covariates ignores those of the others."""

        def converted(leaf: Numbers) -> Array:
            # A model of the user's own may index with its integer covariates.
            keep = self.width is None and not jnp.issubdtype(leaf.dtype, jnp.floating)
            return jnp.asarray(leaf) if keep else real(leaf)

        return None if self.width == 0 else jax.tree.map(converted, covariates)

    @property
    def most_steps(self) -> int:
        return self.capacity or jnp.iinfo(jnp.result_type(int)).max


def _in_domain(domain: Domains, points: PyTree) -> Flags:
    if isinstance(domain, Domain) and not isinstance(points, dict):
        return domain._inside(points, points.shape[1:])
    with jax.ensure_compile_time_eval():
        return jax.vmap(lambda x: contains(domain, x))(jax.tree.map(jnp.asarray, points))


def all_by_row(flags: Iterable[Flags]) -> Flags:
    """Whether each row is true in every entry of every stack."""
    rows = (each.all(tuple(range(1, each.ndim))) for each in flags)
    return functools.reduce(operator.and_, rows)  # pyright: ignore[reportReturnType]


class UserModel(NamedTuple):
    """A user's log-density, its starting parameters, and the rule that it is learned by, if any."""

    logdensity: Model
    params: PyTree
    rule: AnyRule | None
    space: SampleSpace


class Learner(eqx.Module):
    """What keeps a stream's statistics: a family, or a predictor that needs none.

    The methods trust their inputs.
    """

    # A sentence on what the estimate needs, for warnings.
    _needs: ClassVar[str] = ""

    @property
    @abc.abstractmethod
    def _name(self) -> str:
        """A name, with the settings that fix the layout of the state."""

    @property
    @abc.abstractmethod
    def _space(self) -> SampleSpace: ...

    @abc.abstractmethod
    def _start(self, has_prior: bool) -> PyTree:
        """The statistics of no points."""

    def _absorb(self, past: Past, x: PyTree) -> PyTree:
        """The statistics after x. A learner defines either this or `_update`."""
        raise NotImplementedError

    def _update(self, past: Past, x: PyTree, is_gap: Array | None = None) -> PyTree:
        """The same for a step that may be a gap. The branch here copies the statistics."""
        if is_gap is None:
            return self._absorb(past, x)
        return jax.lax.cond(is_gap, lambda: past.stats, lambda: self._absorb(past, x))

    def _log_evidence(self, past: Past, x: Array) -> Scalar:
        """The past's log-likelihood, less a penalty for the fit, or NaN. Its last point was x."""
        return real(jnp.nan)

    @abc.abstractmethod
    def _estimate(self, past: Past) -> PyTree:
        """The estimate, as vectors."""

    @abc.abstractmethod
    def _present(self, params: PyTree) -> PyTree:
        """The same, as users see it."""

    def _trouble(self, past: Past, *, thorough: bool = False) -> Code:
        """What stopped the learning. `thorough` adds checks that are too costly for each step."""
        return None

    def _models(self) -> list[UserModel]:
        """Those that `prequential` checks."""
        return []
