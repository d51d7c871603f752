"""How each kind of equation adds to the Laplacian, and passes Jacobians on."""
