"""The sets that parameters and samples must lie in."""

import math
from typing import Any

import numpy as np

from ..core.sizes import same_shape
from ..ops.arrays.shape import broadcast_to
from ..ops.elementwise.checks import Refuse
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor

__all__ = [
    "Constraint", "real", "real_vector", "positive", "nonnegative", "unit_interval", "interval", "boolean",
    "nonnegative_integer", "integer_interval", "simplex", "lower_cholesky", "positive_definite", "independent",
]  # fmt: skip


def refuse(message: str, wrong: Tensor, shown: Tensor) -> None:
    """Raise `ValueError` if any element is `wrong`, with that element of `shown` for the `{}`. It compiles."""
    Refuse(message)(wrong, shown if same_shape(shown.shape, wrong.shape) else broadcast_to(shown, wrong.shape))


class Constraint:
    """A set of numbers, or with an `event_dim` of 1 or 2, of vectors or matrices. Subclasses define `check`."""

    is_discrete = False
    event_dim = 0
    _words = ""

    def check(self, value: Tensor) -> Tensor:
        """Whether each event in `value` is in the set."""
        raise NotImplementedError(f"{type(self).__name__} defines no check method")

    def _require(self, subject: str, value: Tensor, *, finite: bool = False) -> None:
        """Raise unless all of `value` is in the set. `subject` names it."""
        wanted, is_inside = self._words or f"in {type(self).__name__}", self.check(value)
        if finite:
            wanted = "finite" if self is real else f"finite and {wanted}"
            is_finite = asarray(np.isfinite(value))
            is_inside = is_inside & (is_finite.all(last_axes(self.event_dim)) if self.event_dim else is_finite)
        if self.event_dim:
            refuse(f"{subject} must be {wanted}", ~is_inside, is_inside)
        else:
            refuse(f"{subject} must be {wanted}, not {{}}", ~is_inside, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__.lstrip('_')}({self._words})"


def last_axes(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


class _Real(Constraint):
    _words = "a number"

    def check(self, value: Tensor) -> Tensor:
        return value == value


class _Positive(Constraint):
    _words = "greater than 0"

    def check(self, value: Tensor) -> Tensor:
        return value > 0


class _Interval(Constraint):
    def __init__(self, lower_bound: Any, upper_bound: Any, is_discrete: bool) -> None:
        self.lower_bound, self.upper_bound, self.is_discrete = lower_bound, upper_bound, is_discrete
        self._words = "within its bounds"
        if {type(lower_bound), type(upper_bound)} <= {int, float}:
            self._words = f"from {lower_bound} {'on' if upper_bound == math.inf else f'to {upper_bound}'}"
        self._words = "a whole number " * is_discrete + self._words

    def check(self, value: Tensor) -> Tensor:
        is_inside: Tensor = (value >= self.lower_bound) & (value <= self.upper_bound)
        if self.is_discrete and value.dtype.kind not in "biu":
            return is_inside & (value - value.floor() == 0)
        return is_inside


def interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """The numbers from one bound to the other, with both."""
    return _Interval(lower_bound, upper_bound, False)


def integer_interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """The whole numbers from one bound to the other, with both."""
    return _Interval(lower_bound, upper_bound, True)


class _Simplex(Constraint):
    event_dim, _words = 1, "vectors of numbers from 0 to 1 that add up to 1"

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (abs(value.sum(-1) - 1) <= _slack(value))


def _slack(value: Tensor) -> float:
    """How far rounding may have taken a computed value out of its set."""
    return 0.02 if value.dtype.itemsize == 2 else 1e-4


class _LowerCholesky(Constraint):
    event_dim, _words = 2, "lower triangular, with a positive diagonal"

    def check(self, value: Tensor) -> Tensor:
        return asarray(np.tril(value) == value).all((-2, -1)) & (value.diagonal(0, -2, -1) > 0).all(-1)


class _Symmetric(Constraint):
    event_dim, _words = 2, "symmetric, with a positive diagonal"

    def check(self, value: Tensor) -> Tensor:
        roots = value.diagonal(0, -2, -1).sqrt()
        bound = roots[..., None] * roots[..., None, :] * _slack(value)
        return (abs(value - value.mT) <= bound).all((-2, -1)) & (roots > 0).all(-1)


class _PositiveDefinite(_Symmetric):
    _words = "symmetric and positive definite"

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) & asarray(np.linalg.eigvalsh(value.detach()) > 0).all(-1)


class _Independent(Constraint):
    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims
        self.is_discrete, self._words = base_constraint.is_discrete, base_constraint._words
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        return self.base_constraint.check(value).all(last_axes(self.reinterpreted_batch_ndims))

    def _require(self, subject: str, value: Tensor, *, finite: bool = False) -> None:
        self.base_constraint._require(subject, value, finite=finite)


def independent(base_constraint: Constraint, reinterpreted_batch_ndims: int) -> Constraint:
    """The set whose events have that many more axes, and all their parts in `base_constraint`."""
    return _Independent(base_constraint, reinterpreted_batch_ndims) if reinterpreted_batch_ndims else base_constraint


real: Constraint = _Real()
real_vector = independent(real, 1)
positive: Constraint = _Positive()
nonnegative = interval(0, math.inf)
unit_interval = interval(0, 1)
boolean = integer_interval(0, 1)
nonnegative_integer = integer_interval(0, math.inf)
simplex: Constraint = _Simplex()
lower_cholesky: Constraint = _LowerCholesky()
symmetric: Constraint = _Symmetric()
positive_definite: Constraint = _PositiveDefinite()

real.__doc__ = "All numbers but NaN."
real_vector.__doc__ = "The vectors without NaN."
positive.__doc__ = "The numbers above 0."
nonnegative.__doc__ = "The numbers from 0 on."
unit_interval.__doc__ = "The numbers from 0 to 1, with both."
boolean.__doc__ = "The numbers 0 and 1."
nonnegative_integer.__doc__ = "The whole numbers from 0 on."
simplex.__doc__ = "The vectors of probabilities that add up to 1."
lower_cholesky.__doc__ = "The lower triangular matrices with a positive diagonal."
positive_definite.__doc__ = "The symmetric, positive definite matrices."
