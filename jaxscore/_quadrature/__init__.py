"""Integrals and sums over the sample space."""
