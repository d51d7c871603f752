"""`fit_path`: sparse fits along a path of penalties, and the choice among them."""
