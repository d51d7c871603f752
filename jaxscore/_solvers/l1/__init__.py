"""Minimisers for an ℓ1 penalty."""
