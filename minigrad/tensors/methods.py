"""A tensor's operators and function-like methods, each of which just calls the function."""

import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np

from ..core.devices import as_device, device_and_dtype
from ..core.dtypes import DTypeLike
from ..core.errors import AxisError
from ..core.op import Array
from ..ops.arrays import cumulative, index, manipulation, reduce, search, shape, sorting
from ..ops.base import operands
from ..ops.base.axes import Axes, ShapeLike, one_axis
from ..ops.base.numpy_api import IMPLEMENTATIONS, implementation
from ..ops.base.operands import LateFloat
from ..ops.elementwise import arithmetic, convert, logic, rounding, transcendental, trigonometry
from ..ops.linalg import product
from .autocast import with_policy
from .spellings import Spellings, TensorT, along_axis, extreme, method, selecting
from .transfer import Transfer

Binary = Callable[[Array, Array], Array]


def _reflected(function: Binary) -> Callable[["Methods[TensorT]", Any], TensorT]:
    function = with_policy(function)
    return lambda self, other: function(other, self)


def _in_place(function: Binary) -> Callable[[TensorT, Any], TensorT]:
    return lambda self, other: self._update(function, other)  # type: ignore[attr-defined]


def _equality(function: Binary) -> Callable[["Methods[TensorT]", object], TensorT]:
    def compare(self: Any, other: object) -> Any:
        is_data = isinstance(other, (int, float, complex, list, tuple, range, LateFloat)) or hasattr(other, "__array__")
        return function(self, other) if is_data or hasattr(other, "shape") else NotImplemented

    return compare


