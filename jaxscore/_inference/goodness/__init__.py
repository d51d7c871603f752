"""Whether a model describes the data."""
