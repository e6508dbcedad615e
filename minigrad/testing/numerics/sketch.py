"""A check in a dozen evaluations for each input, for when the whole search may cost too much."""

import math

import numpy as np

from .finite_differences import noise_floor
from .report import Report
from .search import needed_resolution, passed
from .subject import OutOfEvaluations, Subject, Vector, only, signed


def sketch(subject: Subject, rng: np.random.Generator) -> Report:
    """Each input moves along its gradient and along a random line, by steps that suit a smooth function."""
    u = subject.cotangent(signed(rng, subject.outputs.values.size))
    gradient, typical = subject.backward(subject.x, u), subject.scales(subject.x)[1]
    reached: dict[str, float] = {}
    try:
        for name, part in zip(subject.inputs.names, subject.inputs.parts):
            draws = only(typical * signed(rng, typical.size), part)
            along = np.where(gradient == 0, draws, np.copysign(draws, gradient))
            size, gaps, is_flat = abs(gradient[part] @ along[part]), [], True
            for direction in [along, draws][: part.stop - part.start]:
                analytic = float(gradient[part] @ direction[part])
                numeric, error, is_wrong = _measure(subject, direction, u, analytic)
                if is_wrong:
                    unit = (u[0] if u.size == 1 else 1) * (direction[part][0] if len(direction[part]) == 1 else 1)
                    analytic, numeric, error = analytic / unit, numeric / unit, abs(error / unit)
                    message = f"wrong gradient for {name}: along a line, backward gives {analytic:.7g}, "
                    message += f"but finite differences give {numeric:.7g} ± {error:.1g}."
                    return Report("fail", message, error / abs(analytic - numeric), name, None, analytic, numeric)
                gaps.append(abs(analytic - numeric) + error)
                is_flat &= analytic == numeric == 0
            reached[name] = 0.0 if is_flat else np.max(gaps) / size
    except OutOfEvaluations:
        pass
    left = {name: "max_evaluations ran out" for name in subject.inputs.names if name not in reached}
    worst = math.inf if left else float(np.nan_to_num(np.max(list(reached.values())), nan=math.inf, posinf=math.inf))
    if worst <= needed_resolution(subject):
        return passed(worst)
    seen = f"an error below {worst:.1%} would not show" if worst < 1 else "not every derivative was measured"
    return Report("inconclusive", f"nothing wrong was found, but {seen}", worst, skipped=left)


def _measure(subject: Subject, direction: Vector, u: Vector, analytic: float) -> tuple[float, float, bool]:
    """A derivative, its error bar, and whether `analytic` is clearly something else."""
    center = np.nan_to_num(subject.outputs.values, posinf=0, neginf=0)
    eps = max(subject.inputs.eps[direction != 0].max(initial=0), subject.outputs.eps.max(initial=0), subject.noise)
    step, noise = min(eps ** (1 / 3), 1 / 16), noise_floor(subject, center, u)

    def slopes(step: float) -> Vector:
        """To either side."""
        return np.array([(subject.forward(subject.x + h * direction) - center) @ u / h for h in (step, -step)])

    short, long = slopes(step), slopes(2 * step)
    kink = abs(2 * np.diff(short)[0] - np.diff(long)[0])  # curvature cancels
    error = 2 * abs(short.mean() - long.mean()) + kink + 4 * noise / step + max(2e-5, 8 * eps) * abs(analytic)
    gap = abs(short.mean() - analytic)
    if not gap > 2 * error:
        return short.mean(), error, False
    # A part in lower precision looks flat at short steps, and a fast wave at long ones.
    others = (slopes(other).mean() for other in (step / 3.3, min(64 * step, 0.2), 1 / 32))
    return short.mean(), error, all(abs(each - short.mean()) < abs(each - analytic) for each in others)
