"""Scoring rules: functions of a one-argument log-density and one point."""
