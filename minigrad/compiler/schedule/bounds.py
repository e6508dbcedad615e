"""A static bounds check before code is generated: no statement reaches outside its buffers."""

from collections.abc import Iterable

from ...ops.linalg.product import Matmul
from .plan import Item, NumPyCall, Repeat
from .views import View


def check_bounds(items: Iterable[Item], last: tuple[int, ...] = ()) -> None:
    """Raise for a view outside its buffer. In a loop, `last` is the last time step and the last group's start."""
    for item in items:
        if isinstance(item, Repeat):
            check_bounds(item.body, (item.times - 1, item.batch - item.group))
            continue
        views = [*item.inputs, *(item.results if isinstance(item, NumPyCall) else [item.result])]
        sizes_match = isinstance(item, NumPyCall) or isinstance(item.op, Matmul) or len({x.size for x in views}) == 1
        if not (sizes_match and all(_is_inside(x, last) for x in views)):
            op = item.node.op if isinstance(item, NumPyCall) else item.op
            raise RuntimeError(f"jit: the work for {op._name} would reach outside its memory; please report this")


def _is_inside(x: View, last: tuple[int, ...]) -> bool:
    lowest, highest = x.extent(last)
    return not x.size or 0 <= lowest <= highest < x.buffer.size
