"""Parametric models: what each keeps of the past, and its formula for each predictor."""
