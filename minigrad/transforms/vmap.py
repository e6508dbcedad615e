"""`vmap`: running code that is written for one example on a whole batch.

Ops are turned into ops on all examples, so the tape and the tracer only ever see ordinary tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..autograd.custom_rules import backward_on_tensors, duplicate, or_explain
from ..autograd.modes import holding
from ..autograd.trace import TRACE
from ..core import pytree
from ..core.graph import as_tuple
from ..core.op import Array, Fused, Op, Primitive
from ..core.sizes import same_shape, shape_rule
from ..ops.arrays.reduce import sum_to
from ..ops.arrays.shape import moveaxis
from ..ops.base.axes import one_axis
from ..ops.base.operands import stack
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor, independent
from .freezing import Frozen
from .inline import is_inline, traced_forward, with_tensors
from .vmap_levels import Level, level_of


@shape_rule
def _check_shapes(op: Primitive, inputs: Sequence[Array]) -> None:
    op.infer(*inputs)


class Batching(Level):
    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        mapped = [level_of(x) is self for x in inputs]
        if not any(mapped):
            return super().intercept(op, inputs)
        if isinstance(op, Frozen):
            return as_tuple(op.op(*op.given(inputs)))
        if isinstance(op, Fused) and not op.batch:
            return op.decompose(*inputs)
        inner = [x._data.examples if is_mapped else x for x, is_mapped in zip(inputs, mapped)]
        if op._is_custom and callable(getattr(type(op), "batch", None)):
            return self._by_own_rule(op, inner, mapped)
        if op._is_custom and is_inline(op, inputs):
            axes = tuple([0 if is_mapped else None for is_mapped in mapped])
            out = Mapped(duplicate(op), axes)(*inner)  # its settings may be assigned before the backward pass
            return pytree.map_leaves(self.wrap, out)
        if isinstance(op, Primitive):
            _check_shapes(op, inputs)  # so that an error names the shapes that the user's code sees
        out = op.batch(inner, mapped) if isinstance(op, Primitive) and op.batch else self._loop(op, inner, mapped)
        return tuple(map(self.wrap, out)) if type(out) is tuple else self.wrap(out)

    def _by_own_rule(self, op: Any, inputs: list[Array], mapped: list[bool]) -> Any:
        with holding(TRACE, self.outer):
            out = op.batch(tuple(inputs), tuple(mapped))
        for part in as_tuple(out):
            if not (isinstance(part, Tensor) and same_shape(part.shape[:1], (self.size,))):
                found = f"shape {part.shape}" if isinstance(part, Tensor) else f"a {type(part).__name__}"
                raise ValueError(f"{op._name}.batch must give tensors with {self.size} examples on axis 0, not {found}")
        return pytree.map_leaves(self.wrap, out)

    def _loop(self, op: Op, inputs: list[Array], mapped: list[bool]) -> Any:
        if not self.size:
            raise ValueError(f"vmap runs {op._name} once for each example, so it needs at least one")
        outs = [op(*[x[at] if is_mapped else x for x, is_mapped in zip(inputs, mapped)]) for at in range(self.size)]
        columns = list(zip(*outs)) if type(outs[0]) is tuple else [tuple(outs)]
        if any(len({part.shape for part in column}) > 1 for column in columns):
            raise ValueError(f"vmap: the size of the result of {op._name} differs by example; use mg.where, not a mask")
        return tuple(map(stack, columns)) if type(outs[0]) is tuple else stack(outs)


class Mapped(Op, file_name="mapped"):
    """An inline op on a batch. Its `forward` and `backward` are the `vmap` of the inner op's."""

    op: Op
    axes: tuple[int | None, ...]
    inline = True

    def __init__(self, op: Op, axes: tuple[int | None, ...]) -> None:
        vars(self).update(op=op, axes=axes, _name=op._name)

    def forward(self, *inputs: Any) -> Any:
        return vmap(functools.partial(traced_forward, self.op), self.axes)(*inputs)

    def backward(self, grad: Any, out: Any, *inputs: Any) -> tuple[Array, ...]:
        def for_one(grad: Any, out: Any, *inputs: Any) -> list[Array]:
            gradients = or_explain(backward_on_tensors, self.op, "backward", grad, out, with_tensors(inputs))
            return [each if each is None else sum_to(each, x.shape) for each, x in zip(gradients, inputs)]

        gradients = vmap(for_one, (0, 0, *self.axes))(grad, out, *inputs)
        return tuple([each if each is None or axis == 0 else each.sum(0) for each, axis in zip(gradients, self.axes)])


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that applies `f` to each example of its arguments, in batched ops rather than a loop.

    `in_axes` says along which axis the examples lie, or with `None` that an argument is shared: one entry
    for all, or a tuple with one (or a pytree of them) for each argument. Keyword arguments are mapped along
    axis 0. `out_axes` says the same of the results. Random draws differ by example.

    >>> mg.vmap(mg.dot, in_axes=(0, None))(mg.eye(2), mg.tensor([3.0, 4.0]))
    Tensor([3., 4.])
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.flatten((args, kwargs))
        axes = pytree.spread("in_axes", (tuple(in_axes) if type(in_axes) is list else in_axes, 0), (args, kwargs))
        batches = {}
        for position, (leaf, axis) in enumerate(zip(leaves, axes)):
            if axis is not None and leaf is not None:
                x = asarray(leaf)
                batches[position] = moveaxis(x, one_axis("vmap", axis, x.ndim), 0)
        sizes = shape_rule(set)([batch.shape[0] for batch in batches.values()])
        if len(sizes) != 1:
            raise ValueError(
                f"vmap needs one number of examples, but the mapped arguments have {shape_rule(sorted)(sizes)}"
            )

        level = Batching(*sizes)
        with holding(TRACE, level):
            given = [level.wrap(batches[at]) if at in batches else leaf for at, leaf in enumerate(leaves)]
            inner_args, inner_kwargs = pytree.replaced((args, kwargs), structure, given)
            result = f(*inner_args, **inner_kwargs)
        outs, out_structure = pytree.flatten(result)
        placed = map(functools.partial(_placed, level), outs, pytree.spread("out_axes", out_axes, result))
        return pytree.replaced(result, out_structure, placed)

    return mapped


def _placed(level: Level, out: Any, axis: int | None) -> Any:
    if axis is None and level_of(out) is level:
        raise ValueError("vmap: out_axes is None for a result that differs by example")
    if axis is None or out is None:
        return out
    examples = level.unwrap(asarray(out))
    return independent(moveaxis(examples, 0, one_axis("vmap", axis, examples.ndim)))
