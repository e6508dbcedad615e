"""A small typed builder of LLVM IR, in which kernels read like array code.

It writes text, which is several times faster than llvmlite's object model and is its own cache key.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from ...core.dtypes import DType, bool_, int64

Operand: TypeAlias = "Reg | int | float"


@cache
def _type_name(dtype: DType, lanes: int = 1) -> str:
    scalar = {"f4": "float", "f8": "double", "b1": "i1"}.get(f"{dtype.kind}{dtype.itemsize}", f"i{8 * dtype.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _literal(dtype: DType, number: Any) -> str:
    if dtype.kind == "f":  # both float types are written as the bits of a double
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    return str(int(number))


def _arithmetic(floating: str, signed: str, unsigned: str = "", *, reflected: bool = False) -> Any:
    def method(self: "Reg", other: Operand) -> "Reg":
        a, b = self.code.coerce(self, other)
        a, b = (b, a) if reflected else (a, b)
        name = {"f": floating, "i": signed}.get(a.dtype.kind, unsigned or signed)
        dtype = bool_ if "cmp" in name else a.dtype
        return a.code.value(dtype, a.lanes, f"{name} {a}, {b.name}")

    return method


class Reg:
    """An SSA value: a scalar, or a SIMD vector of `lanes`. Scalars and Python numbers are broadcast as needed."""

    __slots__ = ("code", "dtype", "lanes", "name", "number")

    def __init__(self, code: "Function", dtype: DType, lanes: int, name: str, number: Any = None) -> None:
        self.code, self.dtype, self.lanes, self.name = code, dtype, lanes, name
        self.number = number  # of a constant

    @property
    def type(self) -> str:
        return _type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("frem", "urem")  # integers as unsigned ones
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    __eq__, __ne__ = _arithmetic("fcmp oeq", "icmp eq"), _arithmetic("fcmp une", "icmp ne")

    def __neg__(self) -> "Reg":
        return self.code.value(self.dtype, self.lanes, f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Reg":
        return self ^ -1  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        raise TypeError("a register has no value while the code is being generated")

    def select(self, if_true: Operand, if_false: Operand) -> "Reg":
        a, b = self.code.coerce(if_true, if_false, lanes=self.lanes)
        return self.code.value(a.dtype, a.lanes, f"select {self}, {a}, {b}")

    def intrinsic(self, name: str, *others: Operand) -> "Reg":
        """Call an LLVM intrinsic whose operands and result all have one type."""
        operands = self.code.coerce(self, *others)
        first = operands[0]
        suffix = f"{'f' if first.dtype.kind == 'f' else 'i'}{8 * first.dtype.itemsize}"
        symbol = f"@llvm.{name}.v{first.lanes}{suffix}" if first.lanes > 1 else f"@llvm.{name}.{suffix}"
        self.code.module.declarations[f"declare {first.type} {symbol}({', '.join(x.type for x in operands)})"] = None
        return self.code.value(first.dtype, first.lanes, f"call {first.type} {symbol}({', '.join(map(str, operands))})")

    def fma(self, factor: Operand, addend: Operand) -> "Reg":
        """`self * factor + addend`, fused into one rounding where the CPU can."""
        return self.intrinsic("fmuladd", factor, addend)

    def _converted(self, instruction: str, dtype: DType) -> "Reg":
        return self.code.value(dtype, self.lanes, f"{instruction} {self} to {_type_name(dtype, self.lanes)}")

    def view(self, dtype: DType) -> "Reg":
        return self._converted("bitcast", dtype)

    def astype(self, dtype: DType) -> "Reg":
        source = self.dtype
        if dtype == source:
            return self
        if dtype == bool_:
            return self != 0  # type: ignore[no-any-return]
        if dtype.kind == "f" == source.kind:
            return self._converted("fpext" if dtype.itemsize > source.itemsize else "fptrunc", dtype)
        if dtype.kind == "f":
            return self._converted("sitofp" if source.kind == "i" else "uitofp", dtype)
        if source.kind == "f":  # out of range, the result is whatever the CPU gives, as in NumPy
            wide = dtype if dtype in (np.int32, np.uint64) else int64
            whole = self._converted("fptoui" if wide.kind == "u" else "fptosi", wide)
            return self.code.value(wide, self.lanes, f"freeze {whole}").astype(dtype)
        if source == bool_ or dtype.itemsize > source.itemsize:
            return self._converted("sext" if source.kind == "i" else "zext", dtype)
        return self._converted("trunc", dtype) if dtype.itemsize < source.itemsize else self.view(dtype)

    def _as_vector(self) -> str:
        if self.lanes > 1:
            return str(self)
        kind = f"<1 x {self.type}>"
        return f"{kind} {self.code.define(f'insertelement {kind} poison, {self}, i32 0')}"

    def shuffle(self, picks: Sequence[int], other: "Reg | None" = None) -> "Reg":
        """The given lanes, out of those of this register followed by those of `other`."""
        if len(picks) == 1 and other is None:
            return self.lane(picks[0])
        first = self._as_vector()
        second = first if other is None else other._as_vector()
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        name = self.code.define(f"shufflevector {first}, {second}, {mask}")
        if len(picks) == 1:
            name = self.code.define(f"extractelement <1 x {_type_name(self.dtype)}> {name}, i32 0")
        return Reg(self.code, self.dtype, len(picks), name)

    def lane(self, number: int) -> "Reg":
        return self if self.lanes == 1 else self.code.value(self.dtype, 1, f"extractelement {self}, i32 {number}")

    def any(self) -> "Reg":
        """Whether one of the lanes is true."""
        if self.lanes == 1:
            return self
        bits = self.code.define(f"bitcast {self} to i{self.lanes}")
        return self.code.value(bool_, 1, f"icmp ne i{self.lanes} {bits}, 0")

    def bits(self) -> "Reg":
        """The lanes of a mask as one integer, the first in its lowest bit."""
        packed = self.code.define(f"bitcast {self} to i{self.lanes}")
        return self.code.value(int64, 1, f"zext i{self.lanes} {packed} to i64")

    def trailing_zeros(self) -> "Reg":
        """Of a 64-bit integer that is not 0."""
        self.code.module.declarations["declare i64 @llvm.cttz.i64(i64, i1)"] = None
        return self.code.value(self.dtype, 1, f"call i64 @llvm.cttz.i64({self}, i1 1)")

    def splat(self, lanes: int) -> "Reg":
        return self if self.lanes == lanes else self.shuffle([0] * lanes)

    def padded(self, lanes: int, filler: Any) -> "Reg":
        """Widened to `lanes`, with `filler` in the new ones."""
        if self.lanes == lanes:
            return self
        picks = [min(lane, self.lanes) for lane in range(lanes)]
        return self.shuffle(picks, self.code.constant(self.dtype, filler, self.lanes))


class Pointer:
    """The address of an element. Pointer arithmetic counts in elements."""

    __slots__ = ("code", "dtype", "name")

    def __init__(self, code: "Function", dtype: DType, name: str) -> None:
        self.code, self.dtype, self.name = code, dtype, name

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, elements: "Reg | int") -> "Pointer":
        if isinstance(elements, int) and not elements:
            return self
        (index,) = self.code.coerce(elements)
        return Pointer(self.code, self.dtype, self.code.define(f"getelementptr {self._stored()}, {self}, {index}"))

    def to(self, dtype: DType) -> "Pointer":
        return Pointer(self.code, dtype, self.name)

    def _stored(self, lanes: int = 1) -> str:
        return _type_name(_BYTE if self.dtype == bool_ else self.dtype, lanes)

    def load(self, lanes: int = 1, stride: int = 1) -> Reg:
        """`lanes` elements, `stride` apart; with a stride of 0, the one scalar."""
        if self.dtype == bool_:
            return self.to(_BYTE).load(lanes, stride).astype(bool_)
        if lanes == 1 or stride in (0, 1):
            lanes = lanes if stride else 1
            return self.code.value(self.dtype, lanes, f"load {self._stored(lanes)}, {self}, align 1")
        if stride == -1:
            return (self + (1 - lanes)).load(lanes).shuffle(range(lanes)[::-1])
        return vector_of([(self + lane * stride).load() for lane in range(lanes)])

    def store(self, value: Reg, stride: int = 1) -> None:
        if value.lanes == 1 or stride == 1:
            self.code.emit(f"store {value.astype(_BYTE) if self.dtype == bool_ else value}, {self}, align 1")
        elif stride == -1:
            (self + (1 - value.lanes)).store(value.shuffle(range(value.lanes)[::-1]))
        else:
            for lane in range(value.lanes):
                (self + lane * stride).store(value.lane(lane))

    def point_to(self, other: "Pointer") -> None:
        """Store a pointer here."""
        self.code.emit(f"store {other}, {self}")

    def prefetch(self) -> None:
        """Into the second-level cache. No address can make this fail."""
        self.code.module.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        self.code.emit(f"call void @llvm.prefetch.p0({self}, i32 0, i32 2, i32 1)")

    def follow(self, dtype: DType) -> "Pointer":
        """The pointer that is stored here."""
        return Pointer(self.code, dtype, self.code.define(f"load ptr, {self}"))


_BYTE = np.dtype(np.uint8)


def vector_of(scalars: Sequence[Reg]) -> Reg:
    code, dtype = scalars[0].code, scalars[0].dtype
    vector = code.constant(dtype, 0, len(scalars))
    for lane, scalar in enumerate(scalars):
        vector = code.value(dtype, len(scalars), f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector


class Variable:
    """A mutable local, for what a loop carries. LLVM promotes its stack slot to a register."""

    def __init__(self, initial: Reg) -> None:
        self._like, code = initial, initial.code
        self._slot = code.fresh("%")
        code.allocations.append(f"{self._slot} = alloca {initial.type}")
        self.value = initial

    @property
    def value(self) -> Reg:
        like = self._like
        return like.code.value(like.dtype, like.lanes, f"load {like.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Reg) -> None:
        new.code.emit(f"store {new.splat(self._like.lanes)}, ptr {self._slot}")


class Function:
    """A function of pointers and 64-bit integers that returns a 64-bit integer, by default 0."""

    unrolls = False

    def __init__(self, module: "Module", *parameters: type) -> None:
        self.module = module
        self.allocations: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self.parameters: list[Any] = [
            Pointer(self, _BYTE, self.fresh("%")) if kind is Pointer else Reg(self, int64, 1, self.fresh("%"))
            for kind in parameters
        ]

    def finish(self, role: str) -> str:
        """Add the function to the module, unless an equal one is there already. Gives the name to call."""
        head = f"({', '.join(map(str, self.parameters))}) nounwind {{"
        text, names = "\n".join([head, *self.allocations, *self._lines, "ret i64 0", "}"]), self.module.functions
        return names.setdefault(text, f"{role}{len(names)}")

    def fresh(self, sigil: str) -> str:
        self._count += 1
        return f"{sigil}v{self._count}"

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def define(self, instruction: str) -> str:
        name = self.fresh("%")
        self._lines.append(f"{name} = {instruction}")
        return name

    def value(self, dtype: DType, lanes: int, instruction: str) -> Reg:
        return Reg(self, dtype, lanes, self.define(instruction))

    def constant(self, dtype: DType, number: Any, lanes: int = 1) -> Reg:
        text = _literal(dtype, number)
        return Reg(self, dtype, lanes, text if lanes == 1 else f"splat ({_type_name(dtype)} {text})", number)

    def arange(self, dtype: DType, lanes: int) -> Reg:
        """The number of each lane."""
        listed = ", ".join(f"{_type_name(dtype)} {_literal(dtype, lane)}" for lane in range(lanes))
        return Reg(self, dtype, lanes, f"<{listed}>") if lanes > 1 else self.constant(dtype, 0)

    def coerce(self, *operands: Operand, lanes: int = 1) -> list[Reg]:
        """Operands as registers of one type and width."""
        registers = [x for x in operands if isinstance(x, Reg)]
        dtype = registers[0].dtype if registers else int64
        lanes = max([lanes, *[x.lanes for x in registers]])
        return [x.splat(lanes) if isinstance(x, Reg) else self.constant(dtype, x, lanes) for x in operands]

    def call(self, callee: "str | Pointer", *arguments: "Pointer | Reg | int") -> Reg:
        target = f"@{callee}" if isinstance(callee, str) else callee.name
        listed = ", ".join(f"i64 {x}" if isinstance(x, int) else str(x) for x in arguments)
        return self.value(int64, 1, f"call i64 {target}({listed})")

    def stack(self, dtype: DType, count: int) -> Pointer:
        """Memory for a few elements. If all offsets into it are constant, LLVM promotes it to registers."""
        pointer = Pointer(self, dtype, self.fresh("%"))
        self.allocations.append(f"{pointer.name} = alloca [{count} x {pointer._stored()}], align 16")
        return pointer

    @contextmanager
    def unrolling(self) -> Iterator[None]:
        """A block in which kernels should unroll their short loops."""
        self.unrolls = True
        yield
        self.unrolls = False

    def ret(self, status: Reg | int) -> None:
        self.emit(f"ret {self.coerce(status)[0]}")
        self.emit(f"{self.fresh('')}:")

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        then, after = self.fresh(""), self.fresh("")
        self.emit(f"br {condition}, label %{then}, label %{after}\n{then}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def forever(self) -> Iterator[Any]:
        """An endless loop. It yields a function that breaks out unless a condition holds."""
        top, after = self.fresh(""), self.fresh("")

        def break_unless(condition: Reg) -> None:
            rest = self.fresh("")
            self.emit(f"br {condition}, label %{rest}, label %{after}\n{rest}:")

        self.emit(f"br label %{top}\n{top}:")
        yield break_unless
        self.emit(f"br label %{top}\n{after}:")

    @contextmanager
    def loop(self, start: "Reg | int", stop: "Reg | int", step: int = 1) -> Iterator[Any]:
        """Repeat the block for each index in `range(start, stop, step)`."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        # Tested at the bottom, since no pass runs that would rotate the loop.
        first, limit = self.coerce(start, stop)
        counter = Variable(first)
        top, after = self.fresh(""), self.fresh("")
        self.emit(f"br {first < limit}, label %{top}, label %{after}\n{top}:")
        index = counter.value
        yield index
        counter.value = following = index + step
        self.emit(f"br {following < limit}, label %{top}, label %{after}\n{after}:")


def minimum(a: "Reg | int", b: "Reg | int") -> Any:
    if isinstance(a, Reg):
        return (a < b).select(a, b)
    return minimum(b, a) if isinstance(b, Reg) else min(a, b)


class Module:
    """The functions of one program. `str` gives their IR."""

    def __init__(self) -> None:
        self.functions: dict[str, str] = {}  # the name of each text
        self.declarations: dict[str, None] = {}  # an ordered set, so that equal modules have equal text
        self._made: dict[tuple[Any, ...], str] = {}

    def once(self, make: Callable[..., str], *settings: Any) -> str:
        """The name of the function that `make(self, *settings)` writes, which it need do only once."""
        if (key := (make, *settings)) not in self._made:
            self._made[key] = make(self, *settings)
        return self._made[key]

    def __str__(self) -> str:
        return "\n\n".join(
            [*self.declarations, *[f"define i64 @{name}{text}" for text, name in self.functions.items()]]
        )
