"""Saved results and checkpoints."""
