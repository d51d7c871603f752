"""The ways to turn a family's statistics into a law for the next point."""
