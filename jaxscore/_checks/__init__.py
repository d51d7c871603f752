"""What `check=True` looks for, with one file for each check."""
