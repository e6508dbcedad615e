"""Where each value lies: in a buffer of its own, or as a strided view of another's."""

import math
from typing import NamedTuple

from ..graph.form import Graph, Node, Value
from ..op import Op, Shape
from ..ops import keys
from ..ops.index import Slice
from ..ops.operands import Cast
from ..ops.shape import BroadcastTo, Reshape, Transpose


class View(NamedTuple):
    """Elements of the buffer of `base`. Strides and offset count elements; an axis of size 1 has stride 0."""

    base: Value
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    def broadcast(self, shape: Shape) -> "View":
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def is_whole(self) -> bool:
        """Whether it is all of the buffer, in order."""
        return self.strides == dense_strides(self.shape) and math.prod(self.shape) == self.base.size


def dense_strides(shape: Shape) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)])


class Layout(dict[Value, View]):
    """The view of each value. One that is not listed is the whole of its own buffer."""

    def __missing__(self, value: Value) -> View:
        return View(value, value.shape, dense_strides(value.shape))


def lay_out(graph: Graph) -> tuple[Layout, list[Node], list[Value]]:
    """Resolve the view ops. Gives the views, the nodes that compute, and a distinct buffer for each output."""
    layout = Layout()
    nodes: list[Node] = []

    def copied(value: Value) -> Value:
        nodes.append(Node(Cast(value.dtype), (value,), (Value(graph, value),)))  # type: ignore[arg-type]
        return nodes[-1].outputs[0]

    for node in graph.nodes:
        if isinstance(node.op, Transpose | BroadcastTo | Slice | Reshape) and node.outputs[0].size:
            (source,), (result,) = node.inputs, node.outputs
            view = _viewed(node.op, layout[source], result.shape)
            layout[result] = view or View(copied(source), result.shape, dense_strides(result.shape))
        else:
            nodes.append(node)

    unclaimed = {result for node in nodes for result in node.outputs}
    outputs = []
    for output in graph.outputs:
        view = layout[output]
        outputs.append(view.base if view.base in unclaimed and view.is_whole() else copied(output))
        unclaimed.discard(outputs[-1])
    return layout, nodes, outputs


def _viewed(op: Op, view: View, shape: Shape) -> View | None:
    if isinstance(op, Transpose):
        return view._replace(shape=shape, strides=tuple([view.strides[axis] for axis in op.axes]))
    if isinstance(op, Slice):
        return _sliced(view, op.key, shape)
    return view.broadcast(shape) if isinstance(op, BroadcastTo) else _reshaped(view, shape)


def _sliced(view: View, key: keys.Key, shape: Shape) -> View:
    axes, offset, strides = zip(view.shape, view.strides), view.offset, []
    for entry in keys.spelled_out(key, len(view.shape)):
        if entry is keys.NEW_AXIS:
            strides.append(0)
            continue
        size, stride = next(axes)
        if type(entry) is int:
            offset += entry % size * stride
        else:
            taken = range(size)[slice(*entry)]
            offset += taken.start * stride
            strides.append(taken.step * stride * (len(taken) > 1))
    return View(view.base, shape, tuple(strides), offset)


def _reshaped(view: View, shape: Shape) -> View | None:
    """The view in another shape, if each new axis falls within one evenly spaced run of the old."""
    runs = [(size, stride) for size, (stride,) in merged_axes(view.shape, [view.strides])]
    left, stride, strides = 1, 0, []
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride * (size > 1))
        left, stride = left // size, stride * size
    return view._replace(shape=shape, strides=tuple(strides[::-1]))


def merged_axes(shape: Shape, strides: list[tuple[int, ...]]) -> list[tuple[int, tuple[int, ...]]]:
    """The fewest axes that walk several views of one shape: for each, its size and every view's stride."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in zip(shape, zip(*strides)):
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple([step * size for step in steps]):
            size *= axes.pop()[0]
        axes.append((size, steps))
    return axes
