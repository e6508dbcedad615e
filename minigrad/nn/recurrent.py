"""Recurrent layers, and their cells."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..core import dtypes
from ..core.dtypes import DType, DTypeLike
from ..core.errors import warn
from ..core.sizes import lenient, same_shape
from ..ops.arrays.shape import concatenate, swapaxes
from ..ops.base.axes import as_integer
from ..ops.base.operands import cast, stack
from ..ops.linalg.product import as_rows, linear
from ..ops.neural.loop import Loop
from ..ops.neural.recurrent import Elman, Gru, Lstm
from ..tensors.autocast import in_low_precision
from ..tensors.creation import asarray, zeros_like
from ..tensors.tensor import Tensor, independent
from .dropout import check_probability, dropout
from .layer_helpers import add_parameters, init_uniform, non_defaults
from .module import Module, Parameter
from .utils.rnn import PackedSequence


class _Recurrent(Module):
    """What layers and cells share: sets of weights that differ by a suffix, and the checks of inputs and states."""

    _kind: ClassVar[type[Loop]]
    _shown: ClassVar[Mapping[str, object]]  # the settings that `repr` shows unless they have these values
    nonlinearity = "tanh"
    proj_size = 0

    if TYPE_CHECKING:

        def __getattr__(self, weight: str) -> Parameter: ...

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        if self.nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"{type(self).__name__}: nonlinearity must be 'tanh' or 'relu', not {self.nonlinearity!r}")
        self.input_size = self._count("input_size", input_size)
        self.hidden_size = self._count("hidden_size", hidden_size)
        self.bias = bias

    def _count(self, name: str, value: int, least: int = 1) -> int:
        if (count := as_integer(type(self).__name__, name, value)) < least:
            raise ValueError(f"{type(self).__name__}: {name} must be at least {least}, not {count}")
        return count

    def _add_weights(self, suffix: str, features: int, device: str | None, dtype: DTypeLike) -> None:
        rows = {Elman: 1, Gru: 3, Lstm: 4}[self._kind] * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, features),
            "weight_hh": (rows, self.proj_size or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        add_parameters(self, device, dtype, **{name + suffix: shape for name, shape in shapes.items()})

    def reset_parameters(self) -> None:
        """Draw all weights and biases uniformly within `1 / sqrt(hidden_size)` of zero."""
        init_uniform(self.hidden_size, self.parameters())

    def _checked(self, input: Any, *layouts: tuple[str, ...]) -> Tensor:
        x = asarray(input)
        if x.ndim - 1 not in map(len, layouts) or lenient(x.shape[-1] != self.input_size):
            expected = " or ".join(f"({', '.join([*axes, str(self.input_size)])})" for axes in layouts)
            raise ValueError(f"{type(self).__name__}: the input must have shape {expected}, not {x.shape}")
        if not dtypes.is_float(x.dtype):
            raise TypeError(f"{type(self).__name__}: the input must hold floats, not {x.dtype}; embed or convert it")
        return x

    def _first_states(self, hx: Any, leading: tuple[int, ...], like: Tensor, dtype: DType) -> list[Tensor]:
        sizes = {"h": self.proj_size or self.hidden_size} | ({"c": self.hidden_size} if self._kind is Lstm else {})
        if hx is None:
            return [zeros_like(like, dtype, shape=(*leading, size)) for size in sizes.values()]
        if self._kind is Lstm and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"{type(self).__name__}: hx must be a pair (h, c), not this {type(hx).__name__}")
        states = [asarray(state) for state in (hx if self._kind is Lstm else [hx])]
        for state, (name, size) in zip(states, sizes.items()):
            if not same_shape(state.shape, (*leading, size)):
                raise ValueError(
                    f"{type(self).__name__}: for an input of shape {like.shape}, the state {name} must have shape "
                    f"{(*leading, size)}, not {state.shape}"
                )
        return [cast(state, dtype) for state in states]

    def _loop(self, reverse: bool) -> Loop:
        return Elman(reverse, self.nonlinearity == "relu") if self._kind is Elman else self._kind(reverse)

    def _operands(self, x: Tensor, suffix: str) -> list[Tensor]:
        """The operands of a time step other than its states, in the type of `x`."""

        def weight(name: str) -> Any:
            return cast(getattr(self, name + suffix), x.dtype)

        bias, fixed = weight("bias_ih") if self.bias else None, [weight("weight_hh")]
        if self._kind is Gru:  # its reset gate acts on the second bias, so the two cannot be added
            fixed.append(weight("bias_hh") if self.bias else zeros_like(x, shape=fixed[0].shape[:1]))
        elif self.bias:
            bias = bias + weight("bias_hh")
        if self.proj_size:
            fixed.append(weight("weight_hr"))
        return [cast(linear(x, weight("weight_ih"), bias), x.dtype), *fixed]

    def _as_hx(self, states: Sequence[Tensor], dtype: DType) -> Any:
        results = tuple([independent(cast(state, dtype)) for state in states])
        return results if self._kind is Lstm else results[0]

    def extra_repr(self) -> str:
        return ", ".join([str(self.input_size), str(self.hidden_size), *non_defaults(self, **self._shown)])


class _Layers(_Recurrent):
    """A stack of recurrent layers over a sequence, unidirectional or bidirectional."""

    _shown: ClassVar = {
        "proj_size": 0,
        "num_layers": 1,
        "bias": True,
        "batch_first": False,
        "dropout": 0,
        "bidirectional": False,
    }

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self.num_layers, name = self._count("num_layers", num_layers), type(self).__name__
        if check_probability(name, dropout) and num_layers == 1:
            warn(f"{name}: dropout acts between layers, so with num_layers=1 it does nothing")
        if self.proj_size >= hidden_size:
            raise ValueError(f"{name}: proj_size={self.proj_size} must be less than hidden_size={hidden_size}")
        self.batch_first, self.dropout, self.bidirectional = batch_first, float(dropout), bidirectional
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            features = len(suffixes) * (self.proj_size or hidden_size) if layer else input_size
            for suffix in suffixes:
                self._add_weights(suffix, features, device, dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def flatten_parameters(self) -> None:
        """A no-op: there is no cuDNN layout of the weights to restore."""

    @in_low_precision
    def forward(self, input: Any, hx: Any = None) -> tuple[Tensor, Any]:
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        x = self._checked(input, ("batch", "time") if self.batch_first else ("time", "batch"), ("time",))
        is_batched, dtype = x.ndim == 3, dtypes.common(x.dtype, self.weight_hh_l0.dtype)
        steps = x[:, None] if not is_batched else swapaxes(x, 0, 1) if self.batch_first else x
        if not lenient(steps.shape[0]):
            raise ValueError(f"{type(self).__name__}: an input of shape {x.shape} has no time steps")
        leading = self.num_layers * len(self._suffixes(0)), *steps.shape[1 : 1 + is_batched]
        first = self._first_states(hx, leading, x, dtypes.widened(dtype))
        first = first if is_batched else [state[:, None] for state in first]
        out, last = self._run(_run_padded, cast(steps, first[0].dtype), first)
        if not is_batched:
            out, last = out[:, 0], [state[:, 0] for state in last]
        elif self.batch_first:
            out = swapaxes(out, 0, 1)
        return independent(cast(out, dtype)), self._as_hx(last, dtype)

    def _forward_packed(self, packed: PackedSequence, hx: Any) -> tuple[Any, Any]:
        x, sizes = self._checked(packed.data, ("items",)), np.asarray(packed.batch_sizes).tolist()
        if not sizes or sum(sizes) != len(x) or sizes != sorted(sizes, reverse=True):
            raise ValueError(f"{type(self).__name__}: batch_sizes {sizes} must descend, and add up to {len(x)} items")
        dtype, order = dtypes.common(x.dtype, self.weight_hh_l0.dtype), packed.sorted_indices
        first = self._first_states(hx, (self.num_layers * len(self._suffixes(0)), sizes[0]), x, dtypes.widened(dtype))
        first = first if order is None else [state[:, order] for state in first]
        out, last = self._run(partial(_run_packed, sizes), cast(x, first[0].dtype), first)
        last = last if order is None else [state[:, np.argsort(np.asarray(order))] for state in last]
        return packed._replace(data=cast(out, dtype)), self._as_hx(last, dtype)

    def _run(self, through: Callable[..., Any], x: Tensor, first: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The top layer's `h` at each step, and the last states of all loops, which `through` runs."""
        last: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = dropout(x, self.dropout, self.training)
            outputs = []
            for suffix in self._suffixes(layer):
                loop, states = self._loop(suffix.endswith("reverse")), [state[len(last)] for state in first]
                out, states = through(loop, states, *self._operands(x, suffix))
                outputs.append(out)
                last.append(states)
            x = concatenate(outputs, -1) if self.bidirectional else outputs[0]
        return x, [stack(states) for states in zip(*last)]


