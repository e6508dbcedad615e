"""Ops that reshape, index, reduce, sort and search arrays."""
