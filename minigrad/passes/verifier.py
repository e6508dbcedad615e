"""The verifier: whether a built-in op fits its settings, operands and results.

Ops trust the functions that apply them, and native code trusts ops. What comes from a file has passed through
no function, so this asks again for all that those guarantee, which each op states in its `_operand_types`,
`_check_form` and `_check_sizes`. It reads no data and allocates no large array.
A fault that no choice of sizes could mend is a `TypeError`.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from ..core.dtypes import DType, float32
from ..core.graph import Graph, Node, as_tuple
from ..core.interpreter import bound_sizes
from ..core.op import Array, Fused, Op, Primitive, Spec
from ..core.sizes import resolved
from ..core.verification import MAX_ELEMENTS, check_shape, require
from ..ops.arrays import keys
from ..ops.base.call import Call
from ..ops.elementwise.family import Elementwise
from ..ops.neural.loop import Loop
from ..transforms.control.ops import Control
from ..transforms.staging import stage
from .decomposition import as_scan

# The range of each integer in a setting of that name. Any other must fit int64.
_RANGES = dict.fromkeys(["size", "stride", "dilation", "groups"], (1, MAX_ELEMENTS))
_RANGES |= dict.fromkeys(["axis", "axes", "count", "length", "widths", "padding", "spatial"], (0, MAX_ELEMENTS))
_RANGES |= {
    "shape": (-1, MAX_ELEMENTS),
    "digits": (1, 64),
    "order": (0, 500),
    "derivative": (0, 100),
    "max_steps": (0, 2**63 - 1),
}


def check_node(op: Primitive, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[Spec]:
    """Raise unless an op fits these operands and results, whose shapes must be static. Gives what it infers."""
    found = _verified(op, inputs)
    for x in results:
        check_shape(x.shape)
    _check_results(found, results)
    if isinstance(op, Fused) and op._is_decomposition_verified:
        graph = stage(op.decompose, inputs).graph
        for node in graph.nodes:
            check_node(*node)  # type: ignore[arg-type]
        _check_results(graph.outputs, results)
    return found


def at_sizes(node: Node, sizes: Mapping[str, int]) -> tuple[Any, list[Spec], list[Spec]]:
    """What `check_node` takes, with these numbers for the dynamic sizes."""
    inputs, results = ([Spec(resolved(x.shape, sizes), x.dtype) for x in each] for each in node[1:])
    return node.op_at(sizes), inputs, results


def _verified(op: Primitive, inputs: Sequence[Array]) -> Sequence[Spec]:
    """The `Spec`s of an op's results, if it fits these operands."""
    check_settings(op)
    _check_types(op, [x.dtype for x in inputs])
    op._check_form(*inputs)
    for name, hint in _hints(op).items():
        if not _is_a(setting := getattr(op, name), hint, name, *_RANGES.get(name, (-(2**63), 2**63 - 1))):
            raise ValueError(f"its {name} of {setting!r:.80} is out of range")
    for x in inputs:
        check_shape(x.shape)
    op._check_sizes(*inputs)
    if isinstance(op, Loop):  # whose `infer` makes arrays
        op._length(inputs)
        return _verified(as_scan(op, inputs), inputs)[op._states :]
    for body in op.bodies if isinstance(op, Control) else ():
        _check_body(body)
    if isinstance(op, Call) and (sizes := bound_sizes(op.graph, [x.shape for x in inputs])):
        for node in op.graph.nodes:  # which have been verified only with trial numbers
            if isinstance(node.op, Primitive) and sizes.keys() >= node.all_size_names:
                check_node(*at_sizes(node, sizes))
    return as_tuple(op.infer(*inputs))


def _check_body(body: Graph) -> None:
    """Nothing looks at the results of its nodes when it runs, so their shapes have to follow from the operands'."""
    for number, (op, inputs, results) in enumerate(body.nodes):
        try:
            require(isinstance(op, Primitive), "to be compiled", TypeError)
            found = check_node(op, inputs, results)  # type: ignore[arg-type]
            require(all(None not in y.shape for y in found), "sizes that do not depend on the data", TypeError)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"in its body, node {number}, {op._name} of {described(inputs)}: {error}") from None


def _check_results(found: Sequence[Array], claimed: Sequence[Array]) -> None:
    fault = f"it gives {described(found)}, not {described(claimed)}"
    if [(len(x.shape), x.dtype) for x in found] != [(len(x.shape), x.dtype) for x in claimed]:
        raise TypeError(fault)
    if any(size not in (None, other) for x, y in zip(found, claimed) for size, other in zip(x.shape, y.shape)):
        raise ValueError(fault)


def described(values: Sequence[Array]) -> str:
    return f"{', '.join([f'{x.dtype}{list(x.shape)}' for x in values]) or 'nothing':.200}"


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


def _check_types(op: Primitive, given: list[DType]) -> None:
    if op._operand_types:
        wanted = op._operand_types(*given or [float32])
    elif isinstance(op, Elementwise) and isinstance(op.compute, np.ufunc):  # which would write into one more
        wanted = (given[:1] or [float32]) * op.compute.nin
    else:
        method = op.compute if isinstance(op, Elementwise) else op.step if isinstance(op, Loop) else op.infer
        inspect.signature(method).bind(*given)
        wanted = given[:1] * len(given)
    require(given == wanted, f"operands of types {list(map(str, wanted))}", TypeError)
    if isinstance(op, Elementwise) and not op._operand_types and not given[0].names:
        require(op.operand_type(given[0]) == given[0], "operands of another type", TypeError)
