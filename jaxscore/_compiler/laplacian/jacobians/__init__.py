"""Jacobians in factored form, and their passage through linear equations."""
