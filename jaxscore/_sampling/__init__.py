"""Draws from a model, and its normalising constant."""
