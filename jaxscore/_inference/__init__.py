"""Covariances and tests."""
