"""Which coordinates interact, and which can therefore move together."""
