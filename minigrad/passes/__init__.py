"""Checks of a graph, and rewrites that keep its results."""
