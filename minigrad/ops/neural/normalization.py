"""The fused ops of layer, group and batch normalization."""

import math
from typing import Any

import numpy as np

from ...core.devices import full_beside
from ...core.op import Array, Fused, Spec
from ..arrays.reduce import Sum
from ..base.broadcasts import broadcast
from ..base.operands import detach, or_zeros
from ..base.values import is_between
from ..elementwise.arithmetic import sqrt
from ..elementwise.family import drop_unused
from ..linalg.norms import safe_scale
from .row_sums import Pooled, along_runs

_LEAST_VARIANCE = 2.0**-63  # beside which no square that underflows float32 matters


class Standardize(Fused):
    """`x / sqrt(sum(x * x) + eps)`, or if `averaged`, with a mean for the sum; if `centred`, of `x - mean(x)`.

    The other results are the reciprocal of that root, the mean and the variance. The last two pass back no gradient,
    and are 0 unless `centred`.
    """

    axes: tuple[int, ...]
    eps: float
    averaged: bool
    centred: bool
    _reads_inputs, _reads_output = False, True
    _looks_at_values = True

    def forward(self, x: Array) -> tuple[Array, ...]:
        return self._unscaled(x) or self.decompose(x)

    def _unscaled(self, x: Array) -> tuple[Array, ...] | None:
        """The results in few passes, unless squares overflow or underflow."""
        row_sum, count = Pooled._shared(self.axes).plain, self._count(x)
        if self.centred:
            mean = row_sum(x) / count
            out = x - along_runs(mean, x)
            variance = row_sum(out, out) / count
            if np.count_nonzero(is_far := mean * mean > variance):  # there the rounding of the mean would show
                rounding = np.where(is_far, row_sum(out) / count, 0)
                out -= rounding
                mean += rounding
                variance = row_sum(out, out) / count
            factor = variance + self.eps
        else:  # along a short axis, each statistic takes nearly as much memory as `x`
            out, factor = None, row_sum(x, x) / count + self.eps
            mean = variance = broadcast(np.zeros((), x.dtype), factor.shape)
        if not is_between(_LEAST_VARIANCE, factor, math.inf):
            return None
        np.reciprocal(np.sqrt(factor, factor), factor)
        return np.multiply(x if out is None else out, along_runs(factor, x), out), factor, mean, variance

    def decompose(self, x: Array) -> tuple[Array, ...]:
        scale = safe_scale(x, self.axes, at_least=math.sqrt(self.eps))
        x, row_sum, count = x * scale, Sum(self.axes, True), self._count(x)
        if not self.centred:
            factor = self._factor(row_sum(x * x) / count, scale)
            out, zeros = x * factor, np.broadcast_to(full_beside(factor, (), 0), factor.shape)
            factor *= scale
            return out, factor, zeros, zeros
        mean = row_sum(x) / count
        out = x - mean
        rounding = row_sum(out) / count
        out -= rounding
        mean += rounding
        variance = row_sum(out * out) / count
        factor = self._factor(variance, scale)
        out *= factor
        return out, factor * scale, detach(mean / scale), detach(variance / scale / scale)

    def _factor(self, variance: Array, scale: Array) -> Array:
        least = math.sqrt(self.eps) * scale  # all there is for a huge constant, where its square underflows
        return 1 / np.maximum(np.sqrt(variance + least * least), least)

    def _count(self, x: Spec) -> int:
        return math.prod(map(x.shape.__getitem__, self.axes)) if self.averaged else 1

    def backward(self, grads: tuple[Any, ...], out: tuple[Array, ...], x: Spec) -> Array:
        (grad, for_factor), (result, factor) = grads[:2], out[:2]
        row_sum, count = Pooled._shared(self.axes), self._count(x)
        grad = or_zeros(grad, result)
        radial = row_sum(grad, result) / count
        if for_factor is not None:  # only in higher derivatives
            radial = radial + drop_unused(for_factor, for_factor * factor) / count
        if type(grad) is np.ndarray and is_between(
            0, factor, math.inf
        ):  # all is finite, so the same can be done in place
            tangent = result * along_runs(-radial, result)
            tangent += grad
            if self.centred:
                tangent -= along_runs(row_sum(grad) / count, tangent)
            tangent *= along_runs(factor, tangent)
            return tangent
        tangent = grad - drop_unused(radial, radial * result)
        if self.centred:
            tangent -= row_sum(grad) / count
        return drop_unused(tangent, tangent * factor)

    def jvp(self, tangents: tuple[Array], out: tuple[Array, ...], x: Spec) -> tuple[Any, ...]:
        (tangent,), (result, factor) = tangents, out[:2]

        def of_factor() -> Array:
            radial = Pooled(self.axes)(tangent, result) / self._count(x)
            return drop_unused(radial, -radial * factor * factor)

        return self.backward((tangent, None), out, x), of_factor, None, None  # the Jacobian is symmetric

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        return Spec(x.shape, x.dtype), *[Sum(self.axes, True).infer(x)] * 3


