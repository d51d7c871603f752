"""The predictors: what they share, those of one family, and those made of others."""
