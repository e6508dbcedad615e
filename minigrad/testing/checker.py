"""`gradcheck` and `numeric_gradient`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import GradientError
from ..core.op import Op
from ..core.safeguards import WritesArgument
from .blame import blame, blame_sole_op
from .calls.call import Call
from .calls.flat import Budget, Function
from .calls.projection import Project
from .frameworks.base import Use
from .numerics.finite_differences import Line
from .numerics.report import Report
from .numerics.subject import OutOfEvaluations, Subject
from .numerics.verdict import verdict, why_uncheckable


def gradcheck(
    fn: Function,
    *inputs: Any,
    vjp: Function | None = None,
    order: int = 1,
    surrogate: Function | None = None,
    seed: int = 0,
    raises: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    project: Project = None,
    noise: float = 0.0,
    max_evaluations: int | None = None,
) -> Report:
    """Check the gradient of `fn(*inputs, **kwargs)` against finite differences. No step or tolerance is needed.

    `fn` is a function or module of minigrad, PyTorch or JAX, or a NumPy function whose backward pass is
    `vjp(grad, *inputs)`. Float arrays among the nested inputs are checked, and so are the parameters that it uses; or
    only what `wrt` names. Derivatives up to `order` are checked. With `surrogate`, the gradient should be that
    function's instead. `project` keeps an input on its manifold, `noise` is the relative accuracy of a solver, and
    `max_evaluations` bounds the calls of `fn`. Anything but a pass raises `GradientError`, unless `raises=False`.

    >>> mg.gradcheck(mg.tanh, mg.tensor([0.5, -1.0])).verdict
    'pass'
    >>> report = mg.gradcheck(np.square, np.array([3.0]), vjp=lambda grad, x: grad * x, raises=False)
    >>> report.verdict, report.analytic, round(report.numeric, 6)
    ('fail', 3.0, 6.0)
    """
    for name, count in {"order": order, "max_evaluations": 1 if max_evaluations is None else max_evaluations}.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"gradcheck: {name} must be a positive integer, not {count!r}")
    if not 0 <= (noise := noise or 0.0) < 1:
        raise ValueError(f"gradcheck: noise is a relative accuracy, from 0 to below 1, not {noise!r}")
    if isinstance(fn, type) and (issubclass(fn, Op) or hasattr(fn, "named_parameters")):
        raise TypeError(f"gradcheck needs an instance, such as {fn.__name__}(), not the class")
    if isinstance(fn, type) and hasattr(fn, "apply"):
        raise TypeError(f"gradcheck needs {fn.__name__}.apply, not the class")
    if vjp and order > 1:
        raise ValueError("gradcheck: a `vjp` has no derivative of its own; check it as a function, with its own `vjp`")
    budget = Budget(max_evaluations)
    with np.errstate(all="ignore"), Call(fn, inputs, vjp, kwargs=kwargs, wrt=wrt, budget=budget) as call:
        subject, report = _examine(call, order, seed, surrogate=surrogate, project=project, noise=noise)
        if subject and report.verdict == "fail":
            alone = partial(check_use, order=order, seed=seed, noise=noise, budget=budget)
            report = blame_sole_op(subject, report) if surrogate else blame(subject, report, alone)
    if raises and not report:
        raise GradientError(report)
    return report


def check_use(use: Use, *, order: int = 1, seed: int = 0, noise: float = 0.0, budget: Budget | None = None) -> Report:
    """The report on one op alone, for the inputs and outputs that gradients went through."""
    try:
        with np.errstate(all="ignore"), Call(use.function, use.inputs, wrt=use.needed, budget=budget) as call:
            return _examine(call, order, seed, use.reached, noise=noise)[1]
    except Exception as error:
        return Report("inconclusive", f"it cannot be called alone: {type(error).__name__}: {error}")


def _examine(
    call: Call, order: int, seed: int, outputs: Collection[int] = (), **how: Any
) -> tuple[Subject | None, Report]:
    """The verdict on a call, with an account of what it covers."""
    try:
        coverage = call.explore(outputs).coverage
        if not (coverage.variables or coverage.doubts):
            raise TypeError("there is nothing to differentiate: no input is a float, and no parameter is used")
        subject = call.subject(**how) if coverage.variables else None
        report = verdict(subject, order, seed) if subject else Report("pass", "")
        while report.verdict == "inconclusive" and coverage.can_spare(report.input):
            coverage.skip(str(report.input), f"it requires no gradient, and {report.message}")
            report = verdict(subject := call.subject(**how), order, seed)
    except WritesArgument as error:
        return None, Report("fail", str(error), op=error.args[0])
    except OutOfEvaluations:
        return None, Report("inconclusive", "max_evaluations ran out before anything was measured")
    if report and coverage.doubts:
        message = f"nothing wrong was found, but {', '.join(coverage.doubts)} could not be checked"
        report = Report("inconclusive", message, report.resolution, skipped=report.skipped)
    checked = tuple([each.name for each in coverage.variables if each.name not in report.skipped])
    return subject, replace(report, checked=checked, skipped=coverage.skipped | report.skipped)


def numeric_gradient(fn: Function, *inputs: Any) -> tuple[NDArray[Any], ...]:
    """The finite-difference gradient of the scalar function `fn`: an array for each float array in `inputs`.

    Each element gets the step that suits it, at the cost of a hundred calls or more. `fn` is given what it was passed:
    NumPy arrays or any framework's tensors.

    >>> mg.numeric_gradient(lambda x: (x**3).sum(), np.array([1.0, 2.0]))[0].round(6)
    array([ 3., 12.])
    """
    with np.errstate(all="ignore"), Call(fn, inputs, plain=True) as call:
        if not call.explore().coverage.variables:
            raise TypeError("there is nothing to differentiate: no input is a float")
        subject = call.subject()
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
