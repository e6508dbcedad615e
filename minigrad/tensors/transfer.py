"""Moving tensors to another device: when asked to, or to follow the other operands of an op."""

from collections.abc import Sequence
from typing import Any

from ..autograd.trace import TRACE
from ..core.devices import CPU, device_of, mixed, on_device, to_device
from ..core.op import Array, Op, Operand, Spec, Symbol
from ..ops.base.batching import Broadcasting
from ..ops.base.tangents import linear


class Transfer(Broadcasting, internal=True):
    source: str
    target: str
    _reads_inputs = False
    jvp = linear

    def __call__(self, *inputs: Array) -> Any:
        return inputs[0] if isinstance(inputs[0], Symbol) else super().__call__(*inputs)  # an `mg.Graph` has no devices

    def forward(self, x: Array) -> Array:
        return to_device(x, self.target)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return Transfer(self.target, self.source)(grad)

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)


def follows(x: Array) -> bool:
    """Whether a tensor moves to a GPU implicitly: a scalar on the host does, and under `jit` a wrapped NumPy array."""
    trace = TRACE.get()
    return x.device == CPU and (not x.ndim or bool(trace and trace.wraps_numpy_arrays() and not x._edge))


def on_one_device(op: Op, inputs: Sequence[Any], arrays: list[Array]) -> list[Any] | None:
    """The inputs of an op, with those that move implicitly transferred to its GPU; `None` if none need to."""
    device = device_of(next(filter(on_device, arrays)))
    strays = [x for x in inputs if (isinstance(x, Operand) or on_device(x)) and device_of(x) != device]
    if not strays or any(isinstance(array, Symbol) for array in arrays):
        return None
    for x in strays:
        if not (isinstance(x, Operand) and follows(x)):
            raise mixed(op._name, device, device_of(x))
    return [Transfer(CPU, device)(x) if any(x is stray for stray in strays) else x for x in inputs]
