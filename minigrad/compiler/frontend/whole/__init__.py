"""Whole calls: Python is skipped, for a function that was seen to be closed and while its guards hold."""
