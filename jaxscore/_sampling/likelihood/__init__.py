"""`log_likelihood`: by a normaliser, or by the probability flow."""
