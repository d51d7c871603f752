"""The tests, in folders that mirror the package."""

from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent
