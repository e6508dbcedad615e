"""PyTorch's spellings, wherever NumPy gives them no other meaning. The table has two parts.

1. Calls that are told from NumPy's by their form, such as `x.max(dim=1)`. `spelled` lets a function take them.
2. The methods that only PyTorch has, in `Spellings`. `aliases.py` makes functions of them.

`picking.py` computes those that go by indices, and `advice.py` has the names that we lack.
"""

# mypy: disable-error-code="no-any-return"
# The functions of `ops` are typed to give any array, and give a tensor for a tensor.

from __future__ import annotations

import builtins
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar

import numpy as np

from ..autograd.modes import AUTOCAST
from ..core import dtypes
from ..core.dtypes import DTypeLike, as_dtype
from ..core.errors import AxisError
from ..core.op import Array, Operand
from ..core.sizes import Size, least, lenient, most
from ..ops.arrays import cumulative, index, manipulation, reduce, scatter, search, shape, sorting
from ..ops.arrays.sorting import Selection
from ..ops.base import operands
from ..ops.base.axes import Axes, ShapeLike, along, as_integer, as_integers, one_axis, several_axes
from ..ops.base.dynamic import positions
from ..ops.base.operands import cast, operand
from ..ops.elementwise import arithmetic, convert, logic, rounding, special, transcendental, trigonometry
from ..ops.elementwise.checks import Refuse
from ..ops.elementwise.family import where
from ..ops.linalg import norms, product, solvers
from . import picking, views
from .advice import Advice
from .attributes import Attributes
from .autocast import with_policy

P = ParamSpec("P")
Function = TypeVar("Function", bound=Callable[..., Any])
TensorT = TypeVar("TensorT")  # `Tensor`, which is built on this module and so cannot be named in it

if TYPE_CHECKING:
    from .signatures import Along, Extreme, Selecting

# Calls that are told by their form

# PyTorch's keywords, and what each may be called here.
RENAMED = {
    "dim": ("axis", "axes"), "dims": ("axis", "axes", "reps"), "keepdim": ("keepdims",),
    "dim1": ("axis1",), "dim2": ("axis2",), "start_dim": ("start_axis",), "end_dim": ("end_axis",),
    "shifts": ("shift",), "diagonal": ("k",), "largest": ("descending",), "size": ("shape",), "steps": ("num",),
}  # fmt: skip
_KEYWORDS = {*RENAMED, "unbiased", "stable", "as_tuple", "alpha", "dim0", "end", "sorted"}
_FORMS: dict[str, tuple[Callable[..., Any], Callable[[Any], bool], int]] = {}


def spelled(function: Callable[..., Any]) -> Any:
    """The function under its autocast policy, which also takes PyTorch's form of the call."""
    ours = with_policy(function)
    theirs, is_theirs, fewest = _FORMS.get(function.__name__, (_renamed, _ends_in_flag, 3))

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (kwargs and not _KEYWORDS.isdisjoint(kwargs)) or (len(args) >= fewest and is_theirs(args)):
            return theirs(ours, *args, **kwargs)
        return (function if AUTOCAST.get() is None else ours)(*args, **kwargs)  # spares the policy's own frame

    return wrapper


def layer_spelled(init: Callable[..., None]) -> Callable[..., None]:
    """`spelled` for a layer's `__init__`, typed to take any keyword."""
    return spelled(init)


@functools.cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _ends_in_flag(args: Sequence[Any]) -> bool:
    """Whether the call is like `x.sum(1, True)`, where NumPy has a type or `out`."""
    return len(args) > 2 and type(args[-1]) is bool


