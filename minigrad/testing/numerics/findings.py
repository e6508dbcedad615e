"""From a disagreement to a finding: which element, and both of its values."""

import math

import numpy as np

from ..frameworks.base import BrokenRule
from .edges import one_sided
from .finite_differences import Derivative, Line, Vjp
from .kinks import Outlier
from .mistakes import likely_mistake
from .report import Report
from .subject import Subject, Vector, only, worst_element


def failure(subject: Subject, element: int, message: str, analytic: float, numeric: float, seen: float) -> Report:
    at, index = subject.inputs.find(element)
    return Report("fail", message, seen, subject.inputs.names[at], index, float(analytic), float(numeric))


def place(subject: Subject, x: Vector, element: int) -> str:
    return f"{subject.inputs.label(element)} = {x[element]:.6g}"


def broken(subject: Subject, error: BrokenRule) -> Report:
    name = None if error.position is None else subject.inputs.names[error.position]
    return Report("fail", f"for {name}, {error}" if name else str(error), input=name)


def not_finite(subject: Subject, x: Vector, vjp: Vjp) -> Report:
    """The report on a gradient that is NaN or infinite: a failure, unless the function is itself singular there."""
    suspects = np.isfinite(x) & np.isnan(vjp.gradient)
    element = int(np.argmax(suspects if suspects.any() else np.isfinite(x) & np.isinf(vjp.gradient)))
    step = only(subject.scales(x)[1], element)
    # With positive weights, the values have the signs of the derivatives.
    ones = subject.cotangent(np.ones_like(vjp.cotangent))
    value = vjp.gradient[element] if math.isfinite(plain := subject.backward(x, ones)[element]) else plain
    sides = [one_sided(subject, x, way * step, vjp.cotangent) for way in (1, -1)]
    message = f"backward gives {'NaN' if math.isnan(value) else value} for {place(subject, x, element)}"
    is_steep = [side.is_infinite for side in sides if not math.isnan(side.value)]
    if not np.isfinite(subject.outputs.values).all():
        reason = "some outputs are not finite either"
    elif any(is_steep) if math.isinf(value) else all(is_steep):
        reason = "the derivative does look infinite" if is_steep else "the function has no value on either side"
    else:
        hint = "Look for 0 / 0 or 0 * inf: a mask must select, as `where` does, not multiply."
        numeric = Line(subject, x, step).measure(ones)[0] / step[element]
        return failure(subject, element, f"{message}, where the function is finite.\n{hint}", value, numeric, math.inf)
    return undecided(subject, element, f"{message}, and {reason}; try other inputs")


def undecided(subject: Subject, element: int, message: str) -> Report:
    at, index = subject.inputs.find(element)
    return Report("inconclusive", message, input=subject.inputs.names[at], index=index)


def at_edge(subject: Subject, x: Vector, direction: Vector, vjp: Vjp) -> Report:
    """The report on a slope, along a line into the domain, that is not what backward says."""

    def gap(elements: Vector) -> float:
        slope = one_sided(subject, x, only(direction, elements), vjp.cotangent)
        return (
            math.inf
            if slope.is_infinite
            else abs(slope.value - vjp.gradient[elements] @ direction[elements]) - slope.error
        )

    step = only(direction, element := worst_element(direction, gap))
    where = f"{place(subject, x, element)}, at the edge of the function's domain"
    if one_sided(subject, x, step, vjp.cotangent).is_infinite:
        return undecided(subject, element, f"the derivative looks infinite for {where}; try other inputs")
    for u in subject.cotangent(np.ones_like(vjp.cotangent)), vjp.cotangent:  # the first is easier to read
        slope, analytic = one_sided(subject, x, step, u), subject.backward(x, u)[element] + 0.0
        numeric, error = slope.value / step[element] + 0.0, slope.error / abs(step[element])
        if abs(analytic - numeric) > error:
            break
    what = "" if u.size == 1 else ", for a random `grad`," if u is vjp.cotangent else ", for a `grad` of ones,"
    message = f"wrong gradient for {where}: backward gives{what} {analytic:.7g}, "
    message += f"but finite differences from inside give {numeric:.7g} ± {error:.1g}."
    return failure(subject, element, message, analytic, numeric, error / max(abs(analytic), abs(numeric)))


