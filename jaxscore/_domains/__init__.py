"""Where a point lives."""
