"""Bounded dynamic shapes: padding the axes that vary up to a bound, with masks that are inputs of the graph."""
