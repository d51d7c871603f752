"""Questions about a program that its equations answer, without running it."""
