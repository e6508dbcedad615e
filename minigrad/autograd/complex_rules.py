"""Backward rules on complex numbers.

As in PyTorch, the gradient of a real loss in `z` is `d/d(real) + 1j * d/d(imag)`, so a VJP multiplies by the conjugate
of the derivative. For a holomorphic op with real coefficients, that is its real rule at the conjugate of its inputs.
"""

from collections.abc import Sequence
from typing import Any

from ..core.dtypes import DType
from ..core.op import Array, OnComplex, Op
from ..ops.base.operands import cast
from ..ops.elementwise.arithmetic import conjugated, real


def lacks_rule(op: Op, inputs: Sequence[Array]) -> bool:
    """Whether a built-in op has no backward rule for these inputs. One that reads no values serves any type."""
    is_refused = op._on_complex is OnComplex.REFUSED and (op._reads_inputs or op._reads_output)
    return type(op).backward is Op.backward or (is_refused and inputs[0].dtype.kind == "c")


def complex_backward(op: Op, grad: Any, out: Any, inputs: Sequence[Array]) -> Any:
    """What the rule of a built-in op with complex inputs gives."""
    if op._on_complex is OnComplex.HOLOMORPHIC:
        if op._reads_output:
            out = tuple(map(conjugated, out)) if type(out) is tuple else conjugated(out)
        if op._reads_inputs:
            inputs = list(map(conjugated, inputs))
    elif lacks_rule(op, inputs):
        raise TypeError(f"{op._name} has no gradient for {inputs[0].dtype}; apply it to the real and imaginary parts")
    return op.backward(grad, out, *inputs)


def as_gradient_of(gradient: Array, dtype: DType) -> Array:
    """`gradient` in the type of its value. A real value cannot move along the imaginary axis."""
    return cast(real(gradient) if gradient.dtype.kind == "c" != dtype.kind else gradient, dtype)
