"""The public array functions and dtypes. Every name here without an underscore is a name of `minigrad`."""

import numpy as _np

from ..core import quantized as _quantized
from ..ops.arrays import cumulative as _cumulative
from ..ops.arrays import index as _index
from ..ops.arrays import manipulation as _manipulation
from ..ops.arrays import reduce as _reduce
from ..ops.arrays import scatter as _scatter
from ..ops.arrays import search as _search
from ..ops.arrays import shape as _shape
from ..ops.arrays import sorting as _sorting
from ..ops.base import operands as _operands
from ..ops.elementwise import arithmetic as _arithmetic
from ..ops.elementwise import convert as _convert
from ..ops.elementwise import incomplete_gamma as _incomplete_gamma
from ..ops.elementwise import logic as _logic
from ..ops.elementwise import rounding as _rounding
from ..ops.elementwise import special as _special
from ..ops.elementwise import transcendental as _transcendental
from ..ops.elementwise import trigonometry as _trigonometry
from ..ops.linalg import einsum as _einsum
from ..ops.linalg import norms as _norms
from ..ops.linalg import product as _product
from . import creation as _creation
from . import spellings as _spellings
from .public import making as _making
from .public import public as _public
from .public import public_any as _public_any
from .public import public_as as _public_as
from .public import public_spelled as _spelled
from .public import public_spelled_as as _spelled_as
from .tensor import Tensor as _Tensor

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

intb1 = _quantized.intb1
intb2 = _quantized.intb2
intb4 = _quantized.intb4
qint4 = _quantized.qint4
qint8 = _quantized.qint8
qint32 = _quantized.qint32
quint4 = _quantized.quint4
quint8 = _quantized.quint8

arange = _making(_creation.arange)
asarray = _creation.asarray
eye = _creation.eye
full = _making(_creation.full)
full_like = _creation.full_like
linspace = _making(_creation.linspace)
ones = _making(_creation.ones)
ones_like = _creation.ones_like
tensor = _creation.tensor
zeros = _making(_creation.zeros)
zeros_like = _creation.zeros_like

add = _spelled(_arithmetic.add)
subtract = _spelled(_arithmetic.subtract)
multiply = _public(_arithmetic.multiply)
divide = _public(_arithmetic.divide)
floor_divide = _public(_arithmetic.floor_divide)
remainder = _public(_arithmetic.remainder)
power = _public(_arithmetic.power)
negative = _public(_arithmetic.negative)
square = _public(_arithmetic.square)
sqrt = _public(_arithmetic.sqrt)
cbrt = _public(_arithmetic.cbrt)
abs = _public(_arithmetic.abs)
sign = _public(_arithmetic.sign)
maximum = _public(_arithmetic.maximum)
minimum = _public(_arithmetic.minimum)
clip = _public(_arithmetic.clip)
relu = _public(_arithmetic.relu)
reciprocal = _public(_arithmetic.reciprocal)
positive = _public(_arithmetic.positive)
hypot = _public(_arithmetic.hypot)
copysign = _public(_arithmetic.copysign)
nan_to_num = _public(_arithmetic.nan_to_num)
real = _public(_arithmetic.real)
imag = _public(_arithmetic.imag)
conj = _public(_arithmetic.conj)

exp = _public(_transcendental.exp)
log = _public(_transcendental.log)
tanh = _public(_transcendental.tanh)
sigmoid = _public(_transcendental.sigmoid)
expm1 = _public(_transcendental.expm1)
exp2 = _public(_transcendental.exp2)
log1p = _public(_transcendental.log1p)
log2 = _public(_transcendental.log2)
log10 = _public(_transcendental.log10)
logaddexp = _public(_transcendental.logaddexp)
xlogy = _public(_transcendental.xlogy)

sin = _public(_trigonometry.sin)
cos = _public(_trigonometry.cos)
tan = _public(_trigonometry.tan)
arcsin = _public(_trigonometry.arcsin)
arccos = _public(_trigonometry.arccos)
arctan = _public(_trigonometry.arctan)
arctan2 = _public(_trigonometry.arctan2)
sinh = _public(_trigonometry.sinh)
cosh = _public(_trigonometry.cosh)
arcsinh = _public(_trigonometry.arcsinh)
arccosh = _public(_trigonometry.arccosh)
arctanh = _public(_trigonometry.arctanh)
radians = _public(_trigonometry.radians)
degrees = _public(_trigonometry.degrees)

erf = _public(_special.erf)
erfc = _public(_special.erfc)
erfinv = _public(_special.erfinv)
gammaln = _public(_special.gammaln)
digamma = _public(_special.digamma)
polygamma = _public(_special.polygamma)
gamma = _public(_special.gamma)
betaln = _public(_special.betaln)
ndtr = _public(_special.ndtr)
log_ndtr = _public(_special.log_ndtr)
ndtri = _public(_special.ndtri)
i0 = _public(_special.i0)
i0e = _public(_special.i0e)
i1 = _public(_special.i1)
i1e = _public(_special.i1e)
gammainc = _public(_incomplete_gamma.gammainc)

round = _public(_rounding.round)
rint = _public(_rounding.rint)
floor = _public(_rounding.floor)
ceil = _public(_rounding.ceil)
trunc = _public(_rounding.trunc)
fix = _public(_rounding.fix)

