"""Generating and running native code. Nothing here is imported until something is compiled."""
