"""Guessing the mistake behind a wrong gradient, from the pattern of its numbers."""

import math

import numpy as np

from .finite_differences import Line, Vjp
from .subject import Subject, Vector, norm, only

_SMALL, _SAMPLE = 36, 12  # a small input is measured whole, a larger one at a few samples of its elements


def likely_mistake(line: Line, vjp: Vjp, element: int, noise: float) -> str | None:
    """A sentence about the input that holds `element`, the one that moves along `line`."""
    return _misuse_of_grad(line, vjp) or _kink(line, vjp) or _pattern(line, vjp, element, noise)


def _misuse_of_grad(line: Line, vjp: Vjp) -> str | None:
    moving = line.direction != 0
    gradient, other = vjp.gradient[moving], line.subject.backward(line.x, vjp.cotangent / -256)[moving]
    if gradient.any() and np.array_equal(gradient, other):
        return "Backward ignores the gradient that it is given: multiply by `grad`."
    if norm(gradient + 256 * other) > 0.1 * norm(gradient) + 8 * norm(vjp.noise[moving]):
        return "Backward is not linear in the gradient that it is given: does it clip or mask `grad`?"
    return None


def _kink(line: Line, vjp: Vjp) -> str | None:
    """A central difference is then the mean of two slopes, and no pattern in it means anything."""
    derivative, error, step = line.measure(vjp.cotangent)
    at = np.searchsorted(line.steps, step) + np.arange(2) if step < line.steps[-1] else [0, 0]
    jump, longer = (line.above[at] + line.below[at]) @ vjp.cotangent / line.steps[at]
    if abs(jump) > 8 * error + abs(derivative) / 10 and abs(longer - jump) < abs(jump) / 8:
        return "This is at a kink or a tie: a gradient must lie between the slopes, and tied elements must share it."
    return None


def _pattern(line: Line, vjp: Vjp, element: int, noise: float) -> str | None:
    subject, x, u = line.subject, line.x, vjp.cotangent
    at, _ = subject.inputs.find(element)
    part, shape, scales = subject.inputs.parts[at], subject.inputs.arrays[at].shape, subject.scales(x)[1]
    size = part.stop - part.start
    is_square = len(shape) > 1 and shape[-1] == shape[-2] and size == math.prod(shape)
    mirror = part.start + (np.arange(size).reshape(shape).swapaxes(-1, -2).ravel() if is_square else np.arange(size))
    chosen = part.start + _sample(x[part], vjp.gradient[part], element - part.start)
    chosen = np.union1d(chosen, mirror[chosen - part.start])
    jacobian, errors = _columns(subject, x, u, chosen, element, noise)
    analytic, numeric = vjp.gradient[chosen], u @ jacobian
    errors += 4 * subject.inputs.eps[element] * abs(numeric) + 1e-5 * abs(numeric).max()
    wrong = abs(analytic - numeric) > errors

    def matches(guess: Vector, found: Vector = analytic) -> bool:
        return bool(np.all(abs(found - guess) <= errors + np.median(errors)))

    if not wrong.any():
        return None
    if not vjp.gradient[part].any():
        return "The whole gradient of this input is zero. For a gradient that is meant to differ, pass `surrogate=`."
    if not numeric[wrong].any():
        return (
            "The function is flat here: a mask is missing, or this is a straight-through rule and needs `surrogate=`."
        )
    if any(y.dtype.kind == "c" for y in subject.outputs.arrays):
        conjugated = subject.inputs.conjugate(subject.backward(x, subject.outputs.conjugate(u)))
        if matches(numeric, conjugated[chosen]):
            return "A conjugate is missing: backward must multiply by the conjugate of the derivative."
    factor = float(analytic @ (numeric / norm(numeric)) / norm(numeric))
    # Any one number is some factor off, so other elements or other weights must confirm it.
    confirmed = wrong.sum() > 1 if size > 1 else matches(abs(u) @ jacobian, subject.backward(x, abs(u))[part] / factor)
    if confirmed and abs(factor - 1) > 1e-4 and matches(numeric, analytic / factor):
        return _factor(factor, u.size / size)
    if wrong.sum() > 2 and matches(numeric + np.median(analytic - numeric)):
        return "Every element is off by the same amount: a term that they share is wrong or missing."
    if is_square:
        across = np.searchsorted(chosen, mirror[chosen - part.start])
        if matches(numeric, analytic[across]):
            return "The gradient is transposed."
        if np.all(abs(analytic + analytic[across] - numeric - numeric[across]) <= 2 * (errors + errors[across])):
            return "It is right for symmetric changes. If the matrix must be symmetric, pass `project=`."
    if u.size == size:
        along_u = np.zeros_like(x)
        along_u[part] = u * scales[part].mean() / abs(u).max()
        pushed = Line(subject, x, along_u)
        if matches(
            pushed.quotients(pushed.measure(u, noise)[2])[chosen - part.start] * abs(u).max() / scales[part].mean()
        ):
            return "Backward applies the Jacobian, not its transpose: a transpose or an inverse permutation is missing."
    if wrong.sum() > 1 and _is_shuffled(numeric[wrong], vjp.gradient[part], (errors + np.median(errors))[wrong]):
        return "The values are right but in the wrong places."
    is_one_term = (abs(jacobian * u[:, None] - analytic) <= errors) & (jacobian != 0)
    if is_one_term.any(axis=0)[wrong].all():
        return "A sum is missing: this element reaches several outputs, and its gradient has the term of only one."
    return _extent(x[chosen], analytic, numeric, wrong)


