"""The exact Laplacian of a traced function, at the cost of one derived by hand."""
