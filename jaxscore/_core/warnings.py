"""Warnings about a fit, attributed to the user's line that asked for it."""

import contextlib
import contextvars
import inspect
import traceback
import warnings
from collections.abc import Iterator

_RECORD = contextvars.ContextVar[list[str] | None]("record", default=None)


class FitWarning(UserWarning):
    """A fit finished, but there is reason to doubt part of its result.

    Every warning of `fit`, `fit_path` and `compare` has this class, so a filter can choose them.

    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=FitWarning):
    ...     fit(Hyvarinen(), lambda p, x: p[1] - (x - p[0]) ** 2 / 2, np.zeros(2), [1.0, 3.0])
    ... # doctest: +ELLIPSIS
    Traceback (most recent call last):
    jaxscore._core.warnings.FitWarning: The data do not determine `params[1]`: other values score...
    """


@contextlib.contextmanager
def recording() -> Iterator[list[str]]:
    """The texts that are warned of within the block. None is given twice."""
    token = _RECORD.set(texts := [])
    try:
        yield texts
    finally:
        _RECORD.reset(token)


def warn(message: str) -> None:
    """Give a `FitWarning`."""
    if (texts := _RECORD.get()) is not None:
        if message in texts:
            return
        texts.append(message)
    # Python shows a warning once for each place, so naming ours would silence later fits.
    # The others lend us decorators.
    own = (__name__.partition(".")[0], contextlib.__name__, "equinox", "numpy")
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    level = next((depth for depth, name in enumerate(packages, 1) if name not in own), 1)
    warnings.warn(message, FitWarning, stacklevel=level)
