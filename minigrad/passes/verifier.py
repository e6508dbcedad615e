"""Whether a built-in op fits its settings, operands and results.

Ops trust the functions that apply them, and native code trusts ops. What comes from a file has passed through
no function, so this asks again for all that those guarantee. It reads no data and allocates no large array.
A fault that no choice of sizes could mend is a `TypeError`.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from ..core import dtypes
from ..core.dtypes import DType, bool_, int64, uint64
from ..core.graph import as_tuple
from ..core.op import Array, Fused, Op, Primitive, Spec
from ..ops.arrays import keys, reduce
from ..ops.arrays.arrange import RepeatedIndices
from ..ops.arrays.cumulative import Cumsum, Recurrence, RunningExtreme
from ..ops.arrays.draws import Draws
from ..ops.arrays.index import AddAt, Assign, CheckRange, Index, LastWrites, Slice, Update
from ..ops.arrays.order import Argsort, Pick, Place
from ..ops.arrays.scatter import MaxAt
from ..ops.arrays.shape import Transpose
from ..ops.arrays.window import Fold, Pad, Windowed
from ..ops.base.axes import broadcasts_to, with_size
from ..ops.base.call import Call
from ..ops.base.operands import Stack
from ..ops.elementwise.arithmetic import WherePositive
from ..ops.elementwise.checks import Refuse
from ..ops.elementwise.family import DropUnused, Elementwise, Where
from ..ops.elementwise.rounding import Rint
from ..ops.linalg.product import Matmul
from ..ops.linalg.solvers import MatrixOp
from ..ops.neural.attention import Attention
from ..ops.neural.convolution import ConvolutionWeightGradient, Convolving, TransposedConvolution
from ..ops.neural.loop import Loop
from ..ops.neural.pooling import MaxPool, MaxPoolGradient
from ..ops.neural.recurrent import Gru
from ..ops.neural.softmax import CheckLabels, CrossEntropy
from ..transforms.staging import stage

MAX_AXES, MAX_ELEMENTS = 64, 2**48
# The range of each integer in a setting of that name. Any other must fit int64.
_RANGES = dict.fromkeys(["size", "stride", "dilation", "groups"], (1, MAX_ELEMENTS))
_RANGES |= dict.fromkeys(["axis", "axes", "count", "length", "widths", "padding", "spatial"], (0, MAX_ELEMENTS))
_RANGES |= {"shape": (-1, MAX_ELEMENTS), "digits": (1, 64), "order": (1, 170)}


def check_shape(shape: Sequence[int]) -> None:
    is_shape = len(shape) <= MAX_AXES and all(type(size) is int and size >= 0 for size in shape)
    if not is_shape or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"{shape!r:.80} is not a shape of at most {MAX_AXES} axes and 2**48 elements")


def check_node(op: Primitive, inputs: Sequence[Array], results: Sequence[Array]) -> None:
    """For operands and results that have a type and a shape of numbers."""
    _check_form(op, inputs)
    for name, hint in _hints(op).items():
        if not _is_a(setting := getattr(op, name), hint, name, *_RANGES.get(name, (-(2**63), 2**63 - 1))):
            raise ValueError(f"its {name} of {setting!r:.80} is out of range")
    for x in (*inputs, *results):
        check_shape(x.shape)
    _check_sizes(op, *inputs)
    _check_results(_expanded(op, inputs) if isinstance(op, Loop) else as_tuple(op.infer(*inputs)), results)
    # The decompositions of the others make arrays as large as their results.
    if isinstance(op, Fused) and not isinstance(op, Call | Loop | Draws | CrossEntropy | MaxPoolGradient):
        _check_results(_checked_call(op.decompose, inputs), results)


def _require(holds: object, needed: str, error: type[Exception] = ValueError) -> None:
    if not holds:
        raise error(f"it needs {needed}")


def _check_results(found: Sequence[Array], claimed: Sequence[Array]) -> None:
    fault = f"it gives {described(found)}, not {described(claimed)}"
    if [(len(x.shape), x.dtype) for x in found] != [(len(x.shape), x.dtype) for x in claimed]:
        raise TypeError(fault)
    if any(size not in (None, other) for x, y in zip(found, claimed) for size, other in zip(x.shape, y.shape)):
        raise ValueError(fault)


def described(values: Sequence[Array]) -> str:
    return f"{', '.join([f'{x.dtype}{list(x.shape)}' for x in values]) or 'nothing':.200}"


def _checked_call(function: Any, inputs: Sequence[Array]) -> list[Array]:
    """The results of a function of other ops, each of which is checked."""
    graph = stage(function, inputs).graph
    for node in graph.nodes:
        check_node(*node)  # type: ignore[arg-type]
    return graph.outputs


def _expanded(op: Loop, inputs: Sequence[Array]) -> list[Spec]:
    """A loop's results, from one checked step."""
    states, sequences, fixed = op.split(inputs)
    entries = _checked_call(op.step, [*states, *[Spec(x.shape[1:], x.dtype) for x in sequences], *fixed])
    _check_results(entries[: len(states)], states)
    return [Spec((op._length(inputs), *x.shape), x.dtype) for x in entries]


