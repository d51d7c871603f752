"""A user's arrays as rows, and their way to the devices."""
