"""Keeping the memory of a freed tape for the next one."""

import numpy as np


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system, which each step would fault in again page by page.

    Once it has seen a block of under 32 MiB freed, it keeps up to twice that size. Unlike a call of `mallopt`, this
    yields to the user's own `MALLOC_*` settings, and means nothing to other allocators.
    """
    np.empty(31 << 20, np.uint8)  # never touched, so it costs nothing
