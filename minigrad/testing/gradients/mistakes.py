"""Guessing the mistake behind a wrong gradient, from the pattern of its numbers."""

import numpy as np

from .slopes import Line, Pull
from .subject import Vector, norm

_SMALL, _SAMPLE = 36, 8  # a small input is measured whole, a larger one at a sample of its elements


def likely_mistake(line: Line, pull: Pull, element: int, noise: float) -> str | None:
    """A sentence about the input that holds `element`, the one that moves along `line`."""
    return _misuse_of_grad(line, pull) or _pattern(line, pull, element, noise)


def _misuse_of_grad(line: Line, pull: Pull) -> str | None:
    moving = line.direction != 0
    gradient, other = pull.gradient[moving], line.subject.backward(line.x, pull.cotangent / -256)[moving]
    if gradient.any() and np.array_equal(gradient, other):
        return "Backward ignores the gradient that it is given: multiply by `grad`."
    if norm(gradient + 256 * other) > 0.1 * norm(gradient) + 8 * norm(pull.noise[moving]):
        return "Backward is not linear in the gradient that it is given: does it clip or mask `grad`?"
    return None


def _pattern(line: Line, pull: Pull, element: int, noise: float) -> str | None:
    subject, x, u = line.subject, line.x, pull.cotangent
    at, _ = subject.inputs.find(element)
    part, shape, scales = subject.inputs.parts[at], subject.inputs.arrays[at].shape, subject.scales(x)[1]
    size = part.stop - part.start
    chosen = np.union1d(
        np.linspace(part.start, part.stop - 1, size if size <= _SMALL else _SAMPLE).astype(int), [element]
    )
    numeric, errors, terms = np.zeros(len(chosen)), np.zeros(len(chosen)), []
    for place, each in enumerate(chosen):
        axis = Line(subject, x, scales * (np.arange(x.size) == each))
        slope, error, step = axis.measure(u, noise)
        numeric[place], errors[place] = slope / scales[each], error / scales[each]
        terms.append(axis.quotients(step) / scales[each])
    analytic, jacobian = pull.gradient[chosen], np.transpose(terms)
    errors += 4 * subject.inputs.eps[element] * abs(numeric) + 1e-5 * abs(numeric).max()
    wrong = abs(analytic - numeric) > errors

    def matches(guess: Vector, found: Vector = analytic) -> bool:
        return bool(np.all(abs(found - guess) <= errors + errors.mean()))

    if not wrong.any():
        return None
    if not pull.gradient[part].any():
        return "The whole gradient of this input is zero. For a gradient that is meant to differ, pass `surrogate=`."
    if not numeric[wrong].any():
        return (
            "The function is flat here: a mask is missing, or this is a straight-through rule and needs `surrogate=`."
        )
    factor = float(analytic @ (numeric / norm(numeric)) / norm(numeric))
    if np.count_nonzero(numeric) > min(1, size - 1) and matches(numeric, analytic / factor):
        return _factor(factor, u.size / size)
    if len(shape) > 1 and shape[-1] == shape[-2]:
        transposed = pull.gradient[part].reshape(shape).swapaxes(-1, -2).ravel()
        if matches(numeric, transposed[chosen - part.start]):
            return "The gradient is transposed."
    if u.size == size:
        along_u = np.zeros_like(x)
        along_u[part] = u * scales[part].mean() / abs(u).max()
        pushed = Line(subject, x, along_u)
        if matches(
            pushed.quotients(pushed.measure(u, noise)[2])[chosen - part.start] * abs(u).max() / scales[part].mean()
        ):
            return "Backward applies the Jacobian, not its transpose: a transpose or an inverse permutation is missing."
    if len(chosen) == size and matches(np.sort(numeric), np.sort(analytic)):
        return "The values are right but in the wrong places."
    is_one_term = (abs(jacobian * u[:, None] - analytic) <= errors) & (jacobian != 0)
    if is_one_term.any(axis=0)[wrong].all():
        return "A sum is missing: this element reaches several outputs, and its gradient has the term of only one."
    return (
        f"Of {len(chosen)} elements measured in this input, {wrong.sum()} {'is' if wrong.sum() == 1 else 'are'} wrong."
    )


def _factor(factor: float, copies: float) -> str:
    if abs(factor + 1) < 0.01:
        return "The sign is wrong: the gradient is the negative of what it should be."
    sentence = f"The gradient is {factor:.5g} times what it should be throughout: "
    if copies > 1 and abs(factor * copies - 1) < 0.01:
        return sentence + f"it looks like a mean over {copies:g} terms where a sum is needed."
    return sentence + "a constant factor is wrong or missing."
