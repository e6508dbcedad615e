"""minigrad: autograd on NumPy, with training steps compiled to native code."""

import numpy as _np

from . import nn, optim, random
from . import ops as _ops
from .autograd.batching import vmap
from .autograd.creation import (
    arange,
    asarray,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from .autograd.gradients import gradients
from .autograd.mode import enable_grad, is_grad_enabled, no_grad
from .autograd.public import public as _public
from .autograd.public import public_selection as _public_selection
from .autograd.recompute import checkpoint
from .autograd.tensor import Tensor
from .autograd.transforms import grad, hessian, jacobian, jvp, value_and_grad, vjp
from .compiler.jitted import jit
from .errors import AxisError, JitError, JitWarning
from .exports import claim_classes as _claim_classes
from .nn.substitution import functional_call
from .op import Op

__version__ = "0.1.0"

bool = _np.dtype("bool")
int8 = _np.dtype("int8")
int16 = _np.dtype("int16")
int32 = _np.dtype("int32")
int64 = _np.dtype("int64")
uint8 = _np.dtype("uint8")
uint16 = _np.dtype("uint16")
uint32 = _np.dtype("uint32")
uint64 = _np.dtype("uint64")
float16 = _np.dtype("float16")
float32 = _np.dtype("float32")
float64 = _np.dtype("float64")
complex64 = _np.dtype("complex64")
complex128 = _np.dtype("complex128")

add = _public(_ops.arithmetic.add)
subtract = _public(_ops.arithmetic.subtract)
multiply = _public(_ops.arithmetic.multiply)
divide = _public(_ops.arithmetic.divide)
floor_divide = _public(_ops.arithmetic.floor_divide)
remainder = _public(_ops.arithmetic.remainder)
power = _public(_ops.arithmetic.power)
negative = _public(_ops.arithmetic.negative)
square = _public(_ops.arithmetic.square)
sqrt = _public(_ops.arithmetic.sqrt)
abs = _public(_ops.arithmetic.abs)
sign = _public(_ops.arithmetic.sign)
maximum = _public(_ops.arithmetic.maximum)
minimum = _public(_ops.arithmetic.minimum)
clip = _public(_ops.arithmetic.clip)
relu = _public(_ops.arithmetic.relu)

exp = _public(_ops.transcendental.exp)
log = _public(_ops.transcendental.log)
tanh = _public(_ops.transcendental.tanh)
sigmoid = _public(_ops.transcendental.sigmoid)
sin = _public(_ops.transcendental.sin)
cos = _public(_ops.transcendental.cos)

where = _public(_ops.elementwise.where)

equal = _public(_ops.logic.equal)
not_equal = _public(_ops.logic.not_equal)
less = _public(_ops.logic.less)
less_equal = _public(_ops.logic.less_equal)
greater = _public(_ops.logic.greater)
greater_equal = _public(_ops.logic.greater_equal)
isnan = _public(_ops.logic.isnan)
isinf = _public(_ops.logic.isinf)
isfinite = _public(_ops.logic.isfinite)
logical_and = _public(_ops.logic.logical_and)
logical_or = _public(_ops.logic.logical_or)
logical_xor = _public(_ops.logic.logical_xor)
logical_not = _public(_ops.logic.logical_not)
bitwise_and = _public(_ops.logic.bitwise_and)
bitwise_or = _public(_ops.logic.bitwise_or)
bitwise_xor = _public(_ops.logic.bitwise_xor)
invert = _public(_ops.logic.invert)
left_shift = _public(_ops.logic.left_shift)
right_shift = _public(_ops.logic.right_shift)

astype = _public(_ops.operands.astype)
copy = _public(_ops.operands.copy)
stack = _public(_ops.operands.stack)

reshape = _public(_ops.shape.reshape)
ravel = _public(_ops.shape.ravel)
expand_dims = _public(_ops.shape.expand_dims)
squeeze = _public(_ops.shape.squeeze)
transpose = _public(_ops.shape.transpose)
swapaxes = _public(_ops.shape.swapaxes)
moveaxis = _public(_ops.shape.moveaxis)
broadcast_to = _public(_ops.shape.broadcast_to)
flip = _public(_ops.shape.flip)
concatenate = _public(_ops.shape.concatenate)

take = _public(_ops.index.take)
take_along_axis = _public(_ops.index.take_along_axis)

sum = _public(_ops.reduce.sum)
prod = _public(_ops.reduce.prod)
mean = _public(_ops.reduce.mean)
var = _public(_ops.reduce.var)
std = _public(_ops.reduce.std)
min = _public(_ops.reduce.min)
max = _public(_ops.reduce.max)
any = _public(_ops.reduce.any)
all = _public(_ops.reduce.all)
argmin = _public(_ops.reduce.argmin)
argmax = _public(_ops.reduce.argmax)
logsumexp = _public(_ops.reduce.logsumexp)
nansum = _public(_ops.reduce.nansum)
nanmean = _public(_ops.reduce.nanmean)

cumsum = _public(_ops.scan.cumsum)
cumprod = _public(_ops.scan.cumprod)

argsort = _public(_ops.order.argsort)
median = _public(_ops.order.median)
sort = _public_selection(_ops.order.sort)
topk = _public_selection(_ops.order.topk)

dot = _public(_ops.product.dot)
matmul = _public(_ops.product.matmul)

__all__ = [
    "nn", "optim", "random", "Tensor", "Op", "jit", "gradients", "no_grad", "enable_grad", "is_grad_enabled",
    "AxisError", "JitError", "JitWarning",
    "grad", "value_and_grad", "vjp", "jvp", "vmap", "jacobian", "hessian", "functional_call", "checkpoint",
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16",
    "float32", "float64", "complex64", "complex128",
    "tensor", "asarray", "zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "arange",
    "linspace", "eye",
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "negative", "square",
    "sqrt", "abs", "sign", "maximum", "minimum", "clip", "relu", "exp", "log", "tanh", "sigmoid", "sin",
    "cos", "where", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan",
    "isinf", "isfinite", "logical_and", "logical_or", "logical_xor", "logical_not", "bitwise_and",
    "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift", "astype", "copy", "stack",
    "reshape", "ravel", "expand_dims", "squeeze", "transpose", "swapaxes", "moveaxis", "broadcast_to",
    "flip", "concatenate", "take", "take_along_axis", "sum", "prod", "mean", "var", "std", "min", "max",
    "any", "all", "argmin", "argmax", "logsumexp", "nansum", "nanmean", "cumsum", "cumprod", "argsort",
    "median", "sort", "topk", "dot", "matmul",
]  # fmt: skip

_claim_classes(globals())