def at_kink(subject: Subject, outlier: Outlier, vjp: Vjp) -> Report:
    involved = np.flatnonzero(abs(outlier.direction) > 0.1)
    element = int(involved[np.argmax(abs(outlier.direction[involved]))])
    unit = _unit(vjp) * outlier.direction[element]  # which may be negative
    analytic, *ends = np.array([outlier.analytic, outlier.low, outlier.high]) / unit + 0.0
    low, high = sorted(ends)
    close = f"{low:.6g}" if math.isclose(low, high, rel_tol=1e-3) else f"from {low:.6g} to {high:.6g}"
    if len(involved) == 1:
        what, hint = "backward gives", "At a kink, a gradient must lie between the derivatives on either side."
    else:
        what = f"for it and {len(involved) - 1} more together, backward gives"
        hint = "Tied elements must share the gradient: neither may each get all of it, nor may all get none."
    if vjp.cotangent.size > 1:
        what += f", for a {'`grad` of ones' if np.all(vjp.cotangent == 1) else 'random `grad`'},"
    message = f"wrong gradient at exactly {place(subject, subject.x, element)}: {what} {analytic:.6g}, "
    message += f"but at points close by it gives {close}.\n{hint}"
    numeric = min(max(analytic, low), high)
    return failure(
        subject, element, message, analytic, numeric, abs(analytic - numeric) / max(abs(analytic), -low, high)
    )


def _unit(vjp: Vjp) -> float:
    """The weight to divide by, so that a scalar function's values are its plain derivatives."""
    return float(vjp.cotangent[0]) if vjp.cotangent.size == 1 else 1.0


def wrong_derivative(line: Line, vjp: Vjp, derivative: Derivative) -> Report:
    subject, x = line.subject, line.x
    resolution = derivative.tolerance / max(abs(derivative.analytic), abs(derivative.numeric))
    whole, count = derivative, np.count_nonzero(line.direction)
    if count > 1:
        line, derivative = _narrow_quickly(line, vjp, derivative) or _narrow_carefully(line, vjp, derivative)
    element = int(np.argmax(abs(line.direction)))
    mistake = likely_mistake(line, vjp, element, derivative.noise)
    length = line.direction[element]
    if not derivative.is_wrong:  # no element's error can be measured alone
        derivative, length, what = whole, 1, f"the derivative along a line that moves it with {count - 1} others"
    elif single := _narrow_output(line, vjp, derivative.noise / max(abs(vjp.cotangent)) if derivative.coarse else 0.0):
        output, derivative = single
        what = f"the derivative of {subject.outputs.label(output)}"
    else:
        what = f"the gradient, for a random `grad` of about {np.max(abs(vjp.cotangent)):.1g},"
    analytic, numeric, error = np.array(derivative[:3]) / length + 0.0  # never -0
    message = (
        f"wrong gradient for {place(subject, x, element)}: backward says that {what} is {analytic:.7g}, "
        f"but finite differences give {numeric:.7g} ± {abs(error):.1g}."
    )
    return failure(subject, element, "\n".join(filter(None, [message, mistake])), analytic, numeric, resolution)


def _severity(derivative: Derivative) -> float:
    return float(np.nan_to_num(np.float64(derivative.gap) / derivative.tolerance))


def suspect(line: Line, vjp: Vjp, step: float) -> int:
    """The element with the largest error, by bisecting the direction and keeping the step."""
    subject, x = line.subject, line.x

    def gap(elements: Vector) -> float:
        move = step * only(line.direction, elements)
        rise = (subject.forward(x + move) - subject.forward(x - move)) @ vjp.cotangent
        return float(abs(rise - 2 * vjp.gradient[elements] @ move[elements]))

    return worst_element(line.direction, gap)


def _narrow_quickly(line: Line, vjp: Vjp, derivative: Derivative) -> tuple[Line, Derivative] | None:
    """The line along which only the suspect moves. `None` if the error no longer shows."""
    line = Line(line.subject, line.x, only(line.direction, suspect(line, vjp, derivative.step)))
    return (line, derivative) if (derivative := line.compare(vjp)).is_wrong else None


def _narrow_carefully(line: Line, vjp: Vjp, derivative: Derivative) -> tuple[Line, Derivative]:
    """Bisect the direction until one element moves, with a whole ladder of steps for each half."""
    while (moving := np.flatnonzero(line.direction)).size > 1:
        tried = []
        for half in np.array_split(moving, 2):
            part = Line(line.subject, line.x, only(line.direction, half))
            tried.append((part, part.compare(vjp)))
            if _severity(tried[-1][1]) > max(1, _severity(derivative) / 2):
                break
        line, derivative = max(tried, key=lambda pair: _severity(pair[1]))
    return line, derivative


def _narrow_output(line: Line, vjp: Vjp, noise: float) -> tuple[int, Derivative] | None:
    """One output whose derivative along the line is wrong, if bisecting the cotangent finds one."""

    def compare(cotangent: Vector) -> Derivative:
        return line.compare(
            Vjp(line.subject, line.x, cotangent, np.random.default_rng(0)), least_noise=noise * max(abs(cotangent))
        )

    output = worst_element(vjp.cotangent, lambda half: _excess(compare(only(vjp.cotangent, half))))
    derivative = compare(only(np.ones_like(vjp.cotangent), output))
    return (output, derivative) if derivative.is_wrong else None


def _excess(derivative: Derivative) -> float:
    return derivative.gap if derivative.is_wrong else 0.0
