"""Data frames and series."""


def column_names(data: object) -> list[object] | None:
    """The names of a frame's columns, or that of a series, for messages."""
    name = getattr(data, "name", None)
    names = getattr(data, "columns", [name] if isinstance(name, str) else None)
    return None if names is None else list(names)
