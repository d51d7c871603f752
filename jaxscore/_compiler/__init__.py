"""Traced functions as lists of equations. All that knows JAX's internals is here."""
