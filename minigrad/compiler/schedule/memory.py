"""Memory planning: buffers whose lifetimes do not overlap share one arena."""

from collections.abc import Iterable, Mapping
from typing import Any

from .views import Buffer


def aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def lifetimes(steps: Iterable[Any]) -> dict[Buffer, tuple[int, int]]:
    """Liveness: for each buffer, in order of first use, the first and the last step that touches it."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for position, step in enumerate(steps):
        for x in (*step.inputs, *step.results):
            spans[x.buffer] = spans.get(x.buffer, (position,))[0], position
    return spans


def pack(spans: Mapping[Buffer, tuple[int, int]], alignment: int) -> tuple[dict[Buffer, int], int]:
    """First-fit offsets for buffers with these lifetimes, and the bytes needed in all."""
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # begin, end, last step
    total = 0
    for buffer, (first, last) in spans.items():
        live = sorted(block for block in live if block[2] >= first)
        offset, size = 0, aligned(buffer.nbytes, alignment)
        for begin, end, _ in live:
            if offset + size <= begin:
                break
            offset = end
        offsets[buffer] = offset
        live.append((offset, offset + size, last))
        total = max(total, offset + size)
    return offsets, total
