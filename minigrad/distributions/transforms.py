"""Transforms of random variables: functions that know their inverse and how they change volumes."""

import copy
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.op import Array, Shape
from ..core.sizes import same_shape
from ..nn.activations import softmax
from ..ops.base.axes import ShapeLike, as_shape, broadcast_shapes
from ..ops.base.operands import is_weak
from ..tensors.creation import arange, asarray, eye, zeros_like
from ..tensors.functions import concatenate, logaddexp, where
from ..tensors.tensor import Tensor
from . import constraints, sampling
from .constraints import Constraint, last_axes, refuse


class Transform:
    """The base of transforms. A subclass sets `domain`, `codomain` and `bijective`, and defines `_call`, `_inverse`
    and `log_abs_det_jacobian`.

    With `cache_size=1`, the inverse of the latest result is its input, exactly, even where the function saturates.
    """

    bijective: bool = False
    domain: Constraint
    codomain: Constraint
    _cache_size = 0
    _latest: tuple[Tensor, Tensor, Array] | None = None  # an input, its result, and what that held

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"{type(self).__name__}: cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size

    def __call__(self, x: Any) -> Tensor:
        y = self._call(x := asarray(x))
        # A cached inverse would hide the transform's own parameters from the gradient.
        if self._cache_size and not any(isinstance(each, Tensor) and each._has_history for each in vars(self).values()):
            self._latest = x.copy(), y, y._data
        return y

    def _inverted(self, y: Tensor) -> Tensor:
        if self._latest and self._latest[1] is y and self._latest[2] is y._data:
            return self._latest[0]
        return self._inverse(y)

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} defines no _call method")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """The logarithm of the factor by which volumes grow at each event of `x`, whose image is `y`."""
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian")

    @property
    def inv(self) -> "Transform":
        """The inverse transform."""
        return _Inverse(self)

    @property
    def sign(self) -> Any:
        """1 where a transform of numbers increases, and -1 where it decreases."""
        raise NotImplementedError(f"{type(self).__name__} is not known to be monotone")

    @property
    def event_dim(self) -> int:
        """The number of last axes that are transformed together, if it stays the same."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError(f"{type(self).__name__} changes the number of axes; use .domain or .codomain.event_dim")
        return self.domain.event_dim

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of the result for an input of `shape`."""
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape of the input for a result of `shape`."""
        return shape

    def with_cache(self, cache_size: int = 1) -> "Transform":
        """A copy with that `cache_size`."""
        twin = copy.copy(self)
        Transform.__init__(twin, cache_size)
        twin._latest = None
        return twin

    def _settings(self) -> list[Any]:
        return [x for name, x in vars(self).items() if name not in ("domain", "codomain", "_cache_size", "_latest")]

    def __eq__(self, other: object) -> bool:
        """Whether it is surely the same function: of one class, with equal numbers and the very same tensors."""
        if not isinstance(other, Transform) or type(self) is not type(other):
            return False
        ours, theirs = self._settings(), other._settings()
        return len(ours) == len(theirs) and all(
            a is b or not (hasattr(a, "shape") or hasattr(b, "shape") or a != b) for a, b in zip(ours, theirs)
        )

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _Inverse(Transform):
    def __init__(self, transform: Transform) -> None:
        self.transform, self.bijective = transform, transform.bijective
        self.domain, self.codomain = transform.codomain, transform.domain

    def _call(self, x: Tensor) -> Tensor:
        return self.transform._inverted(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.transform(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.transform.log_abs_det_jacobian(y, x)

    @property
    def inv(self) -> Transform:
        return self.transform

    @property
    def sign(self) -> Any:
        return self.transform.sign

    def forward_shape(self, shape: Shape) -> Shape:
        return self.transform.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.transform.forward_shape(shape)


class ComposeTransform(Transform):
    """The `parts`, one after another."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__()
        if odd := [part for part in parts if not isinstance(part, Transform)]:
            raise ValueError(f"a transform must be a Transform, not a {type(odd[0]).__name__}")
        self.parts = [part.with_cache(cache_size) if cache_size else part for part in parts]
        self.bijective = all(part.bijective for part in parts)
        before = after = 0  # the axes of an event
        for part in parts:
            lacking = max(part.domain.event_dim - after, 0)
            before, after = before + lacking, after + lacking + part.codomain.event_dim - part.domain.event_dim
        first, last = (parts[0].domain, parts[-1].codomain) if parts else (constraints.real, constraints.real)
        self.domain = constraints.independent(first, before - first.event_dim)
        self.codomain = constraints.independent(last, after - last.event_dim)

    def _call(self, x: Tensor) -> Tensor:
        return reduce(lambda x, part: part(x), self.parts, x)

    def _inverse(self, y: Tensor) -> Tensor:
        return reduce(lambda y, part: part.inv(y), reversed(self.parts), y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        total, rank = zeros_like(x).sum(last_axes(self.domain.event_dim)), self.domain.event_dim
        for position, part in enumerate(self.parts, 1):
            image, rank = y if position == len(self.parts) else part(x), rank - part.domain.event_dim
            total = total + part.log_abs_det_jacobian(x, image).sum(last_axes(rank))
            x, rank = image, rank + part.codomain.event_dim
        return total

    @property
    def sign(self) -> Any:
        return math.prod([part.sign for part in self.parts])

    def forward_shape(self, shape: Shape) -> Shape:
        return reduce(lambda shape, part: part.forward_shape(shape), self.parts, shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return reduce(lambda shape, part: part.inverse_shape(shape), reversed(self.parts), shape)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return ComposeTransform([part.with_cache(cache_size) for part in self.parts])


class IndependentTransform(ComposeTransform):
    """`base_transform`, with `reinterpreted_batch_ndims` more of the last axes as part of the event."""

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__([base_transform], cache_size)
        self.base_transform, self.reinterpreted_batch_ndims = self.parts[0], reinterpreted_batch_ndims
        self.domain = constraints.independent(self.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(self.codomain, reinterpreted_batch_ndims)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return IndependentTransform(self.base_transform.with_cache(cache_size), self.reinterpreted_batch_ndims)


class AffineTransform(Transform):
    """`loc + scale * x`. The last `event_dim` axes count as one event."""

    bijective = True

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale, self.rank = _number_or_tensor(loc), _number_or_tensor(scale), event_dim
        self.domain = self.codomain = constraints.independent(constraints.real, event_dim)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc  # type: ignore[no-any-return]

    def _inverse(self, y: Tensor) -> Tensor:
        scale = asarray(self.scale, dtypes.float64 if type(self.scale) is float else None)
        refuse("AffineTransform: a scale of {} has no inverse", scale == 0, scale)
        return (y - self.loc) / self.scale  # type: ignore[no-any-return]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return abs(zeros_like(y) + self.scale).log().sum(last_axes(self.rank))  # type: ignore[no-any-return]

    @property
    def sign(self) -> Any:
        return np.sign(self.scale)

    def forward_shape(self, shape: Shape) -> Shape:
        return broadcast_shapes("AffineTransform", shape, *[getattr(x, "shape", ()) for x in (self.loc, self.scale)])

    inverse_shape = forward_shape


def _number_or_tensor(x: Any) -> Any:
    return x if is_weak(x) else asarray(x)


class _Increasing(Transform):
    """A bijection of numbers that increases."""

    bijective, sign, domain = True, 1, constraints.real


class ExpTransform(_Increasing):
    """`exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class PowerTransform(Transform):
    """`x ** exponent`, of positive numbers."""

    bijective, domain, codomain = True, constraints.positive, constraints.positive

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.exponent = _number_or_tensor(exponent)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent  # type: ignore[no-any-return]

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)  # type: ignore[no-any-return]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return abs(y / x * self.exponent).log()  # type: ignore[no-any-return]

    @property
    def sign(self) -> Any:
        return np.sign(self.exponent)

    def forward_shape(self, shape: Shape) -> Shape:
        return broadcast_shapes("PowerTransform", shape, getattr(self.exponent, "shape", ()))

    inverse_shape = forward_shape


class SigmoidTransform(_Increasing):
    """`sigmoid(x)`, which is never rounded to 0 or 1."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return sampling.inside(y := x.sigmoid(), y.dtype, below_one=True)

    def _inverse(self, y: Tensor) -> Tensor:
        y = sampling.inside(y, dtypes.inexact(y.dtype), below_one=True)
        return y.log() - (-y).log1p()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -logaddexp(-x, 0) - logaddexp(x, 0)


class TanhTransform(_Increasing):
    """`tanh(x)`. It rounds to 1 from about 9 on in float32, so give it `cache_size=1` for the `log_prob` of samples."""

    codomain = constraints.interval(-1, 1)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return asarray(np.arctanh(y))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (math.log(2) - logaddexp(x, -x))


class SoftplusTransform(_Increasing):
    """`log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return logaddexp(x, 0)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -logaddexp(-x, 0)


class AbsTransform(Transform):
    """`abs(x)`. It is no bijection, so it gives samples but no density."""

    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return abs(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class SoftmaxTransform(Transform):
    """`softmax(x)` along the last axis. It is no bijection; `StickBreakingTransform` is."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return softmax(x, -1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(Transform):
    """From `n` numbers to `n + 1` probabilities: each takes a share of what is left. Zeros give equal parts."""

    bijective, domain, codomain = True, constraints.real_vector, constraints.simplex

    def _offsets(self, x: Tensor) -> Tensor:
        return arange(x.shape[-1], 0, -1, dtype=dtypes.inexact(x.dtype), device=x.device).log()

    def _logs(self, x: Tensor) -> Tensor:
        odds = x - self._offsets(x)
        nothing = zeros_like(odds, shape=(*x.shape[:-1], 1))
        return -concatenate([logaddexp(-odds, 0), nothing], -1) - concatenate([nothing, logaddexp(odds, 0)], -1).cumsum(
            -1
        )

    def _call(self, x: Tensor) -> Tensor:
        return self._logs(x).exp()

    def _inverse(self, y: Tensor) -> Tensor:
        parts, rests = y[..., :-1], y[..., :0:-1].cumsum(-1)[..., ::-1]
        return parts.log() - rests.log() + self._offsets(parts)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._logs(x).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)


class LowerCholeskyTransform(Transform):
    """The lower triangle of a matrix, with `exp` of its diagonal: a valid `scale_tril` from free parameters."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky

    def _with_diagonal(self, x: Tensor, diagonal: Tensor) -> Tensor:
        return where(eye(x.shape[-1], dtype=bool, device=x.device), diagonal[..., None], np.tril(x))

    def _call(self, x: Tensor) -> Tensor:
        return self._with_diagonal(x, x.diagonal(0, -2, -1).exp())

    def _inverse(self, y: Tensor) -> Tensor:
        return self._with_diagonal(y, y.diagonal(0, -2, -1).log())


class ReshapeTransform(Transform):
    """Gives events of `in_shape` the shape `out_shape`."""

    bijective = True

    def __init__(self, in_shape: ShapeLike, out_shape: ShapeLike, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = as_shape("ReshapeTransform", in_shape), as_shape("ReshapeTransform", out_shape)
        if math.prod(self.in_shape) != math.prod(self.out_shape):
            raise ValueError(f"ReshapeTransform: shapes {self.in_shape} and {self.out_shape} differ in size")
        self.domain = constraints.independent(constraints.real, len(self.in_shape))
        self.codomain = constraints.independent(constraints.real, len(self.out_shape))

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return zeros_like(x, shape=_batch_of(x.shape, self.in_shape))

    def forward_shape(self, shape: Shape) -> Shape:
        return (*_batch_of(shape, self.in_shape), *self.out_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*_batch_of(shape, self.out_shape), *self.in_shape)


def _batch_of(shape: Shape, event: Shape) -> Shape:
    if not same_shape(shape[(cut := max(len(shape) - len(event), 0)) :], event):
        raise ValueError(f"ReshapeTransform: shape {shape} does not end in {event}")
    return shape[:cut]
