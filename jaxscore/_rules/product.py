"""One rule for each named part of a point."""

import functools
import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import DTypeLike, PyTree

from .._checking import scalar_valued
from .._domains.named import Domains, check_names, map_named
from .._tracing.program import trace
from .._types import AnyRule, Key, LogDensity, Scalar
from .base import Declared, GuardedRule, declared, held_rule, without_noise
from .guards import BadPoint, Guard, guarded


class Product(GuardedRule):
    """The rule for points whose parts are of different kinds, continuous or discrete.

    S(x, ℓ) = Σₖ Sₖ(xₖ, ℓ as a function of xₖ alone), which scores each part given the others. It is
    proper if each Sₖ is. A point is a dict with the keys of `rules`, and so are the data; a frame's
    columns are taken by name. Part k, in sorted order, gets `jax.random.fold_in(key, k)`.

    >>> rule = Product({"angle": Hyvarinen(Circle()), "label": RatioMatching((0, 1))})
    >>> logdensity = lambda x: x["label"] * (jnp.cos(x["angle"]) - 1)
    >>> float(rule(logdensity, {"angle": 0.0, "label": 1}))  # −1 + (1/2)²
    -0.75
    """

    rules: dict[str, AnyRule]

    def __init__(self, rules: Mapping[str, AnyRule]):
        if not isinstance(rules, Mapping):
            raise TypeError(
                '`rules` must be a dict from each name to its rule, such as `{"speed": '
                f"Hyvarinen(Positive())}}`, got {rules!r}."
            )
        if not rules:
            raise ValueError("`rules` is empty. Give a rule for each name in a point.")
        self.rules = {name: held_rule(rules[name], f"rules[{name!r}]") for name in sorted(rules)}

    @property
    def domain(self) -> Domains:
        return {name: part.domain for name, part in self._parts().items()}

    @property
    def order(self) -> int | None:
        orders = [part.order for part in self._parts().values()]
        return None if None in orders else max(filter(None, orders), default=0)

    @property
    def is_stochastic(self) -> bool | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        flags = [part.is_stochastic for part in self._parts().values()]
        return True in flags or (None if None in flags else False)

    @property
    def is_homogeneous(self) -> bool | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        flags = [part.is_homogeneous for part in self._parts().values()]
        return False not in flags and (None if None in flags else True)

    def __call__(self, logdensity: LogDensity, x: PyTree, *, key: Key = None) -> Scalar:
        check_names(self.rules, x)
        logdensity, scores = scalar_valued(logdensity), []
        others = as_model_takes(self._declared(), logdensity, map_named(jnp.asarray, x))
        for number, name in enumerate(sorted(self.rules)):
            own_key = None if key is None else jax.random.fold_in(key, number)
            try:
                given = lambda part, name=name: logdensity({**others, name: part})  # noqa: E731
                scores.append(guarded(self.rules[name], given, x[name], own_key))
            except BadPoint as error:
                raise BadPoint(f"has a part {name!r} that {error.reason}") from None
        # One bad part must spoil the derivatives in the parameters of the others too.
        guard = Guard(others)
        guard.require_inside(self.domain, map_named(jnp.asarray, x))
        return guard.finish(functools.reduce(jnp.add, scores))

    def _parts(self) -> dict[str, Declared]:
        return {name: declared(rule) for name, rule in self.rules.items()}

    def _declared(self) -> Declared:
        return super()._declared()._replace(parts=self._parts())

    def _without_noise(self) -> "Product":
        return Product({name: without_noise(rule) for name, rule in self.rules.items()})


def as_model_takes(rule: Declared, logdensity: LogDensity, x: PyTree) -> PyTree:
    """The point in floats, but for the discrete parts that the model indexes or does logic with.

    A frame stores a label as it likes: floats cannot index, and small integers wrap round.
    """
    leaves, tree = jax.tree.flatten(x)
    owners = [part for _, part, piece in rule.parts_of(x) for _ in jax.tree.leaves(piece)]
    given = [jnp.result_type(leaf) for leaf in leaves]
    floats, stored, whole = [], [], []
    for owner, dtype in zip(owners, given, strict=True):
        is_float, integer = jnp.issubdtype(dtype, jnp.floating), jnp.result_type(int)
        floats.append(jnp.result_type(float) if not is_float and _is_number(owner) else dtype)
        is_whole = owner.is_discrete and (not is_float or getattr(owner.domain, "_is_whole", False))
        whole.append(integer if is_whole else floats[-1])
        stored.append(dtype if owner.is_discrete and (is_float or dtype.kind == "b") else whole[-1])

    def accepts(types: list[DTypeLike]) -> bool:
        shapes = map(jax.ShapeDtypeStruct, map(jnp.shape, leaves), types)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", DeprecationWarning)  # `one_hot` only warns.
                trace(logdensity, tree.unflatten(shapes))
        except Exception:  # A fault of the model itself comes up again when it is scored.
            return False
        return True

    types = floats
    if floats != whole and not accepts(floats):
        types = next(filter(accepts, (stored, whole)), stored)
        for place, wanted in enumerate(floats):
            relaxed = [*types[:place], wanted, *types[place + 1 :]]
            types = relaxed if relaxed not in (types, floats) and accepts(relaxed) else types
    return tree.unflatten(leaf.astype(kind) for leaf, kind in zip(leaves, types, strict=True))


def _is_number(part: Declared) -> bool:
    """A rule that says nothing is given its integers as they are."""
    return bool(part.order or part.is_discrete)
