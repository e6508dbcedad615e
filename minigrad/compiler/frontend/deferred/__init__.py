"""Deferred calls: the function's Python runs, its ops wait, and each stretch of them runs as one compiled program."""