def _run_padded(loop: Loop, states: list[Tensor], *operands: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Run `loop` on a batch with time as axis 0. Gives `h` at each time step, and the last states."""
    results = loop(*states, *operands)
    return results[0], [loop.last(result) for result in results[: len(states)]]


def _run_packed(
    batch_sizes: Sequence[int], loop: Loop, states: list[Tensor], x: Tensor, *fixed: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Run `loop` on a packed batch, once for each run of time steps with one batch size."""
    stretches, outputs, start, direction = [], [], 0, -1 if loop.reverse else 1
    for batch, run in groupby(batch_sizes):
        steps = len(list(run))
        stretches.append(x[start : (start := start + steps * batch)].reshape(steps, batch, x.shape[1]))
    for stretch in stretches[::direction]:
        batch = stretch.shape[1]
        out, new = _run_padded(loop, [state[:batch] for state in states], stretch, *fixed)
        states = [concatenate([head, state[batch:]]) for head, state in zip(new, states)]
        outputs.append(as_rows(out))
    return concatenate(outputs[::direction]), states


class RNN(_Layers):
    """Layers of `h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`, or with `nonlinearity="relu"`.

    `output, h = rnn(input, h)`. The input is `(time, batch, input_size)`, or with `batch_first` the first two
    exchanged. The state is `(num_layers * directions, batch, hidden_size)`, zeros by default. Both may lack the batch.
    A `PackedSequence` gives another, and the state at each sequence's own end.
    """

    _kind = Elman

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device, dtype)


