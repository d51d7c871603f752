"""The progress bar of a long call."""

from tqdm import tqdm

from .settings import check_flag

_SECONDS_BEFORE_BAR = 2.0


def progress_bar(progress: bool | None, name: str, total: int | None = None) -> tqdm:
    """By default it appears after a delay, and only in a terminal or a notebook."""
    from tqdm import auto  # In a notebook this loads the widgets, which takes time.

    if progress is None:
        return auto.tqdm(
            desc=name, total=total, unit="step", disable=None, delay=_SECONDS_BEFORE_BAR
        )
    check_flag(progress, "progress")
    return auto.tqdm(desc=name, total=total, unit="step", disable=not progress)
