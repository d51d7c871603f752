"""Whether the data or the model end somewhere that the rule does not know."""
