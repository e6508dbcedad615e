"""Tables as text."""

from collections.abc import Sequence


def table(head: Sequence[str], rows: Sequence[Sequence[str]], *, text_columns: int, foot: str) -> str:
    """A table as text. The first `text_columns` are aligned left, and the others, which hold numbers, right."""
    widths = [max(map(len, column)) for column in zip(head, *rows)]
    pads = [str.ljust if index < text_columns else str.rjust for index in range(len(head))]
    first, *rest = ["  ".join(pad(*cell) for pad, cell in zip(pads, zip(row, widths))) for row in (head, *rows)]
    rule = "-" * len(first)
    return "\n".join(line.rstrip() for line in (first, rule, *rest, rule, foot))


def in_bytes(count: int) -> str:
    """A number of bytes as text, such as "12 B" or "3.4 MB"."""
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
