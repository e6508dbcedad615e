"""Function transforms: staging, derivatives, `vmap` and `checkpoint`."""
