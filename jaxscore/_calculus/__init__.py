"""Derivatives in x, and everything else that reads a jaxpr."""

from .blocks import even_split
from .compiled import compile_for
from .degree import coarsest_resolution, polynomial_degree
from .footprint import working_size
from .laplacian import (
    as_point,
    check_method,
    derivatives,
    laplacian,
    scalar_valued,
    weight_drift,
)
from .precision import full_precision
from .program import trace
from .staging import Staged, stage

__all__ = [
    "Staged",
    "as_point",
    "check_method",
    "coarsest_resolution",
    "compile_for",
    "derivatives",
    "even_split",
    "full_precision",
    "laplacian",
    "polynomial_degree",
    "scalar_valued",
    "stage",
    "trace",
    "weight_drift",
    "working_size",
]
