"""The base classes of distributions: shapes, parameters and their validation."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from ..autograd.modes import no_grad
from ..core import dtypes
from ..core.devices import CPU, device_of
from ..core.op import Array, Shape
from ..core.sizes import same_shape
from ..ops.arrays.shape import broadcast_to
from ..ops.base.axes import ShapeLike, as_shape, broadcast_shapes, broadcasts_to
from ..ops.base.operands import cast, result_type, weak_or_operands
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor
from . import constraints
from .constraints import Constraint


class Distribution:
    """A batch of distributions, each of events of one shape. A sample has the sample's, batch's and event's axes.

    Unless `validate_args` is false, a parameter or a value outside its set raises `ValueError`.
    """

    has_rsample: bool = False
    has_enumerate_support = False
    arg_constraints: ClassVar[Mapping[str, Constraint]] = {}
    _validate_args = True
    _may_be_infinite: ClassVar[tuple[str, ...] | None] = None  # the parameters that may be; all, of a user's class

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self._batch_shape, self._event_shape = tuple(batch_shape), tuple(event_shape)
        self._validate_args = self._validate_args if validate_args is None else validate_args
        for name, constraint in self.arg_constraints.items() if self._validate_args else ():
            if (value := vars(self).get(name)) is not None:
                finite = self._may_be_infinite is not None and name not in self._may_be_infinite
                constraint._require(f"{type(self).__name__}: {name}", asarray(value), finite=finite)

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Set `validate_args` for the distributions that are made, or compiled, from now on."""
        Distribution._validate_args = bool(value)

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw from one of them."""
        return self._event_shape

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    @property
    def support(self) -> Constraint | None:
        """The set that samples lie in, if it is known."""
        return None

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The most likely value; NaN where there is none."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation of each element."""
        return self.variance.sqrt()

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Draws without a gradient, of shape `sample_shape + batch_shape + event_shape`."""
        with no_grad():
            return self.rsample(sample_shape).detach()

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Reparameterized draws, through which gradients reach the parameters."""
        raise self._lacks("reparameterized samples; use sample(), and take the gradient of log_prob")

    def log_prob(self, value: Any) -> Tensor:
        """The logarithm of the density, or of the probability, of each event in `value`."""
        raise self._lacks("log_prob")

    def cdf(self, value: Any) -> Tensor:
        """The probability of a draw up to `value`."""
        raise self._lacks("cdf")

    def icdf(self, value: Any) -> Tensor:
        """The inverse of `cdf`: the quantile at the probability `value`."""
        raise self._lacks("icdf")

    def entropy(self) -> Tensor:
        """The entropy of each distribution in the batch, in nats."""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """`exp(entropy())`."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All possible values, along a first axis. Unless `expand`, the axes of the batch have size 1."""
        raise self._lacks("finite support")

    def expand(self, batch_shape: ShapeLike) -> Self:
        """These distributions, broadcast to a larger batch."""
        raise self._lacks("expand method")

    def _expanded(self, batch_shape: ShapeLike) -> Self:
        """A copy that has the larger batch shape, and the attributes as they were."""
        shape = as_shape("expand", batch_shape)
        if not broadcasts_to(self.batch_shape, shape):
            raise ValueError(f"expand: a batch of shape {self.batch_shape} does not broadcast to {shape}")
        twin = copy.copy(self)
        twin._batch_shape = shape
        return twin

    def _extended_shape(self, sample_shape: ShapeLike = ()) -> Shape:
        return (*as_shape("sample", sample_shape), *self._batch_shape, *self._event_shape)

    def _operand(self, value: Any) -> Tensor:
        return asarray(value)

    def _value(self, value: Any) -> Tensor:
        """`value` as a tensor of events. Its shape is always checked."""
        x = self._operand(value)
        (self._validate_sample if self._validate_args else self._check_shape)(x)
        return x

    def _validate_sample(self, value: Tensor) -> None:
        self._check_shape(value)
        if (support := self.support) is not None:
            support._require(f"{type(self).__name__}: a value", value)

    def _check_shape(self, value: Tensor) -> None:
        name, cut = type(self).__name__, value.ndim - len(self._event_shape)
        if cut < 0 or not same_shape(value.shape[cut:], self._event_shape):
            raise ValueError(f"{name}: a value of shape {value.shape} must end in the event shape {self._event_shape}")
        broadcast_shapes(f"{name}, a value and the batch", value.shape[:cut], self._batch_shape)

    def __repr__(self) -> str:
        shown = [
            f"{name}: {value.item() if value.size == 1 else value.shape}"
            for name in self.arg_constraints
            if isinstance(value := vars(self).get(name), Tensor)
        ]
        shown += [repr(each) for each in vars(self).values() if isinstance(each, Distribution)]
        return f"{type(self).__name__}({', '.join(shown)})"


class Broadcast:
    """A parameter. It is converted and broadcast on each use, so that it follows an optimizer's steps."""

    def __init__(self, event_dim: int = 0) -> None:
        self.event_dim = event_dim

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: "Parametric | None", kind: type | None = None) -> Tensor:
        if owner is None:
            return self  # type: ignore[return-value]
        return owner._broadcast(vars(owner)[self.name], self.event_dim)

    def __set__(self, owner: "Parametric", value: Tensor) -> None:
        vars(owner)[self.name] = value


class Parametric(Distribution):
    """A distribution that its parameters define, in their common float type and on their device."""

    has_rsample = True
    _may_be_infinite: ClassVar[tuple[str, ...]] = ()

    def _hold(self, **given: Any) -> Shape:
        """`_keep`, which gives the shape that the parameters broadcast to."""
        return broadcast_shapes(type(self).__name__, *[x.shape for x in self._keep(**given)])

    def _keep(self, **given: Any) -> list[Tensor]:
        """Keep the parameters, as tensors."""
        self._dtype = dtypes.inexact(result_type(*weak_or_operands(given.values())))
        if not dtypes.is_float(self._dtype):
            raise TypeError(f"{type(self).__name__} takes real parameters, not {self._dtype}")
        self._device = next((each for each in map(device_of, given.values()) if each != CPU), CPU)
        held = {name: x if isinstance(x, Tensor) else self._tensor(x) for name, x in given.items()}
        vars(self).update(held)
        return list(held.values())

    def _tensor(self, data: Any) -> Tensor:
        return asarray(data, self._dtype, device=self._device)

    def _broadcast(self, x: Tensor, event_dim: int = 0) -> Tensor:
        shape, x = (*self._batch_shape, *self._event_shape * event_dim), cast(x, self._dtype)
        return x if same_shape(x.shape, shape) else asarray(broadcast_to(x, shape))

    def _operand(self, value: Any) -> Tensor:
        """An array keeps its type. Python's numbers take that of the parameters."""
        is_typed = hasattr(value, "dtype") and value.dtype != dtypes.bool_
        return asarray(value, device=self._device) if is_typed else self._tensor(value)

    def _probability(self, value: Any) -> Tensor:
        x = self._operand(value)
        if self._validate_args:
            constraints.unit_interval._require(f"{type(self).__name__}: the probability for icdf", x)
        return x

    def _rounded(self, result: Array, *values: Tensor) -> Tensor:
        """What was computed in float64, in the type of the parameters and these values."""
        return asarray(result, dtypes.common(self._dtype, values[0].dtype) if values else self._dtype)

    def expand(self, batch_shape: ShapeLike) -> Self:
        return self._expanded(batch_shape)
