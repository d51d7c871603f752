"""Warnings about a fit, attributed to the user's line that asked for it."""

import contextlib
import inspect
import traceback
import warnings


class FitWarning(UserWarning):
    """A fit finished, but there is reason to doubt part of its result."""


def warn(message: str) -> None:
    # Python shows a warning once for each place, so naming ours would silence later fits.
    own = (__name__.partition(".")[0], contextlib.__name__)
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    level = next((depth for depth, name in enumerate(packages, 1) if name not in own), 1)
    warnings.warn(message, FitWarning, stacklevel=level)
