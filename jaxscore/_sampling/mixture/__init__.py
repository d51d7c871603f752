"""`reference_mixture`: a mixture that is fitted to rows, and sized on held-out ones."""
