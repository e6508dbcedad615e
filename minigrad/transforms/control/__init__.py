"""Loops and branches: `scan`, `while_loop` and `cond`, and the ops with bodies that they become in a graph."""
