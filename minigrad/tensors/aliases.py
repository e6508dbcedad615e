"""PyTorch's top-level names. Every name here without an underscore is a name of `minigrad`.

Most are the methods of `spellings.py` as functions. The rest make tensors, or have no tensor to be a method of.
"""

import functools as _functools
import inspect as _inspect
import typing as _typing
from collections.abc import Callable as _Callable
from typing import Any as _Any

from ..core import devices as _devices
from ..core.dtypes import DTypeLike as _DTypeLike
from ..ops.base.axes import ShapeLike as _ShapeLike
from ..ops.linalg import solvers as _solvers
from . import functions as _mg
from .gradients import gradients as _gradients
from .public import public as _public
from .tensor import Tensor as _Tensor

_P = _typing.ParamSpec("_P")
_R = _typing.TypeVar("_R")


def _function(method: _Callable[_typing.Concatenate[_Any, _P], _R]) -> _Callable[_typing.Concatenate[_Any, _P], _R]:
    @_functools.wraps(method)
    def function(input: _Any, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return method(input if isinstance(input, _Tensor) else _Tensor(input), *args, **kwargs)

    signature = _inspect.signature(method)
    first, *others = signature.parameters.values()
    parameters = [first.replace(name="input", annotation=first.empty), *others]
    vars(function)["__signature__"] = signature.replace(parameters=parameters, return_annotation=first.empty)
    return function  # type: ignore[return-value]


half, double, short, long = _mg.float16, _mg.float64, _mg.int16, _mg.int64
cfloat, cdouble = _mg.complex64, _mg.complex128

clone, clamp, movedim, lgamma = _mg.copy, _mg.clip, _mg.moveaxis, _mg.gammaln
sub, mul, neg, true_divide = _mg.subtract, _mg.multiply, _mg.negative, _mg.divide
eq, ne, lt, le, gt, ge = _mg.equal, _mg.not_equal, _mg.less, _mg.less_equal, _mg.greater, _mg.greater_equal
mm = bmm = mv = _mg.matmul
empty, empty_like, as_tensor = _mg.zeros, _mg.zeros_like, _mg.asarray

numel, is_floating_point = _function(_Tensor.numel), _function(_Tensor.is_floating_point)
flatten, unflatten, unsqueeze = _function(_Tensor.flatten), _function(_Tensor.unflatten), _function(_Tensor.unsqueeze)
permute, t, narrow = _function(_Tensor.permute), _function(_Tensor.t), _function(_Tensor.narrow)
chunk, tensor_split, unbind = _function(_Tensor.chunk), _function(_Tensor.tensor_split), _function(_Tensor.unbind)
repeat_interleave, gather = _function(_Tensor.repeat_interleave), _function(_Tensor.gather)
take_along_dim, index_select = _function(_Tensor.take_along_dim), _function(_Tensor.index_select)
masked_select, masked_fill = _function(_Tensor.masked_select), _function(_Tensor.masked_fill)
index_add, div, fmod = _function(_Tensor.index_add), _function(_Tensor.div), _function(_Tensor.fmod)
rsqrt, lerp, norm = _function(_Tensor.rsqrt), _function(_Tensor.lerp), _function(_Tensor.norm)
clamp_min, clamp_max = _function(_Tensor.clamp_min), _function(_Tensor.clamp_max)
addcmul, addcdiv = _function(_Tensor.addcmul), _function(_Tensor.addcdiv)
addmm = baddbmm = _function(_Tensor.addmm)
softmax, log_softmax = _function(_Tensor.softmax), _function(_Tensor.log_softmax)
amax, amin = _function(_Tensor.amax), _function(_Tensor.amin)
det, inverse = _public(_solvers.det), _public(_solvers.inv)
bernoulli, multinomial = _function(_Tensor.bernoulli), _function(_Tensor.multinomial)


def cat(tensors: _typing.Sequence[_Any], dim: int = 0, *, axis: int | None = None) -> _Tensor:
    """`concatenate`. As in PyTorch, an empty vector may be among tensors of any shape, and is left out."""
    if len({getattr(x, "ndim", 1) for x in tensors}) > 1:
        tensors = [x for x in tensors if not (getattr(x, "ndim", 0) == 1 and x.shape[0] == 0)]
    return _mg.concatenate(tensors, dim if axis is None else axis)


def is_tensor(obj: object) -> _typing.TypeGuard[_Tensor]:
    """Whether `obj` is a tensor."""
    return isinstance(obj, _Tensor)


def from_numpy(array: _Any) -> _Tensor:
    """A tensor that shares the memory of an array: `asarray` with `copy=False`."""
    return _mg.asarray(array, copy=False)


def _tensor_type(dtype: _Any) -> _Callable[..., _Tensor]:
    def make(*data: _Any) -> _Tensor:
        if len(data) == 1 and type(data[0]) is tuple and all(isinstance(each, int) for each in data[0]):
            raise TypeError(f"{data[0]} could be a shape or data; write mg.empty{data[0]}, or give the data as a list")
        is_shape = all(isinstance(each, int) for each in data)
        return _mg.zeros(data or 0, dtype) if is_shape else _Tensor(*data, dtype=dtype)  # type: ignore[misc]

    make.__doc__ = f"A tensor of some data as {dtype}; or, given integers, of zeros in that shape."
    vars(make)["dtype"] = dtype  # so that NumPy takes it for a type, as in `x.type(mg.FloatTensor)`
    return make


FloatTensor, DoubleTensor, LongTensor, IntTensor, BoolTensor = map(
    _tensor_type, (_mg.float32, _mg.float64, _mg.int64, _mg.int32, _mg.bool)
)


# Random numbers


def manual_seed(seed: int) -> None:
    """`mg.random.seed`. The numbers that follow are not PyTorch's."""
    _Tensor._random.seed(seed)


def Generator(device: str = "cpu") -> _Any:
    """A new `mg.random.Generator`, which serves every device."""
    return _Tensor._random.default_rng()


def _drawn(name: str, *settings: _Any, generator: _Any = None, requires_grad: bool = False, **options: _Any) -> _Tensor:
    drawn: _Tensor = getattr(generator or _Tensor._random, name)(*settings, **options)
    return drawn.requires_grad_() if requires_grad else drawn


def rand(*sizes: _ShapeLike, size: _ShapeLike = (), **options: _Any) -> _Tensor:
    """Floats spread evenly from 0 up to 1. The options are `dtype`, `device`, `requires_grad` and `generator`."""
    return _drawn("uniform", size=sizes[0] if len(sizes) == 1 else sizes or size, **options)


def randn(*sizes: _ShapeLike, size: _ShapeLike = (), **options: _Any) -> _Tensor:
    """Standard normal floats, with the options of `rand`."""
    return _drawn("normal", size=sizes[0] if len(sizes) == 1 else sizes or size, **options)


def rand_like(input: _Tensor, *, dtype: _DTypeLike = None, device: str | None = None, **options: _Any) -> _Tensor:
    """`rand` with the shape, type and device of `input`, unless others are given."""
    return rand(input.shape, dtype=input.dtype if dtype is None else dtype, device=device or input.device, **options)


def randn_like(input: _Tensor, *, dtype: _DTypeLike = None, device: str | None = None, **options: _Any) -> _Tensor:
    """`randn` with the shape, type and device of `input`, unless others are given."""
    return randn(input.shape, dtype=input.dtype if dtype is None else dtype, device=device or input.device, **options)


def normal(mean: _Any = 0.0, std: _Any = 1.0, size: _ShapeLike | None = None, **options: _Any) -> _Tensor:
    """Normal floats, with the options of `rand`. Unlike in `mg.random.normal`, no gradient reaches the settings."""
    return _drawn("normal", *[x.detach() if isinstance(x, _Tensor) else x for x in (mean, std)], size, **options)


def randint(*bounds_and_size: _Any, dtype: _DTypeLike = None, **options: _Any) -> _Tensor:
    """`randint(low=0, high, size)`: integers from `low` up to but not including `high`."""
    if "size" not in options:
        if not bounds_and_size or not isinstance(bounds_and_size[-1], (tuple, list)):
            raise TypeError("randint needs a shape, as in mg.randint(10, (2, 3)); mg.random.randint does not")
        bounds_and_size, options["size"] = bounds_and_size[:-1], bounds_and_size[-1]
    if not bounds_and_size:
        options.setdefault("low", 0)
    return _drawn("randint", *bounds_and_size, **options).to(dtype=dtype)


def randperm(n: int, *, dtype: _DTypeLike = None, **options: _Any) -> _Tensor:
    """The integers below `n`, in random order."""
    return _drawn("permutation", n, **options).to(dtype=dtype)


# Devices


device = _devices.Device


class _Cuda:
    """What a script asks of `torch.cuda` or `torch.accelerator` before it starts."""

    @staticmethod
    def is_available() -> bool:
        """Whether there is a GPU to use."""
        return _devices.as_device("auto") != _devices.CPU

    @staticmethod
    def current_accelerator() -> _devices.Device | None:
        """The GPU to use, if there is one."""
        return device("cuda") if cuda.is_available() else None

    manual_seed = manual_seed_all = staticmethod(manual_seed)  # one stream serves all devices


cuda = accelerator = _Cuda()


def _grad(
    outputs: _Any,
    inputs: _Any,
    grad_outputs: _Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[_Any, ...]:
    """`mg.gradients`, as `torch.autograd.grad` spells it. An unused input is an error, unless it is allowed."""
    found = _gradients(
        outputs, inputs, grad_outputs, zeros=materialize_grads, retain_graph=retain_graph, create_graph=create_graph
    )
    if not allow_unused and (unused := [place for place, each in enumerate(found) if each is None]):
        raise RuntimeError(f"grad: the outputs do not depend on input {unused[0]}; allow_unused=True gives None for it")
    return found


def _variable(data: _Tensor, requires_grad: bool = False) -> _Tensor:
    """A leaf with the value of `data`, as older PyTorch programs make one."""
    return data.detach().requires_grad_(requires_grad)
