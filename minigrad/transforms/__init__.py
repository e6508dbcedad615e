"""Functions of functions: staging, derivatives, `vmap` and `checkpoint`."""