equal = _public(_logic.equal)
not_equal = _public(_logic.not_equal)
less = _public(_logic.less)
less_equal = _public(_logic.less_equal)
greater = _public(_logic.greater)
greater_equal = _public(_logic.greater_equal)
isnan = _public(_logic.isnan)
isinf = _public(_logic.isinf)
isfinite = _public(_logic.isfinite)
logical_and = _public(_logic.logical_and)
logical_or = _public(_logic.logical_or)
logical_xor = _public(_logic.logical_xor)
logical_not = _public(_logic.logical_not)
bitwise_and = _public(_logic.bitwise_and)
bitwise_or = _public(_logic.bitwise_or)
bitwise_xor = _public(_logic.bitwise_xor)
invert = _public(_logic.invert)
left_shift = _public(_logic.left_shift)
right_shift = _public(_logic.right_shift)
signbit = _public(_logic.signbit)
isclose = _public(_logic.isclose)
allclose = _public(_logic.allclose)
array_equal = _public(_logic.array_equal)

astype = _public(_convert.astype)
fake_quantize = _public(_convert.fake_quantize)

copy = _public(_operands.copy)
stack = _spelled(_operands.stack)

reshape = _public(_shape.reshape)
ravel = _public(_shape.ravel)
expand_dims = _spelled(_shape.expand_dims)
squeeze = _spelled(_shape.squeeze)
transpose = _spelled(_shape.transpose)
swapaxes = _public(_shape.swapaxes)
moveaxis = _public(_shape.moveaxis)
broadcast_to = _public(_shape.broadcast_to)
flip = _spelled(_shape.flip)
concatenate = _spelled(_shape.concatenate)

unstack = _spelled_as(tuple[_Tensor, ...], tuple[_Tensor, ...], _manipulation.unstack)
split = _spelled_as(list[_Tensor], tuple[_Tensor, ...], _manipulation.split)
array_split = _spelled_as(list[_Tensor], list[_Tensor], _manipulation.array_split)
hstack = _public(_manipulation.hstack)
vstack = _public(_manipulation.vstack)
column_stack = _public(_manipulation.column_stack)
repeat = _public(_manipulation.repeat)
tile = _spelled(_manipulation.tile)
roll = _spelled(_manipulation.roll)
pad = _public(_manipulation.pad)
tril = _spelled(_manipulation.tril)
triu = _spelled(_manipulation.triu)
diag = _spelled(_manipulation.diag)
diagonal = _spelled(_manipulation.diagonal)
diff = _spelled(_manipulation.diff)
meshgrid = _spelled_as(tuple[_Tensor, ...], tuple[_Tensor, ...], _manipulation.meshgrid)

take = _spelled(_index.take)
take_along_axis = _spelled(_index.take_along_axis)

scatter = _spelled(_scatter.scatter)
scatter_add = _spelled(_scatter.scatter_add)
scatter_max = _spelled(_scatter.scatter_max)

nonzero = _spelled_as(tuple[_Tensor, ...], tuple[_Tensor, ...], _search.nonzero)
where = _public(_search.where)
argwhere = _public(_search.argwhere)
unravel_index = _public_as(tuple[_Tensor, ...], _search.unravel_index)
isin = _public(_search.isin)
bincount = _public(_search.bincount)
unique = _public_any(_spellings.spelled(_search.unique))
searchsorted = _public(_search.searchsorted)
interp = _public(_search.interp)
one_hot = _public(_search.one_hot)
cond_take = _public_as(_sorting.Selection[_Tensor], _search.cond_take)

argsort = _spelled(_sorting.argsort)
median = _spelled_as(_Tensor, _sorting.Selection[_Tensor], _sorting.median)
quantile = _spelled(_sorting.quantile)
percentile = _spelled(_sorting.percentile)
sort = _spelled_as(_sorting.Selection[_Tensor], _sorting.Selection[_Tensor], _sorting.sort)
topk = _spelled_as(_sorting.Selection[_Tensor], _sorting.Selection[_Tensor], _sorting.topk)

sum = _spelled(_reduce.sum)
prod = _spelled(_reduce.prod)
mean = _spelled(_reduce.mean)
average = _spelled(_reduce.average)
var = _spelled(_reduce.var)
std = _spelled(_reduce.std)
min = _spelled_as(_Tensor, _sorting.Selection[_Tensor], _reduce.min)
max = _spelled_as(_Tensor, _sorting.Selection[_Tensor], _reduce.max)
any = _spelled(_reduce.any)
all = _spelled(_reduce.all)
argmin = _spelled(_reduce.argmin)
argmax = _spelled(_reduce.argmax)
logsumexp = _spelled(_reduce.logsumexp)
nansum = _spelled(_reduce.nansum)
nanmean = _spelled(_reduce.nanmean)
count_nonzero = _spelled(_reduce.count_nonzero)

cumsum = _spelled(_cumulative.cumsum)
cumprod = _spelled(_cumulative.cumprod)
logcumsumexp = _spelled(_cumulative.logcumsumexp)
cummax = _spelled_as(_Tensor, _sorting.Selection[_Tensor], _cumulative.cummax)
cummin = _spelled_as(_Tensor, _sorting.Selection[_Tensor], _cumulative.cummin)

dot = _public(_product.dot)
matmul = _public(_product.matmul)
outer = _public(_product.outer)
kron = _public(_product.kron)
cross = _spelled(_product.cross)
tensordot = _spelled(_product.tensordot)
trace = _public(_product.trace)

einsum = _spelled(_einsum.einsum)

normalize = _spelled(_norms.normalize)

# Aliases from NumPy 2 and the array API standard
asin = arcsin
acos = arccos
atan = arctan
atan2 = arctan2
asinh = arcsinh
acosh = arccosh
atanh = arctanh
absolute = abs
mod = remainder
pow = power
concat = concatenate
