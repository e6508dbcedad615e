"""Which buffers share memory: scratch values with one another, and outputs with the inputs that they replace."""

from collections.abc import Iterable

from ..graph.form import Value
from .fusion import Kernel, Step
from .layout import Layout

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def last_uses(steps: list[Step], layout: Layout) -> dict[Value, int]:
    """For each buffer, the position of the last step that touches it."""
    return {layout[x].base: position for position, step in enumerate(steps) for x in (*step.inputs, *step.outputs)}


def pack(lifetimes: Iterable[tuple[Value, int, int]], start: int) -> tuple[dict[Value, int], int]:
    """Offsets for buffers, given by first use with their first and last step, and the bytes needed in all."""
    offsets: dict[Value, int] = {}
    live: list[tuple[int, int, int]] = []  # begin, end, last step
    total = start
    for value, first, last in lifetimes:
        live = sorted(block for block in live if block[2] >= first)
        offset, size = start, aligned(value.size * value.dtype.itemsize)
        for begin, end, _ in live:
            if offset + size <= begin:
                break
            offset = end
        offsets[value] = offset
        live.append((offset, offset + size, last))
        total = max(total, offset + size)
    return offsets, total


def can_overwrite(writer: Step, position: int, new: Value, old: Value, last_use: int, layout: Layout) -> bool:
    """Whether the step at `position` may write `new` into the buffer of `old`."""
    if last_use != position:
        return last_use < position
    if not isinstance(writer, Kernel) or new not in writer.stored:
        return False
    # A kernel loads an element before it stores it, so reading just that element is safe.
    operands = writer.product.inputs if writer.product else ()
    views = [layout[x] for x in writer.loaded if layout[x].base is old]
    return all(layout[x].base is not old for x in operands) and all(
        view.is_whole() and view.shape == writer.shape for view in views
    )
