"""Forward mode must be the transpose of backward: for any `u` and `v`, `u @ jvp(v)` is `vjp(u) @ v`."""

from collections.abc import Callable, Sequence

import numpy as np

from ..frameworks.base import Slot
from .findings import failure, place
from .finite_differences import Vjp
from .kinks import Neighbourhood
from .report import Report
from .situations import Turn
from .subject import Subject, Vector, norm, only, signed, worst_element

FORWARD_MODE = "forward mode (jvp)"
_NEIGHBOURS = 6  # at a kink, the two modes may choose different subgradients


def wrong_tangent(subject: Subject, turns: Sequence[Turn], tolerance: float, rng: np.random.Generator) -> Report | None:
    """The failure of forward mode, with tangents for all inputs, or for those of one turn."""
    vjp = Vjp(subject, subject.x, signed(rng, subject.outputs.values.size), rng)
    direction = subject.scales(subject.x)[1] * signed(rng, subject.x.size) * np.isfinite(vjp.gradient)
    direction, gradient, noise = subject.inputs.rounded(direction), *np.nan_to_num([vjp.gradient, vjp.noise])
    # Where a function saturates, one mode may leave rounding errors and the other none.
    unseen = 4 * norm(vjp.cotangent * np.nan_to_num(subject.outputs.eps * subject.outputs.values, posinf=0, neginf=0))
    for names, moving in [("", subject.plain.needed), *turns]:
        push = _pushforward(subject, moving)
        v = direction * subject.inputs.per_array([at in moving for at in subject.plain.needed])
        terms = push(v) * vjp.cotangent
        gap = abs(terms.sum() - gradient @ v)
        allowed = tolerance * (norm(gradient * v) + norm(np.nan_to_num(terms))) + 4 * norm(noise * v)
        if not gap <= allowed + unseen:
            near = Neighbourhood(subject, rng)
            others = [subject.backward(near.point(0.85), vjp.cotangent) for _ in range(_NEIGHBOURS)]
            slack = np.nan_to_num(np.fmax.reduce(abs(others - gradient))) * v
            if not gap <= allowed + unseen + 4 * norm(slack):
                name = FORWARD_MODE + (f", with a tangent for {names} only" if names else "")
                return _finding(subject, name, push, np.where(abs(slack) > gap / 4, 0, v), vjp, tolerance)
    return None


def _pushforward(subject: Subject, moving: Sequence[int]) -> Callable[[Vector], Vector]:
    def push(direction: Vector) -> Vector:
        framework, arrays = subject.framework, subject.inputs.split(direction)
        tangents = {at: framework.from_numpy(arrays[at], Slot("", device=subject.slots[at].device)) for at in moving}
        with subject.differentiating():
            found = framework.pushforward(subject.differentiated, subject.variables(subject.inputs.arrays), tangents)
            pushed = subject.outputs.join([None if each is None else framework.to_numpy(each) for each in found])
        return np.where(np.isfinite(subject.outputs.values), pushed, 0)

    return push


def _finding(
    subject: Subject, name: str, push: Callable[[Vector], Vector], v: Vector, vjp: Vjp, tolerance: float
) -> Report:
    """Bisect the inputs, then the outputs, for one derivative to quote."""
    u, gradient, x = vjp.cotangent, vjp.gradient, subject.x
    at = worst_element(v, lambda half: abs(push(only(v, half)) @ u - gradient[half] @ v[half]))
    column = push(only(np.ones_like(v), at))
    out = worst_element(u, lambda half: abs(column[half] @ u[half] - subject.backward(x, only(u, half))[at]))
    found, right = column[out] + 0.0, subject.backward(x, only(np.ones_like(u), out))[at] + 0.0
    message = f"wrong derivative for {place(subject, x, at)} in {name}: that of {subject.outputs.label(out)} "
    return failure(
        subject, at, message + f"comes out as {found:.7g}, but as {right:.7g} in backward.", found, right, tolerance
    )
