"""A last check before code is generated: no work reaches outside its buffers."""

from collections.abc import Iterable

from ...ops.linalg.product import Matmul
from .plan import InNumPy, Item, Repeat
from .views import View


def check_bounds(items: Iterable[Item], last: tuple[int, ...] = ()) -> None:
    """Within a loop over time, `last` is its last turn and the first example of its last group."""
    for item in items:
        if isinstance(item, Repeat):
            check_bounds(item.body, (item.times - 1, item.batch - item.group))
            continue
        views = [*item.inputs, *(item.results if isinstance(item, InNumPy) else [item.result])]
        in_step = isinstance(item, InNumPy) or isinstance(item.op, Matmul) or len({x.size for x in views}) == 1
        if not (in_step and all(_is_inside(x, last) for x in views)):
            op = item.node.op if isinstance(item, InNumPy) else item.op
            raise RuntimeError(f"jit: the work for {op._name} would reach outside its memory; please report this")


def _is_inside(x: View, last: tuple[int, ...]) -> bool:
    lowest, highest = x.extent(last)
    return not x.size or 0 <= lowest <= highest < x.buffer.size
