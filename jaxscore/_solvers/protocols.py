"""What a solver asks of the function that it minimises, and tells whoever runs it."""

from typing import Protocol

import numpy as np
from jaxtyping import PyTree

from .._types import Iterate, Vector

# What it takes to go on from the middle of a run: arrays, and notes that JSON can hold.
Snapshot = tuple[dict[str, PyTree], dict[str, PyTree]]


class SmoothFunction(Protocol):
    """`start` has the dtype of its arithmetic, and `eps` is the precision of that.

    `blocks` are the places in the vector of the arrays that it was made from.
    """

    start: Vector
    eps: float
    blocks: list[slice]
    is_quadratic: bool
    is_quadratic_in_each_block: bool

    def evaluate(self, at: Vector) -> Iterate: ...

    def hessian_product(self, at: Vector, direction: Vector, grad: Vector | None = None) -> Vector:
        """`grad`, the gradient at `at`, may make it cheaper."""
        ...

    def describe(self, positions: np.ndarray) -> str:
        """The names of some entries, for a message."""
        ...


class Observer(Protocol):
    """Follows a run and saves its progress. If it `stops_early`, it does so by raising."""

    stops_early: bool

    def resume(self, like: dict[str, PyTree]) -> tuple[Snapshot, int] | None:
        """An earlier offer, whose arrays are among those of `like`, and the steps before it."""

    def offer(self, snapshot: Snapshot) -> None:
        """The run could go on from here."""

    def reached(self, iterate: Iterate, steps: int) -> None:
        """If `steps` has not changed, the last step was only refined."""
