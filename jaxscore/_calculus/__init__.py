"""Derivatives in x, and everything else that reads a jaxpr."""

from .blocks import even_split
from .compiled import compile_for, identify, remembered
from .degree import polynomial_degree
from .footprint import working_size
from .laplacian import (
    as_point,
    check_method,
    derivatives,
    laplacian,
    scalar_valued,
    weight_drift,
)
from .plan import is_elementwise
from .precision import coarsest_resolution, draws_in_64_bits, full_precision
from .program import trace
from .staging import Staged, stage
from .width import using_x64

__all__ = [
    "Staged",
    "as_point",
    "check_method",
    "coarsest_resolution",
    "compile_for",
    "derivatives",
    "draws_in_64_bits",
    "even_split",
    "full_precision",
    "identify",
    "is_elementwise",
    "laplacian",
    "polynomial_degree",
    "remembered",
    "scalar_valued",
    "stage",
    "trace",
    "using_x64",
    "weight_drift",
    "working_size",
]
