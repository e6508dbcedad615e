"""ONNX nodes, written as expressions. They use only types for which ONNX Runtime has kernels."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType, bool_, int64, uint64
from ...core.op import Array

int32 = np.dtype(np.int32)
LAST, FIRST = np.iinfo(np.int64).max, np.iinfo(np.int64).min

_TESTS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_POSITIONS = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero"}
_TAKE_BOOLEANS = {"And", "Or", "Xor", "Not", "Equal", "Identity", "Shape", "Size", "NonZero", "Reshape", "Unsqueeze"}
_TAKE_BOOLEANS |= {"Squeeze", "Transpose", "Expand", "Concat", "Slice", "Gather", "GatherND", "GatherElements"}
_SIGNED_ONLY = {"Neg", "CumSum"}  # they give the same bits in int64


def working_type(dtype: DType) -> DType:
    """The type in which to compute: small types have few kernels."""
    if dtypes.is_integer(dtype) and dtype.itemsize < 8:
        return int64 if dtype == np.uint32 else int32
    return dtypes.widened(dtype)


class NoForm(Exception):
    """An op cannot be said in ONNX."""


class Step(NamedTuple):
    """An ONNX node. An optional input that is left out is `None`."""

    kind: str
    inputs: Sequence["Wire | None"]
    outputs: Sequence["Wire"]
    attributes: dict[str, Any]


class Body(NamedTuple):
    """An ONNX graph."""

    inputs: Sequence["Wire"]
    steps: Sequence[Step]
    outputs: Sequence["Wire"]


class Board:
    """The steps so far."""

    def __init__(self, size: Callable[[Any], "Wire"]) -> None:
        self.steps: list[Step] = []
        self.faults: list[Wire] = []  # booleans, each true where a check has failed
        self.size = size  # computes a dynamic size
        self._made: dict[Any, list[Wire]] = {}
        self._small: dict[Any, Wire] = {}

    def add(
        self, kind: str, inputs: Sequence["Wire | None"], types: Sequence[DType], **attributes: Any
    ) -> list["Wire"]:
        is_unique = kind == "Identity" or any(isinstance(x, Body) for x in attributes.values())
        key = object() if is_unique else (kind, *inputs, repr(attributes))
        if key not in self._made:
            self._made[key] = [Wire(self, dtype) for dtype in types]
            self.steps.append(Step(kind, inputs, self._made[key], attributes))
        return self._made[key]

    def constant(self, content: Array) -> "Wire":
        wire = Wire(self, content.dtype, content.shape)
        wire.content = content
        return wire

    def of(self, x: Any, dtype: DType) -> "Wire":
        """A wire as it is; a number or a size as a scalar; a list or tuple of sizes as an int64 vector."""
        if isinstance(x, Wire):
            return x
        if isinstance(x, list | tuple):
            if not all(isinstance(size, int) for size in x):
                first, *others = [self.of([n], int64) if type(n) is int else self.of(n, int64).reshape(1) for n in x]
                return first.joined(0, *others)
            dtype = int64
        elif not isinstance(x, int | float | np.generic):
            return self.size(x).cast(dtype)
        content = np.array(x, dtype)
        return self._small.setdefault((dtype, content.shape, content.tobytes()), self.constant(content))

    def full(self, shape: Any, fill: Any, dtype: DType) -> "Wire":
        wire = self.of(fill, dtype)("Expand", shape)
        wire.shape = shape
        return wire

    def range(self, stop: Any) -> "Wire":
        return self.of(0, int64)("Range", stop, 1)

    def fault(self) -> list["Wire"]:
        """Whether any check so far has failed; or nothing, if there is none."""
        return [reduce(operator.or_, self.faults).of_rank(0)] if self.faults else []

    def body(self, function: Callable[..., Sequence["Wire"]], inputs: Sequence["Wire"] = ()) -> Body:
        """The graph of a function, which may use the wires from outside. It has to hand on its own `fault`."""
        outer = self.steps, self.faults, self._made
        self.steps, self.faults, self._made = [], [], self._made.copy()
        outputs = [x("Identity").of_rank(x.rank) for x in function(*inputs)]
        body, (self.steps, self.faults, self._made) = Body(inputs, self.steps, outputs), outer
        return body

    def scan(
        self,
        step: Callable[..., Sequence["Wire"]],
        states: Sequence["Wire"],
        sequences: Sequence["Wire"],
        reverse: bool,
    ) -> list["Wire"]:
        """The last states that `step(*states, *items)` gives, and its other results stacked. It runs at least once."""
        body = self.body(step, [Wire(self, x.dtype) for x in (*states, *sequences)])
        stacks = len(body.outputs) - len(states)
        return self.add(
            "Scan",
            [*states, *sequences],
            [x.dtype for x in body.outputs],
            body=body,
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(reverse)] * len(sequences),
            **{"scan_output_directions": [int(reverse)] * stacks} if stacks else {},
        )


def _operator(kind: str, for_booleans: str | None = None) -> Callable[..., "Wire"]:
    return lambda x, *others: x(for_booleans if for_booleans and x.dtype == bool_ else kind, *others)


class Wire:
    """An ONNX value. `x("Add", y)` adds a node. Only the operands that a rule is handed know their `shape`."""

    __array_ufunc__ = None

    def __init__(self, board: Board, dtype: DType, shape: Any = None) -> None:
        self.board, self.dtype, self.shape = board, dtype, shape
        self.content: Array = None
        self.name = ""  # the one that it would like to have
        self.rank: int | None = None  # to declare in a body, since ONNX Runtime cannot always infer it

    def of_rank(self, rank: int | None) -> "Wire":
        self.rank = rank
        return self

    def __call__(self, kind: str, *others: Any, **attributes: Any) -> "Wire":
        dtype = self.dtype
        if (
            dtype == int64 and kind in ("Max", "Min") and len(others) == 1
        ):  # ONNX Runtime before 1.32 errs from 2**31 on
            return self("Greater" if kind == "Max" else "Less", *others).choose(self, *others)
        if dtype == bool_ and kind not in _TAKE_BOOLEANS:
            dtype = int32
        elif dtype == uint64 and kind in _SIGNED_ONLY:
            dtype = int64
        inputs = [self.board.of(x, self.dtype) for x in (self, *others)]
        inputs = [x.cast(dtype) if x.dtype == self.dtype else x for x in inputs]
        result = bool_ if kind in _TESTS else int64 if kind in _POSITIONS else None
        (out,) = self.board.add(kind, inputs, [result or dtype], **attributes)
        return out.cast(result or self.dtype)

    __add__, __sub__, __mul__, __truediv__, __neg__ = map(_operator, ("Add", "Sub", "Mul", "Div", "Neg"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __and__, __or__ = _operator("BitwiseAnd", "And"), _operator("BitwiseOr", "Or")
    __xor__, __invert__ = _operator("BitwiseXor", "Xor"), _operator("BitwiseNot", "Not")
    equals = _operator("Equal")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return dtypes.is_float(self.dtype)

    def cast(self, dtype: DType) -> "Wire":
        return self if dtype == self.dtype else self.board.add("Cast", [self], [dtype], to=dtype)[0]

    def choose(self, a: Any, b: Any) -> "Wire":
        """`where(self, a, b)`, of which one may be a number."""
        dtype = (a if isinstance(a, Wire) else b).dtype
        carried = {bool_: int32, uint64: int64}.get(dtype, dtype)
        choices = [self.board.of(x, dtype).cast(carried) for x in (a, b)]
        return self.board.add("Where", [self, *choices], [carried])[0].cast(dtype)

    def is_nan(self) -> "Wire":
        return self("IsNaN") if self.is_float else ~self.equals(self)

    def length(self, axis: int) -> "Wire":
        return self("Shape").take(axis)

    def reshape(self, *sizes: Any) -> "Wire":
        return self("Reshape", sizes, allowzero=1)

    def reshape_as(self, other: "Wire") -> "Wire":
        return self("Reshape", other("Shape"), allowzero=1)

    def flat(self) -> "Wire":
        return self("Reshape", [-1])

    def transpose(self, axes: Sequence[int]) -> "Wire":
        return self if list(axes) == sorted(axes) else self("Transpose", perm=list(axes))

    def unsqueeze(self, *axes: int) -> "Wire":
        return self("Unsqueeze", axes) if axes else self

    def joined(self, axis: int, *others: "Wire") -> "Wire":
        return self("Concat", *others, axis=axis) if others else self

    def take(self, indices: Any, axis: int = 0) -> "Wire":
        return self("Gather", self.board.of(indices, int64), axis=axis)

    def slice(self, axis: int, start: Any = 0, stop: Any = LAST, step: Any = 1) -> "Wire":
        return self("Slice", [start], [stop], [axis], [step])

    def flip(self, axis: int) -> "Wire":
        return self.slice(axis, -1, FIRST, -1)

    def scattered(self, indices: "Wire", values: "Wire", **attributes: Any) -> "Wire":
        return self("ScatterElements", indices, values, **attributes)

    def reduce(self, kind: str, axes: Sequence[int], keepdims: bool = True) -> "Wire":
        return self(kind, axes, keepdims=int(keepdims)) if axes else self

    def any(self, axes: Sequence[int], keepdims: bool = True) -> "Wire":
        return self.cast(bool_).cast(int32).reduce("ReduceMax", axes, keepdims) > 0


def reads(step: Step) -> Iterator[Wire]:
    """The wires that a step needs, or its bodies do."""
    yield from filter(None, step.inputs)
    for inner in [each for x in step.attributes.values() if isinstance(x, Body) for each in x.steps]:
        yield from reads(inner)