class Rescale(Fused):
    """`x * weight + bias`. The two have one shape, which is that of `x` from `axis` on, for as many axes as it has."""

    axis: int

    def decompose(self, x: Array, weight: Array, bias: Array) -> Array:
        out = x * self._aligned(weight, x)
        out += self._aligned(bias, x)
        return out

    forward = decompose  # on arrays, it works in place

    def _aligned(self, each: Array, x: Spec) -> Array:
        later = x.ndim - self.axis - each.ndim
        return each.reshape(*each.shape, *[1] * later) if later else each

    def backward(self, grad: Array, out: None, x: Array, weight: Array, bias: Array) -> tuple[Any, ...]:
        row_sum = Pooled((*range(self.axis), *range(self.axis + weight.ndim, x.ndim)))
        return (
            lambda: drop_unused(grad, grad * self._aligned(weight, x)),
            lambda: row_sum(grad, x).reshape(weight.shape),
            lambda: row_sum(grad).reshape(weight.shape),
        )

    def infer(self, x: Spec, weight: Spec, bias: Spec) -> Spec:
        if not weight.shape == bias.shape == x.shape[self.axis : self.axis + weight.ndim]:
            raise ValueError(
                f"rescale: shapes {weight.shape} and {bias.shape} do not fit axis {self.axis} of {x.shape}"
            )
        return Spec(x.shape, x.dtype)


class BatchNorm(Fused):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with given vectors that run along axis 1."""

    eps: float

    def decompose(self, x: Array, *vectors: Array) -> Array:
        mean, variance, weight, bias = (along_channels(each, x) for each in vectors)
        out = x - mean
        out *= weight / sqrt(variance + self.eps)
        out += bias
        return out

    forward = decompose  # on arrays, it works in place

    def backward(self, grad: Array, out: None, x: Array, *vectors: Array) -> tuple[Any, ...]:
        mean, variance, weight, bias = vectors
        factor = 1 / sqrt(variance + self.eps)

        def summed(derivative: Array, *, centred: bool = False) -> Array:
            weights = [x - along_channels(mean, x)] if centred else []
            total = Pooled((0, *range(2, x.ndim)))(grad, *weights).reshape(bias.shape)
            return drop_unused(total, total * derivative)

        return (
            lambda: drop_unused(grad, grad * along_channels(weight * factor, x)),
            lambda: summed(-weight * factor),
            lambda: summed(-0.5 * weight * factor * factor * factor, centred=True),
            lambda: summed(factor, centred=True),
            lambda: summed(1),
        )

    def infer(self, x: Spec, *vectors: Spec) -> Spec:
        if any(each.shape != x.shape[1:2] for each in vectors):
            raise ValueError(f"batch_norm: shapes {[each.shape for each in vectors]} do not fit axis 1 of {x.shape}")
        return Spec(x.shape, x.dtype)


def along_channels(vector: Array, x: Spec) -> Array:
    """`vector` in a shape that broadcasts along axis 1 of `x`."""
    return vector.reshape(vector.shape[0], *[1] * (x.ndim - 2))