def _sample(x: Vector, gradient: Vector, suspect: int) -> Vector:
    """Elements from all over an array and all over its range of values, and some that are like the suspect."""
    if x.size <= _SMALL:
        return np.flatnonzero(np.isfinite(x) | (np.arange(x.size) == suspect))

    def evenly(elements: Vector, count: int) -> Vector:
        return np.asarray(elements[np.linspace(0, elements.size - 1, min(count, elements.size)).astype(int)])

    by_value, by_place = np.unique(x, return_index=True)[1], np.random.default_rng(0).permutation(x.size)
    alike = np.argsort(abs(x - x[suspect]), kind="stable")[:3], evenly(np.flatnonzero(gradient == 0), 2)
    chosen = np.concatenate([evenly(by_value, _SAMPLE), by_place[: _SAMPLE // 2], *alike])
    return np.union1d(chosen[np.isfinite(x[chosen])], [suspect])


def _columns(
    subject: Subject, x: Vector, u: Vector, elements: Vector, suspect: int, noise: float
) -> tuple[Vector, Vector]:
    """The Jacobian's columns for these elements, and the errors of their sums under `u`."""
    scales = subject.scales(x)[1]
    derivative, bar, step = Line(subject, x, only(scales, suspect)).measure(u, noise)

    def column(element: int) -> tuple[Vector, float]:
        """The suspect's step mostly suits the others too, which spares them a ladder of their own."""
        axis = only(scales, element)
        usual, shorter = [
            (subject.forward(x + h * axis) - subject.forward(x - h * axis)) / (2 * h) for h in (step, step / 3)
        ]
        if abs((usual - shorter) @ u) <= 3 * bar <= max(abs(usual @ u), abs(derivative)) / 100:
            return usual, 2 * bar + abs((usual - shorter) @ u)
        _, error, own = (line := Line(subject, x, axis)).measure(u, noise)
        return line.quotients(own), error

    columns, errors = zip(*map(column, elements))
    return np.transpose(columns) / scales[elements], np.array(errors) / scales[elements]


def _is_shuffled(wanted: Vector, gradient: Vector, errors: Vector) -> bool:
    """Whether each wanted value is somewhere in the gradient, which is not so dense that any value would be."""

    def are_there(values: Vector) -> bool:
        return all(np.min(abs(gradient - value)) <= error for value, error in zip(values, errors))

    return bool(wanted.all()) and are_there(wanted) and not are_there(wanted + 4 * errors)


def _extent(x: Vector, analytic: Vector, numeric: Vector, wrong: Vector) -> str:
    """How many elements are wrong and by how much, and what sets them apart."""
    share = norm((analytic - numeric)[wrong]) / norm(numeric[wrong])
    sentence = f"Of {len(x)} elements measured in this input, {wrong.sum()} {'is' if wrong.sum() == 1 else 'are'} wrong"
    sentence += f", by about {100 * share:.2g}%." if share < 0.99 else "."
    if np.array_equal(wrong, x == 0):
        return f"{sentence} It happens only at 0: look at the special case or the comparison there."
    if share > 0.1 and math.comb(len(x), wrong.sum()) > 100:  # or else a range could hold them by chance
        for values, name in (x, "value"), (abs(x), "magnitude"):
            low, high, others = values[wrong].min(), values[wrong].max(), values[~wrong]
            if high < others.min() or low > others.max():
                where = f"at most {high:.3g}" if high < others.min() else f"at least {low:.3g}"
                return f"{sentence} It happens only where the {name} is {where}: look at the branch or mask there."
    if not analytic[wrong].any():
        return f"{sentence} Backward gives them nothing: look for a mask or an index that leaves them out."
    if share < 0.03:
        return f"{sentence} So small an error suggests an epsilon, an approximation, an early stop, or n - 1 for n."
    return sentence


def _factor(factor: float, copies: float) -> str:
    if abs(factor + 1) < 0.01:
        return "The sign is wrong: the gradient is the negative of what it should be."
    sentence = f"The gradient is {factor:.5g} times what it should be throughout: "
    if copies > 1 and abs(factor * copies - 1) < 0.01:
        return sentence + f"it looks like a mean over {copies:g} terms where a sum is needed."
    return sentence + "a constant factor is wrong or missing."