def _renamed(ours: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that means the same in both, with our keywords for PyTorch's."""
    names = _parameters(ours)
    if _ends_in_flag(args):
        flag = "descending" if "descending" in names else "keepdims"
        if flag in names and names[flag].kind is inspect.Parameter.KEYWORD_ONLY and flag not in kwargs:
            args, kwargs[flag] = args[:-1], args[-1]
    for keyword in RENAMED.keys() & kwargs.keys():
        if keyword not in names and (name := next(filter(names.__contains__, RENAMED[keyword]), None)):
            if name in kwargs:
                raise TypeError(f"{ours.__name__}: {keyword}= is PyTorch's spelling of {name}=; give only one")
            kwargs[name] = kwargs.pop(keyword)
    return ours(*args, **kwargs)


def _form(names: str, when: Callable[[Any], bool] = _ends_in_flag, fewest: int = 3) -> Callable[[Function], Function]:
    """Register what the functions of these names mean in PyTorch. It gets our function, and then the arguments.

    A call is PyTorch's by one of its keywords, or `when` the positional arguments, `fewest` or more, say so.
    """

    def register(theirs: Function) -> Function:
        _FORMS.update(dict.fromkeys(names.split(), (theirs, when, fewest)))
        return theirs

    return register


def _refuse_mixed(name: str, options: Mapping[str, Any], difference: str) -> None:
    if "axis" in options:
        raise TypeError(
            f"{name}: axis= is NumPy's and the rest of this call is PyTorch's, where {name} {difference}; "
            f"write x.{name}(dim=d, keepdim=k) for PyTorch's meaning, or x.{name}(axis=d, keepdims=k) for NumPy's"
        )


def _all_if_none(dim: Axes) -> Axes:
    return None if isinstance(dim, (tuple, list)) and not dim else dim


def _is_operand(x: Any) -> bool:
    """Whether `x` is a tensor, or an array that cannot be an axis."""
    return isinstance(x, Operand) or (isinstance(x, np.ndarray) and not _could_be_axis(x))


def _could_be_axis(x: Array) -> bool:
    return not x.shape and dtypes.is_integer(x.dtype)


@_form("sum mean nansum nanmean")
def _total(ours: Any, /, *args: Any, **options: Any) -> Array:
    return _renamed(ours, *args, **options | ({"dim": _all_if_none(options["dim"])} if "dim" in options else {}))


def _has_flag_or_operand(args: Sequence[Any]) -> bool:
    return type(args[-1]) is not int and (_ends_in_flag(args) or _is_operand(args[1]))


@_form("max min", when=_has_flag_or_operand, fewest=2)
def _extreme(ours: Any, x: Array, /, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    name, x = ours.__name__, operand(x)
    _refuse_mixed(name, options, "gives values and indices")
    if _is_operand(dim):
        if _could_be_axis(dim):
            raise TypeError(
                f"{name}: a 0-d integer tensor is an axis in NumPy, but an operand in PyTorch; "
                f"write mg.{name}imum(x, y) to compare elements, or x.{name}(int(axis)) to reduce"
            )
        return (arithmetic.maximum if name == "max" else arithmetic.minimum)(x, dim, **options)
    options.setdefault("keepdims", keepdim)
    if dim is None:
        return ours(x, **options)
    if isinstance(dim, (tuple, list)):
        raise TypeError(f"{name}: with dim= it gives indices too, along one axis; for several, use x.a{name}({dim})")
    return picking.picked(x, (reduce.argmax if name == "max" else reduce.argmin)(x, dim, keepdims=True), dim, **options)


@_form("var std", when=lambda args: type(args[-1]) is bool, fewest=2)
def _spread(
    ours: Any, x: Array, /, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **options: Any
) -> Any:
    if type(dim) is bool:
        dim, unbiased = None, dim
    if "ddof" not in options and options.get("correction") is None:
        _refuse_mixed(ours.__name__, options if unbiased else {}, "divides by n - 1")
        options["correction"] = int(unbiased)
    return ours(x, **{"axis": _all_if_none(dim), "keepdims": keepdim} | options)


@_form("median")
def _median(ours: Any, x: Array, /, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    _refuse_mixed("median", options, "gives the lower of two middle values, and its index")
    return picking.median(x, dim, **{"keepdims": keepdim} | options)


_form("cummax cummin")(picking.running_extreme)


@_form("sort argsort")
def _sort(ours: Any, /, *args: Any, stable: bool = False, **options: Any) -> Any:
    return _renamed(ours, *args, **options)  # ours is always stable


@_form("unique")
def _unique(ours: Any, /, *args: Any, sorted: bool = True, **options: Any) -> Any:
    return _renamed(ours, *args, **options)


def _has_list_of_operands(args: Sequence[Any]) -> bool:
    return len(args) == 2 and isinstance(args[1], (list, tuple)) and isinstance(args[0], str) and "," in args[0]


@_form("einsum", when=_has_list_of_operands, fewest=2)
def _einsum(ours: Any, equation: str, operands: Sequence[Array], /) -> Array:
    return ours(equation, *operands)


@_form("topk")
def _topk(ours: Any, /, *args: Any, **options: Any) -> Any:
    return _renamed(ours, *args[:3], **dict(zip(("largest", "sorted"), args[3:])), **options)


@_form("squeeze", when=lambda args: len(args) > 2)
def _squeeze(ours: Any, x: Array, /, *dims: Any, dim: Axes = None) -> Array:
    x = operand(x)
    if dim is None and not dims:
        return ours(x)
    axes = several_axes("squeeze", dims or dim, max(x.ndim, 1))[: x.ndim]
    return ours(x, [axis for axis in axes if x.shape[axis] == 1])


@_form("transpose", when=lambda args: len(args) == 3)
def _transpose(ours: Any, x: Array, /, dim0: int, dim1: int) -> Array:
    return shape.swapaxes(x, dim0, dim1)


def _counts_copies(args: Sequence[Any]) -> bool:
    """Whether `x.repeat(...)` is no valid call of NumPy's: its axis is out of range, or its counts do not fit."""
    x, *counts = args
    if not isinstance(x, Operand) or len(counts) > 2:
        return len(counts) > 2
    if len(counts) == 2:
        return isinstance(counts[1], int) and len(x.shape) <= min(counts[1], 2) and not np.ndim(counts[0])
    several = len(counts[0]) if isinstance(counts[0], (tuple, list)) else 0
    return several >= max(len(x.shape), 2) and bool(lenient(math.prod(x.shape) != several))


@_form("repeat", when=_counts_copies, fewest=2)
def _repeat(ours: Any, x: Array, /, *counts: Any, **options: Any) -> Array:
    if "dim" in options:
        raise TypeError("repeat takes no dim=; write x.repeat_interleave(n, dim=d), or NumPy's x.repeat(n, axis=d)")
    if options:
        return ours(x, *counts, **options)
    if len(sizes := _sizes("repeat", counts)) < (x := operand(x)).ndim:
        raise ValueError(f"repeat: shape {x.shape} needs a count for each axis, not {sizes}")
    return operands.copy(manipulation.tile(x, sizes))


@_form("split")
def _split(ours: Any, x: Array, split_size_or_sections: Any, /, dim: int = 0) -> tuple[Array, ...]:
    return Spellings.split(operand(x), split_size_or_sections, dim)


def _is_size(x: Any) -> bool:
    return isinstance(x, (int, np.integer, Size, Operand))


@_form("zeros ones", when=lambda args: _is_size(args[0]) and _is_size(args[1]), fewest=2)
def _filled(ours: Any, /, *sizes: Any, **options: Any) -> Array:
    return _renamed(ours, *([sizes] if len(sizes) > 1 else sizes), **options)


@_form("arange linspace")
def _range(ours: Any, /, *args: Any, **options: Any) -> Array:
    if "end" in options:
        options = ({} if args else {"start": 0}) | {"stop": options.pop("end")} | options
    return _renamed(ours, *args, **options)


def _is_list_of_vectors(args: Sequence[Any]) -> bool:
    return len(args) == 1 and isinstance(args[0], (tuple, list)) and all(getattr(x, "ndim", 0) == 1 for x in args[0])


@_form("meshgrid", when=_is_list_of_vectors, fewest=1)
def _meshgrid(ours: Any, vectors: Sequence[Array], /, *, indexing: str = "ij") -> Any:
    return ours(*vectors, indexing=indexing)


@_form("nonzero")
def _nonzero(ours: Any, x: Array, /, *, as_tuple: bool = False) -> Any:
    return tuple(ours(x)) if as_tuple else search.argwhere(x)


def _is_axis_first(args: Sequence[Any]) -> bool:
    """Whether the call is like `scatter(x, dim, index, src)`, where ours has the indices first and the axis last."""
    if len(args) != 4 or type(args[1]) is not int:
        return False
    ends_in_axis = type(args[3]) is int or isinstance(args[3], np.integer)
    if ends_in_axis and isinstance(args[2], Operand) and args[2].shape and dtypes.is_integer(args[2].dtype):
        raise TypeError(
            "scatter: of two integers, either may be the axis; write mg.scatter(x, indices, values, axis=a), "
            "or for PyTorch's meaning x.scatter(dim, index, value)"
        )
    return not ends_in_axis


_form("scatter scatter_add", when=_is_axis_first)(picking.scattered)


@_form("add subtract")
def _scaled(ours: Any, x: Array, other: Any, /, *, alpha: Any = 1) -> Array:
    return ours(x, other * alpha if operands.is_weak(other) else operand(other) * alpha)


# Methods


def _sizes(name: str, sizes: Sequence[Any]) -> tuple[int, ...]:
    """Integers that are given one by one, or as one sequence."""
    return as_integers(name, "a size", sizes[0] if len(sizes) == 1 else sizes)


def method(function: Callable[Concatenate[Array, P], Array]) -> Callable[Concatenate[Spellings[TensorT], P], TensorT]:
    """A function as a method, under its autocast policy and typed to return a tensor."""
    return with_policy(function)


def along_axis(function: Callable[Concatenate[Array, P], Any]) -> Along[P]:
    """As `method`, with PyTorch's form of the call too. The next two differ only in their types."""
    return spelled(function)


def extreme(function: Callable[Concatenate[Array, P], Any]) -> Extreme[P]:
    return spelled(function)


def selecting(function: Callable[Concatenate[Array, P], Any]) -> Selecting[P]:
    return spelled(function)


def _writing(compute: Callable[Concatenate[Any, P], Any]) -> Callable[Concatenate[TensorT, P], TensorT]:
    """The in-place form of a method."""

    def write(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._overwrite(compute.__name__, lambda x: compute(x, *args, **kwargs))

    write.__doc__ = "The in-place form of the method without the underscore. It follows the rules of `+=`."
    vars(write)["__wrapped__"] = compute  # for its signature
    return write


def _converting(name: str) -> Callable[[Spellings[TensorT]], TensorT]:
    def convert(self: Any) -> Any:
        return self.type(name)

    convert.__doc__ = f"This tensor as {name}; itself, if it has that type."
    return convert


@functools.cache
def _softmax(name: str) -> Callable[..., Array]:
    from ..ops.neural import softmax  # only now, to keep `import minigrad` quick

    return with_policy(getattr(softmax, name))


_vector_norm, _norm = with_policy(norms.vector_norm), with_policy(norms.norm)


class Spellings(Attributes, Advice, Generic[TensorT]):
    """The methods of a tensor that only PyTorch has. One that ends in an underscore writes, by the rules of `+=`."""

    __slots__ = ()
    _random: ClassVar[Any]  # `mg.random`, which lies above; the root sets it
    _sources: tuple[views.Source, ...]

    # Attributes

    def dim(self) -> int:
        """The number of axes."""
        return self.ndim

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        """Whether the elements are real floats."""
        return dtypes.is_float(self._data.dtype)

    def is_complex(self) -> bool:
        """Whether the elements are complex."""
        return self._data.dtype.kind == "c"

    @property
    def is_cuda(self) -> bool:
        """Whether the tensor is on a GPU."""
        return self.device != "cpu"

    @property
    def is_cpu(self) -> bool:
        """Whether the tensor is on the host."""
        return self.device == "cpu"

    is_mps = is_xpu = property(lambda self: False, doc="False, as there is no such device.")

    # Copies, devices and new tensors

    clone = method(operands.copy)

    def contiguous(self) -> TensorT:
        """A copy of a transpose or a broadcast, which can then be written; any other tensor itself."""
        is_strided = self._sources and isinstance(self._sources[0][1], (shape.Transpose, shape.BroadcastTo))
        return operands.copy(self) if is_strided else self  # type: ignore[return-value]

    def cpu(self: Any) -> TensorT:
        """This tensor on the host."""
        return self.to("cpu")

    def cuda(self: Any, device: int | str | None = None, non_blocking: bool = False) -> TensorT:
        """This tensor on a GPU."""
        return self.to(device if isinstance(device, str) else f"cuda:{device or 0}")

    def new_full(
        self: Any,
        size: ShapeLike,
        fill_value: Any,
        *,
        dtype: DTypeLike = None,
        device: str | None = None,
        requires_grad: bool = False,
    ) -> TensorT:
        """A tensor filled with a value. By default it has the type and device of this one."""
        like: Any = np.full_like  # which hands the call to ours, in a module above
        return like(self, fill_value, dtype, shape=size, device=device).requires_grad_(requires_grad)

    def new_zeros(self, *sizes: ShapeLike, size: ShapeLike = (), **options: Any) -> TensorT:
        """`new_full` with zeros."""
        return self.new_full(_sizes("new_zeros", sizes) or size, 0, **options)

    def new_ones(self, *sizes: ShapeLike, size: ShapeLike = (), **options: Any) -> TensorT:
        """`new_full` with ones."""
        return self.new_full(_sizes("new_ones", sizes) or size, 1, **options)

    new_empty = new_zeros

    def new_tensor(self: Any, data: Any, dtype: DTypeLike = None, device: str | None = None) -> TensorT:
        """A copy of `data`. By default it has the type and device of this tensor."""
        values = operand(data, self._data.dtype if dtype is None else as_dtype(dtype))
        return self._beside(values).to(device or self.device)

    # Shapes

    def view(self, *sizes: ShapeLike) -> TensorT:
        """Another name for `reshape`."""
        if len(sizes) == 1 and isinstance(sizes[0], (np.dtype, type, str)):
            raise TypeError("view takes a shape; to read the bits as another type, use x.numpy().view(dtype)")
        return shape.reshape(self, sizes[0] if len(sizes) == 1 else sizes)  # type: ignore[arg-type]

    def view_as(self, other: Any) -> TensorT:
        """The same elements in the shape of `other`."""
        return shape.reshape(self, other.shape)

    reshape_as = view_as

    def unsqueeze(self, dim: int) -> TensorT:
        """This tensor with a new axis of size 1."""
        return shape.expand_dims(self, dim)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> TensorT:
        """This tensor with one axis split into several. One of their `sizes` may be -1."""
        axis, parts = one_axis("unflatten", dim, self.ndim), list(as_integers("unflatten", "a size", sizes))
        unknown = [place for place, size in enumerate(parts) if type(size) is int and size == -1]
        if len(unknown) == 1 and lenient(known := -math.prod(parts)):
            parts[unknown[0]] = self.shape[axis] // known
        if lenient(math.prod(parts) != self.shape[axis]) or any(lenient(size < 0) for size in parts):
            raise ValueError(f"unflatten: axis {axis} of shape {self.shape} does not split into {tuple(sizes)}")
        return shape.reshape(self, (*self.shape[:axis], *parts, *self.shape[axis + 1 :]))

    def permute(self, *axes: ShapeLike, dims: ShapeLike = ()) -> TensorT:
        """All axes in the given order."""
        return shape.transpose(self, _sizes("permute", axes) or dims)

    def t(self) -> TensorT:
        """The transpose of a matrix; a vector as it is."""
        if self.ndim > 2:
            raise AxisError(f"t: shape {self.shape} has more than two axes; use x.mT or x.permute(...)")
        return shape.transpose(self)

    def expand(self, *sizes: ShapeLike) -> TensorT:
        """This tensor broadcast to a shape, in which -1 keeps the size of an axis."""
        wanted = _sizes("expand", sizes)
        own = (*[-1] * (len(wanted) - self.ndim), *self.shape)
        return shape.broadcast_to(
            self, [old if type(new) is int and new == -1 else new for new, old in zip(wanted, own)]
        )

    def expand_as(self, other: Any) -> TensorT:
        """This tensor broadcast to the shape of `other`."""
        return shape.broadcast_to(self, other.shape)

    def flip(self, *axes: ShapeLike, dims: ShapeLike = ()) -> TensorT:
        """A copy in reverse order along the given axes."""
        if not axes and dims == ():
            raise TypeError("flip needs the axes to reverse; for all of them, use mg.flip(x)")
        return operands.copy(shape.flip(self, _sizes("flip", axes) or dims))

    def tile(self, *counts: ShapeLike, dims: ShapeLike = ()) -> TensorT:
        """Whole copies of this tensor, so many along each axis."""
        return manipulation.tile(self, _sizes("tile", counts) or dims)

    def repeat_interleave(self, repeats: Any, dim: int | None = None) -> TensorT:
        """Each element repeated along an axis, or in the flattened tensor: NumPy's `repeat`."""
        return manipulation.repeat(self, repeats, dim)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[TensorT, ...]:
        """Parts of this size along an axis, of which the last may be shorter; or parts of these sizes."""
        axis = one_axis("split", dim, self.ndim)
        length, sizes = self.shape[axis], as_integers("split", "a size", split_size)
        if isinstance(split_size, (tuple, list)):
            if lenient(sum(sizes) != length) or any(lenient(size < 0) for size in sizes):
                raise ValueError(f"split: the sizes {sizes} do not add up to axis {axis} of shape {self.shape}")
        elif len(sizes) != 1 or sizes[0] < min(length, 1):
            raise ValueError(f"split: the size of a part must be one positive integer, not {split_size}")
        else:
            sizes *= -(-length // sizes[0]) if length else 1
        return tuple(
            [index.getitem(self, along(axis, slice(end - n, end))) for n, end in zip(sizes, accumulate(sizes))]
        )

    def chunk(self, chunks: int, dim: int = 0) -> tuple[TensorT, ...]:
        """At most so many parts along an axis, all of one size but the last."""
        if (chunks := as_integer("chunk", "chunks", chunks)) < 1:
            raise ValueError(f"chunk: chunks must be positive, not {chunks}")
        length = self.shape[one_axis("chunk", dim, self.ndim)]
        return self.split(-(-length // chunks) if length else [0] * chunks, dim)

    def tensor_split(self, indices_or_sections: Any, dim: int = 0) -> tuple[TensorT, ...]:
        """NumPy's `array_split`."""
        return tuple(manipulation.array_split(self, indices_or_sections, dim))

    def unbind(self, dim: int = 0) -> tuple[TensorT, ...]:
        """The slices along an axis, without that axis."""
        return tuple(manipulation.unstack(self, axis=dim))

    movedim = moveaxis = method(shape.moveaxis)
    swapdims, broadcast_to = method(shape.swapaxes), method(shape.broadcast_to)
    roll, diff = along_axis(manipulation.roll), along_axis(manipulation.diff)
    tril, triu, diag = along_axis(manipulation.tril), along_axis(manipulation.triu), along_axis(manipulation.diag)

    # Indices

    def narrow(self, dim: int, start: int, length: int) -> TensorT:
        """So many slices along an axis, from `start` on."""
        axis = one_axis("narrow", dim, self.ndim)
        first, size = as_integer("narrow", "start", start), self.shape[axis]
        first = first + size if lenient(first < 0) else first
        if lenient(least(first, length) < 0) or lenient(first + length > size):
            raise IndexError(f"narrow: {length} slices from {start} on do not fit axis {axis} of shape {self.shape}")
        return index.getitem(self, along(axis, slice(first, first + length)))

    def select(self: Any, dim: int, index: int) -> TensorT:
        """One slice along an axis, without that axis."""
        return self[(*along(one_axis("select", dim, self.ndim), index), ...)]

    def unfold(self, dimension: int, size: int, step: int) -> TensorT:
        """The windows of this size along an axis, `step` apart. The elements of each go on a new last axis."""
        axis = one_axis("unfold", dimension, self.ndim)
        if step < 1 or size < 0 or lenient(size > self.shape[axis]):
            raise ValueError(f"unfold: axis {axis} of shape {self.shape} has no windows of size {size} and step {step}")
        starts = positions(most(self.shape[axis] - size, 0) // step + 1) * step
        windows = shape.moveaxis(index.take(self, starts[:, None] + positions(size), axis), axis + 1, -1)
        return views.as_view(windows, None, [self])  # as it is in PyTorch

    def gather(self, dim: int, index: Any) -> TensorT:
        """From each row along an axis, the elements at that row's `index`. The result has the shape of `index`."""
        return picking.gathered(self, dim, index)

    def take_along_dim(self, indices: Any, dim: int | None = None) -> TensorT:
        """NumPy's `take_along_axis`."""
        return index.take_along_axis(self, shape.ravel(indices) if dim is None else indices, dim)

    def index_select(self: Any, dim: int, index: Any) -> TensorT:
        """The slices at `index` along an axis."""
        return self.take(shape.ravel(index), dim)

    def masked_select(self, mask: Any) -> TensorT:
        """The elements where `mask` is true, as a vector."""
        values, chosen = shape.broadcast_arrays(self, operand(mask, dtypes.bool_))
        return values[chosen]

    def masked_fill(self, mask: Any, value: Any) -> TensorT:
        """This tensor with `value` where `mask` is true."""
        return where(operand(mask, dtypes.bool_), operand(value, self.dtype), self)

    def where(self, condition: Any, other: Any) -> TensorT:
        """This tensor where `condition` holds, and `other` elsewhere."""
        return search.where(condition, self, other)

    def index_add(self, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> TensorT:
        """This tensor with the slices of `source` added to those at `index` along an axis. Repeats add up."""
        return picking.sent(scatter.scatter_add, self, dim, index, _times(operand(source), alpha))

    def index_copy(self, dim: int, index: Any, source: Any) -> TensorT:
        """This tensor with the slices of `source` at `index` along an axis."""
        return picking.sent(scatter.scatter, self, dim, index, source)

    def index_fill(self, dim: int, index: Any, value: Any) -> TensorT:
        """This tensor with `value` in the slices at `index` along an axis."""
        return picking.replaced(self, along(one_axis("index_fill", dim, self.ndim), shape.ravel(index)), value)

    def scatter_add(self, dim: int, index: Any, src: Any) -> TensorT:
        """As `scatter`, but the values are added to what is there, and repeats add up."""
        return picking.scattered(scatter.scatter_add, self, dim, index, src)

    def scatter(self, dim: int, index: Any, src: Any = None, *, value: Any = None) -> TensorT:
        """This tensor with `src` at each row's `index` along an axis: the reverse of `gather`."""
        return picking.scattered(scatter.scatter, self, dim, index, src, value=value)

    # Arithmetic

    add = along_axis(arithmetic.add)
    sub = subtract = along_axis(arithmetic.subtract)
    mul = multiply = method(arithmetic.multiply)
    neg, pow, reciprocal = method(arithmetic.negative), method(arithmetic.power), method(arithmetic.reciprocal)
    floor_divide, remainder = method(arithmetic.floor_divide), method(arithmetic.remainder)
    maximum, minimum, clamp = method(arithmetic.maximum), method(arithmetic.minimum), method(arithmetic.clip)
    trunc = method(rounding.trunc)
    log2, log10, exp2 = method(transcendental.log2), method(transcendental.log10), method(transcendental.exp2)
    tan, sinh, cosh = method(trigonometry.tan), method(trigonometry.sinh), method(trigonometry.cosh)
    asin, acos, atan = method(trigonometry.arcsin), method(trigonometry.arccos), method(trigonometry.arctan)
    atan2, atanh = method(trigonometry.arctan2), method(trigonometry.arctanh)
    erf, erfc, erfinv = method(special.erf), method(special.erfc), method(special.erfinv)
    lgamma, digamma = method(special.gammaln), method(special.digamma)
    eq, lt, gt = method(logic.equal), method(logic.less), method(logic.greater)
    ne, le, ge = method(logic.not_equal), method(logic.less_equal), method(logic.greater_equal)
    isnan, isinf, isfinite = method(logic.isnan), method(logic.isinf), method(logic.isfinite)
    logical_and, logical_or = method(logic.logical_and), method(logic.logical_or)
    logical_xor, logical_not = method(logic.logical_xor), method(logic.logical_not)
    isclose, allclose, equal = method(logic.isclose), method(logic.allclose), method(logic.array_equal)
    matmul = mm = bmm = mv = method(product.matmul)
    outer, det, inverse = method(product.outer), method(solvers.det), method(solvers.inv)

    def div(self, other: Any, *, rounding_mode: str | None = None) -> TensorT:
        """The quotient; with `rounding_mode`, rounded by `"floor"`, or toward zero by `"trunc"`."""
        if rounding_mode is None:
            return arithmetic.divide(self, other)
        if rounding_mode not in ("floor", "trunc"):
            raise ValueError(f"div: rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
        a, b = operands.promote(self, other)
        if rounding_mode == "floor":
            return a // b
        return (a - np.fmod(a, b)) // b if dtypes.is_integer(a.dtype) else rounding.trunc(a / b)

    def fmod(self: Any, other: Any) -> TensorT:
        """The remainder, with the sign of this tensor."""
        return np.fmod(self, other)

    def nan_to_num(self, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> TensorT:
        """A copy with NaN and the infinities replaced, the latter by default with the extremes of the type."""
        return arithmetic.nan_to_num(self, nan=nan, posinf=posinf, neginf=neginf)

    def rsqrt(self) -> TensorT:
        """`1 / sqrt(x)`."""
        return 1 / arithmetic.sqrt(self)

    def clamp_min(self, min: Any) -> TensorT:
        """This tensor, raised to at least `min`."""
        return arithmetic.clip(self, min)

    def clamp_max(self, max: Any) -> TensorT:
        """This tensor, lowered to at most `max`."""
        return arithmetic.clip(self, None, max)

    def lerp(self: Any, end: Any, weight: Any) -> TensorT:
        """The point a share `weight` of the way to `end`. It is exact at both ends."""
        way = end - self
        return where(operand(weight) < 0.5, self + way * weight, end - way * (1 - weight))

    def addcmul(self, tensor1: Any, tensor2: Any, *, value: Any = 1) -> TensorT:
        """`x + value * tensor1 * tensor2`."""
        return self + _times(tensor1, value) * tensor2

    def addcdiv(self, tensor1: Any, tensor2: Any, *, value: Any = 1) -> TensorT:
        """`x + value * tensor1 / tensor2`."""
        return self + _times(tensor1, value) / tensor2

    def addmm(self, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> TensorT:
        """`beta * x + alpha * (mat1 @ mat2)`. With `beta=0`, this tensor is ignored, even its NaN."""
        scaled = _times(Spellings.matmul(mat1, mat2), alpha)
        return scaled if beta == 0 else _times(self, beta) + scaled

    baddbmm = addmm

    # Along an axis

    def softmax(self, dim: int = -1, dtype: DTypeLike = None, *, axis: int | None = None) -> TensorT:
        """The exponentials, scaled to add up to 1 along an axis."""
        return _softmax("softmax")(self, dim if axis is None else axis, dtype=dtype)

    def log_softmax(self, dim: int = -1, dtype: DTypeLike = None, *, axis: int | None = None) -> TensorT:
        """The logarithm of `softmax`, without overflow."""
        return _softmax("log_softmax")(self, dim if axis is None else axis, dtype=dtype)

    def amax(self, dim: Axes = None, keepdim: bool = False) -> TensorT:
        """The largest elements, without their indices: NumPy's `max`."""
        return reduce.max(self, _all_if_none(dim), keepdims=keepdim)

    def amin(self, dim: Axes = None, keepdim: bool = False) -> TensorT:
        """The smallest elements, without their indices: NumPy's `min`."""
        return reduce.min(self, _all_if_none(dim), keepdims=keepdim)

    def norm(self, p: Any = "fro", dim: Axes = None, keepdim: bool = False) -> TensorT:
        """The `p`-norm of the elements along the given axes, or of all, as one vector; `"nuc"` is the nuclear norm."""
        if p == "nuc":
            return _norm(self, p, dim, keepdim)
        return _vector_norm(self, axis=_all_if_none(dim), keepdims=keepdim, ord=2 if p in ("fro", None) else p)

    def median(self, dim: int | None = None, keepdim: bool = False) -> Any:
        """The middle element, or the lower of the middle two; along an axis, those `values` and their `indices`."""
        return picking.median(self, dim, keepdim)

    def cummax(self, dim: int) -> Selection[TensorT]:
        """The running maximum along an axis, with the last index at which it was reached."""
        return picking.running_extreme(cumulative.cummax, self, dim)

    def cummin(self, dim: int) -> Selection[TensorT]:
        """The running minimum along an axis, with the last index at which it was reached."""
        return picking.running_extreme(cumulative.cummin, self, dim)

    nansum, nanmean = along_axis(reduce.nansum), along_axis(reduce.nanmean)
    count_nonzero, quantile = along_axis(reduce.count_nonzero), along_axis(sorting.quantile)
    logcumsumexp, argwhere = along_axis(cumulative.logcumsumexp), method(search.argwhere)
    bincount = method(search.bincount)

    def unique(
        self, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
    ) -> Any:
        """The sorted distinct elements, or slices along an axis. Each NaN counts as distinct."""
        return search.unique(self, False, return_inverse, return_counts, dim, equal_nan=False)

    # Random numbers

    def bernoulli(self, *, generator: Any = None) -> TensorT:
        """Ones with the probabilities in this tensor, and else zeros."""
        Refuse("bernoulli: a probability must be from 0 to 1, not {}")(~(self.ge(0) & self.le(1)), self)  # type: ignore[operator]
        return cast((generator or self._random).bernoulli(self), self.dtype)

    def multinomial(self: Any, num_samples: int, replacement: bool = False, *, generator: Any = None) -> TensorT:
        """Indices along the last axis, drawn with odds in proportion to the elements."""
        random, logits = generator or self._random, self.detach().astype(dtypes.float64).log()
        if replacement or num_samples == 1:
            return random.categorical(logits[..., None, :], (*self.shape[:-1], num_samples))
        noise = random.uniform(2.0**-55, 1, self.shape, dtype=dtypes.float64, device=self.device)
        scores, drawn = (logits - (-noise.log()).log()).topk(num_samples)  # the Gumbel-max trick
        message = f"multinomial: the odds must be finite and not negative, with {num_samples} in each row above 0"
        Refuse(message)(~logic.isfinite(scores), scores)
        return drawn

    # Writes

    def _overwrite(self: Any, name: str, compute: Callable[[Any], Any]) -> Any:
        def function(x: Any, _: None) -> Any:
            return compute(x)

        function.__name__ = name
        is_element = self._sources and views.is_element(self)  # unlike NumPy's scalar, PyTorch's `v[0]` is a view
        return self._update_element(function) if is_element else self._update(function, None)

    def copy_(self, src: Any, non_blocking: bool = False) -> Self:
        """Write `src` to this tensor, broadcast to its shape and converted to its type and device."""
        src = src.to(self.device) if isinstance(src, Spellings) else src  # type: ignore[attr-defined]
        return self._fill(src)

    def _fill(self: Any, value: Any) -> Any:
        if self._sources:  # item assignment would refuse a view that may yet be assigned back
            return self._overwrite("copy", lambda x: x._assigned(..., value))
        self[...] = value
        return self

    def fill_(self, value: Any) -> Self:
        """Write `value` to every element."""
        return self.copy_(value)

    def zero_(self) -> Self:
        """Write 0 to every element."""
        return self._fill(0)

    def _drawn(self, name: str, generator: Any, *settings: Any) -> Any:
        return getattr(generator or self._random, name)(*settings, self.shape, dtype=self.dtype, device=self.device)

    def normal_(self, mean: Any = 0.0, std: Any = 1.0, *, generator: Any = None) -> Self:
        """Fill this tensor with normal numbers."""
        return self._fill(self._drawn("normal", generator, mean, std))

    def uniform_(self, a: Any = 0.0, b: Any = 1.0, *, generator: Any = None) -> Self:
        """Fill this tensor with numbers spread evenly from `a` up to but not including `b`."""
        return self._fill(self._drawn("uniform", generator, a, b))

    def exponential_(self, lambd: Any = 1.0, *, generator: Any = None) -> Self:
        """Fill this tensor with positive numbers that are exponentially distributed, at the rate `lambd`."""
        if lambd <= 0:
            raise ValueError(f"exponential_: the rate must be positive, not {lambd}")
        unit = (generator or self._random).uniform(2.0**-55, 1, self.shape, dtype=dtypes.float64, device=self.device)
        return self._fill(-unit.log() / lambd)

    def bernoulli_(self, p: Any = 0.5, *, generator: Any = None) -> Self:
        """Fill this tensor with ones with probability `p`, and else zeros."""
        return self._fill((generator or self._random).bernoulli(p, self.shape, device=self.device))

    add_, sub_ = _writing(spelled(arithmetic.add)), _writing(spelled(arithmetic.subtract))
    mul_, div_, pow_, neg_ = _writing(mul), _writing(div), _writing(pow), _writing(neg)
    addcmul_, addcdiv_, addmm_, lerp_ = _writing(addcmul), _writing(addcdiv), _writing(addmm), _writing(lerp)
    clamp_ = clip_ = _writing(clamp)
    clamp_min_, clamp_max_, nan_to_num_ = _writing(clamp_min), _writing(clamp_max), _writing(nan_to_num)
    abs_, sign_, relu_ = _writing(arithmetic.abs), _writing(arithmetic.sign), _writing(arithmetic.relu)
    sqrt_, square_ = _writing(arithmetic.sqrt), _writing(arithmetic.square)
    rsqrt_, reciprocal_, erfinv_ = _writing(rsqrt), _writing(reciprocal), _writing(erfinv)
    exp_, log_ = _writing(transcendental.exp), _writing(transcendental.log)
    tanh_, sigmoid_ = _writing(transcendental.tanh), _writing(transcendental.sigmoid)
    floor_, ceil_, round_ = _writing(rounding.floor), _writing(rounding.ceil), _writing(rounding.round)
    tril_, triu_ = _writing(spelled(manipulation.tril)), _writing(spelled(manipulation.triu))
    masked_fill_, scatter_, scatter_add_ = _writing(masked_fill), _writing(scatter), _writing(scatter_add)
    index_add_, index_copy_, index_fill_ = _writing(index_add), _writing(index_copy), _writing(index_fill)

    # Types. They come last, since their names hide Python's from the annotations.

    def type_as(self: Any, other: Any) -> TensorT:
        """This tensor with the type and device of `other`."""
        return self.to(other)

    def type(self, dtype: DTypeLike, non_blocking: builtins.bool = False) -> TensorT:
        """This tensor in another type; itself, if it has that type."""
        return convert.astype(self, dtype, copy=False)

    half, bfloat16, float, double = map(_converting, ("float16", "bfloat16", "float32", "float64"))
    bool, byte, char, short, int, long = map(_converting, ("bool", "uint8", "int8", "int16", "int32", "int64"))


def _times(x: Array, factor: Any) -> Array:
    return x if type(factor) is int and factor == 1 else x * factor