# What does not depend on sizes


_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def _hints(op: Op) -> dict[str, Any]:
    return {name: _annotations(type(op))[name] for name in op._fields}


def _is_a(value: Any, hint: Any, name: str, lowest: float = -math.inf, highest: float = math.inf) -> bool:
    """Whether the value of a setting is what the annotation says."""
    origin, parts = get_origin(hint), get_args(hint)
    if hint == keys.Key:
        return type(value) is tuple and all(map(_is_entry, value)) and value.count(keys.REST) < 2
    if origin is tuple:
        if type(value) is not tuple or (... not in parts and len(value) != len(parts)):
            return False
        return all(_is_a(item, parts[0], name, lowest, highest) for item in value)
    if origin is UnionType:
        return any(_is_a(value, part, name, lowest, highest) for part in parts)
    if origin is Literal:
        return type(value) is str and value in parts
    if hint is int:
        return type(value) is int and lowest <= value <= highest
    return isinstance(value, int | float | complex | np.generic if hint is float else origin or hint)


def _is_entry(entry: Any) -> bool:
    if type(entry) is tuple:
        return len(entry) == 3 and all(type(bound) is int or bound is None for bound in entry)
    return type(entry) is int or entry is keys.NEW_AXIS or (type(entry) is str and entry in (keys.ARRAY, keys.REST))


def check_settings(op: Op) -> None:
    for name, hint in _hints(op).items():
        if not _is_a(setting := getattr(op, name), hint, name):
            raise TypeError(f"its {name} cannot be {setting!r:.80}")


def _check_form(op: Primitive, inputs: Sequence[Array]) -> None:
    check_settings(op)
    types = [x.dtype for x in inputs]
    _require(types == (wanted := _operand_types(op, *types)), f"operands of types {list(map(str, wanted))}", TypeError)
    if isinstance(op, Elementwise) and not isinstance(op, Where | Refuse) and not types[0].names:
        _require(op.operand_type(types[0]) == types[0], "operands of another type", TypeError)
    ndim, axes = inputs[0].ndim if inputs else 0, getattr(op, "axes", ())
    if hasattr(op, "axis"):
        _require(0 <= op.axis < ndim + (isinstance(op, Stack)), "an axis that its operands have", TypeError)
    if isinstance(op, Transpose):
        _require(sorted(axes) == list(range(ndim)), "each axis once", TypeError)
    else:
        _require(list(axes) == [axis for axis in range(ndim) if axis in axes], "axes that exist, in order", TypeError)
    match op:
        case reduce.Position():
            _require(len(axes) == 1, "one axis", TypeError)
        case Matmul() | MatrixOp():
            _require(all(x.ndim >= 2 for x in inputs), "matrices", TypeError)
        case Index():
            _require(
                isinstance(op, Slice) != (keys.ARRAY in op.key), "a key without arrays just if it is a slice", TypeError
            )
        case Windowed():
            ranks = {len(getattr(op, name)) for name in op._fields}
            _require(len(ranks) == 1 and 0 < op.rank <= ndim, "an entry for each of the last axes", TypeError)
        case Convolving():
            ranks = {len(each) for each in op._settings if type(each) is tuple} | {x.ndim - 2 for x in inputs}
            _require(len(ranks) == 1 and op.stride, "an entry for each axis after the second", TypeError)
        case RunningExtreme():
            _require(not op.exclusive, "to be inclusive", TypeError)
        case reduce.Mean() | CrossEntropy() | Rint() | WherePositive() | DropUnused():
            _require(dtypes.inexact(types[0]) == types[0], "floats", TypeError)
        case reduce.Sum() | Cumsum():
            _require(types[0] != bool_, "numbers", TypeError)
        case Refuse():
            _require(op.error in ("ValueError", "RuntimeError"), "a known error", TypeError)


