"""Local scoring rules for discrete outcomes, which need only ratios of densities."""
