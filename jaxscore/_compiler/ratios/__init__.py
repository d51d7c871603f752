"""How a log-density changes when one site of the point does."""