def _operand_types(op: Primitive, *given: DType) -> list[DType]:
    """The types that the operands must have, and so how many there are."""

    def indices(key: keys.Key) -> list[DType]:
        return [int64] * key.count(keys.ARRAY)

    first, last = (given[0], given[-1]) if given else (dtypes.float32,) * 2
    match op:
        case Call():
            return [x.dtype for x in op.graph.inputs]
        case Where():
            return [bool_, last, last]
        case Refuse():
            return [bool_, last]
        case CheckRange() | CheckLabels() | RepeatedIndices():
            return [first if dtypes.is_integer(first) else int64]
        case Elementwise() if isinstance(op.compute, np.ufunc):  # which would write into one more
            return [first] * op.compute.nin
        case Index():
            return [first, *indices(op.key)]
        case Assign() | MaxAt():
            return [first, first, *indices(op.key)]
        case AddAt():
            return [first, *[each for key in op.keys for each in (first, *indices(key))]]
        case LastWrites():
            return indices(op.key)
        case Pick() | Place() | CrossEntropy():
            return [first, int64]
        case Attention():
            return [first] * 3 + [bool_] * (len(given) - 3)
        case Draws():
            return [uint64]
        case reduce.Any() | reduce.All():
            return [bool_]
    method = op.compute if isinstance(op, Elementwise) else op.step if isinstance(op, Loop) else op.infer
    inspect.signature(method).bind(*given)
    return [first] * len(given)


# What the shape rules take for granted


def _check_sizes(op: Primitive, *inputs: Array) -> None:
    shapes = [x.shape for x in inputs]
    match op, shapes:
        case Update(), [shape, *_]:
            patches = op.patches(inputs[1:]) if isinstance(op, AddAt) else [(op.key, inputs[1], inputs[2:])]  # type: ignore[attr-defined]
            for key, values, arrays in patches:
                _require(broadcasts_to(values.shape, _selected(key, shape, arrays)), "values that fit its key")
        case Index(), [shape, *_]:
            _selected(op.key, shape, inputs[1:])
        case LastWrites(), _:
            check_shape(op.shape)
            _selected(op.key, op.shape, inputs)
        case Argsort(), [shape]:
            _require(op.count <= shape[op.axis], "a count within the length of its axis")
        case Pick(), [shape, places]:
            _require(len(shape) == len(places) and with_size(places, op.axis, shape[op.axis]) == shape, "equal rows")
        case ((Place() | Refuse()), [shape, other]):
            _require(shape == other, "operands of one shape")
        case Recurrence(), [terms, links]:
            _require(links == with_size(terms, op.axis, max(terms[op.axis] - 1, 0)), "a link between each two terms")
        case Fold(), [shape]:
            _require(shape[-2 * op.rank :] == (*op.positions(op.spatial), *op.size), "windows that fit its settings")
        case Pad(), _:
            with np.errstate(all="ignore"):
                _require(not isinstance(op.fill, complex) or inputs[0].dtype.kind == "c", "a real fill")
                np.full((), op.fill, inputs[0].dtype)
        case MaxPoolGradient(), [grad, _, maxima]:
            _require(grad == maxima == MaxPool(*op._settings).infer(inputs[1]).shape, "the shapes of its pooling")
        case Convolving(), _:
            _check_convolution(op, *inputs)
        case CrossEntropy(), [logits, labels]:
            _require(len(logits) == 2 and labels == logits[:1], "a label for each row")
        case Draws(), [start]:
            _require(start == (), "one number to start from")
        case Loop(), _:
            states, sequences, fixed = op.split(shapes)
            is_flat = all(len(x) == 2 for x in states) and all(len(x) == 3 for x in sequences)
            batches = {x[:1] for x in states} | {x[1:2] for x in sequences}
            weights = all(len(x) == (1 if isinstance(op, Gru) and at else 2) for at, x in enumerate(fixed))
            _require(is_flat and weights and len(batches) == 1, "matrices for one batch")


def _selected(key: keys.Key, shape: tuple[int, ...], arrays: Sequence[Array]) -> tuple[int, ...]:
    taken = sum([entry not in (keys.NEW_AXIS, keys.REST) for entry in key])
    _require(taken <= len(shape), "an axis for each entry of its key", TypeError)
    return keys.selected_shape(key, shape, arrays)


def _check_convolution(op: Convolving, first: Array, second: Array) -> None:
    """All three ops relate an input, a weight and an output in the same way."""
    result = op.infer(first, second)
    x, weight, y = first, second, result
    if isinstance(op, TransposedConvolution):
        x, weight, y = result, second, first
    elif isinstance(op, ConvolutionWeightGradient):
        x, weight, y = first, result, second
    _require(x.shape[1] == weight.shape[1] * op.groups and not y.shape[1] % op.groups, "channels that fit its groups")
    positions = op.positions(x.shape[2:], weight.shape[2:])
    _require(y.shape == (x.shape[0], weight.shape[0], *positions), "an input, a weight and an output that fit")
