"""Modes whose weights the rule cannot see."""
