"""`fit` and `fit_path`, their results and their files."""
