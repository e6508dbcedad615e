"""A tensor's operators and function-like methods, each of which just calls the function."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, Concatenate, Generic, Never, ParamSpec, Self, TypeVar

import numpy as np

from ..core.devices import as_device
from ..core.errors import AxisError
from ..core.op import Array
from ..ops.arrays import cumulative, index, manipulation, reduce, search, shape, sorting
from ..ops.arrays.sorting import Selection
from ..ops.base import operands
from ..ops.base.axes import Axes, ShapeLike
from ..ops.base.numpy_api import IMPLEMENTATIONS, implementation
from ..ops.base.operands import LateFloat
from ..ops.elementwise import arithmetic, convert, logic, rounding, transcendental, trigonometry
from ..ops.linalg import product
from .attributes import Attributes
from .autocast import with_policy
from .transfer import Transfer

P = ParamSpec("P")
TensorT = TypeVar("TensorT")  # `Tensor`, which is built on this module and so cannot be named in it
Binary = Callable[[Array, Array], Array]


def _method(function: Callable[Concatenate[Array, P], Array]) -> Callable[Concatenate["Methods[TensorT]", P], TensorT]:
    """A function as a method, under its autocast policy and typed to return a tensor."""
    return with_policy(function)


def _selecting(
    function: Callable[Concatenate[Array, P], Any],
) -> Callable[Concatenate["Methods[TensorT]", P], Selection[TensorT]]:
    return function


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


class Methods(Attributes, Generic[TensorT]):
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

    __getitem__ = _method(index.getitem)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no len() and cannot be iterated; use .item()")
        return self.shape[0]

    def __contains__(self, value: Any) -> bool:
        return bool(reduce.any(logic.equal(self, value)))

    __add__, __radd__ = _method(arithmetic.add), _reflected(arithmetic.add)
    __sub__, __rsub__ = _method(arithmetic.subtract), _reflected(arithmetic.subtract)
    __mul__, __rmul__ = _method(arithmetic.multiply), _reflected(arithmetic.multiply)
    __truediv__, __rtruediv__ = _method(arithmetic.divide), _reflected(arithmetic.divide)
    __floordiv__, __rfloordiv__ = _method(arithmetic.floor_divide), _reflected(arithmetic.floor_divide)
    __mod__, __rmod__ = _method(arithmetic.remainder), _reflected(arithmetic.remainder)
    __pow__, __rpow__ = _method(arithmetic.power), _reflected(arithmetic.power)
    __matmul__, __rmatmul__ = _method(product.matmul), _reflected(product.matmul)
    __and__, __rand__ = _method(logic.bitwise_and), _reflected(logic.bitwise_and)
    __or__, __ror__ = _method(logic.bitwise_or), _reflected(logic.bitwise_or)
    __xor__, __rxor__ = _method(logic.bitwise_xor), _reflected(logic.bitwise_xor)
    __lshift__, __rlshift__ = _method(logic.left_shift), _reflected(logic.left_shift)
    __rshift__, __rrshift__ = _method(logic.right_shift), _reflected(logic.right_shift)
    __lt__, __le__ = _method(logic.less), _method(logic.less_equal)
    __gt__, __ge__ = _method(logic.greater), _method(logic.greater_equal)
    __eq__, __ne__ = _equality(logic.equal), _equality(logic.not_equal)  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = (_method(arithmetic.negative), _method(arithmetic.abs), _method(logic.invert))
    __round__ = _method(rounding.round)
    __pos__ = __copy__ = _method(operands.copy)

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

    astype = _method(convert.astype)
    copy = _method(operands.copy)
    abs = _method(arithmetic.abs)
    sqrt = _method(arithmetic.sqrt)
    square = _method(arithmetic.square)
    sign = _method(arithmetic.sign)
    relu = _method(arithmetic.relu)
    clip = _method(arithmetic.clip)
    exp = _method(transcendental.exp)
    log = _method(transcendental.log)
    tanh = _method(transcendental.tanh)
    sigmoid = _method(transcendental.sigmoid)
    sin = _method(trigonometry.sin)
    cos = _method(trigonometry.cos)
    expm1 = _method(transcendental.expm1)
    log1p = _method(transcendental.log1p)
    round = _method(rounding.round)
    floor = _method(rounding.floor)
    ceil = _method(rounding.ceil)
    conj = _method(arithmetic.conj)
    repeat = _method(manipulation.repeat)
    diagonal = _method(manipulation.diagonal)
    trace = _method(product.trace)
    searchsorted = _method(search.searchsorted)
    ravel = _method(shape.ravel)
    squeeze = _method(shape.squeeze)
    swapaxes = _method(shape.swapaxes)
    dot = _method(product.dot)
    take = _method(index.take)
    sum = _method(reduce.sum)
    prod = _method(reduce.prod)
    mean = _method(reduce.mean)
    var = _method(reduce.var)
    std = _method(reduce.std)
    max = _method(reduce.max)
    min = _method(reduce.min)
    any = _method(reduce.any)
    all = _method(reduce.all)
    argmax = _method(reduce.argmax)
    argmin = _method(reduce.argmin)
    logsumexp = _method(reduce.logsumexp)
    cumsum = _method(cumulative.cumsum)
    cumprod = _method(cumulative.cumprod)
    argsort = _method(sorting.argsort)
    sort = _selecting(sorting.sort)
    topk = _selecting(sorting.topk)

    def reshape(self, *sizes: ShapeLike) -> TensorT:
        """The same elements in another shape, given as one tuple or as several sizes."""
        result: TensorT = shape.reshape(self, sizes[0] if len(sizes) == 1 else sizes)  # type: ignore[arg-type]
        return result

    def flatten(self, *axes: Never) -> TensorT:
        """All elements in one dimension."""
        if axes:
            raise TypeError("flatten takes no axes; to keep the first, use x.reshape(x.shape[0], -1) or nn.Flatten")
        return self.ravel()

    def transpose(self, *axes: Axes) -> TensorT:
        """All axes in the given order, reversed by default. To exchange two, use `swapaxes`."""
        if len(axes) == 2 and axes[0] in (0, -2) and axes[1] in (1, -1) and len(self.shape) == 2:
            raise AxisError(
                f"transpose{axes} of a matrix changes nothing in NumPy, but exchanges the axes in PyTorch; "
                f"write x.swapaxes{axes} to exchange them, or x.transpose({axes}) for this order"
            )
        result: TensorT = shape.transpose(self, axes[0] if len(axes) == 1 else axes or None)  # type: ignore[arg-type]
        return result

    def to(self, device: str) -> TensorT:
        """A differentiable copy on `device`, or this tensor if it is there. For types, use `astype`."""
        source, target = self.device, as_device(device)
        return self if source == target else Transfer(source, target)(self)  # type: ignore[return-value]

    def to_device(self, device: str, /, *, stream: None = None) -> TensorT:
        """`to`, as the array API standard spells it."""
        if stream is not None:
            raise ValueError(f"to_device: there are no streams to choose from, but got {stream!r}")
        return self.to(device)

    def nonzero(self) -> tuple[TensorT, ...]:
        """For each axis, the indices of the elements that are not zero."""
        return tuple(search.nonzero(self))

    @property
    def real(self) -> TensorT:
        """The real part."""
        return _method(arithmetic.real)(self)

    @property
    def imag(self) -> TensorT:
        """The imaginary part."""
        return _method(arithmetic.imag)(self)

    @property
    def T(self) -> TensorT:
        """All axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> TensorT:
        """The last two axes exchanged."""
        return self.swapaxes(-2, -1)
