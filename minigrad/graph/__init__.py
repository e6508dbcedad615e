"""Computations as data: the graph form, tracing into it, passes over it, and running it in NumPy."""