class Methods(Spellings[TensorT]):
    __slots__ = ()
    _array_api: ClassVar["staticmethod[[], ModuleType]"]  # loads that package, which lies above; the root sets it

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            raise TypeError(
                f"np.{ufunc.__name__} cannot write the result of a tensor into out=; "
                "for `array += tensor`, write `array = array + tensor` or use tensor.numpy()"
            )
        if method in ("outer", "reduce", "accumulate"):
            implementation(ufunc)
            return implementation(getattr(np.ufunc, method))(ufunc, *inputs, **options)
        if method != "__call__":
            raise TypeError(f"np.{ufunc.__name__}.{method} takes no tensors; use mg.scatter_add, or tensor.numpy()")
        if options.keys() - {"axis"}:  # only `np.vecdot` takes that
            raise TypeError(f"np.{ufunc.__name__} on tensors takes no options; use tensor.numpy()")
        if ufunc not in IMPLEMENTATIONS and getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc:
            special = self._array_api().special
            if ufunc.__name__ in special.__all__:
                return getattr(special, ufunc.__name__)(*inputs)
        return implementation(ufunc)(*inputs, **options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            raise ValueError(f"minigrad implements the array API standard up to '2024.12', not {api_version!r}")
        return self._array_api()

    __pandas_priority__ = 5000  # or `series + tensor` would dispatch to pandas, and lose the gradient

    __getitem__ = method(index.getitem)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no len() and cannot be iterated; use .item()")
        return self.shape[0]

    def __contains__(self, value: Any) -> bool:
        return bool(reduce.any(logic.equal(self, value)))

    __add__, __radd__ = method(arithmetic.add), _reflected(arithmetic.add)
    __sub__, __rsub__ = method(arithmetic.subtract), _reflected(arithmetic.subtract)
    __mul__, __rmul__ = method(arithmetic.multiply), _reflected(arithmetic.multiply)
    __truediv__, __rtruediv__ = method(arithmetic.divide), _reflected(arithmetic.divide)
    __floordiv__, __rfloordiv__ = method(arithmetic.floor_divide), _reflected(arithmetic.floor_divide)
    __mod__, __rmod__ = method(arithmetic.remainder), _reflected(arithmetic.remainder)
    __pow__, __rpow__ = method(arithmetic.power), _reflected(arithmetic.power)
    __matmul__, __rmatmul__ = method(product.matmul), _reflected(product.matmul)
    __and__, __rand__ = method(logic.bitwise_and), _reflected(logic.bitwise_and)
    __or__, __ror__ = method(logic.bitwise_or), _reflected(logic.bitwise_or)
    __xor__, __rxor__ = method(logic.bitwise_xor), _reflected(logic.bitwise_xor)
    __lshift__, __rlshift__ = method(logic.left_shift), _reflected(logic.left_shift)
    __rshift__, __rrshift__ = method(logic.right_shift), _reflected(logic.right_shift)
    __lt__, __le__ = method(logic.less), method(logic.less_equal)
    __gt__, __ge__ = method(logic.greater), method(logic.greater_equal)
    __eq__, __ne__ = _equality(logic.equal), _equality(logic.not_equal)  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = (method(arithmetic.negative), method(arithmetic.abs), method(logic.invert))
    __round__ = method(rounding.round)
    __pos__ = __copy__ = method(operands.copy)

    def __divmod__(self, other: Any) -> tuple[TensorT, TensorT]:
        return arithmetic.floor_divide(self, other), arithmetic.remainder(self, other)

    def __rdivmod__(self, other: Any) -> tuple[TensorT, TensorT]:
        return arithmetic.floor_divide(other, self), arithmetic.remainder(other, self)

    def _update(self, function: Binary, other: Any) -> Self:
        raise NotImplementedError

    __iadd__ = _in_place(arithmetic.add)
    __isub__ = _in_place(arithmetic.subtract)
    __imul__ = _in_place(arithmetic.multiply)
    __itruediv__ = _in_place(arithmetic.divide)
    __ifloordiv__ = _in_place(arithmetic.floor_divide)
    __imod__ = _in_place(arithmetic.remainder)
    __ipow__ = _in_place(arithmetic.power)
    __imatmul__ = _in_place(product.matmul)
    __iand__ = _in_place(logic.bitwise_and)
    __ior__ = _in_place(logic.bitwise_or)
    __ixor__ = _in_place(logic.bitwise_xor)
    __ilshift__ = _in_place(logic.left_shift)
    __irshift__ = _in_place(logic.right_shift)

    astype = method(convert.astype)
    copy = method(operands.copy)
    abs = method(arithmetic.abs)
    sqrt = method(arithmetic.sqrt)
    square = method(arithmetic.square)
    sign = method(arithmetic.sign)
    relu = method(arithmetic.relu)
    clip = method(arithmetic.clip)
    exp = method(transcendental.exp)
    log = method(transcendental.log)
    tanh = method(transcendental.tanh)
    sigmoid = method(transcendental.sigmoid)
    sin = method(trigonometry.sin)
    cos = method(trigonometry.cos)
    expm1 = method(transcendental.expm1)
    log1p = method(transcendental.log1p)
    round = method(rounding.round)
    floor = method(rounding.floor)
    ceil = method(rounding.ceil)
    conj = method(arithmetic.conj)
    repeat = along_axis(manipulation.repeat)
    diagonal = along_axis(manipulation.diagonal)
    trace = method(product.trace)
    searchsorted = method(search.searchsorted)
    ravel = method(shape.ravel)
    squeeze = along_axis(shape.squeeze)
    swapaxes = method(shape.swapaxes)
    dot = method(product.dot)
    take = method(index.take)
    sum = along_axis(reduce.sum)
    prod = along_axis(reduce.prod)
    mean = along_axis(reduce.mean)
    var = along_axis(reduce.var)
    std = along_axis(reduce.std)
    max = extreme(reduce.max)
    min = extreme(reduce.min)
    any = along_axis(reduce.any)
    all = along_axis(reduce.all)
    argmax = along_axis(reduce.argmax)
    argmin = along_axis(reduce.argmin)
    logsumexp = along_axis(reduce.logsumexp)
    cumsum = along_axis(cumulative.cumsum)
    cumprod = along_axis(cumulative.cumprod)
    argsort = along_axis(sorting.argsort)
    sort = selecting(sorting.sort)
    topk = selecting(sorting.topk)

    def reshape(self, *sizes: ShapeLike) -> TensorT:
        """The same elements in another shape, given as one tuple or as several sizes."""
        result: TensorT = shape.reshape(self, sizes[0] if len(sizes) == 1 else sizes)  # type: ignore[arg-type]
        return result

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> TensorT:
        """The axes from `start_dim` to `end_dim`, inclusive, merged into one; by default all."""
        if start_dim == 0 and end_dim == -1:
            return self.ravel()
        sizes = self.shape or (1,)
        start, end = one_axis("flatten", start_dim, len(sizes)), one_axis("flatten", end_dim, len(sizes))
        if start > end:
            raise ValueError(f"flatten: axis {start_dim} comes after axis {end_dim} in shape {self.shape}")
        return self.reshape((*sizes[:start], math.prod(sizes[start : end + 1]), *sizes[end + 1 :]))

    def transpose(self, *axes: Axes, dim0: int | None = None, dim1: int | None = None) -> TensorT:
        """All axes in the given order, reversed by default. Two of three or more axes are exchanged, as in PyTorch."""
        if dim1 is not None or dim0 is not None:
            return self.swapaxes(*axes, *[dim for dim in (dim0, dim1) if dim is not None])  # type: ignore[arg-type]
        if len(axes) == 2 and len(self.shape) > 2:
            return self.swapaxes(*axes)  # type: ignore[arg-type]
        if len(axes) == 2 and axes[0] in (0, -2) and axes[1] in (1, -1) and len(self.shape) == 2:
            raise AxisError(
                f"transpose{axes} of a matrix changes nothing in NumPy, but exchanges the axes in PyTorch; "
                f"write x.swapaxes{axes} to exchange them, or x.transpose({axes}) for this order"
            )
        result: TensorT = shape.transpose(self, axes[0] if len(axes) == 1 else axes or None)  # type: ignore[arg-type]
        return result

    def to(
        self, device: Any = None, dtype: DTypeLike = None, *, non_blocking: bool = False, copy: bool = False
    ) -> TensorT:
        """A differentiable copy on a device, in a type, or with both those of another tensor.

        If nothing changes, and unless `copy`, it is this tensor.
        """
        device, dtype = device_and_dtype(device, dtype)
        x: Any = self if dtype is None else convert.astype(self, dtype, copy=False)
        if device is not None and (source := self.device) != (target := as_device(device)):
            x = Transfer(source, target)(x)
        result: TensorT = x.copy() if copy else x
        return result

    def to_device(self, device: str, /, *, stream: None = None) -> TensorT:
        """`to`, as the array API standard spells it."""
        if stream is not None:
            raise ValueError(f"to_device: there are no streams to choose from, but got {stream!r}")
        return self.to(device)

    @overload
    def nonzero(self, *, as_tuple: Literal[True] = True) -> tuple[TensorT, ...]: ...
    @overload
    def nonzero(self, *, as_tuple: Literal[False]) -> TensorT: ...
    def nonzero(self, *, as_tuple: bool = True) -> Any:
        """For each axis, the indices of the elements that are not zero. With `as_tuple=False`, a row for each."""
        return tuple(search.nonzero(self)) if as_tuple else search.argwhere(self)

    @property
    def real(self) -> TensorT:
        """The real part."""
        return method(arithmetic.real)(self)

    @property
    def imag(self) -> TensorT:
        """The imaginary part."""
        return method(arithmetic.imag)(self)

    @property
    def T(self) -> TensorT:
        """All axes reversed."""
        result: TensorT = shape.transpose(self)
        return result

    @property
    def mT(self) -> TensorT:
        """The last two axes exchanged."""
        return self.swapaxes(-2, -1)
