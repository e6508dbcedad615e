"""One adapter for each framework whose gradients can be checked. `base` says what an adapter does."""
