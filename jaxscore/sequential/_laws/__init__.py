"""The law of the next point, beyond its density: moments, marginals and draws."""
