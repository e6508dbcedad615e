"""Products, solvers, factorizations and norms."""
