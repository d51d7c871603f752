"""A rule applied to every row, and the mean score as a function of the parameters."""
