"""What the checker needs of a framework: arrays in and out, runs that leave no mark, and its derivatives."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from ...core import dtypes
from ...core.cpython import frame_at
from ...core.devices import to_host
from ...core.errors import is_ours
from ...core.op import Array
from ...tensors.tensor import Tensor
from ...tensors.transactions import sandbox
from .strides import Strides, laid_out

Flat: TypeAlias = Callable[[Sequence[Array]], list[Array]]  # from a framework's arrays to its arrays


class BrokenRule(Exception):
    """Raised when a pass gives nothing to compare, or does harm. `position` is that of the input at fault, if any."""

    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position


class Slot(NamedTuple):
    """A variable of the function: an array among its arguments, or a `parameter` that it finds outside."""

    name: str
    strides: Strides | None = None
    parameter: Any = None
    device: Any = None
    alias: int | None = None  # the earlier variable that was handed in as the same object


class Pass(NamedTuple):
    """How a function is differentiated in reverse mode."""

    needed: Sequence[int]  # the inputs that need a gradient
    used: Sequence[int]  # the outputs that get one
    recorded: bool = False  # whether the gradients can be differentiated again
    retained: bool = False  # whether there may be a second backward pass
    watched: bool = False  # whether to raise if a rule writes to what it is handed


@dataclass
class Use:
    """One call of an op, with what is needed to make it again."""

    name: str
    rule: str  # what computes its gradient
    line: str
    function: Callable[..., Any]
    inputs: Sequence[Any]
    needed: Sequence[Any]  # the arrays among the inputs that a gradient flows to
    is_custom: bool = True
    settings: str = ""
    reached: set[int] = field(default_factory=set)  # the float outputs that a gradient has come to


class Framework:
    """The adapter for an array library. This base class is that of plain NumPy, which has no derivatives."""

    name: ClassVar[str] = "NumPy"
    takes_numpy: ClassVar[bool] = True  # whether NumPy's arrays among the arguments become its own
    # Which situations can arise in it (see `numerics/situations.py`), and whether its arrays are "immutable".
    features: frozenset[str] = frozenset()

    # Arrays

    def is_own(self, leaf: Any) -> bool:
        return isinstance(leaf, np.ndarray | np.generic)

    def obstacle(self, leaf: Any) -> str | None:
        """Why this array of floats or complex numbers can have no gradient here, if so."""
        return None if is_numpy(leaf) or self.is_own(leaf) else f"it is no array of {self.name}"

    def slot(self, name: str, leaf: Any) -> Slot:
        if type(leaf) is not np.ndarray or leaf.flags.c_contiguous or any(s % leaf.itemsize for s in leaf.strides):
            return Slot(name)
        return Slot(name, Strides(tuple([step // leaf.itemsize for step in leaf.strides])))

    def to_numpy(self, array: Array) -> Array:
        return np.array(to_host(array._data) if isinstance(array, Tensor) else array, order="C")

    def from_numpy(self, array: Array, slot: Slot) -> Array:
        return laid_out(array, slot.strides)

    def variable(self, array: Array, slot: Slot, is_needed: bool = True) -> Array:
        """An input for one run. The function may write to it."""
        return self.from_numpy(array, slot)

    def placed(self, variable: Array, slot: Slot) -> Array:
        """What the function gets for a variable."""
        return variable

    def constant(self, leaf: Any) -> Any:
        """What a run gets for an argument that is not varied."""
        return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf

    def kept(self, leaf: Any) -> Any:
        """A leaf of the result, safe from the undoing of the call."""
        return leaf

    def result(self, leaf: Any) -> Array:
        """An output, as the dense array that is measured."""
        return leaf if self.is_own(leaf) else self.from_numpy(np.asarray(leaf), Slot(""))

    # Runs

    def explore(self, run: Callable[[], list[Any]], reach: Collection[Any]) -> "Exploration":
        """Learn from a first run, which gives the leaves of its result. `reach` has the objects that it may use."""
        return Exploration(run())

    def isolated(self) -> AbstractContextManager[Any]:
        """A block for variables, their forward pass and their backward pass, which leaves no mark."""
        return nullcontext()

    def running(self, slots: Sequence[Slot], variables: Sequence[Array]) -> AbstractContextManager[Any]:
        """A block for one call of the function, in which the parameters are their variables."""
        return sandbox()

    @contextmanager
    def dirty_memory(self) -> Iterator[None]:
        """A block in which memory that is not initialized holds NaN, and not the zeros that it often has by luck."""

        def dirty(empty: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if type(array := empty(*args, **kwargs)) is np.ndarray and array.dtype.kind in "fc":
                array.fill(np.nan)
            return array

        clean = {name: getattr(np, name) for name in ("empty", "empty_like")}
        vars(np).update({name: partial(dirty, empty) for name, empty in clean.items()})
        try:
            yield
        finally:
            vars(np).update(clean)

    def shortcut(self, f: Flat, plain: Flat, arrays: Sequence[Array], slots: Sequence[Slot]) -> Flat:
        """Something cheaper than `plain`, which is a repeatable `f` on NumPy arrays, for many calls near `arrays`."""
        return plain

    def watching(self, note: Callable[[Use], None]) -> AbstractContextManager[Any]:
        """A block in which `note` is told of each call of an op."""
        return nullcontext()

    def uses(self, run: Callable[[], object]) -> tuple[list[Use], list[str]]:
        """The ops that `run` differentiates, and the places where it cuts a gradient off."""
        uses: list[Use] = []
        with self.watching(uses.append):
            run()
        return uses, []

    # Derivatives. A complex gradient is that of the real part, plus i times that of the imaginary part.

    def knows_needs(self, f: Flat, inputs: Sequence[Array]) -> bool:
        """Whether a rule of this function can tell which inputs need a gradient."""
        return False

    def pullback(self, f: Flat, inputs: Sequence[Array], how: Pass) -> tuple[list[Array], Flat]:
        """The used outputs; and the function from their gradients to those of the needed inputs, or `None`s."""
        raise NotImplementedError

    def pushforward(self, f: Flat, inputs: Sequence[Array], tangents: dict[int, Array]) -> Sequence[Array]:
        """The tangent, or `None`, of each output, given those of some inputs. For the feature "forward mode"."""
        raise NotImplementedError


class Exploration(NamedTuple):
    """What a first run has shown."""

    results: list[Any]
    tensors: Sequence[Any] = ()  # those that it found outside its arguments
    parameters: Sequence[Any] = ()  # those of them that a gradient is meant for
    marked: Collection[int] = ()  # the results that the framework declares not differentiable


class Snapshot:
    """The bytes of the arrays that a rule is handed, to see whether it writes to them."""

    def __init__(self, framework: Framework, how: Pass, **groups: Sequence[Array]) -> None:
        self._framework, self._groups = framework, groups if how.watched else {}
        self._before = {kind: list(map(self._read, arrays)) for kind, arrays in self._groups.items()}

    def _read(self, array: Array) -> bytes:
        return bytes(self._framework.to_numpy(array).tobytes())

    def changed(self, kind: str) -> list[int]:
        return [at for at, x in enumerate(self._groups.get(kind, ())) if self._read(x) != self._before[kind][at]]

    def refuse_writes(self, writer: str) -> None:
        if changed := self.changed("inputs"):
            raise BrokenRule(f"{writer} writes into an input; work on a copy", changed[0])
        for kind, what in ("grads", "the gradient that it is given"), ("outputs", "the result of forward"):
            if self.changed(kind):
                raise BrokenRule(f"{writer} writes into {what}; work on a copy")


def is_numpy(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | float | complex)


def is_inexact(leaf: Any) -> bool:
    """Whether this is a float or complex number, or any library's array of them."""
    if isinstance(leaf, float | complex):
        return True
    if isinstance(leaf, type) or (dtype := getattr(leaf, "dtype", None)) is None:
        return False
    if isinstance(dtype, np.dtype):
        return dtypes.is_differentiable(dtype)
    return "float" in str(dtype) or "complex" in str(dtype)


def package_of(thing: Any) -> str:
    """The top-level package that a module, class or function belongs to, or that of an object's class."""
    name = thing.__name__ if type(thing) is type(np) else getattr(thing, "__module__", None) or type(thing).__module__
    return name.partition(".")[0] if isinstance(name, str) else ""


def caller_outside(package: str) -> str:
    """The innermost line that is neither ours nor that package's, as `file:line`."""
    frame = frame_at(1)
    while frame.f_back and (is_ours(frame.f_code) or frame.f_globals.get("__name__", "").split(".")[0] == package):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
