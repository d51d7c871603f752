"""Minimisers. They know vectors and functions, not rules or rows."""
