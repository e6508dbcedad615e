"""The built-in ops, a family to a module, each with its function.

The functions take arrays or tensors and return the same kind; backward rules are written with them.
"""
