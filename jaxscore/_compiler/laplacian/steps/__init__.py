"""How each kind of step adds to the Laplacian, and passes Jacobians on."""
