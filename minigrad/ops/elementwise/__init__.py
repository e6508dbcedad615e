"""Elementwise ops, with broadcasting."""
