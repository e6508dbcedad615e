"""`gradcheck` and `numeric_gradient`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import GradientError
from ..core.op import Op
from ..nn.module import Module
from .numerics.blame import blame, blame_sole_op
from .numerics.calls import Call
from .numerics.finite_differences import Line
from .numerics.frameworks import Minigrad
from .numerics.report import Report
from .numerics.search import check, why_uncheckable
from .numerics.subject import Subject

Function = Callable[..., Any]


def gradcheck(
    fn: Function,
    *inputs: Any,
    vjp: Function | None = None,
    order: int = 1,
    surrogate: Function | None = None,
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check the gradient of `fn` at `inputs` against finite differences. No step or tolerance is needed.

    `fn` is a function or module of minigrad, PyTorch or JAX, or a NumPy function whose backward pass is
    `vjp(grad, *inputs)`. Float arrays among the nested inputs are checked, and so are the parameters of a module
    and those that a minigrad function uses. Derivatives up to `order` are checked. With `surrogate`, the gradient
    should be that function's instead. Anything but a pass raises `GradientError`, unless `raises=False`.

    >>> mg.gradcheck(mg.tanh, mg.tensor([0.5, -1.0])).verdict
    'pass'
    >>> report = mg.gradcheck(np.square, np.array([3.0]), vjp=lambda grad, x: grad * x, raises=False)
    >>> report.verdict, report.analytic, round(report.numeric, 6)
    ('fail', 3.0, 6.0)
    """
    if not isinstance(order, int | np.integer) or order < 1:
        raise ValueError(f"gradcheck: order must be a positive integer, not {order!r}")
    if isinstance(fn, type) and issubclass(fn, Op | Module):
        raise TypeError(f"gradcheck needs an instance, such as {fn.__name__}(), not the class")
    if vjp and order > 1:
        raise ValueError("gradcheck: a `vjp` has no derivative of its own; check it as a function, with its own `vjp`")
    with np.errstate(all="ignore"):
        subject = Call(fn, inputs, vjp).with_parameters().subject(surrogate)
        report = _up_to(order, subject, seed)
        if report.verdict == "fail" and isinstance(subject.framework, Minigrad):
            if surrogate is None:
                report = blame(subject, report, lambda op: _up_to(order, op, seed))
            else:
                report = blame_sole_op(subject, report)
    if raises and not report:
        raise GradientError(report)
    return report


def _up_to(order: int, subject: Subject, seed: int) -> Report:
    rng = np.random.default_rng([seed, 0x67726164])  # not the stream that made the inputs, if their seed is the same
    report = check(subject, rng)
    for level in range(2, order + 1):
        if not report or not subject.outputs.values.size:
            break
        subject = subject.derivative(rng)
        higher = check(subject, rng)
        if not higher:
            note = f"in the derivative of order {level}, where the outputs are the gradients of order {level - 1}: "
            return replace(higher, message=note + higher.message)
        report = max(report, higher, key=lambda each: each.resolution)
    return report


def numeric_gradient(fn: Function, *inputs: Any) -> tuple[NDArray[Any], ...]:
    """The finite-difference gradient of the scalar function `fn`: an array for each float array in `inputs`.

    Each element gets the step that suits it, at the cost of a hundred calls or more. `fn` is given what it was passed:
    NumPy arrays or any framework's tensors.

    >>> mg.numeric_gradient(lambda x: (x**3).sum(), np.array([1.0, 2.0]))[0].round(6)
    array([ 3., 12.])
    """
    with np.errstate(all="ignore"):
        subject = Call(fn, inputs, plain=True).subject()
        if subject.outputs.values.size != 1:
            shapes = [array.shape for array in subject.outputs.arrays]
            raise ValueError(f"numeric_gradient needs a function that returns one float, not shapes {shapes}")
        if reason := why_uncheckable(subject):
            raise ValueError(f"numeric_gradient: {reason}")
        scales = np.transpose(subject.scales(subject.x))
        return tuple(subject.inputs.split(np.array([_partial(subject, *each) for each in enumerate(scales)])))


def _partial(subject: Subject, element: int, scales: NDArray[Any]) -> float:
    """One partial derivative. While the error is large a longer step is tried, and kept if the two agree."""
    best, least = math.nan, math.inf
    for scale in np.unique(scales[scales > 0]):
        line = Line(subject, subject.x, scale * (np.arange(subject.x.size) == element))
        derivative, error = np.array(line.measure_through_stairs(np.ones(1))) / scale
        if error < least and not abs(derivative - best) > error + least:
            best, least = derivative, error
        if least < math.sqrt(subject.inputs.eps[element]) * abs(best):
            break
    return best
