"""Traced functions as lists of steps. All that knows JAX's internals is here."""