class GRU(_Layers):
    """Layers of gated recurrent units, called like `RNN`. The weights' rows are the reset, update and new gates."""

    _kind = Gru


class LSTM(_Layers):
    """Layers of long short-term memory, called like `RNN` but with a pair of states, `(h, c)`.

    The weights' rows are the input, forget, cell and output gates. With `proj_size`, `h` is projected to that size.

    >>> output, (h, c) = nn.LSTM(3, 8, num_layers=2, bidirectional=True)(mg.ones((5, 1, 3)))
    >>> output.shape, h.shape
    ((5, 1, 16), (4, 1, 8))
    """

    _kind = Lstm

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.proj_size = self._count("proj_size", proj_size, least=0)
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device, dtype)


class _Cell(_Recurrent):
    """One time step of a recurrent layer."""

    _shown: ClassVar = {"bias": True, "nonlinearity": "tanh"}

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: str | None = None, dtype: DTypeLike = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        if not bias:
            add_parameters(self, device, dtype, bias_ih=None, bias_hh=None)
        self.reset_parameters()

    @in_low_precision
    def forward(self, input: Any, hx: Any = None) -> Any:
        x = self._checked(input, ("batch",), ())
        dtype = dtypes.common(x.dtype, self.weight_hh.dtype)
        states = self._first_states(hx, x.shape[:-1], x, dtypes.widened(dtype))
        *states, rows = [each if x.ndim == 2 else each[None] for each in (*states, cast(x, states[0].dtype))]
        new = self._loop(False).step(*states, *self._operands(rows, ""))[: len(states)]
        return self._as_hx(new if x.ndim == 2 else [state[0] for state in new], dtype)


class RNNCell(_Cell):
    """One step of `RNN`: `h = cell(input, h)`, for `(batch, input_size)` and `(batch, hidden_size)`."""

    _kind = Elman

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    """One step of `GRU`: `h = cell(input, h)`."""

    _kind = Gru


class LSTMCell(_Cell):
    """One step of `LSTM`: `h, c = cell(input, (h, c))`."""

    _kind = Lstm
