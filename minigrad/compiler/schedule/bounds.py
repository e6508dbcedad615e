"""A static bounds check before code is generated: no statement reaches outside its buffers."""

from collections.abc import Iterable

from ...ops.linalg.product import Matmul
from .plan import Block, Item, NumPyCall, Repeat, Statement, results_of
from .views import View


def check_bounds(items: Iterable[Item], last: tuple[int, ...] = ()) -> None:
    """Raise for a view outside its buffer. In a block, `last` is the last group's start, and each loop's last step."""
    for item in items:
        if isinstance(item, Block | Repeat):
            end = item.batch - item.group if isinstance(item, Block) else (item.times or 1) - 1
            check_bounds(item.body, (*last, end))
            continue
        views = [*item.inputs, *results_of(item)]
        is_flat = isinstance(item, Statement) and not isinstance(item.op, Matmul)
        if (is_flat and len({x.size for x in views}) > 1) or not all(_is_inside(x, last) for x in views):
            op = item.node.op if isinstance(item, NumPyCall) else item.op
            raise RuntimeError(f"jit: the work for {op._name} would reach outside its memory; please report this")


def _is_inside(x: View, last: tuple[int, ...]) -> bool:
    lowest, highest = x.extent(last)
    return not x.size or 0 <= lowest <= highest < x.buffer.size
